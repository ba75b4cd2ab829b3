"""Decides on each connection of a job: first by this machine's own limits, and then by the service's decision.

The service's decisions can hold secrets, so they are kept only in memory.
"""

import asyncio
import contextlib
import functools
import logging
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field

from nightdesk.daemon.isolation import Network
from nightdesk.daemon.network.addresses import (
    is_own,
    look_up,
    look_up_relayed,
    looks_private,
    unresolved_refusal,
    without_lookup,
)
from nightdesk.daemon.network.targets import Address, ProxyError, Target, address_refusal, name_refusal, private_kind
from nightdesk.daemon.protocol.frames import Connections, Ground, HostDecision, HostQuestion, Id, Outcome

log = logging.getLogger(__name__)

ANSWER_SECONDS = 20  # for the service to decide
OWN_GROUND_SECONDS = 3  # for a service that is away, where the machine can decide alone
REPORT_SECONDS = 1
LOOK_SECONDS = 0.25  # between checks that a client that waits for a person is still there
TOLD_REFUSALS = 20  # for each sandbox, so that a job can't flood the log
COUNTED = 200  # hosts, for each sandbox; the rest are counted together
OTHER_HOSTS = "(others)"

Key = tuple[str, Ground | None]
HasLeft = Callable[[], bool]


@dataclass(frozen=True)
class Passage:
    decision: HostDecision
    addresses: list[Address]  # the checked ones: connect to no other. Empty if only a company's proxy knows them


@dataclass
class Service:
    """Where a pool machine's sessions fetch their repositories. It follows the daemon from one router to another."""

    url: str
    token: str = field(repr=False)
    is_local: bool


class NetworkAccess:
    """What all sessions' network access shares: the machine's limits, its package indexes and the service's link."""

    def __init__(self, network: Network, indexes: Callable[[], Awaitable[frozenset[Target]]]) -> None:
        self.network, self.indexes = network, indexes
        self.service: Service | None = None
        self._send: Callable[[HostQuestion | Connections], None] | None = None
        self._sessions: dict[str, SessionAccess] = {}
        self._counts: Counter[tuple[Id, str, Outcome, str | None]] = Counter()

    def of(self, session: str) -> "SessionAccess":
        """Return a session's access. A sandbox that runs a setup for it has its own, named SESSION.SOMETHING."""
        if session not in self._sessions:
            self._sessions[session] = SessionAccess(Id(session.partition(".")[0]), self)
        return self._sessions[session]

    def close(self, session: str) -> None:
        self._sessions.pop(session, None)

    def connect(self, send: Callable[[HostQuestion | Connections], None] | None) -> None:
        """Set how frames are sent, or None while the service is away. Decisions are kept until it is back."""
        self._send = send
        if send:
            self.report()
            self.forget_decisions()

    @property
    def is_connected(self) -> bool:
        return self._send is not None

    def ask(self, frame: HostQuestion) -> None:
        if self._send:
            self._send(frame)

    def hear(self, decision: HostDecision) -> None:
        for name, access in self._sessions.items():
            if name.partition(".")[0] == decision.session:
                access.hear(decision)

    def forget_decisions(self) -> None:
        for access in self._sessions.values():
            access.forget_decisions()

    def count(self, session: Id, host: str, outcome: Outcome, setup: str | None) -> None:
        if not self._counts:
            asyncio.get_running_loop().call_later(REPORT_SECONDS, self.report)
        self._counts[session, host, outcome, setup] += 1

    def report(self) -> None:
        if self._send:
            for (session, host, outcome, setup), count in self._counts.items():
                self._send(Connections(session, host, outcome, count, setup))
            self._counts.clear()


