"""`nightdesk doctor`: runs every check, and reports each fault with its remedy."""

import sys
from asyncio import Runner
from dataclasses import asdict
from pathlib import Path

from nightdesk.cli import screen
from nightdesk.cli.setup.checks import checking, embedding, jobs, machine, models, notes, outside, sign_on, stores
from nightdesk.cli.setup.checks.checking import Check, Finding
from nightdesk.cli.terminal import show, show_json
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings import main as settings_file
from nightdesk.shared.settings.channel_registry import CHANNELS
from nightdesk.shared.settings.main import Settings


def run(data: Path, config: Path | None, seconds: float, *, as_json: bool) -> None:
    with checking.run_then_exit() as runner:
        with screen.progress(lambda: "Checking"):
            findings = _examine(runner, data, config, seconds)
        if as_json:
            show_json(*map(asdict, findings))
        else:
            checking.report(findings)
            faults, warnings = (sum(one.state == state for one in findings) for state in ("fault", "warning"))
            show(f"\nFaults: {faults or 'none'}. Warnings: {warnings or 'none'}.")
        sys.exit(checking.any_fault(findings))


def _examine(runner: Runner, data: Path, config: Path | None, seconds: float) -> list[Finding]:
    ignored: list[str] = []
    try:
        settings = settings_file.load(data, config, warn=ignored.append)
    except UserError as error:
        remedy = "See docs/reference/settings.md, or start afresh with `nightdesk init`. The other checks need it."
        return [Finding("settings", "fault", str(error), remedy)]
    first, *rest = runner.run(
        checking.run(_plan(settings, data, config or data / settings_file.FILE), settings, seconds)
    )
    strays = [
        Finding("settings", "warning", each.removeprefix("Warning: "), "Correct or remove it.") for each in ignored
    ]
    return [first, *strays, *rest]


def _plan(settings: Settings, data: Path, config: Path) -> list[Check]:
    return [
        machine.settings_file(config, settings),
        machine.data_folder(data),
        *models.checks(settings, config),
        *embedding.checks(settings, data),
        machine.sandbox(settings, data),
        jobs.network(settings.sandbox, data),
        jobs.limits(settings.sandbox),
        machine.git(),
        stores.database(settings, data),
        *([stores.redis(settings.redis_url.get_secret_value())] if settings.redis_url else []),
        *(outside.channel(settings, source) for source, spec in CHANNELS.items() if spec.is_set(settings)),
        outside.home(settings),
        *([sign_on.provider(settings)] if settings.sso.issuer else []),
        *(outside.mcp(name, server) for name, server in settings.mcp.items()),
        *(outside.agent(name, agent) for name, agent in settings.agents.items()),
        *notes.defaults(settings),
        notes.backups(settings, data),
        notes.old_rows(settings, data),
        *notes.approvals(settings),
        jobs.secrets(settings, data),
        stores.service(data),
    ]
