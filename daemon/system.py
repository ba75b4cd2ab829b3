"""Files and threads, as the rest of the daemon needs them."""

import asyncio
import contextlib
import functools
import os
import shutil
import stat
import threading
from collections.abc import Callable
from concurrent.futures import Future
from importlib import resources
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


@functools.cache
def script(name: str) -> str:
    return resources.files(__package__).joinpath("scripts", name).read_text(encoding="utf-8")


async def in_thread(work: Callable[[], T]) -> T:
    """Run `work` on a new thread. With no pool, slow work delays neither other sessions nor the daemon's exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


def write_durably(path: Path, text: str) -> None:
    """Write a file so that after a power cut it is whole or unchanged."""
    draft = path.with_name(path.name + ".draft")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def read_untrusted(path: Path, limit: int) -> bytes | None:
    """Reads a file that a job could have replaced. None unless it is a regular file.

    Only the last part of the path is guarded, so its folder must be one that jobs can't replace.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        status = os.fstat(descriptor)
        return os.read(descriptor, min(limit, status.st_size)) if stat.S_ISREG(status.st_mode) else None
    finally:
        os.close(descriptor)


def share_with_jobs(path: Path) -> None:
    """Under a root daemon, give a file to the owner of its folder, since a container's user is never root."""
    if os.geteuid() == 0:
        os.chown(path, path.parent.stat().st_uid, -1)


def discard(*paths: Path) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()


def remove_tree(root: Path) -> None:
    """Delete a tree without following links, first opening up read-only folders such as Go leaves."""

    def open_up(folder: Path) -> None:
        with contextlib.suppress(OSError):
            if not folder.is_symlink():
                folder.chmod(0o700)

    open_up(root)
    for folder, names, _ in os.walk(root):
        for name in names:
            open_up(Path(folder, name))
    shutil.rmtree(root, ignore_errors=True)
