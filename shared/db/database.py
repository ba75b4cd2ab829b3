"""Transactions, on SQLite or PostgreSQL.

A transaction is a plain function, run on a thread: it cannot await, so it is short, and cancelling its
caller cannot cut it in half. A write runs alone, unless its plan says that it is about one family of sessions.
Either way the outcome is as if writes had run one after another.
"""

import asyncio
import copy
import sqlite3
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from nightdesk.shared.base.broker import Broker
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.db.driver.locks import LIMITS, LOCK_SECONDS
from nightdesk.shared.db.outage import CONNECTIONS, FAMILY_WRITERS, READERS, Outages
from nightdesk.shared.db.plan import NO_PLAN, Plan
from nightdesk.shared.db.tx import Tx as Tx
from nightdesk.shared.db.writer import Writer
from nightdesk.shared.settings.main import Settings

P = ParamSpec("P")
T = TypeVar("T")
Witness = Callable[[set[str]], Awaitable[None]]

_LONGEST_TIMER = 60  # seconds. The sweep enqueues any turn that is due later

# Reads wait on this semaphore first, so that one HTTP caller can't take every thread, or fill their queue.
read_share: ContextVar[asyncio.Semaphore | None] = ContextVar("read_share", default=None)


class Store:
    def __init__(self, engine: sa.Engine, broker: Broker) -> None:
        self._engine = engine
        self._broker = broker
        self._outages = Outages(engine)
        self._writer = Writer(self._outages, self._announce)
        parallel = FAMILY_WRITERS if engine.dialect.name == "postgresql" else 0
        self._family_writers = [Writer(self._outages, self._announce, for_families=True) for _ in range(parallel)]
        self._readers = ThreadPoolExecutor(READERS, "store-read")
        self._audience: Audience | None = None
        self._plan = NO_PLAN
        self._witness: Witness | None = None
        self.notes: dict[object, Any] = {}  # what each transaction's `notes` start with

    @property
    def busy(self) -> bool:
        """Whether any of this process's writes wait their turn."""
        return any(writer.busy for writer in (self._writer, *self._family_writers))

    @property
    def stuck(self) -> bool:
        """Whether the last write found the database away or locked."""
        return self._outages.stop_writes

    @property
    def uptime(self) -> float:
        """The seconds since this process started, or since its last outage of the database."""
        return time.monotonic() - self._outages.up_since

    def seen_by(self, audience: Audience | None) -> "Store":
        """Return a view of the store in which every query sees only the audience's spaces."""
        view = copy.copy(self)
        view._audience = audience
        return view

    def watched_by(self, witness: Witness | None) -> "Store":
        """Return a view of the store that tells `witness` which spaces' rows each transaction was given.

        It does so before the transaction's result is returned, so if the witness fails, nothing is shown.
        """
        view = copy.copy(self)
        view._witness = witness
        return view

    def planned(self, plan: Plan) -> "Store":
        """Return a view of the store for a transaction that says beforehand what it needs."""
        view = copy.copy(self)
        view._plan = plan
        return view

    async def read(self, work: Callable[Concatenate[Tx, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `work` on one snapshot of the store."""
        asked_at, spaces = time.monotonic(), set[str]()

        def run() -> T:
            with self._outages.transaction(asked_at, self._audience, self._plan, write=False) as (_, tx):
                return self._call(work, tx, spaces, *args, **kwargs)

        async with read_share.get() or nullcontext():
            result = await asyncio.get_running_loop().run_in_executor(self._readers, run)
        if self._witness:
            await self._witness(spaces)
        return result

    async def write(self, work: Callable[Concatenate[Tx, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `work` and commit, or change nothing if it raises. One family's writes run in the order asked."""
        family, writers, spaces = self._plan.family, self._family_writers, set[str]()
        writer = writers[family[0] % len(writers)] if family and writers else self._writer
        result: T = await writer.submit(
            lambda tx: self._call(work, tx, spaces, *args, **kwargs), self._audience, self._plan
        )
        if self._witness:
            await self._witness(spaces)
        return result

    async def check(self) -> None:
        """Raise `OutageError` if writes have been failing, and still do. A read would not show that."""
        if self.stuck:
            await self.write(lambda tx: None)

    def close(self) -> None:
        for writer in (self._writer, *self._family_writers):
            writer.close()
        self._readers.shutdown()
        self._engine.dispose()

    def _announce(self, tx: Tx) -> None:
        for topic in tx.topics:
            self._broker.publish(topic)
        for (queue, owner), (lane, delay) in tx.to_enqueue.items():
            if delay <= 0:
                self._broker.enqueue(queue, owner, lane)
            elif delay <= _LONGEST_TIMER:
                asyncio.get_running_loop().call_later(delay, self._broker.enqueue, queue, owner, lane)

    def _call(
        self, work: Callable[Concatenate[Tx, P], T], tx: Tx, spaces: set[str], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        tx.notes |= self.notes
        tx.spaces_read = spaces if self._witness else None
        try:
            return work(tx, *args, **kwargs)
        except StopIteration as error:  # a future refuses this one, and its caller would wait for ever
            raise RuntimeError("a transaction raised StopIteration") from error


def engine_of(settings: Settings, data: Path, *, serving: bool = False) -> sa.Engine:
    """Create the engine for `database_url`, or else for the SQLite file in the data folder."""
    address = settings.database_url.get_secret_value() if settings.database_url else data / "nightdesk.db"
    return create_engine(address, settings.watchdog.lease_seconds, serving=serving)


def create_engine(address: str | Path, lease_seconds: float, *, serving: bool = False) -> sa.Engine:
    """Create the engine. One for `serving` times out soon, as callers wait; a migration, backup or purge does not."""
    try:
        url = sa.URL.create("sqlite", database=str(address)) if isinstance(address, Path) else sa.make_url(address)
    except (sa.exc.ArgumentError, ValueError):
        raise UserError("database_url is not an address such as postgresql://user@host/nightdesk") from None
    options: dict[str, Any] = {"pool_size": CONNECTIONS, "hide_parameters": True}
    if url.get_backend_name() in ("postgresql", "postgres"):
        from nightdesk.shared.db.driver import postgres  # its driver is slow to import

        # The server ends the transaction of a frozen process, which would otherwise hold its locks.
        limits = {"idle": str(max(500, round(lease_seconds * 1000 / 3))), "lock": "0", "statement": "0"}
        limits |= {"lock": f"{LOCK_SECONDS}s", "statement": f"{postgres.STATEMENT_SECONDS}s"} if serving else {}
        patience = url.query.get("connect_timeout", postgres.CONNECT_SECONDS if serving else 10)
        options |= {"connect_args": {"connect_timeout": patience, "prepare_threshold": None}}
        engine = sa.create_engine(
            url.set(drivername="postgresql+psycopg"), execution_options={LIMITS: limits}, **options
        )
        if serving:
            sa.event.listen(engine, "do_connect", postgres.connect)
        return engine
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise UserError("database_url must name a PostgreSQL database or a SQLite file")
    arguments = {"timeout": LOCK_SECONDS if serving else 30}
    engine = sa.create_engine(url.set(drivername="sqlite"), connect_args=arguments, **options)
    sa.event.listen(engine, "connect", _tune_sqlite)
    return engine


def _tune_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # `begin` starts transactions itself
    # Without temp_store, a savepoint would copy private text to a file outside the data folder.
    # Without secure_delete, which not every build has on, purged text would stay in free pages.
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "temp_store=MEMORY", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")
