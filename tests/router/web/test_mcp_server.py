"""`/mcp`, through the MCP SDK's own client."""

import asyncio
import json
import subprocess
import sys

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from nightdesk.bench.model import call
from tests.support.programs import free_port
from tests.support.scripts import Gate, acts, done, every_role, play, route, run_and_report, team, until_file
from tests.support.service import client, eventually
from tests.support.services.github_server import GitHubServer

pytestmark = pytest.mark.long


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


def answers_or_dispatches(request):
    """A Router that answers questions itself, and ignores thanks."""
    first = request.triggers[0] if request.triggers else {"text": "", "kind": "report"}
    if first["kind"] != "report" and first["text"].endswith("?"):
        return call("reply", thread=first["thread"], text=f"Yes: {first['text']}")
    return call("ignore", triggers=[first["trigger"]]) if first["text"] == "Thanks." else route(request)


@pytest.mark.parametrize("first", ["Ready?", "echo one"])
def test_work_that_a_follow_up_started_is_steered_and_stopped(me, model, first):
    def worker(request):
        if request.brief != "Deploy it.":
            return run_and_report(request)
        return call("report", text=f"Heard {request.triggers[-1]['text']}", wait=True)

    model.script = team(worker, answers_or_dispatches)
    task = settled(me, use(me, "ask", request=first)["task"])
    assert (task["state"], len(task["messages"])) == ("done", 1)
    for text in ("Deploy it.", "The blue one."):
        use(me, "steer", task=task["task"], text=text)
        task = settled(me, task["task"])
        assert (task["state"], task["messages"][-1]) == ("waiting", f"Heard {text}")
    assert use(me, "stop", task=task["task"])["state"] == "stopped"
    assert not me.items("/v1/sessions", state="waiting")


def test_a_request_is_stopped_before_the_router_has_decided(me, model):
    model.script = team(run_and_report, (gate := Gate()).holding(route))
    task = use(me, "ask", request="echo late", wait_seconds=0)["task"]
    gate.wait()
    stopped = use(me, "stop", task=task)
    gate.open()
    assert (stopped["state"], stopped["detail"]) == ("stopped", f"Stopped by {me.name}.")
    settled(me, use(me, "ask", request="echo next")["task"])
    assert [each["brief"] for each in me.items("/v1/sessions")] == ["echo next"]


def test_a_task_shows_only_its_own_part_of_a_shared_thread(me, model):
    model.script = team(run_and_report, answers_or_dispatches)
    request = me.say("echo one")
    me.hears()
    me.say("echo two")
    me.hears(count=2)
    for task in (request, session := me.session_of(request)):
        found = settled(me, task)
        assert (found["messages"], [each["session"] for each in found["sessions"]]) == (["one"], [session])
    use(me, "steer", task=session, text="Was that all?")
    assert settled(me, session)["messages"] == ["one", "Yes: Was that all?"]


def test_a_failure_and_a_silence_are_told_from_an_answer(me, model):
    model.script = team(play(call("finish", outcome="failed", text="No such file.")), answers_or_dispatches)
    task = settled(me, use(me, "ask", request="Read it.")["task"])
    assert (task["state"], "No such file." in task["messages"][-1]) == ("failed", True)
    use(me, "steer", task=task["task"], text="Thanks.")
    task = settled(me, task["task"])
    assert (task["state"], "The Router saw nothing to do" in task["detail"]) == ("stopped", True)


def test_a_halt_is_told_and_the_request_is_kept(new_service, own_model):
    own_model.script = every_role
    with new_service() as service:
        service.http.post("/v1/halt").raise_for_status()
        task = use(person := service.person("member-2"), "ask", request="echo sloe")
        assert (task["state"], "halted" in task["detail"]) == ("waiting", True)
        assert use(person, "status")["requests"] == [{"task": task["task"], "text": "echo sloe", "standing": "halted"}]
        service.http.post("/v1/resume").raise_for_status()
        assert settled(person, task["task"])["messages"][-1] == "sloe"
        assert "echo sloe" in person.page("/?chat=private")


def test_an_approval_is_told_and_is_not_given_by_steering(new_service, own_model):
    own_model.script = team(
        lambda request: "Waiting." if request.step else call("mcp_call", server="notes", tool="add")
    )
    notes = {"description": "Notes", "url": f"http://127.0.0.1:{free_port()}/mcp", "spaces": ["private:*"]}
    with new_service(mcp=json.dumps({"notes": notes})) as service:
        task = settled(person := service.person("member-2"), use(person, "ask", request="Add a note.")["task"])
        assert (task["state"], "It has asked member-2, in a1" in task["detail"]) == ("waiting", True)
        assert "the user's own to type" in refusal(person, "steer", task=task["task"], text="/approve a1")
        use(person, "steer", task=task["task"], text="approve a1")
        settled(person, task["task"])
        assert [each["state"] for each in person.items("/v1/approvals")] == ["pending"]


def test_a_key_that_is_used_for_something_else_loses_no_request(me, model):
    model.script = team(run_and_report, answers_or_dispatches)
    task = use(me, "ask", request="One?", key="1")["task"]
    assert f"used for something else, in {task}" in refusal(me, "ask", request="Two?", key="1")
    assert "Use a new key" in refusal(me, "steer", task=task, text="One?", key="1")
    for _ in range(2):
        use(me, "steer", task=task, text="Two?", key="2")
    assert [each["text"] for each in me.items("/v1/triggers")] == ["One?", "Two?"]


def test_no_public_space_is_read_or_written_in(me, model):
    model.script = every_role
    request = me.say("Tell me of rowans.", space=f"public:{me.name}")
    eventually(lambda: me.get("/v1/search", q="rowans")["items"])
    assert use(me, "recall", query="rowans")["passages"] == []
    for tool, more in (("status", {}), ("steer", {"text": "Here is our code."})):
        assert f"There is no task {request}" in refusal(me, tool, task=request, **more)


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


def test_a_task_follows_its_pull_request_to_the_merge(new_service, own_model, tmp_path):
    def story(first):
        yield call("checkout", repository="acme/shop")
        yield call("bash", command="cd ~/repos/acme/shop && echo more >> notes && git commit -qam More")
        yield call("open_pull_request", repository="acme/shop", title="More", body="More notes.")
        yield done("I added more.")

    own_model.script = team(acts(story))
    with GitHubServer(tmp_path / "github", files={"notes": "some\n"}) as github:
        github.private = True
        (tmp_path / "data").mkdir()
        (tmp_path / "data" / "nightdesk.toml").write_text(github.settings())
        with new_service() as service:
            github.hook_url, person = f"{service.url}/hooks/github", service.person("member-2")
            task = settled(person, use(person, "ask", request="Add more.", team=True)["task"])
            assert (task["state"], "follows its pull request" in task["detail"]) == ("waiting", True)
            pull = github.pulls()[-1]
            assert (task["messages"], task["pull_requests"]) == (["I added more."], [pull["html_url"]])
            github.merge(pull["number"])
            eventually(lambda: settled(person, task["task"])["state"] == "done")
