"""Talks to PostgreSQL: many statements in one round trip, on connections that give up on a silent server.

A frozen server or a dead link sends no error, and no time-out of the server's own can help. So a connection that has
heard nothing for a while opens a second one, and asks the server what the first is doing.
"""

import secrets
import select
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import psycopg
from psycopg import generators
from psycopg.abc import PQGen
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import ConnectionTimeout, error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn, PGresult

T = TypeVar("T")

CONNECT_SECONDS = 3
STATEMENT_SECONDS = 30
_QUIET_SECONDS = 1
_AT_WORK = "SELECT 1 FROM pg_stat_activity WHERE application_name = %s AND state NOT LIKE 'idle%%'"


def exchange(
    connection: psycopg.Connection[Any], statements: Sequence[tuple[str, Sequence[object]]]
) -> list[tuple[list[Sequence[Any]], list[int]]]:
    """Send the statements together, and return each one's rows and its columns' types. None runs after one that fails.

    psycopg's own pipeline makes several system calls for each statement, and a round trip for BEGIN.
    """
    adapter, encoding, encoded = Transformer(connection), connection.info.encoding, []
    for sql, values in statements:
        dumped = adapter.dump_sequence(values, [PyFormat.AUTO] * len(values))
        encoded.append((sql.encode(encoding), dumped, adapter.types, adapter.formats))
    answers: list[tuple[list[Sequence[Any]], list[int]]] = []
    for result in connection.wait(_pipeline(connection.pgconn, encoded)):
        if result.status == ExecStatus.FATAL_ERROR:
            raise error_from_result(result, encoding)
        adapter.set_pgresult(result)
        rows: list[Sequence[Any]] = adapter.load_rows(0, result.ntuples, tuple) if result.ntuples else []
        answers.append((rows, [result.ftype(column) for column in range(result.nfields)] if rows else []))
    return answers


def _pipeline(link: PGconn, statements: Sequence[tuple[Any, ...]]) -> PQGen[list[PGresult]]:
    results: list[PGresult] = []
    try:
        link.enter_pipeline_mode()
        for statement in statements:
            link.send_query_params(*statement)
        link.pipeline_sync()
        yield from generators.send(link)
        while not results or results[-1].status != ExecStatus.PIPELINE_SYNC:
            if not (more := (yield from generators.fetch_many(link))):
                raise psycopg.OperationalError("the server closed the connection")
            results += more
        link.exit_pipeline_mode()
    except psycopg.Error:
        link.finish()  # it is of no use in mid-exchange
        if not any(result.status == ExecStatus.FATAL_ERROR for result in results):  # which says more
            raise
        return results
    return results[:-1]


class SilenceError(psycopg.OperationalError):
    def __init__(self, *_: object) -> None:
        super().__init__("the server does not answer")


class _Connection(psycopg.Connection[Any]):
    on_quiet: Callable[["_Connection", float], None]  # called again and again, with how long nothing has been heard

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self._watched(gen), *args, **kwargs)

    def give_up(self) -> NoReturn:
        self.pgconn.finish()
        raise SilenceError

    def _watched(self, exchange: PQGen[T]) -> PQGen[T]:
        """Wrap an exchange, calling `on_quiet` while nothing is heard. psycopg wakes it ten times a second."""
        try:
            wanted = next(exchange)
            heard = looked = time.monotonic()
            while True:
                ready, now = (yield wanted), time.monotonic()
                if ready:
                    heard = looked = now
                elif now - looked > _QUIET_SECONDS:
                    self.on_quiet(self, now - heard)
                    looked = time.monotonic()
                wanted = exchange.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result


def connect(_dialect: object, _record: object, _arguments: object, options: dict[str, Any]) -> _Connection:
    """Connect, for SQLAlchemy's `do_connect`."""
    # A name, since a pooler hides the server's process ids. PostgreSQL keeps 63 bytes of it.
    name = f"{options.get('application_name', 'nightdesk')[:40]} {secrets.token_hex(6)}"

    def on_quiet(connection: _Connection, seconds: float) -> None:
        lost = seconds > STATEMENT_SECONDS + CONNECT_SECONDS or _is_lost(options, name, seconds)
        if lost and not _has_news(connection):
            connection.give_up()

    connection = _Connection.connect(**dict[str, Any](options, application_name=name))
    connection.on_quiet = on_quiet
    return connection


def _is_lost(options: dict[str, Any], name: str, quiet_seconds: float) -> bool:
    patience = float(options["connect_timeout"])

    def on_quiet(second: _Connection, seconds: float) -> None:
        if seconds > patience:
            second.give_up()

    try:
        with _Connection.connect(**options, autocommit=True) as second:
            second.on_quiet = on_quiet
            return not second.execute(_AT_WORK, [name]).fetchone() and quiet_seconds > patience
    except (ConnectionTimeout, SilenceError):
        return True
    except psycopg.Error:  # a refusal, such as for too many clients, tells nothing of the first connection
        return False


def _has_news(connection: _Connection) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))
