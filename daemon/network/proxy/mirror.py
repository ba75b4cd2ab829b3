"""Passes a sandbox's git requests on to the service's mirrors. The machine's token is added here, outside it."""

import asyncio
import contextlib
import io
import re
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from typing import TypeVar
from urllib.parse import urlsplit

from nightdesk.daemon.network.access import Service
from nightdesk.daemon.network.addresses import look_up
from nightdesk.daemon.network.proxy import messages, upstream
from nightdesk.daemon.network.proxy.wire import BROKEN, Wire
from nightdesk.daemon.network.targets import ProxyError, Target
from nightdesk.daemon.protocol.frames import MAX_MIRROR_REQUEST_BYTES, MIRROR_HEADER, MIRROR_PATH

T = TypeVar("T")

AWAY_SECONDS = 60  # for a service that is restarting
STALLED_SECONDS = 15  # git sends something every five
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
    server, response, url = await _answer(
        client, service, partial(_onward, request, session, address, body.getvalue()), progress
    )
    with contextlib.closing(server):
        await client.send(response.having("Connection", "close").head())
        while piece := await _unless_moved(server.read(), service, url, STALLED_SECONDS):
            await client.send(piece)


def _onward(request: messages.Request, session: str, address: str, body: bytes, service: Service) -> bytes:
    url = urlsplit(service.url)
    own = {"Host": url.netloc, "Authorization": f"Bearer {service.token}", MIRROR_HEADER: address}
    own |= {"Content-Length": str(len(body)), "Connection": "close"}
    fields = *(field for field in request.fields if field[0].lower() in _PASSED), *own.items()
    path = f"{url.path.rstrip('/')}{MIRROR_PATH}/{session}{request.path}"
    return replace(request, version="HTTP/1.1", fields=fields, path=path).head() + body


async def _answer(
    client: Wire, service: Service, request: Callable[[Service], bytes], progress: Callable[[], None]
) -> tuple[Wire, messages.Response, str]:
    """Send the request until a router answers it, and say which. A first fetch can outlast a gateway's patience."""
    give_up = time.monotonic() + AWAY_SECONDS
    while not client.has_left():
        asked = replace(service)
        with contextlib.ExitStack() as unless_answered:
            try:
                asking = _ask(client, asked, request(asked), unless_answered, progress)
                server, response = await _unless_moved(asking, service, asked.url, 1)
            except (ProxyError, *BROKEN) as error:
                cause = str(error) or "it hung up"
            else:
                if response.status not in (429, 502, 503, 504):
                    unless_answered.pop_all()
                    return server, response, asked.url
                if response.status == 504:
                    give_up = time.monotonic() + AWAY_SECONDS
                cause = f"it answered {response.status}"
        if service.url != asked.url:
            give_up = time.monotonic() + AWAY_SECONDS
        elif time.monotonic() > give_up:
            raise ProxyError(502, f"the service's mirror can't be reached: {cause}")
        else:
            await asyncio.sleep(1)
    raise EOFError


async def _ask(
    client: Wire, service: Service, request: bytes, opened: contextlib.ExitStack, progress: Callable[[], None]
) -> tuple[Wire, messages.Response]:
    url = urlsplit(service.url)
    target = Target.parse(url.netloc, 443 if url.scheme == "https" else 80)
    relay = None if service.is_local else upstream.relay_for(target, tunnel=True)
    server = await upstream.reach(target, [] if relay else await look_up(target), relay, progress, tunnel=True)
    opened.callback(server.close)
    if url.scheme == "https":
        await upstream.secure(server, target)
    await server.send(request)

    def while_the_client_waits() -> None:
        if client.has_left():
            raise EOFError
        progress()

    return server, await _checked(messages.read_response(server), 5, while_the_client_waits)


async def _unless_moved(work: Coroutine[None, None, T], service: Service, url: str, seconds: float) -> T:
    """Wait for the router at `url`, but for no more than `seconds` once the daemon has left it. It may be frozen."""

    def check() -> None:
        if service.url != url:
            raise EOFError

    return await _checked(work, seconds, check)


async def _checked(work: Coroutine[None, None, T], seconds: float, check: Callable[[], None]) -> T:
    """Wait for `work`, and call `check` every so many `seconds`. It raises to end the wait."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=seconds))[0]:
            check()
        return task.result()
    finally:
        if task.cancel():
            await asyncio.wait([task])
