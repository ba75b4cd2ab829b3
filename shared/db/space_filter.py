"""The one space filter, which a transaction adds to each statement so that it sees only its audience's rows."""

from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm

from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.db.plan import Condition
from nightdesk.shared.db.schema import Base, InSpace

IN_SPACES = frozenset(each.tables[0].name for each in Base.registry.mappers if issubclass(each.class_, InSpace))


def apply(query: orm.ORMExecuteState, audience: Audience) -> None:
    """Add the filter to an ORM statement, with its joins, subqueries and related rows.

    A change to a single row needs no filter, since the row had to be read first.
    """
    if query.is_column_load:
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


@lru_cache(500)
def applied(query: sa.Select[*tuple[Any, ...]], audience: Audience) -> sa.Select[*tuple[Any, ...]]:
    """Return a constant query with the filter."""
    return query.options(_criteria(audience))


def on_table(table: type[Base], audience: Audience) -> tuple[Condition, dict[str, object]]:
    """Return the filter as a constant condition on one table, and the values for it."""
    named, wild = _terms(audience)
    return _condition(table, len(named)), {"wild": wild, **{f"seen_{index}": name for index, name in enumerate(named)}}


def _visible(space: Any, named: list[Any], wild: Any) -> Condition:
    return sa.or_(space.in_(named), space.like(wild))


def _terms(audience: Audience) -> tuple[list[str], str]:
    return sorted(audience.spaces), "public:%" if audience.public else ""


@lru_cache(500)
def _condition(table: type[Base], spaces: int) -> Condition:
    column = Base.metadata.tables[table.__tablename__].c.space
    named = [sa.bindparam(f"seen_{index}", type_=column.type) for index in range(spaces)]
    return _visible(column, named, sa.bindparam("wild"))


@lru_cache(200)
def _criteria(audience: Audience) -> orm.LoaderCriteriaOption:
    named, wild = _terms(audience)
    return orm.with_loader_criteria(InSpace, lambda row: _visible(row.space, named, wild), include_aliases=True)
