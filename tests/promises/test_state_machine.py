"""The promises, under seeded random interleavings of people, models, machines, crashes and time.

This drives the real transactions on a real SQLite store, one at a time, in orders that no running service
could be made to hit on purpose. Models and the clock are made up.
"""

import json

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from sqlalchemy import select

from nightdesk.bench.strict import find_fault
from nightdesk.daemon.protocol.frames import Hello, Result
from nightdesk.router.access.vault import Vault
from nightdesk.router.decide import state as router
from nightdesk.router.decide.sift import state as sift
from nightdesk.router.intake import pipeline
from nightdesk.router.intake.incoming import Incoming
from nightdesk.router.machines import registry
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Former, InboxItem, Job, Message, Owner, Session, Step, Trigger
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.standing import sessions as standings
from nightdesk.shared.domain.standing import times
from nightdesk.shared.domain.work import approvals, halt
from nightdesk.shared.model.context import Reader, project
from nightdesk.shared.model.models import Answer, CostEstimator
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.model.replies import Call, Reply
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import halt_state, owners
from nightdesk.shared.turns.owners import Lease, LeaseLostError
from nightdesk.worker import state as worker
from tests.support import stores

SETTINGS = Settings.model_validate({"models": {"attempts": 2}})
ESTIMATOR, LEASE_SECONDS, VAULT = CostEstimator(10_000), 15, Vault("key")

WORKER_CALLS = {
    "bash": {"command": "true"},
    "bash slowly": {"command": "make", "wait_seconds": 600},
    "start": {"command": "true"},
    "read": {"path": "a"},
    "read an image": {"path": "a.png"},
    "stop": {"job": "j1"},
    "report": {"text": "question", "wait": True},
    "finish": {"outcome": "done", "text": "result"},
    "hand_back": {"triggers": ["t2"]},
    "share": {"thread": "news", "text": "the news"},
    "write": {"junk": True},
}
COMMANDS = ["/stop", "/approve a1", "/deny a2", "/halt", "/resume"]
ROUTER_ACTS = ["dispatch", "dispatch", "dispatch", "steer", "steer", "reply", "stop", "ignore", "nothing"]


def columns_of(row):
    return {name: getattr(row, name) for name in row.__table__.columns.keys()}  # noqa: SIM118


def sift_and_next_batch(tx, owner, settings, estimator):
    """The Router's next move, after a sift that passes over nothing."""
    if sift.is_due(tx, owner.space, settings, ()):
        sift.commit(tx, owner, [(part, Reply("", [], "m")) for part in sift.take(tx, owner, settings, estimator)])
    return router.next_batch(tx, owner, settings, estimator)


