"""The store on both databases: migrations, commit order, and turns that die."""

import asyncio
import random
import threading
import time
from functools import partial

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from nightdesk.router.decide.loop import RouterLoop
from nightdesk.router.intake import earlier, pipeline
from nightdesk.router.intake.incoming import Attachment, Incoming
from nightdesk.shared.base.broker import LocalBroker
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.db import writer
from nightdesk.shared.db.database import Store, create_engine
from nightdesk.shared.db.migrate import migrate
from nightdesk.shared.db.plan import NO_PLAN, Plan, Rows
from nightdesk.shared.db.schema import Base, Change, Message, Owner, Thread, Trigger
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns.background import periodic
from nightdesk.shared.turns.runner import MAX_RECOVERIES, Turns
from nightdesk.watchdog.sweep.sweeper import sweep

SETTINGS = Settings.model_validate({})


@pytest.fixture(params=["sqlite", "postgresql"])
def address(request, tmp_path):
    return request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else tmp_path / "db"


def open_store(address, broker=None, lease_seconds=15):
    migrate(engine := create_engine(address, lease_seconds))
    return Store(engine, broker or LocalBroker())


def hear(tx, text="hi"):
    return pipeline.accept(tx, Incoming("api", "team", "main", "member-1", "member", text, True), SETTINGS)


def test_migrations_build_the_schema_and_a_newer_store_is_refused(address):
    engine = create_engine(address, 15)
    for _ in range(2):
        migrate(engine)
    with engine.begin() as connection:
        mapped = {"include_name": lambda name, *_: not (name or "").startswith("passage_terms")}
        assert compare_metadata(MigrationContext.configure(connection, opts=mapped), Base.metadata) == []
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = 'from-the-future'")
    with pytest.raises(UserError, match="newer Nightdesk"):
        migrate(engine)


def test_a_transaction_that_fails_leaves_nothing(address):
    async def main():
        store = open_store(address)
        with pytest.raises(ZeroDivisionError):
            await store.write(lambda tx: (hear(tx), 1 / 0))
        return await store.read(lambda tx: (tx.count(Trigger), tx.count(Change)))

    assert asyncio.run(main()) == (0, 0)


def test_a_call_that_fails_after_a_commit_is_logged_and_holds_up_no_other(tmp_path, caplog):
    told = []

    def work(tx):
        tx.after_commit(divmod, 1, 0)
        tx.after_commit(told.append, "committed")

    async def main():
        await open_store(tmp_path / "store.db").write(work)

    asyncio.run(main())
    assert told == ["committed"]
    assert "ZeroDivisionError" in caplog.text


def test_a_read_that_raises_stop_iteration_is_answered(tmp_path):
    async def main():
        await asyncio.wait_for(open_store(tmp_path / "db").read(lambda tx: next(iter([]))), 30)

    with pytest.raises(RuntimeError, match="StopIteration"):
        asyncio.run(main())


def in_one_commit(address, monkeypatch, *works, cancel=None, plans=None):
    """What each of these gave, the texts then stored, and the number of commits. The write "first" leads them."""
    monkeypatch.setattr(writer, "_SHARE_SECONDS", 60)
    queued, commits = threading.Event(), []

    async def main():
        store = open_store(address)
        sa.event.listen(store._engine, "commit", commits.append)
        first = lambda tx: (hear(tx, "first"), queued.wait(60))  # noqa: E731
        planned = ((store.planned((plans or {}).get(work, NO_PLAN)), work) for work in (first, *works))
        writes = [asyncio.create_task(view.write(work)) for view, work in planned]
        await asyncio.sleep(0)
        if cancel:
            writes[cancel].cancel()
        queued.set()
        given = [type(each) for each in await asyncio.gather(*writes, return_exceptions=True)]
        texts, changes = await store.read(lambda tx: ([t.text for t in tx.rows(Trigger)], tx.count(Change)))
        assert changes == len(texts)
        assert await store.read(lambda tx: tx.count(Thread)) == 1
        return given, texts, len(commits)

    return asyncio.run(main())


def twin_thread(tx):
    hear(tx, "refused by the database")
    tx.add(Thread(space="team", source="api", name="main", mode="proactive", via="api"))


def write_after_a_failed_flush(tx):
    try:
        twin_thread(tx)
        tx.flush()
    finally:
        tx.insert(Thread(space="team", source="api", name="left over", mode="proactive", via="api"))


