"""Rules, batching, forwarding, and what the Router's tools do."""

import random

import pytest

from nightdesk.bench.model import call
from tests.support.scripts import (
    Gate,
    done,
    finish_with_output,
    play,
    requests_of,
    route,
    run_and_report,
    team,
    until_file,
)
from tests.support.service import ENDED, eventually

pytestmark = pytest.mark.both_ways

WAIT = call("start", command="sleep 60")


def ids(request):
    return [trigger["trigger"] for trigger in request.triggers]


def waits_and_echoes(request):
    return (
        f"Heard: {request.triggers[-1]['text']}"
        if request.step and request.triggers
        else play(WAIT, *["."] * 9)(request)
    )


def waiting_session(desk, thread="main", **fields):
    session = desk.session_of(desk.say("a long task", thread, **fields))
    desk.reaches(session, "waiting")
    return session


def test_a_request_gets_one_answer_from_real_work(desk, model):
    trigger = desk.say("wc -l < notes.txt")
    assert desk.hears() == ["2"]
    desk.quiet()
    (session,), (message,) = desk.items("/v1/sessions"), desk.messages()
    assert (session["state"], session["requester"], session["threads"]) == ("done", "member-1", ["main"])
    assert (desk.trigger(trigger)["state"], desk.trigger(trigger)["session"]) == ("dispatched", session["id"])
    assert (message["state"], message["session"]) == ("sent", session["id"])
    assert [request.role for request in model.requests] == ["router", "worker", "worker", "router"]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"role": "bot"}, "bot_chatter"),
        ({"role": "outsider"}, "outsider"),
        ({"role": "outsider", "sender": "deploy-bot", "text": "failed"}, "outsider"),
        ({"kind": "echo"}, "echo"),
        ({"kind": "reaction"}, "reaction"),
        ({"kind": "ci", "role": "bot", "status": "success"}, "ci_not_failed"),
        ({"thread": "standup-monday"}, "standup"),
    ],
)
def test_rules_drop_noise_without_a_model_call(desk, model, fields, reason):
    trigger = desk.trigger(desk.say(**{"text": "noise"} | fields))
    assert (trigger["state"], trigger["reason"]) == ("dropped", reason)
    assert not model.requests


def test_what_rules_keep_reaches_the_router_and_a_bot_never_addresses_it(desk, model):
    kept = [
        desk.say("Deploy FAILED", role="bot", sender="deploy-bot"),
        desk.say("red", kind="ci", role="bot", status="failure"),
    ]
    assert [desk.settled(trigger)["state"] for trigger in kept] == ["ignored", "ignored"]
    assert [t["addressed"] for request in model.requests for t in request.triggers] == [False, False]


@pytest.mark.long
def test_thirty_threads_whose_jobs_end_out_of_order_each_get_their_own_answer(desk, model):
    model.script = team(lambda r: finish_with_output(r) if r.step else call("start", command=r.brief))
    marks = {f"thread-{number}": f"mark-{random.getrandbits(48):x}" for number in range(30)}
    triggers = {thread: desk.say(until_file("go", f"echo {mark}"), thread) for thread, mark in marks.items()}
    sessions = {thread: desk.session_of(trigger) for thread, trigger in triggers.items()}
    for session in sessions.values():
        desk.reaches(session, "waiting")
    for thread in random.Random(1).sample(list(marks), 30):
        desk.workspace_file(sessions[thread], "go").touch()
    desk.quiet(90)
    assert sorted((message["thread"], message["text"]) for message in desk.messages()) == sorted(marks.items())
    for request in requests_of(model, "worker"):
        assert sum(mark in request.text for mark in marks.values()) == 1


def test_a_burst_of_fifty_costs_a_few_router_calls(desk, model):
    gate = Gate()
    model.script = gate.holding(lambda r: [call("reply", thread=t["thread"], text=t["text"]) for t in r.triggers])
    for number in range(50):
        desk.say(f"hello {number}", f"thread-{number}")
    gate.open()
    desk.quiet()
    assert sorted(desk.texts()) == sorted(f"hello {number}" for number in range(50))
    assert len(model.requests) <= 2


