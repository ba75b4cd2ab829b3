"""`nightdesk bugreport`. It is wanted when things are broken, so a part that can't be had is a line in the report."""

import json
import os
import platform
import zipfile
from collections.abc import Callable
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from nightdesk.cli import folder
from nightdesk.cli.client.http import Client, path
from nightdesk.cli.terminal import aside, show
from nightdesk.cli.upkeep import access
from nightdesk.cli.upkeep.access import counted
from nightdesk.cli.upkeep.redaction import HIDDEN, Redactor
from nightdesk.router.access.vault import Vault
from nightdesk.shared.base import logs
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import clean, headline
from nightdesk.shared.db import migrate
from nightdesk.shared.db.database import Tx, engine_of
from nightdesk.shared.db.schema import Connection, Host, Job, Owner, Session, Step
from nightdesk.shared.settings import main as settings_file
from nightdesk.shared.settings.main import Settings

_LOG_LINES = 2000
_STEPS = 1000
_JOBS = 200


def run(data: Path, config: Path | None, trajectory: str | None, target: Path) -> None:
    redact, parts = Redactor(), dict[str, tuple[str, Any]]()
    redact.add_named(os.environ)
    redact.add(folder.read(data, folder.TOKEN), folder.read(data, folder.SECRET_KEY))
    parts["versions.json"] = "Nightdesk, Python, the system and the libraries", _versions()
    try:
        settings = settings_file.load(data, config, warn=aside)
    except UserError as error:
        if trajectory:
            raise UserError(f"{error}. Mend that, or name no session: the secrets to remove are not known") from None
        parts["settings.json"] = "only why the settings can't be read", {"problem": str(error)}
    else:
        parts["settings.json"] = "the settings that you have set, with people's ids", _settings(settings, redact)
        parts |= _from_store(settings, data, trajectory, redact)
    parts["status.json"] = (
        "the service's problems, machines and channels, or why it can't be asked",
        _or_problem(lambda: Client(data, use_environment=False).get(path("status"))),
    )
    lines = [line for name in (f"{logs.FILE}.1", logs.FILE) for line in (folder.read(data, name) or "").splitlines()]
    if lines := lines[-_LOG_LINES:]:
        parts[logs.FILE] = f"the last {counted(len(lines), 'line')} of the log of `nightdesk up`", "\n".join(lines)
    with (
        access.new_file(target) as output,
        zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as file,
        access.progress() as bar,
    ):
        for name, (_, part) in bar.track(parts.items(), description="Removing secrets"):
            text = redact(part) if name == logs.FILE else json.dumps(redact(part), ensure_ascii=False, indent=1)
            file.writestr(name, clean(text) + "\n")
    show(f"Wrote {target}, which holds:")
    for name, (about, _) in parts.items():
        show(f"  {name:<17}{about}")
    if not lines:
        show("There is no log here. Separate processes log to standard error: add what you need of that yourself.")
    show("Known secrets, and what looks like one, are removed. Read it before you share it; nothing has been sent.")


def _or_problem(fetch: Callable[[], Any]) -> Any:
    try:
        return fetch()
    except UserError as error:
        return {"problem": str(error)}


def _versions() -> dict[str, object]:
    libraries = sorted({f"{each.name} {each.version}" for each in distributions()}, key=str.lower)
    system = {"python": platform.python_version(), "system": platform.platform(), "processors": os.cpu_count()}
    return {"nightdesk": version("nightdesk"), "schema": migrate.head(), **system, "libraries": libraries}


def _settings(settings: Settings, redact: Redactor) -> Any:
    redact.add(*logs.secrets_of(settings))
    shown = settings.model_dump(mode="json", exclude_unset=True)
    shown = json.loads(json.dumps(shown).replace('"**********"', f'"{HIDDEN}"'))
    # A model's `options` may hold a provider's key.
    redact.add_named(settings.model_dump(include={"models": True, "sandbox": {"variables"}}))
    # Many webhooks and MCP servers have their secret in their path.
    addresses = [settings.outbox.webhook_url, *(server.url for server in settings.mcp.values())]
    addresses += [agent.url for agent in settings.agents.values()]
    redact.add(*(str(url) for url in addresses if url))
    return shown


def _from_store(settings: Settings, data: Path, trajectory: str | None, redact: Redactor) -> dict[str, tuple[str, Any]]:
    parts: dict[str, tuple[str, Any]] = {}
    try:
        with access.connected(engine_of(settings, data)) as connection:
            now = migrate.begin_long(connection, write=False)
            kind = {"database": connection.dialect.name, "version": list(connection.dialect.server_version_info or ())}
            access.require_current(connection)
            with Tx(connection, now) as tx:
                key = settings.secret_key.get_secret_value() if settings.secret_key else None
                redact.add(*Vault(key or folder.read(data, folder.SECRET_KEY) or "").values(tx))
                parts["store.json"] = "the database's version, and counts by state", kind | _counts(tx)
                if trajectory:
                    parts["trajectory.json"] = _trajectory(tx, trajectory)
    except UserError as error:
        if trajectory:
            raise
        parts["store.json"] = "only why the store can't be read", {"problem": str(error)}
    return parts


def _counts(tx: Tx) -> dict[str, object]:
    hosts = dict(tx.execute(sa.select(Host.access, sa.func.count()).group_by(Host.access)).all())
    return {"hosts": hosts} | {
        table.name: dict(tx.execute(sa.select(state, sa.func.count()).group_by(state)).all())
        for table in Step.metadata.tables.values()
        if (state := table.c.get("state")) is not None and table.name != "changes"
    }


def _trajectory(tx: Tx, name: str) -> tuple[str, Any]:
    if not (owner := tx.get(Owner, clean(name))):
        raise UserError(f"There is no session or trajectory {headline(name, 80)}. Name one such as s7 or router:team")
    steps = _last(tx, Step, _STEPS, Step.owner_id == name)
    for step in steps:  # a provider's sealed reasoning can't be searched for secrets
        step["data"] = step["data"] | ({"reasoning": "left out"} if step["data"].get("reasoning") else {})
        for call in step["data"].get("calls", []):
            call.pop("reasoning", None)
    found = {"owner": _last(tx, Owner, 1, Owner.id == name)[0], "steps": steps}
    if session := tx.find(Session, name):
        found["session"] = _last(tx, Session, 1, Session.id == session.id)[0]
        jobs = _last(tx, Job, _JOBS, Job.session_id == session.id)
        found["jobs"] = [job | {"operation": vars(job["operation"])} for job in jobs]
        found["connections"] = _last(tx, Connection, _JOBS, Connection.session_id == session.id)
    about = f"{counted(len(steps), 'step')} of {name}, in {owner.space}: what people wrote, commands, output, hosts"
    return about, found


def _last(tx: Tx, table: Any, most: int, where: sa.ColumnElement[bool]) -> list[dict[str, Any]]:
    query = sa.select(table.__table__).where(where).order_by(table.id.desc()).limit(most)
    return [dict(row) for row in tx.execute(query).mappings()][::-1]
