"""What a transaction has read and written, so that it answers a query from memory when it can.

Its locks keep others from changing what it has read. So once it has read all the rows that match some columns, it has
the answer to that query and to any narrower one, whatever it goes on to do to those rows.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Mapping
from typing import Any

from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.db.driver import direct
from nightdesk.shared.db.plan import Rows, stored
from nightdesk.shared.db.schema import Base, InSpace, Numbered, Owner

Where = Mapping[str, frozenset[object]]  # the values that each column may have

_MOST = 1000  # rows of a table, past which the database finds them sooner
_LATEST = 50  # queries that are remembered


class Known:
    def __init__(self) -> None:
        self._rows: dict[type, dict[Base, None]] = defaultdict(dict)  # ordered sets
        # The queries all of whose rows are in `_rows`.
        self._whole: dict[type, deque[tuple[Where, Audience | None]]] = defaultdict(lambda: deque(maxlen=_LATEST))
        self._new: set[object] = set()  # names of the rows that it added, to which no others can point
        self._answers: dict[Hashable, tuple[Collection[str], Any]] = {}  # to other queries, with the tables they read

    def read(self, query: Rows, audience: Audience | None, tables: Collection[str], rows: list[Any]) -> None:
        self._rows[query.table] |= dict.fromkeys(rows)
        if rows and tuple(query.where) == direct.shape_of(query.table).key and query.limit:
            return  # `Tx.get` finds a row that is held
        if query.fixed or "after" in query.where or len(rows) == query.limit:
            self.answered(_key(query, audience), tables, rows)
        else:
            self._whole[query.table].append((query.allowed, audience))

    def answered(self, question: Hashable, tables: Collection[str], answer: object) -> None:
        self._answers[question] = tables, answer
        if len(self._answers) > _LATEST:
            del self._answers[next(iter(self._answers))]

    def answer(self, question: Hashable) -> Any | None:
        return self._answers.get(question, (None, None))[1]

    def written(self, row: Base, *, is_new: bool = False) -> None:
        self._rows[type(row)][row] = None
        if self._answers:
            self._answers = {key: kept for key, kept in self._answers.items() if row.__tablename__ not in kept[0]}
        if is_new and isinstance(row, Numbered):
            self._new |= {row.ref, (row.__tablename__, row.id)}

    def find(self, query: Rows, audience: Audience | None) -> list[Any] | None:
        """Return the query's rows, or None if only the database can tell."""
        if not query.fixed and self._covers(query, audience):
            after: Any = query.where.get("after")
            rows: list[Any] = [row for row in self._rows[query.table] if _fits(row, query.allowed, audience)]
            rows = [row for row in rows if after is None or row.id > after]
            return sorted(rows, key=direct.shape_of(query.table).key_of, reverse=query.newest)[: query.limit]
        if not self._answers:
            return None
        if audience and query.limit is None and (everyones := self.answer(_key(query, None))) is not None:
            return [row for row in everyones if _fits(row, {}, audience)]
        return self.answer(_key(query, audience))

    def _covers(self, query: Rows, audience: Audience | None) -> bool:
        if not ((table := query.table) in self._whole or self._new) or len(self._rows[table]) > _MOST:
            return False
        where = query.allowed
        for whole, seen_by in self._whole.get(table, ()):
            if seen_by in (None, audience) and all(name in where and where[name] <= whole[name] for name in whole):
                return True
        if table is Owner:  # which is named after its subject
            return "id" in where and where["id"] <= self._new
        parents = direct.shape_of(table).parents.items()
        return any(name in where and {(to, key) for key in where[name]} <= self._new for name, to in parents)


def _key(query: Rows, audience: Audience | None) -> Hashable:
    where = frozenset(query.allowed.items())
    return query.table, query.fixed, where, query.where.get("after"), query.limit, query.newest, audience


def _fits(row: Base, where: Where, audience: Audience | None) -> bool:
    if audience and isinstance(row, InSpace) and not audience.sees(row.space):
        return False
    return all(stored(getattr(row, name)) in values for name, values in where.items())
