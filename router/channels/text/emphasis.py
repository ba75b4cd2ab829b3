"""Decides which of a text's asterisks, underscores and tildes are emphasis.

CommonMark's rule does not suit what a model writes to programmers. It finds emphasis in `shop/__init__.py`, in globs
and in arithmetic, and finds none beside the punctuation of scripts that have no spaces.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

ATOM = "\0"  # stands for what is not searched, such as code or an escaped character

_RUN = re.compile(r"\*+|_+|~+")
_ADDRESS = re.compile(r"https?://[!-~]+")
_DUNDER = re.compile(r"(?<![A-Za-z0-9_])__(?:[a-z0-9]+(?:_[a-z0-9]+)*|[A-Z0-9]+(?:_[A-Z0-9]+)*)__(?![A-Za-z0-9_])")
_GOES_ON = re.compile(r"[./\\_-]*[A-Za-z0-9]|[./\\]\*|/")  # what follows is more of a name or path
_BEGINS_PATTERN = re.compile(r"[/\\]|[._-][A-Za-z0-9*{]")
_NAME_CHARACTER = re.compile(r"[A-Za-z0-9_./\\-]")
_STYLES = {1: ("em",), 2: ("strong",), 3: ("strong", "em")}


@dataclass(frozen=True)
class Mark:
    start: int
    end: int
    opens: tuple[str, ...] = ()
    closes: tuple[str, ...] = ()


@dataclass
class _Opener:
    start: int
    end: int
    doubtful: bool  # it may as well begin a glob


def marks(text: str) -> list[Mark]:
    """Return the emphasis marks in order. Every other character is literal text."""
    names = {at for name in _DUNDER.finditer(text) for at in range(*name.span())}
    addresses = {at for address in _ADDRESS.finditer(text) for at in range(*address.span())}
    found: list[Mark] = []
    waiting: defaultdict[str, list[_Opener]] = defaultdict(list)
    for run in _RUN.finditer(text):
        (start, end), sign = run.span(), run[0][0]
        if start in names or len(run[0]) > 3 or (sign == "~" and len(run[0]) != 2):
            continue
        if _can_close(text, start, end) and not (start in addresses and _GOES_ON.match(text, end)):
            start = _close(text, start, end, waiting[sign], found)
        if start < end and start not in addresses and _can_open(text, start, end):
            doubtful = bool(_BEGINS_PATTERN.match(text, end)) and not text.startswith("**_", start)
            waiting[sign].append(_Opener(start, end, doubtful))
    found += [Mark(each.start, each.end) for each in waiting["*"] if _is_stray(text, each)]
    return sorted(found, key=lambda mark: mark.start)


def _close(text: str, start: int, end: int, waiting: list[_Opener], found: list[Mark]) -> int:
    """Pair a closing run with the waiting openers, and return where the run's unused part begins."""
    ends_pattern = text[start - 1] in "/\\_-" or (text[start - 1] == "." and text[start] == "*" and end - start == 1)
    while start < end and waiting:
        recent = range(len(waiting) - 1, max(-1, len(waiting) - 9), -1)
        fitting = [at for at in recent if _fits(waiting[at], end - start, ends_pattern)]
        same = [at for at in fitting if waiting[at].end - waiting[at].start == end - start]
        if not fitting:
            break
        del waiting[(same or fitting)[0] + 1 :]
        opener = waiting[-1]
        size = min(opener.end - opener.start, end - start)
        styles = ("s",) if text[start] == "~" else _STYLES[size]
        found += [Mark(opener.end - size, opener.end, opens=styles), Mark(start, start + size, closes=styles)]
        opener.end, start = opener.end - size, start + size
        if opener.start == opener.end:
            waiting.pop()
    return start


def _fits(opener: _Opener, size: int, ends_pattern: bool) -> bool:
    sizes = {opener.end - opener.start, size}
    return sizes != {1, 2} and not (opener.doubtful and ends_pattern)


def _can_open(text: str, start: int, end: int) -> bool:
    before, after = text[start - 1 : start] or " ", text[end : end + 1] or " "
    if after.isspace() or after in ",;)]}":
        return False
    if text[start] == "_":
        return not (_in_word(before) or before in "/\\." or before + after == "*.")
    if not _NAME_CHARACTER.match(before) and before not in ")]":
        return True
    if before == "_" and not _in_word(text[start - 2 : start - 1] or " "):
        return True
    # Within a name, one is a product or a glob, and two are a power unless a word follows.
    word = after.isalpha() and (not after.isascii() or before in "/-" or text[end + 1 : end + 2].isalpha())
    return not after.isascii() or (end - start > 1 and word)


def _can_close(text: str, start: int, end: int) -> bool:
    before, after = text[start - 1 : start] or " ", text[end : end + 1] or " "
    if before.isspace() or before in "([{":
        return False
    goes_on = bool(_GOES_ON.match(text, end))
    if text[start] == "_":
        return not (goes_on or _in_word(after))
    if before in "/\\":
        return not goes_on
    return not (goes_on and end - start == 1 and _NAME_CHARACTER.match(before) and after != "-")


def _in_word(character: str) -> bool:
    """Return whether an underscore beside this character is inside a word. In scripts without spaces it never is."""
    return character.isalnum() and not ("\u2e80" <= character <= "\ud7af" or "\u0e00" <= character <= "\u0eff")


def _is_stray(text: str, opener: _Opener) -> bool:
    """Return whether the opener is bold that was never closed. Before a name, as in `**kwargs`, it is kept."""
    after = text[opener.end : opener.end + 1]
    in_name = _NAME_CHARACTER.match(text[opener.start - 1 : opener.start])
    return opener.end - opener.start == 2 and after.isalpha() and not ("a" <= after <= "z" or in_name)
