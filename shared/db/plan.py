"""What a transaction says beforehand of its needs, so that they are met in the round trip that begins it.

A plan only saves round trips, so SQLite skips it. Whatever it leaves out is read when it is needed. Its needs are read
with no space filter, and the queries that they answer still see only their audience's rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from nightdesk.shared.base.text import clean
from nightdesk.shared.db.schema import Base, Numbered

Condition = sa.ColumnElement[bool]


class Rows:
    """A query with the arguments of `Tx.rows`."""

    def __init__(
        self, table: type[Base], *fixed: Condition, limit: int | None = None, newest: bool = False, **where: object
    ) -> None:
        self.table, self.fixed, self.limit, self.newest, self.where = table, fixed, limit, newest, where

    @cached_property
    def allowed(self) -> Mapping[str, frozenset[object]]:
        """The values that each column may have, as they are stored."""
        return {
            name: frozenset(map(stored, value) if isinstance(value, list | tuple) else [stored(value)])
            for name, value in self.where.items()
            if name != "after"
        }


def stored(value: object) -> object:
    return clean(value) if isinstance(value, str) else value


class Lookup:
    """A constant query for columns, with no space filter. `values` are for its `bindparam`s, and none is a list."""

    def __init__(self, query: sa.Select[*tuple[Any, ...]], **values: object) -> None:
        self.query, self.values = query, values


Need = Rows | Lookup


@dataclass(frozen=True)
class Plan:
    needs: Sequence[Need] = ()
    # How many rows it expects to add. Those get their ids beforehand, and go in with the commit. Spare ids are lost.
    adds: Mapping[type[Numbered], int] = field(default_factory=dict)
    # A session and its ancestors, the root first, if the write is about them alone. It may then run beside those of
    # other families, and may be run twice, so it must change nothing outside the store. See `family.py`.
    family: tuple[int, ...] = ()


NO_PLAN = Plan()
