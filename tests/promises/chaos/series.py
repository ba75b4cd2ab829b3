"""Several seeds, each in a process and on servers of its own. They can overlap, since a run mostly waits."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ONE_SEED = [sys.executable, "-m", "tests.promises.chaos"]
_LOST = ("triggers never acknowledged", "acknowledged triggers lost", "tasks unanswered")


def run(seeds, at_once, options):
    """Print a line for each seed as it ends, and one for them all. Return whether every promise held."""
    folder, began = Path(tempfile.mkdtemp(prefix="nightdesk-seeds-")), time.monotonic()
    print(f"Each seed's progress is in {folder}", flush=True)
    waiting, running, results, held = list(seeds), {}, [], 0
    try:
        while waiting or running:
            if waiting and len(running) < at_once:
                seed = waiting.pop(0)
                command = [*ONE_SEED, "--seed", str(seed), "--summary", folder / f"{seed}.json", *options]
                with (folder / f"{seed}.txt").open("w") as output:
                    # In a session of its own, so that Ctrl-C reaches it once, from here, and it can clean up.
                    running[seed] = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
            time.sleep(0.2)
            for seed in [seed for seed, process in running.items() if process.poll() is not None]:
                status, summary = running.pop(seed).returncode, folder / f"{seed}.json"
                if not summary.exists():
                    print(f"Seed {seed}: NO RESULT. See {folder}/{seed}.txt", flush=True)
                    continue
                results.append(result := json.loads(summary.read_text()))
                held += (passed := result["held"] and status == 0)
                print(
                    f"Seed {seed}: {'held' if passed else f'BROKEN. See {folder}/{seed}.txt'}; {_line([result])}",
                    flush=True,
                )
    finally:
        for process in running.values():
            process.terminate()
        for process in running.values():
            process.wait()
    print(f"{held} of {len(seeds)} seeds held, in {(time.monotonic() - began) / 60:.0f} minutes; {_line(results)}")
    if held == len(seeds) and "--keep" not in options:
        shutil.rmtree(folder)
    return held == len(seeds)


def _line(results):
    faults, counts = (sum((Counter(result[part]) for result in results), Counter()) for part in ("faults", "counts"))
    unknown = counts["answers of 'outcome unknown'"]
    return (
        f"{counts['tasks']} tasks: {counts['real answers']} answered, {unknown} unknown, "
        f"{counts['failure notices']} failed, {sum(counts[name] for name in _LOST)} lost, "
        f"{counts['commands started twice']} run twice; "
        f"{faults.total()} faults, {sum(result['amid_work'] for result in results)} with tasks open: "
        + ", ".join(f"{name} {count}" for name, count in sorted(faults.items()))
    )
