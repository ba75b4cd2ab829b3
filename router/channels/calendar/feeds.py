"""Fetches a calendar's feed, and has it expanded in a process of its own."""

import asyncio
import json
import re
import sys
from asyncio.subprocess import PIPE
from contextlib import suppress
from pathlib import Path

import httpx

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.calendar import entries
from nightdesk.router.channels.calendar.entries import MAX_FEED_BYTES, Fault, Occurrence
from nightdesk.shared.settings.channels import Calendar

_FETCH_SECONDS = 60
_EXPAND_SECONDS = 180


async def fetch(calendar: Calendar, http: httpx.AsyncClient) -> bytes:
    """Return the feed, cut off soon after the size limit. No error holds its URL, often its only protection."""
    try:
        async with asyncio.timeout(_FETCH_SECONDS):
            if calendar.url:
                return await _download(re.sub("^webcal:", "https:", calendar.url.get_secret_value()), http)
            assert calendar.file
            return await asyncio.to_thread(_read, calendar.file)
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
        raise ChannelError(f"the feed can't be fetched ({type(error).__name__})") from None
    except OSError as error:
        raise ChannelError(f"{calendar.file} can't be read: {error.strerror}") from None


async def _download(url: str, http: httpx.AsyncClient) -> bytes:
    payload = bytearray()
    async with http.stream("GET", url, follow_redirects=True, timeout=_FETCH_SECONDS) as response:
        if not response.is_success:
            raise ChannelError(f"the feed's server answered {response.status_code}")
        async for chunk in response.aiter_bytes():
            payload += chunk
            if len(payload) > MAX_FEED_BYTES:
                break
    return bytes(payload)


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_FEED_BYTES + 1)


async def expand(payload: bytes, start: float, end: float, zone: str | None) -> tuple[list[Occurrence], list[Fault]]:
    command = [sys.executable, "-P", "-m", entries.__name__, str(start), str(end), zone or ""]
    child = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True)
    try:
        output, errors = await asyncio.wait_for(child.communicate(payload), _EXPAND_SECONDS)
    except TimeoutError:
        raise ChannelError(f"the feed takes more than {_EXPAND_SECONDS} seconds to read") from None
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()
    if child.returncode:
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise ChannelError(cause or f"reading the feed ended with status {child.returncode}")
    occurrences, faults = json.loads(output)
    return [Occurrence(**each) for each in occurrences], [Fault(**each) for each in faults]
