"""`nightdesk thinkers`: making thinkers, turning them on and off, and reading their logs."""

import re
import time
from contextlib import suppress
from pathlib import Path
from textwrap import indent

import click

from nightdesk.cli.client.http import Client, Json, path, with_client
from nightdesk.cli.options import data_option, json_option
from nightdesk.cli.terminal import aside, listing, show, show_json
from nightdesk.shared.base.errors import UserError

_NOTICE_SECONDS = 5  # a router looks at the data folder every second
_SUBSCRIPTION = '{"types": ["message"]}\n'
_STEP = """\
#!/usr/bin/env bash
# Runs in a sandbox for each step that subscriptions.jsonl asks for. What it prints goes to its log.
# It has the commands traj, chat, mem, llm and shellm.
set -euo pipefail
. "$(dirname "$0")/../_lib/common.sh"
_require_env

step=$(cat) # one JSON object
echo "$step"
traj append --field type=thought --field content="$THINKER_NAME has seen $(traj count --type message) messages"
"""


@click.group()
def thinkers() -> None:
    """Scripts that watch the team's trajectory, and add to it."""


@thinkers.command()
@click.argument("name")
@data_option
def new(name: str, data: Path) -> None:
    """Write a small thinker into the data folder. It is on at once, and so is each edit."""
    if not re.fullmatch("[a-z0-9][a-z0-9-]{0,63}", name):
        raise UserError("A thinker's name is up to 64 lower-case letters, digits and hyphens")
    folder = data / "thinkers" / name
    try:
        data.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(parents=True)
        (folder / "step").write_text(_STEP)
        (folder / "step").chmod(0o755)
        (folder / "subscriptions.jsonl").write_text(_SUBSCRIPTION)
    except OSError as error:
        raise UserError(f"Could not make {folder}: {error.strerror}") from None
    with suppress(UserError):  # with no service running, it starts with the next one
        client, deadline = Client(data), time.monotonic() + _NOTICE_SECONDS
        while time.monotonic() < deadline and not any(
            one["name"] == name and one["subscriptions"] for one in client.items(path("thinkers"), id="name")
        ):
            time.sleep(0.2)
    show(str(folder))
    aside(f"Edit its `step` and subscriptions.jsonl. `nightdesk thinkers status {name}` shows its log.")


@thinkers.command("list")
@json_option
@with_client
def list_thinkers(as_json: bool, client: Client) -> None:
    """Show each thinker and its state."""
    hint = "There are no thinkers. `nightdesk thinkers new NAME` writes one."
    listing(client.items(path("thinkers"), id="name"), _describe, as_json=as_json, hint=hint)


@thinkers.command()
@click.argument("name", required=False)
@click.option("-n", "last", type=click.IntRange(1, 1000), default=10, show_default=True, help="Entries of its log.")
@json_option
@with_client
def status(name: str | None, last: int, as_json: bool, client: Client) -> None:
    """Show a thinker's state and the end of its log. With no NAME, every thinker's."""
    found = [client.get(path("thinkers", name))] if name else list(client.items(path("thinkers"), id="name"))
    for thinker in found:
        log = list(client.items(path("thinkers", thinker["name"], "log"), last=last))
        if as_json:
            show_json(thinker | {"log": log})
            continue
        show(_describe(thinker))
        for entry in log:
            show(f"  {entry['ts'][:19].replace('T', ' ')}  {entry['text']}{_ending(entry)}")
            if entry["output"].strip():
                show(indent(entry["output"].rstrip(), "    "))
    if not (found or as_json):
        aside("There are no thinkers.")


@thinkers.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@with_client
def start(names: tuple[str, ...], client: Client) -> None:
    """Turn stopped thinkers on again; with no NAME, all of them. They get the messages that came meanwhile."""
    _switch(names, "start", client)


@thinkers.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@with_client
def stop(names: tuple[str, ...], client: Client) -> None:
    """End thinkers' runs, and keep them off until `start`; with no NAME, all of them."""
    _switch(names, "stop", client)


def _switch(names: tuple[str, ...], verb: str, client: Client) -> None:
    for name in names or [t["name"] for t in client.items(path("thinkers"), id="name") if t["state"] != "disabled"]:
        show(_describe(client.post(path("thinkers", name, verb))))


def _describe(thinker: Json) -> str:
    state = f"{thinker['state']} ({thinker['problem']})" if thinker["problem"] else thinker["state"]
    return (
        f"{thinker['name']}: {state}; runs {thinker['runs']}, failed {thinker['failures']}, queued {thinker['queued']}"
    )


def _ending(entry: Json) -> str:
    if entry["state"] == "exited":
        return f": exit {entry['exit_code']}" if entry["exit_code"] else ""
    return f": {entry['state'].replace('open', 'running').replace('_', ' ')}" if entry["state"] else ""
