"""Works out from a room's state who can read it, and so which space it is in."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mautrix.api import Path
from pydantic import BaseModel

from nightdesk.router.channels.base import Address
from nightdesk.router.channels.matrix.accounts import SOURCE, Accounts, local_part, server_of
from nightdesk.router.channels.matrix.api import Api, RefusedError
from nightdesk.router.channels.matrix.events import ENCRYPTION, MEMBER, Event
from nightdesk.router.channels.payloads import json_digest
from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import headline
from nightdesk.shared.settings.channels import Matrix, MatrixRoom

_PARENTS = 20  # of one room that are looked into


class State:
    """A room's state events at one moment."""

    def __init__(self, room: str, events: Iterable[Event]) -> None:
        self.room = room
        self.events = {(event.type, event.state_key): event for event in events}
        self.members = {key: event.content for (kind, key), event in self.events.items() if kind == MEMBER and key}

    def content(self, kind: str) -> Mapping[str, Any]:
        return event.content if (event := self.events.get((kind, ""))) else {}

    def text(self, kind: str, name: str) -> str:
        return found if isinstance(found := self.content(kind).get(name), str) else ""

    def name_of(self, account: str) -> str | None:
        found = self.members.get(account, {}).get("displayname")
        return found if isinstance(found, str) and found.strip() else None

    def has(self, account: str) -> bool:
        return self.members.get(account, {}).get("membership") == "join"

    def readers(self, me: str) -> dict[str, str]:
        """Return each other reader's membership. Whoever is invited can join at will, and so counts."""
        found = {account: str(content.get("membership")) for account, content in self.members.items() if account != me}
        return {account: membership for account, membership in found.items() if membership in ("join", "invite")}

    @property
    def name(self) -> str:
        return self.text("m.room.name", "name")

    @property
    def alias(self) -> str:
        return self.text("m.room.canonical_alias", "alias")

    @property
    def label(self) -> str | None:
        called = self.name or local_part(self.alias)
        return f"#{headline(called, 80).lstrip('#')}" if called else None

    @property
    def history(self) -> str:
        return self.text("m.room.history_visibility", "history_visibility") or "shared"

    @property
    def is_encrypted(self) -> bool:
        return (ENCRYPTION, "") in self.events


@dataclass(frozen=True)
class Room:
    state: State
    space: str
    settings: MatrixRoom = field(default_factory=MatrixRoom)
    outside: str | None = None  # why outsiders can read it
    partner: str | None = None  # of a direct message: the other account
    readers: tuple[str, ...] | None = None  # a hash of each, if the space is theirs alone

    @property
    def id(self) -> str:
        return self.state.room

    @property
    def address(self) -> dict[str, Any]:
        readers = {} if self.readers is None else {"readers": list(self.readers)}
        return {"room": self.id, "space": self.space, **readers}

    def may_hear(self, address: Address) -> bool:
        """Return whether all who read the room now may read what was written for this address."""
        space = address["space"]
        if space == self.space or spaces.is_public(space):
            return True
        if self.outside:
            return False
        only_left = self.readers is not None and set(self.readers) <= set(address.get("readers", ()))
        return space == spaces.TEAM or (only_left and "readers" in address)


class _Context(BaseModel):
    event: Event
    state: list[Event]


class _Joined(BaseModel):
    joined_rooms: list[str]


class Rooms:
    """Looks rooms up. When the server can't answer, a method raises `ChannelError` and never guesses."""

    def __init__(self, api: Api, accounts: Accounts, settings: Matrix) -> None:
        self._api, self._accounts, self._settings = api, accounts, settings

    async def joined(self) -> list[str]:
        return (await self._api.get(_Joined, Path.v3.joined_rooms)).joined_rooms

    async def state(self, room: str) -> State | None:
        """Return the room's state now, or None if we are not in it."""
        try:
            state = State(room, await self._api.get(list[Event], Path.v3.rooms[room].state))
        except RefusedError:
            return None
        return state if state.has(await self._api.me()) else None  # one who has left is given the state of that time

    async def now(self, room: str) -> Room | None:
        return await self.judged(state) if (state := await self.state(room)) else None

    async def at(self, room: str, event: str) -> tuple[Event, State]:
        """Return an event, and the room's state when it was sent."""
        found = await self._api.get(_Context, Path.v3.rooms[room].context[event], limit="0")
        return found.event, State(room, found.state)

    async def judged(self, state: State) -> Room:
        me, settings = await self._api.me(), self._settings.rooms.get(state.room, MatrixRoom())
        readers, rule = state.readers(me), state.text("m.room.join_rules", "join_rule")
        others = [account for account in state.members if account != me]
        # Only a room that never had a third person, or a name, is taken for someone's own.
        is_direct = len(others) == len(readers) == 1 and rule == "invite" and not state.label
        partner = others[0] if is_direct and self._accounts.role(others[0]) != "bot" else None
        unjoined = "its history is open to anyone" if state.history == "world_readable" else None
        if outside := unjoined or await self._outsiders(state, {state.room}):
            return Room(state, spaces.public_space(SOURCE, state.room), settings, outside, partner)
        if settings.space or rule == "public":
            return Room(state, settings.space or spaces.TEAM, settings, partner=partner)
        if partner:
            return Room(state, f"private:{self._accounts.sender(partner)}", settings, partner=partner)
        space = spaces.private_space(SOURCE, state.room)
        if state.history == "shared":
            return Room(state, space, settings)
        # Newcomers can't read this room's past, so they must not learn it from us. Each set of readers has a space.
        reading = [each for each, membership in readers.items() if membership == "join" or state.history == "invited"]
        hashes = tuple(sorted(json_digest(account, 12) for account in reading))
        return Room(state, f"{space}/{json_digest(hashes, 12)}", settings, readers=hashes)

    async def _outsiders(self, state: State, seen: set[str]) -> str | None:
        """Return why outsiders are in the room or can join it unasked, or None."""
        me = await self._api.me()
        if outsider := next((each for each in state.readers(me) if self._accounts.role(each) == "outsider"), None):
            return f"{headline(outsider, 80)} is not a member"
        match state.content("m.room.join_rules"):
            case {"join_rule": "public"} if not self._only_members_reach(state, me):
                return "anyone can join it"
            case {"join_rule": "restricted" | "knock_restricted", "allow": list(allowed)}:
                for parent in (str(each.get("room_id")) for each in allowed if isinstance(each, dict)):
                    if parent not in seen:
                        seen.add(parent)
                        found = await self.state(parent) if len(seen) <= _PARENTS else None
                        if found is None or await self._outsiders(found, seen):
                            return f"whoever is in {headline(parent, 80)} can join it, and I can't vouch for them all"
        return None

    def _only_members_reach(self, state: State, me: str) -> bool:
        is_local = not self._settings.federates or state.content("m.room.create").get("m.federate") is False
        guests = state.text("m.room.guest_access", "guest_access") == "can_join"
        return is_local and not guests and server_of(me) in self._settings.servers and not self._settings.outsiders
