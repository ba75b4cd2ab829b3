"""What the GitHub and GitLab channels share: who and where an event is from, polling, and posting."""

import asyncio
import logging
import re
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import ClassVar

from cachetools import LRUCache, TTLCache

from nightdesk.router.channels import forge_closing, forge_text
from nightdesk.router.channels.base import (
    Address,
    ChannelError,
    Forge,
    NeedsApprovalError,
    Opened,
    Outgoing,
    Remote,
    UnreadableError,
    public_space,
)
from nightdesk.router.channels.forge_events import Account, Event, Json, Place, digest, reading, trigger
from nightdesk.router.channels.forge_http import RefusedError
from nightdesk.router.channels.hub import Hub
from nightdesk.router.errands import git
from nightdesk.router.errands.errand import ErrandError
from nightdesk.router.incoming import MAX_TEXT_CHARS, Incoming
from nightdesk.shared import channel_settings, spaces
from nightdesk.shared.errors import UserError
from nightdesk.shared.store.schema import SenderRole
from nightdesk.shared.text import clean, clip, headline

log = logging.getLogger(__name__)

_HOOK_SECONDS = 5  # a forge waits ten for our answer
_HISTORY_SECONDS = 3
_HISTORY = 30
_MEMBER_SECONDS = 300
_NAMES_SECONDS = 60
_OVERLAP = 300  # covers clocks that differ, and lists that lag
_KEEP_SECONDS = 86400


@dataclass(frozen=True)
class Window:
    began: datetime  # when the repository was first listened to. What is older is never replayed
    since: datetime  # what has not changed since then was seen by an earlier round

    def has(self, stamp: str | None) -> bool:
        return stamp is not None and datetime.fromisoformat(stamp) >= self.began

    def is_fresh(self, stamp: str | None) -> bool:
        return stamp is not None and datetime.fromisoformat(stamp) >= self.since

    def written(self, made: str, changed: str, event: Event) -> Iterator[Event]:
        if self.has(made):
            yield event
            if changed != made:  # perhaps not in its words, which the core finds out
                yield event.edited()


