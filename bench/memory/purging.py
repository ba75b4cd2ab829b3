"""How long a running service's writes wait while `nightdesk purge` erases one sender in twenty."""

import itertools
import random
import time
from collections.abc import Callable

from nightdesk.bench import filling, service
from nightdesk.bench.results import Figure, Run, Table, compared, percentile
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.schema import Session

SESSIONS, TRIGGERS = 10_000, 100_000
_SENDERS = 20  # as `filling.add_work` has them
_WITH_STEPS = 19  # one session in so many, which spreads them over the senders
_PAUSE_SECONDS = 0.02
_INDEXING_SECONDS = 3600


def measure(run: Run) -> list[Table]:
    """Each repeat purges another sender while a client posts messages, and then posts as many with no purge."""
    sessions, triggers = run.scaled(SESSIONS, _SENDERS), run.scaled(TRIGGERS, _SENDERS)
    if run.repeats > _SENDERS:
        raise UserError(f"The part purge has {_SENDERS} senders, and so at most as many repeats")
    run.progress(f"Storing {triggers:,} triggers and {sessions:,} sessions")
    with filling.opened(run.folder / "nightdesk.db") as tx:
        filling.add_work(tx, sessions, triggers, chance := random.Random(1))
        for number in range(1, sessions + 1, _WITH_STEPS):
            filling.add_trajectory(tx, Session.ref_of(number), 21, chance)
    with service.running(run.folder, {"sandbox__kind": "host"}) as running:  # with no model, it runs no command
        run.progress("Indexing them")
        service.until(lambda: _is_indexed(running), "the search index", _INDEXING_SECONDS)
        numbers = itertools.count()
        found = run.repeated(lambda seed: _repeat(run, running, seed, lambda: _write(running, next(numbers))))

    def row(name: str, of: Callable[[list[float]], float]) -> list[str | Figure]:
        quiet = Figure([1000 * of(times) for times, _, _ in found], "ms")
        purging = Figure([1000 * of(times) for _, times, _ in found], "ms")
        return compared(name, quiet, purging, None)[:-1]

    rows = [row("Longest", max), row("p99", lambda times: percentile(times, 0.99))]
    rows += [row("Median", lambda times: percentile(times, 0.5))]
    rows += [["The whole purge", "", Figure([each[2] for each in found], "s"), ""]]
    title = f"The time of a write, with {triggers:,} triggers and {sessions:,} sessions"
    return [Table(title, ["Write", "No purge", "During a purge", "Ratio"], rows)]


def _is_indexed(running: service.Service) -> bool:
    return not running.http.get("/v1/search", params={"q": "nothing"}).raise_for_status().json()["indexing"]


def _write(running: service.Service, number: int) -> float:
    time.sleep(_PAUSE_SECONDS)
    body = {"thread": "talk", "text": f"Remark {number}", "sender": f"talker-{number % 100}", "addressed": False}
    started = time.perf_counter()
    running.http.post("/v1/triggers", json=body).raise_for_status()
    return time.perf_counter() - started


def _repeat(
    run: Run, running: service.Service, seed: int, write: Callable[[], float]
) -> tuple[list[float], list[float], float]:
    """Return the writes' times with no purge and during one, and how long that took."""
    run.progress(f"Purging, in repeat {seed}")
    command = [*service.NIGHTDESK, "purge", f"--person=member-{seed % _SENDERS}", "--yes", f"--data={running.data}"]
    command.append("--rewrite-later")  # the batches are what is measured
    log = run.folder / f"purge-{seed}"
    write()  # a process's first is slow
    purging, started = [], time.perf_counter()
    with service.process(command, {}, log) as purge:
        while purge.poll() is None:
            purging.append(write())
    seconds = time.perf_counter() - started
    if purge.returncode or "Erased" not in log.read_text():
        raise UserError(f"The purge failed. It said:\n{log.read_text()}")
    run.progress(f"Writing with no purge, in repeat {seed}")
    return [write() for _ in purging], purging, seconds
