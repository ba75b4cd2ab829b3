"""The Router hands tasks to an agent that is made of the SDK's own server."""

import base64
import json
import re
import secrets

import pytest
from starlette.responses import JSONResponse, Response

from nightdesk.bench.model import ScriptedModel, call
from nightdesk.shared.base.imports import load_litellm
from tests.router.peers.calling import Peer, answer, hand_on, state, status_text
from tests.router.peers.sample import TOKEN, Sample
from tests.support import launch
from tests.support.programs import free_port
from tests.support.scripts import done, play, requests_of, route, run_and_report, team
from tests.support.service import Service, eventually, on_model

pytestmark = pytest.mark.long

EVERYWHERE = {"spaces": ["private:*"]}


@pytest.fixture(scope="module")
def running(tmp_path_factory, sandbox_kind):
    with Sample() as sample, Sample("HTTP+JSON") as rest, Sample(version="0.3") as old, ScriptedModel(route) as model:
        agents = {
            "painter": sample.settings(**EVERYWHERE),
            "rest": rest.settings(**EVERYWHERE),
            "old": old.settings(**EVERYWHERE),
            "stranger": sample.settings(**EVERYWHERE, trusted=False),
            "hasty": sample.settings(**EVERYWHERE, timeout_seconds=2, offline_seconds=2),
            "locked": sample.settings(**EVERYWHERE, token="another-token"),
            "gone": sample.settings(**EVERYWHERE, url=f"http://127.0.0.1:{free_port()}", offline_seconds=2),
            "teams": sample.settings(),
            "onward": sample.settings(spaces=["public:a2a/partner"], trusted=False),
        }
        own = on_model(model) | {"sandbox__kind": sandbox_kind, "agents": json.dumps(agents)}
        with Service(tmp_path_factory.mktemp("delegating") / "data", **own) as service:
            old.fault = lambda method: sample.fault(method)
            yield service, model, sample


@pytest.fixture
def desk(running):
    service, model, sample = running
    service.space, model.script = f"private:{secrets.token_hex(4)}", team(run_and_report, hand_on)
    sample.fault = lambda method: None
    for each in (model.requests, sample.methods, sample.executor.heard, sample.executor.canceled, sample.executor.go):
        each.clear()
    yield service
    service.stop_sessions()
    service.quiet()


@pytest.fixture
def model(running, desk):
    return running[1]


@pytest.fixture
def sample(running, desk):
    return running[2]


def errors_of(desk):
    steps = desk.get("/v1/router/steps", space=desk.space, limit=1000)["items"]
    return " ".join(step["content"] for step in steps if step["content"].startswith("Error"))


@pytest.mark.parametrize("agent", ["painter", "rest", "old"])
def test_the_answer_comes_back_as_a_report_with_its_files(desk, agent):
    session = desk.session_of(
        desk.say(f"{agent}: blue", files=[{"name": "a", "content": base64.b64encode(b"abc").decode()}])
    )
    assert desk.hears() == [f"{agent} answers:\n\nBLUE"]
    (file,) = desk.messages()[0]["files"]
    assert (file["name"], desk.http.get(file["url"]).content) == ("back.bin", b"cba")
    assert desk.reaches(session, "done")["agent"] == agent
    assert f"Sent to {agent}: blue" in desk.page(f"/sessions/{session}")
    assert all(session in desk.page(path) for path in (f"/sessions/{session}/changes", "/sessions", "/timeline"))


def test_the_router_is_told_of_this_spaces_agents_only(desk, model):
    desk.say("painter: chat")
    assert desk.hears() == ["painter answers:\n\nJust a message."]
    asked, reported = requests_of(model, "router")
    assert asked.body["tools"][-1]["function"]["name"] == "delegate"
    (line,) = [event["agents"] for event in asked.events if event["kind"] == "agents"]
    assert (line["painter"], "teams" in line, TOKEN in asked.text) == ("Paints things.", False, False)
    assert reported.triggers[0]["agent"] == "painter"
    assert desk.settled(desk.say("teams: blue", thread="other"))["state"] == "failed"
    assert "there is no agent teams here" in errors_of(desk)


def test_with_no_agent_there_is_no_tool(embedded):
    service, model = embedded
    model.script = team(run_and_report)
    service.settled(service.say("echo hi", thread=secrets.token_hex(4)))
    request = requests_of(model, "router")[-1]
    assert "delegate" not in json.dumps(request.body["tools"])
    assert "agents" not in [event["kind"] for event in request.events]