@pytest.mark.parametrize(
    ("work", "error"),
    [
        (lambda tx: (hear(tx), 1 / 0), ZeroDivisionError),
        (lambda tx: (hear(tx), next(iter([]))), RuntimeError),
        (twin_thread, sa.exc.IntegrityError),
        (write_after_a_failed_flush, sa.exc.PendingRollbackError),
    ],
)
def test_writes_that_share_a_commit_fail_alone(address, monkeypatch, work, error):
    found = in_one_commit(address, monkeypatch, lambda tx: hear(tx, "cancelled"), hear, work, cancel=1)
    assert found == ([tuple, asyncio.CancelledError, tuple, error], ["first", "hi"], 1)


@pytest.mark.parametrize(
    ("need", "error"),
    [
        (Rows(Thread, name=5), TypeError),  # before anything is sent
        (Rows(Thread, id=object()), sa.exc.ProgrammingError),  # the same, from the driver
        (Rows(Thread, id=2**70), sa.exc.DataError),  # from the server
    ],
)
def test_a_plan_that_fails_in_a_shared_commit_undoes_no_other_write(postgres, monkeypatch, need, error):
    def unreached(tx):
        hear(tx, "unreached")

    found = in_one_commit(postgres.new_database(), monkeypatch, hear, unreached, plans={unreached: Plan([need])})
    assert found == ([tuple, tuple, error], ["first", "hi"], 1)


@pytest.mark.parametrize("number", [2**70, object()])
def test_a_bad_value_in_a_plan_is_no_outage(postgres, number):
    async def main():
        store = open_store(postgres.new_database())
        views = store.planned(Plan([Rows(Thread, id=number)])), store
        bad, behind = await asyncio.gather(*(view.write(hear) for view in views), return_exceptions=True)
        store.close()
        return isinstance(bad, sa.exc.DataError | sa.exc.ProgrammingError), type(behind), store.stuck

    assert asyncio.run(main()) == (True, tuple, False)


def test_a_rate_limit_may_be_so_high_that_it_is_none(address):
    settings = Settings.model_validate({"router": {"sender_per_minute": 10**10}})
    incoming = Incoming("api", "team", "main", "member-1", "member", "hi", True)

    async def main():
        store = open_store(address).planned(pipeline.plan(incoming, limit="refuse", settings=settings))
        trigger, _ = await store.write(pipeline.accept, incoming, settings, limit="refuse")
        store.close()
        return trigger.state

    assert asyncio.run(main()) == "pending"


def test_the_talk_before_a_new_thread_is_found_without_reading_all_of_its_room(postgres):
    def say(tx, thread, *files):
        incoming = Incoming("api", "team", thread, "member-1", "member", "hi", False, room="general", files=files)
        return pipeline.accept(tx, incoming, SETTINGS)[0]

    def fill(tx):
        say(tx, "old", Attachment("old.txt", b"x"))
        columns = [column for column in Trigger.__table__.c if column.key != "id"]
        copies = sa.select(*columns).join(sa.func.generate_series(1, 3000).table_valued("n"), sa.true())
        tx.execute(sa.insert(Trigger.__table__).from_select(columns, copies.where(Trigger.id == say(tx, "old").id)))
        posted, asked = say(tx, "old", Attachment("new.txt", b"x")), say(tx, "new")
        tx.execute(sa.text("ANALYZE triggers, threads"))
        return posted.id, asked.id

    def look(tx, number):
        read = sa.text("SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'triggers'")
        before, (talk,) = tx.scalar(read), earlier.before_each(tx, [[tx.get(Trigger, number)]])
        return [trigger.id for trigger in talk.posts], tx.scalar(read) - before

    async def main():
        store = open_store(postgres.new_database())
        posted, asked = await store.write(fill)
        with_files, rows_read = await store.read(look, asked)
        store.close()
        assert with_files == [posted]
        assert 20 < rows_read < 300

    asyncio.run(main())


@pytest.mark.parametrize("flushed", [False, True])
def test_no_write_is_told_of_success_when_its_shared_commit_is_lost(address, monkeypatch, flushed):
    def lose_all(tx):
        """As a full disk does to SQLite, or a restart to PostgreSQL."""
        if isinstance(address, str):
            tx.execute(sa.text("SELECT pg_terminate_backend(pg_backend_pid())"))
        tx.execute(sa.text("CREATE TRIGGER no BEFORE INSERT ON threads BEGIN SELECT RAISE(ROLLBACK, 'full'); END"))
        (tx.add if flushed else tx.insert)(Thread(space="team", source="api", name="new", mode="proactive", via="api"))

    given, texts, _ = in_one_commit(address, monkeypatch, hear, lose_all, lambda tx: hear(tx, "later"))
    assert all(issubclass(each, sa.exc.DBAPIError) for each in given[:3])
    assert (given[3], texts) == (tuple, ["later"])


