"""The text that `recall` answers with, and reading it back, so that withholding and a purge can take one result out.

    Recall results: 1 for "ferry".
    [t41] member ana, in deploys, 2031-05-06 09:00 UTC
    > The ferry leaves at nine.

Every line of stored text is quoted, and a name that is not a plain word is a JSON string. So nothing that was stored
can pose as another result, or as an event line.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from nightdesk.shared.base.text import QUOTE, Event, clean, json_line

START = "Recall results: "

_BREAK = "\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]"  # all that anything takes for the end of a line
_PLAIN = r"[\w#@./:+-]+(?: [\w#@./:+-]+)?"
_HEAD = re.compile(rf'\[([a-z]+[0-9]+)\] ({_PLAIN}|"(?:[^"\\]|\\.)*"), (.*)')


def result(ref: str, by: str, about: Iterable[str], text: str) -> Event:
    """Return one result. Any name in `about` must have been through `name`."""
    return {"id": ref, "by": by, "about": ", ".join(about), "text": text}


def note(line: str) -> Event:
    return {"note": line}


def name(text: str) -> str:
    return text if re.fullmatch(_PLAIN, text) else literal(text)


def when(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M} UTC"


def literal(text: str) -> str:
    return json_line({"": text})[5:-1]


def written(parts: Iterable[Event]) -> str:
    """Return the text for these notes and results. The first part is a note."""
    lines = []
    for part in parts:
        if "id" in part:
            lines.append(f"[{part['id']}] {name(str(part.get('by')))}, {part.get('about')}")
        elif "text" not in part:
            lines.append(str(part.get("note", "[purged]")))
        if "text" in part:
            lines.append(QUOTE + re.sub(_BREAK, lambda found: found[0] + QUOTE, str(part["text"])))
    return clean(START + "\n".join(lines))


def parts(text: str) -> list[dict[str, Any]] | None:
    """Return what `written` made this text of, or None if it is another text."""
    if not text.startswith(START):
        return None
    found: list[dict[str, Any]] = []
    for block in re.split(f"\n(?!{QUOTE})", text.removeprefix(START)):
        line, _, quoted = block.partition("\n")
        part = {"note": line}
        if head := _HEAD.fullmatch(line):
            with suppress(ValueError):
                part = {"id": head[1], "by": json.loads(head[2]) if head[2][0] == '"' else head[2], "about": head[3]}
        found.append(part)
        if quoted:  # after a note, this is the end of a result whose middle was cut
            body = {"text": re.sub(f"({_BREAK}){QUOTE}", r"\1", quoted.removeprefix(QUOTE))}
            found[-1:] = [part | body] if "id" in part else [part, body]
    return found
