"""Changes a file's text and keeps its form: its encoding, its byte order mark and its line endings.

Only what a file proves is relied on. One that is neither UTF-8 nor marked could be in any of a hundred
encodings, so it takes only ASCII, which they share.
"""

import codecs
import re
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from nightdesk.daemon.isolation import OperationError
from nightdesk.daemon.jobs import matches

MARK = "\ufeff"
_MARKS = {  # UTF-32's begins like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_ENDINGS = {"\n": "LF", "\r\n": "CRLF", "\r": "CR"}
_DECLARED = re.compile(  # as XML, HTML, Python and Ruby do
    r"(?i)(?:\A<\?xml[^>]*\sencoding=|<meta\s[^>]*\bcharset=|\A(?:#.*\n)?#.*coding[:=] *)[\"']?([\w.-]+)"
)
OLDER_ENCODING = "is not UTF-8, but in an older encoding such as Latin-1 or Shift JIS"
_USE_A_COMMAND = "Find out which, and change it with a command that writes that encoding."


def refuse_binary(path: str, data: bytes) -> None:
    if b"\0" in data:
        wide = re.match(rb"([\t-~]\0){3}|(\0[\t-~]){3}", data)
        kind = "seems to be UTF-16 with no byte order mark" if wide else "is a binary file"
        raise OperationError(f"{path} {kind}, which only a command can read or change.")


@dataclass(frozen=True)
class TextFile:
    path: str
    text: str  # without the mark. Bytes of an unknown encoding are lone surrogates
    mark: bytes
    encoding: str  # "ascii" if it is unknown

    @classmethod
    def of(cls, path: str, data: bytes, *, whole: bool = True) -> "TextFile":
        mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
        encoding, data = _MARKS.get(mark, "utf-8"), data[len(mark) :]
        if encoding == "utf-8":
            refuse_binary(path, data)
        try:
            return cls(path, codecs.getincrementaldecoder(encoding)().decode(data, whole), mark, encoding)
        except UnicodeDecodeError:
            if encoding == "utf-8":
                return cls(path, data.decode("ascii", "surrogateescape"), mark, "ascii")
        raise OperationError(f"{path} is marked as {encoding.upper()} but is not, so only a command can use it.")

    def edited(self, old: str, new: str, *, every: bool = False) -> tuple[bytes, list[int]]:
        """Return the file's bytes with `old` replaced by `new`, and the lines at which `old` began.

        Any line ending in `old` matches any in the file.
        """
        self._check(old + new)
        if self.mark:
            old, new = old.removeprefix(MARK), new.removeprefix(MARK)
        if not old:
            raise OperationError("The old text is empty. To replace the whole file, write it.")
        plain, wanted = self._plain(self.text), self._plain(old)
        places = matches.places(plain, wanted, overlapping=not every)
        if not places:
            raise OperationError(f"The old text does not occur in {self.path}. {matches.nearest(plain, wanted)}")
        lines = matches.lines_of(plain, places)
        if len(places) > 1 and not every:
            raise OperationError(
                f"The old text occurs {len(places)} times in {self.path}, at {matches.listed(lines)}. "
                "Include more of its context, or set `all`."
            )
        if old != new and wanted == self._plain(new):
            raise OperationError(f"An edit keeps the line endings of {self.path}. A command can change them.")
        endings = self._break.findall(self.text)
        longer_by = [0, *accumulate(ending == "\r\n" for ending in endings)]  # than `plain`, by the start of each line
        parts, done = [], 0
        for place, line in zip(places, lines, strict=True):
            start, end = place + longer_by[line - 1], place + len(wanted) + longer_by[line - 1 + wanted.count("\n")]
            if re.fullmatch("[\udc80-\udcff][0-~]", self.text[start - 1 : start + 1]):
                raise OperationError(
                    f"{self.path} {OLDER_ENCODING}, and the old text may begin inside a character. {_USE_A_COMMAND}"
                )
            ended = self._ended(new, self.text[start:end], endings[min(line, len(endings)) - 1]) if endings else new
            parts += [self.text[done:start], ended]
            done = end
        return self._encoded("".join([*parts, self.text[done:]])), lines

    def rewritten(self, content: str) -> bytes:
        self._check(content)
        if usual := self._usual_ending():
            content = self._ended(content, self.text, usual)
        return self._encoded(content.removeprefix(MARK) if self.text or self.mark else content)

    def form(self) -> str:
        """Describe the file's form, such as "UTF-8 with a byte order mark and CRLF line endings"."""
        ending = self._usual_ending()
        traits = ["a byte order mark"] * bool(self.mark) + ([f"{_ENDINGS[ending]} line endings"] if ending else [])
        return " with ".join(filter(None, [self.encoding.upper(), " and ".join(traits)]))

    @cached_property
    def _break(self) -> re.Pattern[str]:
        """The pattern of a line ending. A lone CR ends a line only in a file that has no LF."""
        return re.compile(r"\r\n?|\n" if "\r" in self.text and "\n" not in self.text else r"\r?\n")

    def _plain(self, text: str) -> str:
        return self._break.sub("\n", text)

    def _usual_ending(self) -> str | None:
        return next((ending for ending, _ in Counter(self._break.findall(self.text)).most_common(1)), None)

    def _ended(self, new: str, replaced: str, usual: str) -> str:
        """Set the line endings of `new`. A line that was in `replaced` keeps its own, and others get the usual one."""
        had: defaultdict[str, deque[str]] = defaultdict(deque)
        for line, ending in zip(self._break.split(replaced), self._break.findall(replaced), strict=False):
            had[line].append(ending)
        *lines, rest = self._break.split(new)
        return "".join(line + (had[line].popleft() if had.get(line) else usual) for line in lines) + rest

    def _check(self, given: str) -> None:
        if self.encoding == "ascii" and not given.isascii():
            raise OperationError(
                f"{self.path} {OLDER_ENCODING}, so this tool takes only ASCII text for it. {_USE_A_COMMAND}"
            )

    def _encoded(self, text: str) -> bytes:
        if self.text and self.text.isascii() and not (self.mark or text.isascii()):
            declared = _DECLARED.search(text[:1024])
            if declared and _is_older(declared[1]):
                raise OperationError(
                    f"{self.path} declares the encoding {declared[1]}, so this tool takes only ASCII text for it. "
                    "Change it with a command that writes that encoding."
                )
        return self.mark + text.encode(self.encoding, "surrogateescape")


def _is_older(name: str) -> bool:
    try:
        return not codecs.lookup(name).name.startswith("utf-8")
    except LookupError:  # such as a word in a Markdown heading
        return False
