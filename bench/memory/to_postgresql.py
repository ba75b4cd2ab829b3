"""Copies a store that a benchmark has filled to PostgreSQL. A backup and a restore would take many times as long."""

import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from nightdesk.shared.base import terms
from nightdesk.shared.db.database import create_engine
from nightdesk.shared.db.migrate import migrate

_TABLES = ("owners", "steps", "passages", "index_marks", "embedders", "vectors")


def copy(file: Path, address: str) -> None:
    """Copy the steps, and all that finds them, to an empty database."""
    migrate(engine := create_engine(address, 15))
    with closing(sqlite3.connect(file)) as source, engine.connect() as connection:
        target = connection.execution_options(isolation_level="AUTOCOMMIT").connection.cursor()
        for table in _TABLES:
            rows = source.execute(f"SELECT * FROM {table}")
            _write(target, table, [column[0] for column in rows.description], rows)
        texts = source.execute("SELECT id, text FROM passages")
        quoted = ((number, " ".join(f"'{term}'" for term in terms.of_text(text))) for number, text in texts)
        _write(target, "passage_terms", ["id", "terms"], quoted)
        target.execute("VACUUM ANALYZE")  # as the server does by itself while a store grows
    engine.dispose()


def _write(cursor: Any, table: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    names = ", ".join(f'"{column}"' for column in columns)
    with cursor.copy(f"COPY {table} ({names}) FROM STDIN") as sink:
        for row in rows:
            sink.write_row(row)
