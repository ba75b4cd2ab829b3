"""Slash commands and presses of buttons. Slack waits 3 s for their acknowledgement, and never sends them again."""

import asyncio
import itertools
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import httpx

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.hub import Hub
from nightdesk.router.channels.slack import events
from nightdesk.router.channels.slack.api import TIMEOUT, Api
from nightdesk.router.channels.slack.events import Event, OwnIds, Payload
from nightdesk.router.channels.slack.intake import Intake
from nightdesk.shared.base.retries import backoff

log = logging.getLogger(__name__)

_ACKNOWLEDGE_SECONDS = 1.5
_GIVE_UP_SECONDS = 25 * 60  # its sender can be answered for 30 minutes
_LONGEST_WAIT = 30
_HELD = "held/"  # and an event's key: the name of a cursor

_INVITE_ME = "I'm not in this conversation. Invite me to it, or send me a direct message."
_BUSY = "I'm slow just now, and will answer here as soon as I can."
_LOST = "I couldn't take your command, so nothing was done. Please try again."


class Commands:
    def __init__(self, hub: Hub, api: Api, intake: Intake) -> None:
        self._hub, self._api, self._intake = hub, api, intake
        self._tasks: dict[str, asyncio.Task[str | None]] = {}

    async def take(self, payload: Payload, event: Event) -> Mapping[str, Any] | None:
        """Store a command or press, and return its acknowledgement in time. If storing is slow, it carries on."""
        late = asyncio.Event()
        task = self._start(payload, event, late)
        try:
            await asyncio.wait([task], timeout=_ACKNOWLEDGE_SECONDS)
        finally:
            late.set()
        if not event.command:
            return None
        notice = task.result() if task.done() else _BUSY
        # `in_channel` shows the command to those who will see its answer.
        return {"response_type": "ephemeral", "text": notice} if notice else {"response_type": "in_channel"}

    async def resume(self) -> None:
        """Store the commands that a router had acknowledged but not yet stored when it stopped."""
        (late := asyncio.Event()).set()
        for name, payload in (await self._hub.cursors()).items():
            if name.startswith(_HELD):
                self._start(payload, events.read(payload, OwnIds()), late)

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def _start(self, payload: Payload, event: Event, late: asyncio.Event) -> asyncio.Task[str | None]:
        if event.key not in self._tasks:
            self._tasks[event.key] = asyncio.create_task(self._store_with_retries(payload, event, late))
            self._tasks[event.key].add_done_callback(lambda _: self._tasks.pop(event.key))
        return self._tasks[event.key]

    async def _store_with_retries(self, payload: Payload, event: Event, late: asyncio.Event) -> str | None:
        """Try to store the command until it works, and return any notice for its sender alone.

        The raw payload is saved first, since Slack's directory may be slow too.
        """
        name, deadline = _HELD + event.key, time.monotonic() + _GIVE_UP_SECONDS
        notice: str | None = _LOST
        for failures in itertools.count(1):
            try:
                await self._hub.accept(cursors={name: {k: v for k, v in payload.items() if k != "token"}})
                if time.monotonic() < deadline:
                    notice = _INVITE_ME if (await self._intake.take(event, cursors={name: None})).drop else None
                else:
                    await self._hub.accept(cursors={name: None})
                break
            except Exception as error:  # whatever failed, nobody else will try this again
                cause = error if isinstance(error, ChannelError) else type(error).__name__
                log.warning("slack: a command in %s is not taken yet: %s", event.room, cause)
                if time.monotonic() > deadline + 2 * _LONGEST_WAIT:
                    break
                await asyncio.sleep(backoff(failures, _LONGEST_WAIT))
        if notice and late.is_set():
            await self._tell(payload, notice)
        return notice

    async def _tell(self, payload: Payload, text: str) -> None:
        with suppress(httpx.HTTPError, httpx.InvalidURL):
            if self._api.owns(url := httpx.URL(str(payload.get("response_url", "")))):
                body = {"response_type": "ephemeral", "replace_original": False, "text": text}
                await self._hub.http.post(url, json=body, timeout=TIMEOUT)
