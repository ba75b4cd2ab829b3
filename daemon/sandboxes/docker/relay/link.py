"""Carries calls and any number of pipes over one stream of bytes. The daemon and its relay each run one end.

A pipe sends no more than a window ahead of what the other end has written out, so a slow reader holds up only its
own pipe, and memory is bounded.
"""

import asyncio
import builtins
import contextlib
import io
import itertools
import os
import pickle
import socket
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nightdesk.daemon.sandboxes.limits.usage import Level, Usage
from nightdesk.daemon.sandboxes.sites import Pipe
from nightdesk.daemon.system import in_thread

PIECE_BYTES = 2**16
WINDOW_BYTES = 4 * PIECE_BYTES
STALL_SECONDS = 900  # longer than the proxy keeps an idle connection
PROBE_SECONDS = 5
CALL, RETURN, DATA, WRITTEN, END, CLOSED, NOTHING = range(7)
_HEADER = struct.Struct("!BQI")  # the kind of frame, the call or pipe that it is about, and its length
_ERRORS = [each for each in vars(builtins).values() if isinstance(each, type) and issubclass(each, OSError)]
_DATA = {kind.__name__: kind for kind in (*_ERRORS, Level, Usage)} | {"PosixPath": Path}


class Link:
    def __init__(self, write: Callable[[bytes], object], *, is_relay: bool) -> None:
        self.is_open = True
        self._write, self._is_relay = write, is_relay
        self._ids = itertools.count(is_relay, 2)
        self._calls: dict[int, asyncio.Future[tuple[Any, OSError | None]]] = {}
        self._streams: dict[int, _Stream] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def call(self, function: Callable[..., Any], arguments: tuple[object, ...]) -> Any:
        if not self.is_open:
            raise _broken()
        answer = self._calls[number := next(self._ids)] = asyncio.get_running_loop().create_future()
        self.send(CALL, number, self._dump((function, arguments)))
        result, error = await asyncio.shield(answer)
        if error:
            raise error
        return result

    async def serve(self, frames: asyncio.StreamReader) -> None:
        """Handle frames until the other end has gone."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                kind, number, size = _HEADER.unpack(await frames.readexactly(_HEADER.size))
                self._handle(kind, number, await frames.readexactly(size))

    def close(self) -> None:
        self.is_open = False
        while self._calls:
            self._calls.popitem()[1].set_result((None, _broken()))
        for stream in self._streams.values():
            stream.receive(CLOSED, b"")

    def send(self, kind: int, number: int = 0, body: bytes = b"") -> None:
        if self.is_open:
            self._write(_HEADER.pack(kind, number, len(body)) + body)

    def _handle(self, kind: int, number: int, body: bytes) -> None:
        if kind == CALL and self._is_relay:
            try:
                function, arguments = self._load(body)  # at once, as the next frame may be for one of its pipes
            except Exception as error:
                self.send(RETURN, number, self._failure(error))
            else:
                self._keep(asyncio.create_task(self._answer(number, lambda: function(*arguments))))
        elif kind == RETURN:
            answer = self._calls.pop(number)
            try:
                answer.set_result(self._load(body))
            except OSError as error:
                answer.set_result((None, error))
        elif stream := self._streams.get(number):
            stream.receive(kind, body)

    async def _answer(self, number: int, work: Callable[[], object]) -> None:
        try:
            answer = self._dump((await in_thread(work), None))
        except Exception as error:
            answer = self._failure(error)
        self.send(RETURN, number, answer)

    def _failure(self, error: Exception) -> bytes:
        return self._dump((None, error if type(error) in _ERRORS else OSError(str(error))))

    def _dump(self, value: object) -> bytes:
        carry, ids = self._carry, self._ids

        class Writer(pickle.Pickler):
            def persistent_id(self, part: object) -> int | None:
                return carry(next(ids), part) if isinstance(part, Pipe) else None

        Writer(written := io.BytesIO(), protocol=5).dump(value)
        return written.getvalue()

    def _load(self, body: bytes) -> Any:
        carry, is_relay, send = self._carry, self._is_relay, self.send

        class Reader(pickle.Unpickler):
            def persistent_load(self, number: int) -> socket.socket:
                try:
                    ours, theirs = socket.socketpair()
                except OSError:
                    send(CLOSED, number)
                    raise
                carry(number, ours)
                return theirs

            def find_class(self, module: str, name: str) -> Any:
                """The daemon takes only data from the engine's side, so that nothing there can make it run code."""
                if name in _DATA:  # whatever its module, which for a path depends on Python's version
                    return _DATA[name]
                if is_relay:
                    return super().find_class(module, name)
                raise OSError(f"The engine's relay sent a {module}.{name}, which is not plain data.")

        return Reader(io.BytesIO(body)).load()

    def _carry(self, number: int, pipe: Pipe) -> int:
        stream = self._streams[number] = _Stream(pipe, lambda kind, body: self.send(kind, number, body))
        self._keep(task := asyncio.create_task(stream.finish()))
        task.add_done_callback(lambda _: self._streams.pop(number))
        return number

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


