"""Asks Slack who an account is and who can read a room, and caches the answers for a short while."""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.hub import Hub
from nightdesk.router.channels.slack.api import Api, RefusedError, answer
from nightdesk.router.channels.slack.events import SLACK_ITSELF, OwnIds
from nightdesk.shared.base import spaces
from nightdesk.shared.base.spaces import private_space, public_space
from nightdesk.shared.db.schema import SenderRole

SOURCE = "slack"

_USER_SECONDS = 300
_ROOM_SECONDS = 60
_QUICK_SECONDS = 1  # a check of a room that takes longer asks again who is in it
_FEW = 20  # for more accounts than this, listing the workspace takes fewer calls


@dataclass(frozen=True)
class User:
    sender: str
    role: SenderRole
    name: str | None = None
    gone: bool = False  # deactivated, so no longer a reader
    person: bool = False  # Slack knows the account, and it is no bot's
    names: tuple[str, ...] = ()  # all that it goes by, each of its owner's choosing


@dataclass(frozen=True)
class Room:
    id: str
    name: str = ""
    private: bool = True
    outside: bool = False  # someone who is not a member can read it
    partner: str | None = None  # of a DM: the sender name of its person
    joined: bool = True

    @property
    def space(self) -> str:
        if self.outside:
            return public_space(SOURCE, self.id)
        if self.partner:
            return f"private:{self.partner}"
        return private_space(SOURCE, self.id) if self.private else spaces.TEAM


class Directory:
    """Looks up accounts and rooms. When Slack can't answer, a method raises `ChannelError` and never guesses."""

    def __init__(self, api: Api, hub: Hub) -> None:
        self._api, self._hub = api, hub
        self._identity: dict[str, Any] = {}
        self._users: dict[str, tuple[float, User]] = {}
        self._rooms: dict[str, tuple[float, Room]] = {}
        self._listed: list[dict[str, Any]] = []  # the pages so far of a listing that is under way, or broke off
        self._cursor: str | None = None
        self._listed_at = 0.0
        self._everyone_until = 0.0
        self._looking: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def identity(self) -> dict[str, Any]:
        self._identity = self._identity or await self._api.ask("auth.test")
        return self._identity

    async def us(self) -> OwnIds:
        identity = await self.identity()
        return OwnIds(identity["user_id"], identity.get("bot_id"))

    async def joined(self) -> list[dict[str, Any]]:
        """Return the rooms that the app is in."""
        types = "public_channel,private_channel,mpim,im"
        return await self._api.all("users.conversations", "channels", types=types, exclude_archived=True)

    async def everyone(self) -> dict[str, User]:
        """Return the workspace's accounts, as they were at most a minute ago."""
        async with self._looking["users.list"]:
            if self._everyone_until <= time.monotonic():
                await self._list_users()
                self._everyone_until = time.monotonic() + _ROOM_SECONDS
        return {account: user for account, (_, user) in self._users.items()}

    async def user(self, account: str, *, fresh: bool = False) -> User:
        if fresh or not self._knows(account):
            try:
                found = (await answer(self._api.patient.users_info(user=account)))["user"]
            except RefusedError as error:
                if error.code not in ("user_not_found", "user_not_visible"):
                    raise
                found = {}
            await self._note(found | {"id": account})
        return self._users[account][1]

    async def room(self, room: str, *, seconds: float = _ROOM_SECONDS) -> Room:
        """Return the room as it was at most `seconds` ago."""
        async with self._looking[room]:
            now = time.monotonic()
            if room not in self._rooms or self._rooms[room][0] + seconds <= now:
                self._rooms.pop(room, None)
                self._rooms[room] = now, await self._look_at(room)
            return self._rooms[room][1]

    async def _look_at(self, room: str) -> Room:
        info = (await self._api.ask("conversations.info", channel=room))["channel"]
        if info.get("is_im"):
            partner = await self.user(info["user"])
            return Room(room, outside=partner.role == "outsider", partner=partner.sender)
        private = info.get("is_private", True)
        # People of the other workspaces can read these without being in them.
        shares = ["is_ext_shared", "is_pending_ext_shared", *([] if private else ["is_org_shared"])]
        outside = any(map(info.get, shares)) or await self._has_outsider(room)
        return Room(room, info.get("name", ""), private, outside, joined=info.get("is_member", True))

    async def _has_outsider(self, room: str) -> bool:
        """Return whether an outsider reads the room, checking even those who join while the check goes on."""
        checked: set[str] = set()
        while True:
            started = time.monotonic()
            accounts = [
                a for a in await self._api.all("conversations.members", "members", channel=room) if a not in checked
            ]
            if self._are_many(accounts):
                async with self._looking["users.list"]:
                    if self._are_many(accounts):
                        await self._list_users()
            for account in sorted(accounts, key=self._knows, reverse=True):
                if (user := await self.user(account)).role == "outsider" and not user.gone:
                    return True
            checked.update(accounts)
            if not accounts or time.monotonic() < started + _QUICK_SECONDS:
                return False

    def _are_many(self, accounts: list[str]) -> bool:
        return sum(not self._knows(account) for account in accounts) > _FEW

    async def _list_users(self) -> None:
        """Cache every account, resuming at a page that failed. They are cached at the end, so that none is stale."""
        if not self._cursor or time.monotonic() > self._listed_at + _USER_SECONDS:
            self._listed, self._cursor = [], None
        try:
            async for page in self._api.pages("users.list", cursor=self._cursor):
                self._listed += page["members"]
                self._cursor, self._listed_at = (page["response_metadata"] or {}).get("next_cursor"), time.monotonic()
        except RefusedError as error:
            if error.code != "invalid_cursor":
                raise
            self._cursor = None
            raise ChannelError("Slack's list of accounts has to be read again") from None
        listed, self._listed = self._listed, []
        for found in listed:
            await self._note(found)

    def _knows(self, account: str) -> bool:
        return account in self._users and time.monotonic() < self._users[account][0] + _USER_SECONDS

    async def _note(self, found: dict[str, Any]) -> None:
        account, profile = found["id"], found.get("profile") or {}
        workspaces = [found.get("team_id"), *((found.get("enterprise_user") or {}).get("teams") or ())]
        limited = any(map(found.get, ("is_restricted", "is_ultra_restricted", "is_stranger", "deleted")))
        full = (await self.identity())["team_id"] in workspaces and not limited
        role: SenderRole = "member" if full or self._hub.person(account) else "outsider"
        if account in SLACK_ITSELF or (full and found.get("is_bot")):
            role = "bot"
        given = profile.get("display_name"), profile.get("real_name"), found.get("name")
        names = tuple(each for each in given if each and each.strip())
        name = next(iter(names), None)
        person = bool(name) and not found.get("is_bot") and role != "bot"
        user = User(self._hub.sender(account), role, name, bool(found.get("deleted")), person, names)
        self._users[account] = time.monotonic(), user
