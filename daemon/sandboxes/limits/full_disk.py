"""Frees a disk that a job filled faster than it could be stopped. While it is full, no job could delete a thing."""

import contextlib
import os
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from nightdesk.daemon.isolation import Folders

ROOM_BYTES = 64 * 2**20  # or a twentieth of a smaller disk
LARGE_BYTES = 16 * 2**20
RECENT_SECONDS = 60
FREEING_SECONDS = 0.5  # for the files that only the sandbox's processes held


def make_room(root: Path, began: float) -> list[str]:
    """If the disk is full, delete an ended sandbox's newest large files, and return their names. Blocks."""
    if not _is_full(root):
        return []
    time.sleep(FREEING_SECONDS)
    deleted = []
    for _, name, path in sorted(_large_files(root, max(began, time.time() - RECENT_SECONDS)), reverse=True):
        with contextlib.suppress(OSError):
            if _is_full(root):
                path.unlink()
                deleted.append(ascii(name)[1:-1])
    return deleted


def _is_full(root: Path) -> bool:
    disk = shutil.disk_usage(root)
    return disk.free < min(ROOM_BYTES, disk.total / 20)


def _large_files(root: Path, since: float) -> Iterator[tuple[int, str, Path]]:
    folders = Folders.under(root)
    for top in (folders.workspace, folders.home, folders.spool):
        for folder, subfolders, names in os.walk(top):
            for path in (Path(folder, name) for name in (*subfolders, *names)):
                with contextlib.suppress(OSError):
                    file = path.lstat()
                    if stat.S_ISDIR(file.st_mode) and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                        path.chmod(file.st_mode | stat.S_IRWXU)
                    elif stat.S_ISREG(file.st_mode) and file.st_ctime >= since and file.st_blocks * 512 >= LARGE_BYTES:
                        yield file.st_blocks, str(path.relative_to(top.parent)), path
