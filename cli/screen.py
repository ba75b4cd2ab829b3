"""Output that only a terminal gets: Markdown, tables and a sign of progress. Anything else gets plain text."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, TextIO

from nightdesk.cli.terminal import aside, inert, show

if TYPE_CHECKING:
    from rich.console import Console

_FRAMES = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"


def is_terminal(*streams: TextIO) -> bool:
    return os.environ.get("TERM") != "dumb" and all(stream.isatty() for stream in streams)


@cache
def console() -> "Console":
    """Return the shared rich console. Pass it `Text`, since a table would read markup in a bare string."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False)


def answer(text: str, speaker: str | None = None) -> None:
    if not is_terminal(sys.stdout):
        show(f"{speaker}: {text}" if speaker else text)
        return
    from nightdesk.cli.markdown import Answer

    with console() as screen:  # as one write
        if speaker:
            screen.print(speaker, style="bold green")
        screen.print(Answer(text), crop=False)
        if speaker:
            screen.print()


def note(text: str) -> None:
    """Print a dim hint, in a way that is safe while `progress` shows."""
    if is_terminal(sys.stdout, sys.stderr):
        console().print(inert(text), style="dim", soft_wrap=True)
    else:
        aside(text)


def spinning(text: str) -> str:
    return f"{_FRAMES[int(time.monotonic() * 8) % len(_FRAMES)]} {inert(text)}"


@contextmanager
def progress(describe: Callable[[], str]) -> Iterator[None]:
    """Show a spinner line under all that `answer` and `note` print, and remove it at the end."""
    if not is_terminal(sys.stdout, sys.stderr):
        yield
        return
    from rich.live import Live
    from rich.text import Text

    def line() -> Text:
        return Text(spinning(describe()), "cyan", no_wrap=True, overflow="ellipsis")

    with Live(console=console(), get_renderable=line, transient=True, refresh_per_second=8):
        yield
