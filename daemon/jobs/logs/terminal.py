"""Turns what a program printed into what a terminal would show, with its scrollback and without its colours.

Lines never wrap, a line feed also returns the carriage, and a tab stays a tab.
"""

import re
import unicodedata
from dataclasses import dataclass

HEIGHT, WIDTH = 50, 200  # of the screen, for programs that address or clear it

_MOVES = re.compile("[\b\r\x1b]")
_UNSEEN = re.compile(
    r"\x1b\[[0-9;:]*m"  # colours
    r"|\x1b[]PX^_][^\a\x1b\n]*(?:\a|\x1b\\)?"  # titles, links and other strings
    r"|[\a\x0e\x0f]"
)
_TOKEN = re.compile(r"([^\b\n\r\x1b]+)|\x1b\[([0-?]*)[ -/]*([@-~]?)|(\x1b[ -/]*[0-~]?|.)", re.DOTALL)
_OTHER_SCREEN = ("?47", "?1047", "?1049")

Row = str | list[str]  # once it is drawn over, its cells; the second of a wide character is empty


@dataclass(frozen=True)
class Shown:
    data: bytes
    unsettled: int = 0  # how many bytes at its end the program is likely to draw over
    spliced: bool = False  # whether a line was drawn over or erased only in part


def show(data: bytes) -> Shown:
    """Return the output as a terminal would show it. Output that holds no control code is unchanged."""
    text = _UNSEEN.sub("", data.decode(errors="surrogateescape")).replace("\r\n", "\n")
    if not _MOVES.search(text):
        data = text.encode(errors="surrogateescape")
        unfinished = len(data) - data.rfind(b"\n") - 1
        return Shown(data, unfinished if unfinished <= WIDTH * 4 else 0)
    screen = _Screen(spare=len(text) + HEIGHT * WIDTH)
    for token in _TOKEN.finditer(text):
        printed, arguments, command, control = token.groups()
        if printed:
            screen.write(printed)
        elif control:
            screen.control(control)
        else:
            screen.command(command, arguments)
    return screen.shown()


