"""How the dashboard's pages slow down as the store fills, and as one session grows: real services, asked in turn."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from pathlib import Path

import httpx

from nightdesk.bench import filling, service
from nightdesk.bench.results import SAMPLES, Run, Table, compared, side_by_side

SESSIONS, TRIGGERS = 10_000, 100_000
STEPS, DIFF_LINES = 10_000, 20_000
_FEW_STEPS, _FEW_LINES = 60, 300  # which fit on one page
PAGES = (
    "/",
    "/sessions",
    "/sessions?show=failed",
    "/sessions/s1",
    "/triggers",
    "/triggers?show=dropped",
    "/triggers/t1",
    "/timeline",
    "/spend",
    "/mind",
    "/service",
)
_TARGET = 2


def measure(run: Run) -> list[Table]:
    return [_of_store(run), _of_session(run)]


def _of_store(run: Run) -> Table:
    """Time each page on an empty store and a full one. The empty one has one session, so that its pages exist."""
    folder, sessions, triggers = run.folder, run.scaled(SESSIONS), run.scaled(TRIGGERS)
    run.progress(f"Storing {triggers:,} triggers and {sessions:,} sessions")
    for name, counts in (("empty", (1, 1)), ("full", (sessions, triggers))):
        (folder / name).mkdir()
        with filling.opened(folder / name / "nightdesk.db") as tx:
            filling.add_work(tx, *counts, random.Random(1))
            filling.add_trajectory(tx, "s1", 21, random.Random(1))
            filling.skip_indexing(tx)
    rows = []
    with _signed_in(folder / "empty") as empty, _signed_in(folder / "full") as full:
        for page in PAGES:
            run.progress(f"Loading {page}")
            arms = {"empty": partial(_load, empty, page), "full": partial(_load, full, page)}
            times = side_by_side(run, arms)
            rows.append(compared(page, times["empty"], times["full"], _TARGET))
    title = f"Fetching a page's HTML, with {triggers:,} triggers and {sessions:,} sessions"
    return Table(title, ["Page", "Empty", "Full", "Ratio", "Target"], rows)


def _of_session(run: Run) -> Table:
    """Time a small session's pages and a large one's. A diff's first view also finds its pages, so each has its own."""
    steps, lines = run.scaled(STEPS, _FEW_STEPS), run.scaled(DIFF_LINES, _FEW_LINES)
    sessions, chance = 2 * (1 + run.repeats * run.scaled(SAMPLES, least=2)), random.Random(1)
    run.progress(f"Storing {steps:,} steps, and diffs of {lines:,} lines")
    (folder := run.folder / "sizes").mkdir()
    with filling.opened(folder / "nightdesk.db") as tx:
        filling.add_work(tx, sessions, sessions, chance, parked=0)
        filling.add_trajectory(tx, "s1", _FEW_STEPS | 1, chance)
        filling.add_trajectory(tx, "s2", steps | 1, chance)
        for number in range(1, sessions + 1):
            filling.add_diff(tx, number, _FEW_LINES if number % 2 else lines, chance)
        filling.skip_indexing(tx)
    unseen = (f"/sessions/s{number}/changes" for number in range(3, sessions + 1))  # small and large by turns
    diff, rows = f"Diff of {_FEW_LINES} and {lines:,} lines", []
    pairs = {
        f"{_FEW_STEPS} and {steps:,} steps": (repeat("/sessions/s1"), repeat("/sessions/s2")),
        diff: (repeat("/sessions/s1/changes"), repeat("/sessions/s2/changes")),
        f"{diff}, a later page": (repeat("/sessions/s1/changes"), repeat("/sessions/s2/changes?page=25")),
        f"{diff}, first view": (unseen, unseen),
    }
    with _signed_in(folder) as client:
        for name, (small, large) in pairs.items():
            arms = {"small": partial(_load_next, client, small), "large": partial(_load_next, client, large)}
            times = side_by_side(run, arms)
            rows.append(compared(name, times["small"], times["large"], _TARGET))
    return Table("Fetching the HTML of a session's pages", ["Session", "Small", "Large", "Ratio", "Target"], rows)


def _load_next(client: httpx.Client, pages: Iterator[str]) -> None:
    _load(client, next(pages))


def _load(client: httpx.Client, page: str) -> None:
    client.get(page).raise_for_status()


@contextmanager
def _signed_in(data: Path) -> Iterator[httpx.Client]:
    """Yield a member's signed-in client for a service that has no model, and so runs no command."""
    with service.running(data, {"sandbox__kind": "host"}) as running:
        token = running.http.post("/v1/people/member-1/token").json()
        with httpx.Client(base_url=running.http.base_url, trust_env=False, timeout=60) as client:
            client.post("/signin", data=token)
            yield client
