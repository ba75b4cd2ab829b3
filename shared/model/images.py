"""The images that people attach. Steps hold only their files' ids."""

import asyncio
from collections.abc import Awaitable, Callable

from cachetools import LRUCache

_CACHE_BYTES = 64 * 2**20


class UnreadableError(Exception):
    pass


class Images:
    """A process's cache of encoded images, since every request repeats the images of the one before."""

    def __init__(self) -> None:
        self._urls: LRUCache[str, str] = LRUCache(_CACHE_BYTES, len)
        self._one_at_a_time = asyncio.Lock()  # a large one takes hundreds of megabytes

    async def url(self, load: Callable[[str], Awaitable[bytes]], file: str) -> str:
        from nightdesk.shared.model.image_encoding import data_url  # large, and many services never see an image

        if file not in self._urls:
            async with self._one_at_a_time:
                self._urls[file] = await asyncio.to_thread(data_url, await load(file))
        return self._urls[file]
