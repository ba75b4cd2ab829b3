"""The part `day`: each repeat plays another seed's day through every arm."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from nightdesk.bench.day.arms import ARMS, SPEED, Played, play
from nightdesk.bench.day.provider import TIERS, Charge, ideal
from nightdesk.bench.day.workload import QUICK, Kind
from nightdesk.bench.results import Figure, Row, Run, Table, percentile, verdict

TARGET = 1.05
_WAITS: dict[str, Sequence[Kind]] = {"Completion": ("task",), "First response": QUICK}
_SHARES = {"p50": 0.5, "p95": 0.95}
_ROLES = ("router", "sift", "main", "worker", "watchdog", "summary")
_DECIDERS = ("router", "main")
_NOTE = "A scripted model measures coordination, not judgement. The arms' ratios rest on assumed latency and prices."

Days = dict[str, list[Played]]  # by arm's title, one for each repeat
Measure = Callable[[Played], float]


def measure(run: Run, arms: Sequence[str] = tuple(ARMS)) -> list[Table]:
    chosen = [arm for name, arm in ARMS.items() if name in arms]
    repeats = run.repeated(lambda seed: [play(run, arm, seed) for arm in chosen])
    days: Days = {arm.title: [repeat[n] for repeat in repeats] for n, arm in enumerate(chosen)}
    lines = days[chosen[0].title][0].lines
    title = f"Team day: {len(lines)} messages, {sum(line.kind == 'task' for line in lines)} tasks, simulated seconds"
    tables = [_by_arm(title, days, _times(_wait), "s", _NOTE), _by_arm("Over the ideal", days, _times(_over_ideal))]
    tables += [_by_arm("Decisions, messages and cost", days, _COUNTS), _by_role(days)]
    if ours := days.pop(ARMS["nightdesk"].title, None):
        tables += [_over_nightdesk(days, ours)] if days else []
        tables.append(_target(ours, days.get(ARMS["single"].title)))
    return tables


def _by_arm(title: str, days: Days, measures: dict[str, Measure], unit: str = "", note: str = "") -> Table:
    rows: list[Row] = [
        [name, *(Figure(list(map(of, played)), unit) for played in days.values())] for name, of in measures.items()
    ]
    return Table(title, ["Measure", *days], rows, note)


def _times(of: Callable[[Sequence[Kind], float, Played], float]) -> dict[str, Measure]:
    return {f"{name} {p}": partial(of, kinds, share) for name, kinds in _WAITS.items() for p, share in _SHARES.items()}


def _wait(kinds: Sequence[Kind], share: float, day: Played) -> float:
    return percentile([day.waits[line.id] for line in day.lines if line.kind in kinds], share)


def _ideal(kinds: Sequence[Kind], share: float, day: Played) -> float:
    return percentile([ideal(line, day.charges) for line in day.lines if line.kind in kinds], share)


def _over_ideal(kinds: Sequence[Kind], share: float, day: Played) -> float:
    """Return a percentile of each request's wait divided by its own ideal."""
    return percentile(
        [day.waits[line.id] / ideal(line, day.charges) for line in day.lines if line.kind in kinds], share
    )


def _target(days: list[Played], single: list[Played] | None) -> Table:
    tasks = _WAITS["Completion"]
    ratios = {
        "p95 of each task's completion over its own ideal": [_over_ideal(tasks, 0.95, day) for day in days],
        "p95 of completion over p95 of the ideal": [_wait(tasks, 0.95, day) / _ideal(tasks, 0.95, day) for day in days],
    }
    rows: list[Row] = [[name, Figure(v), verdict(Figure(v), TARGET)] for name, v in ratios.items()]
    if single:
        cost = Figure(list(map(_at_one_price, days))).over(Figure(list(map(_at_one_price, single))))
        met = "met" if cost.median < 1 else "MISSED"
        rows.append(["Cost over the single session's, with both models at one price", cost, f"< 1: {met}"])
    return Table(f"Nightdesk at {SPEED} times real speed", ["Measure", "Ratio", "Target"], rows)


def _total(of: Callable[[Charge], float], roles: Sequence[str], day: Played) -> float:
    return sum(of(charge) for charge in day.charges if charge.role in roles)


def _at_one_price(day: Played) -> float:
    return _total(lambda charge: replace(charge, tier=TIERS["strong"]).usd, _ROLES, day)


_COUNTS: dict[str, Measure] = {
    "Dropped by rules": lambda day: day.states["dropped"],
    "Router or main: calls": partial(_total, lambda charge: 1, _DECIDERS),
    "Router or main: decisions": partial(_total, lambda charge: len(charge.triggers), _DECIDERS),
    "Unasked messages": lambda day: day.unasked,
    "Uncached tokens": partial(_total, lambda charge: charge.uncached, _ROLES),
    "Cached tokens": partial(_total, lambda charge: charge.cached, _ROLES),
    "Written tokens": partial(_total, lambda charge: charge.written, _ROLES),
    "Cost, USD": partial(_total, lambda charge: charge.usd, _ROLES),
}
_USAGE: dict[str, Callable[[Charge], float]] = {
    "Calls": lambda charge: 1,
    "Uncached": lambda charge: charge.uncached,
    "Cached": lambda charge: charge.cached,
    "Written": lambda charge: charge.written,
    "USD": lambda charge: charge.usd,
}
_COMPARED: dict[str, Measure] = {
    "Completion p95": partial(_wait, _WAITS["Completion"], 0.95),
    "Decisions": _COUNTS["Router or main: decisions"],
    "Cached tokens of the Router or main": partial(_total, lambda charge: charge.cached, _DECIDERS),
    "Cached tokens": _COUNTS["Cached tokens"],
    "Uncached tokens": _COUNTS["Uncached tokens"],
    "All tokens": partial(_total, lambda charge: charge.uncached + charge.cached + charge.written, _ROLES),
    "Cost": _COUNTS["Cost, USD"],
    "Cost, all at strong prices": _at_one_price,
}


def _over_nightdesk(others: Days, ours: list[Played]) -> Table:
    rows: list[Row] = [
        [name, *(Figure(list(map(of, played))).over(Figure(list(map(of, ours)))) for played in others.values())]
        for name, of in _COMPARED.items()
    ]
    return Table("Over Nightdesk in the same repeat", ["Measure", *others], rows)


def _by_role(days: Days) -> Table:
    rows: list[Row] = [
        [arm, role, *(Figure([_total(of, [role], day) for day in played]) for of in _USAGE.values())]
        for arm, played in days.items()
        for role in _ROLES
        if any(charge.role == role for day in played for charge in day.charges)
    ]
    return Table("Tokens and cost by role", ["Arm", "Role", *_USAGE], rows)
