"""What was said just before and after a passage, in its thread."""

from collections.abc import Collection

from sqlalchemy import ScalarSelect, bindparam, select, tuple_
from sqlalchemy.orm import aliased

from nightdesk.router.search.passages import TALK
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Passage

_STEPS = (-2, -1, 1, 2)


def _neighbour(step: int) -> ScalarSelect[int]:
    other = aliased(Passage)
    its, own = tuple_(other.created_at, other.id), tuple_(Passage.created_at, Passage.id)
    query = select(other.id).where(other.space == Passage.space, other.place == Passage.place, other.kind.in_(TALK))
    if step < 0:
        query = query.where(its < own).order_by(other.created_at.desc(), other.id.desc())
    else:
        query = query.where(its > own).order_by(other.created_at, other.id)
    return query.offset(abs(step) - 1).limit(1).scalar_subquery()


_AROUND = select(Passage.id, *map(_neighbour, _STEPS)).where(Passage.id.in_(bindparam("ids", expanding=True)))


def around(tx: Tx, talk: Collection[int]) -> dict[int, dict[int, int]]:
    """Return, for these passages and their neighbours, the ids of the passages at each known distance from them."""
    found: dict[int, dict[int, int]] = {}
    for own, *others in tx.columns(_AROUND, ids=list(talk)) if talk else ():
        row = {step: number for step, number in zip((0, *_STEPS), (own, *others), strict=True) if number}
        for here, number in row.items():
            found.setdefault(number, {}).update({at - here: other for at, other in row.items() if at - here in _STEPS})
    return found
