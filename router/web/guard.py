"""Middleware that identifies each caller, and holds them to their quotas, before a request's body is read."""

import re
import time
from collections.abc import Hashable
from contextlib import ExitStack
from functools import partial

from fastapi import HTTPException, Request, Response
from fastapi.requests import HTTPConnection
from fastapi.responses import JSONResponse
from sqlalchemy.exc import DBAPIError
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nightdesk.daemon.protocol.frames import MAX_MIRROR_REQUEST_BYTES, MIRROR_PATH, ProtocolError
from nightdesk.router.access.people import Caller
from nightdesk.router.access.sign_in import Visitor
from nightdesk.router.peers import registry
from nightdesk.router.web import bodies, hooks
from nightdesk.router.web.api import triggers
from nightdesk.router.web.api.grants import peers
from nightdesk.router.web.bodies import SMALL_BYTES, Limit
from nightdesk.router.web.dashboard import app as dashboard
from nightdesk.router.web.dashboard.render import html
from nightdesk.router.web.deps import Service, bearer, has_token, identify, visitor_of
from nightdesk.router.web.mcp_server import route as mcp
from nightdesk.router.web.shares import MIB, Quotas
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import read_share
from nightdesk.shared.domain.history import audit

_API = Limit(MIB, 2000)
_TRIGGER = Limit(triggers.MAX_BODY_BYTES, _API.values)
_FORM = Limit(2**14, _API.values)
_GIT = Limit(MAX_MIRROR_REQUEST_BYTES, 10_000)
_HOOK_BYTES_A_VALUE = 32
_MOST_VALUES = 500_000  # of a webhook, or a machine's frame
_SLOW = re.compile(r"/v1/(search|recap|replay|usage|sessions/.*/(diff|changes|apply|pull|output))")
_PAGES = {path.split("/")[1] for path in dashboard.PAGES}
_STREAM_CHECK_SECONDS = 5
_NO_TOKEN = (
    "The bearer token is missing, wrong or revoked, or its person has to sign on to the dashboard again. "
    "The operator's is in api_token in the data folder"
)


