"""Real MCP servers are called through a service with two routers, and ones that fail harm no session."""

import json
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from nightdesk.bench.exchange import job_in
from nightdesk.bench.model import ScriptedModel, call
from tests.promises.test_secrets import stored
from tests.support.cluster import Cluster
from tests.support.paths import SUPPORT
from tests.support.programs import free_port
from tests.support.scripts import done, route, team
from tests.support.service import eventually, on_model

pytestmark = pytest.mark.xdist_group("mcp")

TOKEN, TENANT = "token-Zq81xv7Kp2Lw", "tenant-Hd93mA0s"
GREETED = """read -r line; id=${line#*'"id":'}; id=${id%%,*}
echo '{"jsonrpc":"2.0","id":'$id',"result":{"protocolVersion":"2025-03-26","capabilities":{},'\
'"serverInfo":{"name":"x","version":"1"}}}'; read -r line; read -r line; id=${line#*'"id":'}; id=${id%%,*}
"""


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def servers(script, port, closed):
    stdio, url = shlex.join([sys.executable, str(script)]), f"http://127.0.0.1:{port}/mcp"
    web = {"url": url, "token": TOKEN, "headers": {"X-Tenant": TENANT}}
    table = {
        "local": {"command": stdio},
        "modern": {"command": f"{stdio} modern"},
        "missing": {"command": "no-such-program"},
        "mute": {"command": "sleep 600", "timeout_seconds": 1},
        "babbles": {"command": "yes nonsense"},
        "garbled": {"command": GREETED + """echo '{"jsonrpc": "2.0", "id": '; sleep 600"""},
        "invalid": {"command": GREETED + """echo '{"jsonrpc":"2.0","id":'$id',"result":{"content":7}}'; sleep 600"""},
        "web": web | {"read_only": ["repeat"]},
        "asks": web | {"allow": ["repeat"]},
        "asks-local": {"command": stdio, "allow": []},
        "locked": {"url": url, "token": "a-wrong-token"},
        "down": {"url": f"http://127.0.0.1:{closed}/mcp"},
        "hangs": web | {"timeout_seconds": 1},
        **{fault: web | {"url": f"{url}?{fault}"} for fault in ("old", "html", "junk", "flood", "cut")},
    }
    granted = {"spaces": ["private:*"], "allow": ["*"]}
    return {name: {"description": f"The {name} one", **granted} | own for name, own in table.items()}


@pytest.fixture(scope="module")
def parts(tmp_path_factory, postgres, sandbox_kind):
    root, port = tmp_path_factory.mktemp("mcp"), free_port()
    (root / "tools").mkdir()
    script = shutil.copy(SUPPORT / "mcp_server.py", root / "tools")
    web = subprocess.Popen([sys.executable, script, str(port)], cwd=root)
    mounts = [f"--mount={path}" for path in {root / "tools", sys.prefix, Path(sys.prefix).resolve(), sys.base_prefix}]
    (closed := socket.socket()).bind(("127.0.0.1", 0))  # held, so that no other server is given its port
    table = servers(script, port, closed.getsockname()[1])
    own = {"mcp": json.dumps(table), "sandbox__kind": sandbox_kind, "watchdog__lease_seconds": 9}
    try:
        with closed, ScriptedModel(team()) as model:
            own |= on_model(model) | {"database_url": postgres.new_database()}
            with Cluster(root / "data", *mounts, routers=2, watchdogs=0, **own) as cluster:
                eventually(lambda: listens(port))
                yield cluster, model, root
            assert not model.rejected
    finally:
        web.kill()
        web.wait()


