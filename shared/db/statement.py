"""A statement that SQLAlchemy compiles once, and that then goes straight to the driver."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import sqlalchemy as sa

Convert = Callable[[Any], Any] | None


class Statement:
    def __init__(self, clause: sa.Select[Any] | sa.Insert | sa.Update, dialect: sa.Dialect) -> None:
        """Compile the clause. Any list of parameters in it must have a fixed length."""
        compiled = clause.compile(dialect=dialect)
        self._sql, self._positional, self._dialect = str(compiled), dialect.positional, dialect
        self._constants = {name: bind.value for bind, name in compiled.bind_names.items() if not bind.required}
        types = {name: bind.type.dialect_impl(dialect) for bind, name in compiled.bind_names.items()}
        self._encoders = [(name, types[name].bind_processor(dialect)) for name in compiled.positiontup or types]
        self._types = [column.type.dialect_impl(dialect) for column in clause.exported_columns]
        self._decoders: list[Convert] = []

    def run(self, connection: sa.Connection, values: Mapping[str, object]) -> list[Sequence[Any]]:
        """Run the statement and return its rows. It fails as `connection.execute` would."""
        values = {**self._constants, **values}
        encoded = [encode(values[name]) if encode else values[name] for name, encode in self._encoders]
        named = encoded if self._positional else {n: v for (n, _), v in zip(self._encoders, encoded, strict=True)}
        try:
            cursor = connection.connection.cursor()
            cursor.execute(self._sql, named)
            records = cursor.fetchall() if self._types else ()
        except self._dialect.loaded_dbapi.Error as error:
            raise self._explain(connection, error) from error
        if records and not self._decoders:
            codes = (column[1] for column in cursor.description)
            self._decoders = [t.result_processor(self._dialect, c) for t, c in zip(self._types, codes, strict=True)]
        return [[d(value) if d else value for d, value in zip(self._decoders, row, strict=True)] for row in records]

    def _explain(self, connection: sa.Connection, error: Exception) -> Exception:
        if lost := self._dialect.is_disconnect(cast(Any, error), connection.connection, None):
            connection.invalidate(error)
        base: type[Exception] = self._dialect.loaded_dbapi.Error
        return sa.exc.DBAPIError.instance(
            self._sql, None, error, base, connection_invalidated=lost, dialect=self._dialect
        )
