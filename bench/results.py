"""What a part of the benchmark finds: ratios within one run, each with its spread over the repeats."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from nightdesk.shared.base.errors import UserError

T = TypeVar("T")

SAMPLES = 15  # of each arm in one repeat of `side_by_side`, at full scale


@dataclass(frozen=True)
class Run:
    """What a part of the benchmark is given."""

    folder: Path  # the part's own, which is removed afterwards
    progress: Callable[[str], None]
    scale: float  # up to 1, which is the full amount of work
    repeats: int
    failures: list[BaseException] = field(default_factory=list)  # to be raised once the tables are shown

    def repeated(self, play: Callable[[int], T]) -> list[T]:
        """Call `play` with each seed. A failure or Ctrl-C ends the repeats, and loses none that were complete."""
        found: list[T] = []
        try:
            for seed in range(1, self.repeats + 1):
                found.append(play(seed))
        except (UserError, KeyboardInterrupt) as error:
            if not found:
                raise
            self.failures.append(error)
        return found

    def scaled(self, full: int, least: int = 1) -> int:
        return max(least, round(full * self.scale))


@dataclass(frozen=True)
class Figure:
    """One value from each repeat."""

    values: list[float]
    unit: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def over(self, base: "Figure") -> "Figure":
        return Figure([value / under for value, under in zip(self.values, base.values, strict=True)])

    def __str__(self) -> str:
        places = 0 if self.median >= 100 else 1 if self.median >= 10 else 2
        middle, least, most = (f"{value:,.{places}f}" for value in (self.median, min(self.values), max(self.values)))
        return f"{middle} {self.unit}".strip() + ("" if least == most else f" ({least}-{most})")


Row = list[str | Figure]


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[Row]
    note: str = ""


def verdict(found: Figure, target: float, *, at_least: bool = False) -> str:
    met = found.median >= target if at_least else found.median <= target
    return f"{'≥' if at_least else '≤'} {target:g}: {'met' if met else 'MISSED'}"


def compared(measure: str, base: Figure, other: Figure, target: float | None, *, at_least: bool = False) -> Row:
    """Return a table's row: the measure, both figures, their ratio, and the verdict on the target."""
    ratio = other.over(base)
    return [measure, base, other, ratio, verdict(ratio, target, at_least=at_least) if target else ""]


def percentile(values: Sequence[float], share: float) -> float:
    """Return the percentile by nearest rank."""
    return sorted(values)[math.ceil(share * len(values)) - 1]


def side_by_side(run: Run, arms: Mapping[str, Callable[[], object]]) -> dict[str, Figure]:
    """Return each arm's median time in each repeat. The arms take turns, so a busy moment slows them alike."""
    found = {name: Figure([], "ms") for name in arms}
    for _ in range(run.repeats):
        samples: dict[str, list[float]] = {name: [] for name in arms}
        for _ in range(run.scaled(SAMPLES, least=2)):
            for name, arm in arms.items():
                started = time.perf_counter()
                arm()
                samples[name].append(time.perf_counter() - started)
        for name in arms:
            found[name].values.append(1000 * statistics.median(samples[name]))
    return found
