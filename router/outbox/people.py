"""Finds the person whom a request names, and the way to reach or mention them.

A name under `[people]`, an account's id and a real mention say who is meant. A display name only suggests it.
"""

from collections.abc import Mapping

from nightdesk.router.channels.base import Channel, ChannelError, Someone
from nightdesk.router.outbox.asking import Request
from nightdesk.shared.base.text import headline
from nightdesk.shared.domain.team.places import Mention, Place, PlaceError, plain
from nightdesk.shared.domain.work.messages import API
from nightdesk.shared.settings.channel_registry import channel_names
from nightdesk.shared.settings.main import Settings

ME, AUTHOR = "me", "author"
_CROWDS = ("here", "channel", "everyone", "all")
_UNVERIFIED = "I know them only by a name that anyone can take"
NOT_NAMED = "you did not name that in your own words"


def accounts_of(person: str, settings: Settings) -> list[tuple[str, str]]:
    """Return each of a sender's accounts, as its channel and its id there."""
    identities = (identity.partition(":") for identity in settings.people.get(person, [person]))
    return [(source.lower(), account) for source, _, account in identities if account]


def accounts_on(source: str, person: str, settings: Settings) -> list[str]:
    return [account for channel, account in accounts_of(person, settings) if channel == source]


class People:
    def __init__(self, request: Request, channels: Mapping[str, Channel], settings: Settings) -> None:
        self._request, self._channels, self._settings = request, channels, settings

    def known(self, name: str) -> list[Someone]:
        """Return those whom the name stands for by the settings, or by the asker's own choice of an account."""
        request, wanted = self._request, plain(name)
        if wanted in (ME, plain(request.asker.sender)):
            return [request.asker]
        found = {sender: each for sender, each in request.speakers.items() if plain(sender) == wanted}
        found |= {sender: each for sender, each in request.tagged.items() if wanted in (plain(sender), plain(each))}
        found |= {person: person for person in request.token_holders if plain(person) == wanted}
        for person, identities in self._settings.people.items():
            mail = [each.removeprefix("email:") for each in identities if each.startswith("email:")]
            if wanted in map(plain, (person, *identities, *mail)):
                found[person] = person
        return [Someone(sender, each) for sender, each in found.items()]

    async def called(self, name: str, place: Place) -> list[Someone]:
        """Return those whom the name may mean. If nobody is `known` by it, the place's channel is asked."""
        channel = self._channels.get(place.source)
        return self.known(name) or (await channel.people(plain(name), place.address) if channel else [])

    def doubt(self, name: str, person: Someone) -> str | None:
        """Return why a direct message for `name` may not be meant for this person, or None."""
        request = self._request
        if person.sender == request.asker.sender or person.sender in request.tagged:
            return None
        if not self.known(name) and plain(name) != plain(person.sender):
            return _UNVERIFIED
        return None if request.says(name, person.sender) else NOT_NAMED

    async def direct(self, person: Someone, only: str | None) -> Place:
        """Return the person's direct messages: in the asker's channel if it can be, else by the order of `[people]`."""
        chats = [each for each in accounts_of(person.sender, self._settings) if each[0] in channel_names("chat")]
        usable = [(source, account) for source, account in chats if source in self._channels and only in (None, source)]
        causes = []
        for source, account in sorted(usable, key=lambda each: each[0] != self._request.here.source):
            try:
                place = await self._channels[source].direct(account)
            except ChannelError as error:
                if not error.permanent:
                    raise
                causes.append(str(error))
            else:
                return place.but(label=f"a direct message to {person.label}", person=person.sender, account=account)
        cause = "; ".join(causes) or f"[people] gives them no {only or 'chat or mail'} account that I can use"
        raise PlaceError(f"I can't write to {person.label} directly: {cause}.")

    async def mention(self, name: str, place: Place) -> tuple[Mention, bool]:
        """Return a mention that will notify there, and whether the request accounts for it."""
        request, channel = self._request, self._channels.get(place.source)
        if plain(name) in _CROWDS:
            raise PlaceError(f"I mention only single people, and never @{plain(name)}.")
        if place.source != API and not (channel and channel.can_mention):
            raise PlaceError(f"Nobody can be mentioned in {place.label}.")
        is_author = plain(name) == AUTHOR
        person = await self._author(place) if is_author else one(name, await self.called(name, place))
        meant = is_author or person.sender in (request.asker.sender, *request.tagged, *request.speakers)
        meant = meant or request.says(name, person.sender, person.name)
        accounts = accounts_on(place.source, person.sender, self._settings) if channel else [person.sender]
        for account in accounts:
            if channel is None or await channel.has_reader(place.address, account):
                return Mention(person=person.sender, account=account, name=person.name), meant
        lack = f"is not in {place.label}" if accounts else f"has no {place.source} account under [people]"
        raise PlaceError(f"{person.label} {lack}, so a mention would not reach them.")

    async def _author(self, place: Place) -> Someone:
        """Return the author of the issue or pull request that is posted on, or else of what began this thread."""
        request = self._request
        for each in (place, request.here):
            if (channel := self._channels.get(each.source)) and (found := await channel.author(each.address)):
                return found
        if request.author is None or request.author.sender == request.asker.sender:
            raise PlaceError("I can't tell whose author is meant. I need their name, or a number like acme/shop#12.")
        return request.author


def one(name: str, found: list[Someone]) -> Someone:
    if not found:
        raise PlaceError(f"I know of no member called {headline(name, 80)!r}.")
    if len(found) > 1:
        raise PlaceError(f"{headline(name, 80)!r} could be {' or '.join(each.label for each in found[:5])}.")
    return found[0]
