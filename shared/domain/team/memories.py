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
from nightdesk.shared.db.plan import Rows
from nightdesk.shared.db.schema import Memory, MemoryKind, Trigger
from nightdesk.shared.domain.history import recalled
from nightdesk.shared.model.tools import ToolError

LONGEST = 500  # characters
MOST = 1000  # in one space
PROMPT_TOKENS = 800
_FUSION = 15  # a memory gets 1 / (this + its rank) from each rank
_CURRENT = ~Memory.forgotten & Memory.replaced_by.is_(None)


def add(
    tx: Tx, space: str, kind: MemoryKind, text: str, *, source: str, person: str, replaces: Memory | None = None
) -> Memory:
    """Store a memory, or return the same one if it is there already. Raise ToolError past a limit.

    The memory that it `replaces` stays on record, but no prompt holds it any more.
    """
    text = _checked(text)
    same = select(Memory).where(Memory.space == space, _CURRENT, Memory.kind == kind, Memory.text == text)
    memory = tx.scalars(same).first()
    if replaces and replaces.replaced_by not in (None, memory and memory.id):
        raise ToolError(f"{replaces.ref} has been replaced already, by {Memory.ref_of(replaces.replaced_by or 0)}.")
    if memory is None:
        if not replaces:
            _check_room(tx, space)
        memory = Memory(space=space, kind=kind, text=text, source=source, person=person)
        memory.created_at = memory.updated_at = tx.now
        tx.insert(memory)
    if replaces and replaces is not memory:
        replaces.replaced_by = memory.id
    return memory


def contradicted(tx: Tx, ref: str | None, space: str, text: str, said: Trigger) -> Memory | None:
    """Return the memory that a model would replace with `text`, or raise if the member did not say what is new in it.

    Or a bot's claim, or a page's, could overturn a fact under any remark that a member makes on the subject. Half of
    the new words must be theirs; in overheard talk all must, since nobody is told of that change.
    """
    if not ref:
        return None
    old, wanted = own(tx, ref, space), set(terms.of_query(text)) - _terms(said.sender)
    new = wanted - _terms(old.text) or wanted
    unsaid = new - set(terms.of_text(said.wording))
    if not new or len(unsaid) > (len(new) / 2 if said.addressed else 0):
        lacks = ", ".join(sorted(unsaid)) or "that"
        raise ToolError(
            f"only a member's own words replace a memory, and {said.ref} does not say {lacks}. Keep to them."
        )
    return old


def find(tx: Tx, ref: str) -> Memory | None:
    memory = tx.find(Memory, ref)
    return None if memory is None or memory.forgotten else memory


def listed(tx: Tx, space: str) -> list[Memory]:
    """Return the memories that a prompt in this space may hold, oldest first."""
    return tx.rows(Memory, _CURRENT, space=list(Audience.of_prompts(space).spaces))


def need(space: str) -> Rows:
    """Return the query that `listed` makes, for a transaction's plan."""
    return Rows(Memory, _CURRENT, space=list(Audience.of_prompts(space).spaces))


def search(tx: Tx, space: str, query: str, limit: int = 10, related: Sequence[int] = ()) -> list[Memory]:
    return _relevant(listed(tx, space), query, related)[:limit]


def _relevant(memories: Sequence[Memory], query: str, related: Sequence[int]) -> list[Memory]:
    """Fuse two ranks: by the query's words, and `related`, the ids of the memories that are close in meaning."""
    known, scores = {memory.id: memory for memory in memories}, dict[Memory, float]()
    for order in ([known[number] for number in related if number in known], ranked(memories, query)):
        for rank, memory in enumerate(order):
            scores[memory] = scores.get(memory, 0) + 1 / (_FUSION + rank)
    return sorted(scores, key=lambda memory: -scores[memory])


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
    """Change a memory's text or kind. Whoever changes it becomes its source, and one that was replaced holds again."""
    if memory.replaced_by:
        _check_room(tx, memory.space)
    memory.text, memory.kind = memory.text if text is None else _checked(text), kind or memory.kind
    memory.replaced_by = None
    memory.source, memory.person, memory.updated_at = source, person, tx.now
    return memory


def forget(tx: Tx, memory: Memory) -> None:
    memory.text, memory.forgotten, memory.updated_at = "", True, tx.now


def own(tx: Tx, ref: str, space: str) -> Memory:
    """Return the memory if it is this space's own. A model may see the team's from elsewhere, but not change them."""
    if (memory := find(tx, ref)) is None or not Audience.of_prompts(space).sees(memory.space):
        raise ToolError(f"there is no memory {headline(ref, 40)}. A memory's id is like mem3.")
    if memory.space != space:
        raise ToolError(f"{ref} is the team's, so it can be changed only in a team thread.")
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
    words = " ".join([brief[:2000], *people, *(trigger.text[:2000] for trigger in triggers)])
    relevant = _relevant(known, words, by_turns(*(trigger.related or () for trigger in triggers)))
    picked, room = [], min(room, PROMPT_TOKENS)
    for memory in filter(None, dict.fromkeys(chain(*zip_longest(relevant, standing), newest))):
        if (room := room - tokens(line(memory))) < 0:
            break
        picked.append(memory)
    return sorted(picked, key=lambda memory: memory.id), len(known) - len(picked) if picked else 0


def by_turns(*ranks: Sequence[int]) -> list[int]:
    """Return the first id of each rank, then the second of each, and so on, with none twice."""
    return list(filter(None, dict.fromkeys(chain(*zip_longest(*ranks)))))


def event(memory: Memory) -> Event:
    head = new_event("memory", memory=memory.ref)
    if memory.forgotten:
        return head | {"forgotten": True}
    if memory.replaced_by:
        return head | {"no_longer_true": True, "replaced_by": Memory.ref_of(memory.replaced_by)}
    return head | {"type": memory.kind, "from": memory.person, "text": memory.text}


def line(memory: Memory) -> str:
    return json_line(event(memory))


def result(memory: Memory, *notes: str) -> Event:
    """Return the memory as `recall` shows it."""
    about = f"remembered as a {memory.kind}", recalled.when(memory.updated_at), *notes
    return recalled.result(memory.ref, f"from {memory.person}", about, memory.text)


def _check_room(tx: Tx, space: str) -> None:
    if tx.count(Memory, Memory.space == space, _CURRENT) >= MOST:
        raise ToolError(f"{space} holds {MOST:,} memories, which is the limit. Forget some first.")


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
