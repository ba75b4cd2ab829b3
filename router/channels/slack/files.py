"""Downloads the files that people post in Slack."""

import asyncio
from collections.abc import Sequence

import httpx

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.hub import Hub
from nightdesk.router.channels.slack.api import TIMEOUT, Api
from nightdesk.router.channels.slack.events import File
from nightdesk.router.intake.incoming import MAX_FILES_BYTES, Attachment

_REDIRECTS = 5
_TOO_LARGE = f"a message's files are limited to {MAX_FILES_BYTES // 2**20} MiB"


class Files:
    def __init__(self, hub: Hub, api: Api) -> None:
        self._hub, self._api = hub, api

    async def fetch(self, files: Sequence[File]) -> tuple[list[Attachment], list[str]]:
        """Return one message's files, and a note for each that was left out."""
        fetched, notes, left = [], [], MAX_FILES_BYTES
        for file in files:
            try:
                fetched.append(await self._one(file, left))
                left -= len(fetched[-1].content)
            except ChannelError as error:
                notes.append(f"[{file.label} was left out: {error}]")
        return fetched, notes

    async def _one(self, file: File, most: int) -> Attachment:
        if file.file_access == "check_file_info":  # in a shared channel, the event has only the id
            file = File.model_validate((await self._api.ask("files.info", file=file.id))["file"])
        if file.size > most:
            raise ChannelError(_TOO_LARGE)
        try:
            if file.is_external or not self._api.owns(url := httpx.URL(file.url_private_download or "")):
                raise ChannelError("Slack does not hold it")
            async with asyncio.timeout(TIMEOUT):
                return Attachment(file.label, await self._download(url, file, most))
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
            raise ChannelError(f"the download failed ({type(error).__name__})") from None

    async def _download(self, url: httpx.URL, file: File, most: int) -> bytes:
        """Download a file. The token follows redirects among Slack's hosts, and is dropped once one leaves them."""
        headers = {"Authorization": f"Bearer {self._api.client.token}"}
        for _ in range(_REDIRECTS + 1):
            request = self._hub.http.stream("GET", url, headers=headers, follow_redirects=False, timeout=TIMEOUT)
            async with request as response:
                if not response.has_redirect_location:
                    return await _content(response, file, most)
                before, url = url, url.join(response.headers["Location"])
            if url.scheme not in ("https", before.scheme):
                raise ChannelError("its address leads to one that is not encrypted")
            headers = headers if self._api.owns(url) else {}
        raise ChannelError("its address redirects too often")


async def _content(response: httpx.Response, file: File, most: int) -> bytes:
    if response.status_code != 200:
        raise ChannelError(f"Slack answered HTTP {response.status_code}")
    content = bytearray()
    async for chunk in response.aiter_bytes():
        content += chunk
        if len(content) > most:
            raise ChannelError(_TOO_LARGE)
    if response.headers.get("Content-Type", "").startswith("text/html") and len(content) != file.size:
        raise ChannelError("Slack gave its sign-in page. Check that the app has the scope files:read")
    return bytes(content)
