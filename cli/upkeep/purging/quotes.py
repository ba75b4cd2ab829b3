"""Finds a person's words where nothing records that they are theirs: in a model's reply, a command, an answer."""

import re
from collections.abc import Callable, Iterator, Sequence
from hashlib import blake2b
from typing import Any

from nightdesk.shared.base.text import Event
from nightdesk.shared.db.schema.policy import PURGED
from nightdesk.shared.domain.history.quotes import NAMES, UNSPACED, cut, located_runs, rewrite

_WORD = re.compile(r"\w+")
_UNSPACED_RUN = re.compile(f"(?=([{UNSPACED}]{{15}}))")  # about as rare by chance as five words
_TOKEN = re.compile(r"\w[\w@.+-]{5,}\w")
_CODE = re.compile(r"(?=.{8})(?=.*[0-9]).*[^\W\d_]|.*\w@\w|.*[0-9]{7}")  # such as ab12-cd34, an address, a number


class Quotes:
    """A person's runs of words and codes. Each counts as theirs from when they wrote it, unless found in older text."""

    def __init__(self, literals: Sequence[str] = (), since: dict[int, float] | None = None) -> None:
        self.settled = False  # if so, an older text is passed over, and no longer shows that the words are not theirs
        self._since = {} if since is None else since
        spaced = (r"\s+".join(map(re.escape, literal.split())) for literal in literals)
        self._literal = re.compile("|".join(spaced), re.IGNORECASE) if literals else None

    def __bool__(self) -> bool:
        return bool(self._since or self._literal)

    def learn(self, text: str, when: float) -> None:
        for mark, _ in _marks(text):
            self._since[mark] = min(when, self._since.get(mark, when))

    def find(self, text: str, when: float) -> list[tuple[int, int]]:
        spans = [match.span() for match in self._literal.finditer(text)] if self._literal else []
        for mark, span in _marks(text) if self._since else ():
            if mark in self._since and when >= self._since[mark]:
                spans.append(span)
            elif mark in self._since and not self.settled:
                del self._since[mark]
        return spans

    def remove(self, value: Any, when: float, theirs: Callable[[Event], bool] = lambda event: False) -> Any:
        """Return a text or JSON value without their words. JSON stays JSON; an object that is `theirs` goes whole."""

        def from_object(fields: dict[str, Any]) -> dict[str, Any]:
            if theirs(fields):
                return {"kind": "purged"}
            return {
                key if self.remove(key, when) == key else PURGED: (
                    self._literally(item) if key in NAMES else self.remove(item, when, theirs)
                )
                for key, item in fields.items()
            }

        return rewrite(value, lambda text: cut(text, self.find(text, when), PURGED), from_object)

    def _literally(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._literally, value))
        return self._literal.sub(PURGED, value) if self._literal and isinstance(value, str) else value


def digest(text: str) -> int:
    """Return a hash that is the same in every process, as Python's own is not."""
    return int.from_bytes(blake2b(text.encode(errors="replace"), digest_size=8).digest())


def _marks(text: str) -> Iterator[tuple[int, tuple[int, int]]]:
    """Yield the hash and span of each run of words, and of each code, in the text."""
    for run, span in located_runs(text, _WORD):
        yield digest(" ".join(run)), span
    yield from ((digest(run[1]), run.span(1)) for run in _UNSPACED_RUN.finditer(text))
    for token in _TOKEN.finditer(text):
        if len(token[0]) <= 200 and _CODE.match(token[0]):
            yield digest(token[0].casefold()), token.span()
