"""Cuts a long answer into parts that a channel takes."""

import bisect
import re
from collections.abc import Callable, Iterator

_FENCE = re.compile(r"^(?P<indent> *)(?P<mark>`{3,}|~{3,})(?P<info>[^`\n]*)$", re.MULTILINE)
_CARRIED = 20  # characters of a fence, and of its language, that the next part repeats


def split(markdown: str, fits: Callable[[str], bool]) -> Iterator[str]:
    """Yield parts that are each valid Markdown: a code block that is cut is closed, and opened again in the next.

    `fits` judges a part as the channel will, so after rendering. The same text always gives the same parts.
    """
    opening, rest = "", markdown.replace("\r\n", "\n").strip("\n")
    while rest.strip():
        cut = _cut(opening, rest, fits)
        part, rest = opening + rest[:cut], rest[cut:]
        fence = _open_fence(part)
        if fence and rest.strip() and len(fence["info"]) <= _CARRIED and not part[fence.end() :].strip():
            part = part[: fence.start()]  # all of its code is in the next part
        if part.strip():
            yield _closed(part)
        opening, rest = _resumed(fence, rest)


def longest_fit(length: int, fits: Callable[[int], bool], stride: int = 1) -> int:
    """Return how many of a text's characters fit, and at least one. The search never measures far more than fits."""
    most = 1024
    while most < length and fits(most):
        most *= 2
    if most >= length and fits(length):
        return length
    sizes = range(1, max(2, min(most, length)), stride)
    return sizes[max(1, bisect.bisect_left(sizes, True, key=lambda size: not fits(size))) - 1]


def _cut(opening: str, rest: str, fits: Callable[[str], bool]) -> int:
    def fitting(size: int) -> bool:
        return fits(_closed(opening + rest[:size]))

    longest = longest_fit(len(rest), fitting)
    for gap in ("\n\n", "\n", " ") if longest < len(rest) else ():
        if (at := rest.rfind(gap, longest // 2, longest)) > 0 and fitting(at + len(gap)):
            return at + len(gap)
    return longest


def _resumed(fence: re.Match[str] | None, rest: str) -> tuple[str, str]:
    """Return the next part's opening fence and text. A code block that was in a list loses the list's indentation."""
    rest = re.sub(r"\A\s*\n", "", rest)
    following = _FENCE.match(rest)
    if fence and following and _closes(following, fence):
        return _resumed(None, rest[following.end() :])
    if (block := fence or following) and (indent := block["indent"]):
        outside = re.search(f"\n(?!{indent}| *$)", rest, re.MULTILINE)
        end = outside.start() if outside else len(rest)
        rest = re.sub(f"(?m)^{indent}", "", rest[:end]) + rest[end:]
    return f"{fence['mark'][:_CARRIED]}{fence['info'][:_CARRIED]}\n" if fence else "", rest


def _closes(fence: re.Match[str], opened: re.Match[str]) -> bool:
    level = len(fence["indent"]) <= len(opened["indent"]) + 3
    return level and fence["mark"].startswith(opened["mark"]) and not fence["info"].strip()


def _open_fence(markdown: str) -> re.Match[str] | None:
    opened = None
    for fence in _FENCE.finditer(markdown):
        if opened is None:
            opened = fence
        elif _closes(fence, opened):
            opened = None
    return opened


def _closed(markdown: str) -> str:
    markdown = markdown.rstrip("\n")
    return f"{markdown}\n{fence['indent']}{fence['mark']}" if (fence := _open_fence(markdown)) else markdown
