"""A thread on which a process writes.

Writes that run alone and are waiting share a commit, and so one wait for the disk. Each has a savepoint, so one that
raises changes nothing and fails no other. No caller hears anything, not even an error, until the commit has ended.
"""

import asyncio
import contextvars
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import sqlalchemy as sa

from nightdesk.shared.base import metrics
from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.db.driver.statement import Request, compiled, send
from nightdesk.shared.db.family import WidenError, has_lost_at_a_cap
from nightdesk.shared.db.outage import Outages
from nightdesk.shared.db.plan import Plan
from nightdesk.shared.db.tx import Tx

log = logging.getLogger(__name__)

CHANGES = "changes"  # the topic that tells of new rows in the change feed

_SHARE_SECONDS = 0.025  # after this a commit takes no more writes, since its first caller and other processes wait
_COMMIT, _SAVE, _UNDO = map(sa.text, ("COMMIT", "SAVEPOINT one_write", "ROLLBACK TO SAVEPOINT one_write"))


@dataclass
class _Write:
    work: Callable[[Tx], Any]
    audience: Audience | None
    plan: Plan
    future: asyncio.Future[Any]
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    asked_at: float = field(default_factory=time.monotonic)
    tx: Tx | None = None  # once its work is done
    result: Any = None
    error: BaseException | None = None

    def run(self, tx: Tx) -> None:
        self.result, self.tx = self.context.run(self.work, tx), tx


class Writer:
    def __init__(self, outages: Outages, announce: Callable[[Tx], None], *, for_families: bool = False) -> None:
        """`announce` is called in the event loop, with each transaction that has committed."""
        self._outages, self._announce, self._for_families = outages, announce, for_families
        self._thread = ThreadPoolExecutor(1, "store-write")
        self._waiting: deque[_Write] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def submit(self, work: Callable[[Tx], Any], audience: Audience | None, plan: Plan) -> asyncio.Future[Any]:
        """Queue the work and return its future. Cancelling that keeps work from beginning, but never cuts it short."""
        self._waiting.append(write := _Write(work, audience, plan, asyncio.get_running_loop().create_future()))
        self._thread.submit(self._serve)
        return write.future

    def close(self) -> None:
        self._thread.shutdown()

    def _serve(self) -> None:
        if not (first := self._next()):
            return  # it went with an earlier one
        group = [first]
        try:
            if not (self._for_families and self._commit_beside_others(first)):
                self._commit(group)
        except BaseException as error:
            for write in group:
                write.error = error
        for write in group:
            write.future.get_loop().call_soon_threadsafe(self._answer, write, context=write.context)

    def _commit_beside_others(self, write: _Write) -> bool:
        """Run a family's write, and return False, with nothing done, if it has to run alone after all."""
        try:
            with self._outages.transaction(write.asked_at, write.audience, write.plan, write=True) as (connection, tx):
                write.run(tx)
                _finish(tx, compiled(_COMMIT, connection.dialect).given({}))
        except (WidenError, sa.exc.IntegrityError) as error:
            if isinstance(error, sa.exc.IntegrityError) and not has_lost_at_a_cap(error):
                raise
            log.debug("A write is run again alone, for %s", error)
            metrics.FAMILY_WRITES.labels("alone").inc()
            return False
        metrics.FAMILY_WRITES.labels("parallel").inc()
        return True

    def _commit(self, group: list[_Write]) -> None:
        """Run the group's one write alone, add to the group any others that wait, and commit them all."""
        (first,) = group
        plan = replace(first.plan, family=()) if first.plan.family else first.plan
        with self._outages.transaction(first.asked_at, first.audience, plan, write=True) as (connection, tx):
            started, commit = time.monotonic(), compiled(_COMMIT, connection.dialect).given({})
            first.run(tx)
            if self._waiting and not self._for_families:
                _finish(tx)
                self._add_others(connection, group, tx.now, started)
                send(connection, [commit])
            else:
                _finish(tx, commit)
            connection.commit()  # which only tells SQLAlchemy

    def _add_others(self, connection: sa.Connection, group: list[_Write], now: float, started: float) -> None:
        save, undo = (compiled(each, connection.dialect).given({}) for each in (_SAVE, _UNDO))
        while (taken := time.monotonic() - started) < _SHARE_SECONDS and (write := self._next()):
            group.append(write)
            opened = False
            try:
                with Tx(connection, now + taken, write.audience, nested=True) as tx:
                    tx.open([save], write.plan)
                    opened = True
                    write.run(tx)
                    _finish(tx)
                    tx.commit()  # which releases the ORM's own savepoint, if it has made one
            except Exception as error:
                write.error = error
                if not opened:  # if its savepoint was never sent, the undoing would reach the write before it
                    with suppress(sa.exc.SQLAlchemyError):  # if it was, the database may refuse this one
                        send(connection, [save])
                try:
                    send(connection, [undo])
                except sa.exc.SQLAlchemyError as lost:  # the whole group is, as with a lost connection or a full disk
                    raise (error if isinstance(error, sa.exc.DBAPIError) else lost) from None
                return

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


def _finish(tx: Tx, *last: Request) -> None:
    tx.finish(*last)
    if tx.changes:
        tx.topics.add(CHANGES)
