"""Errors that are meant for a person."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

# Plain words for pydantic's errors, by the start of their type. The first that fits counts.
_PLAIN = {
    "missing": "is missing",
    "string_too_long": "must have at most {max_length:,} characters",
    "string_too_short": "must have at least {min_length:,} characters",
    "string_pattern": "does not have the right form",
    "string_unicode": "has a character that is not valid",
    "string": "must be text",
    "too_long": "must have at most {max_length:,} entries",
    "too_short": "must have at least {min_length:,} entries",
    "greater_than_equal": "must be at least {ge}",
    "greater_than": "must be more than {gt}",
    "less_than_equal": "must be at most {le}",
    "less_than": "must be less than {lt}",
    "literal": "must be {expected}",
    "enum": "must be {expected}",
    "bool": "must be true or false",
    "int": "must be a whole number",
    "float": "must be a number",
    "finite": "must be a finite number",
    "list": "must be a list",
    "tuple": "must be a list",
    "dict": "must be an object with named fields",
    "model": "must be an object with named fields",
    "date": "must be a date and time, such as 2031-05-06T09:00:00Z",
    "timezone": "must say its time zone, as in 2031-05-06T09:00:00Z",
    "url": "must be an address that starts with https:// or http://",
}
_TYPE_NAME = re.compile(r"[\w-]+\[.*\]")  # pydantic names the members of a union among the fields


class UserError(Exception):
    """Something the user can put right. The message is one line that names the cause and the remedy."""


def describe_invalid(errors: Iterable[Mapping[str, Any]], unknown: str) -> str:
    """Put pydantic's errors on one line, without the offending values, which may be huge or secret."""
    parts = []
    for error in list(errors)[:5]:
        where = ".".join(name for part in error["loc"] if not _TYPE_NAME.fullmatch(name := str(part)[:80]))
        what = unknown if error["type"] == "extra_forbidden" else in_plain_words(error)
        parts.append(f"{where}: {what}" if where else what)
    return "; ".join(parts)


def in_plain_words(error: Mapping[str, Any]) -> str:
    """Say what one of pydantic's errors asks of a value, as in "must be text". Our own validators' words stay."""
    kind, limits = error["type"], error.get("ctx", {})
    if kind.endswith("too_short") and limits["min_length"] == 1:
        return "must not be empty"
    if words := next((words for start, words in _PLAIN.items() if kind.startswith(start)), None):
        whole = {name: int(limit) for name, limit in limits.items() if isinstance(limit, float) and limit.is_integer()}
        return words.format_map({**limits, **whole})
    return re.sub(r"^\w+ should\b", "must", re.sub("^(Value error|Assertion failed), ", "", error["msg"]))


class ServiceJobError(Exception):
    """The service job failed for good. The message becomes its result, and a model is given the `advice` too."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(cause)
        self.advice = advice