class HostedForge(Forge):
    max_hook_bytes = 25 * 2**20
    service: ClassVar[str]
    max_comment_bytes: ClassVar[int]
    quick_actions: ClassVar[bool] = False

    def __init__(self, hub: Hub, settings: channel_settings.Forge) -> None:
        self._hub, self._settings = hub, settings
        self._names = {name.lower(): name for name in settings.repositories}
        self._aliases: dict[str | int, str] = {}  # the settings' names, by their repositories' ids and present names
        self._aliases_due = 0.0
        self._me: Account | None = None
        self._writers = TTLCache[tuple[str, str], bool](10_000, _MEMBER_SECONDS)
        self._seen = LRUCache[tuple[str, str], bool](50_000)  # spares the store; it is the keys that deduplicate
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
    async def _can_write(self, repository: str, account: Account) -> bool: ...

    @abstractmethod
    async def _locate(self, repository: str) -> Place:
        """Its id and present name."""

    @abstractmethod
    async def _outside_readers(self, repository: str) -> list[str]:
        """The accounts outside its organisation that can read a private repository, and not write to it."""

    async def _is_mailed(self, place: Place) -> bool:
        """Whether its comments are mailed to people who have no account."""
        return False

    @abstractmethod
    async def _complete(self, event: Event) -> Event:
        """Ask for what a CI event doesn't say, such as its pull request."""

    @abstractmethod
    async def _conversation(self, place: Place) -> list[Event]:
        """An issue's or pull request's opening words, and then its comments."""

    @abstractmethod
    def _poll(self, repository: str, window: Window) -> AsyncIterator[Event]: ...

    @abstractmethod
    def _reconcile(self, repository: str, number: int, window: Window) -> AsyncIterator[Event]: ...

    @abstractmethod
    async def _comment(self, address: Address, text: str) -> str:
        """Returns the new comment's `Event.ref`."""

    @abstractmethod
    async def _open(self, repository: str, branch: str, base: str, title: str, body: str) -> tuple[int, str]:
        """The number and link of the branch's open pull request, made now if it has none."""

    @property
    def takes_hooks(self) -> bool:
        return self._settings.webhook_secret is not None

    async def _receive(self, events: Sequence[Event]) -> None:
        """A forge never sends a webhook again, so one that can't be judged now is stored for `listen` to finish."""
        for index, event in enumerate(events):
            event = event.but(text=clean(clip(event.text, MAX_TEXT_CHARS)))
            try:
                async with asyncio.timeout(_HOOK_SECONDS):
                    event = await self._named(event)
                    incoming = await self._judge(event)
            except (ChannelError, TimeoutError) as error:
                log.warning("%s: an event is kept for later: %s", self._hub.source, str(error) or "no answer in time")
                kept = {"at": time.time(), "event": event.model_dump()}
                await self._hub.accept(cursors={f"later/{digest([event.place.repository, event.key])}": kept})
            else:
                if not (index and incoming.drop):  # one record of a webhook is enough
                    await self._hub.accept(*await self._history(event, incoming), incoming)

    async def _named(self, event: Event) -> Event:
        """Under its repository's name in the settings, which threads keep after that is renamed or moved."""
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
            try:
                with self._answers():
                    place = await self._locate(name)
            except RefusedError as error:
                if not error.is_(403, 404):
                    raise
            else:
                aliases |= {place.repository.lower(): name, place.id or name: name}
        self._aliases, self._aliases_due = aliases, time.monotonic() + _NAMES_SECONDS

    def _unjudged(self, event: Event) -> Incoming:
        """Of an event that is dropped whoever sent it."""
        role: SenderRole = "member" if self._hub.person(event.author.login) else "bot"
        return replace(trigger(self._hub.source, event, None, role, self._hub.sender), address=None, unheard=None)

    async def _judge(self, event: Event) -> Incoming:
        with self._answers():
            if event.drop == "unknown_repository":
                return self._unjudged(event)
            if event.drop:
                return await self._placed(event, self._unjudged(event))
            await self._greet()
            if event.run:
                event = await self._complete(event)
            elif event.place.mailed is None:
                event = event.but(place=event.place.but(mailed=await self._is_mailed(event.place)))
            role = "bot" if event.kind in ("ci", "closed") else await self._role(event.place.repository, event.author)
            return await self._placed(event, trigger(self._hub.source, event, self._me, role, self._hub.sender))

    async def _role(self, repository: str, account: Account) -> SenderRole:
        if account.bot or (self._me and self._me.same(account)):
            return "bot"
        if self._hub.person(account.login):
            return "member"
        key = (repository, f"{account.id}/{account.login}")
        if (writes := self._writers.get(key)) is None:
            writes = self._writers[key] = await self._can_write(repository, account)
        return "member" if writes else "outsider"

    async def _placed(self, event: Event, incoming: Incoming) -> Incoming:
        place, policy = event.place, self._settings.repositories[event.place.repository]
        space = incoming.space if spaces.is_public(incoming.space) else policy.space
        confided = place.public and not event.internal and place.confided_by
        if confided and await self._role(place.repository, confided) != "member":
            space = public_space(incoming.source, incoming.thread)  # its author reads it, but no other outsider may
        return replace(incoming, space=space, policy=policy)

    async def _history(self, event: Event, incoming: Incoming) -> list[Incoming]:
        if not incoming.addressed or event.title is not None or not await self._hub.wants(incoming):
            return []
        try:
            async with asyncio.timeout(_HISTORY_SECONDS):
                with self._answers():
                    opening, *comments = await self._conversation(event.place)
                refs = [comment.ref for comment in comments]
                earlier = comments[: refs.index(event.ref)] if event.ref in refs else comments
                judged = [await self._judge(each) for each in (opening, *earlier[-_HISTORY:])]
        except (ChannelError, TimeoutError) as error:
            log.warning("%s: no history for %s: %s", self._hub.source, incoming.thread, str(error) or "too slow")
            return []
        return [
            replace(each, key=f"history/{each.key}", drop="history", addressed=False, unheard=None)
            for each in judged
            if each.kind != "echo" and each.space == incoming.space
        ]

    async def listen(self) -> None:
        while True:
            errors = await self._round()
            await self._hub.report("; ".join(dict.fromkeys(map(str, errors[:3]))) or None)
            await asyncio.sleep(max([self._settings.poll_seconds, *(error.retry_after for error in errors)]))

    async def _round(self) -> list[ChannelError]:
        """One repository's fault holds up no other. A rate limit ends the round."""
        now, cursors, errors = int(time.time()), await self._hub.cursors(), list[ChannelError]()

        async def attempt(work: Callable[..., Awaitable[None]], *arguments: object) -> bool:
            if any(error.retry_after for error in errors):
                return False
            try:
                await work(*arguments)
            except ChannelError as error:
                errors.append(error)
                return False
            return True

        keys = {name: f"repository/{name.lower()}" for name in self._settings.repositories}
        changes: Json = {key: {"began": now, "since": now} for key in keys.values() if key not in cursors}
        changes |= {key: None for key in cursors if key.startswith("repository/") and key not in keys.values()}
        if changes:
            await self._hub.accept(cursors=changes)
            cursors |= changes
        await attempt(self._greet)
        for key in sorted((key for key in cursors if key.startswith("later/")), key=lambda key: cursors[key]["at"]):
            await attempt(self._finish, key, cursors[key])
        followed = await self._hub.followed()
        for name, key in keys.items():
            cursor = cursors[key]
            window = Window(*(datetime.fromtimestamp(cursor[field], UTC) for field in ("began", "since")))
            for pull in followed:
                if pull.repository == name:
                    await attempt(self._take, self._reconcile(name, pull.number, window))
            # It moves in steps, so that most rounds repeat their requests, which GitHub then doesn't count.
            since = max(cursor["since"], (now // _OVERLAP - 1) * _OVERLAP)
            if (self.takes_hooks or await attempt(self._take, self._poll(name, window))) and since > cursor["since"]:
                await self._hub.accept(cursors={key: cursor | {"since": since}})
        return errors

    async def _greet(self) -> None:
        with self._answers():
            self._me = self._me or await self._identify()

    async def _finish(self, key: str, kept: Json) -> None:
        event = Event.model_validate(kept["event"])
        if time.time() > kept["at"] + _KEEP_SECONDS:
            incoming = self._unjudged(event.but(key=key, drop="forge_unreachable", text="", title=None, ref=None))
        else:
            event = await self._named(event)
            incoming = await self._judge(event)
        await self._hub.accept(*await self._history(event, incoming), incoming, cursors={key: None})

    async def _take(self, events: AsyncIterator[Event]) -> None:
        with self._answers():
            async for event in events:
                told = event.kind == "edit" and self.takes_hooks  # by a webhook, which also knows who edited
                if (
                    not (event.drop or told)
                    and (key := (event.place.repository, event.key + event.version)) not in self._seen
                ):
                    incoming = await self._judge(event)
                    await self._hub.accept(*await self._history(event, incoming), incoming)
                    self._seen[key] = True

    def address_of(self, place: str) -> Address:
        found = re.fullmatch(r"(.+)([#!])([1-9][0-9]{0,9})", place)
        if not found or found[1].lower() not in self._names:
            source = self._hub.source
            raise UserError(f"write home as {source}:owner/repository#12, with one of {source}.repositories")
        name = self._names[found[1].lower()]
        return Place(repository=name, public=False, number=int(found[3]), pull=found[2] == "!").address

    async def deliver(self, message: Outgoing) -> None:
        repository = message.address["repository"]
        if not message.address["public"] and (await self.remote(repository)).public:
            raise ChannelError(f"outsiders can read {repository}, and this was not written for them", permanent=True)
        if not message.approved and (readers := await self._strangers(message.address)):
            raise NeedsApprovalError(readers)
        if self.quick_actions:
            await self._greet()
        text = await asyncio.to_thread(self._worded, message)
        for part in (await self._parts(text))[message.parts_sent :]:
            with self._answers():
                ref = await self._comment(message.address, part)
            await message.posted(f"{repository.lower()}/{ref}")

    async def _strangers(self, address: Address) -> str | None:
        """Who would read a comment there, as things are now, without a member or the settings having allowed it."""
        name = address["repository"]
        if address.get("mailed") and (policy := self._settings.repositories.get(name)) and policy.auto_reply:
            return None
        place = Place(**{field: address[field] for field in ("repository", "public", "number", "pull")})
        with self._answers():
            if not address.get("internal") and await self._is_mailed(place):
                return "it is mailed to people outside the team"
        return None if place.public else await self.guests(name)

    async def guests(self, repository: str) -> str | None:
        try:
            return await self._guests(repository)
        except RefusedError as error:
            if not error.is_(403, 404):
                raise
            return f"the readers of {repository} can't be listed, and may include outsiders"

    async def _guests(self, repository: str) -> str | None:
        with self._answers():
            logins = [login for login in await self._outside_readers(repository) if not self._hub.person(login)]
        return f"outsiders can read {repository} ({headline(', '.join(logins), 100)})" if logins else None

    def _worded(self, message: Outgoing) -> str:
        name, text = message.address["repository"], message.text
        own = () if message.address["pull"] else (f"{name}#{message.address['number']}".lower(),)
        text = forge_text.outside_code(text, lambda prose: forge_closing.inert(prose, name, own))
        if self.quick_actions and self._me:
            text = forge_text.respelled(text, self._me.login)
        return forge_text.with_files(text, message.files)

    async def _parts(self, text: str) -> list[str]:
        return await asyncio.to_thread(forge_text.parts, text, self.max_comment_bytes, quick_actions=self.quick_actions)

    async def open_pull_request(self, repository: str, branch: str, base: str, title: str, body: str) -> Opened:
        public = (await self.remote(repository)).public
        first, *rest = await self._parts(body) or [""]
        if rest:
            raise ChannelError(f"the description is over {self.max_comment_bytes:,} bytes; shorten it", permanent=True)
        with self._answers():
            number, url = await self._open(repository, branch, base, forge_text.inert_title(title), first)
        place = Place(repository=repository, public=public, number=number, pull=True)
        return Opened(number, url, place.thread(self._hub.source), place.address)

    async def check(self) -> str:
        with self._answers():
            me = await self._identify()
        for repository in self._settings.repositories:
            remote = await self.remote(repository)
            await self._check_push(repository, remote)
            if not remote.public:
                await self._check_readers(repository)
        return me.login

    async def _check_push(self, repository: str, remote: Remote) -> None:
        """By asking git's server, since the API tells of the account's rights and not of the token's."""
        try:
            async with git.scratch(remote) as scratch:
                await scratch.try_push()
        except (ChannelError, ErrandError) as error:
            cause = f"the token can read {repository}, but not push to it, so no pull request can be opened: {error}"
            raise ChannelError(cause, permanent=True) from None

    async def _check_readers(self, repository: str) -> None:
        try:
            guests = await self._guests(repository)
        except RefusedError as error:
            cause = f"the token can't list who reads {repository}, so all that is posted there needs approval: {error}"
            raise ChannelError(cause, permanent=True) from None
        home = re.escape(f"{self._hub.source}:{repository}")
        if guests and re.match(f"(?i){home}[#!]", self._hub.settings.home or ""):
            raise ChannelError(f"{guests}, so the home thread can't be there", permanent=True)

    @classmethod
    @contextmanager
    def _answers(cls) -> Iterator[None]:
        """An answer of the wrong shape, such as a proxy's page, is the service's fault like any other."""
        try:
            with reading(cls.service):
                yield
        except UnreadableError as error:
            raise ChannelError(f"an answer could not be read, as {error}") from None
