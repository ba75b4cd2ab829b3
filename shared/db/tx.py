"""An open transaction: its rows, its unsent statements, and what it has to tell once it has committed."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar, TypeVarTuple, cast

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.orm.attributes import set_committed_value

from nightdesk.shared.base.broker import Lane, Queue
from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.db import feed, space_filter
from nightdesk.shared.db.driver import direct, locks
from nightdesk.shared.db.driver.direct import Stored
from nightdesk.shared.db.driver.statement import Records, Request, compiled, send
from nightdesk.shared.db.family import Family, WidenError
from nightdesk.shared.db.known import Known
from nightdesk.shared.db.plan import Condition, Lookup, Need, Plan, Rows
from nightdesk.shared.db.schema import Base, Change, InSpace, Numbered, Tally

Row = TypeVar("Row", bound=Numbered)
T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
ToEnqueue = dict[tuple[Queue, str], tuple[Lane, float]]  # each owner's lane and delay

_MOST_KEYS = 4096  # in one statement


def begin(connection: sa.Connection, *, write: bool) -> float:
    """Start a transaction and return the database's time."""
    *_, clock = send(connection, locks.opening(connection, write=write))
    return float(clock[0][0]) if clock else time.time()


class Tx(orm.Session):
    """An open transaction. What it enqueues and publishes reaches the broker only once it has committed.

    Changes wait until something has to be read, and go in the same round trip. So one that the database refuses may
    raise later than where it was made.
    """

    def __init__(
        self, connection: sa.Connection, now: float, audience: Audience | None = None, *, nested: bool = False
    ) -> None:
        mode: orm.session.JoinTransactionMode = "create_savepoint" if nested else "rollback_only"
        super().__init__(connection, expire_on_commit=False, join_transaction_mode=mode)
        self.now = now
        self.audience = audience  # None sees every space
        self.to_enqueue: ToEnqueue = {}
        self.topics: set[str] = set()
        self.changes: list[dict[str, object]] = []
        self.afterwards: list[Callable[[], object]] = []
        self.notes: dict[object, Any] = {}  # for callers, about what they have worked out in this transaction
        self.family: Family | None = None  # while it runs beside other writes
        self.spaces_read: set[str] | None = None  # if it is watched: the spaces of the rows that it has been given
        self._connection, self._dialect = connection, connection.dialect
        self._known = Known()
        self._kept: dict[object, bool] = {}  # the ORM holds rows weakly. True once those that it points to are held
        self._unsent: list[Request] = []
        self._ids: dict[type, list[int]] = {}  # taken beforehand, the next one last
        self._added: Counter[type] = Counter()

    def open(self, first: Sequence[Request], plan: Plan) -> None:
        """Send the statements that begin the transaction. On PostgreSQL, the plan's needs go with them."""
        if self._dialect.name == "sqlite":
            send(self._connection, first)
            self.now = self.now or time.time()
            return
        ids = {table: direct.next_ids(self._dialect, table, count) for table, count in plan.adds.items() if count}
        results = self._read(plan.needs, None, [*first, *ids.values()])
        self.now = self.now or results[len(first) - 1][0][0]
        self._ids = {table: _descending(found) for table, found in zip(ids, results[len(first) :], strict=False)}

    def finish(self, *last: Request) -> None:
        """Send all that has changed, with the change feed's new rows, and then these statements."""
        self._stage()
        if self.family:
            shared = [row for row in self._modified() if isinstance(row, Tally)]
            self._unsent += [compiled(locks.LAST, self._dialect).given({})] if shared or self.changes else []
            self._unsent += [self.family.addition(row, self._dialect) for row in shared]
        self._unsent += [direct.append(self._dialect, Change, change) for change in self.changes]
        self._send(*last)

    def after_commit(self, call: Callable[..., object], *arguments: object) -> None:
        """Call this once committed. Logs, metrics and notes in memory must not tell of what was rolled back."""
        self.afterwards.append(partial(call, *arguments))

    def once(self, work: Callable[["Tx", *Arguments], T], *arguments: *Arguments) -> T:
        """Return what `work` gave when it was first called so in this transaction, whatever has changed since."""
        if (key := (work, arguments, self.audience)) not in self.notes:
            self.notes[key] = work(self, *arguments)
        return cast(T, self.notes[key])

    @contextmanager
    def everywhere(self) -> Iterator[None]:
        """Lift the space filter, for bookkeeping that shows its reader nothing."""
        before, self.audience, self.spaces_read = (self.audience, self.spaces_read), None, None
        try:
            yield
        finally:
            self.audience, self.spaces_read = before

    def note_spaces(self, rows: list[T]) -> list[T]:
        if self.spaces_read is not None:
            self.spaces_read.update(row.space for row in rows if isinstance(row, InSpace))
        return rows

    def expect(self, *needs: Need) -> None:
        """Add to the plan: read all this in one round trip, for the queries that will follow."""
        if self._dialect.name != "sqlite":
            self._stage()
            self._read([need for need in needs if self._recall(need, None) is None], None)

    def peek(self, table: type[Stored], **where: Any) -> list[Stored]:
        """Like `rows`, but without the rows that they point to, so that those can be `expect`ed along with more."""
        self._stage(table)
        found: list[Stored] = self._answer(Rows(table, **where), self.audience)
        return self.note_spaces(found)

    def rows(
        self, table: type[Stored], *fixed: Condition, limit: int | None = None, newest: bool = False, **where: object
    ) -> list[Stored]:
        """Return the matching rows in key order, with the rows that they point to. This is far quicker than `scalars`.

        In `where`, a column equals its value or one of a list, and `after` is an id. Any other condition has to be a
        constant, since a statement is kept for each.
        """
        query = Rows(table, *fixed, limit=limit, newest=newest, **where)
        self._stage(None if fixed else table)
        found: list[Stored] = self._answer(query, self.audience)
        if len(found) > 1:
            self._read_targets(found)
        return self.note_spaces([row for row in found if self._keep(row)])

    def copies(
        self, table: type[Stored], *fixed: Condition, limit: int | None = None, newest: bool = False, **where: object
    ) -> list[Stored]:
        """Return detached rows, quicker still than `rows`, for reading their own columns. Changes are not stored."""
        self._stage()
        request = self._request(Rows(table, *fixed, limit=limit, newest=newest, **where), self.audience)
        return self.note_spaces(self._checked(direct.copies(table, self._send(request)[0]))) if request else []

    def columns(self, query: sa.Select[*tuple[Any, ...]], **values: object) -> Sequence[sa.Row[*tuple[Any, ...]]]:
        """Run a constant query for columns, with these values for its `bindparam`s. Its space filter is cached."""
        self._leave_to_orm()
        self.flush()
        return self._connection.execute(
            space_filter.applied(query, self.audience) if self.audience else query, values
        ).all()

    def lookup(self, query: Lookup) -> Records:
        self._stage()
        found: Records = self._answer(query, None)
        return found

    def lookups(self, queries: Sequence[Lookup]) -> list[Records]:
        """Run these in one round trip."""
        self._stage()
        return self._send(*filter(None, (self._request(query, None) for query in queries))) if queries else []

    def first(self, table: type[Stored], *fixed: Condition, newest: bool = False, **where: Any) -> Stored | None:
        return next(iter(self.rows(table, *fixed, limit=1, newest=newest, **where)), None)

    def get(self, table: type[Stored], key: Any, **_: object) -> Stored | None:  # type: ignore[override]
        key = key if isinstance(key, tuple) else (key,)
        if (row := self._held(table, key)) is None:
            return self.first(table, **dict[str, Any](zip(direct.shape_of(table).key, key, strict=True)))
        if self.audience and isinstance(row, InSpace) and not self.audience.sees(row.space):
            return None
        self.note_spaces([row])
        return row if self._kept.get(row, True) or self._keep(row) else None

    def find(self, table: type[Row], ref: str) -> Row | None:
        number = table.number_of(ref)
        return None if number is None else self.get(table, number)

    def count(self, table: type[Any], *where: Condition) -> int:
        return self.scalars(sa.select(sa.func.count()).select_from(table).where(*where)).one()

    def insert(self, row: Stored) -> Stored:
        """Add a row and give it its id."""
        if self._new or self._deleted:
            self.flush()
        if not direct.is_plain(row):
            self.add(row)
            self.flush()
            return row
        if isinstance(row, Numbered) and row.id is None and type(row) in self._ids:
            row.id = self._next_id(type(row))
        if self.family:
            self.family.check_write(row)
        request = direct.insert(self._dialect, row)
        if None in direct.shape_of(type(row)).key_of(row):
            ((vars(row)["id"],),) = self._send(request)[0]
        else:
            self._unsent.append(request)
        direct.inserted(self, row)
        self._kept[row] = True
        self._known.written(row, is_new=True)
        _feed(self, row)
        return row

    def flush(self, objects: Sequence[Any] | None = None) -> None:
        self._stage()
        self._send()

    def connection(self, *arguments: Any, **options: Any) -> sa.Connection:
        self._leave_to_orm(changing=True)
        self.flush()
        return super().connection(*arguments, **options)

    def _stage(self, only: type | None = None) -> None:
        """Queue the statements for the changed rows, or only for those of one table. The ORM does what is not plain."""
        is_plain = not (self._new or self._deleted)  # those it has to put in order
        for row in self._modified(only) if is_plain and self.identity_map.check_modified() else ():
            if self.family and isinstance(row, Tally) and not self.family.owns(row):
                continue  # until the end
            if (names := direct.changed(row)) is None:
                is_plain = False
                continue
            if names:
                if self.family:
                    self.family.check_write(row)
                self._unsent.append(direct.update(self._dialect, row, names))
                self._known.written(row)
            direct.saved(self, row)
            if "state" in names:
                _feed(self, row)
        if not is_plain:
            self._leave_to_orm(changing=True)
            super().flush()

    def _modified(self, only: type | None = None) -> list[Any]:
        states = self.identity_map._dirty_states()
        return sorted((state.obj() for state in states if only in (None, state.class_)), key=_age)

    def _leave_to_orm(self, *, changing: bool = False) -> None:
        """Prepare for a statement of which nothing is known here."""
        if self.family:
            raise WidenError("a statement of the ORM")
        self._send()
        if changing:
            self._known = Known()

    def _send(self, *requests: Request) -> list[Records]:
        """Send the changes that wait, and then these statements. Return the rows of those."""
        unsent, self._unsent = self._unsent, []
        if not (unsent or requests):
            return []
        if not self.is_active:  # a failed flush has rolled back, so this would commit by itself
            super().connection()  # which raises, and says why
        return send(self._connection, [*unsent, *requests])[len(unsent) :]

    def _answer(self, need: Need, audience: Audience | None) -> Any:
        if (found := self._recall(need, audience)) is None:
            self._stage()
            (found,) = self._read([need], audience)
        return found

    def _recall(self, need: Need, audience: Audience | None) -> Any | None:
        if isinstance(need, Lookup):
            return self._known.answer(self._request(need, None))
        return self._known.find(need, audience)

    def _read(self, needs: Sequence[Need], audience: Audience | None, first: Sequence[Request] = ()) -> list[Any]:
        """Send the `first` statements and the needs' queries together. Return the rows of each, and keep the latter."""
        requests = [self._request(need, audience) for need in needs]
        results = self._send(*first, *filter(None, requests)) if first or any(requests) else []
        found, answers = list[Any](results[: len(first)]), iter(results[len(first) :])
        for need, request in zip(needs, requests, strict=True):
            tables, records = (request[0].tables, next(answers)) if request else ((), [])
            if isinstance(need, Lookup):
                found.append(records)
                self._known.answered(request, tables, records)
            else:
                found.append([*map(self._hold, direct.copies(need.table, records))])
                self._known.read(need, audience, tables, found[-1])
        return found

    def _request(self, need: Need, audience: Audience | None) -> Request | None:
        if isinstance(need, Lookup):
            statement = compiled(need.query, self._dialect)
            if self.family:
                self.family.check_statement(statement)
            return statement.given(need.values)
        if self.family:
            self.family.check_query(need)
        if not (audience and issubclass(need.table, InSpace)):
            return direct.select(self._dialect, need, (), {})
        condition, values = space_filter.on_table(need.table, audience)
        return direct.select(self._dialect, need, (condition,), values)

    def _checked(self, rows: list[Stored]) -> list[Stored]:
        for row in rows if self.family else ():
            cast(Family, self.family).check_read(row)
        return rows

    def _next_id(self, table: type[Numbered]) -> int:
        """Return the next of the ids that were taken beforehand. If the plan took too few, take as many again."""
        if not self._ids[table]:
            self._ids[table] = _descending(self._send(direct.next_ids(self._dialect, table, self._added[table]))[0])
        self._added[table] += 1
        return self._ids[table].pop()

    def _held(self, table: type[Stored], key: tuple[Any, ...]) -> Stored | None:
        return self.identity_map.get((table, key, None))

    def _hold(self, copy: Base) -> Base:
        key = direct.shape_of(type(copy)).key_of(*self._checked([copy]))
        row = self._held(type(copy), key) or direct.attach(self, copy, key)
        self._kept.setdefault(row, False)
        return row

    def _read_targets(self, rows: Sequence[Base]) -> None:
        """Read the rows that these point to, and so on, with a round trip for each level and not for each row."""
        while rows:
            wanted = defaultdict[type[Base], dict[object, None]](dict)
            for row in (row for row in rows if not self._kept.get(row)):
                for pointer in direct.shape_of(type(row)).pointers.values():
                    if key := getattr(row, pointer.column):
                        wanted[pointer.target][key] = None
            lacking = {table: [key for key in keys if not self._held(table, (key,))] for table, keys in wanted.items()}
            if needs := [Rows(table, id=keys) for table, keys in lacking.items() if 0 < len(keys) <= _MOST_KEYS]:
                self._stage()
                self._read(needs, self.audience)
            rows = [held for table, keys in wanted.items() for key in keys if (held := self._held(table, (key,)))]

    def _keep(self, row: Base) -> bool:
        """Keep the row and the rows that it points to in memory. Return False if one that it is joined to is hidden."""
        if self._kept.get(row):
            return True
        shape = direct.shape_of(type(row))
        for name, pointer in shape.pointers.items():
            target = (key := getattr(row, pointer.column)) and self.get(pointer.target, key)
            if pointer.joined and not (target and getattr(row, name)):
                return False
        self._kept[row] = True
        for name, (table, column) in shape.collections.items():
            own = Rows(table, **dict[str, Any]({column: vars(row)["id"]}))
            if name not in vars(row) and (members := self._known.find(own, self.audience)) is not None:
                set_committed_value(row, name, [member for member in members if self._keep(member)])
        return True


def _descending(records: Records) -> list[int]:
    return sorted((number for (number,) in records), reverse=True)


def _age(row: object) -> int:
    return row.id if isinstance(row, Numbered) else 0


@sa.event.listens_for(Tx, "do_orm_execute")
def _before_orm_statement(query: orm.ORMExecuteState) -> None:
    tx = cast(Tx, query.session)
    tx._leave_to_orm(changing=not query.is_select)
    if tx.audience:
        space_filter.apply(query, tx.audience)


@sa.event.listens_for(Tx, "loaded_as_persistent")
def _after_orm_load(tx: Tx, row: Base) -> None:
    tx.note_spaces([row])


@sa.event.listens_for(Tx, "after_flush")
def _after_orm_flush(tx: Tx, _: object) -> None:
    for row in (*tx.new, *tx.dirty):
        if row.policy.feed and (row in tx.new or sa.inspect(row).attrs.state.history.has_changes()):
            _feed(tx, row)


def _feed(tx: Tx, row: Base) -> None:
    if change := feed.change_of(row):
        tx.changes.append(change)
        tx.afterwards += feed.notices(row)
