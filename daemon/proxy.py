"""A sandbox's only way out: an HTTP proxy that listens on its loopback and connects from the machine."""

import asyncio
import contextlib
import errno
import os
import socket
from collections.abc import AsyncIterator

from .door import Door
from .network import Address, Target
from .proxy_http import ESTABLISHED, HEAD_BYTES, Flow, ProxyError, Request, read_request

CONNECTIONS = 128  # for each sandbox; more wait their turn
ALL_CONNECTIONS = 1024  # at two descriptors each, this leaves the daemon half of its own
HEAD_SECONDS = 30
CONNECT_SECONDS = 30
ADDRESS_SECONDS = 10
IDLE_SECONDS = 600
BROKEN = (OSError, EOFError, ValueError, asyncio.LimitOverrunError)  # a peer left, stalled or sent junk

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_shared_slots = asyncio.Semaphore(ALL_CONNECTIONS)  # one for the process, like the limit that it protects


class Proxy:
    def __init__(self, listener: socket.socket, door: Door, *, public: bool) -> None:
        self._door, self._public = door, public
        self._slots = asyncio.Semaphore(CONNECTIONS)
        listener.setblocking(False)
        self._serving = asyncio.create_task(self._accept(listener))
        self._serving.add_done_callback(lambda _: listener.close())
        self._tasks = {self._serving}

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def closed(self) -> None:
        """Returns once the port is free."""
        await asyncio.wait([self._serving])

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            await self._slots.acquire()
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # out of descriptors, for now
                self._slots.release()
                await asyncio.sleep(1)
                continue
            with contextlib.ExitStack() as unless_served:
                unless_served.enter_context(client)
                await _shared_slots.acquire()
                unless_served.pop_all()
            task = asyncio.create_task(self._serve(client))
            self._tasks.add(task)
            task.add_done_callback(self._served)

    def _served(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._slots.release()
        _shared_slots.release()

    async def _serve(self, connection: socket.socket) -> None:
        with contextlib.suppress(*BROKEN):
            async with _closing(await asyncio.open_connection(sock=connection, limit=HEAD_BYTES)) as client:
                try:
                    async with asyncio.timeout(HEAD_SECONDS):
                        request = await read_request(client[0])
                    async with (
                        self._door.passage(request.target, public=self._public) as passage,
                        _closing(await _connect(request.target, passage.addresses)) as server,
                    ):
                        await _relay(request, client, server)
                except ProxyError as error:
                    await _answer(client, error)


async def _connect(target: Target, addresses: list[Address]) -> Streams:
    """Only to addresses that were checked."""
    cause = "timed out"
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(CONNECT_SECONDS):
            for address in addresses:
                try:
                    async with asyncio.timeout(ADDRESS_SECONDS):
                        return await asyncio.open_connection(str(address), target.port, limit=HEAD_BYTES)
                except OSError as error:
                    cause = os.strerror(error.errno or errno.ETIMEDOUT)
    raise ProxyError(502, f"can't reach {target}: {cause}")


async def _relay(request: Request, client: Streams, server: Streams) -> None:
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(IDLE_SECONDS) as idle:

        def progress() -> None:
            if not idle.expired():
                idle.reschedule(loop.time() + IDLE_SECONDS)

        up, down = Flow(client[0], server[1], progress), Flow(server[0], client[1], progress)
        if request.head is None:
            client[1].write(ESTABLISHED)
            flows = [asyncio.create_task(up.tunnel()), asyncio.create_task(down.tunnel())]
        else:
            server[1].write(request.head)
            flows = [asyncio.create_task(up.body(request.length)), asyncio.create_task(down.response())]
        try:
            await asyncio.gather(*flows)
        finally:
            for flow in flows:
                flow.cancel()


async def _answer(client: Streams, error: ProxyError) -> None:
    """Reads on for a moment, since closing with unread input resets the connection and loses the answer."""
    reader, writer = client
    writer.write(error.response())
    writer.write_eof()
    async with asyncio.timeout(2):
        while await reader.read(65536):
            pass


@contextlib.asynccontextmanager
async def _closing(streams: Streams) -> AsyncIterator[Streams]:
    """`close` would wait for ever on a peer that does not read, so writes are unbuffered and the end is abrupt."""
    streams[1].transport.set_write_buffer_limits(0)
    try:
        yield streams
    finally:
        streams[1].transport.abort()
