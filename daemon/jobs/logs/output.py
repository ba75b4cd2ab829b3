"""Reads the logs that the supervisor records, as a terminal would show them, and cuts them to fit a result."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path

from nightdesk.daemon.jobs.logs import terminal
from nightdesk.daemon.protocol.frames import GAP, MAX_OUTPUT_CHARS
from nightdesk.daemon.system import in_thread, read_untrusted

PAGE_BYTES = MAX_OUTPUT_CHARS - 500  # leaves room for the notes
HEAD_BYTES = 6_000
SEGMENT_BYTES = 2 * 2**20  # the most that the supervisor puts in one file
CATCH_UP_SECONDS = 5
QUICK_BYTES = 2**13  # more than this is drawn on a thread
LOST = "\n[Some output was not recorded. The machine's disk may be full.]"


@dataclass(frozen=True)
class Log:
    """A job's output. If `tail_offset` is past the head's end, what lay between was not kept."""

    head: bytes
    tail_offset: int
    tail: bytes
    complete: bool  # whether it reaches as far as the exit of the job's shell
    lost: bool = False  # whether recording is known to have broken off
    unsettled: int = 0  # this and `spliced` mean what they do in `terminal.Shown`
    spliced: bool = False

    @property
    def size(self) -> int:
        return self.tail_offset + len(self.tail)

    @staticmethod
    def read_parts(spool: Path, job: str) -> tuple[bytes, int, bytes, bool]:
        """Return the first four fields of a job's log, as the plain data that a site can send."""

        def segment(offset: int) -> bytes | None:
            return read_untrusted(spool / f"{job}.{offset}", SEGMENT_BYTES)

        offset, tail = 0, b""
        for _ in range(20):  # a fast writer may drop a segment just after it was named
            kept = re.fullmatch(rb"(\d{1,18}) (\d{1,18})\n", read_untrusted(spool / f"{job}.kept", 64) or b"")
            if not kept:
                break
            newer, older = segment(int(kept[2])), segment(int(kept[1]))
            if older is not None:
                offset, tail = int(kept[1]), older + (newer or b"")
                break
        head = tail if tail and offset == 0 else segment(0) or b""
        if 0 < offset <= len(head):
            head += tail
        end = b"\x01end of %s\x02" % job.encode()
        complete = end in head or end in tail
        if offset <= len(head):
            whole = head.replace(end, b"")
            return whole, 0, whole, complete
        return head.replace(end, b""), offset, tail.replace(end, b""), complete

    @staticmethod
    async def read_to_exit(read: Callable[[], Awaitable["Log"]]) -> "Log":
        """Read the log once its end mark has arrived, or a child that floods the pipe has pushed the mark out."""
        log = first = await read()
        give_up, pause = time.monotonic() + CATCH_UP_SECONDS, 0.001
        while not log.complete and log.size - first.size < SEGMENT_BYTES and time.monotonic() < give_up:
            await asyncio.sleep(pause)
            log, pause = await read(), min(pause * 1.5, 0.1)
        return replace(log, lost=not log.complete and log.size - first.size < SEGMENT_BYTES)

    async def shown(self) -> "Log":
        """Return the log as a terminal would show it. Offsets then count what is shown."""
        return self._shown() if self.size <= QUICK_BYTES else await in_thread(self._shown)

    def _shown(self) -> "Log":
        tail = terminal.show(self.tail)
        head = terminal.show(self.head) if self.tail_offset else tail
        offset = self.tail_offset and max(self.tail_offset, len(head.data) + 1)
        return Log(head.data, offset, tail.data, self.complete, self.lost, tail.unsettled, head.spliced or tail.spliced)

    def summary(self) -> tuple[str, bool]:
        """Return the head and tail of the output, and whether anything is left out."""
        warning = LOST if self.lost else ""
        if not self.tail_offset and self.size + len(warning) <= MAX_OUTPUT_CHARS:
            return text(self.head) + warning, False
        head = self.head[: _boundary(self.head, HEAD_BYTES)]
        tail = self.tail[_boundary(self.tail, max(0, len(self.tail) - PAGE_BYTES + HEAD_BYTES)) :]
        missing = self.size - len(head) - len(tail)
        return text(head) + GAP.format(missing, len(head)) + text(tail) + warning, True

    def bare_page(self, offset: int | None, *, backwards: bool) -> tuple[str, list[int]]:
        """Return the page that starts or ends at the offset, or nearest to it, with its start, end and the size."""
        backwards, offset = backwards or offset is None, self.size if offset is None else min(offset, self.size)
        in_head = 0 < self.tail_offset >= offset if backwards else offset < min(len(self.head), self.tail_offset)
        data, base = (self.head, 0) if in_head else (self.tail, self.tail_offset)
        at = min(max(offset - base, 0), len(data))
        ends = (max(at - PAGE_BYTES, 0), at) if backwards else (at, min(at + PAGE_BYTES, len(data)))
        start, end = (_boundary(data, index) for index in ends)
        return text(data[start:end]), [base + start, base + end, self.size]

    def page(self, offset: int | None, *, running: bool) -> tuple[str, bool]:
        """Return one page of the output, and whether there is more than it shows."""
        before = after = ""
        if offset is None:
            offset = self.tail_offset + _boundary(self.tail, max(0, len(self.tail) - PAGE_BYTES))
            before = f"[From offset {offset}. Earlier output starts at offset 0.]\n" if offset else ""
        elif len(self.head) <= offset < self.tail_offset:
            before = f"[Bytes {len(self.head)} to {self.tail_offset} were not kept.]\n"
            offset = self.tail_offset
        elif offset > self.size:
            before, offset = f"[The output has only {self.size} bytes.]", self.size
        data, start = (self.head, offset) if offset < self.tail_offset else (self.tail, offset - self.tail_offset)
        shown = data[start : _boundary(data, start + PAGE_BYTES)]
        end = offset + len(shown)
        if end < self.size:
            after = f"\n[{self.size - end} more bytes. To read on, call `output` with offset {end}.]"
        elif running:
            after = f"\n[Still running. New output will start at offset {end - self.unsettled}.]"
        return before + text(shown) + after, bool(before) or end < self.size


def text(data: bytes) -> str:
    """Decode output and replace each NUL, which PostgreSQL and some model providers reject."""
    return data.decode(errors="replace").replace("\0", "\ufffd")


def _boundary(data: bytes, index: int) -> int:
    """Steps back to the start of a UTF-8 character."""
    for candidate in range(index, max(index - 4, -1), -1):
        if candidate >= len(data) or data[candidate] & 0xC0 != 0x80:
            return candidate
    return index
