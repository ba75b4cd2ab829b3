"""Which memories the Router is shown with a batch, and whose words may change them."""

import json
import re
from collections.abc import Sequence

from sqlalchemy import select

from nightdesk.shared import terms
from nightdesk.shared.context import History, weight
from nightdesk.shared.store import lists, memories
from nightdesk.shared.store.database import Tx
from nightdesk.shared.store.schema import Memory, Step, Trigger
from nightdesk.shared.text import Event, json_line
from nightdesk.shared.tools import ToolError

_LINE = re.compile(r'^\{"kind": "memory", "memory": "mem([0-9]+)".*$', re.MULTILINE)
_CORRECTIONS = 20


def lines(tx: Tx, space: str, triggers: Sequence[Trigger], history: History, budget: int, used: int) -> list[Event]:
    """They come with the batch, so the request still extends the last. `used` is what else the batch holds.

    A memory is not repeated while a rebuild would keep its last showing. One that has been changed or forgotten
    since it was shown is corrected.
    """
    shown, room = _shown(history.steps), budget // 8
    changed = tx.scalars(select(Memory).where(Memory.id.in_(shown)).order_by(Memory.id)).all() if shown else []
    stale = [memory for memory in changed if json.loads(shown[memory.id]) != memories.event(memory)][:_CORRECTIONS]
    chosen, left_out = memories.chosen(tx, space, triggers, room)
    recent = _shown(_newest(history.steps, budget // 2 - used - room)) if shown and chosen else {}
    wanted = [memory for memory in chosen if recent.get(memory.id) != json_line(memories.event(memory))]
    return [*map(memories.event, dict.fromkeys([*stale, *wanted])), *lists.unlisted("memories", left_out)]


def check_overheard(trigger: Trigger, text: str) -> None:
    """Or a bot in the same batch could have its own words remembered under any member's passing remark."""
    kept = set(terms.of_query(text))
    if 3 * len(kept & set(terms.of_text(f"{trigger.sender} {trigger.wording}"))) < len(kept):
        raise ToolError(f"{trigger.ref} does not say that. Keep to its words.")


def _shown(steps: Sequence[Step]) -> dict[int, str]:
    """Each memory's last line. No one's text can pose as one, since it is escaped within a line of its own."""
    texts = (step.content for step in steps if step.type != "reply" and '"memory"' in step.content)
    return {int(line[1]): line[0] for text in texts for line in _LINE.finditer(text)}


def _newest(steps: Sequence[Step], room: int) -> Sequence[Step]:
    count = 0
    while count < len(steps) and (room := room - weight(steps[-count - 1])) >= 0:
        count += 1
    return steps[len(steps) - count :]
