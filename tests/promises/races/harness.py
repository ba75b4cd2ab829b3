"""Runs the service's transactions against each other on PostgreSQL, from stores that share only the database."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

import psycopg

from nightdesk.daemon.protocol.frames import Hello, Result
from nightdesk.router.intake import pipeline
from nightdesk.router.intake.incoming import Incoming
from nightdesk.router.machines import registry
from nightdesk.shared.base.broker import LocalBroker
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.database import Store, create_engine
from nightdesk.shared.db.migrate import migrate
from nightdesk.shared.db.plan import NO_PLAN, Plan
from nightdesk.shared.db.schema import Base, Job, Session, Step, Usage
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.turns import owners
from nightdesk.shared.turns.owners import Lease, LeaseLostError
from nightdesk.worker import state as worker
from tests.promises.test_state_machine import ESTIMATOR, SETTINGS, VAULT, Service
from tests.support.service import eventually

REFUSALS = (LeaseLostError, ToolError, UserError, registry.RefusalError, pipeline.TooFastError)


class Database:
    """A migrated database, with a connection of the test's own, and a clock that runs `ahead` of the real one."""

    def __init__(self, url):
        migrate(create_engine(url, 600))
        self.url, self.ahead = url, 0
        self.own = psycopg.connect(url, autocommit=True)
        self.stores = [Store(create_engine(url, 600), LocalBroker()) for _ in range(3)]

    def empty(self):
        self.ahead = 0
        tables = [*Base.metadata.tables, "passage_terms"]
        deletions = "".join(f"DELETE FROM {table};" for table in tables)  # TRUNCATE is slow for so many
        restarts = "SELECT setval(oid, 1, false) FROM pg_class WHERE relkind = 'S'"
        self.own.execute(f"SET session_replication_role = replica; {deletions} {restarts}")

    def is_waiting(self, count=1):
        waiting = (
            "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"
        )
        return self.own.execute(waiting).fetchone()[0] >= count

    def close(self):
        for each in (*self.stores, self.own):
            each.close()


@dataclass
class Write:
    work: object
    plan: Plan = NO_PLAN


def alone(work, *arguments, **options):
    return Write(lambda tx: work(tx, *arguments, **options))


def said(text="hi", thread="a", addressed=True, **fields):
    return Incoming("api", fields.pop("space", "team"), thread, "member-1", "member", text, addressed, **fields)


def heard(incoming, settings=SETTINGS, limit=None):
    plan = pipeline.plan(incoming, limit=limit, settings=settings)
    return Write(lambda tx: pipeline.accept(tx, incoming, settings, limit=limit), plan)


class World(Service):
    """The state machine's actions as one process would commit them. A Worker's writes name its family."""

    def __init__(self, database, number=0):
        self.database, self.store = database, database.stores[number]
        self.calls, self.turns, self.steps = number * 10**6, {}, []

    @property
    def now(self):
        return self.write(lambda tx: tx.now)

    def begin(self):
        self.database.empty()
        self.write(registry.connect, Hello(1, "local", "journal", "Linux", "bubblewrap"), None, 10**9)
        return self

    def run(self, write, store=None, then=lambda: None):
        def work(tx):
            tx.now += self.database.ahead
            result = write.work(tx)
            then()
            return result

        return asyncio.run((store or self.store).planned(write.plan).write(work))

    def write(self, work, *arguments):
        return self.run(alone(work, *arguments))

    def turn(self, lease, work, *arguments):
        write = Write(lambda tx: work(tx, owners.check(tx, lease), *arguments))
        number = Session.number_of(lease.owner)
        return replace(write, plan=self.plan_for(number)) if number else write

    def plan_for(self, session):
        family = asyncio.run(self.store.read(lambda tx: tx.get_one(Session, session).lineage))
        return Plan(adds={Step: 2, Usage: 1}, family=family)

    def in_turn(self, lease, work, *arguments):
        try:
            move = self.run(self.turn(lease, work, *arguments))
        except LeaseLostError:
            del self.turns[lease]
        else:
            self.turns[lease] = move if hasattr(move, "events") else None

    def result(self, job):
        files = {"a.png": "eA=="} if job.operation.type == "fetch" else {}
        result = Result(job.wire_id, "exited", 0, output="the output", files=files)
        return Write(lambda tx: registry.record(tx, job.machine_id, result, VAULT), self.plan_for(job.session_id))

    def jobs_end(self, how_many):
        for job in self.rows(Job, Job.state == "open")[:how_many]:
            self.run(self.result(job))

    def time_passes(self, seconds):
        self.database.ahead += seconds
        self.turns_start_or_go_on()

    def task(self, thread="a", space="team"):
        """Start a session, and return the lease of its turn, whose model has been asked."""
        self.someone_speaks(thread, True, "Do it.", space)
        self.decide(self.asked("router")[-1], "dispatch")
        self.turns_start_or_go_on()
        return self.asked("s")[-1]

    def claim(self, name):
        return Lease(name, self.write(owners.claim, name, "test", 10**6).generation)

    def reply(self, lease, *calls, settings=SETTINGS):
        return self.turn(lease, worker.commit, self.turns[lease], self.answer(calls), settings, ESTIMATOR)

    def next_move(self, lease, settings=SETTINGS):
        return self.turn(lease, worker.next_move, settings, ESTIMATOR)

    def race(self, first, second):
        """Hold `first` between its work and its commit, until `second` has ended or waits for a lock."""
        worked, go_on = threading.Event(), threading.Event()

        def attempt(write, store, then=lambda: None):
            try:
                return self.run(write, store, then)
            except REFUSALS as refusal:
                return refusal
            finally:
                worked.set()

        with ThreadPoolExecutor(2) as threads:
            try:
                held = threads.submit(attempt, first, self.database.stores[1], lambda: (worked.set(), go_on.wait(60)))
                assert worked.wait(60)
                rival = threads.submit(attempt, second, self.database.stores[2])
                eventually(lambda: rival.done() or self.database.is_waiting())
            finally:
                go_on.set()
            return held.result(), rival.result()

    @contextmanager
    def commits_held(self, table, condition):
        """Hold each commit that has added such a row, after its last statement."""
        own = self.database.own
        own.execute(
            "CREATE OR REPLACE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql "
            "AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END';"
            f"CREATE CONSTRAINT TRIGGER held AFTER INSERT ON {table} INITIALLY DEFERRED FOR EACH ROW "
            f"WHEN ({condition}) EXECUTE FUNCTION hold(); SELECT pg_advisory_lock(1)"
        )
        try:
            yield
        finally:
            own.execute(f"SELECT pg_advisory_unlock(1); DROP TRIGGER held ON {table}")
