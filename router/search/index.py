"""The full-text index: FTS5 on SQLite, and a GIN index of `tsvector`s on PostgreSQL.

No step waits for it. Routers bring it up to date before a search, and in the background, where it gives way to a rush.
"""

import asyncio
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import undefer

from nightdesk.router.search import originals, passages
from nightdesk.shared.base import terms
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Former, IndexMark, Message, Passage, Step, Trigger
from nightdesk.shared.domain.calls import withholding

EVERY_SECONDS = 5
_BEFORE_A_SEARCH_SECONDS = 5
_AT_ONCE = 200  # rows, or passages: what one transaction adds while it holds the store's write lock
_MERGED_PAGES = 50
_PURGED = "purged"  # names a mark that counts the times that a purge has changed rows which were yet to be indexed
_TERMS = sa.table("passage_terms", sa.column("rowid"), sa.column("id"))  # SQLite has the first, PostgreSQL the other
# Talk goes first, so that of two passages with the same words the earlier is the original.
_TABLES: dict[Any, sa.ColumnElement[bool]] = {Trigger: originals.HEARD, Message: originals.SAID, Step: originals.DONE}


@dataclass(frozen=True)
class _Prepared:
    table: str
    after: int
    last: int
    passages: list[tuple[Passage, list[str]]]
    rewrites: tuple[int, int]


async def keep_up(store: Store) -> float | None:
    """Let new rows gather, and index them. Return 0 if some are left."""
    await asyncio.sleep(EVERY_SECONDS)
    return None if await catch_up(store, EVERY_SECONDS / 2, giving_way=True) else 0


async def catch_up(store: Store, seconds: float = _BEFORE_A_SEARCH_SECONDS, *, giving_way: bool = False) -> bool:
    """Index new rows, and return whether all were done in time. Processes may do this at once, or die midway."""
    store, deadline = store.seen_by(None).watched_by(None), time.monotonic() + seconds
    # Under the gate no step is on its way, so none can turn up later with a lower id.
    for table, end in await store.read(_behind) and await store.write(_behind):
        while prepared := await store.read(prepare, table, end):
            if time.monotonic() > deadline:
                return False
            await store.write(add, prepared)
            if giving_way and store.busy:
                return False
    return True


def plan_for_searching(tx: Tx) -> None:
    """Have PostgreSQL run this transaction's queries plainly.

    In a large store it would start helper processes, or compile the query, for each word, which takes longer than the
    query.
    """
    if not _is_sqlite(tx):
        local = {"max_parallel_workers_per_gather": "0", "jit": "off"}
        tx.execute(sa.select(*(sa.func.set_config(name, value, True) for name, value in local.items())))


def matching(tx: Tx, wanted: Sequence[str]) -> sa.ColumnElement[bool]:
    """Return a condition for passages with all these terms."""
    number, match = _match(tx, wanted, exact=False)
    return Passage.id.in_(sa.select(number).where(match))


def first_matches(
    tx: Tx,
    wanted: Sequence[str],
    where: Sequence[sa.ColumnElement[bool]],
    limit: int,
    *,
    exact: bool = False,
    oldest: bool = False,
) -> dict[int, str]:
    """Return the shapes of the newest or oldest passages with all these terms, by id. The rest are not read."""
    number, match = _match(tx, wanted, exact=exact)
    query = sa.select(Passage.id, Passage.shape).join(_TERMS, number == Passage.id).where(match, *where)
    return dict(tx.execute(query.order_by(number if oldest else number.desc()).limit(limit)).all())


def _match(tx: Tx, wanted: Sequence[str], *, exact: bool) -> tuple[sa.ColumnElement[int], sa.TextClause]:
    """Return the index's column of ids, and a condition on it. A term holds no quote or operator, so it is a word."""
    starts = {term: terms.is_prefix(term) and not exact for term in wanted}
    if _is_sqlite(tx):
        query = " AND ".join(f'"{term}"' + "*" * is_start for term, is_start in starts.items())
        return _TERMS.c.rowid, sa.text("passage_terms MATCH :query").bindparams(query=query)
    query = " & ".join(f"'{term}'" + ":*" * is_start for term, is_start in starts.items())
    return _TERMS.c.id, sa.text("terms @@ CAST(:query AS tsquery)").bindparams(query=query)


def prepare(tx: Tx, table: Any, end: int) -> _Prepared | None:
    """Cut the next rows into passages. This is the slow part, so it is done without the write lock."""
    if (after := _mark(tx, table.__tablename__)) >= end:
        return None
    first = tx.scalar(sa.select(sa.func.min(table.id)).where(table.id > after)) or end  # a restore leaves a gap
    last, found = min(end, first + _AT_ONCE - 1), list[tuple[Passage, list[str]]]()
    query = sa.select(table).where(table.id > after, table.id <= last, _TABLES[table])
    for row in tx.scalars(query.order_by(table.id).options(undefer("*"))).all():
        found += passages.of(row)
        if len(found) >= _AT_ONCE:
            return _Prepared(table.__tablename__, after, row.id, found, _rewrites(tx))
    return _Prepared(table.__tablename__, after, last, found, _rewrites(tx))


def add(tx: Tx, prepared: _Prepared) -> None:
    """Index the prepared passages, unless another process has, or a message has been edited or purged since."""
    if _mark(tx, prepared.table) != prepared.after or _rewrites(tx) != prepared.rewrites:
        return
    tx.merge(IndexMark(name=prepared.table, last=prepared.last))
    _store(tx, prepared.passages)


