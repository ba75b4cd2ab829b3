"""Retention: deletes old bookkeeping in small batches. What people and models said stays.

Large tables are walked once, by id, behind a stored cursor. So when nothing has grown old, a look reads one row of
each. Any number of processes may do this at once.
"""

import asyncio
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import delete, func, select, tuple_

from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import (
    OPEN_TASK,
    Change,
    Delegation,
    FeedMark,
    InboxItem,
    PeerTask,
    Purge,
    Retention,
    Session,
    Stretch,
    Tally,
    ThinkerLog,
    Usage,
)
from nightdesk.shared.domain.history import retention
from nightdesk.shared.settings.main import Settings
from nightdesk.watchdog.sweep import old_jobs

EVERY_SECONDS = 3600
_AT_ONCE = 200
_PAUSE_SECONDS = 0.05  # SQLite has no queue for its lock, so another process needs a gap to find it free
_DAY_SECONDS = 86400
_REREAD = ("task", "trigger", "steer")  # forks, the judge and checks of who asked for something go back to these

Totals = dict[tuple[object, ...], int]  # the row that like calls are being added to


async def sweep(store: Store, settings: Settings) -> None:
    if not await store.read(lambda tx: tx.get(FeedMark, _day(tx.now))):
        await store.write(_mark_feed)  # also while retention is off, so that it knows events' ages once it is on
    kept, totals = settings.retention, Totals()
    kinds: list[tuple[int, Callable[[Tx, float], Any], Callable[[Tx, Any], None]]] = [
        (kept.events_days, _old_changes, _delete_changes),
        (kept.events_days, _old_inbox, _delete_inbox),
        (kept.jobs_days, _old_log, _delete_log),  # before the jobs that it points to
        (kept.jobs_days, old_jobs.find, old_jobs.delete_found),
        (kept.jobs_days, _old_peer_tasks, lambda tx, ids: _delete(tx, PeerTask, PeerTask.thread_id.in_(ids))),
        (kept.jobs_days, _old_delegations, lambda tx, ids: _delete(tx, Delegation, Delegation.session_id.in_(ids))),
        (kept.usage_days, _old_usage, lambda tx, last: _add_up(tx, last, totals)),
        (kept.usage_days, _old_tallies, _delete_tallies),
        (kept.usage_days, _old_stretches, _delete_stretches),
    ]
    for days, find, act in kinds:
        while found := await store.read(_look, settings, find, days):
            await store.write(act, found)
            await asyncio.sleep(_PAUSE_SECONDS)


def _look(tx: Tx, settings: Settings, find: Callable[[Tx, float], Any], days: int) -> Any:
    purging = tx.first(Purge, stage="rows")  # it goes by the feed, and by ids that it has noted
    return retention.is_on(tx, settings) and not purging and find(tx, tx.now - days * _DAY_SECONDS)


def _day(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).date().isoformat()


def _cursors(tx: Tx) -> Retention:
    tx.add(cursors := retention.state(tx))
    return cursors


def _mark_feed(tx: Tx) -> None:
    if not tx.get(FeedMark, _day(tx.now)):
        tx.add(FeedMark(day=_day(tx.now), last=tx.scalar(select(func.max(Change.id))) or 0))


def _old_changes(tx: Tx, before: float) -> int | None:
    end = tx.scalar(select(FeedMark.last).where(FeedMark.day < _day(before)).order_by(FeedMark.day.desc()).limit(1))
    later = select(Change.id).where(Change.id > retention.state(tx).changes, Change.id <= (end or 0))
    return max(tx.scalars(later.order_by(Change.id).limit(5 * _AT_ONCE)), default=None)


def _delete_changes(tx: Tx, last: int) -> None:
    cursors = _cursors(tx)
    _delete(tx, Change, Change.id > cursors.changes, Change.id <= last)
    cursors.changes = max(cursors.changes, last)
    _delete(tx, FeedMark, FeedMark.last < last)


