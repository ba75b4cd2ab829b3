"""A connection to a streamable HTTP server. It lasts for one call, so any router can make the next."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import httpx2
from mcp import Client, ClientSession
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CallToolResult

from nightdesk.router.access.oauth.logins import Logins, NoTokenError
from nightdesk.router.service_jobs.mcp.outcome import MAX_BYTES, TOO_LARGE, ServerError
from nightdesk.shared.settings.mcp import McpServer

Connection = tuple[ClientSession, Callable[[str, dict[str, Any]], Awaitable[CallToolResult]]]

_CONNECT_SECONDS = 20


class Bearer(httpx2.Auth):
    """Sends a login's token. A request that gets 401 was not carried out, so it is sent once more with a new one."""

    def __init__(self, logins: Logins, name: str) -> None:
        self._logins, self._name = logins, name
        self.sent: set[str] = set()

    async def async_auth_flow(self, request: httpx2.Request) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        for is_last in (False, True):
            try:
                token = await self._logins.token(self._name)
            except NoTokenError as error:
                raise ServerError(f"{error}.") from None
            request.headers["Authorization"] = f"Bearer {token}"
            self.sent.add(token)
            if (yield request).status_code != 401:
                return
            if not is_last:
                await self._logins.refused(self._name, token)
        raise ServerError(f"the server refused the token. The operator can run `nightdesk oauth login {self._name}`.")


@asynccontextmanager
async def connect(server: McpServer, auth: Bearer | None = None) -> AsyncIterator[Connection]:
    headers = httpx2.Headers({name: value.get_secret_value() for name, value in server.headers.items()})
    headers["Accept-Encoding"] = "identity"  # so that the limit on bytes is one on memory
    if server.token:
        headers["Authorization"] = f"Bearer {server.token.get_secret_value()}"
    timeout = httpx2.Timeout(None, connect=_CONNECT_SECONDS)
    hooks: dict[str, list[Callable[..., Any]]] = {"response": [partial(_check, (403,) if auth else (401, 403))]}
    async with httpx2.AsyncClient(auth=auth, headers=headers, timeout=timeout, event_hooks=hooks) as client:
        transport = streamable_http_client(str(server.url), http_client=client, max_sse_event_size=MAX_BYTES)
        async with Client(transport, cache=None, validate_tool_results=False) as connected:
            yield connected.session, connected.call_tool


async def _check(refusals: tuple[int, ...], response: httpx2.Response) -> None:
    """Explain a refusal and bound the response's size. The SDK names no status, and bounds no JSON body."""
    if response.request.method == "POST" and response.status_code in refusals:
        raise ServerError(f"the server refused the service's credentials (HTTP {response.status_code}).")
    if response.headers.get("Content-Encoding", "identity") != "identity":
        raise ServerError("the server compressed its answer, though it was asked not to.")
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    response.stream = _Bounded(response.stream)


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > MAX_BYTES:
                raise ServerError(f"{TOO_LARGE}.")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
