"""Answers one machine's knocks, and tells it when its rulings may no longer hold."""

import asyncio
from collections.abc import Awaitable, Callable

from nightdesk.daemon.protocol import Knock, Rethink, Ruling
from nightdesk.router import rulings
from nightdesk.router.vault import Vault
from nightdesk.shared.broker import Broker
from nightdesk.shared.settings import Settings
from nightdesk.shared.store import hosts
from nightdesk.shared.store.database import Store, Tx

GATHER_SECONDS = 1.5  # hosts that a session wants within this time are one question
_MOST_AT_ONCE = 2048  # twice the connections that a daemon serves


class Knocks:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        vault: Vault,
        machine: str,
        send: Callable[[Ruling | Rethink], Awaitable[None]],
    ) -> None:
        self._store, self._settings, self._vault, self._machine, self._send = store, settings, vault, machine, send
        self._open: set[Knock] = set()
        self._gathered: dict[str, list[Knock]] = {}
        self._stamp: object = None  # of the lists, when the machine was last sent a ruling
        self._sending = asyncio.Lock()  # so that no ruling arrives after the news that it is out of date

    def take(self, knock: Knock) -> bool:
        """False for a repeat of one that is being answered."""
        if is_new := knock not in self._open and len(self._open) < _MOST_AT_ONCE:
            self._open.add(knock)
        return is_new

    async def answer(self, knock: Knock) -> None:
        if await self._rule([knock], may_ask=True):
            return
        if knock.session in self._gathered:
            self._gathered[knock.session].append(knock)
            return
        self._gathered[knock.session] = [knock]
        await asyncio.sleep(GATHER_SECONDS)
        together = self._gathered.pop(knock.session)
        await self._store.write(rulings.ask, self._machine, together, self._settings.sandbox, self._vault)
        await self._rule(together)

    async def watch(self, broker: Broker) -> None:
        with broker.subscribe(hosts.TOPIC) as bell:
            while True:
                await bell.next(self._settings.watchdog.lease_seconds / 3)
                if self._stamp:
                    await self._rule([])

    async def _rule(self, knocks: list[Knock], *, may_ask: bool = False) -> bool:
        """False if a person has to be asked first."""

        def read(tx: Tx) -> tuple[object, list[Ruling | None]]:
            given = self._settings.sandbox, self._vault
            return hosts.stamp(tx), [rulings.rule(tx, self._machine, each, *given, may_ask=may_ask) for each in knocks]

        async with self._sending:
            stamp, found = await self._store.read(read)
            if self._stamp not in (None, stamp):
                await self._send(Rethink())
            self._stamp = stamp
            for knock, ruling in zip(knocks, found, strict=True):
                if ruling:
                    self._open.discard(knock)
                    await self._send(ruling)
        return all(found)
