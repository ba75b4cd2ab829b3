"""Budgets hold however many sessions race, and the panic button holds until someone resumes."""

import json
import time

import pytest

from nightdesk.bench.model import call
from nightdesk.bench.strict import prompt_tokens
from nightdesk.shared.db.schema import Message, Session, Trigger
from tests.promises import test_state_machine
from tests.support.scripts import Gate, done, play, requests_of, route, team
from tests.support.service import eventually
from tests.worker.test_worker import sleeper

PRICE = 0.00001  # dollars a token
PRICED = json.dumps({"input_cost_per_token": PRICE, "output_cost_per_token": PRICE})


def dispatch_all(request):
    guesses = [t for t in request.triggers if t["kind"] == "message" and not t["addressed"]]
    asked = route(request)
    calls = [call("dispatch", triggers=[t["trigger"]], brief="guess") for t in guesses]
    return calls + ([] if isinstance(asked, str) else asked)


def spends(request):
    time.sleep(0.1)
    return call("bash", command="true")


@pytest.mark.long
def test_twenty_sessions_racing_a_small_budget_stay_within_one_call_of_it(new_service, own_model):
    # Without the gates, the first sessions or twenty Router calls could spend it all before the last dispatch.
    router, workers = Gate(), Gate()
    own_model.script, cap = team(workers.holding(spends), dispatch_all), 2.5
    prices = {"models__router__options": PRICED, "models__worker__options": PRICED}
    with new_service(budget__daily_usd=cap, **prices) as desk:
        guesses = [desk.say("hm", f"guess-{number}", addressed=False) for number in range(3)]
        guesses = [desk.session_of(trigger) for trigger in guesses]
        own_model.script = team(workers.holding(spends), router.holding(dispatch_all))
        asked = [desk.say("task", f"thread-{number}") for number in range(20)]
        router.open()
        asked = [desk.session_of(trigger) for trigger in asked]
        workers.open()
        eventually(lambda: len(requests_of(own_model, "worker")) > 25)
        desk.kill()
        desk.start()
        held = lambda: [session["waiting_for"] for session in desk.items("/v1/sessions")[3:]] == ["budget"] * 20  # noqa: E731
        eventually(held, 90)
        desk.stop()
        desk.start()
        later = desk.say("another task", "later")
        eventually(held)

        billed = [prompt_tokens(request.body) * PRICE for request in own_model.requests]
        assert cap / 2 < sum(billed) <= cap + max(billed)
        assert [desk.get(f"/v1/sessions/{session}")["state"] for session in guesses] == ["failed"] * 3
        assert "guess" not in [request.brief for request in requests_of(own_model, "worker")[-3:]]
        assert ["daily budget" in text for text in desk.texts()] == [True]
        assert (desk.trigger(later)["state"], "budget is spent" in desk.http.get("/readyz").text) == ("pending", True)
        report = desk.run("usage").stdout
        assert all(word in report for word in ("Day", "member-1", "router", "worker", "Session"))
        for by in ("day", "person", "role", "session"):
            assert cap <= sum(row["usd"] for row in desk.get("/v1/usage", by=by)["items"]) < cap + 0.1

        own_model.script = team(lambda request: done("Finished."))
        desk.stop()
        desk.settings["budget__daily_usd"] = 10
        desk.start().quiet()
        eventually(lambda: desk.texts().count("Finished.") == 21)


def test_a_session_and_a_person_have_caps_of_their_own_and_unasked_messages_too(new_service, own_model):
    own_model.script = team(lambda request: done("Cheap.") if request.brief == "cheap" else spends(request))
    caps = {"budget__session_tokens": 8000, "budget__person_daily_tokens": 20_000, "budget__unasked_messages": 1}
    with new_service(**caps) as desk:
        session = desk.session_of(desk.say("task"))
        assert desk.hears() == [f"{session} (task) has spent its budget, and waits. To let it go on: /resume {session}"]
        calls = len(own_model.requests)
        desk.say("/resume")
        desk.hears(count=3)
        assert len(own_model.requests) > calls
        assert desk.run("resume", session).returncode == 0
        assert "daily budget" in desk.hears(count=4)[3]
        assert desk.run("resume", session).returncode == 1
        renewals = desk.get("/v1/audit", action="budget-renewed")["items"]
        assert [(each["subject"], each["acting_as"]) for each in renewals] == [(session, "member-1"), (session, None)]
        desk.say("cheap", "colleague", sender="member-2")
        assert desk.hears("colleague") == ["Cheap."]

        own_model.script = lambda request: call("reply", thread="chatter", text="Me too!")
        states = [desk.settled(desk.say("lunch?", "chatter", addressed=False))["state"] for _ in range(2)]
        assert (states, desk.texts("chatter")) == (["answered", "ignored"], ["Me too!"])


def test_work_goes_on_by_itself_the_next_day(monkeypatch):
    caps = test_state_machine.SETTINGS.budget.model_copy(update={"daily_tokens": 1})
    monkeypatch.setattr(test_state_machine, "SETTINGS", test_state_machine.SETTINGS.model_copy(update={"budget": caps}))
    world = test_state_machine.Service()
    world.someone_speaks("a", True, "hi")
    world.the_router_answers("dispatch")
    world.someone_speaks("b", False, "chatter")
    for _ in range(20):
        world.time_passes(4000)
        assert not world.asked("")
    assert (world.rows(Session)[0].state, world.rows(Trigger)[1].state, len(world.rows(Message))) == (
        "waiting",
        "ignored",
        1,
    )
    world.time_passes(8000)
    assert world.asked("s")
    monkeypatch.undo()
    world.teardown()


@pytest.mark.both_ways
def test_halt_stops_every_call_and_job_and_outlasts_a_restart(desk, model, way):
    (command, running), (left_behind, lingering), gate = sleeper(), sleeper(), Gate()

    def worker(request):
        if request.brief == "job":
            moves = call("bash", command=f"{left_behind} &"), call("start", command=command), "."
            return play(*moves)(request)
        return gate.holding(done("from before the halt"))(request) if request.brief == "thinks" else done("new")

    model.script = team(worker)
    desk.reaches(desk.session_of(desk.say("job", "job")), "waiting")
    desk.say("thinks", "thinks")
    gate.wait()
    eventually(lambda: running() and lingering())
    assert desk.person("member-2").run("halt").returncode == 0
    gate.open()
    eventually(lambda: not running() and not lingering())
    calls = len(model.requests)
    if way == "embedded":
        desk.kill()
        desk.start()
    stored = [desk.say("later", thread) for thread in ("later", "later-too")]
    desk.say("/status", "status")
    desk.reaches(desk.items("/v1/sessions")[0]["id"], "queued")
    eventually(lambda: not desk.get("/v1/status")["pending_messages"])
    assert [desk.trigger(trigger)["state"] for trigger in stored] == ["pending"] * 2
    assert [text.startswith("I've been halted") for text in desk.texts()] == [True, True]
    assert (len(model.requests), desk.http.get("/readyz").status_code) == (calls, 503)

    model.script = team(lambda r: done(next((e["state"] for e in r.fresh if e["kind"] == "job"), "afresh")))
    assert desk.run("resume").returncode == 0
    desk.quiet()
    assert [desk.texts(thread)[-1] for thread in ("job", "thinks", "later-too")] == ["stopped", "afresh", "afresh"]
