"""Helpers for alerts, generic events and reminders: triggers that a program sends, with nobody to be answered."""

import hashlib
import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from nightdesk.router.channels.base import UnreadableError
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import clip

MAX_NOTICE_CHARS = 8000

notice = partial(Incoming, space=spaces.TEAM, role="bot", addressed=False)


def json_object(payload: bytes) -> dict[str, Any]:
    try:
        body = json.loads(payload)
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"The body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise UnreadableError("The body must be a JSON object")
    return body


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def slug(text: str, limit: int = 60) -> str:
    """Return the text in a form fit for a thread's name, which people and models have to type."""
    return re.sub(r"[^\w.]+", "-", text)[:limit].strip("-")


def field_lines(fields: Mapping[str, object], limit: int = 1000) -> list[str]:
    """Return a `name: value` line for each field that has a value, clipped to `limit` characters."""
    shown = {
        name: value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in fields.items()
        if value is not None
    }
    return [f"{name}: {clip(value, limit)}" for name, value in shown.items() if value]
