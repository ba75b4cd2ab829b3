"""`/mcp`, through the MCP SDK's own client."""

import asyncio
import subprocess
import sys

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from nightdesk.bench.model import call
from tests.support.scripts import done, every_role, play, team, until_file
from tests.support.service import client, eventually


def editor(person, work, mode="auto"):
    async def run():
        headers = {"Authorization": f"Bearer {person.token}"}
        async with (
            httpx2.AsyncClient(headers=headers, timeout=120, trust_env=False, verify=False) as http,
            Client(streamable_http_client(f"{person.url}/mcp", http_client=http), mode=mode) as connected,
        ):
            return await work(connected)

    return asyncio.run(run())


def result_of(person, tool, **arguments):
    return editor(person, lambda connected: connected.call_tool(tool, arguments))


def use(person, tool, **arguments):
    result = result_of(person, tool, **arguments)
    assert not result.is_error, result.content
    return result.structured_content.get("result", result.structured_content)


def refusal(person, tool, **arguments):
    result = result_of(person, tool, **arguments)
    assert result.is_error
    return result.content[0].text


def settled(person, task):
    return eventually(
        lambda: (found := use(person, "status", task=task, wait_seconds=50))["state"] != "working" and found
    )


@pytest.fixture
def me(desk):
    """The person whose space the test has."""
    return desk.person(desk.space.removeprefix("private:"))


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_new_and_old_clients_find_five_tools(me, mode):
    tools = editor(me, lambda connected: connected.list_tools(), mode).tools
    assert {tool.name: bool(tool.annotations and tool.annotations.read_only_hint) for tool in tools} == {
        "ask": False,
        "status": True,
        "steer": False,
        "stop": False,
        "recall": True,
    }


@pytest.mark.both_ways
def test_a_task_is_private_answered_once_and_recalled(me, model):
    model.script = every_role
    asked = use(me, "ask", request="echo quince jelly", key="one", wait_seconds=0)
    task = settled(me, asked["task"])
    assert (task["state"], task["messages"]) == ("done", ["quince jelly"])
    assert me.trigger(task["task"])["space"] == f"private:{me.name}"
    assert use(me, "ask", request="echo quince jelly", key="one") == task
    assert use(me, "status")["sessions"] == task["sessions"]
    assert use(me, "status", task=task["sessions"][0]["session"])["messages"] == ["quince jelly"]
    me.http.post("/v1/memories", json={"text": "Quince is out of stock.", "space": me.space}).raise_for_status()
    found = eventually(lambda: (found := use(me, "recall", query="quince"))["passages"] and found)
    assert found["memories"] == ["Quince is out of stock."]
    assert all("quince" in passage["text"].lower() for passage in found["passages"])


def test_a_question_is_answered_by_steering(me, model):
    model.script = team(
        play(call("report", text="Which branch?", wait=True), lambda request: done(request.triggers[-1]["text"]))
    )
    task = settled(me, use(me, "ask", request="Deploy it.")["task"])
    assert (task["state"], task["messages"]) == ("waiting", ["Which branch?"])
    use(me, "steer", task=task["task"], text="The blue one.")
    task = settled(me, task["task"])
    assert (task["state"], task["messages"][-1]) == ("done", "The blue one.")


@pytest.mark.parametrize("by_session", [False, True])
def test_a_task_is_stopped(me, model, by_session):
    model.script = every_role
    task = use(me, "ask", request=until_file("never", "true"), wait_seconds=0)["task"]
    session = me.session_of(task)
    assert use(me, "status", task=task)["state"] == "working"
    assert use(me, "stop", task=session if by_session else task)["state"] == "stopped"
    assert me.get(f"/v1/sessions/{session}")["state"] == "stopped"


def test_nobody_else_s_private_work_is_reached_even_by_the_operator(new_service, own_model):
    own_model.script = every_role
    with new_service() as service:
        owner, other = service.person("member-2"), service.person("member-3")
        secret = settled(owner, use(owner, "ask", request="echo medlar")["task"])
        shared = settled(owner, use(owner, "ask", request="echo damson", team=True)["task"])
        eventually(lambda: use(owner, "recall", query="medlar")["passages"])
        for stranger in (other, service):
            assert use(stranger, "status", task=shared["task"])["messages"] == ["damson"]
            assert use(stranger, "recall", query="medlar")["passages"] == []
            for ref in (secret["task"], secret["sessions"][0]["session"]):
                for tool, more in (("status", {}), ("stop", {}), ("steer", {"text": "More."})):
                    assert f"There is no task {ref}" in refusal(stranger, tool, task=ref, **more)


@pytest.mark.parametrize("command", ["/approve a1", " /release t1", "/halt", "/resume"])
def test_a_model_can_not_type_a_person_s_commands(me, command):
    assert "the user's own to type" in refusal(me, "ask", request=command)
    assert not me.items("/v1/triggers")


def test_bad_arguments_are_named(me):
    assert "request" in refusal(me, "ask", request=" ")
    assert "wait_seconds" in refusal(me, "status", task="t1", wait_seconds=500)


def test_only_a_bearer_token_lets_anyone_in(me):
    with client(me.url) as browser:
        browser.post("/signin", data={"token": me.token})
        assert browser.get("/v1/status").status_code == 200
        assert browser.post("/mcp", json={}).status_code == 401
    assert client(me.url, "nd_wrong").post("/mcp", json={}).status_code == 401
    assert me.http.get("/mcp").status_code == 405


def test_the_sdk_is_not_loaded_until_a_client_comes():
    code = "import sys, nightdesk.cli.serve.service; print('mcp' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
