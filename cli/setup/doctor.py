"""`nightdesk doctor`: runs every check, and reports each fault with its remedy."""

import sys
from asyncio import Runner
from dataclasses import asdict
from pathlib import Path

from nightdesk.cli import screen
from nightdesk.cli.setup import (
    check_approvals,
    check_defaults,
    check_limits,
    check_machine,
    check_models,
    check_network,
    check_outside,
    check_secrets,
    check_stores,
    checks,
)
from nightdesk.cli.setup.checks import Check, Finding
from nightdesk.cli.terminal import show, show_json
from nightdesk.shared import settings as settings_file
from nightdesk.shared.errors import UserError
from nightdesk.shared.settings import Settings


def run(data: Path, config: Path | None, seconds: float, *, as_json: bool) -> None:
    with checks.last_act() as runner:
        with screen.progress(lambda: "Checking"):
            findings = _examine(runner, data, config, seconds)
        if as_json:
            show_json(*map(asdict, findings))
        else:
            checks.report(findings)
            faults, warnings = (sum(one.state == state for one in findings) for state in ("fault", "warning"))
            show(f"\nFaults: {faults or 'none'}. Warnings: {warnings or 'none'}.")
        sys.exit(checks.any_fault(findings))


def _examine(runner: Runner, data: Path, config: Path | None, seconds: float) -> list[Finding]:
    ignored: list[str] = []
    try:
        settings = settings_file.load(data, config, warn=ignored.append)
    except UserError as error:
        remedy = "Correct it by docs/settings.md, or start afresh with `nightdesk init`. The other checks need it."
        return [Finding("settings", "fault", str(error), remedy)]
    first, *rest = runner.run(checks.run(_plan(settings, data, config or data / settings_file.FILE), settings, seconds))
    strays = [
        Finding("settings", "warning", each.removeprefix("Warning: "), "Correct or remove it.") for each in ignored
    ]
    return [first, *strays, *rest]


def _plan(settings: Settings, data: Path, config: Path) -> list[Check]:
    return [
        *check_machine.files(settings, data, config),
        *check_models.checks(settings, config),
        check_machine.sandbox(settings, data),
        check_network.check(settings.sandbox, data),
        check_limits.check(settings.sandbox),
        check_machine.git(),
        check_stores.database(settings, data),
        *([check_stores.redis(settings.redis_url.get_secret_value())] if settings.redis_url else []),
        *(check_outside.channel(settings, source) for source in check_outside.sources(settings)),
        check_outside.home(settings),
        *(check_outside.mcp(name, server) for name, server in settings.mcp.items()),
        *check_defaults.checks(settings, data),
        *check_approvals.checks(settings),
        check_secrets.secrets(settings, data),
        check_stores.service(data),
    ]
