"""Decides when a waiting session reads what people say to each other in its threads.

Each reading is a call to the strong model. So until there is news, or the session speaks, they come ever further apart.
"""

from nightdesk.shared.db.schema import InboxItem, Owner
from nightdesk.shared.model.context import History
from nightdesk.shared.model.replies import Reply, calls_of

_FIRST_SECONDS = 15
_LONGEST_SECONDS = 900
_NO_WORK = ("hand_back", "output", "read", "recall")


def is_talk(item: InboxItem) -> bool:
    """Return whether the item is an overheard message. A failed build or a review is overheard too, but is news."""
    trigger = item.trigger if item.kind == "trigger" else None
    return trigger is not None and trigger.kind in ("message", "edit") and not trigger.addressed


def due_at(item: InboxItem, owner: Owner) -> float:
    if not (owner.rests and is_talk(item)):
        return item.due_at
    return item.due_at + min(_FIRST_SECONDS * 2.0 ** min(owner.rests - 1, 20), _LONGEST_SECONDS)


def is_only_cause(unread: list[InboxItem], owner: Owner, history: History, *, continues: bool) -> bool:
    """Return whether nothing but talk calls for the model now. Work that talk has set off again counts as work."""
    if continues:
        last = next((step for step in reversed(history.steps) if step.type == "reply"), None)
        if not (owner.rests and last and all(call.name in _NO_WORK for call in calls_of(last.data))):
            return False
    return all(map(is_talk, unread))


def count(owner: Owner, read: list[InboxItem], reply: Reply, *, for_talk: bool) -> None:
    if not all(map(is_talk, read)) or any(call.name == "report" for call in reply.calls):
        owner.rests = 0
    elif for_talk and read:
        owner.rests += 1