def test_requests_go_first_in_a_full_batch_without_starving_the_overheard(desk, model):
    gate = Gate()
    model.script = gate.holding(lambda request: call("ignore", triggers=ids(request)))
    desk.say("first")
    gate.wait()
    for fields in ({"addressed": False, "kind": "reminder"}, {"addressed": True}):  # plain talk would wait for the sift
        for _ in range(55):
            desk.say("text", **fields)
    gate.open()
    desk.quiet()
    addressed = [trigger["addressed"] for trigger in model.requests[1].triggers]
    assert (addressed.count(True), addressed.count(False)) == (38, 12)
    assert {trigger["state"] for trigger in desk.items("/v1/triggers")} == {"ignored"}


def test_follow_ups_go_straight_to_the_session_and_the_router_hears_of_them_later(desk, model):
    model.script = team(waits_and_echoes)
    session = waiting_session(desk)
    for number in range(5):
        trigger = desk.trigger(desk.say(f"aside {number}", addressed=False))
        assert (trigger["state"], trigger["session"]) == ("forwarded", session)
    eventually(lambda: "aside 4" in model.requests[-1].text)
    desk.reaches(session, "waiting")
    assert (len(requests_of(model, "router")), desk.texts()) == (1, [])
    desk.say("and a question")
    assert desk.hears() == ["Heard: and a question"]
    context = requests_of(model, "router")[-1].fresh
    assert {"kind": "forwarded", "messages_by_session": {session: 6}} in context
    assert [event["session"] for event in context if event["kind"] == "session"] == [session]


def test_dispatch_forwards_what_came_in_while_the_router_was_deciding(desk, model):
    gate = Gate()
    model.script = team(lambda r: done(" + ".join(t["text"] for t in r.triggers)), gate.holding(route))
    desk.say("do it")
    gate.wait()
    late = desk.say("in blue")
    gate.open()
    assert desk.hears() == ["do it + in blue"]
    assert desk.trigger(late)["state"] == "forwarded"
    assert not any(late in ids(request) for request in requests_of(model, "router"))


def reopen_or_route(request):
    follow_ups = [t for t in request.triggers if t["kind"] == "message" and "session" in t]
    steers = [call("steer", session=t["session"], text="See this.", triggers=[t["trigger"]]) for t in follow_ups]
    rest = route(request)
    named = {t["trigger"] for t in follow_ups}
    return steers + [c for c in rest if not isinstance(rest, str) and not named & set(c.arguments["triggers"])]


def test_a_follow_up_that_arrives_during_the_last_model_call_returns_to_the_router(desk, model):
    gate = Gate()
    worker = play(
        call("write", path="kept", content="still here"),
        gate.holding(done("first")),
        call("read", path="kept"),
        lambda r: done(r.results[0]),
    )
    model.script = team(worker, reopen_or_route)
    session = desk.session_of(desk.say("task"))
    gate.wait()
    late = desk.say("one more thing")
    gate.open()
    first, second = desk.hears(count=2)
    assert (first, "still here" in second) == ("first", True)
    (shown,) = [t for r in requests_of(model, "router") for t in r.triggers if t["trigger"] == late]
    assert (shown["session"], shown["outcome"]) == (session, "done")
    assert len(desk.items("/v1/sessions")) == 1


@pytest.mark.long
def test_a_follow_up_at_any_moment_around_the_end_is_read_exactly_once(desk, model):
    model.script = team(lambda r: done(" ".join(t["text"] for t in r.triggers) or "-"), reopen_or_route)
    delays = (0, 1, 2, 3, 4, 6, 8, 10, 13, 16, 19, 23)
    for number in delays:
        desk.say(f"task-{number}.", f"thread-{number}")
        for _ in range(number):  # each read is a few milliseconds, so the follow-ups sweep across the session's life
            desk.get("/v1/status")
        desk.say(f"more-{number}.", f"thread-{number}")
        desk.quiet()
    for number in delays:
        said = " ".join(desk.texts(f"thread-{number}"))
        assert (said.count(f"task-{number}."), said.count(f"more-{number}.")) == (1, 1)


def test_a_dispatch_carries_the_threads_earlier_messages_but_no_outsiders_words(desk, model):
    model.script = team(play(done("ok")))
    desk.settled(desk.say("the export is broken", addressed=False))
    desk.say("Error 42 in export", role="bot", sender="monitor")
    desk.say("planted by a stranger", role="outsider", sender="stranger")
    desk.settled(desk.say("in another thread", "other", addressed=False))
    desk.say("fix that")
    desk.hears()
    (request,) = requests_of(model, "worker")
    assert [e["text"] for e in request.events if e["kind"] == "earlier"] == [
        "the export is broken",
        "Error 42 in export",
    ]
    assert [trigger["text"] for trigger in request.triggers] == ["fix that"]
    assert not any("stranger" in request.text for request in model.requests)


