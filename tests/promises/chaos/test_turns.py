"""A healthy turn outlasts trouble that is not its own: a database that is down, or a process that is behind."""

import asyncio
import threading
import time
from contextlib import asynccontextmanager

import pytest

from nightdesk.shared.base.broker import Lane, LocalBroker
from nightdesk.shared.db.database import create_engine
from nightdesk.shared.db.migrate import migrate
from nightdesk.shared.db.schema import Owner
from nightdesk.shared.turns import owners
from nightdesk.shared.turns.runner import Turns
from tests.shared.db.test_store import open_store
from tests.support.programs import Postgres


class Held:
    """A loop whose turn waits, as for a model, and then does `work`."""

    queue = "router"

    def __init__(self, work=lambda tx, owner: None):
        self.started, self.go, self.ended = asyncio.Queue(), asyncio.Event(), asyncio.Queue()
        self._work = work

    async def run(self, turn):
        self.started.put_nowait(turn)
        await self.go.wait()
        try:
            self.ended.put_nowait(await turn.write(self._work))
        except Exception as error:
            self.ended.put_nowait(error)


@asynccontextmanager
async def serving(address, loop):
    broker = LocalBroker()
    store = open_store(address, broker)
    server = asyncio.create_task(Turns(store, broker, "test", 15).serve(loop, 99))
    try:
        async with asyncio.timeout(100):
            yield store, broker
    finally:
        server.cancel()
        await asyncio.wait([server])
        store.close()


def wake(tx, space="team"):
    owners.wake(tx, owners.ROUTER.of(tx, space))


@pytest.fixture
def own_postgres():
    server = Postgres()
    yield server
    server.remove()


def test_a_turn_waits_for_the_database_to_come_back(own_postgres, caplog):
    async def main():
        loop = Held(lambda tx, owner: ("committed", owner.recoveries))
        async with serving(own_postgres.new_database(), loop) as (store, _):
            await store.write(wake)
            await loop.started.get()
            own_postgres.stop()
            loop.go.set()
            while "waiting for the database" not in caplog.text and loop.ended.empty():  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            own_postgres.start()
            return await loop.ended.get()

    assert asyncio.run(main()) == ("committed", 0)


def test_a_write_that_had_begun_is_not_repeated_since_it_may_have_committed(postgres):
    begun = []

    def cut_off(tx, owner):
        begun.append(owner.id)
        tx.connection().exec_driver_sql("SELECT pg_terminate_backend(pg_backend_pid())")

    async def main():
        async with serving(postgres.new_database(), loop := Held(cut_off)) as (store, _):
            loop.go.set()
            await store.write(wake)
            return await loop.ended.get()

    assert asyncio.run(main()).connection_invalidated
    assert begun == ["router:team"]


def test_a_renewal_does_not_wait_behind_the_writes_of_other_turns(tmp_path, monkeypatch):
    async def main():
        async with serving(tmp_path / "db", loop := Held()) as (store, _):
            await store.write(lambda tx: (wake(tx), wake(tx, "private:member-1")))
            writing, quiet = await loop.started.get(), await loop.started.get()
            later = time.time() + 14
            monkeypatch.setattr("time.time", lambda: later)
            await writing.write(lambda tx, owner: None)
            return await store.read(lambda tx: tx.get(Owner, quiet.lease.owner).lease_until - tx.now)

    assert asyncio.run(main()) == pytest.approx(15)


def test_rings_for_one_owner_do_not_pile_up_behind_a_slow_write(tmp_path, monkeypatch):
    claims, claim, free = [], owners.claim, threading.Event()
    monkeypatch.setattr(owners, "claim", lambda tx, name, *more: claims.append(name) or claim(tx, name, *more))

    async def main():
        async with serving(tmp_path / "db", loop := Held()) as (store, broker):
            slow = asyncio.create_task(store.write(lambda tx: (owners.ROUTER.of(tx, "team"), free.wait(60))))
            for _ in range(10):
                broker.enqueue("router", "router:team", Lane.ASKED)
                while await broker.queued():  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
            free.set()
            await slow
            await store.write(wake)
            await loop.started.get()

    asyncio.run(main())
    assert len(claims) == 2  # one for the ten rings, and one for the wake-up that came after it


def test_a_process_starts_on_a_current_schema_without_the_write_lock(postgres):
    address, inside, started = postgres.new_database(), threading.Event(), threading.Event()

    async def main():
        store = open_store(address, lease_seconds=300)
        writing = asyncio.create_task(store.write(lambda tx: (inside.set(), started.wait(20))[1]))
        await asyncio.to_thread(inside.wait)
        migrate(create_engine(address, 15))
        started.set()
        return await writing

    assert asyncio.run(main())
