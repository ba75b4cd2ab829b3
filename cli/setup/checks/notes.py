"""Notes for `doctor` on what these settings keep shut or hold for approval, and how to allow each."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from urllib.request import getproxies

import sqlalchemy as sa

from nightdesk.cli.setup.checks.checking import Check, FaultError, check
from nightdesk.cli.upkeep import access
from nightdesk.cli.upkeep.backups import suspension
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db import migrate
from nightdesk.shared.db.database import Tx, engine_of
from nightdesk.shared.db.schema import Purge, Retention
from nightdesk.shared.domain.history import retention
from nightdesk.shared.settings.channel_registry import CHANNELS, channel_names, has_repositories
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.settings.mcp import McpServer

T = TypeVar("T")

_PULLS = (
    "One from a private space, or for a public repository, waits for its asker, who is shown the diff and answers "
    "/approve. A fresh session then follows it, and the first needs a new approval to push. Where a private repository "
    "has outside readers, each push and comment needs one; list those that are members under [people]."
)
_MAIL = (
    "A member's mail that fails a check is held where only they and the operator see it. They pass it on with "
    "/release. For it to pass, set email.authserv_id, and have the agent in To or Cc."
)
_FAULTS = (
    "A forge's or calendar's fault is spelled out only for those in all of its spaces, and a chat's or mailbox's only "
    "for the operator. `nightdesk person add NAME --space SPACE` adds someone to a space."
)


def defaults(settings: Settings) -> list[Check]:
    named = [f"{name}_proxy is {value}" for name, value in sorted(getproxies().items())]
    trusted = os.environ.get("SSL_CERT_FILE") or "the usual authorities"
    metrics = "/metrics answers only the operator's token. For Prometheus, set metrics_token, and have it send that."
    if settings.metrics_token:
        metrics = "/metrics refuses a scraper that sends neither metrics_token nor the operator's token."
    proxy = f"{'; '.join(named) or 'None is set'}. Certificates are checked against {trusted}."
    return [_note("proxy", proxy), _note("metrics", metrics)]


@check("backups", "Run `nightdesk reinstate`, which shows them and asks.")
def backups(settings: Settings, data: Path) -> str:
    if off := _suspended(settings, data):
        raise FaultError(f"Off since a restore: {', '.join(off)}.", state="warning")
    encrypted = "are encrypted" if settings.backup.recipients else "are not encrypted until you set backup.recipients"
    return f"They {encrypted}. A restore leaves tokens, machines and approvals off until `nightdesk reinstate`."


@check("retention", "Run `nightdesk purge --resume`, unless a purge or the service is running.")
def old_rows(settings: Settings, data: Path) -> str:
    kept = settings.retention
    if _read(settings, data, lambda tx: tx.count(Purge, Purge.stage != "later")):
        raise FaultError("A purge is not finished.", state="warning")
    if _read(settings, data, lambda tx: tx.count(Purge)):
        remedy = "Restart the service, or run `nightdesk purge --resume`, for which its writes wait."
        raise FaultError("The store's file may hold scraps of purged text.", remedy, state="warning")
    if kept.enabled is False:
        return "It is off, so events, jobs and usage are kept for good."
    if kept.enabled is None and _is_upgraded(settings, data):
        return "It is off, as the store is from before it. To delete old bookkeeping, set retention.enabled = true."
    return f"Events are kept for {kept.events_days} days, and jobs for {kept.jobs_days}. All that was said stays."


def _is_upgraded(settings: Settings, data: Path) -> bool:
    with suppress(UserError), access.connected(engine_of(settings, data)) as connection:
        if migrate.revision_of(connection) and not sa.inspect(connection).has_table(Retention.__tablename__):
            return True
    return bool(_read(settings, data, lambda tx: retention.state(tx).upgraded))


def _suspended(settings: Settings, data: Path) -> list[str]:
    return _read(settings, data, lambda tx: list(dict.fromkeys(entry.id for entry in suspension.listed(tx)))) or []


def _read(settings: Settings, data: Path, look: Callable[[Tx], T]) -> T | None:
    try:
        with access.connected(engine_of(settings, data)) as connection:
            now = migrate.begin_long(connection, write=False)
            access.require_current(connection)
            with Tx(connection, now) as tx:
                return look(tx)
    except UserError:  # the database's own check says why
        return None


def approvals(settings: Settings) -> list[Check]:
    chats = any(CHANNELS[name].is_set(settings) for name in channel_names("chat"))
    forges = has_repositories(settings)
    notes = {
        "pull requests": forges and _PULLS,
        "held mail": settings.email.address and _MAIL,
        "channel faults": (forges or chats or settings.calendars) and _FAULTS,
        "reply webhook": settings.outbox.webhook_url and _webhook(settings.outbox.webhook_spaces),
    }
    return [
        *(_note(name, text) for name, text in notes.items() if isinstance(text, str) and text),
        *(_tools(name, server) for name, server in settings.mcp.items()),
    ]


def _note(name: str, text: str) -> Check:
    return check(name)(lambda: text)()


def _webhook(given: list[str]) -> str:
    return (
        f"It gets the messages of: {', '.join(given) or 'no space'}. Those of other spaces are read from the API. "
        'To send it more, add to outbox.webhook_spaces a space, "private:*" or "public:*".'
    )


def _tools(name: str, server: McpServer) -> Check:
    from nightdesk.router.service_jobs.mcp import http

    async def run() -> str:
        if "*" in server.allow:
            return "No tool needs an approval, since `allow` has *."
        listed = ", ".join([*server.allow, *server.read_only])
        lines = [
            f"Each call{f', except of {listed},' if listed else ''} waits for its asker's approval. To allow a tool, "
            f"answer with `/approve ID always`, or add it to mcp.{name}.allow."
        ]
        if server.command:
            lines.append("It runs in the sandbox, so the hosts that it needs must be allowed: `nightdesk network`.")
            return "\n".join(lines)
        with suppress(Exception):  # the server's own check reports why it can't be reached
            async with http.connect(server) as (session, _):
                tools = (await session.list_tools()).tools
            hinted = [tool.name for tool in tools if tool.annotations and tool.annotations.read_only_hint]
            if more := [tool for tool in hinted if not server.lists(tool)]:
                suggestion = json.dumps([*server.allow, *more])
                lines.append(f"The server says that these only read. If you trust that, set allow = {suggestion}")
        return "\n".join(lines)

    return Check(f"mcp {name} tools", run, f"Check the url of [mcp.{name}].")
