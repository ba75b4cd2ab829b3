"""Finds rooms and people by name, and keeps the list of our direct messages."""

import asyncio
import re

from mautrix.api import Path, PathBuilder
from pydantic import BaseModel

from nightdesk.router.channels.base import Asker, ChannelError, Someone
from nightdesk.router.channels.matrix.accounts import SOURCE, Accounts, local_part
from nightdesk.router.channels.matrix.api import Api, Json, RefusedError
from nightdesk.router.channels.matrix.formatting import link_to
from nightdesk.router.channels.matrix.rooms import Room, Rooms, State
from nightdesk.shared.base import spaces
from nightdesk.shared.domain.team.places import Place, plain

_AT_ONCE = 10


class _User(BaseModel):
    user_id: str
    display_name: str | None = None


class _Users(BaseModel):
    results: list[_User]


class _Made(BaseModel):
    room_id: str


class Places:
    def __init__(self, api: Api, accounts: Accounts, rooms: Rooms) -> None:
        self._api, self._accounts, self._rooms = api, accounts, rooms
        self._listing = asyncio.Lock()

    async def rooms(self, name: str, asker: Asker) -> list[Place]:
        slots = asyncio.Semaphore(_AT_ONCE)

        async def look_at(room: str) -> State | None:
            async with slots:
                return await self._rooms.state(room)

        direct = {room for rooms in (await self._direct_rooms()).values() for room in rooms}
        joined, found = await self._rooms.joined(), []
        # Direct messages are many and have no name. One that was given a name since is looked for last.
        for among in ([each for each in joined if each not in direct], [each for each in joined if each in direct]):
            for state in filter(None, await asyncio.gather(*map(look_at, among))):
                names = tuple(filter(None, (state.name, state.alias, local_part(state.alias), state.room)))
                if plain(name) not in map(plain, names) or state.content("m.room.create").get("type") == "m.space":
                    continue
                room = await self._rooms.judged(state)
                if room.space == spaces.TEAM or any(map(state.has, asker.accounts)):
                    found.append(_place(room).but(label=state.label or room.id, room_name=state.label, names=names))
            if found or not name.startswith(("#", "!")):
                break
        return found

    async def people(self, name: str) -> list[Someone]:
        """Return the members whom the server's directory has under this name, whole or as a first name."""
        if re.fullmatch(r"\S+:\S+", name):
            users = [_User(user_id=f"@{name}")]
        else:
            asked = {"search_term": name, "limit": 100}
            users = (await self._api.post(_Users, Path.v3.user_directory.search, asked)).results
        found, me = [], await self._api.me()
        for user in users:
            account, shown = user.user_id, (user.display_name or "").strip() or user.user_id
            names = account, local_part(account), shown, shown.split()[0]
            if account != me and self._accounts.role(account) == "member" and name in map(plain, names):
                found.append(Someone(self._accounts.sender(account), shown, link_to(account)))
        return found

    async def direct(self, account: str) -> Place:
        """Return the newest room that is still the member's alone, or else invite them to a new one."""
        if self._accounts.role(account) != "member":
            raise ChannelError("their Matrix account is not a member's", permanent=True)
        async with self._listing:
            for each in reversed((await self._direct_rooms()).get(account, [])):
                if (room := await self._rooms.now(each)) and self._is_own(room, account):
                    return _place(room)
            await self._api.get(Json, Path.v3.profile[account])  # a server would also invite one who does not exist
            asked = {"preset": "trusted_private_chat", "is_direct": True, "invite": [account]}
            made = (await self._api.post(_Made, Path.v3.createRoom, asked)).room_id
            if not ((room := await self._rooms.now(made)) and self._is_own(room, account)):
                raise ChannelError("the Matrix server encrypts new rooms, which I can't use", permanent=True)
            await self._list(account, made)
            return _place(room)

    async def note(self, room: Room) -> None:
        """List a room that we have joined, if it is a direct message."""
        if room.partner:
            async with self._listing:
                await self._list(room.partner, room.id)

    def _is_own(self, room: Room, account: str) -> bool:
        own = f"private:{self._accounts.sender(account)}"
        return (room.partner, room.space) == (account, own) and not room.state.is_encrypted

    async def _list(self, account: str, room: str) -> None:
        listed = await self._direct_rooms()
        if room not in listed.get(account, []):
            await self._api.put(Json, await self._list_path(), listed | {account: [*listed.get(account, []), room]})

    async def _direct_rooms(self) -> dict[str, list[str]]:
        try:
            return await self._api.get(dict[str, list[str]], await self._list_path())
        except RefusedError as error:
            if error.status != 404:
                raise
            return {}

    async def _list_path(self) -> PathBuilder:
        return Path.v3.user[await self._api.me()].account_data["m.direct"]


def _place(room: Room) -> Place:
    return Place(source=SOURCE, space=room.space, label=room.id, address=room.address, room=room.id)
