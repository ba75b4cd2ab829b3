"""A data folder whose store is filled by the real transactions, with no process. The test plays the models."""

import time

import sqlalchemy as sa

from nightdesk.cli.upkeep.access import write_change_feed
from nightdesk.daemon.protocol.frames import Hello, Result
from nightdesk.router.decide import state as router
from nightdesk.router.intake import pipeline
from nightdesk.router.intake.incoming import Incoming
from nightdesk.router.machines import registry
from nightdesk.router.search import index
from nightdesk.shared.db.database import create_engine
from nightdesk.shared.db.migrate import migrate
from nightdesk.shared.db.schema import Base, Job, Message, Passage, Session, Step, Trigger
from nightdesk.shared.domain.history import stream
from nightdesk.worker import state as worker
from tests.promises.test_state_machine import ESTIMATOR, SETTINGS, VAULT, Service
from tests.support import stores


class Story(Service):
    def __init__(self, data):
        data.mkdir()
        self.data, self.now, self.calls, self.connection = data, time.time() - 600, 0, None
        (data / "nightdesk.db").write_bytes(stores.migrated())
        self.move_to(data / "nightdesk.db")
        self.machine_connects("journal")

    def move_to(self, address):
        """Go on in another store, as a newly started service would."""
        self.close()
        self.turns, self.engine = {}, create_engine(address, 15)
        migrate(self.engine)
        self.connection = self.engine.connect()
        if self.engine.dialect.name == "sqlite":
            self.connection.exec_driver_sql("PRAGMA synchronous=OFF")
        else:
            self.connection.execution_options(isolation_level="AUTOCOMMIT")

    def close(self):
        if self.connection:
            self.connection.close()
            self.engine.dispose()

    def write(self, work, *args):
        return super().write(lambda tx: (work(tx, *args), write_change_feed(tx))[0])

    def machine_connects(self, journal):
        self.write(registry.keep_online, "local", None, 0)
        self.write(registry.connect, Hello(1, "local", journal, "Linux", "bubblewrap"), None, 10**9)

    def hears(self, sender, text, thread="main", space="team", addressed=True, **more):
        self.now += 1
        incoming = Incoming("api", space, thread, sender, "member", text, addressed, **more)
        return self.write(pipeline.accept, incoming, SETTINGS)

    def next_request(self, owner):
        self.now += 5
        self.turns_start_or_go_on()
        (lease,) = [lease for lease in self.asked(owner) if lease.owner == owner]
        return lease, self.turns[lease]

    def routes(self, *calls, space="team"):
        lease, batch = self.next_request(f"router:{space}")
        self.in_turn(lease, router.commit, batch, self.answer(calls), SETTINGS)
        return batch

    def works(self, session, *calls):
        lease, ask = self.next_request(session)
        self.in_turn(lease, worker.commit, ask, self.answer(calls), SETTINGS, ESTIMATOR)
        return ask

    def starts(self, sender, text, thread, space="team", **more):
        """Returns the new session's id."""
        trigger, _ = self.hears(sender, text, thread, space, **more)
        self.routes(("dispatch", {"triggers": [trigger.ref], "brief": text}), space=space)
        return self.rows(Session)[-1].ref

    def finishes(self, session, text, space="team"):
        self.works(session, ("finish", {"outcome": "done", "text": text}))
        report = self.rows(Trigger)[-1]
        self.routes(("reply", {"thread": report.thread.name, "triggers": [report.ref]}), space=space)
        self.delivers()

    def delivers(self):
        self.write(lambda tx: tx.execute(sa.update(Message).where(Message.state == "pending").values(state="sent")))

    def job_ends(self, job, output, **more):
        self.write(registry.record, "local", Result(job.wire_id, "exited", 0, output=output, **more), VAULT)

    def open_jobs(self, session):
        return self.rows(Job, Job.state == "open", Job.session_id == Session.number_of(session))

    def catches_up(self):
        """The search index and the team's stream."""
        for table in (Trigger, Message, Step):
            while stretch := self.write(index.prepare, table, max((row.id for row in self.rows(table)), default=0)):
                self.write(index.add, stretch)
        self.write(stream.catch_up)

    def finds(self, term):
        return self.write(lambda tx: tx.scalars(sa.select(Passage.id).where(index.matching(tx, [term]))).all())

    def dump(self):
        tables = Base.metadata.tables.values()
        return {t.name: sorted(repr(tuple(row)) for row in self.connection.execute(t.select())) for t in tables}

    def holding(self, text):
        """The tables in which it stands."""
        return {name for name, rows in self.dump().items() if text.lower() in " ".join(rows).lower()}
