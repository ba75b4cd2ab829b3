"""Helpers for turning what arrives into triggers: checking a secret, reading JSON, and making keys, names and text."""

import base64
import hashlib
import hmac
import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from pydantic import SecretStr

from nightdesk.router.channels.base import UnreadableError
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import clip, headline

MAX_NOTICE_CHARS = 8000

# Makes a feed's trigger: a program sent it, and nobody is there to be answered.
notice = partial(Incoming, space=spaces.TEAM, role="bot", addressed=False)


def has_secret(headers: Mapping[str, str], secret: SecretStr | None) -> bool:
    """Return whether the request has the secret as a bearer token or as any user's password (`user:secret@` URLs)."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    given = credentials.strip().encode()
    try:
        given = base64.b64decode(given).partition(b":")[2] if scheme.lower() == "basic" else given
    except ValueError:
        return False
    if not secret or scheme.lower() not in ("basic", "bearer"):
        return False
    return hmac.compare_digest(given, secret.get_secret_value().encode())


def json_value(payload: bytes) -> Any:
    try:
        return json.loads(payload)
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"The body is not JSON: {error}") from None


def json_object(payload: bytes) -> dict[str, Any]:
    if not isinstance(body := json_value(payload), dict):
        raise UnreadableError("The body must be a JSON object")
    return body


def json_digest(value: object, length: int) -> str:
    """Return a hash for a trigger's key. Keys are stored, so a channel must never change its `length`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def digest(*parts: object) -> str:
    return json_digest(parts, 32)


def slug(text: str, limit: int = 60) -> str:
    """Return the text in a form fit for a thread's name, which people and models have to type."""
    return re.sub(r"[^\w.]+", "-", text)[:limit].strip("-")


def thread_name(text: str) -> str:
    """Return the text as a thread's name. A shortened name gets a hash, so names that begin alike stay apart."""
    return text if text == headline(text) else f"{headline(text)}-{digest(text)[:6]}"


def field_lines(fields: Mapping[str, object], limit: int = 1000) -> list[str]:
    """Return a `name: value` line for each field that has a value, clipped to `limit` characters."""
    shown = {
        name: value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in fields.items()
        if value is not None
    }
    return [f"{name}: {clip(value, limit)}" for name, value in shown.items() if value]