class _Stream:
    """Joins a socket or FIFO at this end to its twin at the other. Each direction of a socket ends by itself."""

    def __init__(self, pipe: Pipe, send: Callable[[int, bytes], None]) -> None:
        os.set_blocking(pipe.fileno(), False)
        self._pipe, self._send = pipe, send
        self._incoming: asyncio.Queue[bytes] = asyncio.Queue()
        self._ahead, self._caught_up = 0, asyncio.Event()
        self._reading, self._writing = asyncio.create_task(self._read()), asyncio.create_task(self._write())

    def receive(self, kind: int, body: bytes) -> None:
        if kind == WRITTEN:
            self._ahead -= int.from_bytes(body)
            self._caught_up.set()
            return
        self._incoming.put_nowait(body)
        if kind == CLOSED:
            self._reading.cancel()

    async def finish(self) -> None:
        with self._pipe:
            await asyncio.wait([self._reading, self._writing])
        self._send(CLOSED, b"")

    async def _read(self) -> None:
        if isinstance(self._pipe, io.FileIO) and not self._pipe.readable():
            return
        try:
            while data := await self._next():
                self._send(DATA, data)
                self._ahead += len(data)
                while self._ahead >= WINDOW_BYTES:
                    self._caught_up.clear()
                    await asyncio.wait_for(self._caught_up.wait(), STALL_SECONDS)
            self._send(END, b"")
            # Only a write tells a peer that has left from one that has finished sending.
            while isinstance(self._pipe, socket.socket) and not self._writing.done():
                self._pipe.send(b"")
                await asyncio.wait([self._writing], timeout=PROBE_SECONDS)
        except BlockingIOError:  # the peer is there, and behind
            pass
        except OSError:
            self._writing.cancel()

    async def _next(self) -> bytes:
        loop = asyncio.get_running_loop()
        while True:
            await self._until(loop.add_reader, loop.remove_reader)  # first, as a FIFO may not have its writer yet
            with contextlib.suppress(BlockingIOError):
                return os.read(self._pipe.fileno(), PIECE_BYTES)

    async def _write(self) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):
            while data := memoryview(await self._incoming.get()):
                size = len(data)
                while data:
                    try:
                        data = data[os.write(self._pipe.fileno(), data) :]
                    except BlockingIOError:
                        await asyncio.wait_for(self._until(loop.add_writer, loop.remove_writer), STALL_SECONDS)
                self._send(WRITTEN, size.to_bytes(4))
            if isinstance(self._pipe, socket.socket):
                self._pipe.shutdown(socket.SHUT_WR)
        if isinstance(self._pipe, io.FileIO):
            self._reading.cancel()

    async def _until(self, add: Callable[[int, Callable[[], None]], None], remove: Callable[[int], object]) -> None:
        ready = asyncio.Event()
        add(self._pipe.fileno(), ready.set)
        try:
            await ready.wait()
        finally:
            remove(self._pipe.fileno())


def _broken() -> OSError:
    return ConnectionError("The connection to the container engine broke. Try again.")
