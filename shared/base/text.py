"""Text that any database and any model provider will take."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Literal, get_args

Event = Mapping[str, object]  # one line of what a model reads
# The kinds of event that code makes. A trigger's event has the trigger's own kind.
_Setting = Literal["brief", "workspace", "conventions", "skills", "pull_request", "fork", "earlier", "unlisted_earlier"]
_News = Literal["steer", "job", "child", "approval", "read", "image", "alerts"]
_Overview = Literal["clock", "readers", "workers", "repositories", "machine", "schedule", "session", "forwarded"]
_Others = Literal["agents"]
_Remembered = Literal["memory", "fact", "preference", "goal", "summary", "omitted", "purged"]
_ForJudge = Literal["said", "step", "running", "status"]
EventKind = _Setting | _News | _Overview | _Others | _Remembered | _ForJudge
OVERVIEW: tuple[EventKind, ...] = get_args(Literal[_Overview, _Others])  # what the Router is told anew with its batches

QUOTE = "> "  # begins each line of a stored text that a model is shown outside JSON

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")  # JSON leaves these bare, yet they read as line ends


def clean(text: str) -> str:
    """Replace NULs, which PostgreSQL refuses, and lone surrogates, which UTF-8 lacks, with U+FFFD."""
    return _UNSTORABLE.sub("\ufffd", text)


def clip(text: str, limit: int) -> str:
    """Return the text, or only its head and tail if it is longer than `limit` characters."""
    if len(text) <= limit:
        return text
    cut = len(text) - limit // 3
    line = text.rfind("\n", 0, cut) + 1
    mark = QUOTE if line < cut and text.startswith(QUOTE, line) else ""  # the rest of a quoted line is still quoted
    return f"{text[: limit - limit // 3]}\n[... {len(text) - limit} characters left out ...]\n{mark}{text[cut:]}"


def headline(text: str, limit: int = 120) -> str:
    line = " ".join(text.split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def short(name: str, limit: int) -> str:
    """Return the name cut to at most `limit` characters, with a hash that keeps it unique."""
    name = clean(name)
    return name if len(name) <= limit else f"{name[: limit - 17]}~{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def json_line(event: Event) -> str:
    """Return the event as one line of JSON, so that no text inside it can pose as another event."""
    line = clean(json.dumps(event, ensure_ascii=False))
    return _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", line)


def json_lines(events: Iterable[Event]) -> str:
    return "\n".join(map(json_line, events))


def new_event(kind: EventKind, /, **fields: object) -> dict[str, object]:
    """Return an event with its fields in the order given. Prompts are cached by their bytes, so keep that order."""
    return {"kind": kind, **fields}


def optional(**fields: object) -> dict[str, object]:
    """Return those of the fields that are not empty, false or None."""
    return {name: value for name, value in fields.items() if value}


def steer_event(sender: str, text: str) -> Event:
    return new_event("steer", **{"from": sender}, text=text)


def tokens(text: str) -> int:
    """Estimate a text's tokens cheaply, erring high for prose and code. If a provider counts more, we rebuild."""
    return len(text.encode()) * 2 // 7 + 1


def quoted(text: str) -> str:
    """Return the text as a Markdown code block, so that nothing in it becomes a link or a mention."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{text}\n{fence}"
