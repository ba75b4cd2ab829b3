"""The `Hub`, through which a channel reads settings, stores triggers and cursors, and reports faults."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel
from sqlalchemy.orm import contains_eager

from nightdesk.router.access import people
from nightdesk.router.access.oauth.logins import Logins
from nightdesk.router.channels.base import Followed
from nightdesk.router.channels.forge.mirrors import Mirrors
from nightdesk.router.intake import pipeline
from nightdesk.router.intake.commands import COMMAND
from nightdesk.router.intake.incoming import MAX_FILES_BYTES, Attachment, Incoming
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Pull
from nightdesk.shared.domain.history import audit
from nightdesk.shared.domain.work import listeners, pulls
from nightdesk.shared.settings.main import Settings

log = logging.getLogger(__name__)

T = TypeVar("T")

_TAKEN = ("pending", "forwarded")
_EARLIER_SECONDS = 15

File = TypeVar("File", bound=BaseModel)
Fetch = Callable[[Sequence[File]], Awaitable[tuple[list[Attachment], list[str]]]]  # and a note on each left out


def with_unfetched(incoming: Incoming, files: Sequence[BaseModel]) -> Incoming:
    """Note the files on the trigger, for `Hub.fetch_earlier` to fetch if a later request may be about them."""
    return replace(incoming, unfetched={"files": [file.model_dump() for file in files]} if files else None)


class Hub:
    def __init__(self, source: str, settings: Settings, store: Store, http: httpx.AsyncClient) -> None:
        self.source, self.settings, self.http = source, settings, http
        self.on_request: Callable[[Incoming], None] = lambda incoming: None
        self.mirrors: Mirrors | None = None  # in a router, for forges
        self.logins: Logins | None = None  # in a router, for a channel that logs in with OAuth
        self._store = store
        self._people = {identity.lower(): name for name, known in settings.people.items() for identity in known}

    def person(self, account: str) -> str | None:
        """Return the member to whom `[people]` gives this verified account, or None."""
        return self._people.get(f"{self.source}:{account}".lower())

    def sender(self, account: str) -> str:
        """Return the name by which a verified account is known everywhere."""
        return self.person(account) or f"{self.source}:{account}"

    async def is_shut_out(self, person: str) -> bool:
        """Return whether a member's access has ended. Intake asks this itself, so it is for what goes past that."""
        return await self._store.read(people.is_shut_out, person)

    async def wants(self, incoming: Incoming) -> bool:
        """Return whether the trigger is new and a model will read it, so its files and history are worth fetching."""
        return await self._store.read(pipeline.wanted, incoming, self.settings)

    async def fetch_earlier(self, incoming: Incoming, kind: type[File], fetch: Fetch[File]) -> None:
        """Store the files of the earlier messages that this one may be about.

        The newest go first. What there is no time or room for, or fails, is tried again for the next request.
        """
        if COMMAND.fullmatch(incoming.text):
            return
        room, deadline = 2 * MAX_FILES_BYTES, asyncio.get_running_loop().time() + _EARLIER_SECONDS
        with suppress(TimeoutError):
            for number, note in (await self._store.read(pipeline.unfetched, incoming)).items():
                async with asyncio.timeout_at(deadline):
                    files = (await fetch(list(map(kind.model_validate, note["files"]))))[0] if room > 0 else []
                if files:
                    await self._store.write(pipeline.add_files, number, files)
                    room -= sum(len(file.content) for file in files)

    async def accept(self, *triggers: Incoming, cursors: dict[str, Any] | None = None) -> None:
        """Store the triggers in order, and any `cursors` (JSON; None removes one), in one transaction."""

        def store(tx: Tx) -> list[Incoming]:
            with audit.coming_from(audit.Origin(self.source)):
                stored = [(each, *pipeline.accept(tx, each, self.settings, limit="drop")) for each in triggers]
            if cursors:
                listeners.save(tx, self.source, cursors)
            return [
                each
                for each, trigger, known in stored
                if not known and trigger.addressed and trigger.role == "member" and trigger.state in _TAKEN
            ]

        plan = pipeline.plan(*triggers, limit="drop", settings=self.settings)
        for request in await self._store.planned(plan).write(store):
            self.on_request(request)

    async def read(self, query: Callable[..., T], *arguments: Any) -> T:
        """Run `query(tx, source, *arguments)` in a read transaction."""
        return await self._store.read(query, self.source, *arguments)

    async def cursors(self) -> dict[str, Any]:
        return await self._store.read(listeners.cursors, self.source)

    async def report(self, problem: str | None) -> None:
        """Record the channel's problem, or None if it works. Nothing is written unless that has changed."""
        if await self._store.read(listeners.listening_problem, self.source) != problem:
            log.warning("%s: %s", self.source, problem or "it works again")
            await self._store.write(listeners.report, self.source, problem)

    async def followed(self) -> list[Followed]:
        def load(tx: Tx) -> list[Followed]:
            found = tx.scalars(pulls.followed().where(Pull.source == self.source).options(contains_eager(Pull.session)))
            return [
                Followed(pull.repository, pull.number, tx.now - max(pull.session.acted_at, pull.session.created_at))
                for pull in found
                if pull.number
            ]

        return await self._store.read(load)
