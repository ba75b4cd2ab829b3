"""Finds a message's words where a model repeated them: in a brief, a command or an answer. Pure.

A paraphrase is not found.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nightdesk.shared.base.text import json_lines
from nightdesk.shared.domain.history import recalled

_RUN = 5  # words in a row. Fewer are often the same by chance
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # scripts in which each character has to count as a word
_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
_TOKEN = re.compile(r"[A-Za-z0-9][!#$%&*+.0-9?@A-Z^_a-z~-]{4,198}[A-Za-z0-9]")
_CODE = re.compile(r"(?=.*[0-9])(?=.*[A-Za-z])|[0-9]{6}|.*[!#$%&*?@^~]")  # such as hunter2, or an address
_KEY = re.compile(r"(?=.{16})(?=.*[0-9])(?=.*[A-Za-z])[\w+-]+$")
_LABELLED = re.compile(
    r"(?:pass(?:word|wd|phrase|code)|\bpwd?|\bpin|secret|token|key)\b[^\n:=]{0,30}?(?:\bis\b:?|[:=])"
    r"[ \t]*[`'\"*]*([^\s`'\"]{3,200}[^\s`'\"*.,;)])",
    re.IGNORECASE,
)
# Fields that code reads, or that name things. The rest is prose.
NAMES = {"kind", "type", "state", "outcome", "thread", "threads", "sender", "from", "to", "requester", "machine"}
_NAMES_AND_IDS = NAMES | {"trigger", "triggers", "session", "job", "id", "images", "files", "memory", "steps"}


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
        return rewrite(value, self._from_text, self._from_object)

    def _from_object(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {key: item if key in _NAMES_AND_IDS else self.remove(item) for key, item in fields.items()}

    def _from_text(self, text: str) -> str:
        if text.strip() in self._whole:
            return self.mark
        spans = [token.span() for token in _TOKEN.finditer(text) if token[0] in self._tokens] if self._tokens else []
        for phrase in self._phrases:
            spans += [found.span() for found in re.finditer(re.escape(phrase), text)] if phrase in text else []
        if self._runs and not self._runs.isdisjoint(_runs(text)):
            spans += [span for run, span in located_runs(text, _WORD) if run in self._runs]
        return cut(text, spans, self.mark)


def rewrite(value: Any, of_text: Callable[[str], str], of_object: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Return a text or JSON value with each text and object rewritten. A text that holds JSON is rewritten as JSON."""
    if isinstance(value, list):
        return [rewrite(item, of_text, of_object) for item in value]
    if isinstance(value, dict):
        return of_object(value)
    if not isinstance(value, str):
        return value
    if (events := objects(value)) is None:
        return of_text(value)
    kept = list(map(of_object, events))
    return value if kept == events else like(value, kept)


def like(text: str, events: list[dict[str, Any]]) -> str:
    """Write events in the form of the text that `objects` read them from."""
    return recalled.written(events) if text.startswith(recalled.START) else json_lines(events)


def cut(text: str, spans: Iterable[tuple[int, int]], mark: str) -> str:
    """Return the text with the mark in place of each span. Spans that touch or overlap share one mark."""
    parts, done = list[str](), 0
    for start, end in sorted(spans):
        if start > done or not parts:
            parts += [text[done:start], mark]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def objects(text: str) -> list[dict[str, Any]] | None:
    """Parse a text that is one JSON object, or one on each line, or what `recall` wrote. Return None for any other."""
    for lines in (text.split("\n"), [text]) if text.startswith("{") else ():
        try:
            found = list(map(json.loads, lines))
        except (ValueError, RecursionError):
            continue
        return found if all(isinstance(each, dict) for each in found) else None
    return recalled.parts(text)


def located_runs(text: str, word: re.Pattern[str]) -> Iterator[tuple[tuple[str, ...], tuple[int, int]]]:
    """Yield each run of words in the text, with its span."""
    words = list(word.finditer(text))
    for run, first, last in zip(_runs(text, word), words, words[_RUN - 1 :], strict=False):
        yield run, (first.start(), last.end())


def _runs(text: str, word: re.Pattern[str] = _WORD) -> list[tuple[str, ...]]:
    words = list(map(str.casefold, word.findall(text)))
    return list(zip(*(words[at:] for at in range(_RUN)), strict=False))
