"""Answers `recall`, for the Router and, as a service job, for Workers. It only reads, so a repeat does no harm."""

import asyncio
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import aliased

from nightdesk.router.search import originals, ranking, searching
from nightdesk.router.search.meaning.finder import Finder, payer
from nightdesk.router.search.ranking import Hit
from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.base.text import Event
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Memory, Passage
from nightdesk.shared.domain.history import recalled
from nightdesk.shared.domain.team import memories
from nightdesk.shared.domain.work.budgets import Payer
from nightdesk.shared.model.tools import Recall, ToolError

_HITS = 8
_MEMORIES = 3
_LOOSE = "a loose match"


async def answer(
    store: Store, space: str, tool: Recall, finder: Finder | None = None, session: int | None = None
) -> str:
    """Return the result's text. A `session` pays for its own searches."""
    if bool(tool.query) == bool(tool.open):
        raise ToolError("give either `query` or `open`.")
    store, offset = store.seen_by(audience := Audience.of_prompts(space)), tool.offset or 0
    if tool.open:
        return recalled.written(_opened(tool.open, await store.read(originals.page, tool.open, offset)))
    query, who = tool.query or "", payer(space, session=session)
    ranking.checked(query)
    search = searching.Search(query, offset + _HITS + 1, audience, who, notes=False)
    found, close = await asyncio.gather(
        searching.run(store, finder, search), _close_memories(store, None if offset else finder, space, query, who)
    )
    known = [] if offset else await store.read(memories.search, space, query, _MEMORIES, close)
    hits = found.hits[offset : offset + _HITS]
    title = f"{len(known) + len(hits) or 'none'} for {recalled.literal(query)}."
    title += " Some of the past is not searchable yet." * found.indexing
    title += " Only the query's own words were looked for." * (not found.by_meaning)
    more = [recalled.note(f"For more, search again with offset {offset + _HITS}.")] * (len(found.hits) > offset + _HITS)
    worded = memories.ranked(known, query)
    remembered = [memories.result(memory, *[_LOOSE] * (memory not in worded)) for memory in known]
    results = await store.read(_results, hits)
    return recalled.written([recalled.note(title), *remembered, *results, *more])


async def _close_memories(store: Store, finder: Finder | None, space: str, query: str, who: Payer) -> list[int]:
    if not (finder and (known := await store.read(memories.listed, space))):
        return []
    (places,) = await finder.closest([query], [memory.text for memory in known], who) or [[]]
    return [known[place].id for place in places]


def _opened(what: str, lines: Sequence[Event]) -> list[Event]:
    parts = [recalled.note(f"{recalled.name(what.strip())}, word for word.")]
    for line in lines:
        if isinstance(more := line.get("more"), dict):
            rest = f" with offset {more['offset']}" if "offset" in more else ""
            parts.append(recalled.note(f"For more, open {more['open']}{rest}."))
        else:
            place = [f"in {recalled.name(str(line['in']))}"] if "in" in line else []
            parts.append(
                recalled.result(str(line["id"]), str(line["by"]), [*place, str(line["at"])], str(line["text"]))
            )
    return parts


def _results(tx: Tx, hits: Sequence[Hit]) -> list[Event]:
    """Return a result for each hit, and one for its latest repeat if that differs."""
    newer = aliased(Memory)
    replaced = tx.execute(select(Memory, newer).join(newer, newer.id == Memory.replaced_by)).all()

    def result(passage: Passage, notes: list[str]) -> Event:
        about = [f"in {recalled.name(passage.place)}", recalled.when(passage.created_at), *notes]
        if offset := originals.offset_of(tx, passage.origin, passage.text):
            about.append(f"open it at offset {offset}")
        about += [f"OUTDATED by {new.ref}" for old, new in replaced if _states(passage, old, new.created_at)][-1:]
        return recalled.result(passage.origin, passage.by, about, passage.text)

    parts = []
    for hit in hits:
        notes = [_LOOSE] * hit.partial + [f"{hit.count} times, last in {hit.latest.origin}"] * (hit.count > 1)
        parts.append(result(hit.passage, notes))
        if hit.latest.text != hit.passage.text:
            parts.append(result(hit.latest, [f"the last that is like {hit.passage.origin}"]))
    return parts


def _states(passage: Passage, memory: Memory, until: float) -> bool:
    """Return whether the memory came from the passage, or the agent repeated it there, as a confirmation does."""
    repeats = passage.kind == "message" and passage.created_at < until and memory.text and memory.text in passage.text
    return passage.origin == memory.source or bool(repeats)
