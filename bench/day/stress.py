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
    repeats = run.repeated(lambda seed: {rate: _play(run, rate, seed) for rate in (0, RATE)})
    rows: list[Row] = [
        [f"{rate:,}", *(Figure([of(repeat[rate]) for repeat in repeats]) for of in _MEASURES.values())]
        for rate in (0, RATE)
    ]
    title = f"Router stress: {SECONDS * run.scale:g} s of overheard talk in {workload.ROOMS} rooms"
    note = (
        f"Undecided is what is pending when the flood ends, and the backlog is the part that is over {LATE_SECONDS} s "
        "old. A wait is a direct request's, in seconds, until its answer is received."
    )
    slower = [[a / b for a, b in zip(repeat[RATE].waits, repeat[0].waits, strict=True)] for repeat in repeats]
    targets = {
        "Backlog": (Figure([repeat[RATE].backlog for repeat in repeats]), 0),
        "p50 of each request's wait over its wait in the quiet": (Figure([percentile(s, 0.5) for s in slower]), TARGET),
        "p95 of the same": (Figure([percentile(s, 0.95) for s in slower]), TARGET),
    }
    verdicts: list[Row] = [[name, found, verdict(found, most)] for name, (found, most) in targets.items()]
    return [
        Table(title, ["Overheard a minute", *_MEASURES], rows, note),
        Table(f"At {RATE:,} overheard triggers a minute", ["Measure", "Found", "Target"], verdicts),
    ]


def _play(run: Run, rate: int, seed: int) -> _Played:
    run.progress(name := f"Repeat {seed}, {rate:,} overheard a minute")
    seconds = SECONDS * run.scale
    lines = workload.flood(seed, round(rate * seconds / 60), seconds)
    asking, provider = [line for line in lines if line.asks], Provider(scripts.Team(lines, 1), 1)
    with ScriptedModel(provider, keep=False, sift=provider) as model, stage.chat() as (webhook, messages):
        settings = {**stage.scaled(model.url, 1), "outbox__webhook_url": webhook}
        with stage.serving(run.folder / f"{seed}-{rate}", settings) as running:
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
