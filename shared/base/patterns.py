"""People's regular expressions, searched under a time limit.

They are written for Python's `re`, which can't be interrupted. The `regex` library can, and reads them alike.
"""

import re
import threading
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import regex
from cachetools import LRUCache, cached

MAX_SIZE = 300_000
# An escape, or a brace that is no count. `regex` would take the braces of /users/{id} for a fuzzy match.
_BRACE = re.compile(r"(?s)(\\N\{[^}]*\}|\\.)|\{(?!\d*,?\d*\})")


def parse(text: str) -> re.Pattern[str]:
    """Compile a pattern or raise ValueError. A backspace is read as \\b, which TOML's double quotes turn into one."""
    text = text.replace("\b", r"\b")
    try:
        pattern = re.compile(text)
        _compile(re.sub(r"\{\d+(?=,?\d*\})", "{0", text))  # without its counts, which are yet to be checked
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        hint = ". For any text, write .* and not *" if text.startswith("*") else ""
        raise ValueError(f"must be a valid regular expression: {error}{hint}") from None
    if size(pattern) > MAX_SIZE:
        raise ValueError("its counts of repeats are too large")
    return pattern


def size(pattern: re.Pattern[str]) -> int:
    """Return the pattern's size with each repeat written out, as `regex` does in memory."""

    def of(node: Any) -> int:
        if isinstance(node, tuple) and node and getattr(node[0], "name", "").endswith("_REPEAT"):
            least, _, repeated = node[1]
            return int(least + 1) * of(repeated)
        return max(1, sum(map(of, node))) if isinstance(node, tuple | list | _parser.SubPattern) else 0

    return of(_parser.parse(pattern.pattern))


def found(pattern: re.Pattern[str], text: str, seconds: float) -> bool:
    """Return whether the pattern occurs, or raise TimeoutError. Other threads wait, as the limit counts their time."""
    return _compiled(pattern)[0].search(text, timeout=seconds, concurrent=False) is not None


@cached(LRUCache(4 * MAX_SIZE, getsizeof=lambda entry: entry[1]), lock=threading.Lock())
def _compiled(pattern: re.Pattern[str]) -> tuple[Any, int]:
    return _compile(pattern.pattern), size(pattern)


def _compile(text: str) -> Any:
    return regex.compile(_BRACE.sub(lambda brace: brace[1] or r"\{", text), regex.VERSION0, cache_pattern=False)