class Session:
    """The test plays the Worker: it queues the next calls, and a message in the thread wakes the session."""

    def __init__(self, desk, model, *, asked=True):
        self.desk, self._moves, self.results, self.events, self.brief = desk, [], [], {}, None

        def router(request):
            trigger = request.triggers[0]
            speculate = call("dispatch", triggers=[trigger["trigger"]], brief="Look.", speculative=True)
            return route(request) if asked or trigger["kind"] == "report" else speculate

        desk.space, model.script, self._asked = f"private:{secrets.token_hex(4)}", team(self._work, router), asked
        self.ref = desk.session_of(desk.say("Help.", addressed=asked))
        eventually(lambda: self.brief)

    def _work(self, request):
        self.events |= {event["job"]: event for event in request.fresh if event["kind"] == "job"}
        if not request.step:
            self.brief = request.events[0]
            return call("start", command="sleep 600")  # which keeps the session waiting
        move = self._moves.pop(0) if self._moves and request.triggers else "Waiting."
        self.results += request.results if request.step > 1 else []
        return move

    def make(self, *calls):
        count = len(self.results)
        self._moves.append(list(calls))
        self.desk.say("Next.", addressed=self._asked)
        return eventually(lambda: self.results[count:], 120)

    def outcome(self, result):
        """How a call ended, and its output, whether it was quick or slow."""
        if result.startswith("Started j"):
            event = eventually(lambda: self.events.get(result.split()[1]), 120)
        elif not (event := job_in(result)):
            return ("error", result.removeprefix("Error: ")) if result.startswith("Error: ") else ("ok", result)
        return {0: "ok", 1: "error"}.get(event["exit_code"], event["state"]), event["output"]

    def call(self, server, tool, **arguments):
        return self.outcome(*self.make(calling(server, tool, **arguments)))

    def tools(self, server, **more):
        state, text = self.outcome(*self.make(call("mcp_tools", server=server, **more)))
        assert state == "ok", text
        return [json.loads(line) for line in text.splitlines()]

    def finishes(self):
        self._moves.append(done("All done."))
        self.desk.say("Finish.", addressed=self._asked)
        return self.desk.reaches(self.ref, "done")


def calling(server, tool, **arguments):
    return call("mcp_call", server=server, tool=tool, arguments=json.dumps(arguments))


def turns(router, queue):
    return router.metrics()[f'nightdesk_turns_running{{queue="{queue}"}}']


def logged(path, line):
    return path.read_text().splitlines().count(line) if path.exists() else 0


@pytest.fixture
def session(parts):
    yield Session(*parts[:2])
    parts[0].stop_sessions()
    parts[0].quiet()


@pytest.fixture
def root(parts):
    return parts[2]


def test_a_stdio_server_runs_in_the_sandbox_from_call_to_call_and_is_restarted_if_it_dies(session, root):
    desk, value = session.desk, secrets.token_urlsafe(20)
    desk.http.put("/v1/secrets/NOTES_KEY", json={"value": value, "spaces": [desk.space]}).raise_for_status()
    assert session.brief["mcp_servers"]["local"] == "The local one"
    instructions, first, *_ = session.tools("local")
    assert instructions == {"instructions": "Notes are kept in memory."}
    assert (first["tool"], first["arguments"]["required"]) == ("add_note", ["text"])

    odd = "it's $(id) `id` \\n\n%s 筆記"
    assert session.call("local", "add_note", text=odd) == ("ok", odd)
    assert session.call("local", "add_note", text="two") == ("ok", f"{odd} | two")
    assert session.call("local", "variable", name="NOTES_KEY") == ("ok", "[secret NOTES_KEY]")
    assert session.call("local", "variable", name="NIGHTDESK_MCP") == ("ok", "unset")
    assert session.call("local", "picture") == ("ok", "[image/png is not text, and is not shown]")
    state, long = session.call("local", "repeat", text="é", times=300_000)
    assert (state, len(long) < 16_100, "284000 characters left out" in long) == ("ok", True, True)
    assert session.call("local", "add_note")[0] == "error"

    state, text = session.call("local", "die")
    assert (state, "exit code 7" in text, "out of luck" in text) == ("unknown", True, True)
    assert session.call("local", "add_note", text="anew") == ("ok", "anew")
    assert value not in stored(desk)

    command = [sys.executable, str(root / "tools" / "mcp_server.py")]
    (server,) = [process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == command]
    assert {router.process.pid for router in desk.parts["router"]}.isdisjoint(each.pid for each in server.parents())
    assert session.finishes()
    eventually(lambda: not server.is_running())


def test_a_stdio_call_waits_for_the_one_before_and_a_stop_ends_the_server(session):
    assert session.call("modern", "add_note", text="one") == ("ok", "one")
    slow, behind = session.make(calling("modern", "wait_for", name="never"), calling("modern", "add_note", text="two"))
    eventually(lambda: logged(session.desk.workspace_file(session.ref, "calls.log"), "began never"))
    assert behind.startswith("Started j")
    assert behind.split()[1] not in session.events
    assert session.outcome(*session.make(call("stop", job=slow.split()[1])))[0] == "stopped"
    assert session.outcome(behind) == ("ok", "two")


