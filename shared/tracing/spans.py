"""Spans, and the ids that tie them into a trace.

A request's work moves between processes and outlasts them, so no span is held open. A trigger or a session keeps its
ids in its row, as `TRACE-SPAN-PARENT` in hex. Whichever process sees a piece of work end reports it whole.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from nightdesk.shared.base import spaces
from nightdesk.shared.settings.main import Tracing

Value = str | int | float | Sequence[str]
_TRACEPARENT = re.compile("00-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-[0-9a-f]{2}")


@dataclass(frozen=True)
class Span:
    name: str
    ids: str
    began_at: float
    ended_at: float
    attributes: Mapping[str, Value | None]
    kind: Literal["INTERNAL", "CLIENT", "CONSUMER", "PRODUCER"] = "INTERNAL"
    error: str | None = None  # a word for the kind of failure, and never a message, which could quote anything
    links: Sequence[str] = ()


@dataclass(frozen=True)
class Scope:
    """What the model calls of the present task are for. They go under the first of `ids`, and link to the rest."""

    ids: Sequence[str | None] = ()
    space: str | None = None
    session: str | None = None


@dataclass
class _State:
    send: Callable[[Span], None] | None = None
    text_spaces: Sequence[str] = field(default_factory=list)


_state = _State()
scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


@contextmanager
def exported(settings: Tracing, process: str) -> Iterator[None]:
    """Send this process's spans while the block runs, if the settings say where."""
    if not settings.endpoint:
        yield
        return
    from nightdesk.shared.tracing.export import Exporter

    exporter = Exporter(settings, process)
    _state.send, _state.text_spaces = exporter.send, settings.text_spaces
    try:
        yield
    finally:
        _state.send = None
        exporter.close()


def is_on() -> bool:
    return _state.send is not None


def shows_text(space: str | None) -> bool:
    return space is not None and spaces.is_among(space, _state.text_spaces)


def under(parent: str | None) -> str | None:
    """Return the ids for a new span: under this one, or else in a new trace. None while tracing is off."""
    if not is_on():
        return None
    trace, span = parent.split("-")[:2] if parent else (secrets.token_hex(16), "")
    return f"{trace}-{secrets.token_hex(8)}-{span}"


def of_traceparent(header: str | None) -> str | None:
    """Return the ids of a caller's span. As W3C Trace Context asks, a header that can't be read is ignored."""
    found = _TRACEPARENT.fullmatch(header or "")
    return f"{found[1]}-{found[2]}-" if found else None


def send(span: Span) -> None:
    if _state.send:
        _state.send(span)
