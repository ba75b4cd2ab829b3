"""What a seed decides: the tasks, the faults, and their order."""

import itertools
import math
import random
from dataclasses import dataclass

LEASE = 8
TARGETS = {"router": 2, "worker": 2, "watchdog": 1, "daemon": 2, "redis": 1, "postgres": 1}
SMALL = TARGETS | {"router": 1, "worker": 1}
SPACES = ["team", *(f"private:member-{number}" for number in range(1, 8))]

# Routers, workers and watchdogs take seconds of CPU to start, so they are frozen more often than killed.
WEIGHTS = {
    ("kill", "router"): 5,
    ("kill", "worker"): 5,
    ("kill", "daemon"): 14,
    ("freeze", "router"): 12,
    ("freeze", "worker"): 14,
    ("freeze", "watchdog"): 4,
    ("freeze", "daemon"): 9,
    ("empty", "redis"): 8,
    ("kill", "redis"): 7,
    ("freeze", "redis"): 3,
    ("restart", "postgres"): 5,
    ("crash", "postgres"): 5,
    ("kill", "watchdog"): 2,
    ("freeze", "postgres"): 5,
    ("cut from postgres", "router"): 6,
    ("cut from postgres", "worker"): 6,
    ("cut from postgres", "watchdog"): 1,
    ("cut from redis", "router"): 4,
    ("cut from redis", "worker"): 4,
    ("cut from redis", "watchdog"): 1,
    ("cut from router", "daemon"): 8,
}
_SLOW_TO_START = ("router", "worker", "watchdog")


@dataclass(frozen=True)
class Task:
    name: str  # also its thread and its key
    space: str
    tool: str
    thinks: float  # seconds for each of its model calls
    runs: float
    number: int

    @property
    def command(self):
        return f'echo {self.name} >> ledger; sleep {self.runs}; echo "{self.name} gives $(({self.number} * 3))"'

    @property
    def answer(self):
        """It is in no prompt until the command has run."""
        return f"{self.name} gives {self.number * 3}"


@dataclass(frozen=True)
class Fault:
    action: str
    kind: str
    index: int
    lasts: float
    forgets: bool  # whether a link that was cut has forgotten its connections when it is mended

    @property
    def name(self):
        verb, _, rest = self.action.partition(" ")
        return f"{verb} {self.kind} {rest}".strip()


@dataclass(frozen=True)
class Round:
    tasks: list[Task]
    pause: float  # between sending them and the fault
    fault: Fault


def rounds(seed, tasks, faults, targets=TARGETS):
    chance = random.Random(seed)
    every = [_task(chance, number) for number in range(tasks)]
    edges = [math.ceil(tasks * number / faults) for number in range(faults + 1)]
    return [
        Round(every[first:end], chance.uniform(0, 1.5), fault)
        for (first, end), fault in zip(itertools.pairwise(edges), _faults(chance, faults, targets), strict=True)
    ]


def _task(chance, number):
    return Task(
        name=f"task-{number}",
        space=chance.choice(SPACES),
        tool=chance.choice(["bash", "start"]),
        thinks=round(chance.uniform(0, 1.5), 2),
        runs=chance.choice([0, 0.5, 2, 4, 7]),  # `bash` waits for 5 s
        number=chance.randrange(1000, 10**6),
    )


def _faults(chance, count, targets):
    """One of each sort, as far as `count` goes, and the rest by weight. A target that was just hit gets a rest."""
    sorts = list(WEIGHTS)[:count]
    sorts += chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count - len(sorts))
    chance.shuffle(sorts)
    rests_until = {(kind, index): 0 for kind, number in targets.items() for index in range(number)}
    for number in range(count):
        well = [target for target, until in rests_until.items() if until <= number]
        action, kind = sort = next((sort for sort in sorts if sort[1] in dict(well)), sorts[0])
        sorts.remove(sort)
        index = chance.choice([index for other, index in well if other == kind] or range(targets[kind]))
        is_silent = action == "freeze" or action.startswith("cut")
        lasts = chance.uniform(0.5, 1.75 * LEASE) if is_silent else 0 if action == "empty" else chance.uniform(0, 2)
        rests_until[kind, index] = number + (16 if action == "kill" and kind in _SLOW_TO_START else 3)
        yield Fault(action, kind, index, round(lasts, 2), action.startswith("cut") and chance.random() < 0.5)
