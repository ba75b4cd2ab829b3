"""Reads a tool call's arguments as the model meant them, where their form is off and their meaning is plain."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_NOTHING = ("null", "None")
_FREE_TEXT = ("text", "query", "thread", "content", "old", "new")  # in which any word or number is meant as it is
_IDS = re.compile(r"""[\["'\s]*[a-z]{1,3}[0-9]+(["'\s,]+[a-z]{1,3}[0-9]+)*[\]"'\s]*""")
_FENCE = re.compile(r"\A```\w*\s|```\Z")


def decode(arguments: str) -> Any:
    """Parse arguments or raise ValueError. Accepts raw line breaks, Python's spelling, and JSON encoded twice."""
    value = _structure(_FENCE.sub("", arguments))
    return _structure(json.loads(arguments, strict=False)) if isinstance(value, str) else value


def mend(arguments: Mapping[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments with their form corrected to fit the schema. What is still wrong is left to validation."""
    fields, required = schema["properties"], schema["required"]
    if len(arguments) == 1 and (key := next(iter(arguments))) in ("arguments", "parameters") and key not in fields:
        arguments = inner if isinstance(inner := _structure(arguments[key]), dict) else arguments
    return {
        key: _as_text(value) if key in _FREE_TEXT else _as_meant(value, fields.get(key, {}))
        for key, value in arguments.items()
        if key in required or not (value in (None, "") or (value in _NOTHING and key not in _FREE_TEXT))
    }


def _as_text(value: Any) -> Any:
    """Return the value as text. A server that parses a model's calls may have decoded a file's JSON, or a number."""
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2)


def _as_meant(value: Any, field: Mapping[str, Any]) -> Any:
    kind = field.get("type")
    if kind in ("array", "object"):
        value = _structure(value)
    if kind == "array" and isinstance(value, str | list):
        items = [value] if isinstance(value, str) else value
        return [each for item in items for each in (re.findall(r"\w+", item) if _holds_ids(item) else [item])]
    if kind == "string" and isinstance(value, list) and len(value) == 1 and _holds_ids(value[0]):
        return value[0]
    if isinstance(value, str) and value.strip().lower() in field.get("enum", ()):
        return value.strip().lower()
    return value


def _holds_ids(value: Any) -> bool:
    return isinstance(value, str) and bool(_IDS.fullmatch(value))


def _structure(value: Any) -> Any:
    """Decode a list or object that was sent as a string, in JSON or as Python writes it. Leave anything else alone."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
    return value
