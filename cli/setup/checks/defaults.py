"""Notes for `doctor` on the proxy in force, and on what the defaults for metrics and restores keep shut."""

import os
from pathlib import Path
from urllib.request import getproxies

from nightdesk.cli.setup.checks.checking import Check, FaultError
from nightdesk.cli.upkeep import access
from nightdesk.cli.upkeep.backups import suspension
from nightdesk.daemon.system import in_thread
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db import migrate
from nightdesk.shared.db.database import Tx
from nightdesk.shared.settings.main import Settings


def checks(settings: Settings, data: Path) -> list[Check]:
    async def metrics() -> str:
        if settings.metrics_token:
            return "/metrics refuses a scraper that sends neither metrics_token nor the operator's token."
        return "/metrics answers only the operator's token. For Prometheus, set metrics_token, and have it send that."

    async def backups() -> str:
        if off := await in_thread(lambda: _suspended(settings, data)):
            raise FaultError(f"Off since a restore: {', '.join(off)}.", state="warning")
        encrypted = (
            "are encrypted" if settings.backup.recipients else "are not encrypted until you set backup.recipients"
        )
        return f"They {encrypted}. A restore leaves tokens, machines and approvals off until `nightdesk reinstate`."

    async def proxy() -> str:
        named = [f"{name}_proxy is {value}" for name, value in sorted(getproxies().items())]
        trusted = os.environ.get("SSL_CERT_FILE") or "the usual authorities"
        return f"{'; '.join(named) or 'None is set'}. Certificates are checked against {trusted}."

    return [
        Check("proxy", proxy, ""),
        Check("metrics", metrics, ""),
        Check("backups", backups, "Run `nightdesk reinstate`, which shows them and asks."),
    ]


def _suspended(settings: Settings, data: Path) -> list[str]:
    try:
        with access.connected(access.engine_of(settings, data)) as connection:
            now = migrate.begin_long(connection, write=False)
            access.require_current(connection)
            with Tx(connection, now) as tx:
                return list(dict.fromkeys(entry.id for entry in suspension.listed(tx)))
    except UserError:  # the database's own check says why
        return []
