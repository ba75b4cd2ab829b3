"""Reads a tool call's arguments as the model meant them, where their form is off and their meaning is plain."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_NOTHING = ("", "null", "None")
_IDS = re.compile(r"\[?\s*[a-z]{1,3}[0-9]+([\s,]+[a-z]{1,3}[0-9]+)*\s*\]?")


def decode(arguments: str) -> Any:
    """Raises ValueError. Takes raw line breaks within strings, and JSON that was encoded twice."""
    value = json.loads(arguments, strict=False)
    return json.loads(value, strict=False) if isinstance(value, str) and value.lstrip().startswith("{") else value


def mend(arguments: Mapping[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """Whatever is still wrong is left for validation to name."""
    fields, required = schema["properties"], schema["required"]
    if len(arguments) == 1 and (key := next(iter(arguments))) in ("arguments", "parameters") and key not in fields:
        arguments = inner if isinstance(inner := _structure(arguments[key]), dict) else arguments
    return {
        key: _as_meant(value, fields.get(key, {}))
        for key, value in arguments.items()
        if key in required or not (value is None or value in _NOTHING)
    }


def _as_meant(value: Any, field: Mapping[str, Any]) -> Any:
    kind = field.get("type")
    if kind in ("array", "object"):
        value = _structure(value)
    if kind == "array" and isinstance(value, str):
        return re.findall(r"\w+", value) if _IDS.fullmatch(value.strip()) else [value]
    if kind == "string" and isinstance(value, list) and len(value) == 1 and _IDS.fullmatch(str(value[0])):
        return value[0]
    if isinstance(value, str) and value.strip().lower() in field.get("enum", ()):
        return value.strip().lower()
    return value


def _structure(value: Any) -> Any:
    """A list or object that was sent as a string, in JSON or as Python writes it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
    return value
