"""Finds where an edit's old text stands in a file, or what stands there that is most like it."""

import re
from collections import Counter
from difflib import SequenceMatcher, get_close_matches
from itertools import accumulate, pairwise

from nightdesk.daemon.isolation import OperationError

_MOST_PLACES = 10_000
_LISTED = 10
_SHOWN_LINES, _SHOWN_CHARS = 30, 3000
_COMPARED_LINES, _COMPARED_CHARS = 20_000, 200  # comparing takes quadratic time


def places(text: str, wanted: str, *, overlapping: bool) -> list[int]:
    found, at = list[int](), text.find(wanted)
    while at >= 0:
        if len(found) == _MOST_PLACES:
            raise OperationError(f"The old text occurs more than {_MOST_PLACES} times. Use a command.")
        found.append(at)
        at = text.find(wanted, at + (1 if overlapping else len(wanted)))
    return found


def lines_of(text: str, places: list[int]) -> list[int]:
    return [*accumulate((text.count("\n", *span) for span in pairwise([0, *places])), initial=1)][1:]


def listed(lines: list[int]) -> str:
    numbers = [*map(str, dict.fromkeys(lines))]
    more = " and more" if numbers[_LISTED:] else ""
    return f"line{'s' * (len(numbers) > 1)} {', '.join(numbers[:_LISTED])}{more}"


def nearest(text: str, wanted: str) -> str:
    """Return a sentence on the lines of `text` that are most like `wanted`, and then those lines as they are."""
    lines, sought = text.split("\n"), wanted.strip("\n").split("\n")
    if all(re.match(r"\d+\t", line) for line in sought):
        return "Leave out the line numbers that `read` adds."
    start = _likeliest_start([*map(_bare, lines)], [*map(_bare, sought)])
    there = "\n".join(lines[start : start + len(sought)]) if start is not None else ""
    if not there or len(there) > _SHOWN_CHARS or len(sought) > _SHOWN_LINES:
        like = "Nothing there is like it" if start is None else f"The nearest match begins at line {start + 1}"
        return f"It must match exactly. {like}."
    only_space = ", and differs only in white space" if there.split() == wanted.split() else ""
    return f"The nearest match is at line {(start or 0) + 1}{only_space}:\n{there}"


def _likeliest_start(lines: list[str], sought: list[str]) -> int | None:
    """Let each sought line vote for the start that its likeness in the file implies. Common lines count for less."""
    where: dict[str, list[int]] = {}
    for number, line in enumerate(lines):
        where.setdefault(line, []).append(number)
    votes = Counter[int]()
    for offset, line in enumerate(sought[:_SHOWN_LINES]):
        alike = [line] if line in where else []
        if not (alike or votes or offset > 2):
            alike = get_close_matches(line, [*where][:_COMPARED_LINES])
        for numbers in (where[each] for each in alike if each):
            votes.update({max(0, number - offset): 1 + 100 // len(numbers) for number in numbers[:100]})

    def likeness(start: int) -> float:
        there = "\n".join(lines[start : start + len(sought)])
        return SequenceMatcher(None, there[:1000], "\n".join(sought)[:1000]).ratio()

    return max(dict(votes.most_common(5)), key=likeness, default=None)


def _bare(line: str) -> str:
    return " ".join(line[:_COMPARED_CHARS].split())
