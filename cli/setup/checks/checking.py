"""Runs checks side by side, each with a time limit, and words what they find. For `doctor` and `init`."""

import asyncio
import logging
import os
import re
import shutil
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import iscoroutinefunction
from textwrap import fill, indent
from typing import Any, Literal, ParamSpec

import click

from nightdesk.cli.terminal import inert
from nightdesk.daemon.system import in_thread
from nightdesk.shared.base import logs, outbound
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import headline
from nightdesk.shared.settings.main import Settings

P = ParamSpec("P")
State = Literal["ok", "warning", "fault"]

_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}
_SECRET_NAME = re.compile("(key|secret|token|password|authorization)$", re.IGNORECASE)
_SHORTEST_SECRET = 6  # masking anything shorter would garble ordinary words
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")


@dataclass(frozen=True)
class Finding:
    check: str
    state: State
    detail: str
    remedy: str | None = None


@dataclass(frozen=True)
class Check:
    """One named check. The function that builds it does any slow imports, so they don't count against its timeout."""

    name: str
    run: Callable[[], Awaitable[str]]  # returns what it saw working
    remedy: str  # for a fault that brings none of its own


def check(name: str, remedy: str = "") -> Callable[[Callable[P, str | Awaitable[str]]], Callable[P, Check]]:
    """Decorate a function so that calling it gives a `Check` that runs it later, on a thread unless it is async."""

    def decorate(look: Callable[P, Any]) -> Callable[P, Check]:
        def prepare(*args: P.args, **kwargs: P.kwargs) -> Check:
            bound = partial(look, *args, **kwargs)
            return Check(name, bound if iscoroutinefunction(look) else partial(in_thread, bound), remedy)

        return prepare

    return decorate


class FaultError(Exception):
    def __init__(self, detail: str, remedy: str | None = None, *, state: State = "fault") -> None:
        super().__init__(detail)
        self.remedy = remedy
        self.state: State = state


async def run(checks: Iterable[Check], settings: Settings, seconds: float) -> list[Finding]:
    secrets = secrets_in(settings)

    def masked(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, "[secret]")
        lines = _URL_CREDENTIALS.sub("[secret]@", text).strip().splitlines()
        return "\n".join(headline(line, 500) for line in lines[:20])

    found = await asyncio.gather(*(_run(check, seconds) for check in checks))
    return [Finding(one.check, one.state, masked(one.detail), one.remedy and masked(one.remedy)) for one in found]


async def _run(check: Check, seconds: float) -> Finding:
    limit = asyncio.timeout(seconds)
    try:
        async with limit:
            return Finding(check.name, "ok", await check.run())
    except FaultError as error:
        return Finding(check.name, error.state, str(error), error.remedy or check.remedy)
    except Exception as error:  # one check's failure, of whatever kind, must not hide the others
        if limit.expired():
            remedy = f"{check.remedy} If it is only slow, pass a longer --timeout."
            return Finding(check.name, "fault", f"No answer in {seconds:g} s.", remedy)
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        detail = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        return Finding(check.name, "fault", detail, check.remedy)


def secrets_in(settings: Settings) -> list[str]:
    """Return the values to mask: the settings' secrets, and model options and variables named like secrets."""
    found = [*logs.secrets_of(settings), *_named_like_secrets([settings.models.model_dump(), dict(os.environ)])]
    return sorted({each.strip() for each in found if len(each.strip()) >= _SHORTEST_SECRET}, key=len, reverse=True)


def _named_like_secrets(value: object, name: str = "") -> Iterator[str]:
    if isinstance(value, str) and _SECRET_NAME.search(name):
        yield from (value, value.removeprefix("Bearer "))
    elif isinstance(value, dict):
        for key, part in value.items():
            yield from _named_like_secrets(part, key)
    elif isinstance(value, list):
        for part in value:
            yield from _named_like_secrets(part)


def report(findings: list[Finding]) -> None:
    width = max((len(one.check) for one in findings), default=0) + 2
    room = max(shutil.get_terminal_size().columns - 9 - width, 30)
    for one in findings:
        lines = (one.detail + (f"\nRemedy: {one.remedy}" if one.remedy else "")).splitlines()
        if sys.stdout.isatty():
            lines = [fill(line, room, break_long_words=False, break_on_hyphens=False) for line in lines]
        text = indent("\n".join(lines), " " * (9 + width)).lstrip()
        click.echo(click.style(f"{one.state:<9}", fg=_COLOURS[one.state]) + inert(f"{one.check:<{width}}{text}"))


def any_fault(findings: list[Finding]) -> bool:
    return any(one.state == "fault" for one in findings)


@contextmanager
def run_then_exit() -> Iterator[asyncio.Runner]:
    """Yield an event loop for checks, and then end the process: with 1 if the block raised `SystemExit(1)`.

    A library's thread may still be waiting for a server that its check gave up on, and Python would wait for it.
    """
    logging.disable()  # libraries log addresses, and some addresses hold a token
    status = 0
    try:
        outbound.prepare()
        yield asyncio.Runner()
    except SystemExit as end:
        status = int(bool(end.code))
    except UserError as error:
        click.echo(inert(f"nightdesk: {error}"), err=True)
        status = 1
    except (KeyboardInterrupt, click.Abort):
        click.echo("\nStopped.", err=True)
        status = 130
    sys.stdout.flush()
    os._exit(status)
