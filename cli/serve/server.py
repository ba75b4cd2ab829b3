"""Serves the HTTP app as one task among others."""

import asyncio
import signal
import socket
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext
from types import FrameType

import uvicorn
from fastapi import FastAPI

from nightdesk.cli.serve import connections
from nightdesk.daemon.protocol import frames
from nightdesk.shared.base.broker import Signal

_LAST_REQUESTS_SECONDS = 3


class Server(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        config = uvicorn.Config(
            app,
            http=connections.Http,
            ws=connections.Socket,
            backlog=16,  # how many asyncio accepts at once, before any of them can be counted
            lifespan="off",
            log_config=None,
            access_log=False,
            ws_max_size=frames.MAX_FRAME_BYTES,
            ws_per_message_deflate=False,
            timeout_keep_alive=75,  # longer than clients keep a connection, so we never close one as they use it
            timeout_graceful_shutdown=_LAST_REQUESTS_SECONDS,
        )
        super().__init__(config)
        self._exiting = Signal()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(2048)  # asyncio has given the kernel's queue that small number too

    async def main_loop(self) -> None:
        """Wake once a second, to set the Date header. uvicorn's own loop looks ten times as often for a signal."""
        while not await self.on_tick(0):
            await self._exiting.next(1)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self._exiting.set()

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Install no handlers. uvicorn's raise the signal again, which would end the process before turns park."""
        return nullcontext()

    def turn_away(self) -> None:
        """Have clients go to another router: machines now, and the others after their next answer."""
        self.server_state.lame_duck = True
        for connection in list(self.server_state.connections):
            if isinstance(connection, connections.Socket):
                connection.shutdown()
            else:
                connection.retire(within=0)

    def allow_last_requests(self, seconds: float) -> None:
        """Give the requests that are under way when the port closes this long, if that is longer than usual."""
        self.config.timeout_graceful_shutdown = max(_LAST_REQUESTS_SECONDS, round(seconds))

    async def until_signalled(self, listener: socket.socket, drain: Callable[[], Coroutine[None, None, None]]) -> None:
        """Serve until a signal. The first SIGTERM runs `drain` while still serving; any other stops at once."""
        draining: list[asyncio.Task[None]] = []

        def signalled(number: int) -> None:
            if number == signal.SIGTERM and not draining:
                draining.append(asyncio.create_task(drain()))
                draining[0].add_done_callback(lambda _: self.handle_exit(number, None))
            else:
                self.force_exit = self.should_exit
                self.handle_exit(number, None)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, signalled, number)
        await self.serve([listener])


def local_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
