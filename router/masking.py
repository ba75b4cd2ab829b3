"""Hides secrets in what jobs print. It is a net for accidents: a job that sets out to disguise one can."""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, quote_plus

SHORTEST = 8
_PIECE = 12  # any run of this many characters of a secret is hidden, wherever it stands
_EDGE = 4  # and any shorter end of one, down to this, where the output has been cut
_CUT = re.compile(r"\n?\[[^\[\]\n]*(?:left out|offset|cut short|not kept)[^\[\]\n]*\]\n?")


def spellings(value: str) -> set[str]:
    raw = value.encode()
    plain = {value, quote(value, safe=""), quote(value), quote_plus(value), json.dumps(value)[1:-1], raw.hex()}
    return plain | set(_in_base64(raw))


def _in_base64(raw: bytes) -> Iterator[str]:
    """What is certain of its encoding, at each of the three places where it can start in a longer text."""
    for shift in range(3):
        encoded = base64.b64encode(b"\0" * shift + raw).decode()
        core = encoded[(shift * 4 + 2) // 3 : (shift + len(raw)) * 4 // 3]
        yield from (core, core.replace("+", "-").replace("/", "_"))


def found_in(content: bytes, secrets: list[tuple[str, str]]) -> str | None:
    """The name of a secret that this file holds. Files are refused, since masking would corrupt them."""
    return next((name for name, value in secrets if any(s.encode() in content for s in spellings(value))), None)


def mask(text: str, secrets: list[tuple[str, str]], *, spliced: bool = False) -> str:
    """Line breaks don't count, so a secret is found also when it is wrapped, as `base64` wraps.

    A text is `spliced` if a line of it was drawn over in part, which can cut a secret anywhere.
    """
    places = [index for index, char in enumerate(text) if char not in "\r\n"]
    flat = "".join(text[index] for index in places)
    cuts = [(0, 0), *(match.span() for match in _CUT.finditer(text)), (len(text), len(text))]
    hidden: dict[int, str] = {}
    for name, value in secrets:
        for spelling in spellings(value):
            for start, end in _pieces(flat, re.sub("[\r\n]", "", spelling)):
                hidden |= dict.fromkeys(range(places[start], places[end - 1] + 1), name)
            for start, end in _ends(text, spelling, cuts):
                hidden |= dict.fromkeys(range(start, end), name)
        for start, end in _remains(text, value) if spliced else ():
            hidden |= dict.fromkeys(range(start, end), name)
    return _replace(text, hidden) if hidden else text


def _pieces(flat: str, spelling: str) -> Iterator[tuple[int, int]]:
    size = min(_PIECE, len(spelling))
    for piece in {spelling[start : start + size] for start in range(len(spelling) - size + 1)} - {""}:
        at = flat.find(piece)
        while at >= 0:
            yield at, at + size
            at = flat.find(piece, at + 1)


def _ends(text: str, spelling: str, cuts: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    for before, after in cuts:
        for size in range(_EDGE, min(_PIECE, len(spelling))):
            if text.endswith(spelling[:size], 0, before):
                yield before - size, before
            if text.startswith(spelling[-size:], after):
                yield after, after + size


def _remains(text: str, value: str) -> Iterator[tuple[int, int]]:
    for size in range(_EDGE, min(_PIECE, len(value))):
        yield from (
            found.span() for end in (value[:size], value[-size:]) for found in re.finditer(re.escape(end), text)
        )


def _replace(text: str, hidden: Mapping[int, str]) -> str:
    return "".join(
        char if index not in hidden else "" if hidden.get(index - 1) == hidden[index] else f"[secret {hidden[index]}]"
        for index, char in enumerate(text)
    )