def test_a_cursor_misses_nothing_while_several_processes_write(address):
    async def main():
        stores, seen = [open_store(address) for _ in range(4)], [0]
        slowly = lambda tx, number: (hear(tx), time.sleep(number % 3 / 500))  # noqa: E731
        writing = asyncio.gather(*(store.write(slowly, number) for store in stores for number in range(20)))
        while True:
            finished = writing.done()
            newer = sa.select(Trigger.id).where(Trigger.id > seen[-1]).order_by(Trigger.id)
            seen += await stores[0].read(lambda tx, newer=newer: tx.scalars(newer).all())
            if finished:
                await writing
                return seen

    assert asyncio.run(main()) == list(range(81))


def test_a_frozen_transaction_times_out_and_commits_nothing(postgres):
    address, inside, thaw = postgres.new_database(), threading.Event(), threading.Event()

    async def main():
        frozen, other = open_store(address, lease_seconds=3), open_store(address)
        stuck = asyncio.create_task(frozen.write(lambda tx: (hear(tx, "stale"), inside.set(), thaw.wait(60))))
        await asyncio.to_thread(inside.wait)
        await other.write(hear, "fresh")
        assert not stuck.done()
        thaw.set()
        with pytest.raises(sa.exc.DBAPIError):
            await stuck
        return await other.read(lambda tx: tx.scalars(sa.select(Trigger.text)).all())

    assert asyncio.run(main()) == ["fresh"]


def test_recoveries_are_capped_and_the_request_fails_visibly(tmp_path):
    class Hanging(RouterLoop):
        """Stands for a process that dies in each turn: nothing renews its lease."""

        turns = 0

        def __init__(self):
            pass

        async def run(self, turn):
            self.turns += 1
            await asyncio.Event().wait()

        def give_up(self, tx, owner):
            self.gave_up_after = self.turns
            super().give_up(tx, owner)

    async def main():
        broker, loop = LocalBroker(), Hanging()
        brief = Settings.model_validate({"watchdog": {"lease_seconds": 0.05}})
        store = open_store(tmp_path / "db", broker)
        sweeps = periodic("The sweep", partial(sweep, store, broker, brief), brief.watchdog.lease_seconds / 3)
        running = asyncio.gather(Turns(store, broker, "test", 0.05).serve(loop, 99), sweeps)
        await store.write(hear)
        async with asyncio.timeout(30):
            while not (said := await store.read(lambda tx: tx.scalars(sa.select(Message.text)).all())):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        running.cancel()
        return said, loop.gave_up_after

    said, turns = asyncio.run(main())
    assert (["interrupted again and again" in text for text in said], turns) == ([True], MAX_RECOVERIES + 1)


def test_the_space_filter_reaches_every_shape_of_query(address):
    def seen(tx):
        shapes = [
            sa.select(Change.space),
            sa.select(Thread.space).join(Trigger),
            sa.select(Trigger.space).group_by(Trigger.space),
            sa.select(Owner.space).where(Owner.space.in_(sa.select(Trigger.space))),
        ]
        found = [sorted(tx.scalars(shape)) for shape in shapes]
        found.append(sorted(row.space for number in range(1, 5) if (row := tx.get(Thread, number))))
        return found, tx.count(Change)

    async def main():
        store = open_store(address)
        for space in ("team", "private:a", "private:b", "public:c"):
            await store.write(
                pipeline.accept, Incoming("api", space, "main", "member-1", "member", "hi", True), SETTINGS
            )
        for audience, spaces in [
            (Audience.of_person("a", []), ["private:a", "public:c", "team"]),
            (Audience.of_prompts("private:b"), ["private:b", "team"]),
            (Audience.of_prompts("team"), ["team"]),
            (Audience.of_prompts("public:c"), ["public:c"]),
        ]:
            assert await store.seen_by(audience).read(seen) == ([spaces] * 5, len(spaces))

    asyncio.run(main())