class _Screen:
    def __init__(self, spare: int) -> None:
        self._rows: list[Row] = [""]
        self._row = self._column = self._top = 0
        self._saved = 0, 0
        self._behind: tuple[list[Row], int, int, int] | None = None  # while a full-screen program runs
        self._spliced: set[int] = set()
        self._redrawn = 0  # the most rows that the cursor has gone back up
        self._spare = spare  # cells that moves may still skip or shift, so that the work follows the input's size

    def write(self, text: str) -> None:
        if not self._column and not self._rows[self._row] and text.isascii():
            self._rows[self._row], self._column = text, len(text)
            return
        row, cells = self._cells(), _cells(text)
        if self._column > len(row):
            row += " " * self._spend(self._column - len(row))
            self._column = len(row)
        start, end = self._column, self._column + len(cells)
        if start == 0 and end >= len(row):
            self._spliced.discard(self._row)
        elif start < len(row):
            self._spliced.add(self._row)
        row[start:end], self._column = cells, end

    def control(self, control: str) -> None:
        match control:
            case "\n" | "\x1bE" | "\x1bD":
                if self._row + 1 == len(self._rows):
                    self._rows.append("")
                    self._top = max(self._top, len(self._rows) - HEIGHT)
                self._row, self._column = self._row + 1, self._column if control == "\x1bD" else 0
            case "\r":
                self._column = 0
            case "\b":
                self._move(self._row, self._column - 1)
            case "\x1bM":
                self._move(self._row - 1, self._column)
            case "\x1b7":
                self._saved = self._row, self._column
            case "\x1b8":
                self._move(*self._saved)
            case "\x1bc":
                self._erase_screen(2)
                self._move(self._top, 0)

    def command(self, command: str, arguments: str) -> None:
        if arguments in _OTHER_SCREEN and command in ("h", "l"):
            self._switch(away=command == "h")
        if not (numbers := re.fullmatch(r"(\d{0,9})(?:;(\d{0,9}))?", arguments)):
            return
        mode, row, column = int(numbers[1] or 0), self._row, self._column
        count = mode or 1
        match command:
            case "A" | "F":
                self._move(row - count, column if command == "A" else 0)
            case "B" | "E":
                self._move(row + count, column if command == "B" else 0)
            case "C" | "D":
                self._move(row, column + (count if command == "C" else -count))
            case "G" | "`":
                self._move(row, count - 1)
            case "H" | "f" | "d":
                self._move(self._top + count - 1, column if command == "d" else int(numbers[2] or 1) - 1)
            case "K":
                self._erase_line(mode)
            case "J":
                self._erase_screen(mode)
            case "P" | "X" | "@" if column < len(cells := self._cells()) and self._spend(len(cells)):
                count = min(count, len(cells) - column)
                cells[column : column + count * (command != "@")] = " " * count * (command != "P")
                self._spliced.add(row)
            case "s" | "u":
                self.control("\x1b7" if command == "s" else "\x1b8")

    def shown(self) -> Shown:
        lines = [
            "".join(row).rstrip(" ") if number in self._spliced else "".join(row)
            for number, row in enumerate(self._rows)
        ]
        while len(lines) > self._row + 1 and not lines[-1]:
            lines.pop()
        unsettled = lines[max(0, min(self._row, len(lines) - 1 - self._redrawn)) :]
        whole, end = ("\n".join(part).encode(errors="surrogateescape") for part in (lines, unsettled))
        return Shown(whole, len(end), bool(self._spliced))

    def _cells(self) -> list[str]:
        if isinstance(row := self._rows[self._row], str):
            row = self._rows[self._row] = list(row)
        return row

    def _spend(self, cells: int) -> int:
        self._spare -= (granted := min(cells, self._spare))
        return granted

    def _move(self, row: int, column: int) -> None:
        row = max(0, min(row, self._top + HEIGHT - 1))
        self._rows += [""] * self._spend(max(0, row + 1 - len(self._rows)))
        self._row = min(row, len(self._rows) - 1)
        self._column = max(0, min(column, max(WIDTH, len(self._rows[self._row]))))
        self._redrawn = max(self._redrawn, len(self._rows) - 1 - self._row)

    def _erase_line(self, mode: int) -> None:
        length, column = len(self._rows[self._row]), self._column
        if mode == 2 or (mode == 0 and column == 0) or (mode == 1 and column + 1 >= length):
            self._rows[self._row] = ""
            self._spliced.discard(self._row)
        elif mode == 0 and column < length:
            del self._cells()[column:]
            self._spliced.add(self._row)
        elif mode == 1 and self._spend(column + 1):
            self._cells()[: column + 1] = " " * (column + 1)
            self._spliced.add(self._row)

    def _erase_screen(self, mode: int) -> None:
        """Erase part or all of the screen, but never the scrollback."""
        if mode in (0, 2):
            del self._rows[self._row + 1 :]
            self._top = min(self._top, self._row)
        if mode in (1, 2):
            self._rows[self._top : self._row] = [""] * (self._row - self._top)
        self._erase_line(mode)

    def _switch(self, *, away: bool) -> None:
        if away and not self._behind:
            self._behind = self._rows[self._top :], self._top, self._row, self._column
            self._rows[self._top :] = [""]
            self._row, self._column = self._top, 0
        elif self._behind and not away:
            rows, self._top, row, column = self._behind
            self._rows[self._top :], self._behind = rows, None
            self._move(row, column)


def _cells(text: str) -> list[str]:
    if text.isascii():
        return list(text)
    cells: list[str] = []
    for char in text:
        if cells and unicodedata.combining(char) and len(cells[-1]) < 8:
            cells[-1] += char
        else:
            cells += (char, "") if unicodedata.east_asian_width(char) in "WF" else (char,)
    return cells
