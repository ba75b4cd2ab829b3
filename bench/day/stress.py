"""The part `stress`: the same direct requests to one space's Router, in a quiet service and in a flood of talk.

It runs in real time. Sped up, a flood would measure only the processor.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from nightdesk.bench import service
from nightdesk.bench.day import scripts, stage, workload
from nightdesk.bench.day.provider import Charge, Provider, sleep_until
from nightdesk.bench.model import ScriptedModel
from nightdesk.bench.results import Figure, Row, Run, Table, percentile, verdict

RATE = 4000  # overheard triggers a minute
SECONDS = 120
LATE_SECONDS = 10  # talk waits 3 s for its batch, and then for up to two calls
TARGET = 1.5
# What the sift flags is the Router's work. In the day's overheard talk, these are the shares of problems and of facts.
FLOODS = {"1 in 30 flagged": 30, "1 in 6 flagged": 6}
_QUIET = "None"


@dataclass(frozen=True)
class _Played:
    stored: float  # overheard triggers a minute
    undecided: int
    backlog: int
    waits: list[float]  # of the direct requests, in their order
    charges: list[Charge]

    def calls(self, role: str) -> int:
        return sum(charge.role == role for charge in self.charges)


_MEASURES: dict[str, Callable[[_Played], float]] = {
    "Stored a minute": lambda played: played.stored,
    "Undecided": lambda played: played.undecided,
    "Backlog": lambda played: played.backlog,
    "Wait p50": lambda played: percentile(played.waits, 0.5),
    "Wait p95": lambda played: percentile(played.waits, 0.95),
    "Sift calls": lambda played: played.calls("sift"),
    "Router calls": lambda played: played.calls("router"),
    "Router decisions": lambda played: sum(len(charge.triggers) for charge in played.charges),
    "USD": lambda played: sum(charge.usd for charge in played.charges),
}


def measure(run: Run) -> list[Table]:
    repeats = run.repeated(lambda seed: {name: _play(run, name, seed) for name in (_QUIET, *FLOODS)})
    rows: list[Row] = [
        [name, *(Figure([of(repeat[name]) for repeat in repeats]) for of in _MEASURES.values())] for name in repeats[0]
    ]
    title = (
        f"Router stress: {RATE:,} overheard triggers a minute in {workload.ROOMS} rooms, for {SECONDS * run.scale:g} s"
    )
    note = (
        f"Undecided is what is pending when the flood ends, and the backlog is the part that is over {LATE_SECONDS} s "
        "old. A wait is a direct request's, in seconds, until its answer is received."
    )
    verdicts: list[Row] = []
    for name in FLOODS:
        slower = [[a / b for a, b in zip(each[name].waits, each[_QUIET].waits, strict=True)] for each in repeats]
        backlog = Figure([repeat[name].backlog for repeat in repeats])
        verdicts.append([f"{name}: backlog", backlog, verdict(backlog, 0)])
        for label, share in (("p50", 0.5), ("p95", 0.95)):
            found = Figure([percentile(ratios, share) for ratios in slower])
            verdicts.append([f"{name}: {label} of each wait over its own in the quiet", found, verdict(found, TARGET)])
    return [
        Table(title, ["Talk", *_MEASURES], rows, note),
        Table("Under the flood", ["Measure", "Found", "Target"], verdicts),
    ]


def _play(run: Run, talk: str, seed: int) -> _Played:
    run.progress(name := f"Repeat {seed}, {talk}")
    seconds = SECONDS * run.scale
    count = round(RATE * seconds / 60) if talk in FLOODS else 0
    lines = workload.flood(seed, count, seconds, FLOODS.get(talk, 1))
    asking, provider = [line for line in lines if line.asks], Provider(scripts.Team(lines, 1), 1)
    with ScriptedModel(provider, keep=False, sift=provider) as model, stage.chat() as (webhook, messages):
        settings = {**stage.scaled(model.url, 1), "outbox__webhook_url": webhook}
        with stage.serving(run.folder / f"{seed}-{FLOODS.get(talk, 0)}", settings) as running:
            stage.post(running, asking[0].trigger | {"thread": "warm-up"})
            service.until(lambda: messages, "the Router's first answer")
            messages.clear()
            provider.charges.clear()
            start = time.monotonic()
            timed = [(start + line.at, line.trigger) for line in lines]
            ids = stage.post_on_time(running, timed, lambda sent: run.progress(f"{name}: {sent} sent"))
            sleep_until(start + seconds)
            took, pending = time.monotonic() - start, stage.pending(running)
            service.until(lambda: len(messages) >= len(asking), "an answer to each direct request")
    # From when each was due, so that a service which is slow to store them has a backlog too.
    late = [ref for ref, line in zip(ids, lines, strict=True) if ref in pending and line.at < took - LATE_SECONDS]
    received = {message["thread"]: message["received"] - start for message in messages.values()}
    waits = [received[line.thread] - line.at for line in asking]
    return _Played(60 * (len(lines) - len(asking)) / took, len(pending), len(late), waits, provider.charges)
