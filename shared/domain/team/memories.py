"""Facts, preferences and goals. Each belongs to one space, and is read wherever that space may be."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, zip_longest

from sqlalchemy import select

from nightdesk.shared.base import terms
from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.base.text import Event, clean, headline, json_line, new_event, tokens
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Memory, MemoryKind, Trigger
from nightdesk.shared.model.tools import ToolError

LONGEST = 500  # characters
MOST = 1000  # in one space
PROMPT_TOKENS = 800


def add(tx: Tx, space: str, kind: MemoryKind, text: str, *, source: str, person: str) -> Memory:
    """Store a memory, or return the same one if it is there already. Raise ToolError past a limit."""
    text = _checked(text)
    here = Memory.space == space, ~Memory.forgotten
    if known := tx.scalars(select(Memory).where(*here, Memory.kind == kind, Memory.text == text)).first():
        return known
    if tx.count(Memory, *here) >= MOST:
        raise ToolError(f"{space} holds {MOST:,} memories, which is the limit. Forget some first.")
    memory = Memory(space=space, kind=kind, text=text, source=source, person=person)
    memory.created_at = memory.updated_at = tx.now
    return tx.insert(memory)


def find(tx: Tx, ref: str) -> Memory | None:
    memory = tx.find(Memory, ref)
    return None if memory is None or memory.forgotten else memory


def listed(tx: Tx, space: str) -> list[Memory]:
    """Return the memories that a prompt in this space may hold, oldest first."""
    return tx.rows(Memory, space=list(Audience.of_prompts(space).spaces), forgotten=False)


def search(tx: Tx, space: str, query: str, limit: int = 10) -> list[Memory]:
    return ranked(listed(tx, space), query)[:limit]


def ranked(memories: Sequence[Memory], query: str) -> list[Memory]:
    """Return the memories that share a term with the query, best first. Rarer terms count for more."""
    wanted = set(terms.of_query(query))
    shared = {memory: _terms(memory.text) & wanted for memory in memories}
    spread = Counter(term for each in shared.values() for term in each)

    def worth(memory: Memory) -> tuple[float, float]:
        return math.fsum(math.log(1 + len(memories) / spread[term]) for term in shared[memory]), memory.updated_at

    return sorted((memory for memory in memories if shared[memory]), key=worth, reverse=True)


def edit(
    tx: Tx, memory: Memory, *, text: str | None = None, kind: MemoryKind | None = None, source: str, person: str
) -> Memory:
    """Change a memory's text or kind. Whoever changes it becomes its source."""
    memory.text, memory.kind = memory.text if text is None else _checked(text), kind or memory.kind
    memory.source, memory.person, memory.updated_at = source, person, tx.now
    return memory


def forget(tx: Tx, memory: Memory) -> None:
    memory.text, memory.forgotten, memory.updated_at = "", True, tx.now


def own(tx: Tx, ref: str, space: str) -> Memory:
    """Return the memory if it is this space's own. A model may see the team's from elsewhere, but not change them."""
    if (memory := find(tx, ref)) is None or not Audience.of_prompts(space).sees(memory.space):
        raise ToolError(f"there is no memory {headline(ref, 40)}. A memory's id is like mem3.")
    if memory.space != space:
        raise ToolError(f"{ref} is the team's, so it can be forgotten only in a team thread.")
    return memory


def chosen(
    tx: Tx, space: str, triggers: Sequence[Trigger], room: int, brief: str = "", *, only_from: str | None = None
) -> tuple[list[Memory], int]:
    """Return the memories that fit a prompt, and how many are left out.

    It takes by turns the most relevant, and standing preferences and goals; then the newest facts.
    """
    known = [memory for memory in listed(tx, space) if only_from in (None, memory.person)]
    if not known:
        return [], 0
    people = {trigger.sender for trigger in triggers}
    newest = sorted(known, key=lambda memory: (memory.person in people, memory.updated_at), reverse=True)
    standing = [memory for memory in newest if memory.kind != "fact"]
    relevant = ranked(known, " ".join([brief[:2000], *people, *(trigger.text[:2000] for trigger in triggers)]))
    picked, room = [], min(room, PROMPT_TOKENS)
    for memory in filter(None, dict.fromkeys(chain(*zip_longest(relevant, standing), newest))):
        if (room := room - tokens(line(memory))) < 0:
            break
        picked.append(memory)
    return sorted(picked, key=lambda memory: memory.id), len(known) - len(picked) if picked else 0


def event(memory: Memory) -> Event:
    head = new_event("memory", memory=memory.ref)
    if memory.forgotten:
        return head | {"forgotten": True}
    return head | {"type": memory.kind, "from": memory.person, "text": memory.text}


def line(memory: Memory) -> str:
    return json_line(event(memory))


def _checked(text: str) -> str:
    text = " ".join(clean(text).removeprefix("\ufeff").split())
    if not text:
        raise ToolError("A memory needs some text.")
    if len(text) > LONGEST:
        raise ToolError(
            f"A memory holds at most {LONGEST} characters, and this has {len(text):,}. Shorten or split it."
        )
    return text


@lru_cache(4 * MOST)
def _terms(text: str) -> frozenset[str]:
    return frozenset(terms.of_text(text))
