"""Hides secrets in what jobs print. It is a net for accidents: a job that sets out to disguise one can."""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, quote_plus, unquote

SHORTEST = 8
_PIECE = 12  # any run of this many characters of a secret is hidden, wherever it stands
_EDGE = 4  # and any shorter end of one, down to this, where the output has been cut
_CUT = re.compile(r"\n?\[[^\[\]\n]*(?:left out|offset|cut short|not kept)[^\[\]\n]*\]\n?")
_URL = re.compile(
    r"(?:[a-z][a-z0-9+.:-]{0,30}://|(?<!\S)//(?=[\w-]+\.))"  # .npmrc leaves the scheme out
    r"""(?P<user>[^\s"]*@)?(?:[\w.-]+|\[[0-9a-f:.]+\])(?::\d+)?"""
    r"""(?P<path>/[^\s"?#;:]*)?(?P<rest>[?#;:][^\s"]*)?(?![^\s"])""",
    re.IGNORECASE,
)
_TOKEN = re.compile(r"(?=[^/]*[A-Z\d])[^/]{16,}")  # a step of a path that is no mere word
_WORD = re.compile("/?[a-z]{0,6}/?")  # a path that is too short to be a key, such as /simple


class Whole(str):
    """A value that jobs are not given, and that is masked only where it stands whole.

    If pieces were masked, a job could print guesses and learn from the masks which letter comes next.
    """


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
    text = content.decode(errors="replace")
    return next((name for name, value in secrets if any(_wholes(text, value))), None)


def mask(text: str, secrets: list[tuple[str, str]], *, spliced: bool = False) -> str:
    """Line breaks don't count, so a secret is found also when it is wrapped, as `base64` wraps.

    A text is `spliced` if a line of it was drawn over in part, which can cut a secret anywhere.
    """
    places = [index for index, char in enumerate(text) if char not in "\r\n"]
    flat = "".join(text[index] for index in places)
    cuts = [(0, 0), *(match.span() for match in _CUT.finditer(text)), (len(text), len(text))]
    hidden: dict[int, str] = {}
    for name, value in secrets:
        parts = _private_parts(value)
        spelled = {spelling for part in parts for spelling in spellings(part)}
        found = [span for spelling in spelled for span in _pieces(flat, re.sub("[\r\n]", "", spelling))]
        spans = [(places[start], places[end - 1] + 1) for start, end in found]
        if parts != [value]:
            spans += [*_wholes(text, value), *((places[a], places[b - 1] + 1) for a, b in _wholes(flat, value))]
        spans += [span for spelling in spelled for span in _ends(text, spelling, cuts)]
        spans += [span for part in parts for span in _remains(text, part)] if spliced else []
        for start, end in spans:
            hidden |= dict.fromkeys(range(start, end), name)
    return _replace(text, hidden) if hidden else text


def _private_parts(value: str) -> list[str]:
    """What is masked even in pieces: all but the addresses in it, which lock files and logs are full of."""
    if isinstance(value, Whole):
        return []
    keys: list[str] = []
    others: list[str] = []  # a short one, such as the password "postgres", may well be an ordinary word
    end = 0
    for url in _URL.finditer(value):
        user, path, rest = (url[name] or "" for name in ("user", "path", "rest"))
        password = user.partition(":")[2].removesuffix("@")
        # With no key before or after it, the path is the key, as in a webhook's address.
        has_key = password or rest or len(user) > SHORTEST or url[0] != value
        in_path = _TOKEN.findall(path) if has_key and "/" not in user else [path[1:]]
        keys += [user] if password else []
        keys += [part for part in (user, *in_path, rest[1:]) if len(part) >= SHORTEST]
        others += [value[end : url.start()], password, unquote(password)]
        end = url.end()
    return [*keys, *(part for part in [*others, value[end:]] if len(part) >= _PIECE)] if end else [value]


def _wholes(text: str, value: str) -> Iterator[tuple[int, int]]:
    """An address with nothing private in it is let be where it only starts a longer one."""
    bare = (url := _URL.fullmatch(value)) and not (url["user"] or url["rest"]) and _WORD.fullmatch(url["path"] or "")
    for spelling in spellings(value):
        at = text.find(spelling)
        while at >= 0:
            end = at + len(spelling)
            if not (bare and re.match(r"/\S" if spelling[-1] != "/" else r"[\w@~.%-]", text[end : end + 2])):
                yield at, end
            at = text.find(spelling, end)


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
