"""Keeps some of the machine's memory or disk from the sandboxes, and never blames them for what others took."""

from dataclasses import dataclass

from nightdesk.daemon.sandboxes.limits.limiter import MIB, Guard

NOTABLE_BYTES = 32 * MIB  # a sandbox that has taken less is not the reason why the machine is short
LEAST_BYTES = 128 * MIB


@dataclass(frozen=True)
class Mark:
    held: int  # by one sandbox
    left: int  # on the machine, at that time


class Reserve:
    def __init__(self, most: int) -> None:
        self._most = most
        self._marks: dict[Guard, Mark] = {}

    def is_near(self, left: int, size: int) -> bool:
        return left < self._of(size)

    def size(self, left: int, size: int, held: int) -> float:
        """Return the reserve's size: about a fifth of what is left to sandboxes, so a full machine can still build."""
        return min(self._of(size), max(LEAST_BYTES, (left + held) / 5))

    def note(self, guard: Guard, held: int, left: int, size: int) -> None:
        """Record a new measurement. A sandbox's growth counts from the last one at which the machine had room."""
        if guard not in self._marks or held < self._marks[guard].held or not self.is_near(left, size):
            self._marks[guard] = Mark(held, left)

    def forget(self, guard: Guard) -> None:
        self._marks.pop(guard, None)

    def takers(self, held: dict[Guard, int], left: int, size: int) -> dict[Guard, int]:
        """Return each sandbox's growth if the reserve is in use and that is mostly their doing, or else nothing."""
        grown = {
            guard: held[guard] - mark.held for guard, mark in self._marks.items() if held.get(guard, 0) > mark.held
        }
        own, fall = sum(grown.values()), max((self._marks[guard].left - left for guard in grown), default=0)
        is_short = left < self.size(left, size, sum(held.values()))
        is_theirs = is_short and min(own, fall) > NOTABLE_BYTES and own > fall / 2
        if is_theirs or fall > 2 * NOTABLE_BYTES:
            self._marks = {guard: Mark(amount, left) for guard, amount in held.items()}
        return grown if is_theirs else {}

    def _of(self, size: int) -> float:
        return min(self._most, size / 5)
