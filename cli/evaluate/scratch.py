"""Stores that live in memory, and whose clock stands still until it is set."""

import sqlite3
from collections.abc import Callable
from functools import cache
from typing import Concatenate, cast

import sqlalchemy as sa

from nightdesk.shared.base.broker import LocalBroker
from nightdesk.shared.db.database import P, Store, T, Tx
from nightdesk.shared.db.migrate import migrate
from nightdesk.shared.db.tx import begin


class Scratch(Store):
    """A new store, or a copy of another. Its transactions run at once, on the caller's thread."""

    def __init__(self, now: float, original: "Scratch | None" = None) -> None:
        super().__init__(_engine(), LocalBroker())
        self.now = now
        self._connection = _engine().connect()
        _driver(original._connection if original else _empty()).backup(_driver(self._connection))

    def run(self, work: Callable[Concatenate[Tx, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        with self._connection.begin():
            begin(self._connection, write=True)
            with Tx(self._connection, self.now, self._audience) as tx:
                result = work(tx, *args, **kwargs)
                tx.flush()
                tx.expunge_all()
        return result

    async def read(self, work: Callable[Concatenate[Tx, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self.run(work, *args, **kwargs)

    async def write(self, work: Callable[Concatenate[Tx, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self.run(work, *args, **kwargs)

    def close(self) -> None:
        self._connection.close()


@cache
def _engine() -> sa.Engine:
    """Return the one engine, so that statements are compiled once. Each of its connections is a database."""
    return sa.create_engine("sqlite://", poolclass=sa.NullPool, connect_args={"isolation_level": None})


@cache
def _empty() -> sa.Connection:
    engine = sa.create_engine("sqlite://", poolclass=sa.StaticPool, connect_args={"isolation_level": None})
    migrate(engine)
    return engine.connect()


def _driver(connection: sa.Connection) -> sqlite3.Connection:
    return cast(sqlite3.Connection, connection.connection.driver_connection)