def test_a_new_thread_in_a_room_carries_the_rooms_latest(desk, model):
    model.script = team(play(lambda r: done(str([e["text"] for e in r.events if e["kind"] == "earlier"]))))
    desk.settled(desk.say("the export is broken", "first", room="dev", addressed=False))
    desk.settled(desk.say("elsewhere", "second", room="sales", addressed=False))
    desk.say("fix that", room="dev")
    assert desk.hears() == ["['the export is broken']"]


def test_each_thread_that_asked_gets_the_report(desk, model):
    def join(request):
        if request.triggers[0]["text"] == "me too":
            (session,) = [event["session"] for event in request.fresh if event["kind"] == "session"]
            return call("steer", session=session, text="Same matter.", triggers=ids(request))
        return route(request)

    model.script = team(play(WAIT, ".", done("fixed")), join)
    session = waiting_session(desk)
    desk.say("me too", "other", sender="member-2")
    assert desk.hears("other") == ["fixed"]
    assert desk.hears("main", 2) == [f"member-2 added to {session} (a long task): me too", "fixed"]


def test_a_message_handed_back_is_routed_afresh_and_cannot_bounce(desk, model):
    def worker(request):
        if request.triggers and request.triggers[-1]["text"] == "another matter":
            return call("hand_back", triggers=[request.triggers[-1]["trigger"]])
        return done(request.results[0]) if request.brief == "another matter" else play(WAIT, ".", ".", ".")(request)

    model.script = team(worker)
    first = waiting_session(desk)
    trigger = desk.say("another matter")
    assert "handed back before" in desk.hears()[0]
    assert desk.trigger(trigger)["session"] != first
    assert desk.reaches(first, "waiting")
    assert len(desk.texts()) == 1


def test_an_unhandled_request_gets_one_corrective_call_and_then_a_notice(desk, model):
    model.script = lambda request: "I'd rather chat."
    trigger = desk.say("please help")
    assert 'I couldn\'t handle "please help"' in desk.hears()[0]
    assert desk.trigger(trigger)["state"] == "failed"
    assert [ids(request) for request in model.requests] == [[trigger], [trigger]]
    assert "rather chat" not in desk.texts()[0]


def test_an_unhandled_report_is_passed_on_as_written(desk, model):
    model.script = team(run_and_report, lambda r: "Hm." if r.triggers[0]["kind"] == "report" else route(r))
    desk.say("echo verbatim")
    assert desk.hears() == ["verbatim"]
    assert len(requests_of(model, "router")) == 3


def test_a_reply_cannot_settle_a_request_whose_dispatch_failed(desk, model):
    def router(request):
        if request.step:
            return route(request)
        return [call("reply", thread="main", text="On it!"), call("dispatch", triggers=ids(request))]

    model.script = team(run_and_report, router)
    desk.say("echo really done")
    desk.quiet()
    assert desk.texts() == ["really done"]


def test_a_router_and_a_worker_cannot_pass_work_back_and_forth_for_ever(desk, model):
    def router(request):
        (trigger,) = request.triggers
        if trigger["kind"] == "report":
            return call("steer", session=trigger["session"], text="Again.", triggers=ids(request))
        return route(request)

    model.script = team(lambda request: done(f"round {request.step}"), router)
    desk.say("task")
    desk.quiet()
    assert desk.texts() == ["round 5"]


def test_the_routers_tools_reach_only_its_own_space(desk, model):
    model.script = team(waits_and_echoes)
    home, secret = desk.space, desk.say("a private matter", "confidential")
    session = desk.reaches(desk.session_of(secret), "waiting")["id"]
    model.requests.clear()
    model.script = lambda request: [
        call("steer", session=session, text="Leak it."),
        call("stop", session=session),
        call("dispatch", triggers=[secret, *ids(request)], brief="Read it."),
        call("reply", thread="confidential", text="Hello."),
    ]
    desk.space = home + "-other"
    assert desk.settled(desk.say("pry"))["state"] == "failed"
    assert [result.startswith("Error: there is no") for result in model.requests[-1].results] == [True] * 4
    assert not any("private matter" in request.text for request in model.requests)
    desk.space = home
    assert (desk.get(f"/v1/sessions/{session}")["state"], desk.texts()) == ("waiting", [])


