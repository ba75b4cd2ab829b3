"""Reads the daemon's small TOML files, and says on which line one is wrong."""

import re
import tomllib
import unicodedata
from typing import Any

_CURLY = re.compile("[\u2018\u2019\u201c\u201d\u201e\xab\xbb]")
_UNSEEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\xa0\xad\u2000-\u200b\u2028\u2029\u202f\u2060\ufeff]")


class TomlFile:
    """A parsed TOML file. Every fault is a ValueError whose message starts with the line number."""

    def __init__(self, content: bytes) -> None:
        try:
            self._text = re.sub("\r\n?", "\n", content.decode("utf-8-sig"))
            self.values: dict[str, Any] = tomllib.loads(self._text)
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise ValueError(f"line {line}: this is not UTF-8 text; save the file as UTF-8") from None
        except tomllib.TOMLDecodeError as error:
            raise self._syntax_fault(str(error)) from None

    def fault(self, key: str, cause: str, item: str = "") -> ValueError:
        """Return an error that names the line of this key, or of this item in its list."""
        named = re.search(rf"""(?m)^[ \t\[]*["']?{re.escape(key)}["']?[ \t]*[=.\]]""", self._text)
        start = named.start() if named else 0
        listed = re.compile(rf"""["']{re.escape(item)}["']""").search(self._text, start) if item else None
        line = self._text.count("\n", 0, listed.start() if listed else start) + 1
        return ValueError(f"line {line}: {cause}")

    def _syntax_fault(self, said: str) -> ValueError:
        place = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)$", said)
        number = int(place[1]) if place and place[1] else self._text.rstrip().count("\n") + 1
        cause, line = said[: place.start()] if place else said, self._text.split("\n")[number - 1]
        unquoted = re.sub(r""""[^"]*"|'[^']*'|#.*""", "", line)
        if "\\" in line and re.match("Unescaped|Invalid hex|Escaped character", cause):
            cause = "a backslash in double quotes starts an escape; put the value in 'single quotes'"
        elif _CURLY.search(unquoted):
            cause = 'it has curly quotes; type straight ones (")'
        return ValueError(f"line {number}: not valid TOML: {unseen(unquoted) or cause}")


def unseen(text: str) -> str | None:
    """Describe the first invisible character in the text, or return None."""
    if not (found := _UNSEEN.search(text)):
        return None
    if found[0] < "\xa0":
        return f"it has the control character U+{ord(found[0]):04X}; to keep a backslash, use 'single quotes'"
    return f"it has a {unicodedata.name(found[0]).lower()} (U+{ord(found[0]):04X}); delete it, or type a plain space"
