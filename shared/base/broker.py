"""The broker carries ids between processes. SQL holds the truth, so losing anything here only costs time."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import Literal

Queue = Literal["router", "worker", "watchdog", "outbox", "errand", "idle", "mcp", "agent"]
TakeTurn = Callable[[str], Awaitable[None]]

CONNECTING = "The connection to Redis is still being made."


class Lane(IntEnum):
    """Within a queue, lower lanes go first."""

    FOLLOW_UP = 0
    ASKED = 1
    SPECULATIVE = 2


def spare_slots(queue: Queue, slots: int) -> int:
    """Return how many extra slots only follow-ups may use, so that a full queue can't keep a person waiting."""
    return max(2, slots // 10) if queue == "worker" else 0


class Signal(asyncio.Event):
    async def next(self, seconds: float) -> None:
        """Return when set since the last call, or after `seconds` in case a wake-up was lost."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.wait()
        self.clear()


class Broker(ABC):
    def __init__(self) -> None:
        self.draining = False  # no new turn starts here, and running ones make way
        self.problem: str | None = None
        self._signals: dict[str, set[Signal]] = {}
        self._slots: dict[Queue, int] = {}
        self._busy: Counter[Queue] = Counter()

    @abstractmethod
    def enqueue(self, queue: Queue, owner: str, lane: Lane) -> None:
        """Ask for a turn. Asking twice is harmless: the lease decides who runs."""

    @abstractmethod
    async def serve(self, queue: Queue, slots: int, take_turn: TakeTurn) -> None:
        """Run the queue's turns until cancelled."""

    @abstractmethod
    async def queued(self) -> set[str]:
        """Return the owners that are enqueued and waiting for a slot."""

    @abstractmethod
    def _first_waiting(self, queue: Queue) -> Lane | None: ...

    async def run(self) -> None:  # noqa: B027 (a broker within one process has nothing to carry)
        """Carry enqueued turns and topics to and from other processes, until cancelled."""

    async def flush(self) -> None:  # noqa: B027
        """Send now what `run` has not."""

    def is_full(self, queue: Queue) -> bool:
        return self._busy[queue] >= self._slots[queue]

    def crowded(self, queue: Queue, lane: Lane) -> bool:
        """Whether a turn in this lane should give up its slot between steps. Safe to call from any thread."""
        free = self._slots[queue] - self._busy[queue]
        if self.draining or (free < 0 and lane != Lane.FOLLOW_UP):
            return True
        return free <= 0 and (waiting := self._first_waiting(queue)) is not None and waiting <= lane

    def publish(self, topic: str) -> None:
        """Tell the topic's subscribers to look at the store again."""
        for wakeup in self._signals.get(topic, ()):
            wakeup.set()

    @contextmanager
    def subscribe(self, topic: str) -> Iterator[Signal]:
        wakeup = Signal()
        self._signals.setdefault(topic, set()).add(wakeup)
        try:
            yield wakeup
        finally:
            self._signals[topic].remove(wakeup)
            if not self._signals[topic]:
                del self._signals[topic]


class LocalBroker(Broker):
    """The broker of a service that is one process."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: dict[tuple[Queue, Lane], dict[str, None]] = defaultdict(dict)  # ordered sets
        self._changed: dict[Queue, Signal] = defaultdict(Signal)

    def enqueue(self, queue: Queue, owner: str, lane: Lane) -> None:
        self._waiting[queue, lane][owner] = None
        self._changed[queue].set()

    async def queued(self) -> set[str]:
        return {owner for owners in list(self._waiting.values()) for owner in owners}

    async def serve(self, queue: Queue, slots: int, take_turn: TakeTurn) -> None:
        self._slots[queue] = slots

        def ended(_: object) -> None:
            self._busy[queue] -= 1
            self._changed[queue].set()

        async def turn(owner: str) -> None:
            await take_turn(owner)

        async with asyncio.TaskGroup() as turns:
            while True:
                lane = self._first_waiting(queue)
                limit = slots + (spare_slots(queue, slots) if lane == Lane.FOLLOW_UP else 0)
                if lane is None or self._busy[queue] >= limit or self.draining:
                    await self._changed[queue].next(3600)
                    continue
                owner = next(iter(self._waiting[queue, lane]))
                del self._waiting[queue, lane][owner]
                self._busy[queue] += 1
                turns.create_task(turn(owner)).add_done_callback(ended)

    def _first_waiting(self, queue: Queue) -> Lane | None:
        return next((lane for lane in Lane if self._waiting.get((queue, lane))), None)
