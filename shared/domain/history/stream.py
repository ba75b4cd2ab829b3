"""The team's trajectory: what was said and seen in the team's space, and what thinkers and idle thinking add.

Triggers and messages are copied in by whoever next uses it, so a service in which nobody does pays nothing.
"""

from collections.abc import Mapping
from datetime import UTC, datetime

from sqlalchemy import func, select

from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import optional
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Message, StreamMark, StreamStep, Thinker, Trigger

TOPIC = "stream"
ROOT = "team"  # its id
AGENT = "nightdesk"  # in `from` and `to`
_BACKLOG = 200  # triggers, and as many messages, from a time when no thinker was watching


def append(tx: Tx, kind: str, source: str, content: str, fields: Mapping[str, object] | None = None) -> StreamStep:
    catch_up(tx)
    step = StreamStep(space=spaces.TEAM, type=kind, source=source, content=content, fields=dict(fields or {}))
    step.created_at = tx.now
    tx.topics.add(TOPIC)
    return tx.insert(step)


def recent(tx: Tx, limit: int, of: str = ROOT) -> list[StreamStep]:
    """Return the last steps, oldest first. For the very latest, call `catch_up` before."""
    query = select(StreamStep).where(StreamStep.trajectory == of)
    return list(tx.scalars(query.order_by(StreamStep.id.desc()).limit(limit)))[::-1]


def last_id(tx: Tx) -> int:
    return tx.scalar(select(func.max(StreamStep.id))) or 0


def view(step: StreamStep) -> dict[str, object]:
    """Return the step as a thinker reads it."""
    known = {"type": step.type, "step_id": step.ref, "ts": timestamp(step.created_at), "source": step.source}
    return known | {"content": step.content} | step.fields


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def is_behind(tx: Tx) -> bool:
    mark = tx.get(StreamMark, 1)
    return mark is None or (mark.trigger, mark.message) != _ends(tx)


def catch_up(tx: Tx) -> list[StreamStep]:
    """Copy in the triggers and messages since the last call, and return them. It needs a writing transaction."""
    if (mark := tx.get(StreamMark, 1)) is None:
        tx.add(mark := StreamMark(id=1, trigger=0, message=0))
    heard = select(Trigger).where(Trigger.id > mark.trigger, Trigger.space == spaces.TEAM)
    heard = heard.where(Trigger.role != "outsider", Trigger.state != "dropped", Trigger.withheld.is_(None))
    said = select(Message).where(Message.id > mark.message, Message.space == spaces.TEAM, ~Message.quotes_outsider)
    said = said.where(~Message.quotes_withheld)
    most = None if tx.count(Thinker) else _BACKLOG
    steps = [_heard(row) for row in tx.scalars(heard.order_by(Trigger.id.desc()).limit(most)).all()[::-1]]
    steps += [_said(tx, row) for row in tx.scalars(said.order_by(Message.id.desc()).limit(most)).all()[::-1]]
    mark.trigger, mark.message = _ends(tx)
    return [tx.insert(step) for step in sorted(steps, key=lambda step: step.created_at)]


def _ends(tx: Tx) -> tuple[int, int]:
    with tx.everywhere():
        return tx.scalar(select(func.max(Trigger.id))) or 0, tx.scalar(select(func.max(Message.id))) or 0


def _heard(trigger: Trigger) -> StreamStep:
    fields: dict[str, object] = {"thread": trigger.thread.name, "trigger": trigger.ref}
    if (trigger.role, trigger.kind) == ("member", "message"):
        to = AGENT if trigger.addressed else spaces.TEAM
        return _copy(trigger, "message", "chat", {"from": trigger.sender, "to": to} | fields)
    fields |= {"kind": trigger.kind, "from": trigger.sender} | optional(outcome=trigger.outcome)
    return _copy(trigger, "observation", trigger.source, fields)


def _said(tx: Tx, message: Message) -> StreamStep:
    about = [trigger for number in message.triggers if (trigger := tx.get(Trigger, number))]
    to = next((trigger.sender for trigger in about if trigger.role == "member"), spaces.TEAM)
    return _copy(message, "message", "chat", {"from": AGENT, "to": to, "thread": message.thread.name})


def _copy(row: Trigger | Message, kind: str, source: str, fields: dict[str, object]) -> StreamStep:
    text = row.wording if isinstance(row, Trigger) else row.text
    step = StreamStep(space=spaces.TEAM, type=kind, source=source, content=text, fields=fields)
    step.thread_id, step.created_at = row.thread_id, row.created_at
    return step
