"""The steps and talk that may be recalled, and opening them word for word."""

import json
import re
from collections.abc import Sequence

from sqlalchemy import select

from nightdesk.shared.base.text import Event, clip, headline, json_line, optional
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Message, Session, Step, Thread, Trigger
from nightdesk.shared.domain.history.recalled import when
from nightdesk.shared.domain.history.steps import text_of as step_text
from nightdesk.shared.domain.work import inbox
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.turns import owners

Original = Step | Trigger | Message

PAGE_CHARS = 5000
_PAGE_STEPS = 30
_LINE_CHARS = 400  # of a message in a list of them

# Of what rules drop, only talk that was merely not for us. An outsider is heard in a public space alone.
HEARD = ((Trigger.state != "dropped") | Trigger.reason.in_(("not_mentioned", "history"))) & (
    (Trigger.role != "outsider") | Trigger.space.like("public:%")
)
HEARD &= Trigger.withheld.is_(None)
SAID = ~Message.quotes_outsider & ~Message.quotes_withheld
DONE = (Step.type != "rebuild") & Step.owner_id.not_like(owners.WATCHDOG.name("%"))  # both only repeat other steps
_FOR_MODELS = DONE & (Step.type != "note")


def text_of(row: Original) -> str:
    if isinstance(row, Step):
        return step_text(row)
    return (row.current.original or row.current.text) if isinstance(row, Trigger) else row.text


def place_of(row: Original) -> str:
    return row.owner_id if isinstance(row, Step) else row.thread.name


def author_of(row: Original) -> str:
    if isinstance(row, Step):
        return row.source
    return speaker(inbox.who(row)) if isinstance(row, Trigger) else "nightdesk"


def speaker(event: Event) -> str:
    """Return the sender's role and name. The role comes first, where no sender's name can imitate or hide it."""
    return f"{event.get('role', 'member')} {event['sender']}"


def name_in(by: str) -> str:
    """Return the sender's name from what `speaker` made, or nothing for another author, such as a tool."""
    role, _, name = by.partition(" ")
    return name if role in ("member", "bot", "outsider") else ""


def offset_of(tx: Tx, ref: str, passage: str) -> int:
    """Return the offset at which to open a long original so that the page holds this passage."""
    text, start = text_of(row) if (row := _find(tx, ref)) else "", passage[:80]
    at = max(text.find(form) for form in (start, json_line({"": start})[6:-2], json.dumps(start)[1:-1]))
    return at - 500 if at > PAGE_CHARS - 1500 else 0


def page(tx: Tx, what: str, offset: int) -> list[Event]:
    """Return a page of `what`, from `offset` characters into its first row. A last line says how to read on."""
    if Thread.number_of(what.strip()):
        return _thread_page(tx, what.strip(), offset)
    rows, last = _rows(tx, what.strip())
    if offset and offset >= len(text_of(rows[0])):
        raise ToolError(f"{rows[0].ref} has only {len(text_of(rows[0]))} characters.")
    lines: list[Event] = []
    room = PAGE_CHARS
    for row in rows:
        rest = text_of(row)[offset:]
        # A row that would fit a page of its own is not cut.
        if not (lines and (len(lines) == _PAGE_STEPS or len(rest) > room)):
            head = {"id": row.ref, "in": place_of(row), "by": author_of(row), "at": when(row.created_at)}
            lines.append(head | {"text": rest[:room]})
            if len(rest) <= room:
                room, offset = room - len(rest), 0
                continue
            offset += room
        more = {"open": f"{row.ref}-{last}" if last else row.ref} | optional(offset=offset)
        return [*lines, {"more": more}]
    return lines


def _thread_page(tx: Tx, ref: str, offset: int) -> list[Event]:
    """Return a page of what was said in a thread, oldest first. `offset` counts messages."""
    number, end = Thread.number_of(ref), offset + _PAGE_STEPS + 1
    heard = select(Trigger).where(Trigger.thread_id == number, HEARD, Trigger.kind != "report")
    said = select(Message).where(Message.thread_id == number, SAID)
    rows: list[Trigger | Message] = [*tx.scalars(heard.order_by(Trigger.id).limit(end))]
    rows += tx.scalars(said.order_by(Message.id).limit(end))
    rows = sorted(rows, key=lambda row: row.created_at)[offset:end]
    lines: list[Event] = [
        {"id": row.ref, "by": author_of(row), "at": when(row.created_at), "text": clip(text_of(row), _LINE_CHARS)}
        for row in rows[:_PAGE_STEPS]
    ]
    return [*lines, {"more": {"open": ref, "offset": end - 1}}] if len(rows) > _PAGE_STEPS else lines


def _rows(tx: Tx, what: str) -> tuple[Sequence[Original], str | None]:
    """Return the first rows that `what` names, and the id of its last step if it is a range or a session.

    A range keeps to the trajectory of its first step, since all trajectories share one series of ids.
    """
    steps = select(Step).where(_FOR_MODELS)
    if ends := re.fullmatch(r"st([0-9]{1,18}) *(?:-|\u2013|\.\.) *(?:st)?([0-9]{1,18})", what):
        steps = steps.where(Step.id >= int(ends[1]), Step.id <= int(ends[2]))
        trajectory = tx.scalar(steps.with_only_columns(Step.owner_id).order_by(Step.id).limit(1))
    elif Session.number_of(what):
        trajectory = what
    elif row := _find(tx, what):
        return [row], None
    else:
        trajectory = None
    steps = steps.where(Step.owner_id == trajectory)
    if not (rows := tx.scalars(steps.order_by(Step.id).limit(_PAGE_STEPS + 1)).all()):
        raise ToolError(f"there is no {headline(what, 40)} to open. Give an id such as st41, st41-st60, t7, m3 or s2.")
    return rows, tx.scalars(steps.order_by(Step.id.desc()).limit(1)).one().ref


def _find(tx: Tx, ref: str) -> Original | None:
    if number := Step.number_of(ref):
        return tx.scalar(select(Step).where(Step.id == number, _FOR_MODELS))
    if number := Trigger.number_of(ref):
        return tx.scalar(select(Trigger).where(Trigger.id == number, HEARD))
    return tx.scalar(select(Message).where(Message.id == Message.number_of(ref), SAID))
