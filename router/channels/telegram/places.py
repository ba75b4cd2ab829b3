"""Finds Telegram's groups and people by name. A bot can list neither, so it asks about those that it knows of."""

import asyncio
import re
from collections.abc import Iterable

from sqlalchemy import func, select
from telegram.constants import ChatAction, ChatMemberStatus

from nightdesk.router.channels.base import Asker, ChannelError, Someone
from nightdesk.router.channels.hub import Hub
from nightdesk.router.channels.telegram.api import Api, MovedError
from nightdesk.router.channels.telegram.parsing import SOURCE, Reader
from nightdesk.router.channels.telegram.updates import Chat
from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Thread
from nightdesk.shared.domain.team.places import Place, plain

_GROUPS = 50  # of those that the settings don't list, the latest that were heard from
_AT_ONCE = 10
_PRESENT = (ChatMemberStatus.OWNER, ChatMemberStatus.ADMINISTRATOR, ChatMemberStatus.MEMBER)
# Anyone can make a group, give it any title, and add the bot and a member to it.
_UNLISTED = "that group is not under [telegram.rooms], and I can't tell who reads it"


async def groups(hub: Hub, api: Api, reader: Reader, name: str, asker: Asker) -> list[Place]:
    """Return the groups with this title now. One that the settings list hides any that they don't."""
    moved = reader.moved
    listed = {moved.get(int(each), int(each)) for each in reader.rooms}
    heard = {moved.get(each, each) for each in await hub.read(_heard_from)}
    for numbers in (listed, heard - listed):
        found = []
        for chat in await _chats(api, numbers):
            space, names = reader.space(chat), (chat.name, str(chat.id))
            if plain(name) not in map(plain, names):
                continue
            if space in (spaces.TEAM, asker.space) or any([await has(api, chat.id, each) for each in asker.accounts]):
                address = {"chat": chat.id, "topic": None, "message": None, "public": reader.is_public(chat)}
                place = Place(source=SOURCE, space=space, label=repr(chat.name), address=address, names=names)
                doubt = None if chat.id in listed or space == asker.space else _UNLISTED
                found.append(place.but(room=str(chat.id), room_name=chat.name, doubt=doubt))
        if found:
            return found
    return []


async def has(api: Api, chat: int, account: str) -> bool:
    if chat > 0:
        return str(chat) == account
    try:
        found = await api.call(api.bot.get_chat_member(chat, int(account)))
    except ChannelError as error:
        if not error.permanent:
            raise
        return False
    return found.status in _PRESENT or getattr(found, "is_member", False)


async def people(hub: Hub, api: Api, name: str) -> list[Someone]:
    identities = (each.partition(":") for known in hub.settings.people.values() for each in known)
    return [
        Someone(hub.sender(str(chat.id)), chat.name)
        for chat in await _chats(api, [int(account) for source, _, account in identities if source == SOURCE])
        if name in map(plain, (chat.name, chat.first_name, chat.username or chat.name))
    ]


async def direct(hub: Hub, api: Api, account: str) -> Place:
    """Return a member's chat. Only sending something tells whether it may be written to, so "typing" is sent."""
    if not (person := hub.person(account)):
        raise ChannelError("their Telegram account is not under [people]", permanent=True)
    try:
        await api.call(api.bot.send_chat_action(int(account), ChatAction.TYPING))
    except ChannelError as error:
        if not error.permanent:
            raise
        raise ChannelError(f"they must write to the Telegram bot first ({error})", permanent=True) from None
    address = {"chat": int(account), "topic": None, "message": None, "public": False}
    return Place(source=SOURCE, space=f"private:{person}", label=person, address=address, room=account)


async def _chats(api: Api, numbers: Iterable[int]) -> list[Chat]:
    """Return the chats as they are now, without those that the bot can no longer see."""
    slots = asyncio.Semaphore(_AT_ONCE)

    async def look_at(number: int) -> Chat | None:
        try:
            async with slots:
                return Chat.model_validate((await api.call(api.bot.get_chat(number))).to_dict())
        except ChannelError as error:
            if not (error.permanent or isinstance(error, MovedError)):
                raise
            return None

    return [chat for chat in await asyncio.gather(*map(look_at, sorted(numbers))) if chat]


def _heard_from(tx: Tx, source: str) -> list[int]:
    """Return the groups' ids. Being added to a group makes a thread that has no room, and is named by that id."""
    place = func.coalesce(Thread.room, Thread.name)
    query = select(place).where(Thread.source == source, place.like("-%")).group_by(place)
    found = (re.match("-[0-9]+", each or "") for each in tx.scalars(query.order_by(func.max(Thread.id).desc())))
    return list(dict.fromkeys(int(each[0]) for each in found if each))[:_GROUPS]
