"""Asks a forge, in rounds, for what its webhooks did not bring."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import ClassVar

from cachetools import LRUCache

from nightdesk.router.channels.base import ChannelError, CredentialsError, Followed
from nightdesk.router.channels.forge import known_threads
from nightdesk.router.channels.forge.client import tolerating
from nightdesk.router.channels.forge.events import Event, Json, Place, digest
from nightdesk.router.channels.forge.listening import ListeningForge
from nightdesk.router.channels.hub import Hub
from nightdesk.shared.settings import channels

_RECHECKS = 10  # threads that one round looks through for deletions
_FOLLOWED = 10  # pull requests that one round looks at. Each takes up to nine requests
_LONGEST_PAUSE = 1800  # before an idle one is due again
_OVERLAP = 300  # covers clocks that differ, and lists that lag
_KEEP_SECONDS = 86400


@dataclass(frozen=True)
class Window:
    """The span of time that one polling round covers."""

    began: datetime  # when the repository was first listened to. What is older is never replayed
    since: datetime  # what has not changed since then was seen by an earlier round

    def has(self, stamp: str | None) -> bool:
        return stamp is not None and datetime.fromisoformat(stamp) >= self.began

    def is_fresh(self, stamp: str | None) -> bool:
        return stamp is not None and datetime.fromisoformat(stamp) >= self.since

    def written(self, made: str, changed: str, event: Event) -> Iterator[Event]:
        if self.has(made):
            yield event
            if changed != made:  # the text may be the same, which intake finds out
                yield event.edited(changed)


class PollingForge(ListeningForge):
    tells_of_deletions: ClassVar[bool] = False  # by webhook

    def __init__(self, hub: Hub, settings: channels.Forge) -> None:
        super().__init__(hub, settings)
        self._seen = LRUCache[tuple[str, str], str](50_000)  # spares the store; it is the keys that deduplicate
        self._checked = LRUCache[Place, float](1000)
        self._looked_at: dict[tuple[str, int], float] = {}  # for each followed pull request

    @abstractmethod
    def _poll(self, repository: str, window: Window) -> AsyncIterator[Event]: ...

    @abstractmethod
    def _reconcile(self, repository: str, number: int, window: Window) -> AsyncIterator[Event]: ...

    @abstractmethod
    def _conflict(self, repository: str, number: int) -> AsyncIterator[Event]:
        """Yield an event if the pull request conflicts with its base, of which no forge sends word."""

    async def _recheck(self, place: Place) -> None:
        self._checked[place] = time.monotonic()
        known = await self._hub.read(known_threads.said, place)  # first, so that nothing newer seems to be missing
        with self.answers():
            present: set[str | None] = set()
            with tolerating(404, 410):
                present = {each.ref for each in await self._conversation(place)} if known else set()
            if deletions := await self._deletions(place, known.keys() - present):
                await self._hub.accept(*deletions)

    async def listen(self) -> None:
        while True:
            errors = await self._round()
            await self._hub.report("; ".join(dict.fromkeys(map(str, errors[:3]))) or None)
            await asyncio.sleep(max([self._settings.poll_seconds, *(error.retry_after for error in errors)]))

    async def _round(self) -> list[ChannelError]:
        """Poll every repository once, and return the errors. Only a rate limit ends the round early."""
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
        await attempt(self._learn_own_account)
        for key in sorted((key for key in cursors if key.startswith("later/")), key=lambda key: cursors[key]["at"]):
            await attempt(self._finish, key, cursors[key])
        followed = self._due([pull for pull in await self._hub.followed() if pull.repository in keys])
        for name, key in keys.items():
            cursor = cursors[key]
            window = Window(*(datetime.fromtimestamp(cursor[field], UTC) for field in ("began", "since")))
            for pull in followed:
                if pull.repository == name:
                    await attempt(self._look_at, pull, window)
            # It moves in steps, so that most rounds repeat their requests, which GitHub then doesn't count.
            since = max(cursor["since"], (now // _OVERLAP - 1) * _OVERLAP)
            if (self.takes_hooks or await attempt(self._take, self._poll(name, window))) and since > cursor["since"]:
                await self._hub.accept(cursors={key: cursor | {"since": since}})
        if not (self.takes_hooks and self.tells_of_deletions):
            watched = [p for p in await self._hub.read(known_threads.watched) if p.repository in keys]
            for place in sorted(watched, key=lambda place: self._checked.get(place, 0))[:_RECHECKS]:
                await attempt(self._recheck, place)
        return errors

    def _due(self, followed: list[Followed]) -> list[Followed]:
        """Return the pull requests that are most overdue. The longer a session has been idle, the longer its pause.

        Looking at all of them in every round would use up the forge's rate limit, and new requests would go unheard.
        """
        now, before = time.monotonic(), self._looked_at
        keys = [(pull.repository, pull.number) for pull in followed]
        self._looked_at = {key: before.get(key, now - _LONGEST_PAUSE - 1) for key in keys}
        due = {}
        for pull, key in zip(followed, keys, strict=True):
            waited, pause = now - self._looked_at[key], min(max(pull.idle, 0) / 20, _LONGEST_PAUSE)
            if waited >= pause:
                due[pull] = waited / (pause + self._settings.poll_seconds)
        return sorted(due, key=lambda pull: -due[pull])[:_FOLLOWED]

    async def _look_at(self, pull: Followed, window: Window) -> None:
        self._looked_at[pull.repository, pull.number] = time.monotonic()
        await self._take(self._reconcile(pull.repository, pull.number, window))
        await self._take(self._conflict(pull.repository, pull.number))

    async def _finish(self, key: str, kept: Json) -> None:
        event = Event.model_validate(kept["event"])
        try:
            judged = await self._judge_hook(event)
        except ChannelError as error:
            if isinstance(error, CredentialsError) or time.time() < kept["at"] + _KEEP_SECONDS:
                raise
            event = event.but(key=key, drop="forge_unreachable", text="", title=None, ref=None)
            judged = [(event, self._unjudged(event))]
        await self._accept(judged, {key: None})

    async def _take(self, events: AsyncIterator[Event]) -> None:
        with self.answers():
            async for event in events:
                told = event.kind == "edit" and self.takes_hooks  # by a webhook, which also knows who edited
                # Much else changes an issue's time, so an edit is known by its words.
                edit = event.kind == "edit"
                key = event.place.repository, f"{event.ref}/edit" if edit else event.key + event.version
                words = digest([event.title, event.text]) if edit else ""
                if not (event.drop or told) and self._seen.get(key) != words:
                    await self._accept([(event, await self._judge(event))])
                    self._seen[key] = words
