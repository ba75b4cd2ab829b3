"""How Slack's client waits out a rate limit in the middle of a list."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from nightdesk.router.channels.slack import api


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [({"Retry-After": "7"}, 7), ({"Retry-After": "1.5"}, 1.5), ({"Retry-After": "soon"}, 30), ({}, 30)],
)
def test_a_rate_limit_is_waited_out_whatever_its_header(monkeypatch, headers, seconds):
    waits = []
    answers = [
        web.json_response({"ok": True, "members": [1], "response_metadata": {"next_cursor": "next"}}),
        web.json_response({"ok": False, "error": "ratelimited"}, status=429, headers=headers),
        web.json_response({"ok": True, "members": [2]}),
    ]

    async def sleep(seconds):
        waits.append(seconds)

    async def users_list(request):
        return answers.pop(0)

    async def run():
        app = web.Application()
        app.router.add_get("/users.list", users_list)
        async with Server(app) as server:
            client = api.Api("xoxb-made-up", str(server.make_url("/")))
            try:
                return await client.all("users.list", "members")
            finally:
                await client.close()

    monkeypatch.setattr(api, "asyncio", SimpleNamespace(sleep=sleep))
    assert asyncio.run(run()) == [1, 2]
    assert waits == [seconds]
