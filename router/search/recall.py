"""Answers `recall`, for the Router and, as a service job, for Workers. It only reads, so a repeat does no harm."""

from nightdesk.router.search import index, originals, ranking
from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.base.text import Event, json_lines, optional
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Passage
from nightdesk.shared.domain.team import memories
from nightdesk.shared.model.tools import Recall, ToolError

_HITS = 8
_MEMORIES = 3


async def answer(store: Store, space: str, tool: Recall) -> str:
    if bool(tool.query) == bool(tool.open):
        raise ToolError("give either `query` or `open`.")
    store = store.seen_by(Audience.of_prompts(space))
    if tool.open:
        return json_lines([{"recall": tool.open}, *await store.read(originals.page, tool.open, tool.offset or 0)])
    behind = {} if await index.catch_up(store) else {"note": "The newest steps are not searchable yet."}
    lines, more = await store.read(_found, space, tool.query or "", tool.offset or 0)
    rest = {"more": {"query": tool.query, "offset": (tool.offset or 0) + _HITS}} if more else {}
    return json_lines([{"recall": tool.query, "found": len(lines)} | behind | rest, *lines])


def _found(tx: Tx, space: str, query: str, offset: int) -> tuple[list[Event], bool]:
    """Return the hits from the `offset`th on, and whether there are more."""
    lines = [] if offset else [memories.event(memory) for memory in memories.search(tx, space, query, _MEMORIES)]
    hits = ranking.find(tx, query, offset + _HITS + 1, Passage.kind != "note")[offset:]
    for hit in hits[:_HITS]:
        line = _line(tx, hit.passage) | optional(partial=hit.partial)
        if hit.count > 1:
            same = hit.latest.text == hit.passage.text
            line |= {"times": hit.count, "latest": hit.latest.origin if same else _line(tx, hit.latest)}
        lines.append(line)
    return lines, len(hits) > _HITS


def _line(tx: Tx, passage: Passage) -> dict[str, object]:
    line: dict[str, object] = {"id": passage.origin, "in": passage.place, "by": passage.by}
    line |= optional(offset=originals.offset_of(tx, passage.origin, passage.text))
    return line | {"at": originals.when(passage.created_at), "text": passage.text}
