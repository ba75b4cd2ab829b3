"""How sessions, triggers and messages stand, and how a session's time is split, on a clock that the test moves."""

import asyncio
import re
from types import SimpleNamespace

import pytest

from nightdesk.daemon.protocol.frames import Allowed, Asking, Hello
from nightdesk.router.intake import pipeline, release
from nightdesk.router.intake.incoming import Incoming
from nightdesk.router.machines import registry
from nightdesk.router.web.dashboard.pages import home, timeline
from nightdesk.router.web.dashboard.visit import Visit
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.schema import Approval, Job, Message, Owner, Pull, Session, Stretch, Trigger
from nightdesk.shared.domain.standing import dismissals, drops, rows, times, triggers
from nightdesk.shared.domain.standing.base import Setup
from nightdesk.shared.domain.standing.sessions import IS_WORKING
from nightdesk.shared.domain.work import approvals, halt, jobs, sessions
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import marks
from nightdesk.watchdog.sweep import old_rows
from nightdesk.worker import state as worker
from tests.promises import test_state_machine as played
from tests.promises.test_state_machine import SETTINGS
from tests.support.in_process import WorldStore
from tests.support.paths import ROOT

POOR = Settings.model_validate({"budget": {"session_tokens": 1, "daily_tokens": 1}})


@pytest.fixture(autouse=True)
def long_leases(monkeypatch):
    monkeypatch.setattr(played, "LEASE_SECONDS", 1000)


def stands(world, table, number=1):
    """The standing, which must be the same whether it is read alone or as part of a list."""

    def read(tx, ahead):
        rows.read_ahead(tx, tx.rows(table) if ahead else [])
        return rows.of(tx, tx.get(table, number))

    alone = world.write(read, False)
    assert alone == world.write(read, True)
    return alone


def working(world):
    return world.write(lambda tx: tx.count(Session, IS_WORKING))


def spent(world, since=0, until=None):
    return world.write(lambda tx: next(iter(times.of(tx, [tx.get(Session, 1)], since, until or tx.now).values())))


def split(world, **period):
    return [(kind, end - start) for start, end, kind in spent(world, **period).parts]


def start(world):
    world.someone_speaks("a", True, "task")
    world.the_router_answers("dispatch")


def answers(world, *calls, after=0):
    world.now += after
    world.work(world.asked("s")[0], calls, "" if calls else "Waiting.")


def job_ends(world, after):
    world.now += after
    world.jobs_end(99)
    world.turns_start_or_go_on()


def on_session(world, act, *arguments):
    world.write(lambda tx: act(tx, tx.get(Session, 1), *arguments))


def stop(world):
    world.someone_speaks("a", True, "/stop")


def connect(world):
    world.write(registry.connect, Hello(1, "local", "journal", "Linux", "bubblewrap"), None, 10**9)


def test_a_sessions_time_is_split_by_what_it_did_and_an_earlier_run_is_kept(world):
    world.someone_speaks("a", True, "task")
    world.decide(world.asked("router")[0], "dispatch")
    assert stands(world, Session).code == "queued"
    world.time_passes(1)
    assert stands(world, Session).code == "working"
    answers(world, "bash slowly", after=2)
    assert stands(world, Session).label == "running a command"
    job_ends(world, 30)
    answers(world, "report", after=3)
    assert (stands(world, Session).code, stands(world, Session).detail) == ("answer", "It asks: question")
    world.now += 500
    world.someone_speaks("a", True, "yes")
    answers(world, "share", after=5)
    assert stands(world, Session).code == "approval"
    world.now += 60
    world.write(lambda tx: approvals.decide(tx, tx.get(Approval, 1), "denied"))
    world.turns_start_or_go_on()
    answers(world, "finish", after=6)
    first = [("queue", 1), ("model", 2), ("command", 30), ("model", 3), ("answer", 500), ("model", 5)]
    first += [("approval", 60), ("model", 6)]
    assert (split(world), stands(world, Session).code) == (first, "done")

    world.now += 10_000
    on_session(world, sessions.reopen)
    world.now += 7
    stop(world)
    assert split(world) == [*first, ("queue", 7)]
    assert (spent(world).runs, spent(world).ends) == (2, {1607: "done", 11_614: "stopped"})
    assert split(world, since=1010, until=1040) == [("command", 23), ("model", 3), ("answer", 4)]
    assert split(world, since=2000, until=3000) == []


@pytest.mark.parametrize("then", ["back", "stopped"])
def test_a_session_on_an_offline_machine_is_not_working(world, then):
    start(world)
    answers(world, "bash slowly")
    world.now += 10
    world.write(registry.keep_online, "local", None, 0)
    world.now += 100
    assert stands(world, Session).label == stands(world, Trigger).label == "waiting for its machine"
    assert split(world) == [("command", 10), ("machine", 100)]
    connect(world) if then == "back" else stop(world)
    world.now += 5
    assert split(world) == [("command", 10), ("machine", 100), *([("command", 5)] if then == "back" else [])]
    assert stands(world, Session).code == ("command" if then == "back" else "stopped")


