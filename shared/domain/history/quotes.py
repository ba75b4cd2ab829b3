"""Finds a message's words where a model repeated them: in a brief, a command or an answer. Pure.

A paraphrase is not found.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from nightdesk.shared.base.text import json_line

_RUN = 5  # words in a row. Fewer are often the same by chance
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # scripts in which each character has to count as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_TOKEN = re.compile(r"[A-Za-z0-9][!#$%&*+.0-9?@A-Z^_a-z~-]{4,198}[A-Za-z0-9]")
_CODE = re.compile(r"(?=.*[0-9])(?=.*[A-Za-z])|[0-9]{6}|.*[!#$%&*?@^~]")  # such as hunter2, or an address
_KEY = re.compile(r"(?=.{16})(?=.*[0-9])(?=.*[A-Za-z])[\w+-]+$")
_LABELLED = re.compile(
    r"(?:pass(?:word|wd|phrase|code)|\bpwd?|\bpin|secret|token|key)\b[^\n:=]{0,30}?(?:\bis\b:?|[:=])"
    r"[ \t]*[`'\"*]*([^\s`'\"]{3,200}[^\s`'\"*.,;)])",
    re.IGNORECASE,
)
# Fields that code reads, or that name things. The rest is prose.
_NAMES = {"kind", "type", "state", "outcome", "thread", "threads", "sender", "from", "to", "requester", "machine"}
_NAMES |= {"trigger", "triggers", "session", "job", "id", "images", "files", "memory", "steps"}


class Quotes:
    """Runs of words, and codes such as passwords, that are in `texts` and in none of `others`."""

    def __init__(self, mark: str, texts: Iterable[str], others: Iterable[str] = (), *, secrets: bool = False) -> None:
        """Collect what to look for. With `secrets`, only what is labelled as a secret or looks like a key."""
        self.mark, texts, others = mark, [text.strip() for text in texts], list(others)
        codes = {code for text in texts for code in _LABELLED.findall(text) if len(code) > 5 or not code.isalpha()}
        codes |= {code for text in texts for code in _TOKEN.findall(text) if (_KEY if secrets else _CODE).match(code)}
        self._whole, self._runs = set[str](), set[tuple[str, ...]]()
        if not secrets:
            self._whole = {text for text in texts if text and text not in others}
            codes |= {text for text in self._whole if len(text) >= 8 and len(_WORD.findall(text)) < _RUN}
            self._runs = {run for text in texts for run in _runs(text)}
            self._runs.difference_update(*map(_runs, others))
        said = "\n".join(others)
        tokens = {code for code in codes if _TOKEN.fullmatch(code)}
        self._tokens = tokens.difference(_TOKEN.findall(said))
        self._phrases = [code for code in sorted(codes, key=len)[-200:] if code not in said]

    def __bool__(self) -> bool:
        return bool(self._whole or self._runs or self._tokens or self._phrases)

    def remove(self, value: Any) -> Any:
        """Return a text or JSON value with the quotations replaced by the mark. JSON stays JSON."""
        if isinstance(value, list):
            return list(map(self.remove, value))
        if isinstance(value, dict):
            return {key: item if key in _NAMES else self.remove(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        if (events := objects(value)) is None:
            return self._cut(value)
        kept = self.remove(events)
        return value if kept == events else "\n".join(map(json_line, kept))

    def _cut(self, text: str) -> str:
        if text.strip() in self._whole:
            return self.mark
        parts, done = list[str](), 0
        for start, end in sorted(self._spans(text)):
            if start > done or not parts:
                parts += [text[done:start], self.mark]
            done = max(done, end)
        return "".join([*parts, text[done:]])

    def _spans(self, text: str) -> list[tuple[int, int]]:
        spans = [token.span() for token in _TOKEN.finditer(text) if token[0] in self._tokens] if self._tokens else []
        for phrase in self._phrases:
            spans += [found.span() for found in re.finditer(re.escape(phrase), text)] if phrase in text else []
        if self._runs and not self._runs.isdisjoint(runs := _runs(text)):
            words = list(_WORD.finditer(text))
            spans += [
                (words[at].start(), words[at + _RUN - 1].end()) for at, run in enumerate(runs) if run in self._runs
            ]
        return spans


def objects(text: str) -> list[dict[str, Any]] | None:
    """Parse a text that is one JSON object, or one on each line. Return None for any other text."""
    for lines in (text.split("\n"), [text]) if text.startswith("{") else ():
        try:
            found = list(map(json.loads, lines))
        except (ValueError, RecursionError):
            continue
        return found if all(isinstance(each, dict) for each in found) else None
    return None


def _runs(text: str) -> list[tuple[str, ...]]:
    words = list(map(str.casefold, _WORD.findall(text)))
    return list(zip(*(words[at:] for at in range(_RUN)), strict=False))
