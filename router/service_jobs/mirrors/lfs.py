"""Git LFS's files. Each is passed on as it comes from the forge, and kept beside the mirror for the next session."""

import asyncio
import hashlib
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import httpx
from pydantic import BaseModel, Field

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.forge.mirrors import Mirror

MEDIA_TYPE = "application/vnd.git-lfs+json"
_PIECE = 2**18
_SECONDS = 60


class File(BaseModel):
    oid: str = Field(pattern="^[0-9a-f]{64}$")
    size: int = Field(ge=0)


class Batch(BaseModel):
    operation: str
    objects: list[File] = Field(max_length=1000)


async def locate(mirror: Mirror, files: list[File], address: str) -> dict[str, Any]:
    """Return the answer to a batch request: where under `address` each file is, or why it can't be had."""
    lacking = [file for file in files if not _path(mirror, file).exists()]
    async with httpx.AsyncClient(timeout=_SECONDS) as http:
        there = await _ask_forge(http, mirror, lacking) if lacking else {}

    def entry(file: File) -> dict[str, Any]:
        if error := there.get(file.oid, {}).get("error"):
            return file.model_dump() | {"error": error}
        download = {"href": f"{address}/{file.oid}/{file.size}"}
        return file.model_dump() | {"authenticated": True, "actions": {"download": download}}

    return {"transfer": "basic", "objects": [*map(entry, files)]}


async def content(mirror: Mirror, file: File, held: AsyncExitStack) -> AsyncIterator[bytes]:
    """Return the file's content, which can be read until `held` closes."""
    if (path := _path(mirror, file)).exists():
        return _read(path)
    http = await held.enter_async_context(httpx.AsyncClient(timeout=_SECONDS))
    action = (await _ask_forge(http, mirror, [file])).get(file.oid, {}).get("actions", {}).get("download")
    if not action:
        raise ChannelError(f"the forge has no LFS file {file.oid}", permanent=True)
    url, forge, headers = httpx.URL(action["href"]), httpx.URL(mirror.remote.url), httpx.Headers(action.get("header"))
    headers.pop("transfer-encoding", None)  # GitLab gives one, which is meant for uploads
    if (url.scheme, url.netloc) == (forge.scheme, forge.netloc):
        headers.setdefault("authorization", mirror.remote.authorization)
    response = await held.enter_async_context(http.stream("GET", url, headers=headers, follow_redirects=True))
    return _kept(_checked(response), path)


async def _ask_forge(http: httpx.AsyncClient, mirror: Mirror, files: list[File]) -> dict[str, dict[str, Any]]:
    response = await http.post(
        f"{mirror.remote.url.removesuffix('.git')}.git/info/lfs/objects/batch",
        headers={"authorization": mirror.remote.authorization, "accept": MEDIA_TYPE, "content-type": MEDIA_TYPE},
        json=Batch(operation="download", objects=files).model_dump() | {"transfers": ["basic"]},
    )
    return {each["oid"]: each for each in _checked(response).json()["objects"]}


def _checked(response: httpx.Response) -> httpx.Response:
    if not response.is_success:
        raise ChannelError(f"its LFS server answered {response.status_code}", permanent=response.is_client_error)
    return response


def _path(mirror: Mirror, file: File) -> Path:
    return mirror.root / "lfs" / file.oid


async def _read(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while piece := await asyncio.to_thread(file.read, _PIECE):
            yield piece


async def _kept(response: httpx.Response, path: Path) -> AsyncIterator[bytes]:
    """Yield the response's content, and store it if it is whole. A full disk costs only the stored copy."""
    path.parent.mkdir(exist_ok=True)
    digest, is_whole = hashlib.sha256(), True
    with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
        async for piece in response.aiter_bytes(_PIECE):
            digest.update(piece)
            try:
                is_whole = is_whole and await asyncio.to_thread(draft.write, piece) == len(piece)
            except OSError:
                is_whole = False
            yield piece
        if is_whole and digest.hexdigest() == path.name:
            with suppress(OSError):
                await asyncio.to_thread(os.fsync, draft.fileno())
                os.link(draft.name, path)
