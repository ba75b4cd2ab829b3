"""Which step a thinker gets next. Its queue is the trajectory itself, after its cursor."""

from sqlalchemy import ColumnElement, false, func, or_, select

from nightdesk.router.agent_files.thinkers.folder import Folder
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import StreamStep, Thinker

QUEUED = ("message", "action")


def next_step(tx: Tx, thinker: Thinker, folder: Folder) -> StreamStep | None:
    """Return the next step. Of those that came while it was busy, it gets all messages and actions, else the newest."""
    waiting = _waiting(thinker, folder)
    first = tx.scalars(select(StreamStep).where(waiting).order_by(StreamStep.id).limit(1)).first()
    if first is None or first.type in QUEUED or first.id > thinker.busy_through:
        return first
    queued = select(func.min(StreamStep.id)).where(waiting, StreamStep.type.in_(QUEUED))
    newest = select(func.max(StreamStep.id)).where(waiting, StreamStep.type.not_in(QUEUED)).group_by(StreamStep.type)
    return tx.get(StreamStep, min(filter(None, [tx.scalar(queued), *tx.scalars(newest)])))


def queued(tx: Tx, thinker: Thinker, folder: Folder) -> int:
    return tx.count(StreamStep, _waiting(thinker, folder), StreamStep.type.in_(QUEUED))


def _waiting(thinker: Thinker, folder: Folder) -> ColumnElement[bool]:
    others = (StreamStep.source != thinker.name) & StreamStep.thinker.is_distinct_from(thinker.name)
    wanted = []
    for subscription in folder.subscriptions:
        match = StreamStep.trajectory == subscription.traj_id
        if subscription.types is not None:
            match &= StreamStep.type.in_(subscription.types)
        wanted.append(match if subscription.trigger_self else match & others)
    return (StreamStep.id > thinker.cursor) & or_(false(), *wanted)