@pytest.mark.parametrize("server", ["web", "old"])
def test_an_http_server_is_called_with_credentials_that_nobody_sees(session, server):
    assert [tool["tool"] for tool in session.tools(server, tool="repeat")] == ["repeat"]
    assert session.call(server, "repeat", text="a\0", times=2) == ("ok", "a\ufffda\ufffd")
    assert session.call(server, "credentials") == ("ok", "Bearer [secret token] [secret X-Tenant]")
    assert not [value for value in (TOKEN, TENANT) if value in stored(session.desk) + session.desk.log]


def test_servers_that_hang_die_or_talk_junk_harm_no_session(session):
    expected = {
        "missing": ("error", "no-such-program"),
        "mute": ("timed_out", "No tool was called. The cause: no answer came within 1 s"),
        "babbles": ("error", "more than the limit of 8 MiB"),
        "garbled": ("unknown", "not MCP"),
        "invalid": ("unknown", "not valid MCP"),
        "locked": ("error", "HTTP 401"),
        "down": ("error", "No tool was called. The cause: ConnectError"),
        "hangs": ("timed_out", "no answer came within 1 s"),
        "html": ("error", "text/html"),
        "junk": ("unknown", "may or may not"),
        "flood": ("unknown", "more than the limit of 8 MiB"),
        "cut": ("unknown", "ended without a response"),
    }
    for server, (state, cause) in expected.items():
        outcome = session.call(server, "wait_for", name="never")
        assert (outcome[0], cause in outcome[1]) == (state, True), (server, outcome)
    assert session.call("web", "repeat", text="fine") == ("ok", "fine")
    assert session.finishes()


def test_slow_calls_return_as_events_take_no_other_slot_and_end_at_a_stop_or_a_halt(session, root):
    desk, log = session.desk, root / "calls.log"
    names = ["answered", "stopped", "halted"]
    answered, stopped, halted = session.make(*(calling("web", "wait_for", name=name) for name in names))
    eventually(lambda: all(logged(log, f"began {name}") for name in names))
    assert [sum(turns(router, queue) for router in desk.parts["router"]) for queue in ("errand", "mcp")] == [0, 3]

    (root / "answered").touch()
    assert (answered.startswith("Started j"), session.outcome(answered)) == (True, ("ok", "found answered"))
    session.make(call("stop", job=stopped.split()[1]))
    eventually(lambda: logged(log, "cancelled stopped"))
    desk.http.post("/v1/halt").raise_for_status()
    try:
        eventually(lambda: logged(log, "cancelled halted"))
    finally:
        desk.http.post("/v1/resume").raise_for_status()
    assert session.outcome(halted)[0] == "stopped"


def pending(desk, count=1):
    return eventually(lambda: len(found := desk.items("/v1/approvals", state="pending")) == count and found)


def test_a_tool_that_is_not_listed_runs_once_as_approved_or_not_at_all(session, root):
    desk, log = session.desk, root / "calls.log"
    assert session.call("asks", "repeat", text="listed") == ("ok", "listed")
    assert "add_note" in [line.get("tool") for line in session.tools("asks")]
    (root / "shown\u200b").touch()
    twice = call("mcp_call", server="asks", tool="wait_for", arguments='{"name": "other", "name": "shown\u200b"}')
    started, denied, stopped = session.make(twice, *(calling("asks", "wait_for", name=n) for n in ("no", "late")))
    first, second, third = pending(desk, 3)
    assert f"member-1 to approve {first['id']}" in started
    assert first["text"] == '{\n  "name": "shown\\u200b"\n}'
    assert "'wait_for' of the MCP server asks" in first["summary"]
    desk.say(f"/approve {first['id']}", sender="member-2")
    desk.say(f"/deny {second['id']}")
    assert session.outcome(denied) == ("error", "No tool was called. The cause: the request for approval was denied.")
    session.make(call("stop", job=stopped.split()[1]))
    assert [each["id"] for each in pending(desk)] == [first["id"]]
    assert not logged(log, "began shown\u200b")
    for approval in (third, first, first):
        desk.say(f"/approve {approval['id']}")
    assert session.outcome(started) == ("ok", "found shown\u200b")
    assert [logged(log, f"began {name}") for name in ("shown\u200b", "other", "no", "late")] == [1, 0, 0, 0]


