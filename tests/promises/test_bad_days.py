"""Outages, floods and chatter: work waits, people take turns, and nothing spins or multiplies."""

import threading
import time

import pytest

from nightdesk.bench.model import Failure, call
from nightdesk.router.decide import state as router
from nightdesk.router.intake import pipeline, reminders
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.db.schema import Message, Owner, Schedule, Session, Step, Trigger
from nightdesk.shared.domain.calls import model_retries
from nightdesk.shared.domain.work import budgets
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.model.replies import Reply
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners
from nightdesk.worker import state as worker
from tests.promises import test_state_machine
from tests.promises.test_state_machine import ESTIMATOR, SETTINGS
from tests.support.scripts import Gate, done, requests_of, route, run_and_report, team

SPACE = "private:member-1"


def hear(world, text="hi", thread="a", sender="member-1", addressed=True):
    world.write(pipeline.accept, Incoming("api", SPACE, thread, sender, "member", text, addressed), SETTINGS)


def start_session(world, thread="a"):
    hear(world, thread=thread)
    world.turns_start_or_go_on()
    world.the_router_answers("dispatch")
    world.turns_start_or_go_on()
    return world.asked("s")[-1]


def worker_calls(world, lease, *calls, text=""):
    settings = test_state_machine.SETTINGS
    world.in_turn(lease, worker.commit, world.turns[lease], world.answer(calls, text), settings, ESTIMATOR)


def router_calls(world, *calls):
    lease = world.asked("router")[-1]
    world.in_turn(lease, router.commit, world.turns[lease], world.answer(calls), SETTINGS)


def fail_all(world, error):
    for lease in world.asked(""):
        failed = router.model_failed if lease.owner.startswith("router") else worker.model_failed
        world.in_turn(lease, failed, world.turns[lease], error, SETTINGS)


def texts(world):
    return [(message.thread.name, message.text) for message in world.rows(Message)]


def test_work_waits_out_an_outage_of_hours_and_each_thread_is_told_once(world):
    start_session(world)
    hear(world, thread="b")
    world.turns_start_or_go_on()
    began = world.now
    while world.now < began + 3 * 3600:
        fail_all(world, ModelError("unavailable", "503", busy=True))
        if began + 600 < world.now < began + 700:
            hear(world, "/status")
        assert world.now > began or not (texts(world) or world.write(model_retries.current))  # a blip is no news
        world.time_passes(60 if world.now > began + 60 else 4)
    assert sorted(thread for thread, text in texts(world) if "not answering" in text) == ["a", "b"]
    assert {pause.role for pause in world.write(model_retries.current)} == {"router", "worker"}
    assert len(world.rows(Step)) < 50
    world.the_router_answers("reply")
    world.work(world.asked("s")[0], ["finish"], "")
    assert ([session.state for session in world.rows(Session)], world.write(model_retries.current)) == (["done"], [])


@pytest.mark.long
def test_an_outage_shows_in_every_health_view(desk, model):
    model.script = lambda request: Failure(503, "Secret words.", retry_after=model_retries.BLIP_SECONDS)
    desk.say("echo kept")
    assert "not answering" in desk.hears()[0]
    readiness = desk.http.get("/readyz")
    assert (readiness.status_code, "not answering" in readiness.text, "Secret" in readiness.text) == (503, True, False)
    assert "Secret words" in desk.get("/v1/status")["problems"][0]
    assert 'nightdesk_paused{role="router"} 1.0' in desk.http.get("/metrics").text
    model.script = team(run_and_report)
    assert desk.hears(count=2)[1] == "kept"
    assert desk.http.get("/readyz").status_code == 200


@pytest.mark.long
def test_a_message_whose_call_hangs_holds_up_nobody_and_fails_alone(new_service, own_model):
    gate, never = Gate(), threading.Event()

    def answer(request):
        if "poison" in request.text:
            never.wait(60)
        return [call("reply", thread=trigger["thread"], text="fine") for trigger in request.triggers] or "OK"

    own_model.script = gate.holding(answer)
    with new_service(models__timeout_seconds=20) as desk:
        desk.say("first", "first")
        gate.wait()
        triggers = [desk.say("poison" if number == 2 else "hello", f"thread-{number}") for number in range(7)]
        gate.open()
        desk.hears("thread-6")
        assert desk.hears(desk.trigger(desk.say("one more", "late"))["thread"]) == ["fine"]
        assert desk.trigger(triggers[2])["state"] == "pending"  # so its call was still hanging
        desk.quiet()
        assert [desk.trigger(t)["state"] for t in triggers] == ["answered"] * 2 + ["failed"] + ["answered"] * 4
        assert desk.http.get("/readyz").status_code == 200
    never.set()


