"""Runs turns under leases: claim, keep alive, and recover when one dies."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from sqlalchemy.exc import DBAPIError, OperationalError

from nightdesk.shared.base import logs, metrics
from nightdesk.shared.base.broker import Broker, Lane, Queue, Signal
from nightdesk.shared.base.retries import backoff
from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.outage import OutageError
from nightdesk.shared.db.plan import NO_PLAN, Plan, Rows
from nightdesk.shared.db.schema import Halt, Owner, Session
from nightdesk.shared.turns import fairness, halt_state, owners
from nightdesk.shared.turns.background import periodic
from nightdesk.shared.turns.owners import Lease, LeaseLostError

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

MAX_RECOVERIES = 5
GAVE_UP = "it was interrupted again and again"
_RETRY_SECONDS = 0.25


@dataclass(frozen=True)
class Turn:
    store: Store
    lease: Lease
    wakeup: Signal  # set when something new arrives for the owner
    crowded: Callable[[Lane], bool]  # whether to give up the slot between steps
    keep_alive: Callable[[Tx], None]
    plan: Plan = NO_PLAN

    def planned(self, plan: Plan) -> "Turn":
        """Return a view of the turn for a write that says beforehand what it needs."""
        return replace(self, plan=plan)

    async def write(self, work: Callable[Concatenate[Tx, Owner, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a transaction that commits only if this turn still holds the lease, and sees only what its prompts may.

        It waits for a database that is down, which is no fault of the turn's. Work that has begun is never repeated,
        since it may have committed.
        """
        begun = warned = False
        store = self.store.planned(replace(self.plan, needs=[Rows(Owner, id=self.lease.owner), *self.plan.needs]))

        def fenced(tx: Tx) -> T:
            nonlocal begun
            owner = owners.check(tx, self.lease)
            self.keep_alive(tx)
            begun = True
            tx.audience = Audience.of_prompts(owner.space)
            return work(tx, owner, *args, **kwargs)

        while True:
            try:
                return await store.write(fenced)
            except DBAPIError as error:
                if begun or not _is_outage(error):
                    raise
                if not isinstance(error, OutageError) and not warned:
                    log.warning("%s: waiting for the database: %s", self.lease.owner, error.orig)
                    warned = True
            await asyncio.sleep(_RETRY_SECONDS)


class Loop(Protocol):
    queue: Queue

    async def run(self, turn: Turn) -> None:
        """Work until the owner is parked."""

    def give_up(self, tx: Tx, owner: Owner) -> None:
        """Visibly fail the work whose turns keep dying, and park the owner."""


