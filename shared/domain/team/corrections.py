"""Finds the memories that a model was shown and that have changed since, so that its next request can say so."""

import json
import re
from collections.abc import Sequence

from nightdesk.shared.base.text import Event
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.plan import Rows
from nightdesk.shared.db.schema import Memory, Session, Step
from nightdesk.shared.domain.history import recalled
from nightdesk.shared.domain.team import memories

_LINE = re.compile(r'^\{"kind": "memory", "memory": "mem([0-9]+)".*$', re.MULTILINE)
_MEMORY_TOOLS = ("recall", "remember", "forget")
_AT_ONCE = 20


def shown(steps: Sequence[Step]) -> dict[int, Event]:
    """Return what was last shown of each memory. Nobody's text can pose as that, since it is escaped or quoted."""
    found: dict[int, Event] = {}
    for step in steps:
        if step.source == "recall":
            parts = ((Memory.number_of(part.get("id", "")), part) for part in recalled.parts(step.content) or ())
            found |= {number: {"text": part.get("text")} for number, part in parts if number}
        if step.type == "events" or step.source in _MEMORY_TOOLS:
            found |= {int(line[1]): json.loads(line[0]) for line in _LINE.finditer(step.content)}
    return found


def needs(steps: Sequence[Step]) -> list[Rows]:
    return [Rows(Memory, id=list(shown(steps)))]


def changed(tx: Tx, steps: Sequence[Step]) -> list[Memory]:
    """Return the memories that have been edited, replaced or forgotten since these steps showed them."""
    seen = shown(steps)
    now = tx.rows(Memory, id=list(seen)) if seen else []
    return [memory for memory in now if seen[memory.id].items() - memories.event(memory).items()][:_AT_ONCE]


def for_worker(tx: Tx, session: Session, steps: Sequence[Step]) -> list[Event]:
    """Return the changed memories, and those that replace them. On a personal machine, only its owner's are given."""
    owner, stale = session.machine and session.machine.owner, changed(tx, steps)
    newer = [tx.get_one(Memory, memory.replaced_by) for memory in stale if memory.replaced_by]
    events = [(memory, memories.event(memory)) for memory in dict.fromkeys([*stale, *newer])]
    return [event for memory, event in events if "text" not in event or not owner or memory.person == owner]
