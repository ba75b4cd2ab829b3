"""The receiving half of a forge's channel: an event's sender and space, and its history."""

import asyncio
import logging
import re
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import ClassVar

from cachetools import TTLCache

from nightdesk.router.channels.base import ChannelError, Forge, UnreadableError
from nightdesk.router.channels.forge import known_threads
from nightdesk.router.channels.forge.client import tolerating
from nightdesk.router.channels.forge.events import (
    BY_OTHER,
    FACTS,
    Account,
    Event,
    Json,
    Place,
    digest,
    reading,
    trigger,
)
from nightdesk.router.channels.hub import Hub
from nightdesk.router.intake.edits import DELETED
from nightdesk.router.intake.incoming import MAX_TEXT_CHARS, Incoming
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.spaces import public_space
from nightdesk.shared.base.text import clean, clip
from nightdesk.shared.db.schema import SenderRole
from nightdesk.shared.domain.work.pulls import WORLD
from nightdesk.shared.settings import channels

log = logging.getLogger(__name__)

_HOOK_SECONDS = 5  # a forge waits ten for our answer
_HISTORY_SECONDS = 3
_HISTORY = 30
_MEMBER_SECONDS = 300
_NAMES_SECONDS = 60


class ListeningForge(Forge):
    max_hook_bytes = 25 * 2**20
    service: ClassVar[str]

    def __init__(self, hub: Hub, settings: channels.Forge) -> None:
        self._hub, self._settings, self.takes_hooks = hub, settings, settings.webhook_secret is not None
        self._names = {name.lower(): name for name in settings.repositories}
        self._aliases: dict[str | int, str] = {}  # the settings' names, by their repositories' ids and present names
        self._aliases_due = 0.0
        self._me: Account | None = None
        self._writers = TTLCache[tuple[str, str], bool](10_000, _MEMBER_SECONDS)
        self._noted = TTLCache[str, bool](1000, _MEMBER_SECONDS)
        if settings.webhook_secret is not None and not settings.webhook_secret.get_secret_value():
            raise UserError(f"{hub.source}.webhook_secret is empty. Leave it out to poll instead")
        if settings.token and not re.fullmatch("[!-~]+", settings.token.get_secret_value()):
            raise UserError(f"{hub.source}.token has a character that no token has, such as a space or a line break")
        for name in settings.repositories:
            if not re.fullmatch(r"[\w.-]+(/[\w.-]+)+", name):
                raise UserError(f"{hub.source}.repositories: {name!r} is not a name like owner/repository")

    @abstractmethod
    async def _identify(self) -> Account: ...

    @abstractmethod
    async def _can_write(self, repository: str, account: Account) -> bool:
        """Return whether the account may push, or raise the forge's 404 if the repository doesn't know it."""

    @abstractmethod
    async def _locate(self, repository: str) -> Place:
        """Return the repository's id and present name."""

    async def _meant(self, event: Event) -> list[Event]:
        """Return the events that a webhook stands for, where it says too little to be one by itself."""
        return [event]

    async def _inquire(self, event: Event) -> Event:
        """Return the event with what a webhook omits about who wrote its text and who can read it."""
        return event

    @abstractmethod
    async def _ask_for(self, place: Place, ref: str) -> None:
        """Fetch the comment or issue with this `Event.ref`, raising the forge's refusal if it is gone."""

    @abstractmethod
    async def _complete(self, event: Event) -> Event:
        """Return a CI event with what it omits filled in, such as its pull request."""

    @abstractmethod
    async def _conversation(self, place: Place) -> list[Event]:
        """Return an issue's or pull request's description, and then its comments."""

    def space_of(self, repository: str) -> str:
        return self._settings.repositories[repository].space

    async def _receive(self, events: Sequence[Event]) -> None:
        """Store a webhook's events. A forge never resends, so one that can't be judged now is kept for `listen`."""
        for index, event in enumerate(events):
            event = event.but(text=clean(clip(event.text, MAX_TEXT_CHARS)))
            try:
                async with asyncio.timeout(_HOOK_SECONDS):
                    judged = await self._judge_hook(event)
            except (ChannelError, TimeoutError) as error:
                log.warning("%s: an event is kept for later: %s", self._hub.source, str(error) or "no answer in time")
                kept = {"at": time.time(), "event": event.model_dump()}
                await self._hub.accept(cursors={f"later/{digest([event.place.repository, event.key])}": kept})
            else:
                if not (index and judged[0][1].drop):  # one record of a webhook is enough
                    await self._accept(judged)

    async def _judge_hook(self, event: Event) -> list[tuple[Event, Incoming]]:
        event = await self._named(event)
        with self.answers():
            meant = await self._meant(event) if event.drop in (None, BY_OTHER) else [event]
        return [(each, await self._judge(each)) for each in meant]

    async def _accept(self, judged: list[tuple[Event, Incoming]], cursors: Json | None = None) -> None:
        """Store triggers of one thread together, so that a review is read whole, after the history that they need."""
        request = next((each for each in judged if each[1].addressed), judged[0])
        own = {incoming.ref for _, incoming in judged}
        history = [each for each in await self._history(*request) if each.drop != "history" or each.ref not in own]
        await self._hub.accept(*history, *(incoming for _, incoming in judged), cursors=cursors)

    async def _named(self, event: Event) -> Event:
        """Return the event under its repository's name in the settings, which threads keep after a rename."""
        place = event.place

        def known() -> str | None:
            name = place.repository.lower()
            return self._names.get(name) or self._aliases.get(place.id or name) or self._aliases.get(name)

        if not known() and time.monotonic() >= self._aliases_due:
            await self._learn_names()
        if name := known():
            return event.but(place=place.but(repository=name))
        unknown = event.but(key=f"unknown/{event.key}", drop="unknown_repository", ref=None)
        return unknown.but(text="", title=None, line=None, run=None)

    async def _learn_names(self) -> None:
        aliases: dict[str | int, str] = {}
        for name in self._settings.repositories:
            with tolerating(403, 404), self.answers():
                place = await self._locate(name)
                aliases |= {place.repository.lower(): name, place.id or name: name}
        self._aliases, self._aliases_due = aliases, time.monotonic() + _NAMES_SECONDS

    def _unjudged(self, event: Event) -> Incoming:
        """Return the trigger of an event that is dropped whoever sent it, without asking the forge."""
        role: SenderRole = "member" if self._hub.person(event.author.login) else "bot"
        return replace(trigger(self._hub.source, event, None, role, self._hub.sender), address=None, unheard=None)

    async def _judge(self, event: Event) -> Incoming:
        """Return the event's trigger, asking the forge for its sender's role and its audience."""
        with self.answers():
            if event.drop == "unknown_repository":
                return self._unjudged(event)
            if event.drop not in (None, BY_OTHER):
                return await self._placed(event, self._unjudged(event))
            await self._learn_own_account()
            event = await (self._complete(event) if event.run else self._inquire(event))
            event, role = await self._credited(event)
            if event.place.public:
                await self._note_readers(event.place.repository)
            incoming = trigger(self._hub.source, event, self._me, role, self._hub.sender)
            if not all(editor.login for editor in event.editors):  # nobody makes a request in another's name
                incoming = replace(incoming, addressed=False)
            return await self._placed(event, incoming)

    async def _note_readers(self, repository: str) -> None:
        """Record whether the whole world can read the repository. Only then do its sessions get the open network."""
        if repository not in self._noted:
            world = (await self.remote(repository)).world
            await self._hub.accept(cursors={WORLD + repository.lower(): world or None})
            self._noted[repository] = world

    async def _credited(self, event: Event) -> tuple[Event, SenderRole]:
        """Return the event under the right author, and their role.

        A text is a member's only if members wrote all of it. A member's edit is then credited to the editor.
        """
        if event.kind in FACTS:
            return event, "bot"
        name, author = event.place.repository, event.author
        role = await self._role(name, author)
        others = {await self._role(name, editor): editor for editor in event.editors if not editor.same(author)}
        event = event.but(drop=None)
        if "outsider" in (role, *others):
            return event.but(author=author if role == "outsider" else others["outsider"]), "outsider"
        if event.kind != "edit" or not others:
            return event, role
        if "bot" in (role, *others):
            return event.but(drop=BY_OTHER, ref=None), role
        return event.but(author=others["member"] if others["member"].login else author), role

    async def _role(self, repository: str, account: Account) -> SenderRole:
        if account.bot or (self._me and self._me.same(account)):
            return "bot"
        if person := self._hub.person(account.login):
            return "outsider" if await self._hub.is_shut_out(person) else "member"
        key = (repository, f"{account.id}/{account.login}")
        if (writes := self._writers.get(key)) is None:
            with tolerating(404):
                writes = await self._can_write(repository, account)
            if writes is None:
                await self._locate(repository)  # a repository that we can't see gives 404 too, and that is a fault
            self._writers[key] = bool(writes)
        return "member" if writes else "outsider"

    async def _placed(self, event: Event, incoming: Incoming) -> Incoming:
        place, policy = event.place, self._settings.repositories[event.place.repository]
        space = incoming.space if spaces.is_public(incoming.space) else policy.space
        confided = place.public and not event.internal and place.confided_by
        if confided and await self._role(place.repository, confided) != "member":
            space = public_space(incoming.source, incoming.thread)  # its author reads it, but no other outsider may
        return replace(incoming, space=space, policy=policy)

    async def _history(self, event: Event, incoming: Incoming) -> list[Incoming]:
        """Return the triggers to store before this one: for a request, the thread as it reads now."""
        if event.drop == DELETED and event.ref == f"issue/{event.place.number}":
            known = await self._hub.read(known_threads.said, event.place)
            return [await self._deletion(event.place, ref) for ref in known if ref != event.ref]
        if not incoming.addressed or event.title is not None or not await self._hub.wants(incoming):
            return []
        known = await self._hub.read(known_threads.said, event.place)
        try:
            async with asyncio.timeout(_HISTORY_SECONDS):
                with self.answers():
                    opening, *comments = await self._conversation(event.place)
                    found = await self._deletions(
                        event.place, known.keys() - {each.ref for each in (opening, *comments)}
                    )
                refs = [comment.ref for comment in comments]
                earlier = comments[: refs.index(event.ref)] if event.ref in refs else comments
                judged = [(each, await self._judge(each)) for each in (opening, *earlier[-_HISTORY:])]
        except (ChannelError, TimeoutError) as error:
            log.warning("%s: no history for %s: %s", self._hub.source, incoming.thread, str(error) or "too slow")
            return []
        for each, read in judged:
            read, before = replace(read, addressed=False, unheard=None), known.get(each.ref or "")
            if read.kind == "echo" or read.space != incoming.space:
                continue
            if before and before.differs(each, read):
                key = f"{read.key}/edit/{digest([read.text, before.trigger])}"
                found.append(replace(read, kind="edit", status=None, key=key))
            found.append(replace(read, key=f"history/{read.key}", drop="history"))
        return found

    async def _deletions(self, place: Place, missing: Iterable[str]) -> list[Incoming]:
        """Return a deletion for each missing ref that is gone. Each is fetched, since a list may lag or shift."""
        found = list[Incoming]()
        for ref in sorted(missing):
            with tolerating(404, 410):
                await self._ask_for(place, ref)
                continue
            found.append(await self._deletion(place, ref))
        if found:
            await self._locate(place.repository)  # a repository that we can't see gives 404 too, and that is a fault
        return found

    async def _deletion(self, place: Place, ref: str) -> Incoming:
        return await self._judge(Event(place=place, key=ref, ref=ref).deleted())

    async def _learn_own_account(self) -> None:
        with self.answers():
            self._me = self._me or await self._identify()

    @classmethod
    @contextmanager
    def answers(cls) -> Iterator[None]:
        """Turn an answer of the wrong shape, such as a proxy's page, into a `ChannelError`."""
        try:
            with reading(cls.service):
                yield
        except UnreadableError as error:
            raise ChannelError(f"an answer could not be read, as {error}") from None
