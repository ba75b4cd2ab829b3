"""The part `overhead`: within each repeat, the floor and every service take turns at each measure."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from nightdesk.bench.overhead import stage
from nightdesk.bench.overhead.arms import STEPS_EACH, Arms
from nightdesk.bench.overhead.measures import CLIENTS, TASKS, Subject
from nightdesk.bench.results import Figure, Row, Run, Table, compared, verdict
from nightdesk.shared.base.imports import load_litellm

_IDLE_SECONDS = 60  # the longest of a service's timers
_IDLE_TARGET = 0.3  # percent of a core
_PARKED, _GROWN_TARGET = 10_000, 1.2
_FIRST_TOKENS = {"router": 2500, "worker": 3500}


@dataclass(frozen=True)
class Measure:
    title: str
    take: Callable[[Subject], float]
    unit: str
    target: float | None
    at_least: bool = False


GAP = Measure("Model reply to next request", Subject.step_gap, "ms", 1.7)
START = Measure("The same, for a first command", Subject.first_gap, "ms", None)
FIRST = Measure("Message to the Router's request", Subject.first_request, "ms", 4)
FOLLOW_UP = Measure("Follow-up to the Worker's request", Subject.follow_up, "ms", 4)
MANY = Measure("{tasks} tasks at once, p95", Subject.many_tasks, "s", 1.4)
MEMORY = Measure("Memory with {tasks} running", Subject.memory, "MB", 1.3)
STORING = Measure(f"Triggers stored, {CLIENTS} clients", Subject.storing, "/s", 0.7, at_least=True)
TIMES = (GAP, FIRST, FOLLOW_UP, MANY)
# A container's processes are not the service's children, and no sandbox has a part in taking a message.
_BY_SANDBOX = {"bubblewrap": (GAP, START, MANY, MEMORY), "docker": (GAP, START, MANY)}
_DISTRIBUTED = {GAP: 2.2, MANY: 2.0}
# Where a service's targets differ from the measures' own, which are an embedded service's.
_TARGETS: dict[str, Mapping[Measure, float]] = {
    "Embedded, docker": {MANY: 6},
    "Distributed": _DISTRIBUTED,
    "Two workers": _DISTRIBUTED,
    "Grown": dict.fromkeys(TIMES, _GROWN_TARGET),
}
_NOTES = {
    "Embedded": "With the sandbox `host`, which like the floor isolates nothing",
    "Distributed": "With the sandbox `host`. Memory leaves out PostgreSQL and Redis",
}

Entry = tuple[Subject, Sequence[Measure]]
Found = dict[str, dict[Measure, Figure]]


def measure(run: Run, sandboxes: Iterable[str] = (), cluster: tuple[str, str] | None = None) -> list[Table]:
    """Measure every service against the floor. `cluster` is the addresses of an empty PostgreSQL and of Redis."""
    with stage.opened() as played, Arms(run, played) as arms:
        floor, most = arms.floor(), (GAP, START, FIRST, FOLLOW_UP, MANY, MEMORY)
        played.first.clear()
        services: dict[str, Entry] = {"Embedded": (arms.embedded("host"), (*most, STORING))}
        plan = services | {f"Embedded, {kind}": (arms.embedded(kind), _BY_SANDBOX[kind]) for kind in sandboxes}
        floors: dict[str, Entry] = {"Floor": (floor, most), "Rows": (arms.row_floor(), (STORING,))}
        if cluster:
            plan["Distributed"] = services["Distributed"] = arms.distributed(*cluster), (*most, STORING)
            floors["Distributed rows"] = arms.row_floor(cluster[0]), (STORING,)
        found, tables = _take_turns(run, floors | plan), []
        for name in plan:
            base = found["Floor"] | found["Distributed rows" if name == "Distributed" else "Rows"]
            tables.append(_against(run, name, "Floor", found | {"Floor": base}, note=_NOTES.get(name, "")))
        # These two do the same work, so that they differ only in what was stored before.
        parked = run.scaled(_PARKED)
        sizes = {"Empty": (arms.embedded("host", "empty"), TIMES), "Grown": (arms.grown(parked), TIMES)}
        note = f"Grown: {parked:,} parked sessions and {parked * STEPS_EACH:,} steps"
        tables.append(_against(run, "Grown", "Empty", _take_turns(run, sizes), note))
        tables.append(_idle(run, played, {name: subject for name, (subject, _) in (services | sizes).items()}))
        if cluster:
            two = {"Floor": (floor, [MANY]), "Two workers": (arms.with_another_worker(plan["Distributed"][0]), [MANY])}
            tables.append(_against(run, "Two workers", "Floor", _take_turns(run, two)))
        return [*tables, _tokens(played)]


def _take_turns(run: Run, plan: Mapping[str, Entry]) -> Found:
    found: Found = defaultdict(dict)
    for repeat in range(run.repeats):
        for each in dict.fromkeys(each for _, measures in plan.values() for each in measures):
            for name, (subject, measures) in plan.items():
                if each in measures:
                    run.progress(f"Repeat {repeat + 1} of {run.repeats}: {name}: {_title(run, each)}")
                    found[name].setdefault(each, Figure([], each.unit)).values.append(each.take(subject))
                    subject.settle()
    return found


def _against(run: Run, name: str, base: str, found: Found, note: str = "") -> Table:
    targets = _TARGETS.get(name, {})
    rows = [
        compared(_title(run, each), found[base][each], figure, targets.get(each, each.target), at_least=each.at_least)
        for each, figure in found[name].items()
    ]
    return Table(f"{name}, against {base.lower()}", ["", base, name, "Ratio", "Target"], rows, note)


def _title(run: Run, each: Measure) -> str:
    return each.title.format(tasks=run.scaled(TASKS))


def _idle(run: Run, played: stage.Stage, subjects: Mapping[str, Subject]) -> Table:
    run.progress("Watching the idle services")
    shares, calls, seconds = {name: Figure([], "%") for name in subjects}, played.calls, run.scaled(_IDLE_SECONDS)
    for _ in range(run.repeats):
        before = {name: subject.cpu_seconds() for name, subject in subjects.items()}
        time.sleep(seconds)
        for name, subject in subjects.items():
            shares[name].values.append(100 * (subject.cpu_seconds() - before[name]) / seconds)
    rows: list[Row] = [[f"{name}: of one core", share, verdict(share, _IDLE_TARGET)] for name, share in shares.items()]
    rows.append(["Model calls", made := Figure([played.calls - calls]), verdict(made, 0)])
    return Table("Idle", ["", "Found", "Target"], rows)


def _tokens(played: stage.Stage) -> Table:
    rows: list[Row] = []
    for role, target in _FIRST_TOKENS.items():
        request = played.first[role]
        text = request.text + json.dumps(request.body["tools"], separators=(",", ":"))
        count = Figure([load_litellm().token_counter(model="gpt-4", text=text)])
        rows.append([role.capitalize(), count, verdict(count, target)])
    return Table("Tokens in a first request", ["", "Found", "Target"], rows, "Its texts, and its tools as JSON")
