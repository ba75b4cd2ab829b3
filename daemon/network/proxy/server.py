"""A sandbox's only way out: an HTTP proxy that listens on its loopback and connects from the machine."""

import asyncio
import contextlib
import functools
import socket
from collections.abc import Callable

from nightdesk.daemon.network.access import SessionAccess
from nightdesk.daemon.network.proxy import upstream
from nightdesk.daemon.network.proxy.messages import ESTABLISHED, Request, read_request
from nightdesk.daemon.network.proxy.requests import HEAD_SECONDS, Requests
from nightdesk.daemon.network.proxy.tunnels import tunnel
from nightdesk.daemon.network.proxy.wire import BROKEN, Wire
from nightdesk.daemon.network.targets import ProxyError

CONNECTIONS = 128  # for each sandbox; more wait their turn
ALL_CONNECTIONS = 1024  # at two descriptors each, this leaves the daemon half of its own
IDLE_SECONDS = 600

_shared_slots = asyncio.Semaphore(ALL_CONNECTIONS)  # one for the process, like the limit that it protects


class Proxy:
    def __init__(self, listener: socket.socket, access: SessionAccess, *, public: bool) -> None:
        self._access, self._public = access, public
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
        loop = asyncio.get_running_loop()

        def progress() -> None:
            if not idle.expired():
                idle.reschedule(loop.time() + IDLE_SECONDS)

        with connection, contextlib.suppress(*BROKEN):
            async with asyncio.timeout(IDLE_SECONDS) as idle:
                client = Wire(connection, progress)
                try:
                    async with asyncio.timeout(HEAD_SECONDS):
                        request = await read_request(client)
                    try:
                        await self._pass(client, request, progress)
                    except upstream.RelayError as error:
                        self._access.refuse(request.target, str(error))
                        raise
                except ProxyError as error:
                    await client.send(error.response())
                await _close_gently(client)

    async def _pass(self, client: Wire, request: Request, progress: Callable[[], None]) -> None:
        target, tunnelled = request.target, request.method == "CONNECT"
        relay, tell = upstream.relay_for(target, tunnel=tunnelled), functools.partial(self._access.refuse, target)
        async with self._access.passage(target, client.has_left, public=self._public, relayed=bool(relay)) as passage:
            decision = passage.decision
            try:
                if decision.secrets or decision.access == "downloads" or not tunnelled:
                    return await Requests(client, target, passage, relay, progress, tell).serve(request)
                server = await upstream.reach(target, passage.addresses, relay, progress, tunnel=True)
                with contextlib.closing(server):
                    await client.send(ESTABLISHED)
                    await tunnel(client, server, target, named=decision.named)
            except ProxyError as error:
                if error.status == 403:
                    tell(str(error))
                raise


async def _close_gently(client: Wire) -> None:
    """Close gently by reading on for a moment. Closing with unread input resets the connection and loses the answer."""
    await client.end()
    async with asyncio.timeout(2):
        while await client.read():
            pass
