"""How the dashboard's pages slow down as the store fills: two real services, asked in turn."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx

from nightdesk.bench import filling, service
from nightdesk.bench.results import Run, Table, compared, side_by_side

SESSIONS, TRIGGERS = 10_000, 100_000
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
    return [Table(title, ["Page", "Empty", "Full", "Ratio", "Target"], rows)]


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