def refresh(tx: Tx, trigger: Trigger) -> None:
    """Index an edited trigger again, and hide its old passages."""
    withholding.hide_passages(tx, [trigger.ref])
    if trigger.id <= _mark(tx, Trigger.__tablename__) and tx.count(Trigger, Trigger.id == trigger.id, originals.HEARD):
        _store(tx, list(passages.of(trigger)))


def forget(tx: Tx, table: Any, numbers: Collection[int]) -> None:
    """Hide the passages of rows that a purge has changed or deleted, and void any that have been prepared from them."""
    origins = [table.ref_of(number) for number in numbers]
    for at in range(0, len(origins), 5 * _AT_ONCE):
        withholding.hide_passages(tx, origins[at : at + 5 * _AT_ONCE])
    if max(numbers, default=0) > _mark(tx, table.__tablename__):
        tx.merge(IndexMark(name=_PURGED, last=_mark(tx, _PURGED) + 1))


def add_again(tx: Tx, rows: Collection[originals.Original]) -> None:
    """Make new passages for rows whose old ones are hidden, unless their turn is yet to come."""
    found = list[tuple[Passage, list[str]]]()
    for table, is_indexed in _TABLES.items():
        if own := {row.id: row for row in rows if isinstance(row, table)}:
            passed = table.id.in_(own), table.id <= _mark(tx, table.__tablename__), is_indexed
            for number in tx.scalars(sa.select(table.id).where(*passed).order_by(table.id)).all():
                found += passages.of(own[number])
    _store(tx, found)


def hidden(tx: Tx, limit: int) -> dict[int, str]:
    """Return hidden passages' ids. FTS5 deletes only the terms that it is told, so on SQLite each has its terms."""
    query = sa.select(Passage.id).where(Passage.kind == withholding.HIDDEN).order_by(Passage.id).limit(limit)
    found = dict.fromkeys(tx.scalars(query), "")
    if found and _is_sqlite(tx):
        tx.execute(
            sa.text("CREATE VIRTUAL TABLE IF NOT EXISTS temp.uses USING fts5vocab(main, passage_terms, instance)")
        )
        uses = sa.table("uses", sa.column("doc"), sa.column("term"), schema="temp").c
        joined = sa.select(uses.doc, sa.func.group_concat(uses.term, " ")).where(uses.doc.in_(query)).group_by(uses.doc)
        found.update(tx.execute(joined).all())
    return found


def remove(tx: Tx, found: dict[int, str]) -> None:
    """Delete passages that `hidden` has returned, with their terms."""
    tx.execute(sa.delete(Passage).where(Passage.id.in_(found)))
    if not _is_sqlite(tx):
        tx.execute(sa.delete(_TERMS).where(_TERMS.c.id.in_(found)))
    elif rows := [{"id": number, "terms": each} for number, each in found.items() if each]:
        values = "(passage_terms, rowid, terms) VALUES ('delete', :id, :terms)"
        tx.execute(sa.text(f"INSERT INTO passage_terms {values}"), rows)


def merge(tx: Tx, *, first: bool) -> bool:
    """Go on merging FTS5's segments into one, until which it keeps deleted terms. Return whether there is more."""
    changes = sa.select(sa.func.total_changes())
    before = tx.scalars(changes).one()
    pages = -_MERGED_PAGES if first else _MERGED_PAGES  # a negative number takes in every segment
    tx.execute(sa.text("INSERT INTO passage_terms (passage_terms, rank) VALUES ('merge', :pages)"), {"pages": pages})
    return bool(tx.scalars(changes).one() - before > 1)


def rebuild(tx: Tx) -> None:
    """Make the terms afresh from the passages."""
    clear = "INSERT INTO passage_terms (passage_terms) VALUES ('delete-all')"
    tx.execute(sa.text(clear if _is_sqlite(tx) else "TRUNCATE passage_terms"))
    query, after = sa.select(Passage.id, Passage.text).order_by(Passage.id).limit(5 * _AT_ONCE), 0
    while rows := tx.execute(query.where(Passage.id > after)).all():
        _add_terms(tx, {number: terms.of_text(text) for number, text in rows})
        after = rows[-1].id


def _store(tx: Tx, found: list[tuple[Passage, list[str]]]) -> None:
    if not found:
        return
    first = (tx.scalar(sa.select(sa.func.max(Passage.id))) or 0) + 1  # with ids of our own, rows go in as one batch
    for number, (passage, _) in enumerate(found, first):
        passage.id = number
        tx.add(passage)
    _add_terms(tx, {passage.id: each for passage, each in found})


def _add_terms(tx: Tx, found: dict[int, list[str]]) -> None:
    rows = [{"id": number, "terms": " ".join(dict.fromkeys(each))} for number, each in found.items()]
    vector = "array_to_tsvector(string_to_array(:terms, ' '))"
    values = "(rowid, terms) VALUES (:id, :terms)" if _is_sqlite(tx) else f"(id, terms) VALUES (:id, {vector})"
    tx.execute(sa.text(f"INSERT INTO passage_terms {values}"), rows)


def _behind(tx: Tx) -> list[tuple[Any, int]]:
    """Return each table with unindexed rows, and its last id."""
    ends = {table: tx.scalar(sa.select(sa.func.max(table.id))) or 0 for table in _TABLES}
    return [(table, end) for table, end in ends.items() if _mark(tx, table.__tablename__) < end]


def _mark(tx: Tx, table: str) -> int:
    return mark.last if (mark := tx.get(IndexMark, table)) else 0


def _rewrites(tx: Tx) -> tuple[int, int]:
    return tx.scalar(sa.select(sa.func.max(Former.id))) or 0, _mark(tx, _PURGED)


def _is_sqlite(tx: Tx) -> bool:
    return tx.get_bind().dialect.name == "sqlite"
