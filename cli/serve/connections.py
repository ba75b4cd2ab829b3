"""Bounds how many connections a process holds, and how long one may take to ask or to listen.

uvicorn waits for ever for a request's head, and its own cap lets idle connections shut everyone else out. These
classes lean on its protocols' fields, which is why its minor version is pinned.
"""

import asyncio
import resource
import time
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

_OPEN_FILES = 16384
_CONNECTIONS = 1000
_HEAD_SECONDS = 10
_DEAF_SECONDS = 60
_READ_BYTES = 2**16


def _refusal(detail: bytes) -> bytes:
    body = b'{"detail": "%b"}' % detail
    return (
        b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 5\r\nConnection: close\r\n"
        b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    )


def raise_file_limit() -> None:
    """Raise the limit on open files. Many systems start a process with 1,024 or 256, and allow it far more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (_OPEN_FILES, 10240):  # macOS may refuse the first
        with suppress(ValueError, OSError):
            if 0 <= soft < wanted:
                resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < wanted else wanted, hard))
            return


def most() -> int:
    """Return how many connections to hold. Two thirds of the file descriptors are kept for all else."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _CONNECTIONS if soft < 0 else min(_CONNECTIONS, soft // 3)


class Http(H11Protocol):
    """HTTP with time limits. In a full process, a new connection replaces the spare one that is longest silent."""

    heard_at = 0.0
    _head_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None

    @property
    def spare(self) -> bool:
        """Return whether the connection may be dropped: it is idle, or has yet to finish its request."""
        return self._idle or (self.cycle.more_body and not self.cycle.response_started)

    @property
    def _idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.max_size = _READ_BYTES  # what asyncio reads at once, and so holds of a body that is made to wait
        self.heard_at = time.monotonic()
        self._head_timer = self.loop.call_later(_HEAD_SECONDS, transport.abort)
        if len(self.connections) <= most():
            return
        spare = (each for each in self.connections if isinstance(each, Http | Socket) and each.spare)
        oldest = min(spare, key=lambda each: each.heard_at)
        if oldest is self:
            transport.write(_refusal(b"The service has too many connections; try again"))
        oldest.transport.abort()
        if isinstance(oldest, Http):  # it is gone only at the loop's next turn, and others may come in this one
            self.connections.discard(oldest)
        oldest.heard_at = float("inf")

    def data_received(self, data: bytes) -> None:
        self.heard_at, before = time.monotonic(), self.cycle
        super().data_received(data)
        if self.cycle is not before or self.transport.get_protocol() is not self:
            if self._head_timer:
                self._head_timer.cancel()
            self._head_timer = None
        elif self._idle and not self._head_timer:  # part of a head, or the rest of a body that was refused
            self._head_timer = self.loop.call_later(_HEAD_SECONDS, self.transport.abort)

    def handle_websocket_upgrade(self, event: Any) -> None:
        if self.server_state.lame_duck:
            self.transport.write(_refusal(b"This router is shutting down; try another"))
            self.transport.close()
        else:
            super().handle_websocket_upgrade(event)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(_DEAF_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in filter(None, (self._head_timer, self._write_timer)):
            timer.cancel()


class Socket(WebSocketsSansIOProtocol):
    """A WebSocket that reads little until the app asks for a frame, which it does once it knows the machine."""

    heard_at = 0.0
    spare = True
    _unasked = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.heard_at = time.monotonic()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._unasked += len(data)
        if self.spare and self._unasked > _READ_BYTES:
            self.transport.pause_reading()

    async def receive(self) -> Any:
        if self.spare and self.handshake_complete:
            self.spare = False
            self.transport.resume_reading()
        return await super().receive()
