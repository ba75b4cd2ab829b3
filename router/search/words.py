"""Finds the passages that have a query's words. However long the history, it reads a bounded number of them."""

import math
import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, func, select

from nightdesk.router.search import index
from nightdesk.shared.base import terms
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Passage

_TERMS = 32
_COMMON = 1000  # a term in this many passages tells little, and no more of them are read
_SHAPES, _OLDEST = 200, 100  # looked at from the new end of history, and from the old
_READ = 500  # passages read from each end, to find those
_RAREST = 3
_ENDING = re.compile("(?<=[a-z]{4})(?:ing|ed)$")

Where = Sequence[ColumnElement[bool]]
Matches = dict[int, str]  # passages' shapes, by their ids


@dataclass(frozen=True)
class Repeats:
    """Passages of one shape, so that a line printed a million times takes one place."""

    first: int
    last: int
    count: int


def of_query(query: str) -> list[str]:
    """Return the terms to look for. A term also finds the words that begin with it, so "painted" is cut to "paint"."""
    cut = (_ENDING.sub("", term) if term.isalpha() else term for term in terms.of_query(query))
    return list(dict.fromkeys(cut))[:_TERMS]


def held(own: Sequence[str], wanted: Sequence[str]) -> set[str]:
    """Return those of the wanted terms that the index would find in a text with these terms of its own."""
    spaced = f" {' '.join(own)} "
    return {term for term in wanted if f" {term}" in spaced and (f" {term} " in spaced or terms.is_prefix(term))}


def find(tx: Tx, wanted: Sequence[str], where: Where) -> tuple[dict[str, float], list[Repeats]]:
    """Return the weight of each term that occurs, and the passages that have the most of that weight."""
    index.plan_for_searching(tx)
    matches = {term: found for term in wanted if (found := _newest(tx, term, where))}
    end = tx.scalar(select(func.max(Passage.id))) or 0
    weights = {term: math.log(1 + _COMMON / _count(found, end)) for term, found in matches.items()}
    common = any(len(found) == _COMMON for found in matches.values())
    whole = _with_all(tx, sorted(weights, key=lambda term: -weights[term]), where) if common else {}
    return weights, [*whole.values(), *(_best(matches, weights, whole) if len(whole) < _SHAPES else ())]


def _best(matches: Mapping[str, Matches], weights: Mapping[str, float], known: Container[str]) -> list[Repeats]:
    """Return the matches with the most weight, the newest first; and the oldest of those that tie for first place."""
    scores, shapes = dict[int, float](), Matches()
    for term, found in matches.items():
        shapes |= found
        for number in found:
            scores[number] = scores.get(number, 0) + weights[term]
    best: dict[str, tuple[float, list[int]]] = {}
    for number in sorted(scores, key=scores.__getitem__, reverse=True):
        if (shape := shapes[number]) not in best and len(best) == 10 * _SHAPES:
            break
        if shape not in known and best.setdefault(shape, (scores[number], []))[0] == scores[number]:
            best[shape][1].append(number)
    rest = [(score, Repeats(min(numbers), max(numbers), len(numbers))) for score, numbers in best.values()]
    newest = sorted(rest, key=lambda each: (-each[0], -each[1].last))[:_SHAPES]
    oldest = sorted((each for each in rest if each[0] == rest[0][0]), key=lambda each: each[1].first)[:_OLDEST]
    return list(dict.fromkeys(repeats for _, repeats in (*newest, *oldest)))


def _newest(tx: Tx, term: str, where: Where) -> Matches:
    """Return the term's newest matches. The words that begin with it are slow to gather, so it is first tried alone."""
    found = index.first_matches(tx, [term], where, _COMMON, exact=True)
    return (
        found if len(found) == _COMMON or not terms.is_prefix(term) else index.first_matches(tx, [term], where, _COMMON)
    )


def _count(newest: Matches, end: int) -> float:
    """Return how many passages have a term. For a common one, that is reckoned from how far back its newest go."""
    return len(newest) if len(newest) < _COMMON else _COMMON * end / (end - min(newest) + 1)


def _with_all(tx: Tx, wanted: Sequence[str], where: Where) -> dict[str, Repeats]:
    """Return the newest and oldest passages that have all the terms, by shape. The rarest terms come first.

    If few passages have even the rarest, it returns those, and is spared the work of looking up the commonest.
    """
    found = index.first_matches(tx, wanted[:_RAREST], where, _READ)
    if len(found) >= _SHAPES and len(wanted) > _RAREST:
        found = index.first_matches(tx, wanted, where, _READ)
    if len(found) == _READ:
        found |= index.first_matches(tx, wanted, where, _READ, oldest=True)
        if len(set(found.values())) < _SHAPES:
            return _behind_repeats(tx, wanted, where)
    first, last, counts = dict[str, int](), dict[str, int](), Counter(found.values())
    for number in sorted(found):
        first.setdefault(found[number], number)
        last[found[number]] = number
    ends = *list(first)[:_OLDEST], *sorted(last, key=last.__getitem__)[-_SHAPES:]
    return {shape: Repeats(first[shape], last[shape], counts[shape]) for shape in ends}


def _behind_repeats(tx: Tx, wanted: Sequence[str], where: Where) -> dict[str, Repeats]:
    """Go through all of the matches. That is slow, but those at each end were repeats, which may hide a rare one."""
    first, last = func.min(Passage.id), func.max(Passage.id)
    query = select(Passage.shape, first, last, func.count()).where(index.matching(tx, wanted), *where)
    query = query.group_by(Passage.shape).limit(_SHAPES)
    rows = [*tx.execute(query.order_by(last.desc()))]
    rows += tx.execute(query.order_by(first)).all() if len(rows) == _SHAPES else []
    return {shape: Repeats(*repeats) for shape, *repeats in rows}