def test_direct_reads_and_writes_agree_with_the_orms(address):
    chance, spaces = random.Random(1), ["team", "private:a", "private:b", "public:x"]
    audiences = [None, Audience.of_person("a", []), *map(Audience.of_prompts, spaces)]

    def columns(row):
        return {name: getattr(row, name) for name in Trigger.__table__.columns.keys()}  # noqa: SIM118

    def change(tx):
        incoming = Incoming("api", chance.choice(spaces), chance.choice("xyz"), "member-1", "member", "a%\0b", False)
        trigger = tx.get_one(Trigger, chance.randint(1, pipeline.accept(tx, incoming, SETTINGS)[0].id))
        trigger.files, trigger.addressed = [chance.randrange(9)], chance.random() < 0.5
        trigger.reason = chance.choice([None, "why"])
        return trigger.id, columns(trigger) | {"text": "a%\ufffdb"}

    def by_orm(tx, where):
        fits = [
            getattr(Trigger, n).in_(v) if isinstance(v, list) else getattr(Trigger, n) == v for n, v in where.items()
        ]
        return [columns(row) for row in tx.scalars(sa.select(Trigger).where(*fits).order_by(Trigger.id))]

    async def scenario():
        store, found = open_store(address), 0
        for _ in range(60):
            number, written = await store.write(change)
            assert await store.read(by_orm, {"id": number}) == [written]
            options = {"id": chance.sample(range(40), chance.randrange(20)), "reason": None, "addressed": False}
            where = dict(chance.sample([*options.items(), ("space", chance.choice(spaces))], 2))
            seen = store.seen_by(chance.choice(audiences))
            expected = await seen.read(by_orm, where)
            assert await seen.read(lambda tx, where: [*map(columns, tx.rows(Trigger, **where))], where) == expected
            found += len(expected)
        assert found > 60
        store.close()

    asyncio.run(scenario())


def test_answers_from_memory_agree_with_the_database_whatever_the_transaction_has_done(address):
    chance, spaces, recalled = random.Random(1), ["team", "private:a", "public:x"], []
    choices = {"space": spaces, "reason": [None, "why", "a\0"], "addressed": [False, True], "thread_id": [1, 2, 3, 9]}

    def some_columns():
        names = chance.sample(sorted(choices), chance.randint(0, 2))
        return {name: chance.choice(choices[name]) for name in names}

    def change(tx):
        incoming = Incoming("api", chance.choice(spaces), chance.choice("xyz"), "member-1", "member", "hi", False)
        some, how = chance.choice(tx.rows(Trigger) if chance.random() < 0.2 else held), chance.randrange(12)
        if how < 3:
            held.append(pipeline.accept(tx, incoming, SETTINGS)[0])
        elif how < 10:
            some.reason, some.addressed = chance.choice(choices["reason"]), chance.random() < 0.5
        elif how == 10:
            tx.execute(sa.update(Trigger).where(Trigger.id % 3 == 0).values(reason="why"))
        elif some is not held[0]:
            tx.delete(some)
            held[:] = [each for each in held if each is not some]

    def work(tx):
        held[:] = [hear(tx)[0]]
        for _ in range(15):
            tx.expect(Rows(Trigger, **some_columns()))
            change(tx)
            tx.audience = chance.choice([None, *map(Audience.of_prompts, spaces)])
            where, limit, fixed = some_columns(), chance.choice([None, 1, 3]), chance.choice([(), (), (is_odd,)])
            query = Rows(Trigger, *fixed, limit=limit, newest=True, **where)
            recalled.append(tx._recall(query, tx.audience) is not None)
            found = tx.rows(Trigger, *fixed, limit=limit, newest=True, **where)
            stored = sa.select(Trigger).filter_by(**where).where(*fixed).order_by(Trigger.id.desc()).limit(limit)
            assert found == tx.scalars(stored).all()
            tx.audience = None

    async def scenario():
        store = open_store(address)
        for _ in range(20):
            await store.planned(Plan([Rows(Trigger, is_odd)], {Trigger: 1})).write(work)
        store.close()

    held, is_odd = [], Trigger.id % 2 == 1
    asyncio.run(scenario())
    assert 50 < sum(recalled) < len(recalled)


def test_a_row_that_was_read_for_bookkeeping_stays_hidden(address):
    def peek(tx):
        with tx.everywhere():
            assert tx.get(Trigger, 1)
        return tx.get(Trigger, 1)

    async def scenario():
        store = open_store(address)
        await store.write(hear)
        assert await store.seen_by(Audience.of_prompts("public:x")).read(peek) is None
        with pytest.raises(sa.exc.IntegrityError):
            await store.write(lambda tx: tx.insert(Thread(space="team", source="api", name="main")))
        store.close()

    asyncio.run(scenario())
