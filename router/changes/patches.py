"""Reads a machine's patch in pages: an outline of where each page lies, and then one page's lines.

It is from `git diff --binary --no-renames`. No Python loop sees a line that is not on the page, where a library would
parse them all.
"""

import codecs
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

PAGE_LINES = 400
LINE_CHARS = 1000  # that are shown
_HEADING_LINES = 10  # what a file's heading counts for on a page
_LEAST_LINES = 40  # a file does not begin at a page's very end

_FILE = b"\ndiff --git "
_HUNK = re.compile(rb"@@ -(\d{1,12})(?:,\d+)? \+(\d{1,12})(?:,\d+)? @@")
_BLOBS = re.compile(rb"\nindex ([0-9a-f]+)\.\.([0-9a-f]+)")
_MODES = re.compile(rb"\nold mode (\d+)\nnew mode (\d+)")
_MODE = re.compile(rb"\n(new|deleted) file mode (\d+)")
_KINDS = {b"120000": "a symbolic link", b"160000": "a submodule", b"100755": "executable"}
_UNUSUAL = re.compile(r"[^\t -~]")
_SPELLED = {"\n": "\\n", "\r": "\u240d"}
_JOINERS = "\u200c\u200d"  # ordinary in Persian and in emoji


@dataclass
class Change:
    """What happened to one file."""

    path: bytes
    kind: Literal["added", "deleted", "changed", "renamed"] = "changed"
    was: bytes | None = None  # its path before a rename
    mode: str = ""  # in words, if it is worth a mention
    binary: bool = False
    added: int = 0
    removed: int = 0
    page: int = 1  # on which it begins
    start: int = 0  # where its hunks lie in the patch
    end: int = 0
    blob: tuple[bytes, ...] = ()  # the mode and content of a file that was added or deleted

    @property
    def name(self) -> str:
        return legible(self.path)

    @property
    def old_name(self) -> str:
        return legible(self.was or b"")


@dataclass(frozen=True)
class Part:
    """A file's lines on one page."""

    number: int  # of the file
    start: int
    end: int
    old: int = 0  # the line numbers at `start`
    new: int = 0


@dataclass
class Outline:
    changes: list[Change]
    pages: list[list[Part]] = field(default_factory=list)
    added: int = 0
    removed: int = 0


@dataclass(frozen=True)
class Line:
    kind: Literal["hunk", "added", "removed", "same", "note"]
    text: str
    old: int | None = None
    new: int | None = None
    cut: bool = False


def outline(patch: bytes) -> Outline:
    changes = _with_renames(list(files(patch)))
    found = Outline(changes, [], sum(each.added for each in changes), sum(each.removed for each in changes))
    room = 0
    for number, change in enumerate(changes):
        at, old, new = change.start, 0, 0
        while True:
            if room < _LEAST_LINES:
                found.pages.append([])
                room = PAGE_LINES
            if at == change.start:
                change.page = len(found.pages)
            end, count = _take_lines(patch, at, change.end, room - _HEADING_LINES)
            found.pages[-1].append(Part(number, at, end, old, new))
            room -= count + _HEADING_LINES
            if end == change.end:
                break
            at, (old, new) = end, _numbers_after(patch, at, end, old, new)
    return found


def files(patch: bytes) -> Iterator[Change]:
    """Yield each file's change, in which a rename may still be a deletion and an addition."""
    start = 0 if patch.startswith(_FILE[1:]) else patch.find(_FILE) + 1 or len(patch)
    while start < len(patch):
        end = patch.find(_FILE, start) + 1 or len(patch)
        body = patch.find(b"\n@@ ", start, end) + 1 or end
        change = _described(patch[start : min(body, start + 2**17)])
        change.start, change.end = body, end
        change.added, change.removed = patch.count(b"\n+", body, end), patch.count(b"\n-", body, end)
        yield change
        start = end


