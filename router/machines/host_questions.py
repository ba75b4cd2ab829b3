"""Answers one machine's questions about hosts, and tells it when earlier decisions may no longer hold."""

import asyncio
from collections.abc import Awaitable, Callable

from nightdesk.daemon.protocol.frames import ForgetDecisions, HostDecision, HostQuestion
from nightdesk.router.access.vault import Vault
from nightdesk.router.machines import connections, host_decisions
from nightdesk.shared.base.broker import Broker
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.domain.work import hosts
from nightdesk.shared.settings.main import Settings

GATHER_SECONDS = 1.5  # hosts that a task wants within this time are one question
_ABOUT_TO_ASK = "{} is not allowed yet. Connect with a longer timeout, so that a person can answer"
_MOST_AT_ONCE = 2048  # twice the connections that a daemon serves


class HostQuestions:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        vault: Vault,
        machine: str,
        send: Callable[[HostDecision | ForgetDecisions], Awaitable[None]],
    ) -> None:
        self._store, self._settings, self._vault, self._machine, self._send = store, settings, vault, machine, send
        self._open: set[HostQuestion] = set()
        self._gathered: dict[int, set[HostQuestion]] = {}  # by task
        self._stamp: object = None  # the host lists' version when the machine was last sent a decision
        self._sending = asyncio.Lock()  # so that no decision arrives after the news that it is out of date

    def take(self, asked: HostQuestion) -> bool:
        """Register a question. Return False if it is being answered already, or if too many are."""
        if is_new := asked not in self._open and len(self._open) < _MOST_AT_ONCE:
            self._open.add(asked)
        return is_new

    async def answer(self, asked: HostQuestion) -> None:
        """Answer at once. If a person must decide, tell the machine to wait, and to ask again once they are asked."""

        def read(tx: Tx) -> tuple[object, HostDecision | None, int | None]:
            decision = host_decisions.decide_connection(tx, self._machine, asked, self._settings.sandbox, self._vault)
            session = connections.session_on(tx, self._machine, asked.session) if asked.asks and not decision else None
            return hosts.version(tx), decision, session.root.id if session else None

        wait, reason = GATHER_SECONDS + host_decisions.WAIT_SECONDS, _ABOUT_TO_ASK.format(asked.host)
        async with self._sending:
            stamp, decision, task = await self._store.read(read)
            await self._tell(stamp)
            self._open.discard(asked)
            await self._send(decision or HostDecision(asked.session, asked.host, asked.ground, "pending", reason, wait))
        if task in self._gathered:
            self._gathered[task].add(asked)
        elif task:
            self._gathered[task] = {asked}
            await asyncio.sleep(GATHER_SECONDS)
            together, sandbox = [*self._gathered.pop(task)], self._settings.sandbox
            await self._store.write(host_decisions.ask_person, self._machine, together, sandbox, self._vault)
            async with self._sending:  # joining a question changes no stamp
                self._stamp = await self._store.read(hosts.version)
                await self._send(ForgetDecisions())

    async def watch(self, broker: Broker) -> None:
        with broker.subscribe(hosts.TOPIC) as wakeup:
            while True:
                await wakeup.next(self._settings.watchdog.lease_seconds / 3)
                if self._stamp:
                    async with self._sending:
                        await self._tell(await self._store.read(hosts.version))

    async def _tell(self, stamp: object) -> None:
        if self._stamp not in (None, stamp):
            await self._send(ForgetDecisions())
        self._stamp = stamp