@pytest.mark.parametrize("count", [30, 130])
def test_a_colleague_is_in_the_routers_next_batch_however_much_one_person_has_sent(world, count):
    for number in range(count):
        hear(world, "long " * 1000, f"flood-{number}")
    hear(world, "short", "b", "member-2")
    world.turns_start_or_go_on()
    (lease,) = world.asked("router")
    assert '"sender": "member-2"' in world.turns[lease].events
    world.write(lambda tx: [setattr(trigger, "state", "ignored") for trigger in tx.rows(Trigger)])


@pytest.mark.long
@pytest.mark.both_ways
def test_a_colleagues_task_does_not_wait_behind_all_of_one_persons(new_either, own_model):
    gate = Gate()
    own_model.script = team(gate.holding(lambda request: time.sleep(0.1) or done(request.brief)))
    with new_either(worker__slots=1) as desk:
        for trigger in [desk.say("many", f"many-{number}") for number in range(20)]:
            desk.settled(trigger)
        desk.settled(desk.say("one", "one", sender="member-2"))
        gate.open()
        desk.quiet()
    assert [request.brief for request in requests_of(own_model, "worker")].index("one") <= 4


@pytest.mark.parametrize("look", [None, ("recall", {"open": "schedules"}), ("stop", {"job": "j9"})])
def test_talk_beside_a_waiting_session_is_read_ever_less_often_and_a_request_at_once(world, look):
    worker_calls(world, lease := start_session(world), ("start", {"command": "make"}))
    worker_calls(world, lease, text="Waiting.")
    calls = 0
    for _ in range(180):  # a line every ten seconds for half an hour
        hear(world, "chat", sender="member-2", addressed=False)
        world.time_passes(10)
        for lease in world.asked("router"):
            world.decide(lease, "reply")
        for lease in world.asked("s"):
            calls += 1
            if look:
                worker_calls(world, lease, look)
            worker_calls(world, lease, text="Still waiting.")
    assert 3 < calls <= 8
    hear(world, "the second")
    world.turns_start_or_go_on()
    (lease,) = world.asked("s")
    assert "the second" in world.turns[lease].events


@pytest.mark.parametrize("cap", ["daily_tokens", "person_daily_tokens", "session_tokens"])
def test_talk_never_spends_what_is_kept_for_requests(world, monkeypatch, cap):
    monkeypatch.setattr(test_state_machine, "SETTINGS", Settings.model_validate({"budget": {cap: 100_000}}))
    lease = start_session(world)
    answer = world.answer([("report", {"text": "Which one?", "wait": True})])
    answer.reply.usage["input_tokens"] = 80_000
    world.in_turn(lease, worker.commit, world.turns[lease], answer, test_state_machine.SETTINGS, ESTIMATOR)
    hear(world, "chat", sender="member-2", addressed=False)
    world.time_passes(6)
    assert (world.asked("s"), [text for _, text in texts(world) if "budget" in text]) == ([], [])
    hear(world, "the second")
    world.turns_start_or_go_on()
    (lease,) = world.asked("s")
    assert '"text": "chat"' in world.turns[lease].events


def test_sessions_that_wait_for_budget_rest_until_there_may_be_some(world, monkeypatch):
    leases = [start_session(world, thread) for thread in "abc"]
    monkeypatch.setattr(
        test_state_machine, "SETTINGS", Settings.model_validate({"budget": {"person_daily_tokens": 12_000}})
    )

    def waits():
        return [owner.due_at and owner.due_at - world.now for owner in world.rows(Owner, Owner.queue == "worker")]

    worker_calls(world, leases[0], ("stop", {"job": "j9"}))  # the others' calls in flight now fill the cap
    assert (waits()[0] >= 30, texts(world)) == (True, [])
    world.write(budgets.settle, world.turns[leases[1]].usage, Reply("", [], "m", usage={"input_tokens": 20_000}))
    assert waits()[0] == 0
    world.turns_start_or_go_on()
    assert (waits()[0] > 3600, "daily budget" in texts(world)[0][1]) == (True, True)
    monkeypatch.undo()
    world.turns.pop(leases[1])
    world.write(lambda tx: owners.wake(tx, tx.get_one(Owner, "s1")))


