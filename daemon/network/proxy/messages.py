"""As much of HTTP/1.1 as the proxy needs. It writes each message anew, so both sides agree on where one ends."""

import re
import zlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Self

from nightdesk.daemon.isolation import PROXY_PORT
from nightdesk.daemon.network.proxy.wire import PIECE, TooLongError, Wire
from nightdesk.daemon.network.targets import ProxyError, Target

HEAD_BYTES = 65536
TOKEN = r"[!#$%&'*+.^_`|~0-9A-Za-z-]+"
HOP_BY_HOP = ("connection", "keep-alive", "proxy-connection", "proxy-authorization", "upgrade", "te")
ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
CHUNKED, UNTIL_CLOSED = -1, -2  # in place of a body's length
ITSELF, MIRRORS = Target("127.0.0.1", PROXY_PORT), "/mirrors"

Field = tuple[str, str]
Body = AsyncIterator[bytes]


@dataclass(frozen=True)
class Message:
    """The head of a request or response. Its text is Latin-1, which keeps every byte."""

    version: str
    fields: tuple[Field, ...]

    def all(self, name: str) -> list[str]:
        return [value for each, value in self.fields if each.lower() == name]

    def get(self, name: str) -> str:
        return ", ".join(self.all(name))

    def without(self, *names: str) -> Self:
        return replace(self, fields=tuple(field for field in self.fields if field[0].lower() not in names))

    def having(self, name: str, value: str) -> Self:
        return replace(self, fields=(*self.without(name.lower()).fields, (name, value)))

    @property
    def keeps_alive(self) -> bool:
        return self.version == "HTTP/1.1" and "close" not in self.get("connection").lower()

    def _length(self, otherwise: int) -> int:
        match self.get("transfer-encoding").lower(), [*{*self.all("content-length")}]:
            case "", []:
                return otherwise
            case "chunked", []:
                return CHUNKED
            case "", [digits] if re.fullmatch("[0-9]{1,19}", digits):
                return int(digits)
        raise ValueError("the body's length is unclear")

    def _written(self, first: str) -> bytes:
        return "\r\n".join([first, *(f"{name}: {value}" for name, value in self.fields), "\r\n"]).encode("latin-1")


@dataclass(frozen=True)
class Request(Message):
    method: str
    target: Target
    path: str

    @property
    def length(self) -> int:
        return self._length(0)

    def head(self) -> bytes:
        return self._written(f"{self.method} {self.path} {self.version}")


@dataclass(frozen=True)
class Response(Message):
    status: int
    reason: str

    def length(self, request: Request) -> int:
        return 0 if request.method == "HEAD" or self.status in (204, 304) else self._length(UNTIL_CLOSED)

    def head(self) -> bytes:
        return self._written(f"HTTP/1.1 {self.status} {self.reason}")


async def read_request(wire: Wire, tunnel: Target | None = None) -> Request:
    """Read a request to the proxy, or one inside a tunnel. Either way its Host header names its target."""
    try:
        first, *lines = await _lines(wire, strict=True) or [""]
        request = _inside(first, _fields(lines), tunnel) if tunnel else _for_proxy(first, _fields(lines))
        request.length  # noqa: B018 (it may raise)
    except TooLongError:
        raise ProxyError(431, f"the request's headers are over {HEAD_BYTES} bytes") from None
    except ValueError as error:
        raise ProxyError(400, f"not {'an HTTP/1.1' if tunnel else 'a proxy'} request: {error}") from None
    return request


def _for_proxy(first: str, fields: tuple[Field, ...]) -> Request:
    if tunnel := re.fullmatch(r"CONNECT ([!-~]+) (HTTP/1\.[01])", first):
        return Request(tunnel[2], (), "CONNECT", Target.parse(tunnel[1]), tunnel[1])
    first = first.replace(f" {MIRRORS}", f" http://{ITSELF}{MIRRORS}", 1)  # git asks for these without a proxy
    plain = re.fullmatch(rf"({TOKEN}) (?i:http)://([\w.:\[\]-]+)([/?][^\x00- ]*)? (HTTP/1\.[01])", first)
    if not plain or plain[1] == "CONNECT":
        raise ValueError("expected CONNECT host:port, or a method and a whole http:// URL")
    method, authority, path, version = plain.groups("")
    fields = ("Host", authority), *Message(version, fields).without("host").fields
    return Request(version, fields, method, Target.parse(authority, 80), "/" + path.removeprefix("/"))


