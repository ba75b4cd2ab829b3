"""Opens the channels that are set up, and keeps them listening."""

import asyncio
import logging
from functools import partial

import httpx
from sqlalchemy.exc import DBAPIError

from nightdesk.router.access.oauth.logins import Logins
from nightdesk.router.channels.base import STORED, Channel, ChannelError, Destination, Forge, channel_module
from nightdesk.router.channels.email import held_mail
from nightdesk.router.channels.forge.mirrors import Mirrors
from nightdesk.router.channels.hub import Hub
from nightdesk.router.intake import handover
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base.broker import Broker
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.retries import backoff
from nightdesk.shared.db.database import Store
from nightdesk.shared.domain.work import listeners
from nightdesk.shared.domain.work.messages import API
from nightdesk.shared.settings.channel_registry import CHANNELS
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns.background import surviving

log = logging.getLogger(__name__)

_LONGEST_WAIT = 60


class Channels:
    def __init__(self, settings: Settings, store: Store, http: httpx.AsyncClient, logins: Logins) -> None:
        self.open: dict[str, Channel] = {}
        self._settings, self._store, self._lease_seconds = settings, store, settings.watchdog.lease_seconds
        self._hubs: dict[str, Hub] = {}
        self._acknowledgements: set[asyncio.Task[None]] = set()
        for source, spec in CHANNELS.items():
            hub = self._hubs[source] = Hub(source, settings, store, http)
            hub.logins = logins
            if spec.is_set(settings) and (channel := channel_module(source).open_channel(hub)):
                self.open[source] = channel
                hub.on_request = partial(self._acknowledge, channel)
        self.home = self._home(settings.home) if settings.home else STORED

    @property
    def forges(self) -> dict[str, Forge]:
        return {source: channel for source, channel in self.open.items() if isinstance(channel, Forge)}

    def use(self, mirrors: Mirrors) -> None:
        for hub in self._hubs.values():
            hub.mirrors = mirrors

    async def run(self, holder: str, broker: Broker) -> None:
        try:
            with surviving("Moving members' held mail"):  # even if email is no longer set up
                await self._store.write(held_mail.move, self._hubs["email"].person)
            with surviving("Handing over pull requests"):
                await self._store.write(handover.catch_up_all, self._settings)
            with surviving("Sending held answers"):  # the answers would only go out later
                await self._store.write(listeners.try_again, [API, *self._hubs])
            async with asyncio.TaskGroup() as tasks:
                for source in self.open:
                    tasks.create_task(self._listen_with_lease(source, holder, broker))
            await asyncio.Event().wait()
        finally:
            for channel in self.open.values():
                await channel.close()

    def _home(self, setting: str) -> Destination:
        source, _, place = setting.partition(":")
        try:
            if source not in self.open:
                raise UserError(f"[{source}] is not set up")
            return Destination(source, self.open[source].address_of(place))
        except UserError as error:
            raise UserError(f"Bad setting: home: {error}") from None

    def _acknowledge(self, channel: Channel, incoming: Incoming) -> None:
        async def acknowledge() -> None:
            try:
                await channel.acknowledge(incoming)
            except ChannelError as error:
                log.info("%s: could not show that a request was taken: %s", incoming.source, error)

        self._acknowledgements.add(task := asyncio.create_task(acknowledge()))
        task.add_done_callback(self._acknowledgements.discard)

    async def _listen_with_lease(self, source: str, holder: str, broker: Broker) -> None:
        """Listen to the channel while this router holds its lease, so that only one router listens at a time."""
        listening: asyncio.Task[None] | None = None
        try:
            with broker.subscribe(listeners.TOPIC) as wakeup:
                while not broker.draining:
                    if listening and listening.done():
                        return
                    with surviving(f"Listening to {source}"):
                        if await self._store.write(listeners.hold, source, holder, self._lease_seconds):
                            listening = listening or asyncio.create_task(self._listen(source))
                        elif listening:
                            listening.cancel()
                            listening = None
                    await wakeup.next(self._lease_seconds / 3)
            if listening and not self.open[source].listens_to_the_end:
                listening.cancel()
            with surviving(f"Handing over {source}"):
                await self._store.write(listeners.release, source, holder)
            if listening:
                await asyncio.wait([listening])
        finally:
            if listening:
                listening.cancel()
                await asyncio.wait([listening], timeout=5)

    async def _listen(self, source: str) -> None:
        failures = 0
        while True:
            wait, was_failing = 0.0, True
            try:
                return await self.open[source].listen()
            except Exception as error:
                while isinstance(error, ExceptionGroup):  # of a channel's own tasks
                    error = error.exceptions[0]
                if isinstance(error, ChannelError):
                    problem, wait = str(error), error.retry_after
                elif isinstance(error, DBAPIError):
                    problem = "the database failed"
                else:
                    log.exception("%s: listening failed", source)
                    problem = f"listening failed ({type(error).__name__})"
            with surviving(f"Listening to {source}"):
                was_failing = await self._store.read(listeners.listening_problem, source) is not None
                await self._hubs[source].report(problem)
            failures = failures + 1 if was_failing else 1
            await asyncio.sleep(max(wait, backoff(failures, _LONGEST_WAIT)))