class Guard:
    def __init__(self, app: ASGIApp, service: Service, shares: Quotas) -> None:
        self._app, self._service, self._shares = app, service, shares

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as held:
            if scope["type"] == "websocket":
                held.enter_context(audit.coming_from(audit.Origin("machine")))
                return await self._socket(held, HTTPConnection(scope), receive, send)
            request = Request(scope, receive)
            try:
                who = await self._admit(held, request)
            except HTTPException as refusal:
                return await _refused(refusal)(scope, receive, send)
            except DBAPIError as error:
                return await store_down(request, error)(scope, receive, send)
            send = self._while_allowed(request, self._sender(held, request, who, send))
            return await self._app(scope, self._receiver(held, request, who), send)

    async def _admit(self, held: ExitStack, request: Request) -> Hashable:
        """Identify the caller and take their quotas. Return their name, or for a stranger their address and route."""
        scope, shares, path = request.scope, self._shares, request.scope["path"]
        held.callback(read_share.reset, read_share.set(shares.reads(None)))
        if path == peers.PATH:
            return await self._admit_peer(held, request)
        is_api = path.startswith("/v1") or path == mcp.PATH
        if is_api and bearer(request):
            scope["caller"] = await identify(self._service, request)
        elif (path.startswith("/v1") or _is_page(request)) and (visitor := await visitor_of(self._service, request)):
            scope["caller"], scope["visitor"] = visitor.caller, visitor
        if known := scope.get("caller"):
            held.enter_context(audit.coming_from(_origin(known, scope.get("visitor"))))
        elif is_api:
            raise HTTPException(401, _NO_TOKEN, {"WWW-Authenticate": "Bearer"})
        place = path.split("/")[1 : 3 if path.startswith(hooks.PREFIX) else 2]
        who: Hashable = known.name if known else (request.client and request.client.host, *place)
        read_share.set(shares.reads(who))
        if known or request.method != "POST":
            await shares.requests.take(held, who)
        if path in ("/v1/events", mcp.PATH):
            await shares.streams.take(held, who)
        elif _SLOW.fullmatch(path):
            await shares.slow.take(held, who)
        return who

    async def _admit_peer(self, held: ExitStack, request: Request) -> Hashable:
        """A peer is never a `caller`, so its token opens no other route. Any of its requests may last like a stream."""
        if not (name := await self._service.store.read(registry.identify, bearer(request))):
            raise HTTPException(401, "This needs a token from `nightdesk peer add`", {"WWW-Authenticate": "Bearer"})
        request.scope["peer"], who = name, (peers.PATH, name)
        read_share.set(self._shares.reads(who))
        await self._shares.streams.take(held, who)
        return who

    def _receiver(self, held: ExitStack, request: Request, who: Hashable) -> Receive:
        """Return a `receive` that reads the body only when a route asks, which a badly signed webhook never does."""
        shares, known, unread = self._shares, request.scope.get("caller"), request.method not in ("GET", "HEAD")

        async def receive() -> Message:
            nonlocal unread
            if not unread:
                return await request.receive()
            unread = False
            length = None if "transfer-encoding" in request.headers else int(request.headers.get("content-length", 0))
            make_room = partial((shares.uploads if known else shares.hook_bodies).take, held, who)
            body = await bodies.read(request.receive, length, self._limit(request.scope["path"]), make_room)
            if not known:  # only now, or bodies that never come would keep out a webhook's true sender
                await shares.requests.take(held, who)
            return {"type": "http.request", "body": body}

        return receive

    def _limit(self, path: str) -> Limit:
        if channel := self._service.channels.get(path.removeprefix(hooks.PREFIX).partition("/")[0]):
            return Limit(channel.max_hook_bytes, min(channel.max_hook_bytes // _HOOK_BYTES_A_VALUE, _MOST_VALUES))
        if path.startswith(MIRROR_PATH):
            return _GIT
        if path in ("/v1/triggers", "/v1/chat", peers.PATH):
            return _TRIGGER
        return _API if path.startswith("/v1") or path == mcp.PATH else _FORM

    def _sender(self, held: ExitStack, request: Request, who: Hashable, send: Send) -> Send:
        """Return a `send` that sends a large answer in pieces, so it counts against its caller until it is read."""
        refused = False

        async def in_pieces(message: Message) -> None:
            nonlocal refused
            if message["type"] == "http.response.start":
                length = int(Headers(raw=message.get("headers", [])).get("content-length", 0))
                try:
                    if length > SMALL_BYTES:
                        await self._shares.answers.take(held, who, length)
                except HTTPException as refusal:
                    refused = True
                    await _refused(refusal)(request.scope, request.receive, send)
            if refused:
                return
            body, at = message.get("body", b""), 0
            while len(body) - at > SMALL_BYTES:
                await send({**message, "body": body[at : (at := at + SMALL_BYTES)], "more_body": True})
            await send({**message, "body": body[at:]} if at else message)

        return in_pieces

    def _while_allowed(self, request: Request, send: Send) -> Send:
        """Return a `send` that ends a stream, in place of its next piece, once its caller's access has changed."""
        caller, checked_at, is_stream, ended = request.scope.get("caller"), time.monotonic(), False, False

        async def checking(message: Message) -> None:
            nonlocal checked_at, is_stream, ended
            if message["type"] == "http.response.start":
                is_stream = "content-length" not in Headers(raw=message.get("headers", []))
            elif is_stream and message.get("body") and time.monotonic() - checked_at > _STREAM_CHECK_SECONDS:
                try:
                    is_allowed = await identify(self._service, request) == caller
                except DBAPIError:
                    is_allowed = False
                checked_at = time.monotonic()
                if not (is_allowed or ended):
                    ended = True
                    await send({"type": "http.response.body"})
            if not ended:
                await send(message)

        return checking if caller else send

    async def _socket(self, held: ExitStack, socket: HTTPConnection, receive: Receive, send: Send) -> None:
        async def receive_frame() -> Message:
            message = await receive()
            if bodies.structure(message.get("text") or message.get("bytes") or "", _MOST_VALUES):
                raise ProtocolError(f"a frame may have {_MOST_VALUES} JSON values")
            return message

        try:
            if not has_token(socket, self._service.pool_token):
                await self._shares.sockets.take(held, bearer(socket))
        except HTTPException as refusal:
            return await _refused(refusal)(socket.scope, receive, send)
        return await self._app(socket.scope, receive_frame, send)


def store_down(request: Request, error: DBAPIError) -> Response:
    """Return the 503 for a database failure. Only a known caller is told what the database said."""
    if "text/html" in request.headers.get("accept", ""):
        return html("unavailable", 503)
    cause = f": {headline(str(error.orig), 200)}" if request.scope.get("caller") else ""
    return JSONResponse({"detail": f"The database failed; try again{cause}"}, 503, {"Retry-After": "5"})


def _origin(caller: Caller, visitor: Visitor | None) -> audit.Origin:
    return audit.Origin("dashboard", caller.name, visitor.person) if visitor else audit.Origin("api", caller.name)


def _is_page(request: Request) -> bool:
    return request.scope["path"].removeprefix("/").partition("/")[0] in _PAGES


def _refused(refusal: HTTPException) -> Response:
    return JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
