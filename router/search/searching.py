"""One search, from start to end: bring the indexes up to date, take the query's meaning, and rank."""

from dataclasses import dataclass

from sqlalchemy import ColumnElement

from nightdesk.router.search import index, passages, ranking
from nightdesk.router.search.meaning.finder import Finder
from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.db.database import Store
from nightdesk.shared.db.schema import Passage
from nightdesk.shared.domain.work.budgets import Payer


@dataclass(frozen=True)
class Search:
    query: str
    limit: int
    audience: Audience | None  # None sees every space
    payer: Payer
    space: str | None = None  # look only here
    trajectory: str | None = None
    notes: bool = True  # the steps that are for people alone


@dataclass(frozen=True)
class Found:
    hits: list[ranking.Hit]
    indexing: bool  # some passages are not yet found by their words, or by their meaning
    by_meaning: bool


async def run(store: Store, finder: Finder | None, search: Search) -> Found:
    ranking.checked(search.query)
    indexed, near, embedded = await index.catch_up(store), None, True

    def sees(space: str) -> bool:
        return search.space in (None, space) and (search.audience is None or search.audience.sees(space))

    if finder:
        near, embedded = await finder.near(search.query, search.payer, sees, search.trajectory)
    hits = await store.seen_by(search.audience).read(
        ranking.find, search.query, search.limit, *_where(search), near=near
    )
    return Found(hits, not (indexed and embedded), near is not None)


def _where(search: Search) -> list[ColumnElement[bool]]:
    where = [] if search.notes else [Passage.kind != "note"]
    if search.space is not None:
        where.append(Passage.space == search.space)
    if search.trajectory is not None:
        # As an expression, or SQLite would go through the trajectory and ask the full-text index about each passage.
        where += [Passage.place + "" == search.trajectory, Passage.kind.not_in(passages.TALK)]
    return where
