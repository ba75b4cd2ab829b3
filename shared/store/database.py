"""Transactions, on SQLite or PostgreSQL.

A transaction is a plain function, run on a thread: it cannot await, so it is short, and cancelling its
caller cannot cut it in half. Writers take one lock for the whole store. That makes every write
serializable and makes ids follow commit order, on PostgreSQL as on SQLite.
"""

import asyncio
import copy
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from nightdesk.shared.broker import Broker
from nightdesk.shared.errors import UserError
from nightdesk.shared.spaces import Audience
from nightdesk.shared.store.tx import Tx as Tx
from nightdesk.shared.store.tx import begin
from nightdesk.shared.store.writer import Writer

P = ParamSpec("P")
T = TypeVar("T")

_READERS = 4
_LONGEST_TIMER = 60  # the sweep rings for anything later


class Store:
    def __init__(self, engine: sa.Engine, broker: Broker) -> None:
        self._engine = engine
        self._broker = broker
        self._writer = Writer(engine, self._announce)
        self._readers = ThreadPoolExecutor(_READERS, "store-read")
        self._audience: Audience | None = None

    @property
    def busy(self) -> bool:
        """Whether any of this process's writes wait their turn."""
        return self._writer.busy

    def seen_by(self, audience: Audience | None) -> "Store":
        """The same store, with every query filtered."""
        view = copy.copy(self)
        view._audience = audience
        return view

    async def read(self, work: Callable[Concatenate[Tx, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `work` on one snapshot of the store."""

        def run() -> T:
            with (
                self._engine.connect() as connection,
                Tx(connection, begin(connection, write=False), self._audience) as tx,
            ):
                return _call(work, tx, *args, **kwargs)

        return await asyncio.get_running_loop().run_in_executor(self._readers, run)

    async def write(self, work: Callable[Concatenate[Tx, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `work` and commit, or change nothing if it raises."""
        result: T = await self._writer.submit(lambda tx: _call(work, tx, *args, **kwargs), self._audience)
        return result

    def close(self) -> None:
        self._writer.close()
        self._readers.shutdown()
        self._engine.dispose()

    def _announce(self, tx: Tx) -> None:
        for topic in tx.topics:
            self._broker.publish(topic)
        for (queue, owner), (lane, delay) in tx.rings.items():
            if delay <= 0:
                self._broker.ring(queue, owner, lane)
            elif delay <= _LONGEST_TIMER:
                asyncio.get_running_loop().call_later(delay, self._broker.ring, queue, owner, lane)


def _call(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    try:
        return work(*args, **kwargs)
    except StopIteration as error:  # a future refuses this one, and its caller would wait for ever
        raise RuntimeError("a transaction raised StopIteration") from error


def create_engine(address: str | Path, lease_seconds: float) -> sa.Engine:
    try:
        url = sa.URL.create("sqlite", database=str(address)) if isinstance(address, Path) else sa.make_url(address)
    except (sa.exc.ArgumentError, ValueError):
        raise UserError("database_url is not an address such as postgresql://user@host/nightdesk") from None
    options: dict[str, Any] = {"pool_size": _READERS + 1, "hide_parameters": True}
    if url.get_backend_name() in ("postgresql", "postgres"):
        # The server ends the transaction of a frozen process, which would otherwise hold the write lock.
        limit = f"-c idle_in_transaction_session_timeout={max(500, round(lease_seconds * 1000 / 3))}"
        arguments = {"options": limit, "connect_timeout": 10}
        url = url.set(drivername="postgresql+psycopg")
        return sa.create_engine(url, connect_args=arguments, pool_pre_ping=True, **options)
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise UserError("database_url must name a PostgreSQL database or a SQLite file")
    engine = sa.create_engine(url.set(drivername="sqlite"), connect_args={"timeout": 30}, **options)
    sa.event.listen(engine, "connect", _tune_sqlite)
    return engine


def _tune_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # `begin` starts transactions itself
    # Without temp_store, a savepoint would copy private text to a file outside the data folder.
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "temp_store=MEMORY"):
        connection.execute(f"PRAGMA {pragma}")
