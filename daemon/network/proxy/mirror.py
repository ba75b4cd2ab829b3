"""Passes a sandbox's git requests on to the service's mirrors. The machine's token is added here, outside it."""

import asyncio
import contextlib
import io
import re
import time
from collections.abc import Callable
from dataclasses import replace
from urllib.parse import urlsplit

from nightdesk.daemon.network.access import Service
from nightdesk.daemon.network.addresses import look_up
from nightdesk.daemon.network.proxy import messages, upstream
from nightdesk.daemon.network.proxy.wire import BROKEN, Wire
from nightdesk.daemon.network.targets import ProxyError, Target
from nightdesk.daemon.protocol.frames import MAX_MIRROR_REQUEST_BYTES, MIRROR_HEADER, MIRROR_PATH

AWAY_SECONDS = 60  # for a service that is restarting
# No segment starts with a dot and ends there or after another, so the request can't leave its session's path.
_PATH = re.compile(r"(/(?!\.\.?(/|\?|$))[A-Za-z0-9_.+-]+)+(\?service=[a-z-]+)?")
_PASSED = ("accept", "content-type", "content-encoding", "git-protocol")


async def pass_on(
    client: Wire, request: messages.Request, service: Service, session: str, address: str, progress: Callable[[], None]
) -> None:
    """Answer a request whose path is below `address`, where the sandbox finds the mirrors."""
    if request.method not in ("GET", "POST") or not _PATH.fullmatch(request.path):
        raise ProxyError(404, "that is not the address of a repository")
    if request.get("expect"):
        await client.send(b"HTTP/1.1 100 Continue\r\n\r\n")
    body = io.BytesIO()
    async for piece in messages.read_body(client, request.length):
        if body.tell() + body.write(piece) > MAX_MIRROR_REQUEST_BYTES:
            raise ProxyError(413, f"a request to a mirror may have {MAX_MIRROR_REQUEST_BYTES} bytes")
    url = urlsplit(service.url)
    own = {"Host": url.netloc, "Authorization": f"Bearer {service.token}", MIRROR_HEADER: address}
    own |= {"Content-Length": str(body.tell()), "Connection": "close"}
    fields = *(field for field in request.fields if field[0].lower() in _PASSED), *own.items()
    path = f"{url.path.rstrip('/')}{MIRROR_PATH}/{session}{request.path}"
    onward = replace(request, version="HTTP/1.1", fields=fields, path=path).head() + body.getvalue()
    server, response = await _answer(client, service, onward, progress)
    with contextlib.closing(server):
        await client.send(response.having("Connection", "close").head())
        while piece := await server.read():
            await client.send(piece)


async def _answer(
    client: Wire, service: Service, request: bytes, progress: Callable[[], None]
) -> tuple[Wire, messages.Response]:
    """Send the request until the service answers it. A first fetch can take longer than a gateway will wait."""
    give_up = time.monotonic() + AWAY_SECONDS
    while not client.has_left():
        with contextlib.ExitStack() as unless_answered:
            try:
                server = unless_answered.enter_context(contextlib.closing(await _connect(service, progress)))
                await server.send(request)
                response = await _response(client, server, progress)
            except (ProxyError, *BROKEN) as error:
                cause = str(error) or "it hung up"
            else:
                if response.status not in (429, 502, 503, 504):
                    unless_answered.pop_all()
                    return server, response
                if response.status == 504:
                    give_up = time.monotonic() + AWAY_SECONDS
                cause = f"it answered {response.status}"
        if time.monotonic() > give_up:
            raise ProxyError(502, f"the service's mirror can't be reached: {cause}")
        await asyncio.sleep(1)
    raise EOFError


async def _connect(service: Service, progress: Callable[[], None]) -> Wire:
    url = urlsplit(service.url)
    target = Target.parse(url.netloc, 443 if url.scheme == "https" else 80)
    relay = None if service.is_local else upstream.relay_for(target, tunnel=True)
    server = await upstream.reach(target, [] if relay else await look_up(target), relay, progress, tunnel=True)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(server.close)
        if url.scheme == "https":
            await upstream.secure(server, target)
        on_failure.pop_all()
    return server


async def _response(client: Wire, server: Wire, progress: Callable[[], None]) -> messages.Response:
    """Wait for the response for as long as the client does."""
    reading = asyncio.create_task(messages.read_response(server))
    try:
        while not (await asyncio.wait([reading], timeout=5))[0]:
            if client.has_left():
                raise EOFError
            progress()
        return reading.result()
    finally:
        reading.cancel()
        await asyncio.wait([reading])
