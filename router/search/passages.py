"""Cuts a step, trigger or message into the passages that are worth finding."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from nightdesk.router.search import originals
from nightdesk.router.search.originals import Original
from nightdesk.shared.base import terms
from nightdesk.shared.base.text import EventKind
from nightdesk.shared.db.schema import Passage, Step, Trigger
from nightdesk.shared.domain.history import recalled
from nightdesk.shared.model.replies import calls_of

TALK = ("trigger", "message")  # the kinds of passage that are not of steps
_RESULT_STARTS = (recalled.START, '{"recall": ')  # of recall's own results, wherever they turn up

_CHARS = 500
_OVERLAP = 50
# Lines that code repeats in batch after batch, or copies from what is indexed in its own right.
_CONTEXT: set[EventKind] = {"clock", "session", "forwarded", "machine", "repositories", "schedule"}
_CONTEXT |= {"workspace", "earlier", "memory", "skills", "conventions", "readers", "workers", "said"}
_MEMORY_TOOLS = ("recall", "remember", "forget")
_IDS = {"kind", "trigger", "triggers", "thread", "sender", "role", "job", "state", "session", "outcome"}
_IDS |= {"at", "room", "mode", "follows"}


def of(row: Original) -> Iterator[tuple[Passage, list[str]]]:
    """Yield the row's passages, each with its search terms."""
    kind = row.type if isinstance(row, Step) else "trigger" if isinstance(row, Trigger) else "message"
    common = {"space": row.space, "origin": row.ref, "kind": kind, "place": originals.place_of(row)}
    for by, text in _texts(row):
        for piece in _pieces(text):
            if found := terms.of_text(piece):
                shape = hashlib.sha256(" ".join(numberless(found)).encode()).hexdigest()[:16]
                yield Passage(**common, by=by, text=piece, shape=shape, created_at=row.created_at), found


def numberless(found: list[str]) -> list[str]:
    return [term if term.isalpha() or not re.search("[0-9]", term) else "0" for term in found]


def _texts(row: Original) -> Iterator[tuple[str, str]]:
    """Yield the row's texts with their authors. JSON is parsed, or an escaped line break would join the next word."""
    by = originals.author_of(row)
    if not isinstance(row, Step):
        yield by, originals.text_of(row)
    elif row.type == "events":
        for line in row.content.split("\n"):
            event = _object(line)
            kind, is_recalled = str(event.get("kind")), str(event.get("output")).startswith(_RESULT_STARTS)
            if not (kind in _CONTEXT or kind.startswith("unlisted_") or is_recalled):
                yield originals.speaker(event) if "sender" in event else str(event.get("kind", by)), _plain(line)
    elif row.type == "reply":
        yield by, row.content
        yield from ((by, _plain(call.arguments)) for call in calls_of(row.data) if call.name not in _MEMORY_TOOLS)
    elif row.type != "result" or row.source not in _MEMORY_TOOLS:
        yield by, _plain(row.content) if row.content.startswith('{"kind": ') else row.content


def _object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _plain(text: str) -> str:
    event = _object(text)
    values = [value for key, value in event.items() if key not in _IDS]
    worded = [each for each in values if isinstance(each, str | list | dict)]
    return "\n".join(v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in worded) if event else text


def _pieces(text: str) -> Iterator[str]:
    """Cut the text at line ends, else at sentence ends, else between words. Where there are none, pieces overlap."""
    start = 0
    while len(text) - start > _CHARS:
        cuts = (text.rfind(mark, start + _CHARS // 3, start + _CHARS) for mark in ("\n", ". ", "。", " "))
        cut = next((cut + 1 for cut in cuts if cut > 0), None)
        yield text[start : cut or start + _CHARS].strip()
        start = cut or start + _CHARS - _OVERLAP
    yield text[start:].strip()
