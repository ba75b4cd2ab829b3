"""Sessions that run one command after another until they are told to answer, and what is seen of them meanwhile."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from nightdesk.bench.exchange import call
from nightdesk.bench.overhead.measures import Subject
from nightdesk.bench.overhead.stage import Task
from nightdesk.bench.service import until
from nightdesk.shared.base.errors import UserError

_MOST_STEPS = 499  # within worker.max_steps
_START_SECONDS = 900
_LOOK_SECONDS = 0.1


@dataclass(frozen=True)
class Seen:
    steps_a_second: float
    gaps: list[float]  # the seconds from each reply to its session's next request
    cores: float  # of the whole machine, with the scripted model and any servers on it
    busiest: float  # the cores that the service's busiest process used, without its children


@contextmanager
def started(subject: Subject, model_seconds: Iterable[float], warm_up: int, pause: float = 0) -> Iterator[list[Task]]:
    """Start a session for each of the model's times, `pause` apart. The block begins once all have taken some steps."""
    tasks = [subject.stage.task([call("bash", command="echo step")] * _MOST_STEPS, each) for each in model_seconds]
    with subject.client() as send:
        for task in tasks:
            send(task.name)
            time.sleep(pause)
    until(lambda: all(_steps(task) >= warm_up for task in tasks), "every session to step", _START_SECONDS, 0.5)
    yield tasks
    if early := [task.name for task in tasks if not task.said.empty()]:
        raise UserError(f"{len(early)} sessions did not step to the end, such as {early[0]}")
    for task in tasks:
        task.calls = []
    for task in tasks:
        task.heard()
    if failed := [result for task in tasks for result in task.outcomes if "step" not in result]:
        raise UserError(f"{len(failed)} commands failed or were refused: {failed[0]}")


def watch(subject: Subject, tasks: list[Task], seconds: float, look: Callable[[], object] = lambda: None) -> Seen:
    """Watch for this long, and call `look` ten times a second. A step counts when its result reaches the model."""

    def counts() -> list[float]:
        machine = psutil.cpu_times()
        busy = sum(getattr(machine, kind, 0) for kind in ("user", "nice", "system", "irq", "softirq"))
        own = (sum(psutil.Process(pid).cpu_times()[:2]) for pid in subject.service.pids)
        return [sum(map(_steps, tasks)), busy, *own]

    began, before = time.monotonic(), counts()
    while (ended := time.monotonic()) < began + seconds:
        look()
        time.sleep(_LOOK_SECONDS)
    steps, cores, *each = ((late - early) / (ended - began) for early, late in zip(before, counts(), strict=True))
    if not steps:
        raise UserError(f"No session took a step in {seconds:g} s")
    # A reply that has no next request yet counts with the time so far, or the slowest would be left out.
    pairs = (pair for task in tasks for pair in zip(task.replied, [*task.asked[1:], time.monotonic()], strict=False))
    return Seen(steps, [asked - replied for replied, asked in pairs if asked > began], cores, max(each))


def _steps(task: Task) -> int:
    return len(task.outcomes)
