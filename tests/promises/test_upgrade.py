"""A store that an earlier release wrote opens whole, and its work goes on."""

import pytest
import sqlalchemy as sa
from alembic import command

from nightdesk.router.web.dashboard.chat import history
from nightdesk.shared.db import migrate
from nightdesk.shared.db.database import Tx, create_engine
from nightdesk.shared.db.schema import Base, InboxItem, Job, Session, Step, Thread, Trigger
from nightdesk.shared.domain.calls import model_retries
from nightdesk.shared.domain.work import messages
from nightdesk.shared.model.provider import ModelError
from nightdesk.worker import state as worker
from tests.promises.test_bad_days import fail_all, hear, start_session, worker_calls
from tests.promises.test_state_machine import ESTIMATOR, SETTINGS
from tests.shared.db.test_store import address  # noqa: F401

RELEASED = ["2"]


def contents(connection, tables):
    return {table.name: connection.execute(table.select().order_by(*table.primary_key)).all() for table in tables}


def upgraded(world, address, revision):  # noqa: F811
    """Copies the world into a store of that revision, and upgrades it. Returns its engine, old tables and old rows."""
    engine, old = create_engine(address, 15), sa.MetaData()
    with engine.connect() as connection:
        migrate.begin_long(connection, write=True)
        command.upgrade(migrate.alembic_config(connection), revision)
        old.reflect(connection, only=lambda name, _: name in Base.metadata.tables)
        tables, source = list(old.tables.values()), world.write(lambda tx: contents(tx, old.tables.values()))
        # A thread and its session name each other, so sessions go first.
        for name in dict.fromkeys(["machines", "sessions", "threads", "triggers", "owners", "jobs", *source]):
            for row in source[name]:
                connection.execute(old.tables[name].insert().values(row._asdict()))
        connection.commit()
    migrate.migrate(engine)
    return engine, tables, source


@pytest.mark.parametrize("revision", RELEASED)
def test_a_released_store_keeps_every_row_and_its_sessions_go_on(world, address, revision):  # noqa: F811
    worker_calls(world, start_session(world), ("start", {"command": "true"}))
    hear(world, thread="b")
    world.turns_start_or_go_on()
    fail_all(world, ModelError("refused", "No key.", cause="key"))
    engine, tables, source = upgraded(world, address, revision)
    with engine.connect() as connection, Tx(connection, world.now) as tx:
        assert contents(connection, tables) == source
        assert all(source[name] for name in ("triggers", "steps", "messages", "pauses", "tallies", "owners"))
        assert [
            model_retries.describe(pause, detailed=False).count("refuses the key")
            for pause in model_retries.current(tx)
        ] == [1, 1]
        assert [{row.space for row in tx.rows(table)} for table in (Job, InboxItem)] == [{"private:member-1"}] * 2
        assert [(trigger.wording, trigger.failures) for trigger in tx.rows(Trigger)] == [("hi", 0)] * 2
        if connection.dialect.name == "sqlite":  # PostgreSQL's counters were not copied
            owner = worker.owners.SESSION.of(tx, tx.first(Session))
            assert len(worker.next_move(tx, owner, SETTINGS, ESTIMATOR).history.steps) == 3


def test_a_reply_that_left_a_command_running_before_an_upgrade_does_not_finish_after_it(world, address):  # noqa: F811
    def advance(tx):
        session = tx.first(Session)
        session.await_until = 0
        worker.calls.advance(tx, worker.owners.SESSION.of(tx, session), session, SETTINGS)

    finish = ("finish", {"outcome": "done", "text": "It passed."})
    worker_calls(world, start_session(world), ("bash", {"command": "make"}), ("read", {"path": "a"}), finish)
    world.write(advance)
    world.write(lambda tx: tx.execute(sa.update(Step).filter_by(type="result").values(data={})))  # as it was then
    with upgraded(world, address, "2")[0].connect() as connection, Tx(connection, world.now) as tx:
        assert tx.first(Step, type="result", content="Started j1").data == {"running": "j1"}
        if connection.dialect.name == "sqlite":  # PostgreSQL's counters were not copied
            advance(tx)
            assert "still running" in tx.first(Step, type="result", newest=True).content


def test_what_no_channel_carried_before_an_upgrade_is_in_the_chat_after_it(world, address):  # noqa: F811
    def speak(tx):
        for via in ("api", "slack", None):
            thread = tx.insert(Thread(space="team", source=via or "home", name="general", via=via))
            messages.say(tx, thread, f"by {via}")

    world.write(speak)
    with upgraded(world, address, "2")[0].connect() as connection, Tx(connection, world.now) as tx:
        lines, earlier = history.page(tx, "team", None)
        assert ([line.row.text for line in lines], earlier) == (["by api", "by None"], None)
