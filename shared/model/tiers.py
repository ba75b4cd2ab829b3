"""Which summaries stand for a trajectory's older steps: tens near the present, and larger blocks back to the first.

Pure: no store, clock or model.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nightdesk.shared.base.text import headline, json_lines, new_event
from nightdesk.shared.model.context import size_of

FAN = 10
_LINE_TOKENS = 110  # what a summary needs to be of use
_LONGEST_CHARS = 1500


class Block(NamedTuple):
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size

    @property
    def parts(self) -> list["Block"]:
        return [Block(start, self.size // FAN) for start in range(self.start, self.end, self.size // FAN)]


class Line(NamedTuple):
    first: str  # step ids
    last: str
    size: int
    text: str


def cover(count: int, tokens: int) -> list[Block]:
    """Return blocks that hold each of the first `count` steps once, oldest first. Only the last may be under ten.

    With room, each size keeps a few blocks, so that detail fades with age and doesn't vanish at a round number.
    """
    for least in (3, 1, 0):
        if len(blocks := _cover(count, least)) * _LINE_TOKENS <= tokens:
            break
    return blocks


def _cover(count: int, least: int) -> list[Block]:
    end, size = count - count % FAN, FAN
    blocks = [Block(end, count - end)] if count > end else []
    while end:
        stop = max(0, (end - least * size) // (size * FAN) * (size * FAN))
        blocks += [Block(start, size) for start in range(end - size, stop - 1, -size)]
        end, size = stop, size * FAN
    return blocks[::-1]


def render(lines: Sequence[Line], tokens: int) -> str:
    """Return the summaries as event lines within `tokens`, first shortening the texts and then merging the oldest."""
    chars = _LONGEST_CHARS
    while size_of(text := json_lines(_event(line, chars) for line in lines)) > tokens:
        if chars > _LINE_TOKENS:
            chars = chars * 3 // 4
        elif len(lines) > 1:
            older, newer, *rest = lines
            lines = [Line(older.first, newer.last, older.size + newer.size, older.text), *rest]
        elif chars > 1:
            chars = 1
        else:
            return ""
    return text


def _event(line: Line, chars: int) -> dict[str, object]:
    return new_event("summary", steps=f"{line.first}-{line.last}", count=line.size, text=headline(line.text, chars))
