"""A connection whose bytes the proxy passes on unread, once it has seen whom they are for."""

import asyncio
import contextlib
import re
import ssl

from nightdesk.daemon.network.addresses import is_address
from nightdesk.daemon.network.proxy.messages import CHUNKED, HEAD_BYTES, read_body, read_request, send_body
from nightdesk.daemon.network.proxy.wire import Wire
from nightdesk.daemon.network.targets import ProxyError, Target

_TLS_RECORDS = range(20, 25)


async def tunnel(client: Wire, server: Wire, target: Target, *, named: bool) -> None:
    """Copy bytes both ways. If `named`, only this host is allowed, and not every site that shares its address."""

    async def up() -> None:
        if named and not is_address(target.host) and (start := await client.peek()):
            if start[0] in _TLS_RECORDS:
                await server.send(await _hello(client, target))
            elif re.match(rb"[A-Za-z]+ \S+ HTTP/1", start):
                await _requests(client, server, target)
        await _copy(client, server)

    flows = [asyncio.create_task(up()), asyncio.create_task(_copy(server, client))]
    try:
        await asyncio.gather(*flows)
    finally:
        for flow in flows:
            flow.cancel()
        await asyncio.wait(flows)


async def _copy(source: Wire, sink: Wire) -> None:
    while data := await source.read():
        await sink.send(data)
    await sink.end()


async def _hello(client: Wire, target: Target) -> bytes:
    """Read the TLS ClientHello, however it is split, check the name in it, and return its bytes."""
    names: list[str | None] = []
    context, incoming, seen = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO(), b""
    context.sni_callback = lambda _, name, __: names.append(name)
    reader = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    with contextlib.suppress(ssl.SSLError):  # as it must in the end, having no certificate
        while not names and len(seen) < HEAD_BYTES and (data := await client.read()):
            seen += data
            incoming.write(data)
            with contextlib.suppress(ssl.SSLWantReadError):
                reader.do_handshake()
    if not names:
        raise ProxyError(403, f"a connection to {target.host} does not start as TLS 1.2 or 1.3 does")
    if (names[0] or target.host).lower().removesuffix(".") != target.host:
        raise ProxyError(403, f"a TLS connection to {target.host} names another server")
    return seen


async def _requests(client: Wire, server: Wire, target: Target) -> None:
    while await client.peek():
        request = await read_request(client, target)
        await server.send(request.head())
        await send_body(server, read_body(client, request.length), chunked=request.length == CHUNKED)
        if request.get("upgrade"):
            return
