"""The Matrix channel: an ordinary account, which needs no public address and no right on the homeserver."""

import asyncio
import re

from mautrix.api import Path
from pydantic import BaseModel

from nightdesk.router.channels.base import Address, Asker, Channel, ChannelError, Outgoing, Someone
from nightdesk.router.channels.hub import Hub
from nightdesk.router.channels.matrix.accounts import SOURCE, Accounts, server_of
from nightdesk.router.channels.matrix.api import Api, Json, RefusedError
from nightdesk.router.channels.matrix.intake import Intake
from nightdesk.router.channels.matrix.joining import Joining
from nightdesk.router.channels.matrix.places import Places
from nightdesk.router.channels.matrix.rooms import Rooms
from nightdesk.router.channels.matrix.sending import Sending, refusal
from nightdesk.router.channels.matrix.sync import Sync
from nightdesk.router.channels.matrix.triggers import parse
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.domain.team.places import Place

__all__ = ["open_channel", "parse"]

_OLDEST = 11  # of Matrix 1.x, which brought downloads with a token


class _Versions(BaseModel):
    versions: list[str]


def open_channel(hub: Hub) -> Channel | None:
    settings = hub.settings.matrix
    token = settings.token.get_secret_value().strip() if settings.token else ""
    if not (token or settings.url):
        return None
    if not (token and settings.url):
        raise UserError("Bad setting: [matrix] needs both url and token")
    if not re.fullmatch(r"[!-~]+", token):
        raise UserError("Bad setting: matrix.token: an access token is one word of ASCII")
    accounts = Accounts(hub.settings)
    for account, person in accounts.listed.items():
        if not re.fullmatch(r"@[^:]+:.+", account):
            raise UserError(f"Bad setting: people.{person}: give the whole account, as in matrix:@member-1:example.com")
    for name, room in settings.rooms.items():
        if room.public and room.space:
            raise UserError(f'Bad setting: matrix.rooms."{name}" is public, so it can\'t be in the space {room.space}')
    return Matrix(hub, Api(settings.url, token), accounts)


class Matrix(Channel):
    can_mention = True

    def __init__(self, hub: Hub, api: Api, accounts: Accounts) -> None:
        self._hub, self._api, self._accounts, self._settings = hub, api, accounts, hub.settings.matrix
        self._rooms = rooms = Rooms(api, accounts, self._settings)
        self._places, self._sending = Places(api, accounts, rooms), Sending(api, rooms)
        self._joining = Joining(hub, api, accounts, rooms, self._places)
        self._sync = Sync(hub, api, Intake(hub, api, accounts, rooms), self._joining)

    async def listen(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._sync.run())
            tasks.create_task(self._joining.answer_invitations())

    async def acknowledge(self, incoming: Incoming) -> None:
        if incoming.ref and incoming.address:
            await self._sending.react(incoming.address["room"], incoming.address["message"], "👀")

    def address_of(self, place: str) -> Address:
        if not place.startswith("!"):
            raise UserError("give the room's id, from its advanced settings, as in matrix:!AbCdEf:example.com")
        return {"room": place, "space": spaces.TEAM}

    async def deliver(self, message: Outgoing) -> None:
        await self._sending.deliver(message)

    async def rooms(self, name: str, asker: Asker) -> list[Place]:
        return await self._places.rooms(name, asker)

    async def people(self, name: str, address: Address) -> list[Someone]:
        return await self._places.people(name)

    async def direct(self, account: str) -> Place:
        return await self._places.direct(account)

    async def has_reader(self, address: Address, account: str) -> bool:
        state = await self._rooms.state(address["room"])
        return state is not None and state.has(account)

    async def check(self) -> str:
        versions = (await self._api.get(_Versions, Path.versions)).versions
        if not any(int(found[1]) >= _OLDEST for each in versions if (found := re.fullmatch(r"v1\.([0-9]+)", each))):
            raise ChannelError(f"The Matrix server is too old: Nightdesk needs Matrix 1.{_OLDEST}")
        me = await self._api.me()
        if me in self._accounts.listed:
            raise ChannelError(f"The token is that of {me}, who is under [people]. Give the agent its own account")
        if not (self._accounts.listed or self._settings.servers):
            raise ChannelError("Nobody is a member. List their accounts under [people], or set matrix.servers")
        await self._check_rooms()
        if server_of(me) in self._settings.servers and await self._takes_registrations():
            return f"{me} (its server takes registrations, and matrix.servers makes a member of whoever registers)"
        return me

    async def _check_rooms(self) -> None:
        """Raise unless we can speak in each room that the settings name, to the readers that they expect there."""
        expected = {name: room.space for name, room in self._settings.rooms.items()}
        source, _, home = (self._hub.settings.home or "").partition(":")
        for name, space in (expected | ({home: spaces.TEAM} if source == SOURCE else {})).items():
            room = await self._rooms.now(name)
            if fault := refusal(room, {"room": name, "space": space or spaces.public_space(SOURCE, name)}):
                raise ChannelError(f"The settings name a room that can't be used. {fault}")
            if room and (successor := room.state.text("m.room.tombstone", "replacement_room")):
                raise ChannelError(f"{name} has been upgraded. Put the new room's id in the settings: {successor!r}")

    async def _takes_registrations(self) -> bool:
        try:
            await self._api.get(Json, Path.v3.register.available, username="nightdesk-doctor")
        except RefusedError:
            return False
        return True

    async def close(self) -> None:
        await self._api.close()
