"""Finds the one place that a request names, by asking the channels and the store. It never settles for a guess."""

import asyncio
import re
from collections.abc import Mapping

from sqlalchemy import func, select

from nightdesk.router.channels.base import Asker, Channel, ChannelError, Someone
from nightdesk.router.outbox import asking
from nightdesk.router.outbox.asking import Request
from nightdesk.router.outbox.people import AUTHOR, ME, NOT_NAMED, People, accounts_on, one
from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Thread
from nightdesk.shared.domain.team.places import Place, PlaceError, UnknownError, Wish, plain
from nightdesk.shared.domain.work.messages import API, HOME
from nightdesk.shared.settings.channel_registry import CHANNELS, channel_names
from nightdesk.shared.settings.main import Settings

_SECONDS = 20  # the Router's next decision waits for this
_HERE = "here"
_AT_HOME = (HOME, spaces.TEAM, "the team")
_DIRECT = "direct"  # the thread in which someone with only an API token is written to
_IN_CHANNEL = re.compile(rf"(.+) (?:on|by|in) ({'|'.join([*CHANNELS, API])})", re.IGNORECASE)


class AddressBook:
    def __init__(self, store: Store, channels: Mapping[str, Channel], settings: Settings) -> None:
        self._store, self._channels, self._settings = store, channels, settings

    async def find(self, wish: Wish) -> Place:
        request = await self._store.read(asking.read, wish.request)
        try:
            async with asyncio.timeout(_SECONDS):
                return await self._find(wish, request, People(request, self._channels, self._settings))
        except (ChannelError, TimeoutError) as error:
            cause = str(error) or f"no answer came within {_SECONDS} s"
            raise PlaceError(f"I couldn't look up {headline(wish.to, 80)!r}: {cause}.") from None

    async def _find(self, wish: Wish, request: Request, people: People) -> Place:
        names = list(wish.mention)
        if request.scheduled and request.scheduled.is_called(wish.to):  # it may have been renamed since
            place = request.scheduled
        elif wish.to.strip().casefold() in (_HERE, AUTHOR, f"@{AUTHOR}"):
            place = request.here
            names += [AUTHOR] if plain(wish.to) == AUTHOR else []
        else:
            place = await self._named(wish.to.strip(), request, people)
            place = place.but(names=(*place.names, wish.to))
        if request.overheard and place.person != request.asker.sender and place != request.here:
            place = place.but(doubt="you may not have been speaking to me")
        for name in [] if place.person else names:  # a direct message notifies by itself
            mention, meant = await people.mention(name, place)
            mentions = {each.account: each for each in (*place.mentions, mention)}
            doubt = None if meant else f"you did not name {mention.name} in your own words"
            place = place.but(mentions=tuple(mentions.values()), doubt=place.doubt or doubt)
        return place

    async def _named(self, name: str, request: Request, people: People) -> Place:
        only = None
        if found := _IN_CHANNEL.fullmatch(name):
            name, only = found[1], found[2].lower()
        is_me = name.casefold().removeprefix("@") == ME
        rooms = [] if is_me or name.startswith("@") else await self._rooms(name, only, request)
        asked = request.here.but(source=only) if only in channel_names("chat") else request.here
        persons = [] if name.startswith("#") else await people.called(name, asked)
        if not rooms and (persons or name.startswith("@")):
            person = one(name, persons)
            place = (await self._direct(person, only, request, people)).but(doubt=people.doubt(name, person))
        elif len(rooms) == 1 and not persons:
            place = rooms[0].but(doubt=rooms[0].doubt or (None if request.says(*rooms[0].names) else NOT_NAMED))
        elif rooms:
            ways = [f"{each.label} on {each.source}" for each in rooms] + [f"@{each.label}" for each in persons]
            raise PlaceError(f"{headline(name, 80)!r} could be {' or '.join(ways[:5])}.")
        elif name.casefold() in _AT_HOME and self._settings.home:
            doubt = None if request.says(*_AT_HOME) else NOT_NAMED
            return Place(source=HOME, space=spaces.TEAM, label="the home thread", thread=HOME, doubt=doubt)
        else:  # the same words for a private room that the asker is not in
            error, what = (PlaceError, "room") if name.startswith("#") else (UnknownError, "member or room")
            raise error(f"I know of no {what} called {headline(name, 80)!r}. Both you and I must be in a room.")
        return place if place.source == request.here.source else place.but(label=f"{place.label} on {place.source}")

    async def _rooms(self, name: str, only: str | None, request: Request) -> list[Place]:
        """Return the rooms of that name which the asker can see. One in their own channel hides any in others."""
        own, found = request.here.source, list[Place]()
        for source in sorted([*self._channels, API], key=lambda source: source != own):
            if only not in (None, source):
                continue
            if source == API:
                found += await self._store.read(_stored, name, request.here.space)
            else:
                asker = Asker(request.here.space, accounts_on(source, request.asker.sender, self._settings))
                found += await self._channels[source].rooms(name, asker)
            if found and source == own:
                break
        return found

    async def _direct(self, person: Someone, only: str | None, request: Request, people: People) -> Place:
        space, here = f"private:{person.sender}", request.here
        is_asker = person.sender == request.asker.sender
        is_direct = here.space == space and here.source not in channel_names("forge")
        if is_asker and is_direct and only in (None, here.source):
            return here
        try:
            return await people.direct(person, only)
        except PlaceError:
            has_token = person.sender in request.token_holders
            if only not in (None, API) or not (has_token or (is_asker and here.source == API)):
                raise
        label = f"a direct message to {person.label}"
        return Place(source=API, space=space, label=label, thread=_DIRECT, person=person.sender)


def _stored(tx: Tx, name: str, space: str) -> list[Place]:
    """Return a thread by its own name, or else a room that API clients have named, in this space or the team's."""
    for each in dict.fromkeys([space, spaces.TEAM]):
        query = select(Thread).where(Thread.space == each).order_by(Thread.id.desc()).limit(1)
        named = query.where(
            Thread.name.in_([name, name.removeprefix("#")]), Thread.source.not_in(channel_names("forge"))
        )
        if (thread := tx.scalar(named)) and thread.via:
            label, where = f"the thread {thread.name!r}", {"thread_id": thread.id, "address": thread.address}
            return [Place(source=thread.via, space=each, label=label, names=(thread.name,)).but(**where)]
        spelled = func.lower(Thread.room_name).in_([name.lower(), plain(name), f"#{plain(name)}"])
        if (thread := tx.scalar(query.where(Thread.source == API, spelled))) and (room := thread.room_name):
            return [Place(source=API, space=each, label=room, names=(room,), room=thread.room, room_name=room)]
    return []