class Turns:
    """All the turns of one process."""

    def __init__(self, store: Store, broker: Broker, holder: str, lease_seconds: float) -> None:
        self._store, self._broker = store, broker
        self.holder, self._seconds = holder, lease_seconds
        self._running: dict[Lease, asyncio.Task[None]] = {}
        self._claiming: set[str] = set()  # owners whose claim waits for the store
        self._renewed_at = 0.0
        self._people: dict[str, str] = {}  # the requesters of the sessions that are running here
        self._served: dict[str, int] = {}  # when each person last got a slot here, by `_clock`
        self._clock = itertools.count(1)

    async def serve(self, loop: Loop, slots: int) -> None:
        take = partial(self._take, loop)
        await periodic(f"Serving the {loop.queue} queue", partial(self._broker.serve, loop.queue, slots, take))

    async def drain(self, seconds: float) -> None:
        """Take no more turns, and give the running ones this long to reach the end of their step."""
        self._broker.draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._running:
                    await asyncio.wait(self._running.values())
                    await asyncio.sleep(0)

    async def renew_leases(self) -> None:
        """Renew this process's leases, and cancel the turns that have lost theirs."""
        if self._running:
            for lease in await self._store.write(self._renew) & self._running.keys():
                self._running[lease].cancel()

    def _renew(self, tx: Tx) -> set[Lease]:
        tx.after_commit(setattr, self, "_renewed_at", tx.now)
        return owners.renew(tx, set(self._running.copy()), self._seconds)

    def _keep_alive(self, tx: Tx) -> None:
        """Renew the leases inside a turn's write if that is overdue, since a process writes one at a time."""
        if tx.now - self._renewed_at > self._seconds / 2:
            self._renew(tx)

    async def _take(self, loop: Loop, name: str) -> None:
        if name in self._claiming:  # or the sweep's repeats would put a process that is behind further behind
            return
        self._claiming.add(name)
        needs = [Rows(Halt), Rows(Owner, id=name)]
        needs += [Rows(Session, id=Session.number_of(name))] if loop.queue == owners.SESSION.queue else []
        try:
            lease = await self._store.planned(Plan(needs)).write(self._claim, loop, name)
        except Exception as error:
            _tell(f"{name}: could not start a turn; the sweep will enqueue it again", error)
            return
        finally:
            self._claiming.discard(name)
        if lease is None:
            return
        task = self._running[lease] = asyncio.create_task(self._run(loop, lease))
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:  # shutting down: hand the work on, with no recovery counted
            task.cancel()
            await self._release(lease, lambda tx, owner: owners.park(tx, owner, tx.now))
            raise
        finally:
            del self._running[lease]
            self._people.pop(lease.owner, None)

    def _claim(self, tx: Tx, loop: Loop, name: str) -> Lease | None:
        self._claiming.discard(name)  # a later enqueue may tell of something that this transaction does not see
        kind = owners.KINDS[loop.queue]
        if not kind.runs_while_halted and halt_state.current(tx):
            return None
        if kind is owners.SESSION and self._broker.is_full(loop.queue):
            name = self._fairest(tx, name)
        owner = owners.claim(tx, name, self.holder, self._seconds)
        if owner is None:
            return None
        if owner.recoveries > MAX_RECOVERIES:
            log.error("%s: giving up after %d recoveries", name, MAX_RECOVERIES)
            owners.reset_failures(owner)
            loop.give_up(tx, owner)
            return None
        if kind is owners.SESSION:
            session = owners.SESSION.subject(tx, owner)
            self._people[name], self._served[session.requester] = session.requester, next(self._clock)
            return Lease(name, owner.generation, session.lineage)
        return Lease(name, owner.generation)

    def _fairest(self, tx: Tx, name: str) -> str:
        """Return who gets the last free slot: the person who holds the fewest, and then the one served longest ago."""
        woken = tx.get(Owner, name)
        if woken is None or woken.due_at is None or woken.due_at > tx.now:
            return name
        held = Counter(self._people.copy().values())
        chosen = fairness.next_in_lane(tx, woken.lane, lambda person: (held[person], self._served.get(person, 0)))
        session_of = partial(owners.SESSION.subject, tx)
        if chosen is None or session_of(chosen).requester == session_of(woken).requester:
            return name
        owners.enqueue(tx, woken)
        return chosen.id

    async def _run(self, loop: Loop, lease: Lease) -> None:
        logs.turn_ids.set({"session" if loop.queue == owners.SESSION.queue else "owner": lease.owner})
        try:
            with self._broker.subscribe(lease.owner) as wakeup, metrics.TURNS.labels(loop.queue).track_inprogress():
                crowded = partial(self._broker.crowded, loop.queue)
                await loop.run(Turn(self._store, lease, wakeup, crowded, self._keep_alive))
        except LeaseLostError:
            log.info("%s: the turn was stopped or taken over", lease.owner)
        except Exception as error:
            _tell(f"{lease.owner}: the turn failed", error)
            await self._release(lease, _recover)

    async def _release(self, lease: Lease, park: Callable[[Tx, Owner], None]) -> None:
        with suppress(LeaseLostError, DBAPIError):  # either way the lease is no longer renewed
            await self._store.write(lambda tx: park(tx, owners.check(tx, lease)))


def _is_outage(error: DBAPIError) -> bool:
    return isinstance(error, OperationalError) or error.connection_invalidated


def _tell(what: str, error: Exception) -> None:
    if isinstance(error, OutageError):  # which the store has logged
        log.debug("%s: %s", what, error.orig)
    elif isinstance(error, DBAPIError) and _is_outage(error):
        log.warning("%s: %s", what, error.orig)
    else:
        log.error("%s", what, exc_info=error)


def _recover(tx: Tx, owner: Owner) -> None:
    owner.recoveries += 1
    owners.back_off(tx, owner, backoff(owner.recoveries, 30))
