"""What a write may touch while it runs beside others, on PostgreSQL.

Most writes run alone. One that is about a single family, a session and its ancestors, shares the gate with those of
other families. So it may read any table that none of them changes, and read and change its own family's rows. If it
reaches for more, it is rolled back and run again alone. No caller has to know which it will be.

All families add to the day's tallies. Those additions are made last, and fail if the sum has meanwhile reached its cap.
"""

from collections.abc import Mapping
from functools import cache

import sqlalchemy as sa

from nightdesk.shared.db.driver.statement import Request, Statement
from nightdesk.shared.db.plan import Rows
from nightdesk.shared.db.schema import (
    Base,
    Connection,
    File,
    InboxItem,
    Job,
    Owner,
    Session,
    Step,
    Stretch,
    Tally,
    Usage,
)

# The column that says whose a row is, in each table that a family's write may change.
_WHOSE: dict[type[Base], str] = {Session: "id", Owner: "id", Step: "owner_id", Tally: "scope"}
_WHOSE |= dict.fromkeys((Job, InboxItem, Usage, File, Connection, Stretch), "session_id")
_TABLES = frozenset(kind.__tablename__ for kind in _WHOSE)
_SUMS = ("usd", "tokens", "unpriced_tokens")


class WidenError(Exception):
    """The write reached beyond its family."""


class Family:
    def __init__(self, sessions: tuple[int, ...]) -> None:
        self._names = {*sessions, *map(Session.ref_of, sessions), f"session:{sessions[0]}"}
        self.room: dict[Tally, dict[str, float]] = {}  # how much others may add to each sum before this one commits

    def check_query(self, query: Rows) -> None:
        """Refuse a query whose answer another family could change by adding a row."""
        if query.table not in _WHOSE or query.table is Tally or "id" in query.where:
            return
        whose = query.where.get("parent_id" if query.table is Session else _WHOSE[query.table])
        if not self._names.issuperset(whose if isinstance(whose, list | tuple) else [whose]):
            raise WidenError(f"a query of {query.table.__tablename__}")

    def check_statement(self, statement: Statement) -> None:
        if shared := statement.tables & _TABLES - {File.__tablename__}:  # a file never changes
            raise WidenError(f"a query of {', '.join(shared)}")

    def check_read(self, row: Base) -> None:
        if type(row) in _WHOSE and not isinstance(row, Tally | File):
            self.check_write(row)

    def check_write(self, row: Base) -> None:
        if not self.owns(row):
            raise WidenError(f"a row of {row.__tablename__}")

    def owns(self, row: Base) -> bool:
        return type(row) in _WHOSE and getattr(row, _WHOSE[type(row)]) in self._names

    def addition(self, tally: Tally, dialect: sa.Dialect) -> Request:
        """Return a statement that adds to the stored tally what this write has added to its own copy."""
        before: Mapping[str, float] = sa.inspect(tally).committed_state
        if before.keys() - _SUMS:
            raise WidenError("a tally")
        values: dict[str, object] = {"key_day": tally.day, "key_scope": tally.scope}
        for name in _SUMS:
            read = before.get(name, getattr(tally, name))
            values[f"more_{name}"] = getattr(tally, name) - read
            values[f"below_{name}"] = read + self.room.get(tally, {}).get(name, float("inf"))
        return _addition(dialect).given(values)


@cache
def _addition(dialect: sa.Dialect) -> Statement:
    """A sum that is not below its bound becomes NULL, which the table refuses. So the commit behind it fails too."""
    table = Base.metadata.tables[Tally.__tablename__]
    sums = {
        name: sa.case((table.c[name] < sa.bindparam(f"below_{name}", type_=sa.Double), table.c[name]))
        + sa.bindparam(f"more_{name}", type_=table.c[name].type)
        for name in _SUMS
    }
    where = table.c.day == sa.bindparam("key_day"), table.c.scope == sa.bindparam("key_scope")
    return Statement(table.update().where(*where).values(sums), dialect)


def has_lost_at_a_cap(error: sa.exc.IntegrityError) -> bool:
    return getattr(getattr(error.orig, "diag", None), "table_name", None) == Tally.__tablename__
