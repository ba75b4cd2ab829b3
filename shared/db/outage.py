"""Notices that the database can't be used, and that it can again. Each is logged once, here and nowhere else."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from nightdesk.shared.base.text import headline
from nightdesk.shared.db.tx import begin

log = logging.getLogger(__name__)

LOCK_SECONDS = 5  # the longest that the database lets one of a service's statements wait for a lock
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
        self.up_since = time.monotonic()

    @property
    def stop_writes(self) -> bool:
        return True in self._failed

    @contextmanager
    def transaction(self, asked_at: float, *, write: bool) -> Iterator[tuple[sa.Connection, float]]:
        """Yield a connection and the database's time. Work queued behind a failure fails with it, untried."""
        if (failed := self._failed.get(write)) and failed[0] >= asked_at:
            raise OutageError(failed[1])
        begun, started = False, time.monotonic()
        try:
            with self._engine.connect() as connection:
                now, begun = _begin(connection, write=write), True
                yield connection, now
        except sa.exc.DBAPIError as error:
            if getattr(error.orig, "sqlite_errorname", None) == "SQLITE_FULL":
                full = OSError(f"the disk that holds {self._engine.url.database} is full")
                self._note(write, full)
                raise OutageError(full) from None
            # One connection may be lost alone. Then the next transaction finds out whether there is more to it.
            waited = error.connection_invalidated and time.monotonic() - started > 1
            if error.orig is None or (begun and not waited and not _is_locked(error)):
                raise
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
                    log.warning("The database is answering again")


def _begin(connection: sa.Connection, *, write: bool) -> float:
    """Start a transaction. PostgreSQL's write lock gets a longer wait: only our own work, such as a purge, holds it."""
    deadline = time.monotonic() + _OWN_LOCK_SECONDS
    while True:
        try:
            return begin(connection, write=write)
        except sa.exc.OperationalError as error:
            if connection.dialect.name == "sqlite" or not _is_locked(error) or time.monotonic() > deadline:
                raise
            connection.rollback()


def _is_locked(error: sa.exc.DBAPIError) -> bool:
    """Return whether the error is PostgreSQL's `lock_not_available` or SQLite's `SQLITE_BUSY`."""
    return getattr(error.orig, "sqlstate", getattr(error.orig, "sqlite_errorname", None)) in ("55P03", "SQLITE_BUSY")
