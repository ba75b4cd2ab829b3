"""How soon a session can run a real project's tests: the first, which waits for the setup, and the next."""

import os
import re
import shlex
import time
from functools import partial
from pathlib import Path

from nightdesk.bench import service
from nightdesk.bench.exchange import call
from nightdesk.bench.overhead import stage as staging
from nightdesk.bench.results import Figure, Run, Table, compared
from nightdesk.shared.base.errors import UserError

_TARGET = 0.1
_PATIENCE_SECONDS = 1800


def measure(run: Run, project: Path, test: str, sandboxes: tuple[str, ...]) -> list[Table]:
    """Time each from its request to the start of its tests. Each repeat has a new service, and so a new setup."""
    rows, loads = [], []

    def play(sandbox: str, seed: int) -> list[float]:
        command = (*service.NIGHTDESK, "up", f"--workspace={project}")
        with staging.opened() as stage:
            settings = {**stage.settings, "sandbox__kind": sandbox}
            with service.running(run.folder / f"{sandbox}-{seed}", settings, command) as running:
                _send(service.ready(running), warming := stage.task())  # or the first would pay for imports too
                warming.heard()
                waits = []
                for which in ("first", "second"):
                    run.progress(f"{sandbox}: the {which} session of repeat {seed}")
                    waits.append(_wait_for_tests(running, stage, test))
                    loads.append(os.getloadavg()[0])
                return waits

    for sandbox in sandboxes or ("bubblewrap",):
        found = run.repeated(partial(play, sandbox))
        first, second = (Figure([waits[which] for waits in found], "s") for which in (0, 1))
        rows.append(compared(sandbox, first, second, _TARGET))
    title = f"From a request to the start of its tests, in {project.name}"
    note = f"The load average was {min(loads):.1f} to {max(loads):.1f}, on {os.cpu_count()} cores."
    return [Table(title, ["Sandbox", "First session", "Second session", "Ratio", "Target"], rows, note)]


def _wait_for_tests(running: service.Service, stage: staging.Stage, test: str) -> float:
    """Return the seconds until a new session's tests start. They must pass, so that a broken copy can't count."""
    tests = f"(set -o pipefail; bash -c {shlex.quote(test)} 2>&1 | tail -n 20)"
    task = stage.task([call("bash", command=f"began=$(date +%s.%N); {tests} && echo passed-from-$began")])
    sent = _send(running, task)
    task.heard(_PATIENCE_SECONDS)
    if not (began := re.search(r"passed-from-([0-9.]+)", output := "\n".join(task.results))):
        raise UserError(f"The tests did not pass in {task.name}:\n{output[-4000:]}")
    return float(began[1]) - sent


def _send(running: service.Service, task: staging.Task) -> float:
    sent = time.time()
    running.http.post(
        "/v1/triggers", json={"thread": task.name, "text": task.name, "addressed": True}
    ).raise_for_status()
    return sent