def lines(data: bytes, part: Part) -> Iterator[Line]:
    """Yield the lines of a part, given its bytes."""
    old, new = part.old, part.new
    for line in data.removesuffix(b"\n").split(b"\n") if data else ():
        sign, whole = line[:1], legible(line[1 : 4 * LINE_CHARS + 2])
        text, cut = whole[:LINE_CHARS], len(whole) > LINE_CHARS
        if hunk := _HUNK.match(line):
            old, new = int(hunk[1]), int(hunk[2])
            yield Line("hunk", f"@{text}")
        elif sign == b"\\":
            yield Line("note", "No newline at the end of the file")
        elif sign == b"+":
            yield Line("added", text, None, new, cut)
            new += 1
        elif sign == b"-":
            yield Line("removed", text, old, None, cut)
            old += 1
        else:
            yield Line("same", text, old, new, cut)
            old, new = old + 1, new + 1


def legible(data: bytes) -> str:
    """Return the text on one line. What can't be seen, or would reorder what can, is spelled out, as is bad UTF-8."""
    return _UNUSUAL.sub(lambda found: _spelled(found[0]), data.decode(errors="backslashreplace"))


def _spelled(char: str) -> str:
    hidden = unicodedata.category(char) in ("Cc", "Cf", "Zl", "Zp") and char not in _JOINERS
    return _SPELLED.get(char, f"<U+{ord(char):04X}>") if hidden else char


def _described(header: bytes) -> Change:
    names = header.partition(b"\n")[0].removeprefix(_FILE[1:])
    # With no renames, the two names are the same but for a/ and b/, whatever spaces they hold.
    change = Change(_unquoted(names[: len(names) // 2]).removeprefix(b"a/"))
    change.binary = b"\nGIT binary patch\n" in header or b"\nBinary files " in header
    if mode := _MODE.search(header):
        change.kind, change.mode = "added" if mode[1] == b"new" else "deleted", _KINDS.get(mode[2], "")
        if blobs := _BLOBS.search(header):
            change.blob = mode[2], blobs[2 if change.kind == "added" else 1]
    elif modes := _MODES.search(header):
        change.mode = "now executable" if modes[2] == b"100755" else "no longer executable"
    return change


def _unquoted(name: bytes) -> bytes:
    """git quotes an unusual name as C does, and Python's escapes include C's."""
    return codecs.decode(name[1:-1], "unicode_escape").encode("latin-1") if name.startswith(b'"') else name


def _with_renames(changes: list[Change]) -> list[Change]:
    """Join each added file to a deleted one with the same content. A machine's patch names no renames."""
    gone = {each.blob: each for each in changes if each.kind == "deleted" and (each.removed or each.binary)}
    joined = set()
    for each in changes:
        if each.kind == "added" and each.blob and (was := gone.pop(each.blob, None)):
            each.kind, each.was, each.added, each.end = "renamed", was.path, 0, each.start
            joined.add(id(was))
    return [each for each in changes if id(each) not in joined]


def _take_lines(patch: bytes, start: int, end: int, most: int) -> tuple[int, int]:
    """Return where at most this many lines from `start` end, and how many they are."""
    taken = re.compile(rb"(?:.*\n){0,%d}" % most).match(patch, start, end)
    assert taken
    count = patch.count(b"\n", start, taken.end())
    return taken.end() if count == most else end, count


def _numbers_after(patch: bytes, start: int, end: int, old: int, new: int) -> tuple[int, int]:
    """Return the line numbers at `end`, given those at `start`."""
    last = patch.rfind(b"\n@@ ", start - 1, end) + 1
    if last and (hunk := _HUNK.match(patch, last)):
        start, old, new = last, int(hunk[1]), int(hunk[2])
    same, removed, added = (patch.count(b"\n" + sign, start - 1, end) for sign in (b" ", b"-", b"+"))
    return old + same + removed, new + same + added


def paths_under(patch: bytes, folder: str) -> list[bytes]:
    """Return the changed paths in a folder such as ./ or ./shop/, from there."""
    top = os.fsencode(folder.removeprefix("./"))
    return [each.path.removeprefix(top) for each in files(patch) if each.path.startswith(top)]
