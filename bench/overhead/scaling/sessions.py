"""The part `sessions`: one embedded service that holds a company's open sessions, a tenth of them at work."""

import random
import resource
import statistics

from nightdesk.bench.overhead import stage
from nightdesk.bench.overhead.arms import Arms
from nightdesk.bench.overhead.scaling import stepping
from nightdesk.bench.results import Figure, Row, Run, Table, percentile
from nightdesk.shared.base.errors import UserError

_OPEN, _STEPPING = 10_000, 1000
# These shrink with the number of sessions, so that the service has as many steps a second at any scale.
_MODEL_SECONDS = 20, 60
_WATCH_SECONDS = 60
_START_PAUSE_SECONDS = 0.1
_OPEN_FILES = 2 * _STEPPING  # the scripted model has a connection for each call


def measure(run: Run) -> list[Table]:
    working, everyone, chance = run.scaled(_STEPPING), run.scaled(_OPEN), random.Random(1)
    least, most = (seconds * run.scale for seconds in _MODEL_SECONDS)
    times = [chance.uniform(least, most) for _ in range(working)]
    _allow_open_files()
    with stage.opened() as played, Arms(run, played) as arms:
        subject = arms.grown(everyone - working, {"worker__slots": working})
        at_rest, megabytes, seen = subject.megabytes(), [], []
        run.progress(f"Starting {working:,} sessions")
        with stepping.started(subject, times, 1, _START_PAUSE_SECONDS) as tasks:
            for repeat in range(run.repeats):
                run.progress(f"Repeat {repeat + 1} of {run.repeats}")
                seen.append(stepping.watch(subject, tasks, run.scaled(_WATCH_SECONDS, least=3)))
                megabytes.append(subject.megabytes())
    rows: list[Row] = [
        ["Model reply to next request, p95", Figure([1000 * percentile(each.gaps, 0.95) for each in seen], "ms")],
        ["The same, median", Figure([1000 * statistics.median(each.gaps) for each in seen], "ms")],
        ["Steps a second", Figure([each.steps_a_second for each in seen])],
        ["The same, if only the model took time", Figure([sum(1 / seconds for seconds in times)])],
        ["Cores in use, by the whole machine", Figure([each.cores for each in seen])],
        ["Cores in use, by the service's process", Figure([each.busiest for each in seen])],
        ["Memory", Figure(megabytes, "MB")],
        ["The same, before any stepped", Figure([at_rest], "MB")],
    ]
    note = f"A step is a command, and a model call of {least:g} to {most:g} s. Each session has a slot"
    return [Table(f"{everyone:,} open sessions, {working:,} of them stepping", ["", "Found"], rows, note)]


def _allow_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < _OPEN_FILES:
        raise UserError(f"This part needs {_OPEN_FILES:,} open files, and `ulimit -Hn` allows {hard:,}")
    if 0 <= soft < _OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, hard))