def test_a_model_that_goes_on_beside_an_offline_machine_is_working(world):
    start(world)
    answers(world, "start")
    world.write(registry.keep_online, "local", None, 0)
    assert stands(world, Session).code == "working"


@pytest.mark.parametrize("then", ["resumed", "stopped"])
def test_a_halt_shows_on_sessions_and_on_requests(world, then):
    start(world)
    world.now += 2
    world.write(halt.halt, "member-1")
    world.someone_speaks("b", True, "another")
    world.now += 50
    assert {stands(world, Session).code, stands(world, Trigger).code, stands(world, Trigger, 2).code} == {"halted"}
    assert split(world) == [("model", 2), ("halt", 50)]
    world.the_operator_resumes() if then == "resumed" else stop(world)
    world.now += 1
    assert split(world) == [("model", 2), ("halt", 50), *([("queue", 1)] if then == "resumed" else [])]


@pytest.mark.parametrize(("trusts", "kind"), [(False, "owner"), (True, "approval")])
def test_a_command_waits_for_its_machines_owner_until_they_allow_it(world, trusts, kind):
    start(world)
    answers(world, "bash slowly")
    world.write(lambda tx: setattr(tx.get(Session, 1).machine, "trusts_server", trusts))
    world.write(registry.asking, "local", Asking(job := world.rows(Job)[0].wire_id))
    world.now += 40
    assert (stands(world, Session).code, split(world)) == (kind, [(kind, 40)])
    world.write(registry.allowed, "local", Allowed(job))
    world.now += 9
    assert (stands(world, Session).code, split(world)) == ("command", [(kind, 40), ("command", 9)])


def test_a_bar_has_the_wait_for_a_pull_requests_approval_and_then_for_its_review(world):
    def ask(tx, session):
        pull = tx.insert(Pull(space=session.space, session=session, source="f", repository="r", branch="b", base="m"))
        approvals.ask_to_open(tx, pull, "open it", "The change.", public=False)

    def drawn():
        visit = Visit(SimpleNamespace(settings=SETTINGS), None, {})
        return [(shape.kind, round(shape.width)) for shape in world.write(timeline.load, visit)["bars"][0].shapes]

    start(world)
    on_session(world, ask)
    answers(world, "finish", after=10)
    world.jobs_end(99)
    world.now += 30
    assert (stands(world, Session).code, drawn(), working(world)) == ("approval", [("model", 25), ("approval", 75)], 0)
    world.write(lambda tx: approvals.decide(tx, tx.get(Approval, 1), "approved"))
    assert working(world) == 1
    world.write(lambda tx: setattr(tx.get(Pull, 1), "state", "open"))
    world.write(lambda tx: jobs.end_service_job(tx, tx.first(Job, newest=True), "exited", "Opened.", 0))
    world.turns_start_or_go_on()
    answers(world, "finish", after=10)
    world.jobs_end(99)
    world.now += 50
    parts = [("model", 10), ("approval", 30), ("model", 10), ("review", 50)]
    assert (stands(world, Session).code, split(world), drawn(), working(world)) == ("review", parts, parts, 0)
    on_session(world, sessions.stop, "member-1")


def test_a_command_that_waits_for_an_approval_does_not_count_as_work(world):
    start(world)
    answers(world, "start")
    answers(world)
    assert working(world) == 1
    world.write(lambda tx: setattr(tx.get(Session, 1).machine, "trusts_server", True))
    world.write(registry.asking, "local", Asking(world.rows(Job)[0].wire_id))
    assert (stands(world, Session).code, working(world)) == ("approval", 0)


def test_a_failed_call_and_a_dead_process_are_not_the_models_time(world):
    start(world)
    world.now += 3
    lease = world.asked("s")[0]
    world.in_turn(lease, worker.model_failed, world.turns[lease], ModelError("refused", "no key"), SETTINGS)
    assert stands(world, Session).label == "waiting for its model"
    world.time_passes(100)
    world.turns.clear()  # its process dies in the next call
    world.time_passes(2000)
    answers(world, "finish", after=1)
    assert split(world) == [("model", 3), ("retry", 100), ("recovery", 2000), ("model", 1)]


def test_a_session_at_a_cap_says_which(world, monkeypatch):
    start(world)
    monkeypatch.setattr(played, "SETTINGS", POOR)
    answers(world, "write")
    world.now += 70
    assert stands(world, Session).detail.startswith("Today's budget for the whole service is spent")
    assert split(world) == [("budget", 70)]
    stop(world)


def test_without_a_model_or_a_worker_a_session_says_so(world):
    world.someone_speaks("a", True, "task")
    world.decide(world.asked("router")[0], "dispatch")

    def under(tx, setup):
        tx.notes[Setup] = setup
        return rows.of(tx, tx.get(Session, 1)).code

    setups = Setup(), Setup(has_model=False), Setup(worker_seconds=15)
    assert [world.write(under, setup) for setup in setups] == ["queued", "no_model", "no_worker"]