def _inside(first: str, fields: tuple[Field, ...], tunnel: Target) -> Request:
    """Parse a request inside a tunnel. Its Host must be the tunnel's, since many sites can share an address."""
    if not (found := re.fullmatch(rf"({TOKEN}) (/[^\x00- ]*) (HTTP/1\.[01])", first)) or found[1] == "CONNECT":
        raise ValueError("expected a method and a path")
    message = Message(found[3], fields)
    authority = message.get("host") or str(tunnel)
    if Target.parse(authority, tunnel.port).host != tunnel.host:
        raise ProxyError(403, f"a request on a connection to {tunnel.host} names another host")
    return Request(found[3], (("Host", authority), *message.without("host").fields), found[1], tunnel, found[2])


async def read_response(wire: Wire) -> Response:
    """Read a response's head, or raise a `ValueError` that quotes none of it."""
    first, *lines = await _lines(wire) or [""]
    if not (found := re.fullmatch(r"(HTTP/1\.[01]) +([1-9][0-9][0-9])(?: ([^\r\x00]*))?", first)):
        raise ValueError("its first line is malformed")
    unfolded = re.sub(r"\n[ \t]+", " ", "\n".join(lines)).split("\n") if lines else []
    response = Response(found[1], _fields(unfolded), int(found[2]), found[3] or "")
    return response.without("content-length") if response.get("transfer-encoding") else response


async def _lines(wire: Wire, *, strict: bool = False) -> list[str]:
    lines, room = [], HEAD_BYTES
    while (line := await wire.line(room)) not in (b"\r\n", b"\n"):
        room -= len(line)
        # A bare line feed stays in a request's line, which is then refused.
        lines.append((line.removesuffix(b"\r\n") if strict else line.rstrip(b"\r\n")).decode("latin-1"))
    return lines


def _fields(lines: list[str]) -> tuple[Field, ...]:
    if not all(re.fullmatch(TOKEN + r":[^\r\n\x00]*", line) for line in lines):
        raise ValueError("a header is malformed")
    return tuple((name, value.strip(" \t")) for name, _, value in (line.partition(":") for line in lines))


async def read_body(wire: Wire, length: int) -> Body:
    """Yield a body's content, without chunk marks or trailers. Raise `EOFError` if it is cut short."""
    if length == UNTIL_CLOSED:
        while data := await wire.read():
            yield data
    elif length == CHUNKED:
        while size := _chunk_size(await wire.line(HEAD_BYTES)):
            async for data in read_body(wire, size):
                yield data
            if (await wire.line(2)).strip():
                raise ValueError("a chunk is malformed")
        await _lines(wire)
    while length > 0:
        if not (data := await wire.read(min(length, PIECE))):
            raise EOFError
        length -= len(data)
        yield data


def _chunk_size(line: bytes) -> int:
    if not (size := re.fullmatch(rb"([0-9A-Fa-f]{1,16})[ \t]*(;.*)?\r\n", line)):
        raise ValueError("a chunk is malformed")
    return int(size[1], 16)


async def send_body(wire: Wire, body: Body, *, chunked: bool) -> None:
    async for data in body:
        await wire.send(b"%x\r\n%s\r\n" % (len(data), data) if chunked and data else data)
    if chunked:
        await wire.send(b"0\r\n\r\n")


async def unpacked(body: Body) -> Body:
    """Decompress a body in pieces of bounded size, however well it was packed. gzip may have several members."""
    unpacker = None
    async for data in body:
        while data or (unpacker and not unpacker.eof):
            if not unpacker or unpacker.eof:
                unpacker = zlib.decompressobj(47)  # gzip or zlib, by its header
            try:
                piece = unpacker.decompress(data, PIECE)
            except zlib.error:
                raise ValueError("the body is not compressed as it says") from None
            data = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
            if not (piece or data):
                break
            yield piece
    if unpacker and not unpacker.eof:
        raise EOFError
