"""Watches the sandboxes that are at work, each against its own limits and all against the machine's.

Only the machine's totals are read often. A sandbox can't have grown by more than they have, so it is measured when
that growth could have used up its room, and otherwise in turn, for a hundredth of the time.
With none at work, nothing runs.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from nightdesk.daemon.sandboxes import cgroups
from nightdesk.daemon.sandboxes.limits import usage
from nightdesk.daemon.sandboxes.limits.limiter import MIB, Guard
from nightdesk.daemon.sandboxes.limits.reserve import NOTABLE_BYTES, Reserve
from nightdesk.daemon.sandboxes.sites import HERE

TICK_SECONDS = 0.1
SHARE = 0.01  # of the time, for measuring in turn
MEMORY_RESERVE, DISK_RESERVE = 512 * MIB, 1024 * MIB  # kept free for the service, at most
TASKS_SHARE = 0.75  # of all that the machine allows, for the sandboxes together


@dataclass
class Seen:
    """When a sandbox was last measured, and how far the machine's totals had grown by then."""

    grown: Counter[str] = field(default_factory=Counter)
    storage: int = 0
    looked: float = 0
    weighed: float = field(default_factory=time.monotonic)


class Watch:
    def __init__(self, data: Path) -> None:
        self._data = data
        self._guards: dict[Guard, Seen] = {}
        self._grown: Counter[str] = Counter()  # every rise of the machine's totals, added up
        self._level: usage.Level | None = None
        self._site = HERE  # that of the newest sandbox, and so the machine that is watched
        self._ceilings, self._most_tasks = cgroups.ceilings("memory"), usage.most_tasks()
        self._memory, self._disk = Reserve(MEMORY_RESERVE), Reserve(DISK_RESERVE)
        self._freed_by = 0.0  # when the memory of the last sandbox that was ended will be free
        self._loops: dict[str, asyncio.Task[None]] = {}

    async def add(self, guard: Guard) -> None:
        if guard.site is not self._site:
            self._ceilings = await guard.site.run(cgroups.ceilings, "memory")
            self._most_tasks = await guard.site.run(usage.most_tasks)
            self._site = guard.site
        level, storage = await self._read(), await guard.storage()
        self._guards[guard] = Seen(self._grown.copy(), storage)
        self._disk.note(guard, guard.disk, level.disk_left, level.disk_size)
        await self._look(guard)
        self._wake()

    def remove(self, guard: Guard) -> None:
        self._guards.pop(guard, None)
        self._memory.forget(guard)
        self._disk.forget(guard)

    @contextlib.asynccontextmanager
    async def over(self, guard: Guard) -> AsyncIterator[None]:
        """Watch the sandbox while a job runs, and measure it at the end, since a job can be quicker than a tick."""
        guard.jobs += 1
        self._wake()
        try:
            yield
            with contextlib.suppress(OSError):
                await self._read()
                await self._look(guard)
                await self._weigh_where_due([guard])
        finally:
            guard.jobs -= 1

    async def must_free_disk(self, guard: Guard) -> bool:
        """Return whether the sandbox must delete files first. If it were just ended, each new one could write more."""

        async def is_so() -> bool:
            level = await self._read()
            reserve = self._disk.size(level.disk_left, level.disk_size, sum(each.disk for each in self._guards))
            is_short = level.disk_left < reserve / 2 and guard.disk > NOTABLE_BYTES
            return is_short or guard.disk > guard.limits.disk_mb * MIB

        if await is_so():
            await self._weigh(guard)
        return await is_so()

    def _wake(self) -> None:
        """Start the loops for memory and disk. They are separate, so that a slow walk never delays a look at memory."""
        for name, due, in_turn in (
            ("memory", self._look_where_due, self._look_in_turn),
            ("disk", self._weigh_where_due, self._weigh_in_turn),
        ):
            if name not in self._loops or self._loops[name].done():
                self._loops[name] = asyncio.create_task(self._loop(due, in_turn))

    async def _loop(
        self, due: Callable[[list[Guard]], Awaitable[None]], in_turn: Callable[[list[Guard]], Awaitable[float]]
    ) -> None:
        next_turn = 0.0
        while any(guard.busy for guard in self._guards):
            await asyncio.sleep(TICK_SECONDS)
            with contextlib.suppress(OSError):  # the data folder has gone, and the daemon is about to
                await self._read()
                await due([guard for guard in self._guards if guard.busy])
                if time.monotonic() > next_turn and (busy := [guard for guard in self._guards if guard.busy]):
                    next_turn = await in_turn(busy)

    async def _read(self) -> usage.Level:
        now, before = await self._site.run(usage.level, self._data, self._ceilings), self._level
        for name in ("memory", "tasks", "disk") if before else ():
            self._grown[name] += max(0, getattr(now, name) - getattr(before, name))
        self._level = now
        return now

    def _since(self, guard: Guard, name: str) -> int:
        return self._grown[name] - self._guards[guard].grown[name] if guard in self._guards else 0

    async def _look(self, guard: Guard) -> None:
        if seen := self._guards.get(guard):
            seen.looked = time.monotonic()
            seen.grown["memory"], seen.grown["tasks"] = self._grown["memory"], self._grown["tasks"]
            await guard.look()
        level = await self._read()
        if guard in self._guards:
            self._memory.note(guard, guard.used.memory, level.memory_left, level.memory_size)

    async def _look_in_turn(self, busy: list[Guard]) -> float:
        """Measure the sandbox that has waited longest, and return when the next one is due."""
        began = time.monotonic()
        await self._look(min(busy, key=lambda guard: self._guards[guard].looked))
        return began + min((time.monotonic() - began) / SHARE, 1)

    async def _look_where_due(self, busy: list[Guard]) -> None:
        level, most = self._level or await self._read(), self._most_tasks * TASKS_SHARE
        is_short = self._memory.is_near(level.memory_left, level.memory_size)
        unseen = max((self._since(guard, "tasks") for guard in busy), default=0)
        is_crowded = sum(guard.used.tasks for guard in self._guards) + unseen > most
        for guard in busy:
            memory, tasks = self._since(guard, "memory"), self._since(guard, "tasks")
            if (
                guard.used.memory + memory > guard.limits.memory_mb * MIB
                or guard.used.tasks + tasks > guard.limits.processes
                or (is_short and memory > NOTABLE_BYTES / 4)
                or is_crowded
            ):
                await self._look(guard)
        live = [guard for guard in self._guards if not guard.verdict]
        if sum(guard.used.tasks for guard in live) > most:
            largest = max(live, key=lambda guard: guard.used.tasks)
            await largest.stop("the machine was running out of processes, and this sandbox had the most")
        elif is_short and time.monotonic() > self._freed_by:
            level, held = await self._read(), {guard: guard.used.memory for guard in live}
            if self._memory.takers(held, level.memory_left, level.memory_size):
                self._freed_by = time.monotonic() + 0.5
                largest = max(held, key=held.__getitem__)
                await largest.stop("the machine was running out of memory, and this sandbox held the most")

    async def _weigh(self, guard: Guard) -> None:
        if seen := self._guards.get(guard):
            seen.weighed, seen.grown["disk"] = time.monotonic(), self._grown["disk"]
            seen.storage = await guard.storage()
            await guard.look()
            await guard.weigh()
        level = await self._read()
        if guard in self._guards:
            self._disk.note(guard, guard.disk, level.disk_left, level.disk_size)

    async def _weigh_in_turn(self, busy: list[Guard]) -> float:
        began, guard = time.monotonic(), min(busy, key=lambda guard: self._guards[guard].weighed)
        if began - self._guards[guard].weighed > 2:
            await self._weigh(guard)
        return began + min((time.monotonic() - began) / SHARE, 60)

    async def _weigh_where_due(self, busy: list[Guard]) -> None:
        level = self._level or await self._read()
        is_short = self._disk.is_near(level.disk_left, level.disk_size)
        for guard in busy:
            storage = await guard.storage()
            stored = storage - self._guards[guard].storage if guard in self._guards else 0
            grown = max(self._since(guard, "disk"), stored)
            if guard.disk + grown > guard.disk_ceiling or (is_short and grown > NOTABLE_BYTES / 4):
                await self._weigh(guard)
        if not is_short:
            return
        level, held = await self._read(), {guard: guard.disk for guard in self._guards if not guard.verdict}
        if takers := self._disk.takers(held, level.disk_left, level.disk_size):
            fastest = max(takers, key=takers.__getitem__)
            cause = "the machine's disk was running out of space, and this sandbox had grown the most"
            await fastest.stop(cause, for_disk=True)
