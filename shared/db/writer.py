"""The one thread on which a process writes.

Writes that are waiting share a commit, and so one wait for the disk. Each has a savepoint, so one that raises
changes nothing and fails no other. No caller hears anything, not even an error, until the commit has ended.
"""

import asyncio
import contextvars
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.db import direct
from nightdesk.shared.db.outage import Outages
from nightdesk.shared.db.schema import Change
from nightdesk.shared.db.tx import Tx

log = logging.getLogger(__name__)

CHANGES = "changes"  # the topic that tells of new rows in the change feed

_SHARE_SECONDS = 0.025  # after this a commit takes no more writes, since its first caller and other processes wait


@dataclass
class _Write:
    work: Callable[[Tx], Any]
    audience: Audience | None
    future: asyncio.Future[Any]
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    asked_at: float = field(default_factory=time.monotonic)
    tx: Tx | None = None  # once its work is done
    result: Any = None
    error: BaseException | None = None

    def run(self, connection: sa.Connection, now: float) -> None:
        with Tx(connection, now, self.audience) as tx:
            self.result = self.context.run(self.work, tx)
            tx.flush()
            if tx.changes:
                direct.append(connection, Change, tx.changes)
                tx.topics.add(CHANGES)
            tx.expunge_all()
        self.tx = tx


class Writer:
    def __init__(self, outages: Outages, announce: Callable[[Tx], None]) -> None:
        """`announce` is called in the event loop, with each transaction that has committed."""
        self._outages, self._announce = outages, announce
        self._thread = ThreadPoolExecutor(1, "store-write")
        self._waiting: deque[_Write] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def submit(self, work: Callable[[Tx], Any], audience: Audience | None) -> asyncio.Future[Any]:
        """Queue the work and return its future. Cancelling that keeps work from beginning, but never cuts it short."""
        self._waiting.append(write := _Write(work, audience, asyncio.get_running_loop().create_future()))
        self._thread.submit(self._serve)
        return write.future

    def close(self) -> None:
        self._thread.shutdown()

    def _serve(self) -> None:
        if not (first := self._next()):
            return  # it went with an earlier one
        group = [first]
        try:
            self._commit(group)
        except BaseException as error:
            for write in group:
                write.error = error
        for write in group:
            write.future.get_loop().call_soon_threadsafe(self._answer, write, context=write.context)

    def _commit(self, group: list[_Write]) -> None:
        """Run the group's one write, add to the group any others that wait, and commit them all."""
        with self._outages.transaction(group[0].asked_at, write=True) as (connection, now):
            started = time.monotonic()
            group[0].run(connection, now)
            if self._waiting:
                self._add_others(connection, group, now, started)
            connection.commit()

    def _add_others(self, connection: sa.Connection, group: list[_Write], now: float, started: float) -> None:
        """Run waiting writes, each in two savepoints: a failed flush ends the ORM's at once, and work may go on."""
        while (taken := time.monotonic() - started) < _SHARE_SECONDS and (write := self._next()):
            group.append(write)
            connection.exec_driver_sql("SAVEPOINT one_write")
            savepoint = connection.begin_nested()
            try:
                write.run(connection, now + taken)
                savepoint.commit()
            except Exception as error:
                write.error = error
                _undo(savepoint, error)
                return
            connection.exec_driver_sql("RELEASE SAVEPOINT one_write")

    def _next(self) -> _Write | None:
        while self._waiting:
            if not (write := self._waiting.popleft()).future.cancelled():
                return write
        return None

    def _answer(self, write: _Write) -> None:
        if write.error and not write.future.cancelled():
            write.future.set_exception(write.error)
        elif write.tx and not write.error:
            if not write.future.cancelled():
                write.future.set_result(write.result)
            self._announce(write.tx)
            for call in write.tx.afterwards:
                try:
                    call()
                except Exception:
                    log.exception("A call after a commit failed")


def _undo(savepoint: sa.NestedTransaction, error: Exception) -> None:
    """Roll back one write. Raise if the whole group is lost, as with a lost connection, or SQLite's full disk."""
    try:
        if savepoint.is_active:
            savepoint.rollback()
        savepoint.connection.exec_driver_sql("ROLLBACK TO SAVEPOINT one_write")
    except sa.exc.SQLAlchemyError as lost:
        raise (error if isinstance(error, sa.exc.DBAPIError) else lost) from None
