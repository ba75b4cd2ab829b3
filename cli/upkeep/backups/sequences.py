"""The counters behind ids, which outlast deleted rows."""

import sqlalchemy as sa


def last(connection: sa.Connection, table: sa.Table) -> int | None:
    """Return the highest id that the table ever gave out, or None if it has no counter."""
    if not (name := _counter(connection, table)):
        return None
    if connection.dialect.name == "sqlite":
        query = "SELECT seq FROM sqlite_sequence WHERE name = :name"
    else:
        query = "SELECT pg_sequence_last_value(CAST(:name AS regclass))"
    given: int | None = connection.scalar(sa.text(query), {"name": name})
    return max(given or 0, connection.scalar(sa.select(sa.func.max(table.c.id))) or 0)


def go_on_after(connection: sa.Connection, table: sa.Table, number: int) -> None:
    if not (number and (name := _counter(connection, table))):
        return
    values = {"name": name, "number": number}
    if connection.dialect.name == "sqlite":
        connection.execute(sa.text("DELETE FROM sqlite_sequence WHERE name = :name"), values)
        connection.execute(sa.text("INSERT INTO sqlite_sequence VALUES (:name, :number)"), values)
    else:
        connection.execute(sa.text("SELECT setval(CAST(:name AS regclass), :number)"), values)


def _counter(connection: sa.Connection, table: sa.Table) -> str | None:
    if connection.dialect.name == "sqlite":
        query = "SELECT name FROM sqlite_master WHERE name = :table AND sql LIKE '%AUTOINCREMENT%'"
    else:
        query = "SELECT pg_get_serial_sequence(:table, 'id')"
    return connection.scalar(sa.text(query), {"table": table.name}) if "id" in table.c else None
