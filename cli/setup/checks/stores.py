"""Checks of the database, Redis and a running service. They only read."""

import os
from pathlib import Path

import sqlalchemy as sa

from nightdesk.cli import folder
from nightdesk.cli.client.http import Client, path
from nightdesk.cli.setup.checks.checking import FaultError, check
from nightdesk.cli.upkeep import access
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import engine_of
from nightdesk.shared.db.migrate import head, revision_of
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns.slots import connect

_CURRENT = "is up to date"
_MAY_WRITE = "SELECT current_setting('transaction_read_only') = 'off'"
_MAY_CREATE = "SELECT coalesce(has_schema_privilege(current_schema(), 'CREATE'), false)"


@check("database", "Check database_url, and that the server is up and has that database and user.")
def database(settings: Settings, data: Path) -> str:
    engine = engine_of(settings, data)  # which does not connect yet
    return _sqlite(file.absolute(), data) if (file := access.file_of(engine)) else _postgres(engine)


def read_only(file: Path) -> sa.Engine:
    """Open a SQLite file so as to make no write-ahead log. Where there is no log, nobody has the store open."""
    mode = {"mode": "ro"} if Path(f"{file}-wal").exists() else {"immutable": "1"}
    url = sa.URL.create("sqlite", database=file.absolute().as_uri(), query={"uri": "true", **mode})
    return sa.create_engine(url, poolclass=sa.NullPool)


def _sqlite(file: Path, data: Path) -> str:
    if not file.exists():
        if file.parent != data and not os.access(file.parent, os.W_OK):
            raise FaultError(f"{file} can't be made.", f"Make {file.parent} a folder that this user can write in.")
        return f"SQLite: {file} will be made at the first start."
    if not os.access(file, os.R_OK | os.W_OK):
        raise FaultError(f"This user can't write to {file}.", "Run Nightdesk as the file's owner.")
    try:
        with read_only(file).connect() as connection:
            return f"SQLite: {file} {_schema(connection)}."
    except sa.exc.DBAPIError as error:
        raise FaultError(f"{file} can't be read: {error.orig}", "Move it away, and restore a backup.") from None


def _postgres(engine: sa.Engine) -> str:
    try:
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            if not connection.exec_driver_sql(_MAY_WRITE).scalar():
                raise FaultError("The database is read-only.", "Point database_url at the primary server.")
            schema = _schema(connection)
            if schema != _CURRENT and not connection.exec_driver_sql(_MAY_CREATE).scalar():
                raise FaultError("This user may not create tables.", "Make the user the database's owner.")
            return f"PostgreSQL: {engine.url.database} {schema}."
    except sa.exc.DBAPIError as error:
        raise FaultError(headline(str(error.orig), 2000)) from None
    finally:
        engine.dispose()


def _schema(connection: sa.Connection) -> str:
    try:
        revision = revision_of(connection)
    except UserError as error:
        raise FaultError(str(error), "Run a newer Nightdesk, or point this one at another database.") from None
    if revision is None:
        return "is empty, and gets its tables at the first start"
    older = (
        "has an older schema, which the next start migrates. Upgrade your other machines too, or they may be refused"
    )
    return _CURRENT if revision == head() else older


@check("redis", "Check redis_url, as in redis://host:6379/0, and that it is up.")
def redis(url: str) -> str:
    with connect(url) as client:
        server = client.info()
    assert isinstance(server, dict)
    if server["role"] != "master":
        raise FaultError("This Redis is a replica.", "Point redis_url at the primary server.")
    return f"Redis {server['redis_version']} answers."


def is_running(data: Path) -> bool:
    return bool(os.environ.get("NIGHTDESK_URL") or folder.read(data, folder.ADDRESS))


@check("service", "Start it again, and read its log. For one elsewhere, check NIGHTDESK_URL and NIGHTDESK_API_TOKEN.")
def service(data: Path) -> str:
    if not is_running(data):
        return "None is running here. `nightdesk up` starts one."
    client = Client(data)
    status = client.get(path("status"))
    faults = [*([] if status["starting"] else status["problems"]), *status["mind_problems"]]
    faults += [f"{one['source']}: {one['problem']}" for one in status["channels"] if one["problem"]]
    faults += [f"OAuth: {problem}" for problem in status["login_problems"]]
    if faults:
        raise FaultError("\n".join(faults), "Put that right. After a change of settings, restart the service.")
    if status["starting"]:
        raise FaultError(" ".join(status["problems"]), "If that lasts, read the service's log.", state="warning")
    if count := status["failed_messages"]:
        remedy = "Each has its cause as `error` in GET /v1/messages."
        raise FaultError(f"Messages that could not be delivered: {count}.", remedy, state="warning")
    return f"Ready at {client.url}."