class Service(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.connection = stores.in_memory()
        self.now, self.calls = 1000.0, 0
        self.turns = {}  # lease -> what its model has been asked, or None between calls
        self.steps = []
        self.write(registry.connect, Hello(1, "local", "journal", "Linux", "bubblewrap"), None, 10**9)

    def write(self, work, *args):
        with Tx(self.connection, self.now) as tx:
            result = work(tx, *args)
            tx.flush()
            tx.expunge_all()
            return result

    def rows(self, table, *where):
        return self.write(
            lambda tx: tx.scalars(select(table).where(*where).order_by(*table.__table__.primary_key)).all()
        )

    def in_turn(self, lease, work, *args):
        """As `Turn.write` does. Then take note of the turn's next move."""
        try:
            move = self.write(lambda tx: work(tx, owners.check(tx, lease), *args))
        except LeaseLostError:
            del self.turns[lease]
            return
        self.turns[lease] = move if hasattr(move, "events") else None
        if self.turns[lease]:
            messages = project(move.history, move.events, Reader("m"), ESTIMATOR.room).messages
            assert find_fault({"model": "m", "messages": messages}) is None
            stored = self.write(lambda tx: steps.history(tx, tx.get(Owner, lease.owner)))
            assert [*map(columns_of, move.history.steps)] == [*map(columns_of, stored.steps)]

    def answer(self, calls, text=""):
        made = [Call(self.call_id(), name, json.dumps(arguments)) for name, arguments in calls]
        return Answer(Reply(text, made, "m"), None)

    def call_id(self):
        self.calls += 1
        return f"c{self.calls}"

    def decide(self, lease, act):
        batch, calls = self.turns[lease], []
        for trigger in (json.loads(line) for line in batch.events.split("\n") if line.startswith('{"trigger"')):
            ids, session = [trigger["trigger"]], trigger.get("session", "s1")
            name = "reply" if act == "dispatch" and trigger["kind"] == "report" else act
            arguments = {
                "dispatch": {"triggers": ids, "brief": "task"},
                "steer": {"session": session, "text": "go on", "triggers": ids},
                "reply": {"thread": trigger["thread"], "text": "answer", "triggers": ids},
                "stop": {"session": session},
                "ignore": {"triggers": ids},
            }
            calls += [(name, arguments[name])] if name in arguments else []
        self.in_turn(lease, router.commit, batch, self.answer(calls), SETTINGS)

    def work(self, lease, names, text):
        answer = self.answer([(name.split()[0], WORKER_CALLS[name]) for name in names], text)
        self.in_turn(lease, worker.commit, self.turns[lease], answer, SETTINGS, ESTIMATOR)

    def asked(self, prefix):
        return [lease for lease, move in self.turns.items() if move and lease.owner.startswith(prefix)]

    @rule(thread=st.sampled_from("ab"), addressed=st.booleans(), text=st.sampled_from(["hi"] * 8 + COMMANDS))
    def someone_speaks(self, thread, addressed, text, space="private:member-1"):
        self.write(pipeline.accept, Incoming("api", space, thread, "member-1", "member", text, addressed), SETTINGS)
        self.turns_start_or_go_on()

    @rule()
    def the_operator_resumes(self):
        self.write(halt.resume)

    @rule()
    def turns_start_or_go_on(self):
        for due in [] if self.write(halt_state.current) else self.rows(Owner, Owner.queue != "outbox"):
            if owner := self.write(owners.claim, due.id, "test", LEASE_SECONDS):
                self.turns[Lease(owner.id, owner.generation)] = None
        for lease in [lease for lease, move in self.turns.items() if move is None]:
            step = sift_and_next_batch if lease.owner.startswith("router") else worker.next_move
            self.in_turn(lease, step, SETTINGS, ESTIMATOR)

    @precondition(lambda self: self.asked("router"))
    @rule(act=st.sampled_from(ROUTER_ACTS))
    def the_router_answers(self, act):
        self.decide(self.asked("router")[-1], act)
        self.turns_start_or_go_on()

    @precondition(lambda self: self.asked("s"))
    @rule(
        data=st.data(),
        names=st.lists(st.sampled_from(sorted(WORKER_CALLS)), max_size=3),
        text=st.sampled_from(["", "x"]),
    )
    def a_worker_answers(self, data, names, text):
        self.work(data.draw(st.sampled_from(self.asked("s"))), names, text)

    @precondition(lambda self: self.asked(""))
    @rule(data=st.data(), failure=st.sampled_from(["unavailable", "refused", "rejected", "crash"]))
    def a_model_call_fails_or_its_process_dies(self, data, failure):
        lease, error = data.draw(st.sampled_from(self.asked(""))), ModelError(failure, "made up")
        if failure == "crash":
            del self.turns[lease]
        elif lease.owner.startswith("router"):
            self.in_turn(lease, router.model_failed, self.turns[lease], error, SETTINGS)
        else:
            self.in_turn(lease, worker.model_failed, self.turns[lease], error, SETTINGS)

    @rule(how_many=st.sampled_from([1, 99]))
    def jobs_end(self, how_many):
        for job in self.rows(Job, Job.state == "open")[:how_many]:
            for _ in range(2):  # a machine may repeat itself
                files = {"a.png": "eA=="} if job.operation.type == "fetch" else {}
                result = Result(job.wire_id, "exited", 0, output="out", files=files)
                self.write(registry.record, job.machine_id, result, VAULT)

    @rule(seconds=st.sampled_from([4, 6, 20, 4000]))
    def time_passes(self, seconds):
        self.now += seconds
        self.turns_start_or_go_on()

    @invariant()
    def no_session_sleeps_through_the_end_of_what_it_awaits(self):
        for session in self.rows(Session, Session.awaited_job_id.is_not(None)):
            (owner,) = self.rows(Owner, Owner.id == session.ref)
            if self.rows(Job, Job.id == session.awaited_job_id, Job.state != "open"):
                assert owner.lease_until is not None or owner.due_at <= self.now

    @invariant()
    def no_work_is_stranded(self):
        awake = {owner.id for owner in self.rows(Owner) if owner.due_at is not None or owner.lease_until is not None}
        assert not self.rows(Trigger, Trigger.state == "pending") or "router:private:member-1" in awake
        unread = {item.session_id for item in self.rows(InboxItem, InboxItem.unread)}
        expected = {job.session_id for job in self.rows(Job, Job.state == "open", Job.announce)}
        for session in self.rows(Session):
            if not session.live:
                assert session.ref not in awake
            elif session.ref not in awake:
                assert session.id not in unread
                assert session.question or session.id in expected or self.write(approvals.awaited_by, session)

    @invariant()
    def all_of_a_sessions_time_is_marked_and_what_holds_it_up_now_ends_its_bar(self):
        def check(tx):
            tx.now += 0.5
            for session, spent in times.of(tx, tx.rows(Session), 0, tx.now).items():
                assert "unknown" not in spent.totals
                if (code := standings.of(tx, session).code) in ("answer", "halted", "budget", "idle"):
                    assert spent.parts[-1].kind == code.removesuffix("ed")

        self.write(check)

    @invariant()
    def steps_are_only_added(self):
        now = [(step.id, step.content, step.data) for step in self.rows(Step)]
        withheld = {Step.number_of(former.origin) for former in self.rows(Former)}
        assert all(
            new == old or old[0] in withheld for new, old in zip(now[: len(self.steps)], self.steps, strict=True)
        )
        self.steps = now

    def teardown(self):
        try:
            self.settle()
            self.every_request_ended_visibly()
        finally:
            self.connection.close()

    def settle(self):
        """From here on all behave well, and people answer what they are asked."""
        self.the_operator_resumes()
        self.write(approvals.cancel)
        for _ in range(40):
            self.jobs_end(99)
            self.time_passes(100)
            for lease in self.asked("router"):
                self.decide(lease, "reply")
            for lease in self.asked("s"):
                self.work(lease, ["finish"], "")
            live = [s for s in self.rows(Session) if s.live and not (s.question and s.state == "waiting")]
            if not live and not self.rows(Trigger, Trigger.state == "pending"):
                return
        raise AssertionError("the work never came to an end")

    def every_request_ended_visibly(self):
        messages, triggers = self.rows(Message), self.rows(Trigger)
        read = "\n".join(step.content for step in self.rows(Step, Step.owner_id.like("s%")))
        sessions = {session.id: session for session in self.rows(Session)}
        for trigger in (
            trigger for trigger in triggers if trigger.addressed and trigger.state not in ("ignored", "dropped")
        ):
            if trigger.state in ("answered", "failed"):
                assert any(trigger.id in message.triggers for message in messages)
                continue
            told = [m for m in messages if m.thread_id == trigger.thread_id and m.created_at >= trigger.created_at]
            reports = [t for t in triggers if t.is_report and t.thread_id == trigger.thread_id and t.id > trigger.id]
            assert told or reports
            assert f'"trigger": "{trigger.ref}"' in read or sessions[trigger.session_id].state in ("stopped", "failed")
        for report in (trigger for trigger in triggers if trigger.is_report):
            assert report.outcome == "done" or not sessions[Session.number_of(report.sender)].speculative


@pytest.mark.parametrize("examples", [15, pytest.param(60, marks=pytest.mark.long)])
def test_the_promises_hold_in_any_order_of_events(examples):
    run_state_machine_as_test(Service, settings=settings(max_examples=examples, stateful_step_count=40))


def test_a_turn_that_was_taken_over_cannot_write():
    service = Service()
    service.someone_speaks("a", True, "hi")
    (stale,) = service.asked("router")
    service.time_passes(LEASE_SECONDS)
    with pytest.raises(LeaseLostError):
        service.write(owners.check, stale)
    service.decide(stale, "dispatch")
    assert service.rows(Session) == []
    service.teardown()
