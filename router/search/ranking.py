"""Ranks passages by their words and by their meaning, fuses the two ranks, and folds repeats into one hit.

In talk, an answer seldom repeats its question's words. So a passage gets some of the credit of its neighbours, and
more if the query names its author. A hit is still one passage. The shares were chosen on the benchmark `recall`.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from sqlalchemy import ColumnElement, select

from nightdesk.router.search import neighbours, originals, words
from nightdesk.router.search.meaning.finder import RELATED, Near
from nightdesk.router.search.passages import TALK, numberless
from nightdesk.shared.base import terms
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Passage, Vector
from nightdesk.shared.domain.calls.withholding import HIDDEN
from nightdesk.shared.model.tools import ToolError

LONGEST_QUERY = 500
_BEST = 20  # of each rank, whose neighbours are looked at
_WORDS_SHARE = {-2: 0.5, -1: 0.7, 1: 0.5, 2: 0.3}  # of a word that only the neighbour at this distance has
_MEANING_SHARE = {-1: 0.4, 1: 0.3}
_LENGTH = 0.08  # added to closeness for each e-fold of length, since a short remark is a little like everything
_FUSION = 15  # a passage gets 1 / (this + its rank) from each rank
_MEANING = 0.8  # what the rank by meaning counts for
_AUTHOR = 1.3
_ALIKE = 0.8  # the share of their terms that two sentences have in common
_SENTENCES = re.compile(r"\n|(?<=[.!?]) |[。\uff01\uff1f]")


@dataclass(eq=False)
class Hit:
    passage: Passage  # the first to say it
    latest: Passage
    count: int = 1
    sentence: str = ""  # the part that best fits the query
    partial: bool = False  # it lacks some or all of the query's words
    held: set[str] = field(default_factory=set)  # those that it has
    together: set[str] = field(default_factory=set)  # those in its sentence
    said: list[str] = field(default_factory=list)  # its sentence's terms if that has most of the query, else all
    closeness: float | None = None
    around: dict[int, "Hit"] = field(default_factory=dict)


def checked(query: str) -> list[str]:
    if not (wanted := words.of_query(query)):
        raise ToolError("The query has no word or number to search for.")
    return wanted


def find(tx: Tx, query: str, limit: int, *where: ColumnElement[bool], near: Near | None = None) -> list[Hit]:
    """Return the best hits. Those with all of the query's words come first."""
    pool = _Pool(tx, query, [*where, Passage.kind != HIDDEN])
    close = pool.add_close(near, max(_BEST, limit)) if near else []
    authors = pool.authors()
    if len(pool.wanted) > 1:
        pool.add_neighbours([*pool.by_words()[:_BEST], *close[:_BEST]], near)
    scores = dict.fromkeys(pool.hits.values(), 0.0)
    for weight, ranked in ((1, pool.by_words()), (_MEANING, pool.by_meaning())):
        for rank, hit in enumerate(ranked):
            scores[hit] += weight / (_FUSION + rank) * (_AUTHOR if hit.passage.by in authors else 1)
    return pool.distinct(sorted(filter(scores.get, scores), key=lambda hit: (hit.partial, -scores[hit])), limit)