class SessionAccess:
    """Decides on one session's connections, and remembers the service's decisions and the latest refusals."""

    def __init__(self, session: Id, network_access: NetworkAccess) -> None:
        self.session, self.machine = session, network_access
        self.mirrors = ""  # where the session's git finds the service's mirrors, once its proxy listens
        self._decisions: dict[Key, HostDecision] = {}
        self._asked: dict[HostQuestion, asyncio.Future[HostDecision]] = {}
        self._changed = asyncio.Event()
        self._project: str | None = None
        self._refusals: dict[str, float] = {}  # the latest, each with its time
        self._logged: set[str] = set()
        self._counted: set[str] = set()

    @contextlib.contextmanager
    def setting_up(self, project: str) -> Iterator[None]:
        """Open the network for a project's setup. Whatever it leaves running is then checked like any process."""
        self._project = project
        try:
            yield
        finally:
            self._project = None
            self.machine.report()  # before the next command asks about any host
            self.forget_decisions()

    @contextlib.asynccontextmanager
    async def passage(
        self, target: Target, has_left: HasLeft, *, public: bool, relayed: bool = False
    ) -> AsyncIterator[Passage]:
        """Admit a connection or raise `ProxyError`. If the decision changes, `TimeoutError` cuts the block short."""
        changed, project = self._changed, self._project
        try:
            passage = await self._admit(target, has_left, public=public, relayed=relayed)
        except ProxyError as error:
            self.refuse(target, str(error))
            raise
        except asyncio.CancelledError:  # its sandbox has ended
            self._count(target.host, "refused")
            raise
        except socket.gaierror:
            self._count(target.host, "allowed")
            raise ProxyError(502, f"can't reach {target}: the name was not found") from None
        addresses = passage.addresses
        seems_public = not all(map(private_kind, addresses)) if addresses else not looks_private(target)
        is_public = seems_public or await self._at_index(target, addresses)
        self._count(target.host, "allowed", project if is_public else None)
        async with asyncio.timeout(None) as cut:
            watcher = asyncio.create_task(self._watch(target, passage.decision, changed, cut))
            try:
                yield passage
            finally:
                watcher.cancel()

    async def granted(self, target: Target) -> list[Address]:
        """Return the addresses of a TCP destination that the service has granted, if this machine allows it too."""
        if target not in map(Target.parse, self.machine.network.allow_tcp):
            raise ProxyError(403, f"{target} is granted, but this machine's daemon lacks --allow-tcp {target}")
        self._count(target.host, "allowed")
        try:
            return await look_up(target)
        except socket.gaierror:
            raise ProxyError(502, f"can't reach {target}: the name was not found") from None

    def refuse(self, target: Target, reason: str) -> None:
        """Count and log a refusal, and keep its reason for the jobs that are running."""
        self._count(target.host, "refused")
        if reason not in self._logged and len(self._logged) < TOLD_REFUSALS:
            self._logged.add(reason)
            log.warning("Session %s was refused a connection: %s.", self.session, reason)
        self._keep(reason)

    def refusals_since(self, moment: float) -> list[str]:
        return [reason for reason, last in self._refusals.items() if last >= moment]

    def hear(self, decision: HostDecision) -> None:
        key = decision.host, decision.ground
        for question in [each for each in self._asked if (each.host, each.ground) == key]:
            self._asked.pop(question).set_result(decision)
            if decision.access in ("open", "downloads"):
                self._decisions[key] = decision

    def forget(self) -> None:
        """Drop the stored decisions, so that the service is asked again about new connections."""
        self._decisions.clear()

    def forget_decisions(self) -> None:
        """Drop the stored decisions, and ask again about open and waiting connections too."""
        self.forget()
        for question in self._asked:
            self.machine.ask(question)
        self._changed.set()
        self._changed = asyncio.Event()

    async def _admit(self, target: Target, has_left: HasLeft, *, public: bool, relayed: bool) -> Passage:
        """Return the decision and the addresses to use. Only an allowed name is looked up: a lookup can leak data."""
        if not self.machine.network.enabled:
            raise ProxyError(403, "this machine gives its jobs no network")
        if refusal := name_refusal(self.machine.network, target):
            raise ProxyError(403, refusal)
        ground = self._ground(is_index := target in await self.machine.indexes())
        is_index &= not public  # a public session gets no private address, even an index's
        if (known := without_lookup(target)) and not is_index:  # nobody is asked about what no answer could allow
            self._permitted(target, known, public=public)
        decide = functools.partial(self._decide, target.host, has_left)
        decision = await decide(ground)
        addresses = await (look_up_relayed(target) if relayed else look_up(target))
        vouched = decision.named or decision.ground == "setup"
        if not addresses:
            if (refusal := unresolved_refusal(self.machine.network, target, public=public)) and not is_index:
                raise ProxyError(403, refusal)
            return Passage(await decide("mirror") if refusal and not vouched else decision, [])
        try:
            return Passage(decision, self._permitted(target, addresses, public=public))
        except ProxyError:
            if public or not (is_index or vouched) or not (mirror := await self._at_index(target, addresses)):
                raise
        return Passage(decision if vouched else await decide("mirror"), mirror)

    def _keep(self, reason: str) -> None:
        self._refusals.pop(reason, None)
        self._refusals = dict([*self._refusals.items(), (reason, time.monotonic())][-TOLD_REFUSALS:])

    def _count(self, host: str, outcome: Outcome, setup: str | None = None) -> None:
        if len(self._counted) < COUNTED:
            self._counted.add(host)
        self.machine.count(self.session, host if host in self._counted else OTHER_HOSTS, outcome, setup)

    def _ground(self, is_index: bool) -> Ground | None:
        if self._project is not None:
            return "setup"
        if self.machine.network.allow_hosts or not self.machine.network.asks:
            return "machine"
        return "index" if is_index else None

    def _permitted(self, target: Target, addresses: list[Address], *, public: bool) -> list[Address]:
        network = self.machine.network
        verdicts = {each: address_refusal(network, target, each, own=is_own(each), public=public) for each in addresses}
        if permitted := [address for address, verdict in verdicts.items() if not verdict]:
            return permitted
        raise ProxyError(403, str(verdicts[addresses[0]]))

    async def _at_index(self, target: Target, addresses: list[Address]) -> list[Address]:
        """Return those of the addresses that serve one of the machine's package indexes, which are often private."""
        served: set[Address] = set()
        for index in await self.machine.indexes():
            with contextlib.suppress(OSError):
                served.update(await look_up(index) if index.port == target.port else ())
        return [address for address in addresses if address in served]

    async def _decide(self, host: str, has_left: HasLeft, ground: Ground | None) -> HostDecision:
        """Return the decision that allows the host, waiting for a person as long as the service says, or raise.

        A client may give up sooner. Its job is then told why, and its request is never sent, as it may be repeated.
        """
        waited_for = ""
        while True:
            changed = self._changed
            decision = await self._decision(host, ground)
            self._refusals.pop(waited_for, None)
            if decision.access in ("open", "downloads"):
                if waited_for and has_left():
                    raise ProxyError(403, f"{host} is allowed now, but the program had given up waiting. Try again")
                return decision
            if decision.access == "refused":
                raise ProxyError(403, decision.reason)
            self._keep(waited_for := decision.reason)
            deadline = time.monotonic() + decision.wait_seconds
            while not changed.is_set():
                if time.monotonic() >= deadline or has_left():
                    raise ProxyError(403, decision.reason)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), LOOK_SECONDS)

    async def _decision(self, host: str, ground: Ground | None, *, asks: bool = True) -> HostDecision:
        if decision := self._decisions.get((host, ground)):
            return decision
        if (question := HostQuestion(self.session, host, ground, asks)) not in self._asked:
            self._asked[question] = asyncio.get_running_loop().create_future()
            self.machine.ask(question)
        answer, own = self._asked[question], ground in ("machine", "setup")
        for waited in range(1, ANSWER_SECONDS + 1):
            if (await asyncio.wait([answer], timeout=1))[0]:
                return answer.result()
            # A service that is only slow is waited for, since its decision brings the host's secrets.
            if own and waited >= OWN_GROUND_SECONDS and not self.machine.is_connected:
                break
        if own:
            return HostDecision(self.session, host, ground, "open")
        raise ProxyError(503, f"the service did not say in time whether {host} is allowed. Try again")

    async def _watch(self, target: Target, granted: HostDecision, changed: asyncio.Event, cut: asyncio.Timeout) -> None:
        while True:
            await changed.wait()
            changed = self._changed
            if not await self._still_holds(target, granted):
                return cut.reschedule(0)

    async def _still_holds(self, target: Target, granted: HostDecision) -> bool:
        if granted.ground == "setup" and self._project is None:
            return False
        try:
            now = await self._decision(target.host, granted.ground, asks=False)
        except ProxyError:
            return False
        return now.access in (granted.access, "open") and granted.secrets == now.secrets
