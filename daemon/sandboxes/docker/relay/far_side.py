"""What runs in the relay's container, as root, with the engine's volume at the path of the daemon's data folder."""

import asyncio
import contextlib
import os
import resource
import socket
import sys
import time
from pathlib import Path

from nightdesk.daemon.sandboxes.docker.relay.link import NOTHING, Link
from nightdesk.daemon.sandboxes.sites import LISTENERS
from nightdesk.daemon.system import discard, share_with_jobs

Stamp = tuple[int, int] | None  # a file's size and time of change, or None for a FIFO


async def serve() -> None:
    """Answer the daemon on standard input and output, until it has gone."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    loop, frames = asyncio.get_running_loop(), asyncio.StreamReader(2**20)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(frames), sys.stdin)
    output, _ = await loop.connect_write_pipe(asyncio.Protocol, sys.stdout)
    link = Link(output.write, is_relay=True)
    link.send(NOTHING)
    await link.serve(frames)
    os._exit(0)


def stamps(folder: Path) -> dict[str, Stamp]:
    found: dict[str, Stamp] = {}
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):
            status = entry.stat()
            if not entry.is_dir():
                found[entry.name] = (status.st_size, status.st_mtime_ns) if entry.is_file() else None
    return found


def compare(control: Path, wanted: dict[str, Stamp]) -> list[str]:
    """Delete what the daemon no longer has, make its new FIFOs, and return the names of the files that differ."""
    present = stamps(control)
    discard(*(control / name for name in present.keys() - wanted.keys()))
    for name in wanted.keys() - present.keys():
        if wanted[name] is None:
            os.mkfifo(control / name, 0o600)
            share_with_jobs(control / name)
    return sorted(name for name, stamp in wanted.items() if stamp and stamp != present.get(name))


def put(path: Path, content: bytes, mode: int, changed: int) -> None:
    """Replace a file whole, since a job may be reading it."""
    draft = path.with_name(".draft")
    try:
        draft.write_bytes(content)
        draft.chmod(mode)
        os.utime(draft, ns=(changed, changed))
        share_with_jobs(draft)
        draft.replace(path)
    finally:
        discard(draft)


def accept(name: str) -> socket.socket:
    """Wait for a connection. A job can open any number, so this must outlast running out of descriptors."""
    while True:
        try:
            return LISTENERS[name].accept()[0]
        except OSError:
            if name not in LISTENERS:
                raise
            time.sleep(1)


def stop_listening(start: str) -> None:
    """Close the listeners whose names start with this."""
    for name in list(LISTENERS):
        if name.startswith(start) and (listener := LISTENERS.pop(name, None)):
            with listener:
                listener.shutdown(socket.SHUT_RDWR)  # which wakes `accept`
