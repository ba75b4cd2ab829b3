"""`make chaos`. See docs/explanation/results.md."""

import dataclasses
import json
import math
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

import click

from tests.promises.chaos import plan
from tests.promises.chaos.run import Run
from tests.promises.chaos.tally import tally


@click.command(context_settings={"show_default": True})
@click.option("--seed", type=int, default=lambda: random.randrange(10**6), show_default="random")
@click.option("--tasks", type=click.IntRange(1), default=500)
@click.option("--faults", type=click.IntRange(1), default=220)
@click.option("--minutes", type=click.FloatRange(0), help="Begin no round after this long, and count what was played.")
@click.option("--small", is_flag=True, help="One router and one worker, and not two of each.")
@click.option("--keep", is_flag=True, help="Keep the log and the evidence of a run that passes.")
def main(seed, tasks, faults, minutes, small, keep):
    """Send tasks to a cluster whose processes are killed and frozen at random. Exits with 1 if a promise breaks."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options = f"--seed {seed} --tasks {tasks} --faults {faults}{' --small' if small else ''}"
    replay, targets = f'To replay: make chaos ARGS="{options}"', plan.SMALL if small else plan.TARGETS
    folder, began = Path(tempfile.mkdtemp(prefix="nightdesk-chaos-")), time.monotonic()
    print(f"{replay}\nThe service's log is {folder}/data.log", flush=True)
    run = Run(folder, plan.rounds(seed, tasks, faults, targets), targets)
    evidence = run.perform(math.inf if minutes is None else began + minutes * 60)
    print(f"\nSeed {seed}, {time.monotonic() - began:.0f} s, sandbox: {run.sandbox}")
    totals = {"in all": run.inflicted.total(), "while tasks were open": run.amid_work}
    show("Faults", dict(sorted(run.inflicted.items())) | totals)
    show("Client", {"tasks sent again": len(run.client.retried), "found already stored": len(run.client.duplicates)})
    held = judge(evidence)
    if held and not keep:
        shutil.rmtree(folder)
    else:
        (folder / "evidence.json").write_text(json.dumps(dataclasses.asdict(evidence), indent=1))
        print(f"The log and the evidence are in {folder}")
    print(replay)
    raise SystemExit(0 if held else 1)


def judge(evidence):
    counts, offences = tally(evidence)
    show("Counts", counts)
    show("Must be zero", {name: len(offenders) for name, offenders in offences.items()})
    broken = [f"BROKEN: {name}: {', '.join(offenders[:20])}" for name, offenders in offences.items() if offenders]
    print("", *broken or ["Every promise held."], sep="\n")
    return not broken


def show(title, counts):
    print(f"\n{title}", *(f"{count:7}  {name}" for name, count in counts.items()), sep="\n")


if __name__ == "__main__":
    main(prog_name="python -m tests.chaos")
