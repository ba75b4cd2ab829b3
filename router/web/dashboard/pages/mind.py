"""The page of the agent's memories and thoughts."""

from itertools import islice
from typing import get_args

from sqlalchemy import select

from nightdesk.router.web.dashboard.visit import ROWS, Values, Visit
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Memory, MemoryKind, StreamStep
from nightdesk.shared.domain.team.memories import LONGEST


def load(tx: Tx, visit: Visit) -> Values:
    words, query = visit.asked.get("q", "").strip()[:200], select(Memory).where(~Memory.forgotten)
    if words:
        query = query.where(Memory.id.in_(_holding(tx, visit, words.casefold().split())))
    memories, older = visit.newest(tx, Memory, query)
    stream = tx.scalars(select(StreamStep).order_by(StreamStep.id.desc()).limit(ROWS)).all()
    found = {"memories": memories, "older": older, "stream": stream, "words": words}
    return found | {"kinds": get_args(MemoryKind), "spaces": visit.own_spaces, "longest": LONGEST}


def _holding(tx: Tx, visit: Visit, words: list[str]) -> list[int]:
    """Return a page of the memories that hold every word. A space has few, and SQLite knows only ASCII's cases."""
    query = select(Memory.id, Memory.text, Memory.person, Memory.space).where(~Memory.forgotten)
    if before := Memory.number_of(visit.asked.get("before", "")):
        query = query.where(Memory.id < before)
    rows = tx.execute(query.order_by(Memory.id.desc()))
    texts = ((number, " ".join([Memory.ref_of(number), *fields]).casefold()) for number, *fields in rows)
    return list(islice((number for number, text in texts if all(word in text for word in words)), ROWS + 1))
