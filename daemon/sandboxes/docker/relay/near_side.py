"""The daemon's side of its relay: one container, started when first needed, that ends when the daemon does."""

import asyncio
import contextlib
import functools
import io
import math
import secrets
import socket
import stat
import struct
import threading
import time
import zipfile
from collections import deque
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from nightdesk.daemon import isolation
from nightdesk.daemon.isolation import RefusedError
from nightdesk.daemon.sandboxes.docker import address
from nightdesk.daemon.sandboxes.docker.relay import far_side
from nightdesk.daemon.sandboxes.docker.relay.link import NOTHING, Link
from nightdesk.daemon.sandboxes.sites import Arguments, Site
from nightdesk.daemon.system import in_thread, write_durably

T = TypeVar("T")

QUIET_SECONDS = 30  # a proxy on the way to the engine may drop a connection that says nothing
OUTAGE_SECONDS = 120  # an engine that is out of reach for longer counts as lost
_START = f"""
import asyncio, sys
with open("/code.zip", "wb") as code:
    code.write(sys.stdin.buffer.read(int(sys.argv[1])))
sys.path.insert(0, code.name)
from {far_side.__name__} import serve
asyncio.run(serve())
"""
_OUTPUT = struct.Struct("!B3xI")  # how the engine marks each piece of a container's output: which stream, how long


