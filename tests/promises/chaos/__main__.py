"""`make chaos`. See docs/explanation/results.md."""

import dataclasses
import json
import math
import random
import re
import shutil
import signal
import tempfile
import time
from pathlib import Path

import click

from tests.promises.chaos import plan, series
from tests.promises.chaos.run import Run
from tests.promises.chaos.tally import tally


def seed_range(context, parameter, text):
    if text and not ((ends := re.fullmatch(r"(\d+)-(\d+)", text)) and int(ends[1]) <= int(ends[2])):
        raise click.BadParameter("give the first and the last, as in 1-10")
    return text and range(int(ends[1]), int(ends[2]) + 1)


@click.command(context_settings={"show_default": True})
@click.option("--seed", type=int, default=lambda: random.randrange(10**6), show_default="random")
@click.option("--seeds", callback=seed_range, metavar="FIRST-LAST", help="Run each of these, and print a line for it.")
@click.option("--at-once", type=click.IntRange(1), default=5, help="How many of --seeds run at the same time.")
@click.option("--tasks", type=click.IntRange(1), default=200, help="For each seed.")
@click.option("--faults", type=click.IntRange(1), default=200, help="For each seed.")
@click.option("--minutes", type=click.FloatRange(0), help="Begin no round after this long, and count what was played.")
@click.option("--small", is_flag=True, help="One router and one worker, and not two of each.")
@click.option("--keep", is_flag=True, help="Keep the log and the evidence of a run that passes.")
@click.option("--summary", type=click.Path(path_type=Path), hidden=True)
def main(seed, seeds, at_once, tasks, faults, minutes, small, keep, summary):
    """Send tasks to a cluster whose parts are killed, frozen and cut off. Exits with 1 if a promise breaks."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    size = f"--tasks {tasks} --faults {faults}{' --small' if small else ''}"
    if seeds:
        more = [*(["--keep"] if keep else []), *([] if minutes is None else [f"--minutes={minutes}"])]
        raise SystemExit(0 if series.run(seeds, at_once, [*size.split(), *more]) else 1)
    options = f"--seed {seed} {size}"
    replay, targets = f'To replay: make chaos ARGS="{options}"', plan.SMALL if small else plan.TARGETS
    folder, began = Path(tempfile.mkdtemp(prefix="nightdesk-chaos-")), time.monotonic()
    print(f"{replay}\nThe service's log is {folder}/data.log", flush=True)
    run = Run(folder, plan.rounds(seed, tasks, faults, targets), targets)
    evidence = run.perform(math.inf if minutes is None else began + minutes * 60)
    print(f"\nSeed {seed}, {time.monotonic() - began:.0f} s, sandbox: {run.sandbox}")
    totals = {"in all": run.inflicted.total(), "while tasks were open": run.amid_work}
    show("Faults", dict(sorted(run.inflicted.items())) | totals)
    show("Client", {"tasks sent again": len(run.client.retried), "found already stored": len(run.client.duplicates)})
    counts, offences = tally(evidence)
    held = judge(counts, offences)
    if summary:
        broken = {name: len(offenders) for name, offenders in offences.items()}
        summary.write_text(
            json.dumps({"faults": run.inflicted, "amid_work": run.amid_work, "counts": counts | broken, "held": held})
        )
    if held and not keep:
        shutil.rmtree(folder)
    else:
        (folder / "evidence.json").write_text(json.dumps(dataclasses.asdict(evidence), indent=1))
        print(f"The log and the evidence are in {folder}")
    print(replay)
    raise SystemExit(0 if held else 1)


def judge(counts, offences):
    show("Counts", counts)
    show("Must be zero", {name: len(offenders) for name, offenders in offences.items()})
    broken = [f"BROKEN: {name}: {', '.join(offenders[:20])}" for name, offenders in offences.items() if offenders]
    print("", *broken or ["Every promise held."], sep="\n")
    return not broken


def show(title, counts):
    print(f"\n{title}", *(f"{count:7}  {name}" for name, count in counts.items()), sep="\n")


if __name__ == "__main__":
    main(prog_name="python -m tests.promises.chaos")
