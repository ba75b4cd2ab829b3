"""When a waiting session reads what people say to each other beside it.

Each reading is a call to the strong model. So while readings lead to nothing, they come ever further apart.
"""

from nightdesk.shared.replies import Reply
from nightdesk.shared.store.schema import InboxItem, Owner

_FIRST_SECONDS = 15
_LONGEST_SECONDS = 900
_NO_WORK = ("hand_back", "report")


def is_talk(item: InboxItem) -> bool:
    """A failed build or a review is overheard too, but it is news."""
    trigger = item.trigger if item.kind == "trigger" else None
    return trigger is not None and trigger.kind in ("message", "edit") and not trigger.addressed


def due_at(item: InboxItem, owner: Owner) -> float:
    if not (owner.rests and is_talk(item)):
        return item.due_at
    return item.due_at + min(_FIRST_SECONDS * 2.0 ** min(owner.rests - 1, 20), _LONGEST_SECONDS)


def is_only_cause(items: list[InboxItem], owner: Owner, *, continues: bool) -> bool:
    """Whether nothing but talk calls for the model now."""
    return all(map(is_talk, items)) and (owner.rests > 0 if continues else bool(items))


def count(owner: Owner, reply: Reply, *, for_talk: bool) -> None:
    at_work = any(call.name not in _NO_WORK for call in reply.calls)
    owner.rests = owner.rests + 1 if for_talk and not at_work else 0
