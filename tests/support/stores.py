"""Empty SQLite stores that cost little, for tests that run transactions in their own process."""

import sqlite3
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import sqlalchemy as sa

from nightdesk.shared.db.database import create_engine
from nightdesk.shared.db.migrate import migrate


def in_memory():
    """Return a connection to a new, empty store, which is gone once it is closed."""
    connection = _engine().connect()
    connection.detach()
    content = bytearray(migrated())
    content[18:20] = b"\1\1"  # the header's mark of a write-ahead log, which a database in memory can't have
    connection.connection.dbapi_connection.deserialize(content)
    return connection


@cache
def migrated():
    """Return the bytes of a new store's file. Running the migrations takes longer than most tests."""
    with TemporaryDirectory() as folder:
        migrate(engine := create_engine(Path(folder, "store.db"), 15))
        engine.dispose()
        return Path(folder, "store.db").read_bytes()


@cache
def _engine():
    """Return the engine of all stores in memory. Each statement is compiled once for an engine, which is slow."""
    engine = create_engine(Path("unused"), 15)
    sa.event.listen(engine, "do_connect", lambda _, __, ___, options: sqlite3.connect(":memory:", **options))
    return engine
