"""Statements that SQLAlchemy compiles once, and that then go straight to the driver, many in one round trip."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

import sqlalchemy as sa
from sqlalchemy.sql.util import find_tables

Clause = sa.Select[*tuple[Any, ...]] | sa.Insert | sa.Update | sa.TextClause | sa.TextualSelect
Records = list[Sequence[Any]]
Request = tuple["Statement", tuple[Any, ...]]  # with its parameters, as the driver takes them


class Statement:
    def __init__(self, clause: Clause, dialect: sa.Dialect) -> None:
        """Compile the clause. Any list of parameters in it must have a fixed length."""
        compiled = clause.compile(dialect=dialect)
        self._constants = {name: bind.value for bind, name in compiled.bind_names.items() if not bind.required}
        types = {name: bind.type.dialect_impl(dialect) for bind, name in compiled.bind_names.items()}
        self._encoders = [(name, types[name].bind_processor(dialect)) for name in compiled.positiontup or types]
        places = {name: f"${number}" for number, name in enumerate(types, 1)}
        self.sql = str(compiled) if dialect.positional else str(compiled) % places
        self.tables = frozenset(
            each.name for each in find_tables(clause, include_crud=True, check_columns=True) if each is not None
        )
        self._types = [column.type.dialect_impl(dialect) for column in getattr(clause, "exported_columns", ())]
        self._dialect = dialect
        self._decoders: list[Callable[[Any], Any] | None] = []

    def given(self, values: Mapping[str, object]) -> Request:
        values = {**self._constants, **values}
        return self, tuple([encode(values[name]) if encode else values[name] for name, encode in self._encoders])

    def decode(self, records: Records, codes: Sequence[object]) -> Records:
        """Convert the driver's rows. `codes` are the types that it gives for their columns."""
        if not (records and self._types):
            return []
        if not self._decoders:
            self._decoders = [t.result_processor(self._dialect, c) for t, c in zip(self._types, codes, strict=True)]
        return [[d(value) if d else value for d, value in zip(self._decoders, row, strict=True)] for row in records]


compiled = lru_cache(500)(Statement)  # for clauses that are constants


def send(connection: sa.Connection, requests: Sequence[Request]) -> list[Records]:
    """Run the statements in order, and return each one's rows. The first to fail raises as in `connection.execute`."""
    dialect, driver = connection.dialect, cast(Any, connection.connection.dbapi_connection)
    try:
        if dialect.name == "sqlite":
            cursors = ((statement, driver.execute(statement.sql, values)) for statement, values in requests)
            return [statement.decode(c.fetchall(), [None] * len(c.description or ())) for statement, c in cursors]
        from nightdesk.shared.db.driver import postgres  # its driver is slow to import

        results = postgres.exchange(driver, [(statement.sql, values) for statement, values in requests])
        return [statement.decode(*result) for (statement, _), result in zip(requests, results, strict=True)]
    except dialect.loaded_dbapi.Error as error:
        if lost := dialect.is_disconnect(error, connection.connection, None):
            connection.invalidate(error)
        base: type[Exception] = dialect.loaded_dbapi.Error
        raise sa.exc.DBAPIError.instance(
            None, None, error, base, connection_invalidated=lost, dialect=dialect
        ) from error