@pytest.mark.parametrize("steered", [False, True])
def test_work_that_a_schedule_started_adds_no_schedule(world, steered):
    soon = {"text": "again", "at": "1970-01-01T00:17"}
    worker_calls(world, start_session(world), ("schedule", soon), ("finish", {"outcome": "done", "text": "Set."}))
    world.turns_start_or_go_on()
    world.the_router_answers("reply")
    world.now += 60
    world.write(reminders.fire, SETTINGS)
    world.turns_start_or_go_on()
    if steered:  # without the reminder
        router_calls(
            world,
            ("reply", {"thread": "a", "text": "Again.", "triggers": ["t3"]}),
            ("steer", {"session": "s1", "text": "Go."}),
        )
    else:
        world.the_router_answers("dispatch")
    world.turns_start_or_go_on()
    worker_calls(world, world.asked("s")[0], ("schedule", soon))
    assert "only a person's own request" in world.rows(Step, Step.type == "result")[-1].content
    assert len(world.rows(Schedule)) == 1


def test_the_router_cannot_ignore_a_report_that_someone_waits_for(desk, model):
    def ignoring(request):
        (trigger,) = request.triggers
        return call("ignore", triggers=[trigger["trigger"]]) if trigger["kind"] == "report" else route(request)

    model.script = team(run_and_report, ignoring)
    desk.say("echo the answer")
    assert desk.hears() == ["the answer"]


def test_an_ignored_report_is_not_settled_by_a_reply_about_something_else(world):
    world.work(start_session(world), ["finish"], "")
    hear(world, "what time is it?")
    world.turns_start_or_go_on()
    router_calls(world, ("reply", {"thread": "a", "text": "Noon."}), ("ignore", {"triggers": ["t2"]}))
    world.turns_start_or_go_on()
    router_calls(world, ("ignore", {"triggers": ["t2"]}))
    assert texts(world) == [("a", "Noon."), ("a", "result")]


def test_reports_that_each_start_work_come_to_an_end(world):
    start_session(world)
    for _ in range(12):
        for lease in world.asked("s"):
            worker_calls(
                world, lease, *[("report", {"text": "more"})] * 2, ("finish", {"outcome": "done", "text": "x"})
            )
        world.turns_start_or_go_on()
        for lease in world.asked("router"):
            router_calls(
                world, *(("dispatch", {"triggers": [f"t{n}"], "brief": "x"}) for n in world.turns[lease].triggers)
            )
        world.turns_start_or_go_on()
    assert (len(world.rows(Session)) <= 32, world.asked("s")) == (True, [])


def test_talk_that_finds_no_budget_does_not_hold_up_a_request_that_waits_for_another_try(world):
    hear(world)
    world.turns_start_or_go_on()
    hear(world, "chat", "b", addressed=False)
    world.now += 5
    world.write(lambda tx: setattr(budgets.tally(tx, budgets.today(tx), ""), "usd", 17))
    fail_all(world, ModelError("unavailable", "500", isolated=None))
    world.turns_start_or_go_on()
    world.time_passes(4)
    world.the_router_answers("reply")
    assert texts(world) == [("a", "answer")]


def test_a_colleague_goes_first_when_a_batch_is_split(world):
    for number in range(20):
        hear(world, thread=f"flood-{number}")
    hear(world, thread="b", sender="member-2")
    world.turns_start_or_go_on()
    fail_all(world, ModelError("unavailable", "500", isolated=True))
    world.turns_start_or_go_on()
    world.the_router_answers("reply")
    assert texts(world) == [("b", "answer")]


@pytest.mark.long
def test_a_model_that_hangs_for_everyone_shows_before_its_time_out(new_service, own_model):
    gate = Gate()
    own_model.script = gate.holding(team(run_and_report))
    with new_service(models__timeout_seconds=15) as desk:
        desk.say("echo kept")
        assert "not answering" in desk.hears()[0]
        assert (desk.http.get("/readyz").status_code, sum(bool(r.triggers) for r in own_model.requests)) == (503, 1)
        gate.open()
        assert desk.hears(count=2)[1] == "kept"
