"""Where a session's files and processes are: on the daemon's own system, or on a container engine's."""

import io
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
Pipe = io.FileIO | socket.socket


class Site:
    """The daemon's own system. Whatever touches a sandbox's files or processes is a function that a site runs.

    Such a function must be one that a module names. Paths are the same at every site. A `Pipe` that is passed or
    returned changes hands.
    """

    breaks = 0  # how often the way to the site has broken, which closed every pipe but ended no job

    def call(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Run the function at this site. Blocks, and raises `OSError` if the site can't be reached."""
        return function(*arguments)

    async def run(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Like `call`, for a function that is quick and safe to repeat. It outlasts a short break."""
        return function(*arguments)

    async def deliver(self, control: Path) -> None:
        """Show a sandbox its control folder as the daemon has it now."""

    async def open(self, fifo: Path, flags: int) -> Pipe:
        pipe = await self.run(_open, fifo, flags)
        os.set_blocking(pipe.fileno(), False)
        return pipe

    def accepting(self, name: str) -> socket.socket:
        """Return a socket that accepts the connections to a listener that this site holds."""
        return LISTENERS.pop(name)


HERE = Site()
LISTENERS: dict[str, socket.socket] = {}


def _open(fifo: Path, flags: int) -> Pipe:
    mode = {os.O_RDONLY: "r", os.O_WRONLY: "w", os.O_RDWR: "r+"}[flags]
    return io.FileIO(os.open(fifo, flags | os.O_NONBLOCK), mode)


def hold_open(fifo: Path) -> Pipe:
    """Return a writer of a FIFO that may have no reader yet."""
    return io.FileIO(os.open(fifo, os.O_RDWR | os.O_NONBLOCK), "w")


def nudge(fifo: Path) -> None:
    """Write nothing to a FIFO. If it has no other writer, that wakes its reader, which finds the end."""
    os.close(os.open(fifo, os.O_RDWR | os.O_NONBLOCK))
