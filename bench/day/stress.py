"""The part `stress`: one space's Router under a rising flood of triggers."""

import time
from collections.abc import Sequence

from nightdesk.bench import service
from nightdesk.bench.day import scripts, stage, workload
from nightdesk.bench.day.provider import Charge, Provider, sleep_until
from nightdesk.bench.model import ScriptedModel
from nightdesk.bench.results import Figure, Row, Run, Table, percentile

# Triggers a minute: the speed of time, and simulated seconds. Sped up, a high rate would measure only the processor.
RATES = {1: (10, 180), 40: (10, 90), 400: (1, 12), 4000: (1, 24)}
_UNITS = {"Per request": "s", "Per decision": "s", "Wait p95": "s"}


def measure(run: Run) -> list[Table]:
    repeats = run.repeated(lambda seed: [_flood(run, rate, seed) for rate in RATES])
    columns = list(repeats[0][0])
    rows: list[Row] = [
        [f"{rate:,}", *(Figure([repeat[n][name] for repeat in repeats], _UNITS.get(name, "")) for name in columns)]
        for n, rate in enumerate(RATES)
    ]
    note = "Times are simulated. The backlog is what is undecided when the flood ends; the rest is of what was decided."
    return [Table("Router stress", ["Triggers a minute", *columns], rows, note)]


def _flood(run: Run, rate: int, seed: int) -> dict[str, float]:
    run.progress(name := f"Repeat {seed}, {rate:,} triggers a minute")
    speed, seconds = RATES[rate][0], RATES[rate][1] * run.scale
    lines = workload.flood(seed, max(1, round(rate * seconds / 60)), seconds)
    provider = Provider(scripts.Team(lines, speed), speed)
    with (
        ScriptedModel(provider) as model,
        stage.serving(run.folder / f"{seed}-{rate}", stage.scaled(model.url, speed)) as running,
    ):
        stage.post(running, {"thread": "warm-up", "text": "Thanks, Nightdesk."})
        service.until(lambda: not stage.status(running)["pending_triggers"], "the Router's first decision")
        provider.charges.clear()
        start = time.monotonic()
        timed = [(start + line.at / speed, line.trigger) for line in lines]
        ids = stage.post_on_time(running, timed, lambda sent: run.progress(f"{name}: {sent} sent"))
        sleep_until(start + seconds / speed)
        backlog, took = stage.status(running)["pending_triggers"], (time.monotonic() - start) * speed
        service.until(lambda: provider.charges, "a decision")
        begun = [charge for charge in provider.charges if charge.role == "router"]
    calls = [call for call in begun if call.at + call.seconds <= start * speed + took] or begun[:1]
    due = {trigger: start * speed + line.at for trigger, line in zip(ids, lines, strict=True)}
    flow = {"Stored a minute": 60 * len(ids) / took, "Decided a minute": 60 * (len(ids) - backlog) / took}
    return flow | _batches(calls, due) | {"Backlog": backlog}


def _batches(calls: Sequence[Charge], due: dict[str, float]) -> dict[str, float]:
    waits = [call.at + call.seconds - due[trigger] for call in calls for trigger in call.triggers]
    busy = sum(call.seconds for call in calls)
    return {
        "Batch size": len(waits) / len(calls),
        "Per request": busy / len(calls),
        "Per decision": busy / len(waits),
        "Wait p95": percentile(waits, 0.95),
    }
