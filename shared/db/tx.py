"""An open transaction: its rows, the one space filter, and what it has to tell once it has committed."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, TypeVar, cast

import sqlalchemy as sa
from sqlalchemy import orm

from nightdesk.shared.base import metrics
from nightdesk.shared.base.broker import Lane, Queue
from nightdesk.shared.base.spaces import THINKERS, Audience
from nightdesk.shared.db import direct
from nightdesk.shared.db.direct import Condition, Stored
from nightdesk.shared.db.schema import Base, InSpace, Numbered, Session

log = logging.getLogger(__name__)

Row = TypeVar("Row", bound=Numbered)
ToEnqueue = dict[tuple[Queue, str], tuple[Lane, float]]  # each owner's lane and delay

IN_SPACES = frozenset(each.tables[0].name for each in Base.registry.mappers if issubclass(each.class_, InSpace))
_CLOCK = "SELECT extract(epoch FROM clock_timestamp())::float8"
_LOCK_THEN_CLOCK = _CLOCK + " FROM pg_advisory_xact_lock(7420)"


def begin(connection: sa.Connection, *, write: bool) -> float:
    """Start a transaction and return the database's time."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
        return time.time()
    if not write:
        connection.execution_options(isolation_level="REPEATABLE READ")
    now: float = connection.exec_driver_sql(_LOCK_THEN_CLOCK if write else _CLOCK).scalar_one()
    return now


class Tx(orm.Session):
    """An open transaction. What it enqueues and publishes reaches the broker only once it has committed."""

    def __init__(self, connection: sa.Connection, now: float, audience: Audience | None = None) -> None:
        super().__init__(connection, expire_on_commit=False, join_transaction_mode="rollback_only")
        self.now = now
        self.audience = audience  # None sees every space
        self.to_enqueue: ToEnqueue = {}
        self.topics: set[str] = set()
        self.changes: list[dict[str, object]] = []
        self.afterwards: list[Callable[[], object]] = []
        self._connection = connection
        self._kept: set[object] = set()  # the ORM holds rows weakly, and would read one again

    def after_commit(self, call: Callable[..., object], *arguments: object) -> None:
        """Call this once committed. Logs, metrics and notes in memory must not tell of what was rolled back."""
        self.afterwards.append(partial(call, *arguments))

    @contextmanager
    def everywhere(self) -> Iterator[None]:
        """Lift the space filter, for bookkeeping that shows its reader nothing."""
        audience, self.audience = self.audience, None
        try:
            yield
        finally:
            self.audience = audience

    def rows(
        self, table: type[Stored], *fixed: Condition, limit: int | None = None, newest: bool = False, **where: object
    ) -> list[Stored]:
        """Return the matching rows in key order, with the rows that they point to. This is far quicker than `scalars`.

        In `where`, a column equals its value or one of a list, and `after` is an id. Any other condition has to be a
        constant, since a statement is kept for each.
        """
        shape, found = direct.shape_of(table), []
        for copy in self.copies(table, *fixed, limit=limit, newest=newest, **where):
            key = shape.key_of(copy)
            if self._keep(row := self._held(table, key) or direct.attach(self, copy, key)):
                found.append(row)
        return found

    def copies(
        self, table: type[Stored], *fixed: Condition, limit: int | None = None, newest: bool = False, **where: object
    ) -> list[Stored]:
        """Return detached rows, quicker still than `rows`, for reading their own columns. Changes are not stored."""
        self.flush()
        values: dict[str, object] = {}
        if self.audience and issubclass(table, InSpace):
            named, wild = _terms(self.audience)
            fixed += (_condition(table, len(named)),)
            values = {"wild": wild, **{f"seen_{index}": name for index, name in enumerate(named)}}
        return direct.select(self._connection, table, fixed, where, (limit, newest), values)

    def columns(self, query: sa.Select[*tuple[Any, ...]], **values: object) -> Sequence[sa.Row[*tuple[Any, ...]]]:
        """Run a constant query for columns, with these values for its `bindparam`s. Its space filter is cached."""
        self.flush()
        return self._connection.execute(_with_criteria(query, self.audience) if self.audience else query, values).all()

    def first(self, table: type[Stored], *fixed: Condition, newest: bool = False, **where: Any) -> Stored | None:
        return next(iter(self.rows(table, *fixed, limit=1, newest=newest, **where)), None)

    def get(self, table: type[Stored], key: Any, **_: object) -> Stored | None:  # type: ignore[override]
        key = key if isinstance(key, tuple) else (key,)
        if (row := self._held(table, key)) is None:
            return self.first(table, **dict[str, Any](zip(direct.shape_of(table).key, key, strict=True)))
        hidden = self.audience and isinstance(row, InSpace) and not self.audience.sees(row.space)
        return None if hidden else row

    def find(self, table: type[Row], ref: str) -> Row | None:
        number = table.number_of(ref)
        return None if number is None else self.get(table, number)

    def count(self, table: type[Any], *where: Condition) -> int:
        return self.scalars(sa.select(sa.func.count()).select_from(table).where(*where)).one()

    def insert(self, row: Stored) -> Stored:
        """Add a row and give it its id."""
        if self._unsettled():
            self.flush()
        if direct.insert(self, self._connection, row):
            self._kept.add(row)
            _feed(self, row)
        else:
            self.add(row)
            self.flush()
        return row

    def flush(self, objects: Sequence[Any] | None = None) -> None:
        if self.identity_map.check_modified() and not self._unsettled():
            for row in sorted(self.dirty, key=_age):
                if "state" in direct.update(self, self._connection, row):
                    _feed(self, row)
        super().flush()

    def _unsettled(self) -> bool:
        """Whether rows have been added or deleted, which the ORM has to put in order."""
        return bool(self.new or self.deleted)

    def _held(self, table: type[Stored], key: tuple[Any, ...]) -> Stored | None:
        return self.identity_map.get((table, key, None))

    def _keep(self, row: Base) -> bool:
        """Keep the row and the rows that it points to in memory. Return False if one that it is joined to is hidden."""
        if row in self._kept:
            return True
        for name, pointer in direct.shape_of(type(row)).pointers.items():
            target = (key := getattr(row, pointer.column)) and self.get(pointer.target, key)
            if pointer.joined and not (target and getattr(row, name)):
                return False
        self._kept.add(row)
        return True


