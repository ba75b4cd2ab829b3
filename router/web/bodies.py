"""Reads a request's body within limits of size, time and, for JSON, the number of values."""

import asyncio
import io
import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from fastapi import HTTPException
from starlette.types import Receive

SMALL_BYTES = 2**17  # a body or answer up to this size counts against no quota

_GRACE_SECONDS = 10
_SLOWEST = 2**15  # bytes a second
_NOT_JSON = re.compile(r"\s*[^\s\[{]")


@dataclass(frozen=True)
class Limit:
    bytes: int
    values: int


async def read(
    receive: Receive, length: int | None, limit: Limit, make_room: Callable[[int], Awaitable[None]]
) -> bytes:
    """Return the request's body. A large one is read only once `make_room` returns, so its sender waits meanwhile."""
    buffer, room, more = io.BytesIO(), SMALL_BYTES, True
    clock = asyncio.get_running_loop().time
    deadline = clock() + _GRACE_SECONDS
    while True:
        if (expected := length or buffer.tell()) > limit.bytes:
            raise HTTPException(413, f"The body is larger than the limit of {limit.bytes} bytes")
        if not more:
            break
        if expected > room:
            await make_room(room := length or limit.bytes)
            deadline = clock() + _GRACE_SECONDS
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError:
            detail = f"The body stopped for {_GRACE_SECONDS} s, or came at under {_SLOWEST // 1024} KiB a second"
            raise HTTPException(408, detail, {"Connection": "close"}) from None
        if message["type"] == "http.disconnect":
            raise HTTPException(400, "The body broke off")
        size, more = buffer.write(message.get("body", b"")), message.get("more_body", False)
        deadline = min(deadline + size / _SLOWEST, clock() + _GRACE_SECONDS)
    body = buffer.getvalue()
    if not (marks := structure(body, limit.values)):
        return body
    if marks.count("[") + marks.count("{") > limit.values > marks.count("]") + marks.count("}") + marks.count(","):
        raise HTTPException(400, "The body is not valid JSON: it is nested too deeply")
    raise HTTPException(422, f"The body has more than the limit of {limit.values} JSON values")


def structure(data: bytes | str, values: int) -> str | None:
    """Return the JSON's start without its strings if it has more than `values` values, else None.

    This counts without parsing, which would turn each value of a few bytes into a hundred, and an unknown field's error
    into a thousand.
    """
    if isinstance(data, bytes):
        encoding = json.detect_encoding(data)
        if _NOT_JSON.match(data[:100].decode(encoding, "ignore")) or sum(map(data.count, b",[{")) <= values:
            return None
        data = data.decode(encoding, "ignore")
    elif sum(map(data.count, ",[{")) <= values:
        return None
    # A value is at most two strings, so any that come after these are too many.
    pieces = data.replace("\\\\", "").replace('\\"', "").split('"', 4 * values + 4)
    outside = "".join(pieces[::2])
    return outside if sum(map(outside.count, ",[{")) > values else None
