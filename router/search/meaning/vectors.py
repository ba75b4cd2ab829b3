"""The stored vectors, and which passages have yet to get one. No model is called here.

Each model has its own vectors, and two cursors that start at the newest passage: one follows new passages, and the
other goes back through the backlog. So recent talk is found by meaning first.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import delete, func, insert, select, update

from nightdesk.router.search import originals, passages
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Embedder, Passage, Vector
from nightdesk.shared.domain.calls.withholding import HIDDEN

_AT_ONCE = 64  # passages
_DELETED_AT_ONCE = 2000
_CLAIM_SECONDS = 60  # how long a process that died keeps others from its batch


@dataclass(frozen=True)
class Wanted:
    passage: int
    space: str
    likeness: str
    text: str


@dataclass(frozen=True)
class Batch:
    """The passages with ids above `after` and up to `last`, and those of them that need a vector."""

    embedder: int
    fresh: bool  # or else it is of the backlog
    after: int
    last: int
    wanted: list[Wanted]

    def is_due(self, embedder: Embedder) -> bool:
        return embedder.newer == self.after if self.fresh else embedder.older == self.last


def find(tx: Tx, name: str) -> Embedder | None:
    return tx.first(Embedder, name=name)


def register(tx: Tx, name: str) -> Embedder:
    last = _last_passage(tx)
    return find(tx, name) or tx.insert(Embedder(name=name, newer=last, older=last, claimed_until=0))


def is_behind(tx: Tx, embedder: Embedder, *, backlog: bool) -> bool:
    return embedder.newer < _last_passage(tx) or (backlog and embedder.older > 0)


def next_batch(tx: Tx, number: int, *, backlog: bool) -> Batch | None:
    """Return the next new passages, or else with `backlog` the next older ones."""
    if (embedder := tx.get(Embedder, number)) is None:
        return None
    ids = select(Passage.id).limit(_AT_ONCE)
    if newer := tx.scalars(ids.where(Passage.id > embedder.newer).order_by(Passage.id)).all():
        after, last = embedder.newer, newer[-1]
    elif backlog and embedder.older:
        older = tx.scalars(ids.where(Passage.id <= embedder.older).order_by(Passage.id.desc())).all()
        after, last = older[-1] - 1 if len(older) == _AT_ONCE else 0, embedder.older
    else:
        return None
    return Batch(number, bool(newer), after, last, _wanted(tx, number, after, last))


def claim(tx: Tx, batch: Batch) -> bool:
    """Keep other processes from paying for the same batch, unless one of them is at it, or has done it."""
    embedder = tx.get(Embedder, batch.embedder)
    if embedder is None or embedder.claimed_until > tx.now or not batch.is_due(embedder):
        return False
    embedder.claimed_until = tx.now + _CLAIM_SECONDS
    return True


def release(tx: Tx, number: int) -> None:
    if embedder := tx.get(Embedder, number):
        embedder.claimed_until = 0


def add(tx: Tx, batch: Batch, found: Sequence[bytes | None]) -> None:
    """Store the batch's vectors, unless another process has, or a passage has been withheld or purged meanwhile."""
    release(tx, batch.embedder)
    if (embedder := tx.get(Embedder, batch.embedder)) is None or not all(fits(embedder, one) for one in found if one):
        return
    there = batch.last <= _last_passage(tx) and _wanted(tx, embedder.id, batch.after, batch.last) == batch.wanted
    if not (there and batch.is_due(embedder)):
        return
    embedder.newer, embedder.older = (batch.last, embedder.older) if batch.fresh else (embedder.newer, batch.after)
    rows = [
        {"embedder": embedder.id, "passage": one.passage, "space": one.space, "likeness": one.likeness, "numbers": its}
        for one, its in zip(batch.wanted, found, strict=True)
        if its
    ]
    if rows:
        tx.execute(insert(Vector), rows)


def fits(embedder: Embedder, vector: bytes) -> bool:
    """Return whether the vector is as long as the model's others. If not, the name now means another model."""
    embedder.size = embedder.size or len(vector)
    if embedder.size != len(vector):
        embedder.name = f"former {embedder.id}"  # so that the name is registered afresh
    return embedder.size == len(vector)


def since(tx: Tx, number: int, after: int, limit: int) -> Sequence[Any]:
    """Return the next vectors as the index in memory takes them."""
    query = select(Vector.id, Passage.space, Passage.place, Passage.shape, Vector.numbers).order_by(Vector.id)
    query = query.join(Passage, Passage.id == Vector.passage).where(Vector.embedder == number, Vector.id > after)
    return tx.execute(query.limit(limit)).all()


def before_the_newest(tx: Tx, count: int) -> int:
    return tx.scalar(select(Vector.id).order_by(Vector.id.desc()).offset(count).limit(1)) or 0


def retire_others(tx: Tx, number: int) -> bool:
    """Delete some of what other models made, and return whether there may be more."""
    tx.execute(delete(Embedder).where(Embedder.id != number))
    others = select(Vector.id).where(Vector.embedder != number).limit(_DELETED_AT_ONCE)
    ids = tx.scalars(others).all()
    tx.execute(delete(Vector).where(Vector.id.in_(ids)))
    return bool(ids)


def has_others(tx: Tx, number: int) -> bool:
    """Return whether another model's rows are left. Its vectors are the oldest, unless it is still in use."""
    oldest = tx.scalar(select(Vector.embedder).order_by(Vector.id).limit(1))
    return oldest not in (None, number) or tx.count(Embedder) > 1


def rewind(tx: Tx) -> None:
    """Move the cursors back after a purge has deleted the last passages, since their ids will be used again."""
    last = _last_passage(tx)
    for cursor in (Embedder.newer, Embedder.older):
        tx.execute(update(Embedder).where(cursor > last).values({cursor: last}))


def _wanted(tx: Tx, embedder: int, after: int, last: int) -> list[Wanted]:
    """Return the passages that need a vector. No model reads a note, and a trajectory's repeats share one vector."""
    query = select(Passage).where(Passage.id > after, Passage.id <= last, Passage.kind.not_in((HIDDEN, "note")))
    found: dict[str, Wanted] = {}
    for passage in tx.scalars(query.order_by(Passage.id)):
        parts = embedder, passage.space, passage.place, passage.id if passage.kind in passages.TALK else passage.shape
        likeness, name = hashlib.sha256(repr(parts).encode()).hexdigest()[:16], originals.name_in(passage.by)
        text = f"{name}: {passage.text}" if name else passage.text
        found.setdefault(likeness, Wanted(passage.id, passage.space, likeness, text))
    known = set(tx.scalars(select(Vector.likeness).where(Vector.likeness.in_(found))))
    return [one for one in found.values() if one.likeness not in known]


def _last_passage(tx: Tx) -> int:
    return tx.scalar(select(func.max(Passage.id))) or 0
