"""Takes an event in: finds its sender and audience, fetches its files and its thread's history, and stores it."""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.hub import Hub, with_unfetched
from nightdesk.router.channels.slack import events, message_text
from nightdesk.router.channels.slack.api import Api, RefusedError
from nightdesk.router.channels.slack.directory import SOURCE, Directory, Room, User
from nightdesk.router.channels.slack.events import Event, File, Message
from nightdesk.router.channels.slack.files import Files
from nightdesk.router.channels.slack.triggers import trigger
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.settings.channels import Policy

log = logging.getLogger(__name__)

_HISTORY = 50
_HISTORY_SECONDS = 20
_NAMED = 20  # mentions in one message that are looked up


def room_key(name: str) -> str:
    """Return a room's id or name in the form in which settings are compared."""
    return name.lower().removeprefix("#")


class Intake:
    def __init__(self, hub: Hub, api: Api, directory: Directory) -> None:
        self._hub, self._api, self._directory = hub, api, directory
        self._files = Files(hub, api)
        self._policies = {room_key(name): policy for name, policy in hub.settings.slack.rooms.items()}
        self._room_locks: defaultdict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def take(self, event: Event, cursors: dict[str, Any] | None = None) -> Incoming:
        """Store the event with any `cursors`, or raise `ChannelError`. A room's events keep their order."""
        async with self._room_locks[event.room]:
            incoming, room = await self._trigger(event)
            if room and (event.spoken or event.command) and await self._hub.wants(incoming):
                if history := await self._history(event, room):
                    await self._hub.accept(*history)
                await self._hub.fetch_earlier(incoming, File, self._files.fetch)
                files, notes = await self._files.fetch(event.files)
                incoming = replace(incoming, files=files, text="\n".join([incoming.text, *notes]))
            else:
                incoming = with_unfetched(incoming, event.files)
            await self._hub.accept(incoming, cursors=cursors)
            return incoming

    async def _trigger(self, event: Event) -> tuple[Incoming, Room | None]:
        try:
            user = await self._sender(event)
            room = await self._room(event, event.room, user) if event.room else None
        except ChannelError as error:
            if isinstance(error, RefusedError) and error.code == "channel_not_found":
                event = replace(event, drop="deleted" if event.drop == "deleted" else "not_in_room")
            if not event.noise:
                raise
            # Nobody will read it, and a space of the room's own shows it to no one who could not see it.
            user, room = User(SOURCE, "bot"), Room(event.room) if event.room else None
        if event.command and room and not room.joined:
            event = replace(event, drop="not_in_room")
        names = await self._names(event)
        mentions = {self._hub.sender(account): name for account, name in names.items()}
        return replace(trigger(event, user, room, self._policy(room), names), mentions=mentions), room

    async def _sender(self, event: Event) -> User:
        if event.relayed and event.kind != "echo" and (user := await self._directory.user(event.relayed)).person:
            return user
        if event.bot or not event.account:
            return User(f"{SOURCE}:{event.account}" if event.account else SOURCE, "bot", event.name)
        return await self._directory.user(event.account)

    async def _room(self, event: Event, place: str, user: User) -> Room:
        room = await self._directory.room(place)
        private = event.room_type in ("im", "mpim", "group")
        doubt = (user.role == "outsider" and not room.outside) or (event.room_type and private != room.private)
        if doubt or event.kind == "join":
            room = await self._directory.room(place, seconds=0)
        outside = room.outside or (event.shared and not room.partner)
        return replace(room, private=room.private or private, outside=outside)

    def _policy(self, room: Room | None) -> Policy:
        names = (room.id, room.name) if room else ()
        return next(filter(None, (self._policies.get(room_key(name)) for name in names)), Policy())

    async def _names(self, event: Event) -> dict[str, str]:
        names = {}
        with suppress(ChannelError):  # an id serves for a name
            for account in message_text.mentioned(event.text)[:_NAMED]:
                names[account] = (await self._directory.user(account)).name or ""
        return names

    async def _history(self, event: Event, room: Room) -> list[Incoming]:
        """Return triggers for the thread's first message and the latest ones before this event."""
        if not event.root:
            return []
        history = []
        try:
            us = await self._directory.us()
            thread = {"channel": room.id, "ts": event.root, "latest": event.ts}
            async with asyncio.timeout(_HISTORY_SECONDS):  # a request does not wait out a rate limit for its context
                found = await self._api.all("conversations.replies", "messages", **thread)
            for message in found[:1] + found[1:][-_HISTORY:]:
                earlier = events.said(room.id, Message.model_validate(message), us)
                if not earlier.noise and earlier.ts != event.ts:
                    user, names = await self._sender(earlier), await self._names(earlier)
                    incoming = with_unfetched(trigger(earlier, user, room, self._policy(room), names), earlier.files)
                    history.append(replace(incoming, drop="history", key=f"history/{earlier.key}", addressed=False))
        except (ChannelError, ValidationError, TimeoutError) as error:
            cause = error if isinstance(error, ChannelError) else type(error).__name__
            log.warning("slack: the history of %s/%s is incomplete: %s", room.id, event.root, cause)
        return history
