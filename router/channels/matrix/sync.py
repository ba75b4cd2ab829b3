"""Follows the homeserver's stream of events from a stored token, so that downtime is only a longer answer."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from mautrix.api import Path
from pydantic import BaseModel

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.hub import Hub
from nightdesk.router.channels.matrix.api import TIMEOUT, Api
from nightdesk.router.channels.matrix.events import REDACTION, Event
from nightdesk.router.channels.matrix.intake import Intake
from nightdesk.router.channels.matrix.joining import Joining

_POLL_SECONDS = 30
_RETRY_SECONDS = 5
_FIRST_SECONDS = 300  # for the first answer, which covers every room
_FURTHEST = 7 * 86400
_PAGE = 100
_AT_ONCE = 10
_NONE = {"not_types": ["*"]}
_BEHIND = "behind/"  # and a room's id: the token from which that room has yet to be read, after a failure


class _Events(BaseModel):
    events: list[Event] = []


class _Timeline(_Events):
    limited: bool = False  # there is a gap before it
    prev_batch: str | None = None


class _Joined(BaseModel):
    timeline: _Timeline = _Timeline()
    state: _Events = _Events()  # changes that the timeline does not show


class _Invited(BaseModel):
    invite_state: dict[str, Any] = {}  # from the inviter's server, which may have put anything there

    def inviter(self, me: str) -> str | None:
        """Our own server puts the real invitation last."""
        for each in reversed(self.invite_state.get("events", [])):
            match each:
                case {"type": "m.room.member", "state_key": invited, "sender": str(sender)} if invited == me:
                    return sender
        return None


class _Rooms(BaseModel):
    join: dict[str, _Joined] = {}
    invite: dict[str, _Invited] = {}


class _Batch(BaseModel):
    next_batch: str
    rooms: _Rooms = _Rooms()


class _Page(BaseModel):
    chunk: list[Event]
    end: str | None = None


class Sync:
    """Stores a batch's events first, and its token last. Reading an event again changes nothing."""

    def __init__(self, hub: Hub, api: Api, intake: Intake, joining: Joining) -> None:
        self._hub, self._api, self._intake, self._joining = hub, api, intake, joining
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def run(self) -> NoReturn:
        me, cursors, wait = await self._api.me(), await self._hub.cursors(), 0
        since = cursors.get("since", {}).get(me)  # another account's token would mean nothing
        behind = {name.removeprefix(_BEHIND): at for name, at in cursors.items() if name.startswith(_BEHIND)}
        self._intake.forget()
        while True:
            batch = await self._next(since, wait)
            for room, invitation in batch.rooms.invite.items():
                if inviter := invitation.inviter(me):
                    await self._joining.invited(room, inviter)
            # What was said before the first start was not said to us.
            failures = await self._rooms(batch, since, behind) if since else {}
            still = {room: behind.get(room, since) for room in failures}
            if (batch.next_batch, still) != (since, behind):
                marks = {f"{_BEHIND}{room}": still.get(room) for room in behind | still}
                await self._hub.accept(cursors={"since": {me: batch.next_batch}, **marks})
            await self._hub.report(next((f"a room can't be read: {error}" for error in failures.values()), None))
            since, behind, wait = batch.next_batch, still, _RETRY_SECONDS if still else _POLL_SECONDS

    async def _next(self, since: str | None, wait: int) -> _Batch:
        room = {"timeline": {"limit": _PAGE if since else 1}, "ephemeral": _NONE, "account_data": _NONE}
        wanted = {"presence": _NONE, "account_data": _NONE, "room": room | ({} if since else {"state": _NONE})}
        if not since:  # Synapse repeats its answer to the same request for minutes, and with it a token from the past
            wanted["presence"] = {"not_types": ["*", secrets.token_hex(8)]}
        seconds = wait + TIMEOUT if wait else _FIRST_SECONDS
        query = {"since": since, "timeout": str(wait * 1000), "filter": json.dumps(wanted, separators=(",", ":"))}
        return await self._api.get(_Batch, Path.v3.sync, seconds, **query)

    async def _rooms(self, batch: _Batch, since: str, behind: dict[str, str]) -> dict[str, ChannelError]:
        """Read each room's news, and return the errors of those to try again. A failing room holds up no other."""
        failures: dict[str, ChannelError] = {}

        async def read(room: str, news: _Joined, start: str) -> None:
            try:
                async with self._slots:
                    await self._room(room, news, start)
            except ChannelError as error:
                if not error.permanent:  # else we are no longer in it
                    failures[room] = error

        gap = _Joined(timeline=_Timeline(limited=True, prev_batch=batch.next_batch))
        async with asyncio.TaskGroup() as tasks:
            for room, news in (batch.rooms.join | dict.fromkeys(behind, gap)).items():
                tasks.create_task(read(room, news, behind.get(room, since)))
        return failures

    async def _room(self, room: str, news: _Joined, since: str) -> None:
        me, timeline, found = await self._api.me(), news.timeline, news.timeline.events
        if timeline.limited or news.state.events:
            self._intake.forget(room)
        if timeline.limited and timeline.prev_batch:
            found = [*await self._before(room, timeline.prev_batch, since), *found]
        if any(each.membership_of(me) == "join" for each in found):
            found = await self._since_invited(room, found, since)
        for event in found:
            if event.state_key is not None or event.type == REDACTION or not _is_old(event):
                await self._intake.take(room, event)
        if news.state.events:
            self._intake.forget(room)
        await self._joining.look_around(room, [*news.state.events, *found])

    async def _since_invited(self, room: str, found: list[Event], since: str) -> list[Event]:
        """Return a newly joined room's events from our invitation on. People write before we have accepted it."""
        me = await self._api.me()

        def start(events: Sequence[Event], membership: str = "invite") -> int | None:
            return max((at for at, each in enumerate(events) if each.membership_of(me) == membership), default=None)

        joined = found[start(found, "join") or 0]
        if (joined.unsigned.get("prev_content") or {}).get("membership") == "invite" and start(found) is None:
            earlier = await self._before(room, since, None, lambda page: start(page) is not None)
            found = list({each.event_id: each for each in (*earlier, *found)}.values())
        first = start(found)
        return found[start(found, "join") if first is None else first :]

    async def _before(
        self, room: str, token: str, until: str | None, enough: Callable[[list[Event]], bool] = lambda page: False
    ) -> list[Event]:
        """Return the room's events between two tokens, oldest first."""
        found: list[Event] = []
        while True:
            query = {"dir": "b", "from": token, "to": until, "limit": str(_PAGE)}
            page = await self._api.get(_Page, Path.v3.rooms[room].messages, TIMEOUT, **query)
            found += page.chunk
            if (
                not page.end
                or page.end == token
                or enough(page.chunk)
                or (page.chunk and all(map(_is_old, page.chunk)))
            ):
                return found[::-1]
            token = page.end


def _is_old(event: Event) -> bool:
    return event.time < time.time() - _FURTHEST
