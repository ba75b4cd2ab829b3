"""Masks secrets in the logs of ended jobs, on disk. What goes to the service is masked there, more finely.

A mask is as long as what it hides, so offsets hold, and a process that a job left behind can go on appending.
"""

import contextlib
import json
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from nightdesk.daemon.isolation import Folders
from nightdesk.daemon.jobs.logs.output import SEGMENT_BYTES
from nightdesk.daemon.protocol.secret_forms import PIECE, private_parts, spellings
from nightdesk.daemon.system import discard, read_untrusted

GONE = b"[This output may have held a secret, and is no longer kept.]\n"
_BREAKS = re.compile(rb"((?:[\r\n]|\x1b\[[0-9;]*[mK])+)")  # a secret may be wrapped, or coloured in part
_SEGMENT = re.compile(r"(j[\w-]+)\.(\d{1,18})")

Secrets = set[tuple[str, str]]  # names and values


def are_given(root: Path) -> bool:
    """Whether the session at `root` has ever had a secret."""
    return _record(root).exists()


def note_given(root: Path) -> None:
    _record(root).touch()


def mask_all(root: Path, secrets: Secrets) -> None:
    """Mask the logs that have changed, or delete them if the secrets are no longer known. Blocks."""
    folders, done = Folders.under(root), {}
    with contextlib.suppress(OSError, ValueError):
        done = json.loads(_record(root).read_text())
    logs: dict[str, dict[int, Path]] = {}
    for path in folders.spool.glob("j*.[0-9]*"):
        if named := _SEGMENT.fullmatch(path.name):
            logs.setdefault(named[1], {})[int(named[2])] = path
    masked = dict(done)
    for job, segments in logs.items():
        with contextlib.suppress(OSError):
            sizes = [[offset, path.lstat().st_size] for offset, path in sorted(segments.items())]
            if sizes == done.get(job) or (folders.control / f"{job}.alive").exists():
                continue
            if secrets:
                _mask_files([segments[offset] for offset, _ in sizes], secrets)
            else:
                discard(*segments.values(), folders.spool / f"{job}.kept")
                with (folders.spool / f"{job}.0").open("xb") as file:
                    sizes = [[0, file.write(GONE)]]
            masked[job] = sizes
    if masked != done:
        with contextlib.suppress(OSError):
            _record(root).write_text(json.dumps(masked))


def _mask_files(paths: list[Path], secrets: Secrets) -> None:
    segments = {path: read_untrusted(path, SEGMENT_BYTES) or b"" for path in [*paths[:1], *paths[1:][-3:]]}
    whole, at = mask(b"".join(segments.values()), secrets), 0
    for path, old in segments.items():
        new, at = whole[at : at + len(old)], at + len(old)
        if new != old:
            with open(os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "wb") as file:
                if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    file.write(new)


def mask(data: bytes, secrets: Secrets) -> bytes:
    flat = _BREAKS.sub(b"", data)
    spans = [(start, end, name) for name, value in secrets for start, end in _places(flat, value) if end]
    if not spans:
        return data
    hidden = bytearray(flat)
    for start, end, name in sorted(spans, key=lambda span: span[1] - span[0]):
        label = f"[secret {name}]".encode()
        hidden[start:end] = (label if len(label) <= end - start else b"").ljust(end - start, b"*")
    parts, at = _BREAKS.split(data), 0
    for index in range(0, len(parts), 2):
        parts[index], at = hidden[at : at + len(parts[index])], at + len(parts[index])
    return b"".join(parts)


def _places(flat: bytes, value: str) -> Iterator[tuple[int, int]]:
    """Yield the spans to mask. An address is masked only whole, since logs are full of longer ones on its host."""
    parts = private_parts(value)
    yield from _runs(flat, {spelling for part in parts for spelling in _spellings(part)})
    for spelling in _spellings(value) if parts != [value] else ():
        yield from (found.span() for found in re.finditer(re.escape(spelling) + rb"(?!/\w)", flat))


def _runs(flat: bytes, forms: set[bytes]) -> Iterator[tuple[int, int]]:
    """Yield the spans that match a piece of any form, in one pass: each piece covers a whole block of half its size."""
    for spelling in (each for each in forms if 0 < len(each) < PIECE):
        yield from (found.span() for found in re.finditer(re.escape(spelling), flat))
    half, start, end = PIECE // 2, 0, 0
    blocks, pieces = _pieces(forms, half), _pieces(forms, PIECE)
    for block in (at for at in range(0, len(flat), half) if flat[at : at + half] in blocks):
        for at in range(max(0, block - half + 1), block + 1):
            if flat[at : at + PIECE] in pieces:
                if at >= end:
                    yield start, end
                    start = at
                end = at + PIECE
    yield start, end


def _pieces(forms: set[bytes], size: int) -> set[bytes]:
    return {each[at : at + size] for each in forms for at in range(len(each) - size + 1)}


def _spellings(value: str) -> set[bytes]:
    return {_BREAKS.sub(b"", text.encode()) for text in spellings(value)}


def _record(root: Path) -> Path:
    return root / "masked.json"
