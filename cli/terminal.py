"""Prints text safely, since text from people, models and commands must not be able to drive the terminal."""

import getpass
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from nightdesk.shared.base.text import json_line

Json = dict[str, Any]

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    return _CONTROLS.sub("\ufffd", text.replace("\r\n", "\n"))


def show(text: str, colour: str | None = None) -> None:
    click.secho(inert(text), fg=colour)


def aside(text: str) -> None:
    """Print progress or a hint to standard error, which leaves standard output to the answer."""
    click.secho(inert(text), dim=True, err=True)


def show_json(*items: Json) -> None:
    """Print one JSON object a line, escaping the characters that JSON leaves bare but a terminal obeys."""
    for item in items:
        click.echo(_CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", json_line(item)).encode())


def listing(
    items: Iterable[Json], describe: Callable[[Json], str], *, as_json: bool, empty: str = "", hint: str = ""
) -> None:
    """Print a line for each item. With none, print `empty` to standard output, or `hint` to standard error."""
    found = list(items)
    if as_json:
        show_json(*found)
        return
    for item in found:
        show(describe(item))
    if (empty or hint) and not found:
        (show if empty else aside)(empty or hint)


def command_line(*words: str) -> str:
    """Return a command of this program that can be pasted into the user's shell."""
    program = "nightdesk" if shutil.which("nightdesk") else str(Path(sys.executable).with_name("nightdesk"))
    return shlex.join([program, *words])


def local_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "operator"
