"""Fast, simple reads and writes of the ORM's rows, through statements that are compiled once.

Through the ORM each would be a round trip, and they would be most of the service's work. Anything less plain, such as
a join, a deletion or a change to a collection, is left to the ORM, and the rows are its own objects either way.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.orm.attributes import instance_state

from nightdesk.shared.db.driver.statement import Records, Request, Statement, compiled
from nightdesk.shared.db.plan import Condition, Rows
from nightdesk.shared.db.schema import Base

Stored = TypeVar("Stored", bound=Base)

_NEXT_IDS = sa.text(
    "SELECT nextval(pg_get_serial_sequence(:table, 'id')) AS id FROM generate_series(1, CAST(:count AS integer))"
).columns(id=sa.BigInteger)


@dataclass(frozen=True)
class Pointer:
    """A many-to-one relationship."""

    column: str
    target: type[Base]
    joined: bool  # so a row is always read with its target


@dataclass(frozen=True, eq=False)
class Shape:
    table: sa.Table
    key: tuple[str, ...]
    loaded: tuple[str, ...]  # the columns that are not deferred
    defaults: Mapping[str, Any]
    pointers: Mapping[str, Pointer]
    parents: Mapping[str, str]  # the table that each foreign key points to
    collections: Mapping[str, tuple[type[Base], str]]  # each one's table, and the column that points back
    blank: Callable[[], Any]

    def key_of(self, row: Base) -> tuple[Any, ...]:
        return tuple(map(row.__dict__.get, self.key))


@cache
def shape_of(kind: type) -> Shape:
    mapper: orm.Mapper[Any] = orm.class_mapper(kind)
    table = Base.metadata.tables[mapper.tables[0].name]
    pointers = {
        name: Pointer(next(iter(link.local_columns)).name, link.mapper.class_, link.lazy == "joined")
        for name, link in mapper.relationships.items()
        if link.direction is orm.MANYTOONE
    }
    return Shape(
        table,
        tuple(column.key for column in table.primary_key),
        tuple(name for name, column in mapper.column_attrs.items() if not column.deferred),
        {column.key: getattr(column.default, "arg", None) for column in table.columns},
        pointers,
        {key.parent.key: key.column.table.name for key in table.foreign_keys},
        {
            name: (link.mapper.class_, next(iter(link.remote_side)).name)
            for name, link in mapper.relationships.items()
            if name not in pointers
        },
        mapper.class_manager.new_instance,
    )


def select(
    dialect: sa.Dialect, query: Rows, filters: tuple[Condition, ...], values: dict[str, object]
) -> Request | None:
    """Return the query's statement, or None if no row can match. `values` are for the `filters` that are added."""
    forms = list[tuple[str, str | int | None]]()
    for name, value in query.where.items():
        if isinstance(value, list | tuple):
            if not value:
                return None
            size = 1 << (len(value) - 1).bit_length()  # a few statements serve lists of any length
            values |= {f"{name}__{index}": value[index % len(value)] for index in range(size)}
            forms.append((name, size))
        else:
            values[name] = value
            forms.append((name, str(value) if value is None or isinstance(value, bool) else None))
    order = query.limit, query.newest
    return _select(dialect, shape_of(query.table), query.fixed + filters, tuple(forms), order).given(values)


def copies(kind: type[Stored], records: Records) -> list[Stored]:
    """Return rows that no ORM session holds yet."""
    shape, rows = shape_of(kind), []
    for record in records:
        rows.append(row := shape.blank())
        row.__dict__.update(zip(shape.loaded, record, strict=True))
    return rows


def copy_of(row: Stored, **changes: object) -> Stored:
    """Return a copy of the row's columns that no ORM session holds."""
    values = vars(row) | changes
    return copies(type(row), [[values[name] for name in shape_of(row.__class__).loaded]])[0]


def attach(session: orm.Session, row: Stored, key: tuple[Any, ...]) -> Stored:
    """Add the row to the session's identity map, as the ORM does with a row that it has read."""
    state = instance_state(row)
    state.key, state.session_id = (type(row), key, None), session.hash_key
    session.identity_map.add(state)
    return row


def is_plain(row: Base) -> bool:
    """Return whether the new row needs no ORM: it points only to stored rows, and has none in a collection."""
    shape, values = shape_of(row.__class__), row.__dict__
    return not any(map(values.get, shape.collections)) and _point(row, shape, tuple(values))


