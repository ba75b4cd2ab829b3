"""A check of which secrets a command can read, with how to keep them outside the sandbox."""

import os
from pathlib import Path

import sqlalchemy as sa

from nightdesk.cli import folder
from nightdesk.cli.client.http import Client, path
from nightdesk.cli.setup.checks.checking import Check, FaultError
from nightdesk.daemon.system import in_thread
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.database import create_engine
from nightdesk.shared.db.schema import Secret
from nightdesk.shared.settings.main import Settings

_REMEDY = (
    "Set each again with the hosts that it is for, as in `nightdesk secret set NAME --host api.example.com`. What is "
    "no secret goes in [sandbox.variables]. Only one that is not sent in an HTTPS header has to stay as it is."
)


def secrets(settings: Settings, data: Path) -> Check:
    def look() -> str:
        try:
            found = _served(data) if _is_running(data) else _stored(settings, data)
        except (UserError, sa.exc.SQLAlchemyError):  # the checks of the service and the database say why
            return "They can't be listed now. `nightdesk secret list` shows those that have no host."
        plain = ", ".join(sorted(name for name, hosted in found.items() if not hosted))
        hosted = ", ".join(sorted(name for name, hosted in found.items() if hosted))
        faults = [f"These have no host, so commands get their values: {plain}."] if plain else []
        if hosted and settings.sandbox.kind == "host":
            faults.append(f'These need the proxy, which sandbox.kind = "host" lacks: {hosted}.')
        if faults:
            raise FaultError(" ".join(faults), None if plain else "Use a sandbox.", state="warning")
        return f"Commands get only placeholders for {hosted}." if hosted else "There are none."

    return Check("secrets", lambda: in_thread(look), _REMEDY)


def _is_running(data: Path) -> bool:
    return bool(os.environ.get("NIGHTDESK_URL") or folder.read(data, folder.ADDRESS))


def _served(data: Path) -> dict[str, bool]:
    return {one["name"]: bool(one.get("hosts")) for one in Client(data).items(path("secrets"), id="name")}


def _stored(settings: Settings, data: Path) -> dict[str, bool]:
    """Return whether each stored secret has hosts, without migrating the store. An older schema has no hosts."""
    address = settings.database_url.get_secret_value() if settings.database_url else data / "nightdesk.db"
    engine = create_engine(address, settings.watchdog.lease_seconds)
    if engine.dialect.name == "sqlite":
        if not (file := Path(engine.url.database or "").absolute()).exists():
            return {}
        engine = _read_only(file)
    try:
        with engine.connect() as connection:
            if not (tables := sa.inspect(connection)).has_table(Secret.__tablename__):
                return {}
            has_hosts = any(column["name"] == "hosts" for column in tables.get_columns(Secret.__tablename__))
            rows = sa.select(Secret.name, Secret.hosts if has_hosts else sa.null()).where(~Secret.retired)
            return {name: bool(hosts) for name, hosts in connection.execute(rows)}
    finally:
        engine.dispose()


def _read_only(file: Path) -> sa.Engine:
    """Open a SQLite file so as to make no write-ahead log. Where there is no log, nobody has the store open."""
    mode = {"mode": "ro"} if Path(f"{file}-wal").exists() else {"immutable": "1"}
    return sa.create_engine(sa.URL.create("sqlite", database=file.as_uri(), query={"uri": "true", **mode}))
