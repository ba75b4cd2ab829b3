"""Downloads the files that people post, and uploads ours, always through our own homeserver."""

import mimetypes
import re
from collections.abc import Sequence

from mautrix.api import MediaPath, Method, Path
from pydantic import BaseModel, Field

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.matrix.api import Api, Json, RefusedError
from nightdesk.router.channels.matrix.events import File
from nightdesk.router.intake.incoming import MAX_FILES_BYTES, Attachment

_UPLOAD_SECONDS = 120
_ADDRESS = re.compile(r"mxc://[A-Za-z0-9\[][A-Za-z0-9.:\[\]-]*/[A-Za-z0-9_-]+")
_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class _Limits(BaseModel):
    most: int | None = Field(None, alias="m.upload.size")


class _Uploaded(BaseModel):
    content_uri: str


class Files:
    def __init__(self, api: Api) -> None:
        self._api = api

    async def fetch(self, files: Sequence[File]) -> tuple[list[Attachment], list[str]]:
        """Return a message's files, and a note for each that was left out."""
        fetched, notes = [], []
        for file in files:
            try:
                fetched.append(Attachment(file.name, await self._download(file.url)))
            except ChannelError as error:
                notes.append(f"[{file.name} was left out. {error}]")
        return fetched, notes

    async def _download(self, address: str) -> bytes:
        if not _ADDRESS.fullmatch(address):
            raise ChannelError("Matrix does not hold it")
        client, content = self._api.client, bytearray()
        url, token = client.get_download_url(address, authenticated=True), {"Authorization": f"Bearer {client.token}"}
        # The session drops the token if it is redirected to another host.
        async with self._api.deadline(), client.session.get(url, headers=token) as response:
            if response.status != 200:
                raise ChannelError(f"The Matrix server answered HTTP {response.status}")
            async for chunk in response.content.iter_any():
                content += chunk
                if len(content) > MAX_FILES_BYTES:
                    raise ChannelError(f"A file may have {MAX_FILES_BYTES // 2**20} MiB")
        return bytes(content)

    async def upload(self, file: Attachment) -> Json:
        """Return the content of a message that holds the file, or that says why the server would not take it."""
        kind, encoding = mimetypes.guess_type(file.name)
        kind = kind if kind and not encoding else "application/octet-stream"
        try:
            most = (await self._api.get(_Limits, Path.v1.media.config)).most
            if not file.content or len(file.content) > (most or len(file.content)):
                why = f"over the {most:,} bytes that the Matrix server takes" if file.content else "empty"
                return {"msgtype": "m.text", "body": f"{file.name} was not sent: it is {why}."}
            async with self._api.deadline(_UPLOAD_SECONDS):
                request = self._api.client.request(
                    Method.POST, MediaPath.v3.upload, file.content, {"Content-Type": kind}
                )
                address = _Uploaded.model_validate(await request).content_uri
        except RefusedError as error:
            return {"msgtype": "m.text", "body": f"{file.name} was not sent. {error}"}
        content = {"body": file.name, "url": address, "info": {"mimetype": kind, "size": len(file.content)}}
        return {"msgtype": "m.image" if kind in _PICTURES else "m.file", **content}