def insert(dialect: sa.Dialect, row: Base) -> Request:
    """Return the statement that inserts the row. If the row has no key yet, the statement gives that."""
    shape, values = shape_of(row.__class__), row.__dict__
    for name, default in shape.defaults.items():
        if values.get(name) is None:
            values[name] = default(None) if callable(default) else default
    given = tuple(name for name in shape.defaults if values[name] is not None or name not in shape.key)
    return _insert(dialect, shape, given).given(values)


def inserted(session: orm.Session, row: Base) -> None:
    saved(session, attach(session, row, shape_of(row.__class__).key_of(row)))


def append(dialect: sa.Dialect, kind: type[Base], values: Mapping[str, object]) -> Request:
    """Return the statement that inserts a row from its columns' values, with no object for it."""
    return _insert(dialect, shape_of(kind), tuple(values)).given(values)


def changed(row: Base) -> tuple[str, ...] | None:
    """Return the names of the row's changed columns, or None if it has a change that needs the ORM."""
    shape, before, values = shape_of(row.__class__), instance_state(row).committed_state, row.__dict__
    if not before.keys().isdisjoint((*shape.collections, *shape.key)) or not _point(row, shape, tuple(before)):
        return None
    return tuple(name for name in shape.defaults if name in before and values[name] != before[name])


def update(dialect: sa.Dialect, row: Base, names: tuple[str, ...]) -> Request:
    shape = shape_of(row.__class__)
    key = {f"key__{name}": value for name, value in zip(shape.key, shape.key_of(row), strict=True)}
    return _update(dialect, shape, names).given(row.__dict__ | key)


def next_ids(dialect: sa.Dialect, kind: type[Base], count: int) -> Request:
    """Return the statement that takes ids from the table's sequence, on PostgreSQL."""
    return compiled(_NEXT_IDS, dialect).given({"table": kind.__tablename__, "count": count})


def saved(session: orm.Session, row: Base) -> None:
    """Tell the ORM that the row is stored. It has no public way to be told, so its minor version is pinned."""
    instance_state(row)._commit_all(row.__dict__, session.identity_map)


def _point(row: Base, shape: Shape, assigned: Collection[str]) -> bool:
    """Set the foreign key of each assigned relationship. Return False if a target is not stored yet."""
    targets = {pointer.column: getattr(row, name) for name, pointer in shape.pointers.items() if name in assigned}
    if any(target and not instance_state(target).persistent for target in targets.values()):
        return False
    for column, target in targets.items():
        setattr(row, column, target and target.id)
    return True


@lru_cache(1000)
def _select(
    dialect: sa.Dialect,
    shape: Shape,
    fixed: tuple[Condition, ...],
    forms: tuple[tuple[str, str | int | None], ...],
    order: tuple[int | None, bool],
) -> Statement:
    """Compile a query. Truth values and NULL are written into its text, so that partial indexes apply."""
    columns, where, (limit, newest) = shape.table.c, list(fixed), order
    for name, form in forms:
        if name == "after":
            where.append(columns.id > sa.bindparam(name))
        elif isinstance(form, int):
            where.append(columns[name].in_([_bind(columns[name], f"{name}__{index}") for index in range(form)]))
        else:
            literal = {"None": None, "True": True, "False": False}
            where.append(columns[name] == (literal[form] if form else _bind(columns[name], name)))
    query = sa.select(*(columns[name] for name in shape.loaded)).where(*where).limit(limit)
    return Statement(query.order_by(*(columns[n].desc() if newest else columns[n] for n in shape.key)), dialect)


@lru_cache(200)
def _insert(dialect: sa.Dialect, shape: Shape, names: tuple[str, ...]) -> Statement:
    values = {name: _bind(shape.table.c[name], name) for name in names}
    insert = shape.table.insert().values(values)
    return Statement(insert if shape.key[0] in names else insert.returning(*shape.table.primary_key), dialect)


@lru_cache(1000)
def _update(dialect: sa.Dialect, shape: Shape, names: tuple[str, ...]) -> Statement:
    table = shape.table
    update = table.update().where(*(column == _bind(column, f"key__{column.key}") for column in table.primary_key))
    values = {name: _bind(table.c[name], name) for name in names}
    return Statement(update.values(values), dialect)


def _bind(column: sa.ColumnElement[Any], name: str) -> sa.BindParameter[Any]:
    return sa.bindparam(name, type_=column.type)
