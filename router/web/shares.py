"""Quotas on how much of a router one caller may use at once."""

import asyncio
from collections import Counter
from collections.abc import Hashable
from contextlib import ExitStack
from weakref import WeakValueDictionary

from fastapi import HTTPException

MIB = 2**20

_WAIT_SECONDS = 5
_LONGEST_WAIT = 30
_AGAIN = {"Retry-After": "5"}


class Quota:
    """A resource with a limit for each caller, and another for all callers together."""

    def __init__(self, what: str, each: int, total: float = float("inf"), *, seconds: float = 0) -> None:
        """A caller over the limit waits `seconds` for room, and longer while their own earlier requests finish."""
        self._what, self._each, self._total, self._seconds = what, each, total, seconds
        self._held: Counter[Hashable] = Counter()
        self._taken_at: dict[Hashable, float] = {}
        self._freed = asyncio.Event()

    async def take(self, until: ExitStack, who: Hashable, amount: int = 1) -> None:
        """Hold `amount` until `until` closes, or refuse the request. More than a caller's limit counts as all of it."""
        amount, clock = min(amount, self._each), asyncio.get_running_loop().time
        asked_at = clock()
        try:
            while self._held[who] + amount > self._each or self._held.total() + amount > self._total:
                moved_at = max(asked_at, self._taken_at.get(who, 0))
                async with asyncio.timeout_at(min(moved_at + self._seconds, asked_at + _LONGEST_WAIT)):
                    await self._freed.wait()
        except TimeoutError:
            if self._held[who] + amount <= self._each:
                raise HTTPException(503, f"The service is full of {self._what}; try again", _AGAIN) from None
            limit = f"{self._each // MIB} MiB of" if self._each >= MIB else self._each
            raise HTTPException(429, f"One caller may have {limit} {self._what} at once; try again", _AGAIN) from None
        self._held[who] += amount
        self._taken_at[who] = clock()
        until.callback(self._give_back, who, amount)

    def _give_back(self, who: Hashable, amount: int) -> None:
        self._held[who] -= amount
        if not self._held[who]:
            del self._held[who], self._taken_at[who]
        self._freed.set()
        self._freed.clear()


class Quotas:
    def __init__(self, connections: int) -> None:
        """`connections` is the most connections that the process holds at once."""
        self.requests = Quota("requests", min(256, connections // 2))
        self.streams = Quota("event streams", min(32, connections // 4), connections // 2)
        self.sockets = Quota("connections", 4)
        self.slow = Quota("slow requests", 4, seconds=_WAIT_SECONDS)
        self.answers = Quota("unread answers", 64 * MIB, 256 * MIB)
        # Webhooks have a quota apart, since a wrong signature shows only once the body is read.
        self.uploads = Quota("uploads", 32 * MIB, 64 * MIB, seconds=_WAIT_SECONDS)
        self.hook_bodies = Quota("webhook bodies", 32 * MIB, 64 * MIB, seconds=_WAIT_SECONDS)
        self._reads: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    def reads(self, who: Hashable) -> asyncio.Semaphore:
        """Return the semaphore that keeps one caller to half of the store's reading threads."""
        return self._reads.setdefault(who, asyncio.Semaphore(2))
