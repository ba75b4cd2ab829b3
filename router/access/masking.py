"""Hides secrets in what jobs print. This catches accidents only: a job that sets out to disguise one can."""

import re
from collections.abc import Iterator, Mapping

from nightdesk.daemon.protocol.secret_forms import PIECE, URL, private_parts, spellings
from nightdesk.daemon.protocol.secret_forms import SHORTEST as SHORTEST

_EDGE = 4  # an end of a secret that is shorter than a piece is hidden too, down to this, where the output has been cut
_CUT = re.compile(r"\n?\[[^\[\]\n]*(?:left out|offset|cut short|not kept)[^\[\]\n]*\]\n?")
_WORD = re.compile("/?[a-z]{0,6}/?")  # a path that is too short to be a key, such as /simple


class Whole(str):
    """A value that jobs are not given, and that is masked only where it stands whole.

    If pieces were masked, a job could print guesses and learn from the masks which letter comes next.
    """


def found_in(content: bytes, secrets: list[tuple[str, str]]) -> str | None:
    """Return the name of a secret that this file holds, or None. Masking would corrupt a file, so it is refused."""
    text = content.decode(errors="replace")
    return next((name for name, value in secrets if any(_whole_spans(text, value))), None)


def mask(text: str, secrets: list[tuple[str, str]], *, spliced: bool = False) -> str:
    """Replace each secret, and each piece of one, with its name. Line breaks don't count, since `base64` wraps.

    A text is `spliced` if a line of it was drawn over in part, which can cut a secret anywhere.
    """
    places = [index for index, char in enumerate(text) if char not in "\r\n"]
    flat = "".join(text[index] for index in places)
    cuts = [(0, 0), *(match.span() for match in _CUT.finditer(text)), (len(text), len(text))]
    hidden: dict[int, str] = {}
    for name, value in secrets:
        parts = [] if isinstance(value, Whole) else private_parts(value)
        spelled = {spelling for part in parts for spelling in spellings(part)}
        found = [span for spelling in spelled for span in _pieces(flat, re.sub("[\r\n]", "", spelling))]
        spans = [(places[start], places[end - 1] + 1) for start, end in found]
        if parts != [value]:
            spans += [
                *_whole_spans(text, value),
                *((places[a], places[b - 1] + 1) for a, b in _whole_spans(flat, value)),
            ]
        spans += [span for spelling in spelled for span in _ends(text, spelling, cuts)]
        spans += [span for part in parts for span in _remains(text, part)] if spliced else []
        for start, end in spans:
            hidden |= dict.fromkeys(range(start, end), name)
    return _replace(text, hidden) if hidden else text


def _whole_spans(text: str, value: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of the whole value, except where a URL with nothing private in it only starts a longer one."""
    bare = (url := URL.fullmatch(value)) and not (url["user"] or url["rest"]) and _WORD.fullmatch(url["path"] or "")
    for spelling in spellings(value):
        at = text.find(spelling)
        while at >= 0:
            end = at + len(spelling)
            if not (bare and re.match(r"/\S" if spelling[-1] != "/" else r"[\w@~.%-]", text[end : end + 2])):
                yield at, end
            at = text.find(spelling, end)


def _pieces(flat: str, spelling: str) -> Iterator[tuple[int, int]]:
    size = min(PIECE, len(spelling))
    for piece in {spelling[start : start + size] for start in range(len(spelling) - size + 1)} - {""}:
        at = flat.find(piece)
        while at >= 0:
            yield at, at + size
            at = flat.find(piece, at + 1)


def _ends(text: str, spelling: str, cuts: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    for before, after in cuts:
        for size in range(_EDGE, min(PIECE, len(spelling))):
            if text.endswith(spelling[:size], 0, before):
                yield before - size, before
            if text.startswith(spelling[-size:], after):
                yield after, after + size


def _remains(text: str, value: str) -> Iterator[tuple[int, int]]:
    for size in range(_EDGE, min(PIECE, len(value))):
        yield from (
            found.span() for end in (value[:size], value[-size:]) for found in re.finditer(re.escape(end), text)
        )


def _replace(text: str, hidden: Mapping[int, str]) -> str:
    return "".join(
        char if index not in hidden else "" if hidden.get(index - 1) == hidden[index] else f"[secret {hidden[index]}]"
        for index, char in enumerate(text)
    )
