"""How sessions stood over time: their marks, read back as parts that each were one kind of work or of wait."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, get_args

from sqlalchemy import select

from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Owner, Session, Stretch
from nightdesk.shared.domain.standing import sessions
from nightdesk.shared.turns import halt_state, marks

# Each kind of part, in the words that a standing has for it.
KINDS = {
    "model": "model",
    "command": "command",
    "tool": "outside tool",
    "agent": "with another agent",
    "queue": "queued",
    "answer": "waiting for an answer",
    "approval": "waiting for an approval",
    "review": "waiting for review",
    "forks": "waiting for its forks",
    "budget": "waiting for budget",
    "retry": "waiting for its model",
    "machine": "waiting for its machine",
    "owner": "waiting for its machine's owner",
    "recovery": "interrupted",
    "halt": "halted",
    "idle": "idle",
    "unknown": "not recorded",
}
WORK: tuple[str, ...] = get_args(marks.Work)
# The kind of part that each hold-up makes, and of which kinds. Where two overlap, the first one counts.
_HOLD_UPS: dict[marks.HoldUp, tuple[str, tuple[str, ...]]] = {
    "command_approval": ("approval", ("command", "idle")),
    "tool_approval": ("approval", ("tool",)),
    "halt": ("halt", ("queue", "retry", "recovery", "command", "tool")),
    "machine": ("machine", ("command",)),
    "owner": ("owner", ("command",)),
}

Mark = Sequence[Any]


class Part(NamedTuple):
    start: float
    end: float
    kind: str


@dataclass(frozen=True)
class Times:
    parts: list[Part]  # in order. There is a gap from an end to a reopening
    ends: dict[float, str]  # how each run ended

    @property
    def totals(self) -> dict[str, float]:
        return totals(self.parts)

    @property
    def runs(self) -> int:
        """How many times it began or was reopened."""
        return 1 + sum(self.parts[0].start < moment < self.parts[-1].end for moment in self.ends) if self.parts else 0


def totals(parts: Iterable[Part]) -> dict[str, float]:
    """Return the seconds of each kind, in the order of `KINDS`."""
    sums = defaultdict[str, float](float)
    for start, end, kind in parts:
        sums[kind] += end - start
    return {kind: sums[kind] for kind in KINDS if kind in sums}


def of(tx: Tx, found: Sequence[Session], since: float, until: float) -> dict[Session, Times]:
    """Return how each session spent its time in this period, in a transaction that changes nothing."""
    sessions.read_ahead(tx, found)
    recorded = defaultdict[int, list[Mark]](list)
    stretches = select(Stretch.session_id, Stretch.marks, Stretch.ended_at).order_by(Stretch.ended_at)
    within = Stretch.session_id.in_([each.id for each in found]), Stretch.ended_at >= since, Stretch.began_at <= until
    for number, own, ended_at in tx.execute(stretches.where(*within)):
        recorded[number] += [*own, [ended_at, "unknown"]]  # until the next stretch, which is at once if that is kept
    latest = {owner.id: owner.marks for owner in tx.copies(Owner, id=[each.ref for each in found])}
    every = {each: [*recorded[each.id], *(latest.get(each.ref) or []), *_unmarked(tx, each)] for each in found}
    return {each: _times(each.created_at, every[each], since, min(until, tx.now)) for each in found}


def _unmarked(tx: Tx, session: Session) -> Iterator[Mark]:
    """Yield what is not marked yet: hold-ups that go on. An end is repeated, for sessions from before marks."""
    if (facts := sessions.facts_about(tx, session)) is None:
        yield [session.ended_at, session.state]
        return
    if facts.own.lease_until is not None and facts.own.lease_until <= tx.now:
        yield [facts.own.lease_until, "recovery"]
    if halted := halt_state.current(tx):
        yield [halted.since, "halt", tx.now]
    if (since := sessions.offline_since(tx, facts)) is not None:
        yield [since, "machine", tx.now]
    yield from ([job.created_at, "owner", tx.now] for job in facts.jobs if job.asked)
    for approval in facts.approvals:
        if kind := marks.APPROVALS.get(approval.kind):
            yield [approval.created_at, kind, tx.now]


def _times(created_at: float, recorded: list[Mark], since: float, until: float) -> Times:
    begun = [[created_at, "unknown"], *(mark for mark in recorded if len(mark) == 2)]
    starts = list(accumulate((mark[0] for mark in begun), max))  # a clock may have been set back
    spans = zip(starts, [*starts[1:], until], begun, strict=True)
    parts = _real(Part(max(start, since), min(end, until), mark[1]) for start, end, mark in spans)
    for name, (kind, covered) in _HOLD_UPS.items():
        if holds := sorted((mark[0], mark[2]) for mark in recorded if len(mark) == 3 and mark[1] == name):
            parts = _real(_overlaid(parts, deque(holds), kind, covered))
    return Times(parts, {moment: kind for moment, kind in begun if kind in marks.ENDINGS and since <= moment <= until})


def _real(parts: Iterable[Part]) -> list[Part]:
    """Return the parts in which a session ran for some time, with neighbours of one kind joined."""
    joined: list[Part] = []
    for part in parts:
        if part.start >= part.end or part.kind in marks.ENDINGS:
            continue
        if joined and (joined[-1].end, joined[-1].kind) == (part.start, part.kind):
            joined[-1] = joined[-1]._replace(end=part.end)
        else:
            joined.append(part)
    return joined


def _overlaid(
    parts: list[Part], holds: deque[tuple[float, float]], kind: str, covered: tuple[str, ...]
) -> Iterator[Part]:
    for start, end, own in parts:
        while own in covered and holds and holds[0][0] < end:
            since, until = holds[0]
            if until > start:
                yield Part(start, since := max(start, since), own)
                yield Part(since, start := min(end, until), kind)
            if until > end:
                break
            holds.popleft()
        yield Part(start, end, own)
