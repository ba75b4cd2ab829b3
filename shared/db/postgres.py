"""Connections to PostgreSQL that give up on a server that has gone silent, but not on one that is at work.

A frozen server or a dead link sends no error, and no time-out of the server's own can help. So a connection that has
heard nothing for a while opens a second one, and asks the server what the first is doing.
"""

import secrets
import select
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.errors import ConnectionTimeout

T = TypeVar("T")

CONNECT_SECONDS = 3
STATEMENT_SECONDS = 30
_QUIET_SECONDS = 1
_PAUSE_SECONDS = 0.2
_AT_WORK = "SELECT 1 FROM pg_stat_activity WHERE application_name = %s AND state NOT LIKE 'idle%%'"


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


class Connector:
    def __init__(self) -> None:
        self._silent_at = float("-inf")

    def connect(self, _dialect: object, _record: object, _arguments: object, options: dict[str, Any]) -> _Connection:
        """Connect, for SQLAlchemy's `do_connect`. Fail at once just after a silence, or the pool would wait twice."""
        if time.monotonic() - self._silent_at < _PAUSE_SECONDS:
            raise SilenceError
        # A name, since a pooler hides the server's process ids. PostgreSQL keeps 63 bytes of it.
        name = f"{options.get('application_name', 'nightdesk')[:40]} {secrets.token_hex(6)}"

        def on_quiet(connection: _Connection, seconds: float) -> None:
            lost = seconds > STATEMENT_SECONDS + CONNECT_SECONDS or self._is_lost(options, name, seconds)
            if lost and not _has_news(connection):
                connection.give_up()

        connection = _Connection.connect(**dict[str, Any](options, application_name=name))
        connection.on_quiet = on_quiet
        return connection

    def _is_lost(self, options: dict[str, Any], name: str, quiet_seconds: float) -> bool:
        patience = float(options["connect_timeout"])

        def on_quiet(second: _Connection, seconds: float) -> None:
            if seconds > patience:
                second.give_up()

        try:
            with _Connection.connect(**options, autocommit=True) as second:
                second.on_quiet = on_quiet
                return not second.execute(_AT_WORK, [name]).fetchone() and quiet_seconds > patience
        except (ConnectionTimeout, SilenceError):
            self._silent_at = time.monotonic()
            return True
        except psycopg.Error:  # a refusal, such as for too many clients, tells nothing of the first connection
            return False


def _has_news(connection: _Connection) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))
