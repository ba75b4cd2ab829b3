"""Notices that the database can't be used, and that it can again. Each is logged once, here and nowhere else."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.driver import locks
from nightdesk.shared.db.family import Family
from nightdesk.shared.db.plan import Plan
from nightdesk.shared.db.tx import Tx

log = logging.getLogger(__name__)

READERS, FAMILY_WRITERS = 4, 4  # threads, each with a connection
CONNECTIONS = READERS + FAMILY_WRITERS + 1
_OWN_LOCK_SECONDS = 30


class OutageError(sa.exc.OperationalError):
    """The database is away, silent or locked. A transaction that had begun may still have committed."""

    def __init__(self, cause: BaseException) -> None:
        super().__init__(None, None, cause)


class Outages:
    """Tracks database outages, for reads and writes separately, since a locked database can still be read."""

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self._failed: dict[bool, tuple[float, BaseException]] = {}  # when and why, by whether it was a write
        self._changing = threading.Lock()
        self.up_since = self._back_at = time.monotonic()

    @property
    def stop_writes(self) -> bool:
        return True in self._failed

    @contextmanager
    def transaction(
        self, asked_at: float, audience: Audience | None, plan: Plan, *, write: bool
    ) -> Iterator[tuple[sa.Connection, Tx]]:
        """Yield a transaction that has begun. Work queued behind a failure fails with it, untried."""
        if (failed := self._failed.get(write)) and failed[0] >= asked_at:
            raise OutageError(failed[1])
        begun, started = False, time.monotonic()
        try:
            with self._engine.connect() as connection, _begin(connection, audience, plan, write=write) as tx:
                begun = True
                yield connection, tx
        except sa.exc.DBAPIError as error:
            if getattr(error.orig, "sqlite_errorname", None) == "SQLITE_FULL":
                full = OSError(f"the disk that holds {self._engine.url.database} is full")
                self._note(write, full)
                raise OutageError(full) from None
            # One connection may be lost alone. Then the next transaction finds out whether there is more to it.
            waited = error.connection_invalidated and time.monotonic() - started > 1
            is_own = begun or isinstance(error, sa.exc.DataError | sa.exc.ProgrammingError)  # those are its plan's
            if error.orig is None or (is_own and not waited and not _is_locked(error)):
                raise
            if started > self._back_at:  # or it is the last of an outage that has ended
                self._note(write, error.orig)
            raise OutageError(error.orig) from None
        if write in self._failed:
            self._note(write, None)

    def _note(self, write: bool, cause: BaseException | None) -> None:
        with self._changing:
            self.up_since = time.monotonic()
            if cause:
                if not self._failed:
                    log.warning("Work is waiting for the database: %s", headline(str(cause), 200))
                self._failed[write] = time.monotonic(), cause
            elif self._failed.pop(write, None):
                if write:
                    self._failed.clear()
                if not self._failed:
                    self._back_at = self.up_since
                    log.warning("The database is answering again")


def _begin(connection: sa.Connection, audience: Audience | None, plan: Plan, *, write: bool) -> Tx:
    """Start a transaction, trying again if the pool's connection turns out to have been closed.

    PostgreSQL's gate gets a longer wait than other locks: only our own work, such as a migration, holds it.
    """
    started, closed = time.monotonic(), 0
    while True:
        tx = Tx(connection, 0, audience)
        tx.family = Family(plan.family) if plan.family and write else None
        try:
            tx.open(locks.opening(connection, write=write, root=plan.family[0] if tx.family else None), plan)
        except sa.exc.DBAPIError as error:
            waited, closed = time.monotonic() - started, closed + error.connection_invalidated
            was_closed = error.connection_invalidated and waited < 1 and closed <= CONNECTIONS
            was_locked = _is_locked(error) and connection.dialect.name != "sqlite" and waited < _OWN_LOCK_SECONDS
            if not (was_closed or was_locked):
                raise
            connection.rollback()
            if was_locked:
                connection.execute(locks.END_FROZEN, connection.get_execution_options()[locks.LIMITS])
                connection.rollback()
        else:
            return tx


def _is_locked(error: sa.exc.DBAPIError) -> bool:
    """Return whether the error is PostgreSQL's `lock_not_available` or SQLite's `SQLITE_BUSY`."""
    return getattr(error.orig, "sqlstate", getattr(error.orig, "sqlite_errorname", None)) in ("55P03", "SQLITE_BUSY")
