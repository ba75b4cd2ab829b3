"""`nightdesk replay`: shows what a changed Router would have decided."""

import sys
from pathlib import Path

import click

from nightdesk.cli.client.http import Client, path
from nightdesk.cli.options import data_option
from nightdesk.cli.terminal import aside, show
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import json_line
from nightdesk.shared.domain.team import replay_text

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_MOST_BYTES = 400_000
_SHOWN = 50


@click.command()
@click.argument("proposal", required=False)
@click.option("--rules", type=_FILE, multiple=True, help="As if this file were in rules/. May be repeated.")
@click.option("--prompt", type=_FILE, help="As if this file were prompts/router.md.")
@click.option("--persona", type=_FILE, help="As if this file were prompts/persona.md.")
@click.option("--model", metavar="NAME", help="As if this were the Router's model.")
@click.option("--space", metavar="SPACE", help="Only this space's triggers.")
@click.option("--last", type=int, default=1000, show_default=True, help="How many of the latest triggers.")
@click.option("--calls", type=int, default=25, show_default=True, help="The most model calls to make.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole report as JSON.")
@data_option
def replay(
    *, rules: tuple[Path, ...], prompt: Path | None, persona: Path | None, as_json: bool, data: Path, **trial: object
) -> None:
    """Show what a changed Router would have decided differently. Nothing is sent, started or changed.

    PROPOSAL is the id of a proposal's approval, such as a3. Rules alone need no model call.
    """
    paths = {f"rules/{file.stem.lstrip('.')}.toml": file for file in rules}
    if len(paths) < len(rules):
        raise UserError("Two --rules files have the same name, so one would replace the other")
    named = paths | {"prompts/router.md": prompt, "prompts/persona.md": persona}
    files = {name: _read(file) for name, file in named.items() if file}
    for line in Client(data).lines(path("replay"), trial | {"files": files}):
        if progress := line.get("progress"):
            aside(f"{progress['done']:,} of {progress['total']:,} {progress['stage']}")
        elif report := line.get("report"):
            for text in [json_line(report)] if as_json else replay_text.lines(report, _SHOWN):
                show(text, "yellow" if text.startswith("!") else None)
            sys.exit(1 if report["stopped"] else 0)
        else:
            raise UserError(line["error"])
    raise UserError("The service ended the replay early; see its log")


def _read(file: Path) -> str:
    with file.open("rb") as stream:
        content = stream.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise UserError(f"{file} is larger than the limit of {_MOST_BYTES:,} bytes")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text; save it as UTF-8") from None
