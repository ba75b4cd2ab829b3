"""Chooses the memories that the Router is shown with a batch, and checks those that it makes from overheard talk."""

from collections.abc import Sequence

from nightdesk.shared.base import terms
from nightdesk.shared.base.text import Event
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Step, Trigger
from nightdesk.shared.domain.team import corrections, lists, memories
from nightdesk.shared.model.context import History, weight
from nightdesk.shared.model.tools import ToolError


def lines(tx: Tx, space: str, triggers: Sequence[Trigger], history: History, budget: int, used: int) -> list[Event]:
    """Return the memory events for a batch whose other lines take `used` tokens.

    They come with the batch, so the request still extends the last. A memory is not repeated while a rebuild would keep
    its last showing. One that has been changed, replaced or forgotten since it was shown is corrected.
    """
    stale, room = corrections.changed(tx, history.steps), budget // 8
    chosen, left_out = memories.chosen(tx, space, triggers, room)
    recent = corrections.shown(newest(history.steps, budget // 2 - used - room)) if chosen else {}
    wanted = [memory for memory in chosen if recent.get(memory.id) != memories.event(memory)]
    return [*map(memories.event, dict.fromkeys([*stale, *wanted])), *lists.unlisted("memories", left_out)]


def check_overheard(trigger: Trigger, text: str) -> None:
    """Refuse a memory that strays from the trigger's words, or a bot could plant its own under a member's remark."""
    kept = set(terms.of_query(text))
    if 3 * len(kept & set(terms.of_text(f"{trigger.sender} {trigger.wording}"))) < len(kept):
        raise ToolError(f"{trigger.ref} does not say that. Keep to its words.")


def newest(steps: Sequence[Step], room: int) -> Sequence[Step]:
    """Return the last steps that fit `room` tokens."""
    count = 0
    while count < len(steps) and (room := room - weight(steps[-count - 1])) >= 0:
        count += 1
    return steps[len(steps) - count :]
