"""How a transaction begins, and the locks that it takes.

SQLite has one writer. PostgreSQL has three advisory locks, which are taken in this order and held until the commit:

1. The gate. A write holds it alone, unless it is about one family.
2. A family's lock.
3. The last lock, for the little that families share: the tallies and the change feed. It is sent with the commit, so
   it is held for no round trip, and ids in the feed follow commit order.

Nothing outlasts a transaction, neither a setting nor a prepared statement, so a pooler may swap the connection.
"""

import sqlalchemy as sa

from nightdesk.shared.db.driver.statement import Request, compiled

LOCK_SECONDS = 5  # the longest that the database lets one of a service's statements wait for a lock
LIMITS = "nightdesk_limits"  # the execution option with the values for `_LIMIT`

_CLOCK = "SELECT extract(epoch FROM clock_timestamp())::float8 AS now"
_READ = sa.text("BEGIN ISOLATION LEVEL REPEATABLE READ")
_WRITE = sa.text("BEGIN ISOLATION LEVEL READ COMMITTED")  # so each statement sees what the locks have waited for
_LIMIT = sa.text(
    "SELECT set_config('idle_in_transaction_session_timeout', :idle, true), "
    "set_config('lock_timeout', :lock, true), set_config('statement_timeout', :statement, true)"
)
_NOW = sa.text(_CLOCK).columns(now=sa.Double)
_GATE = sa.text(f"{_CLOCK} FROM pg_advisory_xact_lock(7420)").columns(now=sa.Double)
_SHARED_GATE = sa.text("SELECT pg_advisory_xact_lock_shared(7420)")
_FAMILY = sa.text(f"{_CLOCK} FROM pg_advisory_xact_lock(7421, CAST(:root AS integer))").columns(now=sa.Double)
LAST = sa.text("SELECT pg_advisory_xact_lock(7422)")
_SQLITE = {False: sa.text("BEGIN"), True: sa.text("BEGIN IMMEDIATE")}
# The server's limit on idle time misses a process that stopped between two statements of one round trip, which it takes
# to be at work, and one whose last message was a Flush, which stops its timer. So those who wait for the gate end them.
END_FROZEN = sa.text(
    "SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid) "
    "WHERE locktype = 'advisory' AND objid = 7420 AND granted AND datname = current_database() "
    "AND wait_event_type = 'Client' AND application_name ~ ' [0-9a-f]{12}$' AND state_change < now() - "
    f"CASE state WHEN 'active' THEN interval '{LOCK_SECONDS} s' ELSE CAST(:idle AS integer) * interval '1 ms' END"
)


def opening(connection: sa.Connection, *, write: bool, root: int | None = None) -> list[Request]:
    """Return the statements that begin a transaction. On PostgreSQL, the last gives the database's time."""
    if not connection.in_transaction():
        connection.begin()  # which sends nothing
    if connection.dialect.name == "sqlite":
        return [compiled(_SQLITE[write], connection.dialect).given({})]
    values = {**connection.get_execution_options()[LIMITS], "root": (root or 0) % 2**31}
    locks = [_NOW] if not write else [_GATE] if root is None else [_SHARED_GATE, _FAMILY]
    return [compiled(each, connection.dialect).given(values) for each in (_WRITE if write else _READ, _LIMIT, *locks)]
