"""Who gets which MCP server, and what bad settings and bad arguments are told."""

import asyncio
import json
import socket
from types import SimpleNamespace

import pytest
from mcp import types

from nightdesk.router.access.vault import Vault
from nightdesk.router.service_jobs.mcp import loop, results
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.schema import Job, Machine, Owner, Session
from nightdesk.shared.domain.team import mcp_grants
from nightdesk.shared.model.replies import Call
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.settings.main import Settings, load
from nightdesk.worker.tools.catalog import TOOLS
from tests.support.programs import free_port


def with_servers(**servers):
    return Settings.model_validate(
        {"mcp": {name: {"description": "d", "allow": ["t"]} | own for name, own in servers.items()}}
    )


SETTINGS = with_servers(
    shared={"command": "x"},
    own={"command": "x", "spaces": ["private:member-1"]},
    anyones={"command": "x", "spaces": ["team", "private:*"], "read_only": ["search"]},
)


@pytest.mark.parametrize(
    ("space", "fields", "names"),
    [
        ("team", {}, ["shared", "anyones"]),
        ("private:member-1", {}, ["own", "anyones"]),
        ("private:member-2", {}, ["anyones"]),
        ("public:forum", {}, []),
        ("team", {"speculative": True}, ["anyones"]),
        ("private:member-1", {"machine": Machine(id="laptop", owner="member-1")}, []),
    ],
)
def test_a_session_gets_the_servers_of_its_own_space(space, fields, names):
    assert list(mcp_grants.granted(SETTINGS, Session(space=space, **fields))) == names


def test_the_tools_are_offered_only_with_a_server():
    offered = [{tool["function"]["name"] for tool in TOOLS.offered(each)} for each in (SETTINGS, with_servers())]
    assert offered[0] - offered[1] == {"mcp_tools", "mcp_call"}


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("", "either a `command` .* or a `url`"),
        ('command = "x"\nurl = "https://example.com"', "either a `command` .* or a `url`"),
        ('command = "x"\ntoken = "hidden"', "go with a `url`"),
        ('command = "x"\nspaces = ["public:forum"]', "a public space can't be given a server"),
        ('command = "x"\nspaces = ["member-1"]', "must be team, private:ID"),
        ('url = "https://example.com"\ntoken = "hidden\\nX: y"', "token: must be printable ASCII"),
        ('command = "x"\nargs = ["y"]', "args: no such setting"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, lines, cause):
    (tmp_path / "nightdesk.toml").write_text(f'[mcp.docs]\ndescription = "d"\n{lines}')
    with pytest.raises(UserError, match=f"mcp.docs.*{cause}") as raised:
        load(tmp_path)
    assert "hidden" not in str(raised.value)


def test_a_token_can_come_from_a_routers_environment(tmp_path, monkeypatch):
    (tmp_path / "nightdesk.toml").write_text('[mcp.docs]\ndescription = "d"\nurl = "https://example.com/mcp"')
    monkeypatch.setenv("NIGHTDESK_MCP__DOCS__TOKEN", "from-outside")
    assert load(tmp_path, warn=pytest.fail).mcp["docs"].token.get_secret_value() == "from-outside"


@pytest.fixture
def world(world):
    """Without the settling at its end, which expects a session that a Router dispatched."""
    world.settle = lambda: None
    return world


def begin(tx, arguments, server="shared", settings=SETTINGS):
    session = tx.get(Session, 1)
    if session is None:
        times = dict.fromkeys(("judged_at", "began_at", "created_at"), tx.now)
        session = Session(space="team", requester="member-1", brief="b", state="running", **times)
        session.speculative = session.began_speculative = False
        tx.insert(session)
    tool = TOOLS.parse(Call("c1", "mcp_call", json.dumps({"server": server, "tool": "t", "arguments": arguments})))
    job = tool.carry_out(tx, session, settings)
    job.announce = True
    return job


@pytest.mark.parametrize("arguments", ["{'a': 1}", "[1]", '{"a": NaN}', json.dumps({"a": "x" * 10**6})], ids=range(4))
def test_bad_arguments_start_nothing(world, arguments):
    with pytest.raises(ToolError, match="`arguments`"):
        world.write(begin, arguments)
    assert not world.rows(Job)


def test_arguments_may_be_an_object_and_a_session_has_eight_calls_at_most(world):
    assert {world.write(begin, {"a": 1}).operation.arguments for _ in range(8)} == {'{"a": 1}'}
    with pytest.raises(ToolError, match="j8 are still running"):
        world.write(begin, None)


def test_a_server_that_hangs_takes_only_its_own_slots(world, monkeypatch):
    def turn_of(job):
        async def write(work, *arguments):
            return world.write(lambda tx: work(tx, tx.get_one(Owner, job.ref), *arguments))

        return SimpleNamespace(write=write)

    async def three_calls(settings):
        calls = loop.McpLoop(settings, Vault("key"), logins=None)
        first, second, other = (world.write(begin, None, name, settings) for name in ("hangs", "hangs", "down"))
        held = asyncio.create_task(calls.run(turn_of(first)))
        await asyncio.sleep(0)
        await calls.run(turn_of(second))
        await calls.run(turn_of(other))
        held.cancel()
        await asyncio.wait([held])

    monkeypatch.setattr(loop, "SLOTS_PER_SERVER", 1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        ports = {"hangs": silent.getsockname()[1], "down": free_port()}
        urls = {name: {"url": f"http://127.0.0.1:{port}", "timeout_seconds": 60} for name, port in ports.items()}
        asyncio.run(three_calls(with_servers(**urls)))
    assert [job.state for job in world.rows(Job)] == ["open", "open", "exited"]
    assert world.rows(Owner, Owner.id == "j2")[0].due_at > world.now


@pytest.mark.parametrize(("count", "shown"), [(5, '"arguments"'), (60, '"description"'), (600, "tool_598, tool_599")])
def test_a_long_list_of_tools_loses_detail_and_no_tool(count, shown):
    schema = {"type": "object", "description": "x" * 500}
    tools = [types.Tool(name=f"tool_{n}", description="y" * 100, input_schema=schema) for n in range(count)]
    text = results.listing(tools, None, None, None).output
    assert (shown in text, len(text) <= 16_000, all(tool.name in text for tool in tools)) == (True, True, True)
    assert json.loads(results.listing(tools, None, "tool_3", None).output)["arguments"] == schema