def _last_old(tx: Tx, table: Any, cursor: int, column: Any, before: object) -> int | None:
    """Return where the next batch ends: ids follow time closely, so it stops at the first row that is not old."""
    last = None
    for number, when in tx.execute(
        select(table.id, column).where(table.id > cursor).order_by(table.id).limit(_AT_ONCE)
    ):
        if when >= before:
            break
        last = number
    return last


def _old_inbox(tx: Tx, before: float) -> int | None:
    return _last_old(tx, InboxItem, retention.state(tx).inbox, InboxItem.due_at, before)


def _delete_inbox(tx: Tx, last: int) -> None:
    """Delete jobs' results and our own notes, if they have been read: a step then has them."""
    cursors = _cursors(tx)
    read = ~InboxItem.unread, InboxItem.kind.not_in(_REREAD), InboxItem.trigger_id.is_(None)
    _delete(tx, InboxItem, InboxItem.id > cursors.inbox, InboxItem.id <= last, *read)
    cursors.inbox = max(cursors.inbox, last)


def _old_log(tx: Tx, before: float) -> int | None:
    return _last_old(tx, ThinkerLog, 0, ThinkerLog.created_at, before)


def _delete_log(tx: Tx, last: int) -> None:
    _delete(tx, ThinkerLog, ThinkerLog.id <= last)


def _old_peer_tasks(tx: Tx, before: float) -> Sequence[int]:
    ended = select(PeerTask.thread_id).where(PeerTask.state.not_in(OPEN_TASK), PeerTask.changed_at < before)
    return tx.scalars(ended.limit(_AT_ONCE)).all()


def _old_delegations(tx: Tx, before: float) -> Sequence[int]:
    return tx.scalars(
        select(Delegation.session_id).join(Session).where(Session.ended_at < before).limit(_AT_ONCE)
    ).all()


def _old_usage(tx: Tx, before: float) -> int | None:
    return _last_old(tx, Usage, retention.state(tx).usage, Usage.day, _day(before))


def _add_up(tx: Tx, last: int, totals: Totals) -> None:
    """Make one row of a day's calls that no report tells apart."""
    cursors, added = _cursors(tx), list[int]()
    for usage in tx.scalars(select(Usage).where(Usage.id > cursors.usage, Usage.id <= last).order_by(Usage.id)).all():
        total = tx.get(Usage, totals.setdefault(key := _likeness(usage), usage.id))
        if total is None or total is usage or _likeness(total) != key:  # the last, if a purge has taken its name
            totals[key] = usage.id
            continue
        for amount in ("calls", "tokens", "cached_tokens", "usd"):
            setattr(total, amount, getattr(total, amount) + getattr(usage, amount))
        added.append(usage.id)
    _delete(tx, Usage, Usage.id.in_(added))
    cursors.usage = max(cursors.usage, last)


def _likeness(usage: Usage) -> tuple[object, ...]:
    return usage.day, usage.space, usage.role, usage.person, usage.session_id, usage.priced


def _old_tallies(tx: Tx, before: float) -> Sequence[Any]:
    """A session's tally has no day, and stays: its cap still holds if it is reopened."""
    days = select(Tally.day, Tally.scope).where(Tally.day > "", Tally.day < _day(before))
    return tx.execute(days.limit(_AT_ONCE)).all()


def _delete_tallies(tx: Tx, keys: Sequence[Any]) -> None:
    _delete(tx, Tally, Tally.day.in_({day for day, _ in keys}), tuple_(Tally.day, Tally.scope).in_(keys))


def _old_stretches(tx: Tx, before: float) -> float | None:
    old = select(Stretch.ended_at).where(Stretch.ended_at < before).order_by(Stretch.ended_at).limit(_AT_ONCE)
    return max(tx.scalars(old), default=None)


def _delete_stretches(tx: Tx, last: float) -> None:
    _delete(tx, Stretch, Stretch.ended_at <= last)


def _delete(tx: Tx, table: Any, *where: Any) -> None:
    tx.execute(delete(table).where(*where).execution_options(synchronize_session=False))