class _Pool:
    """The passages that may be hits, one for each shape."""

    def __init__(self, tx: Tx, query: str, where: words.Where) -> None:
        self._tx, self._typed, self._where, self.wanted = tx, query.strip().casefold(), where, checked(query)
        self._weights, found = words.find(tx, self.wanted, where)
        self.hits: dict[str, Hit] = {}
        loaded = self._load(number for each in found for number in (each.first, each.last))
        for each in found:
            self._add(loaded[each.first], loaded[each.last], each.count)

    def add_close(self, near: Near, most: int) -> list[Hit]:
        """Add the passages that are closest in meaning, and return them. Others on the shortlist learn how close."""
        scored = sorted(self._scored(near, Vector.id.in_(near.shortlist)), reverse=True)
        shapes: dict[str, list[int]] = {}
        for closeness, number, shape in scored:
            if shape in shapes or (closeness >= RELATED and len(shapes) < most):
                shapes.setdefault(shape, []).append(number)
        loaded = self._load(number for numbers in shapes.values() for number in numbers)
        close = [self._add(loaded[min(numbers)], loaded[max(numbers)], len(numbers)) for numbers in shapes.values()]
        self._note(scored)
        return close

    def add_neighbours(self, best: list[Hit], near: Near | None) -> None:
        around = neighbours.around(self._tx, {hit.passage.id for hit in best if hit.passage.kind in TALK})
        hits = {number: self._add(passage, passage) for number, passage in self._load(around).items()}
        for number, hit in hits.items():
            hit.around = hit.around or {step: hits[other] for step, other in around[number].items() if other in hits}
        if near and (unknown := [hit.passage.id for hit in (*best, *hits.values()) if hit.closeness is None]):
            self._note(self._scored(near, Vector.passage.in_(unknown)))

    def authors(self) -> set[str]:
        """Return the authors whom the query names. Their names then count for little as words: others say them."""
        names = {by: words.of_query(originals.name_in(by)) for by in {hit.passage.by for hit in self.hits.values()}}
        named = {by: name for by, name in names.items() if name and set(name) < set(self.wanted)}
        for term in {term for name in named.values() for term in name} & self._weights.keys():
            self._weights[term] /= 20
        return set(named)

    def by_words(self) -> list[Hit]:
        """Sort hits by their terms' rarity, then closeness, then an exact match, then members' words, then recency."""

        def worth(hit: Hit) -> float:
            if not hit.around:
                return self._worth(hit.held)
            shares = dict.fromkeys(self._weights, 0.0)
            for share, other in ((1.0, hit), *((_WORDS_SHARE[step], other) for step, other in hit.around.items())):
                shares.update({term: max(shares[term], share) for term in other.held & shares.keys()})
            return math.fsum(self._weights[term] * share for term, share in shares.items())

        def rank(hit: Hit) -> tuple[Any, ...]:
            as_typed = self._typed in hit.passage.text.casefold()
            together = 0 if hit.partial else self._worth(hit.together)
            return worths[hit], together, as_typed, hit.passage.by.startswith("member "), hit.latest.id

        worths = {hit: worth(hit) for hit in self.hits.values()}
        return sorted(filter(worths.get, worths), key=rank, reverse=True)

    def by_meaning(self) -> list[Hit]:
        def worth(hit: Hit) -> float:
            nearby = (_MEANING_SHARE.get(step, 0) * (other.closeness or 0) for step, other in hit.around.items())
            return (hit.closeness or 0) + math.fsum(nearby) + _LENGTH * math.log(1 + len(hit.passage.text))

        return sorted((hit for hit in self.hits.values() if hit.closeness is not None), key=worth, reverse=True)

    def distinct(self, hits: list[Hit], limit: int) -> list[Hit]:
        """Return the first hits, with later ones that say much the same folded into them."""
        kept: list[tuple[Hit, set[str]]] = []
        for place, hit in enumerate(hits):
            if hit.partial and len(kept) == limit and place > 4 * limit:
                break
            said = set(numberless(hit.said))
            same = next((other for other, its in kept if _is_alike(said, its)), None)
            if same is None and len(kept) < limit:
                kept.append((hit, said))
            elif same and same.partial == hit.partial:
                same.passage = min(same.passage, hit.passage, key=_age)
                same.latest = max(same.latest, hit.latest, key=_age)
                same.count += hit.count
        return [hit for hit, _ in kept]

    def _add(self, first: Passage, latest: Passage, count: int = 1) -> Hit:
        if first.shape not in self.hits:
            hit = self.hits[first.shape] = Hit(first, latest, count)
            own = {sentence: terms.of_text(sentence) for sentence in _SENTENCES.split(first.text)}
            held = {sentence: words.held(its, self.wanted) for sentence, its in own.items()}
            best = max(held, key=lambda sentence: self._worth(held[sentence]))
            hit.held, hit.together = set[str]().union(*held.values()), held[best]
            hit.sentence, hit.partial = best if hit.held else first.text, len(hit.held) < len(self.wanted)
            telling = self._worth(hit.together) > self._worth(self._weights) / 2
            hit.said = own[best] if telling else list(chain(*own.values()))
        return self.hits[first.shape]

    def _load(self, ids: Iterable[int]) -> dict[int, Passage]:
        found = self._tx.scalars(select(Passage).where(Passage.id.in_(set(ids)), *self._where))
        return {passage.id: passage for passage in found}

    def _scored(self, near: Near, which: ColumnElement[bool]) -> list[tuple[float, int, str]]:
        """Return the closeness, passage and shape of those of these vectors that the reader may see."""
        query = select(Vector.numbers, Passage.id, Passage.shape).join(Passage, Passage.id == Vector.passage)
        rows = self._tx.execute(query.where(which, Vector.embedder == near.embedder, *self._where)).all()
        scores = near.closeness([row.numbers for row in rows]) if rows else []
        return [(score, row.id, row.shape) for score, row in zip(scores, rows, strict=True)]

    def _note(self, scored: Iterable[tuple[float, int, str]]) -> None:
        for closeness, _, shape in scored:
            if (hit := self.hits.get(shape)) and hit.closeness is None:
                hit.closeness = closeness

    def _worth(self, held: Iterable[str]) -> float:
        return math.fsum(self._weights.get(term, 0) for term in held)


def _is_alike(one: set[str], other: set[str]) -> bool:
    shared = len(one & other)
    return shared >= _ALIKE * (len(one) + len(other) - shared)


def _age(passage: Passage) -> tuple[float, int]:
    return passage.created_at, passage.id
