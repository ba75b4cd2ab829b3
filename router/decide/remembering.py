"""Chooses the memories that the Router is shown with a batch, and checks those that it makes from overheard talk."""

import json
import re
from collections.abc import Sequence

from sqlalchemy import select

from nightdesk.shared.base import terms
from nightdesk.shared.base.text import Event
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Memory, Step, Trigger
from nightdesk.shared.domain.history import recalled
from nightdesk.shared.domain.team import lists, memories
from nightdesk.shared.model.context import History, weight
from nightdesk.shared.model.tools import ToolError

_LINE = re.compile(r'^\{"kind": "memory", "memory": "mem([0-9]+)".*$', re.MULTILINE)
_CORRECTIONS = 20


def lines(tx: Tx, space: str, triggers: Sequence[Trigger], history: History, budget: int, used: int) -> list[Event]:
    """Return the memory events for a batch whose other lines take `used` tokens.

    They come with the batch, so the request still extends the last. A memory is not repeated while a rebuild would keep
    its last showing. One that has been changed, replaced or forgotten since it was shown is corrected.
    """
    shown, room = _shown(history.steps), budget // 8
    changed = tx.scalars(select(Memory).where(Memory.id.in_(shown)).order_by(Memory.id)).all() if shown else []
    stale = [memory for memory in changed if shown[memory.id].items() - memories.event(memory).items()][:_CORRECTIONS]
    chosen, left_out = memories.chosen(tx, space, triggers, room)
    recent = _shown(_newest(history.steps, budget // 2 - used - room)) if shown and chosen else {}
    wanted = [memory for memory in chosen if recent.get(memory.id) != memories.event(memory)]
    return [*map(memories.event, dict.fromkeys([*stale, *wanted])), *lists.unlisted("memories", left_out)]


def check_overheard(trigger: Trigger, text: str) -> None:
    """Refuse a memory that strays from the trigger's words, or a bot could plant its own under a member's remark."""
    kept = set(terms.of_query(text))
    if 3 * len(kept & set(terms.of_text(f"{trigger.sender} {trigger.wording}"))) < len(kept):
        raise ToolError(f"{trigger.ref} does not say that. Keep to its words.")


def _shown(steps: Sequence[Step]) -> dict[int, Event]:
    """Return what was last shown of each memory. Nobody's text can pose as that, since it is escaped or quoted."""
    shown: dict[int, Event] = {}
    for step in steps:
        if step.source == "recall":
            found = ((Memory.number_of(part.get("id", "")), part) for part in recalled.parts(step.content) or ())
            shown |= {number: {"text": part.get("text")} for number, part in found if number}
        if step.type != "reply" and '"memory"' in step.content:
            shown |= {int(line[1]): json.loads(line[0]) for line in _LINE.finditer(step.content)}
    return shown


def _newest(steps: Sequence[Step], room: int) -> Sequence[Step]:
    count = 0
    while count < len(steps) and (room := room - weight(steps[-count - 1])) >= 0:
        count += 1
    return steps[len(steps) - count :]
