"""Only slots limit how many model calls are open."""

import asyncio
import threading

import pytest

from nightdesk.bench.model import ScriptedModel
from nightdesk.cli.serve.connections import raise_file_limit
from nightdesk.shared.base.imports import load_litellm
from nightdesk.shared.model.provider import Bill, Provider
from nightdesk.shared.settings.main import Model

CALLS = 520  # litellm's own limit for one server is 500


@pytest.mark.long
def test_every_call_reaches_the_server_before_any_is_answered():
    raise_file_limit()
    together = threading.Barrier(CALLS, timeout=200)

    async def ask(provider):
        calls = (provider.complete([{"role": "user", "content": "hi"}], [], Bill()) for _ in range(CALLS))
        return {each["choices"][0]["message"]["content"] for each in await asyncio.gather(*calls)}

    with ScriptedModel(lambda request: str(together.wait()), keep=False) as model:
        provider = Provider(load_litellm(), Model(name="openai/strong", api_base=model.url, api_key="scripted"))
        assert len(asyncio.run(ask(provider))) == CALLS