def test_a_long_session_keeps_few_marks_at_hand_and_retention_deletes_the_rest(world):
    start(world)
    for _ in range(50):
        answers(world, "bash slowly", after=1)
        job_ends(world, 2)
    answers(world, "finish", after=1)
    assert len(world.rows(Owner, Owner.id == "s1")[0].marks) <= marks.MOST
    assert spent(world).totals == {"model": 51, "command": 100}
    assert spent(world, since=1060, until=1090).totals == {"model": 10, "command": 20}

    kept = Settings.model_validate({"retention": {"enabled": True}})
    for days, stretches in ((89, True), (2, False)):
        world.now += days * 86400
        asyncio.run(old_rows.sweep(WorldStore(world), kept))
        assert bool(world.rows(Stretch)) == stretches
    (first, *_), totals = spent(world).parts, spent(world).totals
    assert (first.kind, first.start, sum(totals.values())) == ("unknown", 1000, 151)


def test_a_session_from_before_marks_has_its_time_as_not_recorded(world):
    start(world)
    answers(world, "finish", after=8)
    world.write(lambda tx: setattr(tx.get(Owner, "s1"), "marks", None))
    world.now += 100
    assert (split(world), spent(world).ends) == ([("unknown", 8)], {1008: "done"})


def test_a_held_message_is_held_until_it_is_released_or_dismissed(world):
    def held():
        return [trigger.id for trigger in world.rows(Trigger, triggers.IS_HELD)]

    for text in ("one", "two"):
        world.write(pipeline.accept, Incoming("api", "private:member-1", "a", "x", "outsider", text, True), SETTINGS)
    assert (stands(world, Trigger).code, held()) == ("held", [1, 2])
    world.write(lambda tx: dismissals.dismiss(tx, tx.get(Trigger, 1)))
    assert (stands(world, Trigger).code, held()) == ("dismissed", [2])
    for ref in ("t1", "t2"):
        world.write(lambda tx, ref=ref: pipeline.accept(tx, release.as_request(tx, ref, "member-1", None), SETTINGS))
    assert (stands(world, Trigger).code, held()) == ("released", [])
    assert stands(world, Trigger, 2).detail == "member-1 passed it on to the agent, as t4."


def test_a_request_shows_the_notice_that_it_got_and_no_later_one(world, monkeypatch):
    def said(number):
        return [each.text[:16] for each in world.write(lambda tx: triggers.said_about(tx, tx.get(Trigger, number)))]

    world.someone_speaks("a", True, "first")
    world.the_router_answers("reply")
    world.now += 10
    with monkeypatch.context() as patch:
        patch.setattr(played, "SETTINGS", POOR)
        world.someone_speaks("a", True, "second")
    assert stands(world, Trigger, 2).label == "waiting for budget"
    assert (said(1), said(2)) == (["answer"], ["I've reached a d"])
    world.time_passes(86400)
    world.the_router_answers("reply")
    assert (stands(world, Trigger, 2).code, said(2)) == ("answered", ["I've reached a d", "answer"])


def test_an_answer_that_was_not_delivered_shows_on_its_request_and_can_be_dismissed(world):
    def change(tx, **columns):
        for name, value in columns.items():
            setattr(tx.get(Message, 1), name, value)

    world.someone_speaks("a", True, "hello")
    world.the_router_answers("reply")
    with pytest.raises(UserError, match="m1 has not failed"):
        world.write(lambda tx: dismissals.dismiss(tx, tx.get(Message, 1)))
    world.write(lambda tx: change(tx, error="the webhook answered 503"))
    assert stands(world, Trigger).label == "answer not delivered yet"
    world.write(lambda tx: change(tx, state="failed"))
    assert stands(world, Trigger).detail == "The webhook answered 503. It is not tried again."
    world.write(lambda tx: change(tx, draft="approved"))
    visit = Visit(SimpleNamespace(channels={}), SimpleNamespace(person="member-1"), {})
    assert [each.id for each in world.write(home._needs, visit, 0)["undelivered"]] == [1]
    world.write(lambda tx: dismissals.dismiss(tx, tx.get(Message, 1)))
    assert (world.rows(Message)[0].dismissed, stands(world, Message).code) == (True, "undelivered")


def test_a_dismissal_ends_when_the_session_is_reopened(world):
    start(world)
    on_session(world, sessions.fail, "it broke")
    on_session(world, dismissals.dismiss)
    assert world.rows(Session)[0].dismissed
    on_session(world, sessions.reopen)
    assert not world.rows(Session)[0].dismissed


def test_every_reason_that_the_source_drops_for_is_put_in_words():
    source = "\n".join(path.read_text() for path in (ROOT / "router").rglob("*.py"))
    given = re.findall(r'(?<!kind, )\bdrop ?= ?(?:[\w.]+ or |None if [\w. ]+ else )?"(\w+)"', source)
    rules = (ROOT / "router/intake/filtering/rules.py").read_text()
    reasons = {*given, *re.findall(r'return "(\w+)"', rules)} - {"barred", "noise"}  # which are for replays
    assert len(reasons) > 25
    assert sorted(reasons - drops.REASONS.keys()) == []
    assert "standup" in drops.explain("standup")[0]
