"""A buffered connection that can turn to TLS at any point, which asyncio's streams can't once they have read ahead."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable

PIECE = 65536
_HELD = 16 * PIECE  # of what a peer sends while it is kept waiting
BROKEN = (OSError, EOFError, ValueError)  # a peer left, stalled or sent junk


class TooLongError(ValueError):
    def __str__(self) -> str:
        return "a line is too long"


class Wire:
    """A connection on which one task may read while another sends. Both must have ended before it is closed."""

    def __init__(self, connection: socket.socket, on_progress: Callable[[], None]) -> None:
        connection.setblocking(False)
        with contextlib.suppress(OSError):  # the peer has left already
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._on_progress = connection, on_progress
        self._link: _Plain | _Tls = _Plain(connection)
        self._unread = b""

    def close(self) -> None:
        self._socket.close()

    @property
    def quiet(self) -> bool:
        """Whether the peer has neither sent more nor left."""
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError) and not self._unread
        return False

    def has_left(self) -> bool:
        """Return whether the peer has closed the connection, reading ahead to find out. Use it only before TLS."""
        try:
            while len(self._unread) < _HELD:
                if not (data := self._socket.recv(PIECE)):
                    return True
                self._unread += data
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return False

    async def start_tls(self, context: ssl.SSLContext, server: str | None = None) -> None:
        """Turn to TLS, as a client of `server`, or else as the server."""
        self._link, self._unread = _Tls(self._link, context, server, self._unread), b""
        await self._link.shake_hands()

    async def peek(self) -> bytes:
        """Return the next bytes without consuming them. The result is empty only at the end."""
        if not self._unread:
            self._unread = await self._link.receive()
            self._on_progress()
        return self._unread

    async def read(self, most: int = PIECE) -> bytes:
        data = await self.peek()
        self._unread = data[most:]
        return data[:most]

    async def line(self, most: int) -> bytes:
        """Read a line of at most `most` bytes, with its ending."""
        line = b""
        while not line.endswith(b"\n"):
            if not (data := await self.peek()):
                raise EOFError
            line += await self.read(data.find(b"\n") + 1 or len(data))
            if len(line) > most:
                raise TooLongError
        return line

    async def send(self, data: bytes) -> None:
        if data:
            await self._link.send(data)
            self._on_progress()

    async def end(self) -> None:
        """Says that nothing more will be sent."""
        await self._link.end()


class _Plain:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    async def receive(self) -> bytes:
        await asyncio.sleep(0)  # or a fast peer would keep the loop to itself
        return await asyncio.get_running_loop().sock_recv(self._socket, PIECE)

    async def send(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self._socket, data)

    async def end(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)


class _Tls:
    def __init__(self, below: "_Plain | _Tls", context: ssl.SSLContext, server: str | None, early: bytes) -> None:
        self._below, self._sending = below, asyncio.Lock()
        self._in, self._out = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._in.write(early)
        self._tls = context.wrap_bio(self._in, self._out, server_side=server is None, server_hostname=server)

    async def shake_hands(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
                return await self._flush()
            except ssl.SSLWantReadError:
                await self._flush()
                if not await self._fill():
                    raise ConnectionResetError("the connection was closed") from None

    async def receive(self) -> bytes:
        while True:
            data = b""
            with contextlib.suppress(ssl.SSLWantReadError):
                with contextlib.suppress(ssl.SSLZeroReturnError):
                    while record := self._tls.read(PIECE):
                        data += record
                return data
            if data or not await self._fill():
                return data

    async def send(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    async def end(self) -> None:
        with contextlib.suppress(ssl.SSLError):  # it would wait for the peer's own goodbye
            self._tls.unwrap()
        await self._flush()
        await self._below.end()

    async def _fill(self) -> bool:
        return bool(self._in.write(await self._below.receive()))

    async def _flush(self) -> None:
        async with self._sending:
            if data := self._out.read():
                await self._below.send(data)
