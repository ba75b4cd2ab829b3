"""Errors that are meant for a person."""

from collections.abc import Iterable, Mapping
from typing import Any


class UserError(Exception):
    """Something the user can put right. The message is one line that names the cause and the remedy."""


def describe_invalid(errors: Iterable[Mapping[str, Any]], unknown: str) -> str:
    """Put pydantic's errors on one line, without the offending values, which may be huge or secret."""
    parts = []
    for error in list(errors)[:5]:
        where = ".".join(str(part)[:80] for part in error["loc"])
        what = unknown if error["type"] == "extra_forbidden" else error["msg"].removeprefix("Value error, ")
        parts.append(f"{where}: {what}" if where else what)
    return "; ".join(parts)


class ServiceJobError(Exception):
    """The service job failed for good. The message becomes its result, which the model reads."""
