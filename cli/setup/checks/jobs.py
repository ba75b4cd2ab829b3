"""Checks of what a job may do: the hosts that it can reach, its limits, and the secrets that it can read."""

import contextlib
from pathlib import Path

import sqlalchemy as sa

from nightdesk.cli.client.http import Client, path
from nightdesk.cli.client.network import describe
from nightdesk.cli.setup.checks import stores
from nightdesk.cli.setup.checks.checking import FaultError, check
from nightdesk.cli.upkeep import access
from nightdesk.daemon.isolation import Container, Exposure
from nightdesk.daemon.network import indexes
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.database import engine_of
from nightdesk.shared.db.schema import Secret
from nightdesk.shared.settings.main import Sandbox, Settings

_ALLOW = 'To allow a host beforehand: nightdesk network allow HOST. To allow all: sandbox.network = "internet".'
_SECRETS = (
    "Set each again with the hosts that it is for, as in `nightdesk secret set NAME --host api.example.com`. What is "
    "no secret goes in [sandbox.variables]. Only one that is not sent in an HTTPS header has to stay as it is."
)


@check("network", "See docs/reference/network.md.")
def network(sandbox: Sandbox, data: Path) -> str:
    if sandbox.kind == "host":
        return "Jobs have this machine's whole network, as they run with no sandbox."
    if sandbox.network == "internet" and not sandbox.allow_hosts:
        detail = "A job can send what it holds to any public host."
        raise FaultError(detail, "Unset sandbox.network, and each new host asks a person.", state="warning")
    asks = sandbox.network == "ask" and not sandbox.allow_hosts
    found = {indexes.target(url).host for urls in indexes.find(Exposure()).values() for url in urls} if asks else ()
    state = {"mode": sandbox.network, "only": sandbox.allow_hosts, "indexes": sorted(found), "refused": []}
    with contextlib.suppress(UserError):  # the check of the service says why
        state["refused"] = Client(data).get(path("network"))["refused"]
    return "\n".join([*describe(state), *([_ALLOW] if asks else [])])


@check("limits", "See docs/reference/sandboxes.md.")
def limits(sandbox: Sandbox) -> str:
    if sandbox.kind == "host":
        return "Jobs have no limits, as they run with no sandbox."
    memory, disk = sandbox.memory_mb or Container.memory_mb, sandbox.disk_mb or Container.disk_mb
    return (
        f"A session's jobs are stopped above {memory} MB of memory, {sandbox.processes or Container.processes} "
        f"processes or {disk} MB of new files.\n"
        "To allow more: sandbox.memory_mb, sandbox.processes, sandbox.disk_mb."
    )


@check("secrets", _SECRETS)
def secrets(settings: Settings, data: Path) -> str:
    try:
        found = _served(data) if stores.is_running(data) else _stored(settings, data)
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


def _served(data: Path) -> dict[str, bool]:
    return {one["name"]: bool(one.get("hosts")) for one in Client(data).items(path("secrets"), id="name")}


def _stored(settings: Settings, data: Path) -> dict[str, bool]:
    """Return whether each stored secret has hosts, without migrating the store. An older schema has no hosts."""
    engine = engine_of(settings, data)
    if (file := access.file_of(engine)) and not file.exists():
        return {}
    with (stores.read_only(file) if file else engine).connect() as connection:
        if not (tables := sa.inspect(connection)).has_table(Secret.__tablename__):
            return {}
        has_hosts = any(column["name"] == "hosts" for column in tables.get_columns(Secret.__tablename__))
        rows = sa.select(Secret.name, Secret.hosts if has_hosts else sa.null()).where(~Secret.retired)
        return {name: bool(hosts) for name, hosts in connection.execute(rows)}
