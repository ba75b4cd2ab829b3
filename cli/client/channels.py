"""`nightdesk parse` and `nightdesk held`: what comes in from channels."""

from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from nightdesk.cli.client.http import Client, path, with_client
from nightdesk.cli.options import config_option, data_option, json_option
from nightdesk.cli.terminal import listing
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import headline, json_line
from nightdesk.shared.settings.channel_registry import CHANNELS

if TYPE_CHECKING:
    from nightdesk.router.intake.incoming import Incoming

_SOURCES = [name for name in CHANNELS if name != "webhook"]
_MOST_BYTES = 64 * 2**20
_DATE = click.DateTime(["%Y-%m-%d"])


def _is_a_source(context: click.Context, parameter: click.Parameter, source: str) -> str:
    if source not in _SOURCES and not source.startswith("webhook:"):
        raise click.BadParameter(f"{source!r} is not one of {', '.join(_SOURCES)}, or webhook:NAME")
    return source


@click.command()
@click.argument("source", callback=_is_a_source)
@click.argument("file", type=click.File("rb"))
@click.option("--event", metavar="TYPE", help="Stands for a forge's event header.")
@click.option("--from", "start", type=_DATE, metavar="DATE", help="A calendar's first day.  [default: today]")
@click.option("--to", "end", type=_DATE, metavar="DATE", help="The day after its last.  [default: 30 days on]")
@click.option("--header", "headers", type=(str, str), multiple=True, metavar="NAME VALUE", help="A webhook's header.")
@data_option
@config_option
def parse(
    source: str,
    file: BinaryIO,
    event: str | None,
    start: datetime | None,
    end: datetime | None,
    headers: tuple[tuple[str, str], ...],
    data: Path,
    config: Path | None,
) -> None:
    """Print a payload's triggers as JSON lines, with what the built-in rules make of each. Needs no service.

    SOURCE is a channel, such as slack, or webhook:NAME for a webhook in the settings or a preset.
    """
    from nightdesk.router.channels.base import channel_module
    from nightdesk.router.intake.filtering.rules import drop_reason

    if len(payload := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
        raise UserError(f"{file.name} is larger than the limit of {_MOST_BYTES // 2**20} MiB")
    if source.startswith("webhook:"):
        triggers = _of_webhook(source.removeprefix("webhook:"), payload, dict(headers), data, config)
    elif hasattr(module := channel_module(source), "parse_between"):
        first = (start or datetime.now().astimezone()).date()
        if (last := end.date() if end else first + timedelta(30)) < first:
            raise UserError("--to is before --from")
        triggers = module.parse_between(payload, first, last)
    else:
        triggers = module.parse(payload, event)
    for trigger in triggers:
        reason = drop_reason(trigger, [], owned=False)
        line = {
            name: getattr(trigger, name) for name in ("source", "kind", "thread", "space", "sender", "role", "text")
        }
        line |= {"addressed": trigger.addressed and trigger.role != "bot", "key": trigger.key, "status": trigger.status}
        line |= {"files": [attachment.name for attachment in trigger.files]}
        click.echo(json_line(line | {"state": "dropped" if reason else "pending", "reason": reason}).encode())


def _of_webhook(
    name: str, payload: bytes, headers: dict[str, str], data: Path, config: Path | None
) -> "list[Incoming]":
    from nightdesk.router.channels.webhook import mapping
    from nightdesk.shared.settings.channels import Webhook
    from nightdesk.shared.settings.main import load

    known = {preset: Webhook(preset=preset) for preset in mapping.presets()} | load(data, config).webhooks
    if name not in known:
        raise UserError(f"There is no webhook or preset named {name}. There are: {', '.join(known)}")
    lowered = {header.lower(): value for header, value in headers.items()}
    return mapping.read(name, mapping.with_preset(known[name]), payload, lowered)


@click.command()
@json_option
@with_client
def held(as_json: bool, client: Client) -> None:
    """List outsiders' messages that nobody has released or dismissed. `release` passes one on."""
    listing(
        client.items(path("triggers"), held=True),
        lambda one: f"{one['id']:<7}{one['ts'][:10]}  {one['sender']}: {headline(one['text'], 80)}",
        as_json=as_json,
    )
