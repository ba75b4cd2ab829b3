"""The assumed provider: how long a call takes, what it caches and what it charges. Times are simulated."""

import json
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from nightdesk.bench.day.workload import Line
from nightdesk.bench.exchange import Answer, Call, Json, Request
from nightdesk.bench.strict import count_tokens

CACHE_SECONDS = 300
CACHE_LEAST_TOKENS = 1024


@dataclass(frozen=True)
class Tokens:
    """A number for each kind of token."""

    uncached: float
    cached: float
    written: float


@dataclass(frozen=True)
class Tier:
    first_token_seconds: float
    per_second: Tokens
    usd_per_million: Tokens


TIERS = {
    "light": Tier(0.5, per_second=Tokens(10_000, 100_000, 150), usd_per_million=Tokens(1, 0.1, 5)),
    "strong": Tier(2, per_second=Tokens(4_000, 40_000, 50), usd_per_million=Tokens(5, 0.5, 25)),
}


@dataclass(frozen=True)
class Move:
    """A part of a reply, and the line of the workload that it takes forward."""

    act: Call | str
    line: str | None = None
    thought: int = 0  # tokens of reasoning: written and paid for, but never read again

    @property
    def tokens(self) -> int:
        return self.thought + count_tokens(
            self.act if isinstance(self.act, str) else [self.act.name, self.act.arguments]
        )


@dataclass(frozen=True)
class Response:
    role: str | None  # the role that is charged. With None, the call takes no time and costs nothing
    moves: Sequence[Move]


@dataclass(frozen=True)
class Charge:
    """One model call."""

    role: str
    tier: Tier
    at: float
    uncached: int
    cached: int
    moves: Sequence[Move]
    triggers: Sequence[str] = ()

    @property
    def written(self) -> int:
        return sum(move.tokens for move in self.moves)

    @property
    def seconds(self) -> float:
        return self.seconds_for(self.moves)

    @property
    def usd(self) -> float:
        price = self.tier.usd_per_million
        return (self.uncached * price.uncached + self.cached * price.cached + self.written * price.written) / 1e6

    def seconds_for(self, moves: Iterable[Move]) -> float:
        speed = self.tier.per_second
        reading = self.tier.first_token_seconds + self.uncached / speed.uncached + self.cached / speed.cached
        return reading + sum(move.tokens for move in moves) / speed.written


def ideal(line: Line, charges: Iterable[Charge]) -> float:
    """Return a line's ideal seconds: its commands, and its calls as if each had written nothing for other lines."""
    own = ((charge, [move for move in charge.moves if move.line == line.id]) for charge in charges)
    return line.job_seconds + sum(charge.seconds_for(moves) for charge, moves in own if moves)


class Cache:
    """Keeps each request's prefixes, in whole messages, for a while after their last use."""

    def __init__(self) -> None:
        self._used: dict[int, float] = {}

    def read(self, body: Json, now: float) -> tuple[int, int]:
        """Return the request's uncached and cached tokens."""
        prefix, total, cached = hash(body["model"]), 0, 0
        for part in (body.get("tools") or [], *body["messages"]):
            prefix, total = hash((prefix, json.dumps(part))), total + count_tokens(part)
            if total >= CACHE_LEAST_TOKENS and prefix in self._used and now - self._used[prefix] <= CACHE_SECONDS:
                cached = total
            self._used[prefix] = now
        return total - cached, cached


class Provider:
    """A script for `ScriptedModel` that answers as `respond` does, once the call's time has passed."""

    def __init__(self, respond: Callable[[Request], Response], speed: float) -> None:
        self.charges: list[Charge] = []
        self._respond, self._speed = respond, speed
        self._cache, self._lock = Cache(), threading.Lock()

    def __call__(self, request: Request) -> Answer:
        response = self._respond(request)
        if response.role:
            now, triggers = request.at * self._speed, [event["trigger"] for event in request.triggers]
            with self._lock:
                read = self._cache.read(request.body, now)
            charge = Charge(response.role, TIERS[request.model], now, *read, response.moves, triggers)
            self.charges.append(charge)
            sleep_until((now + charge.seconds) / self._speed)
        acts = [move.act for move in response.moves]
        return [act for act in acts if isinstance(act, Call)] or str(acts[0])


def sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))