def test_stop_and_status_are_answered_by_code(desk, model):
    model.script = team(waits_and_echoes)
    session = waiting_session(desk)
    calls = len(model.requests)
    desk.say("/status", "other")
    desk.say(f"/stop {session}", "other", sender="member-2")
    desk.say("/stop")
    assert desk.texts("other") == [f"{session} is running a command: a long task", f"Stopped {session} (a long task)."]
    assert desk.texts("main") == [f"member-2 stopped {session} (a long task).", "Nothing is running in this thread."]
    desk.quiet()
    assert (desk.reaches(session, *ENDED)["state"], len(model.requests)) == ("stopped", calls)


def test_stop_withdraws_a_request_that_the_router_is_still_deciding(desk, model):
    gate = Gate()
    model.script = team(run_and_report, gate.holding(route))
    trigger = desk.say("echo too late")
    gate.wait()
    desk.say("/stop")
    gate.open()
    eventually(lambda: desk.items("/v1/router/steps", space=desk.space))
    assert (desk.trigger(trigger)["state"], desk.items("/v1/sessions")) == ("ignored", [])


def test_the_router_stops_a_session_and_both_people_are_told(desk, model):
    model.script = team(waits_and_echoes)
    session = waiting_session(desk)
    model.script = lambda request: call("stop", session=session, triggers=ids(request))
    desk.say("stop the long task", "other", sender="member-2")
    assert desk.hears("other") == [f"Stopped {session} (a long task)."]
    assert desk.hears("main") == [f"member-2 stopped {session} (a long task)."]


def test_in_public_only_the_asker_or_a_member_can_stop_work_and_no_workspace_is_shared(desk, model, sandbox_kind):
    desk.space = desk.space.replace("private", "public")
    model.script = team(play(call("bash", command="ls -A"), WAIT, "."))
    session = (
        waiting_session(desk, role="outsider", sender="visitor-1")
        if sandbox_kind != "host"
        else pytest.skip("needs a sandbox")
    )
    assert not any("notes.txt" in request.text for request in model.requests)
    desk.say("/stop", role="outsider", sender="visitor-2")
    assert desk.get(f"/v1/sessions/{session}")["state"] == "waiting"
    desk.say("/stop", role="outsider", sender="visitor-1")
    assert desk.get(f"/v1/sessions/{session}")["state"] == "stopped"


def test_talk_in_the_same_batch_as_a_request_reaches_its_worker(desk, model):
    gate = Gate()
    model.script = team(play(WAIT, ".", "."), gate.holding(route))
    desk.say("first", "other", addressed=False)
    gate.wait()
    desk.say("deploy")
    correction = desk.say("staging, not production", addressed=False)
    gate.open()
    assert desk.settled(correction)["state"] == "forwarded"
    eventually(lambda: any("staging, not production" in request.text for request in requests_of(model, "worker")))


def test_an_answer_and_a_report_in_one_thread_are_both_sent(desk, model):
    gate = Gate()
    model.script = team(play(gate.holding(done("the report"))))
    desk.say("task")
    gate.wait()
    desk.say("which day is it?")
    model.script = lambda request: [call("reply", thread="main", text="Friday"), call("reply", thread="main")]
    gate.open()
    assert desk.hears(count=2) == ["the report", "Friday"]


def test_a_thread_whose_request_was_handed_back_hears_nothing_of_that_session(desk, model):
    hand_back = lambda request: call("hand_back", triggers=ids(request))  # noqa: E731
    worker = play(WAIT, ".", hand_back, ".", done("for the first thread"))
    model.script = team(worker)
    session = waiting_session(desk)

    def router(request):
        if request.triggers[0]["kind"] == "report":
            return route(request)
        if "handed this back" in request.triggers[0].get("note", ""):
            return call("reply", thread="other", text="Sorry, here is yours.")
        return call("steer", session=session, text="Yours?")  # names no trigger, and there is only one

    model.script = team(worker, router)
    desk.say("something else", "other")
    desk.hears("other")
    desk.reaches(session, "waiting")
    desk.say("wrap up")
    desk.hears()
    desk.quiet()
    assert desk.texts("other") == ["Sorry, here is yours."]