def test_a_call_that_waits_for_approval_holds_up_no_other_of_its_stdio_server(session):
    (waiting,) = session.make(calling("asks-local", "repeat", text="later"))
    assert "repeat" in [line.get("tool") for line in session.tools("asks-local")]
    session.desk.say(f"/approve {pending(session.desk)[0]['id']}")
    assert session.outcome(waiting) == ("ok", "later")


def test_a_standing_approval_covers_one_tool_in_one_space_until_it_is_removed(session, parts):
    desk, long = session.desk, "x" * 9000 + " the end"
    calls = session.make(calling("asks-local", "repeat", text=long), calling("asks-local", "repeat", text="two"))
    first, _ = pending(desk, 2)
    (request,) = [message for message in desk.messages() if message["files"]]
    assert "only the start" in request["text"]
    assert desk.http.get(request["files"][0]["url"]).text == first["text"] == json.dumps({"text": long}, indent=2)
    desk.say(f"/approve {first['id']} always")
    assert [session.outcome(each) for each in calls] == [("ok", long), ("ok", "two")]
    assert session.call("asks-local", "repeat", text="three") == ("ok", "three")
    assert f"{first['id']}: repeat of asks-local, in {desk.space}" in desk.run("mcp", "list").stdout
    colleague = desk.person("member-2")
    assert not colleague.get("/v1/mcp/standing")["items"]
    assert colleague.http.delete(f"/v1/mcp/standing/{first['id']}").status_code == 404

    def asks(worker, tool):
        (started,) = worker.make(calling("asks-local", tool, text="x"))
        desk.say(f"/deny {pending(desk)[0]['id']}")
        return "was denied" in worker.outcome(started)[1]

    assert asks(session, "add_note")
    space, script = desk.space, parts[1].script
    assert asks(Session(*parts[:2]), "repeat")
    desk.space, parts[1].script = space, script
    assert desk.run("mcp", "remove", first["id"]).returncode == 0
    assert asks(session, "repeat")


def test_speculation_sees_and_calls_only_what_is_listed_as_read_only(parts):
    """All the calls are in one reply, since a session reads overheard talk at ever longer intervals."""
    session = Session(*parts[:2], asked=False)
    assert session.brief["mcp_servers"] == {"web": "The web one"}
    calls = [calling(*each, text="read") for each in [("web", "repeat"), ("web", "add_note"), ("local", "repeat")]]
    listed, read, added, local = map(session.outcome, session.make(call("mcp_tools", server="web"), *calls))
    assert [json.loads(line)["tool"] for line in listed[1].splitlines()[1:]] == ["repeat"]
    assert read == ("ok", "read")
    assert added == ("error", "nobody asked for this work, so it may call only: repeat.")
    assert local[1].startswith("no server local is granted")
    assert session.finishes()["speculative"]


def test_a_call_that_a_crash_cut_short_is_unknown_and_never_sent_again(session, root):
    """The last test, since it leaves the service a router short."""
    (started,) = session.make(calling("web", "wait_for", name="crash"))
    eventually(lambda: logged(root / "calls.log", "began crash"))
    other, calling_it = sorted(session.desk.parts["router"], key=lambda router: turns(router, "mcp"))
    calling_it.kill()
    session.desk.connect(other.url)
    assert session.outcome(started)[0] == "unknown"
    assert session.call("web", "repeat", text="fine") == ("ok", "fine")
    assert logged(root / "calls.log", "began crash") == 1


def test_structured_content_comes_beside_the_text_unless_it_only_repeats_it(session):
    assert session.call("web", "count", text="Found 2.") == ("ok", 'Found 2.\n{"notes": ["é", 2]}')
    same = '{ "notes": ["\\u00e9", 2] }'
    assert session.call("web", "count", text=same) == ("ok", same)


def test_an_answer_that_begins_with_started_is_not_a_running_job(session):
    session.call("web", "repeat", text="so that the next call is quick")
    session._moves.append([calling("web", "repeat", text="Started j1"), done("All done.")])
    session.desk.say("Finish.")
    session.desk.reaches(session.ref, "done")
