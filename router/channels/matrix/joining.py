"""Joins the rooms that members invite us to, declines other invitations, and leaves rooms that are encrypted."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from mautrix.api import Path

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.hub import Hub
from nightdesk.router.channels.matrix import events
from nightdesk.router.channels.matrix.accounts import SOURCE, Accounts
from nightdesk.router.channels.matrix.api import Api, Json, RefusedError
from nightdesk.router.channels.matrix.events import Event
from nightdesk.router.channels.matrix.places import Places
from nightdesk.router.channels.matrix.rooms import Rooms
from nightdesk.router.channels.payloads import digest
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base import spaces

log = logging.getLogger(__name__)

ENCRYPTED = (
    "This room is encrypted, and I can't read encrypted messages, so I'm leaving it. "
    "To talk to me, make a room with encryption turned off, and invite me there."
)

_INVITATION = "invitation/"  # and a room's id: the cursor of an invitation that is not answered yet
_JOIN_SECONDS = 120  # another server may have to send the room's whole state
_RETRY_SECONDS = 10
_GIVE_UP_SECONDS = 86400


class Joining:
    def __init__(self, hub: Hub, api: Api, accounts: Accounts, rooms: Rooms, places: Places) -> None:
        self._hub, self._api, self._accounts, self._rooms, self._places = hub, api, accounts, rooms, places
        self._due = asyncio.Event()

    async def invited(self, room: str, inviter: str) -> None:
        """Store an invitation, of which the server tells us only once, for `answer_invitations`."""
        record = [] if await self._may_invite(inviter) else [self._declined(room, inviter)]
        await self._hub.accept(*record, cursors={f"{_INVITATION}{room}": {"by": inviter, "at": time.time()}})
        self._due.set()

    async def answer_invitations(self) -> NoReturn:
        """Answer stored invitations. This runs beside the reading of rooms, since another server can be slow."""
        while True:
            self._due.clear()
            waiting = [each for each in (await self._hub.cursors()).items() if each[0].startswith(_INVITATION)]
            waits = await asyncio.gather(*(self._answer(name, each["by"], each["at"]) for name, each in waiting))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), min(filter(None, waits), default=None))

    async def _answer(self, name: str, inviter: str, at: float) -> float | None:
        """Return how long to wait before trying again, or None if it is settled."""
        room = name.removeprefix(_INVITATION)
        try:
            if await self._may_invite(inviter):
                await self._api.post(Json, Path.v3.rooms[room].join, {}, _JOIN_SECONDS)
            else:
                reason = f"I don't know you yet. Ask whoever runs me to add {SOURCE}:{inviter} under [people]."
                reason = "Your access has ended." if inviter in self._accounts.listed else reason
                await self._api.post(Json, Path.v3.rooms[room].leave, {"reason": reason})
        except ChannelError as error:
            log.warning("matrix: the invitation to %s could not be answered: %s", room, error)
            if not error.permanent and time.time() < at + _GIVE_UP_SECONDS:
                return max(error.retry_after, _RETRY_SECONDS, (time.time() - at) / 10)
        if (await self._hub.cursors()).get(name) == {"by": inviter, "at": at}:  # else there is a newer one
            await self._hub.accept(cursors={name: None})
        return None

    async def look_around(self, room: str, news: Sequence[Event]) -> None:
        """If we have just joined, or there are signs of encryption, see what kind of room it is. Safe to repeat."""
        me = await self._api.me()
        signs = (events.ENCRYPTED, events.ENCRYPTION)
        if not any(each.type in signs or each.membership_of(me) == "join" for each in news):
            return
        if (found := await self._rooms.now(room)) is None:
            return
        if not found.state.is_encrypted:
            await self._places.note(found)
            return
        notice = {"msgtype": "m.text", "body": ENCRYPTED, "m.mentions": {}, events.OURS: {}}
        with suppress(RefusedError):  # we may not be allowed to speak there
            await self._api.send(room, notice, digest("encrypted", found.state.events[events.MEMBER, me].event_id))
        await self._api.post(Json, Path.v3.rooms[room].leave, {"reason": "I can't read encrypted rooms."})

    async def _may_invite(self, account: str) -> bool:
        is_member = self._accounts.role(account) == "member"
        return is_member and not await self._hub.is_shut_out(self._accounts.sender(account))

    def _declined(self, room: str, inviter: str) -> Incoming:
        where = spaces.public_space(SOURCE, "invitations"), "invitations"
        who = self._accounts.sender(inviter), self._accounts.role(inviter)
        text, key = f"An invitation to {room}", f"invitation/{digest(room, inviter)}"
        return Incoming(SOURCE, *where, *who, text, addressed=False, kind="other", key=key, drop="uninvited")
