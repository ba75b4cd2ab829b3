"""Finds the memories that are close in meaning to a batch's triggers, before the transaction that needs them.

A batch is composed, and a session started, under the write lock, where no model may be called. So the closest memories
are noted on each trigger first. A trigger that has no such note gets its memories by its words alone.
"""

from collections.abc import Mapping, Sequence

from nightdesk.router.decide import batch as batches
from nightdesk.router.decide.tools.catalog import TOOLS
from nightdesk.router.decide.tools.work import Dispatch
from nightdesk.router.search.meaning.finder import Finder, payer
from nightdesk.shared.base.text import tokens
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Memory, Trigger
from nightdesk.shared.domain.team import memories
from nightdesk.shared.model.replies import Call

_CHARS = 1000  # of a trigger or a brief
_FEW_TOKENS = memories.PROMPT_TOKENS // 2  # so few memories all fit, and there is nothing to choose

Related = Mapping[int, list[int]]  # memories' ids, by a trigger's id


async def to_pending(store: Store, finder: Finder | None, space: str, slow: Sequence[batches.Batch] = ()) -> Related:
    """Return the memories for the triggers of the next batch."""
    if not (finder and (known := await store.read(_to_choose_from, space))):
        return {}
    triggers, _ = await store.read(batches.pending, space, slow)
    return await _closest(finder, known, {trigger: [trigger.wording] for trigger in triggers})


async def to_dispatches(store: Store, finder: Finder | None, batch: batches.Batch, calls: Sequence[Call]) -> Related:
    """Return the memories for the triggers that these calls dispatch. The brief counts too: it explains "fix that"."""
    tools = [TOOLS.parse_or_none(call) for call in calls if finder and call.name == "dispatch"]
    briefs = {ref: tool.brief for tool in tools if isinstance(tool, Dispatch) for ref in tool.triggers}
    if not (finder and briefs and (known := await store.read(_to_choose_from, batch.space))):
        return {}
    triggers = await store.read(lambda tx: tx.rows(Trigger, id=batch.triggers))
    return await _closest(finder, known, {t: [briefs[t.ref], t.wording] for t in triggers if t.ref in briefs})


def note(tx: Tx, related: Related) -> None:
    for trigger in tx.rows(Trigger, id=list(related)) if related else ():
        trigger.related = related[trigger.id]


def _to_choose_from(tx: Tx, space: str) -> list[Memory]:
    known = memories.listed(tx, space)
    return known if sum(tokens(memories.line(memory)) for memory in known) > _FEW_TOKENS else []


async def _closest(finder: Finder, known: Sequence[Memory], texts: Mapping[Trigger, list[str]]) -> Related:
    if not (texts := {trigger: own for trigger, own in texts.items() if not trigger.withheld}):
        return {}
    who = payer(next(iter(texts)).space, unasked=not any(trigger.urgent for trigger in texts))
    asked = [text[:_CHARS] for own in texts.values() for text in own]
    if (found := await finder.closest(asked, [memory.text for memory in known], who)) is None:
        return {}
    ranks = ([known[place].id for place in places] for places in found)
    return {trigger.id: memories.by_turns(*[next(ranks) for _ in own]) for trigger, own in texts.items()}
