"""One Socket Mode connection.

The library's own client reconnects for ever and tells nobody, so a stall could be neither shown nor caught up.
"""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from nightdesk.router.channels.base import ChannelError, UnreadableError
from nightdesk.router.channels.slack.api import TIMEOUT, Api, answer
from nightdesk.router.channels.slack.events import Payload

log = logging.getLogger(__name__)

Take = Callable[[Payload], Awaitable[Mapping[str, Any] | None]]

_ROUTINE = ("warning", "refresh_requested")  # Slack replaces every connection after some hours


async def address(api: Api, token: str) -> str:
    return str((await answer(api.client.apps_connections_open(app_token=token)))["url"])


async def connected(url: str, ping_seconds: float) -> ClientConnection:
    pings: dict[str, Any] = {"ping_interval": ping_seconds, "ping_timeout": ping_seconds, "close_timeout": 1}
    try:
        return await connect(url, open_timeout=TIMEOUT, max_size=None, **pings)
    except (OSError, WebSocketException) as error:  # its message may hold the address, which is a credential
        raise ChannelError(f"Slack's socket can't be opened ({type(error).__name__})") from None


async def serve(socket: ClientConnection, take: Take) -> None:
    """Handle envelopes until Slack asks for a new connection. Raise `ChannelError` if this one is lost."""
    async with asyncio.TaskGroup() as envelopes:
        problem = await _read(socket, lambda frame: envelopes.create_task(_answer(socket, frame, take)))
    if problem:
        raise ChannelError(problem)


async def _read(socket: ClientConnection, start: Callable[[Payload], object]) -> str | None:
    try:
        while True:
            match frame := json.loads(await socket.recv()):
                case {"type": "disconnect"}:
                    reason = frame.get("reason")
                    return None if reason in _ROUTINE else f"Slack closed the socket: {reason}"
                case {"envelope_id": str(), "payload": dict()}:
                    start(frame)
    except ConnectionClosed as closed:
        stalled = closed.sent is not None and "ping timeout" in closed.sent.reason
        return "Slack's socket has stalled: a ping got no answer" if stalled else "Slack's socket was closed"


async def _answer(socket: ClientConnection, envelope: Payload, take: Take) -> None:
    """Store an envelope and acknowledge it. One that can't be stored is not acknowledged, so Slack resends it."""
    response = None
    try:
        response = await take(envelope["payload"])
    except UnreadableError as error:
        log.warning("slack: %s", error)
    except ChannelError:
        return
    acknowledgement = {"envelope_id": envelope["envelope_id"]} | ({"payload": response} if response else {})
    with suppress(ConnectionClosed):
        await socket.send(json.dumps(acknowledgement))
