"""A sandbox's only ways out: an HTTP proxy, and granted TCP ports. They listen on its loopback, from the machine."""

import asyncio
import contextlib
import functools
import hmac
import secrets
import socket
from collections.abc import Callable, Coroutine
from dataclasses import replace

from nightdesk.daemon.network.access import SessionAccess
from nightdesk.daemon.network.proxy import mirror, upstream
from nightdesk.daemon.network.proxy.messages import ESTABLISHED, ITSELF, MIRRORS, Request, read_request
from nightdesk.daemon.network.proxy.requests import HEAD_SECONDS, Requests
from nightdesk.daemon.network.proxy.tunnels import tunnel
from nightdesk.daemon.network.proxy.wire import BROKEN, Wire
from nightdesk.daemon.network.targets import ProxyError, Target

CONNECTIONS = 128  # for each port of a sandbox; more wait their turn
ALL_CONNECTIONS = 1024  # at two descriptors each, this leaves the daemon half of its own
FETCHES = 8  # from mirrors, for each sandbox: as many as Git LFS makes, and half of what a router serves
IDLE_SECONDS = 600

_shared_slots = asyncio.Semaphore(ALL_CONNECTIONS)  # one for the process, like the limit that it protects


Serve = Callable[[socket.socket], Coroutine[None, None, None]]


class Proxy:
    def __init__(self, listener: socket.socket | None, access: SessionAccess, *, public: bool) -> None:
        """With no `listener`, jobs have the machine's own network, and are served only the mirrors."""
        self._access, self._public, self._only_mirrors = access, public, listener is None
        self._tasks: dict[asyncio.Task[None], int] = {}  # each with the sandbox's port that it serves
        self._fetches = asyncio.Semaphore(FETCHES)
        self.forwards: dict[int, Target] = {}
        self._path, port = MIRRORS, ITSELF.port
        if listener is None:  # any user of the machine can connect there, so the path is a secret
            listener = socket.create_server((ITSELF.host, 0))
            self._path, port = f"{MIRRORS}-{secrets.token_hex(16)}", listener.getsockname()[1]
        access.mirrors = f"http://{ITSELF.host}:{port}{self._path}"
        self._listen(listener, ITSELF.port, self._serve)

    def forward(self, listener: socket.socket, port: int, target: Target) -> None:
        """Join each connection to this port of the sandbox to one to the target."""
        self.forwards[port] = target
        self._listen(listener, port, functools.partial(self._join, target))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def closed(self) -> None:
        """Returns once the ports are free."""
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def withdraw(self, port: int) -> None:
        """Stop forwarding a port, and end its connections."""
        del self.forwards[port]
        tasks = [task for task, served in self._tasks.items() if served == port]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _listen(self, listener: socket.socket, port: int, serve: Serve) -> None:
        listener.setblocking(False)
        self._start(self._accept(listener, port, serve), port).add_done_callback(lambda _: listener.close())

    def _start(self, work: Coroutine[None, None, None], port: int) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks[task] = port
        task.add_done_callback(self._tasks.pop)
        return task

    async def _accept(self, listener: socket.socket, port: int, serve: Serve) -> None:
        slots = asyncio.Semaphore(CONNECTIONS)

        def served(_: object) -> None:
            slots.release()
            _shared_slots.release()

        while True:
            await slots.acquire()
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # out of descriptors, for now
                slots.release()
                await asyncio.sleep(1)
                continue
            with contextlib.ExitStack() as unless_served:
                unless_served.enter_context(client)
                await _shared_slots.acquire()
                unless_served.pop_all()
            self._start(serve(client), port).add_done_callback(served)

    async def _join(self, target: Target, connection: socket.socket) -> None:
        """Pass bytes both ways, unread. There is no time limit, since a query or a shell may be silent for hours."""
        with connection, contextlib.suppress(*BROKEN):
            try:
                addresses = await self._access.granted(target)
                server = await upstream.reach(target, addresses, None, lambda: None, tunnel=True)
            except ProxyError as error:
                self._access.refuse(target, str(error))
                return
            with contextlib.closing(server):
                await tunnel(Wire(connection, lambda: None), server, target, named=False)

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
        service, (top, _, rest) = self._access.machine.service, request.path[1:].partition("/")
        if service and request.target == ITSELF and hmac.compare_digest(f"/{top}".encode(), self._path.encode()):
            below, access = replace(request, path=f"/{rest}"), self._access
            async with self._fetches:
                return await mirror.pass_on(client, below, service, access.session, access.mirrors, progress)
        if self._only_mirrors:
            raise ProxyError(404, "that is not the address of a repository")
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