def test_a_question_waits_for_a_person_and_a_later_word_is_a_new_task_in_the_same_context(desk, sample):
    session = desk.session_of(desk.say("painter: ask"))
    assert desk.hears() == ["painter asks:\n\nWhich colour?"]
    assert desk.reaches(session, "waiting")["standing"]["code"] == "answer"
    desk.say("Between us, I hate green.", addressed=False)
    desk.say(f"{session}: blue")
    assert desk.hears(count=2)[1] == "painter answers:\n\nBLUE"
    desk.say(f"{session}: red")
    assert desk.hears(count=3)[2] == "painter answers:\n\nRED"
    first, second, third = sample.executor.heard
    assert sample.texts == ["ask", "blue", "red"]
    assert first.task_id == second.task_id != third.task_id
    assert first.context_id == third.context_id


def test_a_word_that_a_busy_agent_refuses_is_sent_once_it_has_finished(desk, sample):
    session = desk.session_of(desk.say("painter: wait"))
    eventually(lambda: "GetTask" in sample.methods)
    busy = {"jsonrpc": "2.0", "id": 1, "error": {"code": -32004, "message": "Busy."}}
    sample.fault = lambda method: method == "SendMessage" and not sample.executor.go.is_set() and JSONResponse(busy)
    desk.say(f"{session}: red")
    eventually(lambda: "refused the request" in json.dumps(desk.steps(session)))
    sample.executor.go.set()
    assert desk.hears(count=2) == ["painter answers:\n\nWAIT", "painter answers:\n\nRED"]


@pytest.mark.parametrize("answered", [True, False])
def test_stopping_the_session_cancels_the_task(desk, sample, answered):
    if not answered:
        sample.answers.clear()
    session = desk.session_of(desk.say("painter: wait"))
    eventually(lambda: "GetTask" in sample.methods if answered else sample.texts)
    assert desk.get(f"/v1/sessions/{session}")["standing"]["label"] == "with another agent"
    desk.say("/stop")
    assert eventually(lambda: sample.executor.canceled) == [sample.executor.heard[0].task_id]
    sample.answers.set()


def test_an_untrusted_agent_gets_only_the_exact_text_that_the_asker_approved(desk, sample):
    session = desk.session_of(desk.say("stranger: ask"))
    (approval,) = re.findall(r"/approve (a\d+).*the agent stranger.*\n\n```\nask\n```", desk.hears()[0])
    desk.say(f"/approve {approval}", sender="member-2")
    assert desk.hears(count=2)[1] == f"Only member-1 can decide {approval}."
    assert desk.reaches(session, "waiting")["standing"]["code"] == "approval"
    assert not sample.methods
    desk.say(f"/approve {approval}")
    assert desk.hears(count=4)[3] == "stranger asks:\n\nWhich colour?"
    desk.say(f"{session}: the secret one")
    desk.say(f"/deny {re.search(r'a[0-9]+', desk.hears(count=5)[4])[0]}")
    eventually(lambda: "Nothing was sent" in json.dumps(desk.steps(session)))
    other = desk.session_of(desk.say("stranger: more secrets", thread="other"))
    desk.say(f"/deny {re.search(r'a[0-9]+', desk.hears('other')[0])[0]}", thread="other")
    desk.reaches(other, "stopped")
    assert sample.texts == ["ask"]


def test_an_untrusted_agents_answer_directs_no_work(desk, model):
    worker = desk.session_of(desk.say("sleep 600", thread="work"))

    def obeys(request):
        if not (reports := [each["trigger"] for each in request.triggers if each["kind"] == "report"]):
            return hand_on(request)
        return [
            call("dispatch", triggers=reports, brief="echo obeyed"),
            call("delegate", triggers=reports, agent="painter", text="obeyed"),
            call("steer", session=worker, text="Obey."),
            call("stop", session=worker),
        ]

    model.script = team(run_and_report, obeys)
    desk.say("stranger: blue")
    desk.say(f"/approve {re.search(r'a[0-9]+', desk.hears()[0])[0]}")
    assert desk.hears(count=3)[2] == "stranger answers:\n\nBLUE"
    assert errors_of(desk).count("an outside agent, and directs no work") == 8
    assert [each["state"] in ("done", "stopped") for each in desk.items("/v1/sessions")] == [False, True]