class Relay(Site):
    def __init__(self, data: Path) -> None:
        self.container: str | None = None
        self._data, self._starting, self._choosing = data, threading.Lock(), threading.Lock()
        self._link: Link | None = None
        self._broke_at = -math.inf
        self._serving: asyncio.Task[None] | None = None
        self._delivering: WeakValueDictionary[Path, threading.Lock] = WeakValueDictionary()
        self._loop = asyncio.new_event_loop()  # its own, so that any thread can wait for a call
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    @property
    def volume(self) -> str:
        """The name of the engine's volume that holds this daemon's sessions."""
        return (self._data / "volume").read_text()

    def call(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        result: T = self._wait(self._connected().call(function, arguments))
        return result

    async def run(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return await self._despite_breaks(lambda: self.call(function, *arguments))

    async def deliver(self, control: Path) -> None:
        await self._despite_breaks(lambda: self.send_control(control))

    def send_control(self, control: Path) -> None:
        """Send the files that differ, in the order of their names."""
        with self._choosing:
            turn = self._delivering.setdefault(control, threading.Lock())
        with turn:
            for name in self.call(far_side.compare, control, far_side.stamps(control)):
                try:
                    status, content = (control / name).stat(), (control / name).read_bytes()
                except FileNotFoundError:
                    continue
                self.call(far_side.put, control / name, content, stat.S_IMODE(status.st_mode), status.st_mtime_ns)

    def accepting(self, name: str) -> socket.socket:
        ours, theirs = socket.socketpair()
        listener = _Listener(fileno=theirs.detach())
        listener.waiting = deque()
        ours.setblocking(False)
        asyncio.run_coroutine_threadsafe(_feed(self._connected(), name, ours, listener.waiting), self._loop)
        return listener

    async def _despite_breaks(self, work: Callable[[], T]) -> T:
        """Do the work, and repeat it for a while if the link has just broken, since jobs go on without the link."""
        give_up = None
        while True:
            try:
                return await in_thread(work)
            except ConnectionError:
                if time.monotonic() > (give_up := give_up or self._broke_at + OUTAGE_SECONDS):
                    raise
            await asyncio.sleep(0.5)

    def _wait(self, work: Coroutine[None, None, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _connected(self) -> Link:
        with self._starting:
            if not (self._link and self._link.is_open):
                if not (self._data / "volume").exists():
                    write_durably(self._data / "volume", f"nightdesk-{secrets.token_hex(8)}")
                try:
                    with address.connect() as engine:
                        if self.container:  # it may not have heard of the break, and would take the FIFOs' bytes
                            with contextlib.suppress(OSError):
                                engine.remove(self.container)
                        command = ["python3", "-ISc", _START, str(len(_code()))]
                        self.container, stream = engine.start_relay(self._data, self.volume, command)
                except (RefusedError, OSError) as error:
                    raise ConnectionError(str(error)) from None
                self._link = self._wait(self._greet(stream))
            return self._link

    async def _greet(self, stream: socket.socket) -> Link:
        reader, writer = await asyncio.open_connection(sock=stream, limit=2**20)
        writer.write(_code())
        link, ready = Link(writer.write, is_relay=False), self._loop.create_future()
        self._serving = asyncio.create_task(self._serve(link, reader, writer, ready))
        try:
            await asyncio.wait_for(asyncio.shield(ready), address.PATIENCE_SECONDS)
        except TimeoutError:
            writer.close()
            await ready
        return link

    async def _serve(
        self, link: Link, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, ready: asyncio.Future[None]
    ) -> None:
        frames, complaint = asyncio.StreamReader(), b""
        tasks = asyncio.create_task(link.serve(frames)), asyncio.create_task(_keep_alive(link, ready))
        tasks[0].add_done_callback(lambda _: writer.close())
        with contextlib.suppress(EOFError, OSError):
            while True:
                stream, size = _OUTPUT.unpack(await reader.readexactly(_OUTPUT.size))
                piece = await reader.readexactly(size)
                if stream != 1:
                    complaint = (complaint + piece)[-2000:]
                    continue
                frames.feed_data(piece)
                if not ready.done():
                    ready.set_result(None)
        for task in tasks:
            task.cancel()
        if ready.done():
            self.breaks, self._broke_at = self.breaks + 1, time.monotonic()
        link.close()
        if not ready.done():
            cause = complaint.decode(errors="replace").strip() or "no answer"
            ready.set_exception(ConnectionError(f"The daemon's relay did not start in the container engine: {cause}"))


class _Listener(socket.socket):
    """Stands for a listener at the engine. It is readable when a connection waits, and answers when that is taken."""

    waiting: deque[socket.socket]

    def accept(self) -> tuple[socket.socket, Any]:
        self.recv(1)
        self.send(b".")
        return self.waiting.popleft(), ""


async def _feed(link: Link, name: str, signals: socket.socket, waiting: deque[socket.socket]) -> None:
    """Fetch a listener's connections one at a time, so that the rest wait in its sandbox."""
    loop = asyncio.get_running_loop()
    with signals, contextlib.suppress(OSError):
        while True:
            taken = asyncio.create_task(loop.sock_recv(signals, 1))  # or, if it is empty, the listener was closed
            arrival = asyncio.create_task(link.call(far_side.accept, (name,)))
            await asyncio.wait([taken, arrival], return_when=asyncio.FIRST_COMPLETED)
            if arrival.done() and not arrival.exception():
                waiting.append(arrival.result())
                with contextlib.suppress(OSError):
                    signals.send(b".")
                    if await taken:
                        continue
            arrival.cancel()
            await asyncio.gather(taken, arrival, return_exceptions=True)  # until the listener is closed
            await link.call(far_side.stop_listening, (name,))
            return


async def _keep_alive(link: Link, ready: asyncio.Future[None]) -> None:
    while True:
        await asyncio.sleep(QUIET_SECONDS)
        if ready.done():
            link.send(NOTHING)


@functools.cache
def _code() -> bytes:
    """Return an archive of the daemon's modules, so that the relay always runs the same version."""
    top, written = Path(isolation.__file__).parent, io.BytesIO()
    with zipfile.ZipFile(written, "w") as archive:
        archive.writestr("nightdesk/__init__.py", "")
        for module in top.rglob("*.py"):
            archive.writestr(f"nightdesk/daemon/{module.relative_to(top)}", module.read_bytes())
    return written.getvalue()
