"""Reads what was said while we were not listening. Slack itself gives up on an event after about five minutes."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any, NoReturn

from pydantic import ValidationError

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.hub import Hub
from nightdesk.router.channels.slack import events as slack_events
from nightdesk.router.channels.slack.api import Api, RefusedError
from nightdesk.router.channels.slack.directory import Directory
from nightdesk.router.channels.slack.events import Message
from nightdesk.router.channels.slack.intake import Intake
from nightdesk.shared.base.retries import backoff

log = logging.getLogger(__name__)

_EVERY = 15 * 60  # a socket can answer pings and yet bring no events
_FURTHEST = 7 * 86400
_OVERLAP = 60  # for our clock's difference from Slack's
_LONGEST_WAIT = 60
_GONE = ("channel_not_found", "not_in_channel", "thread_not_found")


class CatchUp:
    """Reads rooms' history from a cursor, a time before which all is stored. Rereading a message changes nothing."""

    def __init__(self, hub: Hub, api: Api, directory: Directory, intake: Intake) -> None:
        self._hub, self._api, self._directory, self._intake = hub, api, directory, intake
        self._due = asyncio.Event()

    def soon(self) -> None:
        self._due.set()

    async def run(self) -> NoReturn:
        """Catch up now, then whenever an event could not be stored, and at intervals."""
        while True:
            self._due.clear()
            await self._once()
            await self._hub.report(None)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), _EVERY)

    async def _once(self) -> None:
        started = time.time()
        since = (await self._hub.cursors()).get("since")
        if since is None:  # what was said before the first start was not said to us
            await self._hub.accept(cursors={"since": started})
            since = started
        since, failures = max(since, started - _FURTHEST), 0
        done: set[str] = set()
        while error := await self._rooms(since, done):
            failures += 1
            await self._hub.report(f"catching up failed: {error}")
            await asyncio.sleep(max(error.retry_after, backoff(failures, _LONGEST_WAIT)))
            if self._due.is_set():  # a room that is done may have missed something since
                self._due.clear()
                done.clear()
        await self._hub.accept(cursors={"since": max(since, started - _OVERLAP)})

    async def _rooms(self, since: float, done: set[str]) -> ChannelError | None:
        """Read the rooms that are not in `done`, and return the last error. A failing room holds up no other."""
        try:
            rooms = await self._directory.joined()
        except ChannelError as error:
            return error
        failure = None
        for room in (each["id"] for each in rooms if each["id"] not in done):
            try:
                await self._room(room, since)
                done.add(room)
            except ChannelError as error:
                failure = error
        return failure

    async def _room(self, room: str, since: float) -> None:
        us = await self._directory.us()
        tops = await self._read("conversations.history", until=since, channel=room)
        messages = {message.ts: message for message in tops}
        for top in tops:
            if top.latest_reply and float(top.latest_reply) > since:
                replies = await self._read("conversations.replies", channel=room, ts=top.ts)
                messages |= {reply.ts: reply for reply in replies}
        for message in sorted(messages.values(), key=lambda message: float(message.ts)):
            events = (
                [slack_events.said(room, message, us)]
                if float(message.ts) > since or message.subtype == "tombstone"
                else []
            )
            if message.edited and float(message.edited.ts) >= int(since):  # it counts whole seconds
                events.append(slack_events.edited(room, message, us))
            for event in events:
                if not event.noise or event.drop == "deleted":
                    await self._intake.take(event)

    async def _read(self, method: str, *, until: float = 0, **params: Any) -> list[Message]:
        """Return messages, newest first, through the page that passes `until`: it shows older threads with news."""
        messages: list[Message] = []
        try:
            async for page in self._api.pages(method, **params):
                for found in page["messages"]:
                    try:
                        messages.append(Message.model_validate(found))
                    except ValidationError:
                        log.warning("slack: a message in %s is unreadable, and was passed over", params["channel"])
                if messages and float(messages[-1].ts) <= until:
                    break
        except RefusedError as error:
            if error.code not in _GONE:
                raise
        return messages