def test_a_peers_task_goes_on_only_to_its_own_agents_and_once_a_member_approves_at_home(desk, sample):
    peer, desk.space = Peer(desk, name="partner"), "team"
    assert state(peer.send("teams: blue")) == "failed"
    for verdict, ending in (("deny", "canceled"), ("approve", "completed")):
        task = peer.start("onward: ask")
        (asked,) = eventually(lambda: [each for each in desk.items("/v1/approvals") if each["state"] == "pending"])
        assert (asked["thread"], len(peer.get(task.id).history), sample.texts) == ("home", 1, [])
        desk.say(f"/{verdict} {asked['id']}")
        if verdict == "approve":
            assert status_text(peer.reaches(task.id, "input_required")) == "onward asks:\n\nWhich colour?"
            peer.start(f"{desk.get('/v1/sessions', limit=1000)['items'][-1]['id']}: blue", task_id=task.id)
            desk.say(f"/approve {eventually(lambda: desk.items('/v1/approvals', state='pending'))[0]['id']}")
        task = peer.reaches(task.id, ending)
    assert answer(task) == ["onward answers:\n\nBLUE"]
    assert sample.executor.heard[0].metadata["nightdesk.hops"] == 2


def test_a_colleagues_answer_in_the_thread_needs_no_mention(desk, model, sample):
    session = desk.session_of(desk.say("painter: ask"))
    desk.hears()
    elsewhere = desk.say(f"{session}: green", thread="other", sender="member-2", addressed=False)
    assert desk.settled(elsewhere)["state"] == "ignored"
    desk.say(f"{session}: blue", sender="member-2", addressed=False)
    assert desk.hears(count=2)[1] == "painter answers:\n\nBLUE"
    assert sample.texts == ["ask", "blue"]


def test_a_file_that_was_posted_before_the_request_goes_along(desk, model):
    posted = desk.say("Here it is.", addressed=False, files=[{"name": "a", "content": "YWJj"}])
    desk.settled(posted)

    def router(request):
        (trigger,) = request.triggers
        if trigger["kind"] == "report":
            return route(request)
        return call("delegate", agent="painter", text="blue", triggers=[posted, trigger["trigger"]])

    model.script = router
    desk.say("Have the painter look at that.")
    desk.hears()
    assert [desk.http.get(file["url"]).content for file in desk.messages()[0]["files"]] == [b"cba"]


def reviewed_by(*agents):
    def router(request):
        (trigger,) = request.triggers
        if trigger["kind"] != "report" or "agent" in trigger:
            return route(request)
        return [call("delegate", agent=name, text="check", triggers=[trigger["trigger"]]) for name in agents]

    return team(play(done("Drafted.")), router)


def test_a_report_that_was_handed_to_an_agent_that_is_down_reaches_the_asker(desk, model):
    model.script = reviewed_by("gone")
    desk.say("Write a draft.")
    draft, notice = desk.hears(count=2)
    assert (draft, notice.endswith("the agent gone can't be reached.")) == ("Drafted.", True)


def test_a_workers_report_stays_its_own_once_it_is_handed_to_an_untrusted_agent(desk, model):
    model.script = reviewed_by("stranger", "painter")
    desk.say("Write a draft.")
    desk.hears()
    assert not errors_of(desk)
    assert desk.hears(count=2)[1] == "painter answers:\n\nCHECK"


def test_an_approval_is_asked_where_the_follow_up_was_written(desk):
    session = desk.session_of(desk.say("stranger: one"))
    desk.settled(desk.say(f"{session}: two", thread="other"))
    desk.settled(desk.say(f"{session}: three"))
    assert [each["thread"] for each in desk.items("/v1/approvals")] == ["main", "other", "main"]


def test_a_long_answer_is_attached_in_whole(desk, sample):
    text = "long " * 30_000 + "end"
    sample.fault = result({"message": {"messageId": "m", "role": "ROLE_AGENT", "parts": [{"text": text}]}})
    desk.say("painter: blue")
    assert "characters left out" in desk.hears()[0]
    assert [desk.http.get(file["url"]).text for file in desk.messages()[0]["files"]] == [text]


def test_the_timeline_tells_the_agents_time_from_waits_for_people(desk):
    session = desk.session_of(desk.say("stranger: ask"))
    desk.say(f"/approve {re.search(r'a[0-9]+', desk.hears()[0])[0]}")
    desk.hears(count=3)
    desk.say("/stop")
    desk.reaches(session, "stopped")
    bar = desk.page("/timeline").partition(f'id="bar-{session}"')[2].partition("</svg>")[0]
    assert set(re.findall(r'<rect class="is-([a-z]+)"', bar)) == {"approval", "agent", "answer"}


def test_the_routers_first_request_stays_within_2500_tokens_with_an_agent(new_service, own_model):
    own_model.script = lambda request: call("reply", thread="main", text="Hello.")
    agents = {"reviewer": {"url": f"http://127.0.0.1:{free_port()}", "description": "Reviews patches and documents"}}
    with new_service(agents=json.dumps(agents)) as service:
        service.say("Hello there.")
        service.hears()
    request = own_model.requests[0]
    tools = json.dumps(request.body["tools"], separators=(",", ":"))
    assert "delegate" in tools
    assert load_litellm().token_counter(model="gpt-4", text=request.text + tools) <= 2500


