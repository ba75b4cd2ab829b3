"""A purge's transactions. It looks without the write lock, and takes that only for moments, with pauses between."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import sqlalchemy as sa

from nightdesk.cli.upkeep import access
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db import migrate
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Purge

SECONDS = 0.01  # of work in one batch. Bringing the search index in line takes about as long again
_WITH_WAITS = 5  # times as long, with those for the processor and the database, which slow other writes alike
# SQLite has no queue for its lock. One who has waited for a time tries again within that time, but after at least the
# first of these and at most the second. So a pause of that length lets every such writer in.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.026, 0.105
_WAIT_SECONDS = 60


class TakenOverError(UserError):
    def __init__(self) -> None:
        super().__init__("Another process has taken this purge over, and will finish it")


class Batches:
    def __init__(self, engine: sa.Engine, lease_seconds: float) -> None:
        self.sqlite = engine.dialect.name == "sqlite"
        self._engine, self.lease_seconds = engine, lease_seconds
        self._holder: str | None = None  # a dry run holds nothing
        self._renewed_at = self._next_at = 0.0
        self._reading = ExitStack()
        self._writing: Tx | None = None

    def read(self) -> Tx:
        """End the last snapshot and return a new one, or else the write that is under way."""
        if self._writing:
            return self._writing
        self.close()
        if self._holder and time.monotonic() - self._renewed_at > self.lease_seconds / 3:
            self.renew()
        connection = self._reading.enter_context(self._engine.connect())
        return self._reading.enter_context(Tx(connection, migrate.begin_long(connection, write=False)))

    @contextmanager
    def write(self, lease_seconds: float = 0) -> Iterator[Tx]:
        """Yield a transaction that commits at the end of the block, unless another process has taken over."""
        self.close()
        time.sleep(max(0, self._next_at - time.monotonic()))
        with self._engine.connect() as connection, Tx(connection, self._begin(connection)) as tx:
            began, ours = time.monotonic(), Purge.holder == self._holder
            if self._holder and not tx.count(Purge, ours):
                raise TakenOverError
            self._writing = tx
            try:
                yield tx
            finally:
                self._writing = None
            access.write_change_feed(tx)
            until = tx.now + time.monotonic() - began + max(lease_seconds, self.lease_seconds)
            connection.execute(sa.update(Purge).where(Purge.holder == self._holder).values(lease_until=until))
            connection.commit()
        self._renewed_at = ended = time.monotonic()
        self._next_at = ended + min(max(ended - began, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def renew(self, lease_seconds: float = 0) -> None:
        """Tell a running service that this process is alive, and will be heard from within so long."""
        with self.write(lease_seconds):
            pass

    def take_over(self, tx: Tx) -> None:
        """Hold every unfinished purge from the end of this write on, so that only one process is at work on any."""
        self._holder = secrets.token_hex(8)
        tx.execute(sa.update(Purge).values(holder=self._holder))

    def close(self) -> None:
        self._reading.close()

    def _begin(self, connection: sa.Connection) -> float:
        """Take the write lock. SQLite's own tries are too far apart to find a gap between a busy service's writes."""
        if not self.sqlite:
            return migrate.begin_long(connection, write=True)
        deadline = time.monotonic() + _WAIT_SECONDS
        with impatient(connection):
            while True:
                try:
                    return migrate.begin_long(connection, write=True)
                except sa.exc.OperationalError as error:
                    if getattr(error.orig, "sqlite_errorname", None) != "SQLITE_BUSY" or time.monotonic() > deadline:
                        raise


def timer() -> Callable[[], bool]:
    """Return a function that says whether the batch that begins now is full."""
    worked, waited = time.thread_time() + SECONDS, time.monotonic() + _WITH_WAITS * SECONDS
    return lambda: time.thread_time() >= worked or time.monotonic() >= waited


@contextmanager
def impatient(connection: sa.Connection, milliseconds: int = 3) -> Iterator[None]:
    """Have SQLite wait only this long for a lock."""
    usual = connection.exec_driver_sql("PRAGMA busy_timeout").scalar_one()
    connection.exec_driver_sql(f"PRAGMA busy_timeout={milliseconds}")
    try:
        yield
    finally:
        connection.exec_driver_sql(f"PRAGMA busy_timeout={usual}")
