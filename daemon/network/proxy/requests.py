"""The HTTP requests that the proxy reads: plain ones, and all to a host that has secrets or is for downloads only."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable
from dataclasses import dataclass, replace

from nightdesk.daemon.network import trust
from nightdesk.daemon.network.access import Passage
from nightdesk.daemon.network.proxy import downloads, messages, upstream
from nightdesk.daemon.network.proxy.secrets import ResponseMasker, carrying, filled
from nightdesk.daemon.network.proxy.wire import BROKEN, Wire
from nightdesk.daemon.network.targets import ProxyError, Target

HEAD_SECONDS = 30
KEEP_SECONDS = 60  # between two requests on one connection


@dataclass
class Requests:
    """Serves one connection's requests. In a tunnel both sides are kept alive, or handshakes would make npm crawl."""

    client: Wire
    target: Target
    passage: Passage
    relay: upstream.Relay | None
    on_progress: Callable[[], None]
    tell: Callable[[str], None]  # gives the Worker a cause that a tool may not show
    _server: Wire | None = None
    _tunnelled: bool = False
    _secure: bool = False

    async def serve(self, request: messages.Request) -> None:
        try:
            await (self._tunnel() if request.method == "CONNECT" else self._exchange(request))
        finally:
            self._hang_up()

    async def _tunnel(self) -> None:
        self._tunnelled = True
        await self.client.send(messages.ESTABLISHED)
        async with asyncio.timeout(HEAD_SECONDS):
            if (await self.client.peek()).startswith(b"\x16"):
                await self._open()
        while await self.client.peek():
            async with asyncio.timeout(HEAD_SECONDS):
                request = await messages.read_request(self.client, self.target)
            if not await self._exchange(request):
                break

    async def _open(self) -> None:
        try:
            await self.client.start_tls(trust.server_context(self.passage.decision.certificate))
        except ssl.SSLError:
            self.tell(
                f"a program would not speak TLS with the proxy, which reads the requests to {self.target.host}. It "
                "must use HTTP/1.1, and trust the authorities in the file $SSL_CERT_FILE"
            )
            raise
        self._secure = True

    async def _exchange(self, request: messages.Request) -> bool:
        """Pass on one request and its response, and return whether another request may follow."""
        onward, body, screen = await self._onward(request)
        server, sent = await self._connected(), asyncio.Event()
        await server.send(onward.head())
        upload = asyncio.create_task(self._upload(server, body, onward, sent))
        try:
            response = await self._response(server, request, screen)
            keep = self._tunnelled and request.keeps_alive
            reusable = await self._pass_back(server, request, response, screen, keep=keep)
            if not (keep and sent.is_set()):
                return False
            # A server that ignores a body reads it as a request, which could swallow the next one with its secret.
            if request.length or not reusable:
                self._hang_up()
            await asyncio.wait([upload], timeout=KEEP_SECONDS)
            return upload.done()
        finally:
            upload.cancel()
            await asyncio.wait([upload])

    async def _onward(self, request: messages.Request) -> tuple[messages.Request, messages.Body, ResponseMasker | None]:
        decision, body = self.passage.decision, messages.read_body(self.client, request.length)
        if decision.access == "downloads":
            granted = carrying(request, decision.secrets) if self._secure else ()
            try:
                request, body = await downloads.narrowed(request, body, granted)
            except downloads.NoDownloadError as error:
                reason = decision.reason or f"{self.target.host} is allowed for downloads only"
                raise ProxyError(403, f"{error} is no download, and {reason}") from None
        elif decision.secrets and "websocket" in request.get("upgrade").lower():
            raise ProxyError(403, f"{self.target.host} has a secret, which could not be masked in a WebSocket")
        request, hidden = request.without(*messages.HOP_BY_HOP), [*decision.secrets.values()]
        if self._secure:
            request, made = filled(request, decision.secrets)
            hidden += made
        if not self._tunnelled:
            request = request.having("Connection", "close")
            if self.relay:
                request = replace(self.relay.signed(request), path=f"http://{request.get('host')}{request.path}")
                hidden += request.all("proxy-authorization")  # a proxy's error page may quote the request
        screen = ResponseMasker(hidden) if hidden else None
        return screen.request(request) if screen else request, body, screen

    async def _connected(self) -> Wire:
        if not (self._server and self._server.quiet):
            self._hang_up()
            way = self.target, self.passage.addresses, self.relay, self.on_progress
            self._server = await upstream.reach(*way, tunnel=self._tunnelled)
            if self._secure:
                try:
                    await upstream.secure(self._server, self.target)
                except ProxyError as error:
                    self.tell(str(error))
                    raise
        return self._server

    async def _upload(self, server: Wire, body: messages.Body, request: messages.Request, sent: asyncio.Event) -> None:
        """Send the body, then wait until the client sends more or leaves. Errors are the server's to answer."""
        with contextlib.suppress(*BROKEN):
            await messages.send_body(server, body, chunked=request.length == messages.CHUNKED)
            sent.set()
            if await self.client.peek():
                return
        with contextlib.suppress(*BROKEN):
            await server.end()

    async def _response(
        self, server: Wire, request: messages.Request, screen: ResponseMasker | None
    ) -> messages.Response:
        try:
            while (response := await messages.read_response(server)).status < 200:  # such as 100 Continue
                if response.status == 101:
                    raise ValueError("it changes the protocol")
                await self.client.send((screen.head(response) if screen else response).head())
            response.length(request)
        except ValueError as error:
            raise ProxyError(502, f"the answer of {self.target} can't be passed on: {error}") from None
        if self.relay and response.status == 407:
            raise self.relay.refusal(self.target, 407)
        decision = self.passage.decision
        is_bare = decision.access == "downloads" and not decision.secrets
        if is_bare and request.get("authorization") and 400 < response.status < 405:
            self.tell(
                f"{self.target.host} is for downloads only, so it was sent no credentials. The operator can give "
                f"it some: nightdesk secret set NAME --host {self.target.host}"
            )
        return response

    async def _pass_back(
        self,
        server: Wire,
        request: messages.Request,
        response: messages.Response,
        screen: ResponseMasker | None,
        *,
        keep: bool,
    ) -> bool:
        """Send the response to the client, and return whether the server takes another request."""
        length = response.length(request)
        reusable, body = response.keeps_alive and length >= messages.CHUNKED, messages.read_body(server, length)
        response = response.without(*messages.HOP_BY_HOP, "transfer-encoding", "trailer")
        if screen:
            response, body = screen.response(response, body, empty=not length)
        chunked = bool(length) and not response.get("content-length") and request.version == "HTTP/1.1"
        if chunked:
            response = response.having("Transfer-Encoding", "chunked")
        await self.client.send((response if keep else response.having("Connection", "close")).head())
        await messages.send_body(self.client, body, chunked=chunked)
        return reusable

    def _hang_up(self) -> None:
        if self._server:
            self._server.close()
            self._server = None