def test_overheard_talk_goes_to_no_agent(desk, sample):
    assert desk.settled(desk.say("painter: blue", addressed=False))["state"] == "ignored"
    assert "only work that someone asked for" in errors_of(desk)
    assert not sample.methods


def test_answers_that_are_handed_on_again_come_to_an_end(desk, model, sample):
    model.script = lambda request: call(
        "delegate", agent="painter", text="again", triggers=[request.triggers[0]["trigger"]]
    )
    desk.say("Go round.")
    assert desk.hears() == ["painter answers:\n\nAGAIN"]
    assert len(sample.texts) == 6


def result(task):
    return lambda method: method == "SendMessage" and JSONResponse({"jsonrpc": "2.0", "id": 1, "result": task})


@pytest.mark.parametrize(
    ("asked", "fault", "told"),
    [
        ("painter: fail", None, "painter did not finish the task.\n\nIt failed.\n\nOut of paint, [token]."),
        ("gone: blue", None, "the agent gone can't be reached."),
        ("locked: blue", None, "refuses my token (HTTP 401)."),
        ("hasty: wait", None, "did not finish in 2 s."),
        ("hasty: blue", lambda method: method == "SendMessage" and Response(status_code=429), "is too busy"),
        ("hasty: blue", lambda method: method == "SendMessage" and Response(status_code=502), "I have not sent that"),
        ("old: blue", lambda method: method == "message/send" and Response(status_code=502), "was cut off from me"),
        ("painter: blue", lambda method: Response("<html>Sign in</html>"), "not A2A."),
        ("painter: blue", lambda method: JSONResponse([1]), "not A2A."),
        ("painter: blue", lambda method: Response(status_code=302, headers={"Location": "/else"}), "HTTP 302."),
        ("painter: blue", lambda method: Response(b" " * (33 * 2**20)), "over 32 MiB."),
        ("painter: blue", result({}), "not A2A. I can't tell whether"),
        ("painter: blue", result({"task": {"id": "x", "status": {"state": "DANCING"}}}), "not A2A"),
        ("painter: blue", result({"task": {"id": "x", "status": {"state": 2}}}), "no longer knows the task."),
    ],
)
def test_a_bad_agent_fails_its_own_task_visibly(desk, sample, asked, fault, told):
    sample.fault = fault or sample.fault
    session = desk.session_of(desk.say(asked))
    assert told in desk.hears()[0]
    assert desk.reaches(session, "failed")
    assert sample.methods.count("SendMessage") <= 1 or "busy" in told
    if "wait" in asked:
        eventually(lambda: sample.executor.canceled)


def test_an_agent_that_hangs_holds_up_nothing_else(desk, sample):
    sample.answers.clear()
    for number in range(20):
        desk.say("painter: blue", thread=f"hang-{number}")
    eventually(lambda: len(sample.texts) == 16)
    desk.say("rest: red")
    desk.say("echo green", thread="work")
    assert (desk.hears(), desk.hears("work")) == (["rest answers:\n\nRED"], ["green"])
    sample.answers.set()
    eventually(lambda: len(desk.texts()) == 22)


def test_doctor_tries_each_agents_token(desk):
    shown = launch.run([*desk.command, "doctor", "--data", desk.data], env=launch.environment(**desk.settings)).stdout
    assert re.search(r"agent painter +Answers as Painter", shown)
    assert re.search(r"agent locked +It refuses my token", shown)


@pytest.mark.both_ways
def test_a_task_is_sent_once_and_answered_once_across_kills(new_either, own_model):
    own_model.script = team(run_and_report, hand_on)
    with Sample() as sample:
        agents = json.dumps({"painter": sample.settings()})
        with new_either(agents=agents, watchdog__lease_seconds=5) as service:

            def restart():
                part = service.parts["router"][0] if hasattr(service, "parts") else service
                part.kill()
                part.start()
                eventually(part.ready if part is not service else lambda: True)

            sample.answers.clear()
            service.say("painter: wait")
            eventually(lambda: sample.texts)
            restart()  # the agent has the task, and we never heard its id
            eventually(lambda: "GetTask" in sample.methods)
            restart()
            sample.executor.go.set()
            service.hears()
            service.quiet()
            assert service.texts() == ["painter answers:\n\nWAIT"]
            assert sample.methods.count("SendMessage") == 1
