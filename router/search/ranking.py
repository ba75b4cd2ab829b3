"""Finds passages, ranks them, and folds those that say the same thing into one."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, func, select

from nightdesk.router.search import index
from nightdesk.router.search.passages import numberless
from nightdesk.shared.base import terms
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Passage
from nightdesk.shared.domain.calls.withholding import HIDDEN
from nightdesk.shared.model.tools import ToolError

LONGEST_QUERY = 500
_TERMS = 32
_SHAPES = 400  # looked at from each end of history
_COMMON = 1000  # a term in this many passages tells little
_ALIKE = 0.8  # the share of their terms that two sentences have in common
_SENTENCES = re.compile(r"\n|(?<=[.!?]) |[。\uff01\uff1f]")


@dataclass
class Hit:
    passage: Passage  # the first to say it
    latest: Passage
    count: int
    sentence: str = ""  # the part that best fits the query
    partial: bool = False


def find(tx: Tx, query: str, limit: int, *where: ColumnElement[bool]) -> list[Hit]:
    """Return the best hits: first those with all of the query's words, then those with its rarer ones."""
    if not (wanted := terms.of_query(query)[:_TERMS]):
        raise ToolError("The query has no word or number to search for.")
    where += (Passage.kind != HIDDEN,)
    counts = {term: _count(tx, term, where) for term in wanted}
    weights = {term: math.log(1 + _COMMON / count) for term, count in counts.items() if count}
    found = _candidates(tx, index.matching(tx, wanted), *where) if len(weights) == len(wanted) else []
    hits = _distinct(_ranked(found, query, weights), limit)
    if len(hits) < limit and len(wanted) > 1 and weights:
        more = _candidates(tx, _looser(tx, {term: counts[term] for term in weights}), *where)
        known = {hit.passage.shape for hit in found}
        more = [Hit(hit.passage, hit.latest, hit.count, partial=True) for hit in more if hit.passage.shape not in known]
        hits = _distinct([*hits, *_ranked(more, query, weights)], limit)
    return hits


def _count(tx: Tx, term: str, where: Sequence[ColumnElement[bool]]) -> int:
    return len(tx.scalars(select(Passage.id).where(index.matching(tx, [term]), *where).limit(_COMMON)).all())


def _looser(tx: Tx, counts: dict[str, int]) -> ColumnElement[bool]:
    """Return a condition for any of the rarer terms, or, if none is rare, for all the terms that occur at all."""
    rare: list[str] = []
    for term in sorted(counts, key=counts.__getitem__):
        if counts[term] + sum(map(counts.__getitem__, rare)) < _COMMON:
            rare.append(term)
    return index.matching(tx, rare, "OR") if rare else index.matching(tx, list(counts))


def _candidates(tx: Tx, *where: ColumnElement[bool]) -> list[Hit]:
    """Return one hit for each passage shape, so that a line printed a million times takes one place."""
    first, last = func.min(Passage.id), func.max(Passage.id)
    shapes = select(first, last, func.count()).where(*where).group_by(Passage.shape).limit(_SHAPES)
    rows = set(tx.execute(shapes.order_by(last.desc())).all())
    if len(rows) == _SHAPES:
        rows |= set(tx.execute(shapes.order_by(first)).all())
    ids = {number for row in rows for number in row[:2]}
    loaded = {passage.id: passage for passage in tx.scalars(select(Passage).where(Passage.id.in_(ids)))}
    return [Hit(loaded[oldest], loaded[newest], count) for oldest, newest, count in rows]


def _ranked(hits: list[Hit], query: str, weights: dict[str, float]) -> list[Hit]:
    """Sort hits by their terms' rarity and closeness, then an exact match, then members' words, then recency."""
    starts = {term: re.compile(("(?<![a-z0-9])" if term.isascii() else "") + re.escape(term)) for term in weights}

    def worth(text: str) -> float:
        folded = terms.fold(text)
        return math.fsum(weight for term, weight in weights.items() if starts[term].search(folded))

    def rank(hit: Hit) -> tuple[float, bool, bool, int]:
        text = hit.passage.text
        hit.sentence = max(_SENTENCES.split(text), key=worth)
        as_typed = query.strip().casefold() in text.casefold()
        return worth(text) + worth(hit.sentence), as_typed, hit.passage.by.startswith("member "), hit.latest.id

    return sorted(hits, key=rank, reverse=True)


def _distinct(hits: list[Hit], limit: int) -> list[Hit]:
    kept: list[tuple[Hit, set[str]]] = []
    for hit in hits:
        said = set(numberless(terms.of_text(hit.sentence)))
        same = next((other for other, its in kept if len(said & its) >= _ALIKE * len(said | its)), None)
        if same is None and len(kept) < limit:
            kept.append((hit, said))
        elif same and same.partial == hit.partial:
            same.passage = min(same.passage, hit.passage, key=_age)
            same.latest = max(same.latest, hit.latest, key=_age)
            same.count += hit.count
    return [hit for hit, _ in kept]


def _age(passage: Passage) -> tuple[float, int]:
    return passage.created_at, passage.id
