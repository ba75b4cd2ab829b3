"""Files that people write: reading them, and saying on which line something is wrong, and why."""

import codecs
import re
import tomllib
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nightdesk.shared.base.errors import UserError, in_plain_words

Keys = Sequence[str | int]

MOST_FAULTS = 5  # that are named at once
_CURLY = "\u2018\u2019\u201c\u201d\u201e\xab\xbb"
_UNSEEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\xa0\xad\u2000-\u200b\u2028\u2029\u202f\u2060\ufeff\ufffd]")
_TOKEN = re.compile(r'''(?s)"""(?:\\.|.)*?"{3,5}|\'\'\'.*?'{3,5}|"(?:\\.|[^"])*"|'[^']*'|#[^\n]*|[\[\]{}\n]''')
_PLAIN = {
    "list_type": "must be a list, in square brackets",
    "tuple_type": "must be a list, in square brackets",
    "dict_type": "must be a table",
    "model_type": "must be a table",
    "string_type": "must be text, in quotes",
}


def encoding_fault(name: object, content: bytes) -> str | None:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return f"{name}, line 1: this is UTF-16, not UTF-8; save the file as UTF-8"
    try:
        content.decode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        return f"{name}, line {line}: this is not UTF-8 text; save the file as UTF-8"
    return None


def unseen(text: str) -> str | None:
    """Describe the first invisible character in the text, or return None."""
    if not (found := _UNSEEN.search(text)):
        return None
    if found[0] == "\ufffd":
        return "it has a character that was lost when the file was saved; type it again"
    if found[0] < "\xa0":
        return f"it has the control character U+{ord(found[0]):04X}; to keep a backslash, use 'single quotes'"
    return f"it has a {unicodedata.name(found[0]).lower()} (U+{ord(found[0]):04X}); delete it, or type a plain space"


def mistyped(text: str) -> str | None:
    """Describe what a word processor or a web page has put in the place of plain syntax, or return None."""
    return 'it has curly quotes; type straight ones (")' if set(text) & set(_CURLY) else unseen(text)


def odd_value(text: str) -> str | None:
    if len(text) > 1 and text[0] in _CURLY and text[-1] in _CURLY:
        return "it has curly quotes inside the straight ones; delete them"
    return unseen(text)


class Toml:
    def __init__(self, name: object, text: str) -> None:
        self.name, self._text = name, re.sub("\r\n?", "\n", text.removeprefix("\ufeff"))
        try:
            self.values = tomllib.loads(self._text)
        except tomllib.TOMLDecodeError as error:
            raise UserError(self._syntax_fault(str(error))) from None
        except (ValueError, RecursionError):
            raise UserError(f"{name} is not valid TOML: a value is too long, or nested too deeply") from None

    def fault(self, keys: Keys, cause: str) -> str:
        return f"{self.name}: {dotted(keys)}: {cause} (at line {self._line(keys)})"

    def faults(self, errors: Iterable[Mapping[str, Any]], unknown: str) -> str:
        return "; ".join(self.fault(error["loc"], cause_of(error, unknown)) for error in list(errors)[:MOST_FAULTS])

    def _syntax_fault(self, said: str) -> str:
        """Explain a syntax error without quoting its line, which may hold a secret."""
        lines = self._text.split("\n")
        place = re.search(r" \(at (?:line (\d+), column (\d+)|end of document)\)$", said)
        number = int(place[1]) if place and place[1] else self._text.rstrip().count("\n") + 1
        cause = said[: place.start()] if place else said
        line = lines[number - 1]
        at = int(place[2]) - 1 if place and place[2] else len(line)
        if "\\" in line and re.match("Unescaped|Invalid hex|Escaped character", cause):
            cause = "a backslash in double quotes starts an escape; put the value in 'single quotes'"
        elif hint := mistyped(line[at : at + 1]) or mistyped(re.sub(r""""[^"]*"|'[^']*'|#.*""", "", line)):
            cause = hint
        elif not (odd := line[at : at + 1]).isascii():
            cause = f"it has the character U+{ord(odd):04X} ({odd}), which may stand only inside quotes"
        elif odd == "#" and line.lstrip().startswith("["):
            cause = 'a name with # needs quotes, as in [slack.rooms."#incidents"]'
        advice = ". Text needs quotes, and true and false are lower case" if cause == "Invalid value" else ""
        return f"{self.name} is not valid TOML: {cause} (at line {number}){advice}"

    def _line(self, keys: Keys) -> int:
        """Return the line of `keys`. tomllib keeps no places, so find the shortest start of the file that has them."""
        cuts: list[tuple[int, str]] = []  # each line's end, and the brackets that are open there
        closing = ""
        for token in _TOKEN.finditer(self._text + "\n"):
            if token[0] == "\n":
                cuts.append((token.start(), closing))
            elif token[0] in ("[", "{"):
                closing = ("]" if token[0] == "[" else "}") + closing[:100]
            elif token[0] in ("]", "}"):
                closing = closing[1:]

        def depth(cut: tuple[int, str]) -> int:
            try:
                return _depth(tomllib.loads(f"{self._text[: cut[0]]}\n{cut[1]}"), keys)
            except tomllib.TOMLDecodeError:
                return len(keys)

        found = bisect_left(cuts, _depth(self.values, keys), key=depth)
        return self._text.count("\n", 0, cuts[found - 1][0] + 1) + 1 if found else 1


def _depth(value: Any, keys: Keys) -> int:
    for depth, key in enumerate(keys):
        try:
            value = value[key]
        except (LookupError, TypeError):
            return depth
    return len(keys)


def dotted(keys: Keys) -> str:
    return ".".join(" ".join(str(key)[:80].split()) for key in keys if key != "[key]")


def cause_of(error: Mapping[str, Any], unknown: str) -> str:
    """Put one of pydantic's errors in plain words, without the value, which may be secret."""
    given, kind = error.get("input"), error["type"]
    if kind == "extra_forbidden":
        return f"{unknown}: {odd}" if (odd := mistyped(str(error["loc"][-1]))) else unknown
    if isinstance(given, str) and kind not in _PLAIN and (odd := odd_value(given)):
        return odd
    if kind in ("list_type", "tuple_type") and isinstance(given, dict) and len(error["loc"]) == 1:
        return f"each entry needs double brackets, as in [[{dotted(error['loc'])}]]"
    return _PLAIN.get(kind) or in_plain_words(error)
