"""The read-only git server from which a pool machine's sessions fetch the repositories that they are granted."""

import asyncio
import logging
import re
import zlib
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing
from typing import Any

import httpx
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse, RedirectResponse, StreamingResponse
from pydantic import ValidationError
from starlette.types import Receive, Scope, Send

from nightdesk.daemon.protocol.frames import MAX_MIRROR_REQUEST_BYTES, MIRROR_HEADER, MIRROR_PATH
from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.forge.mirrors import Mirror
from nightdesk.router.machines import offers
from nightdesk.router.service_jobs.mirrors import lfs, upload_pack
from nightdesk.router.web.deps import Served, has_token
from nightdesk.shared.base.errors import ServiceJobError
from nightdesk.shared.settings.channel_registry import CHANNELS

log = logging.getLogger(__name__)

_PATH = re.compile(r"(.+?)(?:\.git)?/(info/refs|git-upload-pack|git-receive-pack|info/lfs/.+)")
_LFS_FILE = re.compile(r"info/lfs/objects/([0-9a-f]{64})/([0-9]{1,18})")
_NO_PUSH = "Nothing can be pushed from here. Commit your work, and call the open_pull_request tool."

routes = APIRouter()


class _Stream(StreamingResponse):
    """A streamed answer that lets go of all that it holds when it ends, however it ends."""

    def __init__(self, content: AsyncIterator[bytes], media_type: str, held: AsyncExitStack) -> None:
        super().__init__(content, media_type=media_type, headers={"X-Accel-Buffering": "no"})
        self._content: Any = content
        self._held = held.pop_all()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._held, aclosing(self._content):
            await super().__call__(scope, receive, send)


@routes.api_route(MIRROR_PATH + "/{session}/{source}/{path:path}", methods=["GET", "POST"], include_in_schema=False)
async def serve_mirror(session: str, source: str, path: str, request: Request, service: Served) -> Response:
    if not has_token(request, service.pool_token):
        return PlainTextResponse("Only a pool machine may fetch from a mirror.", 403)
    granted, is_public = await service.store.read(offers.repositories_of, session, service.settings)
    if source not in granted.values() or not (asked := _PATH.fullmatch(path)):
        return PlainTextResponse("This session is granted no such repository.", 403)
    action = asked[2]
    name = next((name for name in granted if (name.lower(), granted[name]) == (asked[1].lower(), source)), None)
    if name is None:  # git sends here any address that starts like a granted one. It may go there, with no token
        query = f"?{request.url.query}" if request.url.query else ""
        return RedirectResponse(offers.address(service.settings, source, path) + query)
    if "git-receive-pack" in (action, request.query_params.get("service")):
        return PlainTextResponse(_NO_PUSH, 403)
    async with AsyncExitStack() as held:
        try:
            mirror = await held.enter_async_context(service.mirrors.use(source, name))
            if action.startswith("info/lfs/"):
                address = f"{request.headers.get(MIRROR_HEADER)}/{source}/{name}.git/info/lfs/objects"
                return await _lfs(request, mirror, action, address, held)
            return await _git(request, mirror, source, action, held, service.mirrors.serving)
        except ServiceJobError as error:
            return _failure(action, str(error))
        except (ChannelError, httpx.HTTPError, OSError) as error:
            log.warning("The mirror of %s failed: %r", name, error)
            cause = "the operator's log has the cause" if is_public else str(error) or type(error).__name__
            return _failure(action, f"The service could not fetch {name}: {cause}")


async def _git(
    request: Request, mirror: Mirror, source: str, action: str, held: AsyncExitStack, serving: asyncio.Semaphore
) -> Response:
    body = None if action == "info/refs" else await request.body()
    if body and request.headers.get("content-encoding") == "gzip":
        unpacker = zlib.decompressobj(zlib.MAX_WBITS | 16)
        try:
            body = unpacker.decompress(body, MAX_MIRROR_REQUEST_BYTES)
        except zlib.error:
            return PlainTextResponse("The request is not gzip.", 400)
        if not unpacker.eof:
            return PlainTextResponse(f"A request may have {MAX_MIRROR_REQUEST_BYTES} bytes.", 413)
    protocol = "version=2" if "version=2" in request.headers.get("git-protocol", "") else ""
    await upload_pack.prepare(mirror, CHANNELS[source], body, protocol)
    await held.enter_async_context(serving)
    media_type = f"application/x-git-upload-pack-{'advertisement' if body is None else 'result'}"
    return _Stream(upload_pack.answer(mirror, body, protocol), media_type, held)


async def _lfs(request: Request, mirror: Mirror, action: str, address: str, held: AsyncExitStack) -> Response:
    if found := _LFS_FILE.fullmatch(action):
        file = lfs.File(oid=found[1], size=int(found[2]))
        return _Stream(await lfs.content(mirror, file, held), "application/octet-stream", held)
    if action != "info/lfs/objects/batch":
        return _failure(action, "The mirror has no locks.", 404)
    try:
        batch = lfs.Batch.model_validate_json(await request.body())
    except ValidationError:
        return _failure(action, "That is not a batch of up to 1,000 files.")
    if batch.operation != "download":
        return _failure(action, _NO_PUSH)
    return JSONResponse(await lfs.locate(mirror, batch.objects, address), media_type=lfs.MEDIA_TYPE)


def _failure(action: str, words: str, status: int = 422) -> Response:
    """Return an error in the form whose words the client shows at this point."""
    if action == "git-upload-pack":
        return Response(upload_pack.packet(f"ERR {words}"), media_type="application/x-git-upload-pack-result")
    if action == "info/refs":
        return PlainTextResponse(words, status)
    return JSONResponse({"message": words}, status, media_type=lfs.MEDIA_TYPE)
