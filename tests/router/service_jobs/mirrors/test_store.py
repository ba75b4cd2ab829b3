"""Mirrors on disk, of repositories that real git serves over HTTP."""

import asyncio
import base64
import random
from contextlib import ExitStack

import pytest

from nightdesk.router.channels.base import Remote
from nightdesk.router.channels.forge.mirrors import Mirrors
from nightdesk.router.machines import offers
from nightdesk.shared.settings.main import Settings
from tests.support.services.github_server import GitHubServer


@pytest.fixture
def new_remote(tmp_path):
    with ExitStack() as servers:

        def make(name, size=10):
            files = {"file": random.Random(name).randbytes(size).hex()}
            server = servers.enter_context(GitHubServer(tmp_path / name, files=files))
            login = base64.b64encode(f"{server.git_user}:{server.token}".encode()).decode()
            return server, Remote(f"{server.url}/{server.repository}.git", f"Basic {login}", "main", False)

        yield make


async def updated(mirrors, remote):
    async with mirrors.of(remote) as mirror:
        await mirror.update()
        return mirror


@pytest.mark.long
def test_the_longest_unused_mirrors_are_evicted_but_none_that_is_in_use(tmp_path, new_remote):
    mirrors = Mirrors(tmp_path, Settings(router={"mirrors_mb": 1}), {})
    remotes = [new_remote(name, 400_000)[1] for name in ("busy", "old", "older", "new")]

    async def play():
        async with mirrors.of(remotes[0]) as busy:
            await busy.update()
            others = [await updated(mirrors, remote) for remote in remotes[1:]]
            await mirrors.evict()
            assert [mirror.root.exists() for mirror in (busy, *others)] == [True, False, False, True]
        assert await (await updated(mirrors, remotes[1])).commit_of("main")

    asyncio.run(play())


def test_a_crowd_shares_fetches_and_what_a_killed_one_left_is_cleared(tmp_path, new_remote):
    mirrors, (server, remote) = Mirrors(tmp_path, Settings(), {}), new_remote("shop")

    async def play():
        mirror = await updated(mirrors, remote)
        for left in ("changing", "git/refs/heads/main.lock"):
            (mirror.root / left).touch()
        head = server.commit("main", {"more": "1"})
        server.requests.clear()
        await asyncio.gather(*(mirror.update() for _ in range(10)))
        assert await mirror.commit_of("main") == head
        assert len(server.asked("GET", "info/refs")) <= 2

    asyncio.run(play())


@pytest.mark.parametrize(
    ("api", "site"),
    [
        ("https://api.github.com", "https://github.com"),
        ("https://api.acme.ghe.com/", "https://acme.ghe.com"),
        ("https://api.corp.example/api/v3", "https://api.corp.example"),
    ],
)
def test_githubs_address_is_found_from_its_apis(api, site):
    assert offers.address(Settings(github={"api_url": api}), "github", "acme/shop") == f"{site}/acme/shop"