def _visible(space: Any, named: list[Any], wild: Any) -> Condition:
    """Return the one space filter's condition on a `space` column."""
    return sa.or_(space.in_(named), space.like(wild))


def _terms(audience: Audience) -> tuple[list[str], str]:
    return sorted(audience.spaces), "public:%" if audience.public else ""


@lru_cache(500)
def _condition(table: type[Base], spaces: int) -> Condition:
    column = direct.shape_of(table).table.c.space
    named = [sa.bindparam(f"seen_{index}", type_=column.type) for index in range(spaces)]
    return _visible(column, named, sa.bindparam("wild"))


@lru_cache(200)
def _criteria(audience: Audience) -> orm.LoaderCriteriaOption:
    named, wild = _terms(audience)
    return orm.with_loader_criteria(InSpace, lambda row: _visible(row.space, named, wild), include_aliases=True)


@lru_cache(500)
def _with_criteria(query: sa.Select[*tuple[Any, ...]], audience: Audience) -> sa.Select[*tuple[Any, ...]]:
    return query.options(_criteria(audience))


@sa.event.listens_for(Tx, "do_orm_execute")
def _filter_spaces(query: orm.ORMExecuteState) -> None:
    """Add the space filter to an ORM statement, with its joins, subqueries and related rows.

    A change to a single row needs no filter, since the row had to be read first.
    """
    if not (audience := cast(Tx, query.session).audience) or query.is_column_load:
        return
    statement = query.statement
    if isinstance(statement, sa.Update | sa.Delete):
        if query.is_executemany:  # by key, to which the ORM adds no condition
            raise sa.exc.InvalidRequestError("A list of changes would go around the space filter")
        if not isinstance(statement.table, sa.Table):
            raise sa.exc.InvalidRequestError("A change through an alias would go around the space filter")
        if statement.table.description in IN_SPACES:  # named by its class or not
            statement = statement.where(_visible(statement.table.c.space, *_terms(audience)))
    if query.is_select or query.is_update or query.is_delete:
        query.statement = statement.options(_criteria(audience))


@sa.event.listens_for(Tx, "after_flush")
def _feed_flushed(tx: Tx, _: object) -> None:
    for row in (*tx.new, *tx.dirty):
        if row.policy.feed and (row in tx.new or sa.inspect(row).attrs.state.history.has_changes()):
            _feed(tx, row)


def _feed(tx: Tx, row: Any) -> None:
    """Add a row that is new, or whose state has changed, to the change feed."""
    if not row.policy.feed or (isinstance(row, Session) and row.space == THINKERS):
        return
    kind, state = row.policy.feed, getattr(row, "state", None)
    tx.changes.append({"kind": kind, "row_id": row.id, "state": state, "space": row.space})
    if state:
        ids = {kind: row.ref, "state": state}
        if session := getattr(row, "session_id", None):
            ids["session"] = Session.ref_of(session)
        tx.after_commit(_tell, kind, ids)


def _age(row: object) -> int:
    return row.id if isinstance(row, Numbered) else 0


def _tell(kind: str, ids: dict[str, str]) -> None:
    metrics.ENTERED.labels(kind, ids["state"]).inc()
    log.info("%s is %s", ids[kind], ids["state"], extra={"ids": ids})
