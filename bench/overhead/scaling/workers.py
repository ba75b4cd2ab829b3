"""The part `workers`: whether more workers, or more sessions, take more steps when the database is a network away."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import sqlalchemy as sa

from nightdesk.bench.overhead import stage
from nightdesk.bench.overhead.arms import Arms
from nightdesk.bench.overhead.measures import Subject
from nightdesk.bench.overhead.scaling import relay, stepping
from nightdesk.bench.results import Figure, Row, Run, Table, compared, side_by_side
from nightdesk.shared.db.database import create_engine

# With no time for the model, one session would fill a core. With much, no store would ever be the limit.
_MODEL_SECONDS = 0.25
_SLOTS, _SESSIONS = 5, 50
_WORKERS_TARGET, _SESSIONS_TARGET = 1.8, 10
_WATCH_SECONDS = 20
_TO_SPREAD = 6  # steps, after which sessions have left a worker's spare slots, and each worker has its share
_WAITING = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
_STEPS = "Steps a second"

Found = Mapping[str, Figure]


def measure(run: Run, cluster: tuple[str, str]) -> list[Table]:
    """`cluster` is the addresses of an empty PostgreSQL and of Redis."""
    found: list[dict[str, Figure]] = [defaultdict(lambda: Figure([])) for _ in range(4)]
    one, two, alone, many = found
    with (
        relay.in_front_of(cluster[0]) as delayed,
        _connect(cluster[0]) as database,
        stage.opened() as played,
        Arms(run, played) as arms,
    ):
        delay = _delay(replace(run, scale=1), database, delayed)  # which takes no time to speak of
        base, take = arms.without_workers(delayed, cluster[1]), partial(_take, database)
        for repeat in range(run.repeats):
            run.progress(f"Repeat {repeat + 1} of {run.repeats}")
            with arms.worker(base, _SLOTS) as first:
                take(first, _SLOTS, one)
                with arms.worker(first, _SLOTS) as second:
                    take(second, 2 * _SLOTS, two, _TO_SPREAD)
            with arms.worker(base, _SESSIONS) as roomy:
                take(roomy, 1, alone)
                take(roomy, _SESSIONS, many)
    step = f"A step is a command, and a model call of {_MODEL_SECONDS:g} s"
    slots = f"Each worker has {_SLOTS} slots, and as many sessions"
    return [
        delay,
        _table(("1 worker", "2 workers"), one, two, _WORKERS_TARGET, f"{step}. {slots}"),
        _table(("1 session", f"{_SESSIONS} sessions"), alone, many, _SESSIONS_TARGET, f"{step}. One worker"),
    ]


def _take(database: sa.Connection, subject: Subject, sessions: int, found: Found, warm_up: int = 2) -> None:
    waiting: list[int] = []
    with stepping.started(subject, [_MODEL_SECONDS] * sessions, warm_up) as tasks:
        seconds = subject.run.scaled(_WATCH_SECONDS, least=3)
        seen = stepping.watch(subject, tasks, seconds, lambda: waiting.append(database.scalar(sa.text(_WAITING))))
    found[_STEPS].values.append(seen.steps_a_second)
    found["Cores in use, by the whole machine"].values.append(seen.cores)
    found["Cores in use, by the busiest process"].values.append(seen.busiest)
    found["Connections that wait for a lock, mean"].values.append(statistics.mean(waiting))
    subject.settle()


def _table(names: tuple[str, str], base: Found, other: Found, target: float, note: str) -> Table:
    rows: list[Row] = [compared(_STEPS, base[_STEPS], other[_STEPS], target, at_least=True)]
    rows += [[title, base[title], other[title], "", ""] for title in base if title != _STEPS]
    return Table(f"{names[1]}, against {names[0]}", ["", *names, "Ratio", "Target"], rows, note)


def _delay(run: Run, database: sa.Connection, delayed: str) -> Table:
    with _connect(delayed) as far:
        ends = {"Direct": database, "Relayed": far}
        times = side_by_side(run, {name: partial(end.exec_driver_sql, "SELECT 1") for name, end in ends.items()})
    added = Figure([slow - quick for quick, slow in zip(*(each.values for each in times.values()), strict=True)], "ms")
    note = f"The relay holds everything for {1000 * relay.EACH_WAY_SECONDS:g} ms each way"
    return Table("The way to PostgreSQL", ["", *times, "Added"], [["A round trip", *times.values(), added]], note)


def _connect(address: str) -> sa.Connection:
    return create_engine(address, 15).connect().execution_options(isolation_level="AUTOCOMMIT")
