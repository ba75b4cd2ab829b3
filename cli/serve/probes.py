"""The HTTP app of a worker or watchdog process: health and metrics, and nothing else."""

from collections.abc import Callable
from pathlib import Path
from typing import get_args

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from nightdesk.cli import folder
from nightdesk.router.web import health
from nightdesk.shared.base import metrics
from nightdesk.shared.base.broker import Broker, Queue
from nightdesk.shared.db.database import Store
from nightdesk.shared.db.schema import MessageState, SessionState, TriggerState
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.settings.roles import Role


def create_app(
    store: Store, broker: Broker, model_problem: Callable[[], str | None], settings: Settings, data: Path
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.get("/healthz")(health.healthz)

    @app.get("/readyz")
    async def readyz() -> Response:
        problems = health.own_problems(broker, model_problem)
        if await health.probe(store, lambda tx: tx.now) is None:
            problems.append(health.NO_DATABASE)
        return JSONResponse({"ready": not problems, "problems": problems}, 503 if problems else 200)

    @app.get("/metrics")
    def metrics(request: Request) -> Response:
        # A router that shares this folder may write its token there only after this process has started.
        token = settings.api_token.get_secret_value() if settings.api_token else folder.read(data, folder.TOKEN)
        health.admit_scraper(request, token, settings)
        return Response(generate_latest(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


def start_series() -> None:
    """Create every series at zero. Rates and alerts miss the first event of a series that did not exist before."""
    for role in get_args(Role):
        for metric in (metrics.COST, metrics.CALL_SECONDS):
            metric.labels(role)
        for kind in ("input", "cached", "output"):
            metrics.TOKENS.labels(role, kind)
        for result in ("ok", "unavailable", "refused", "declined", "too_long", "rejected"):
            metrics.CALLS.labels(role, result)
    for queue in get_args(Queue):
        metrics.RECOVERIES.labels(queue)
        metrics.TURNS.labels(queue)
    for outcome in ("done", "failed", "stopped"):
        metrics.TASK.labels(outcome)
    for kind, states in (("trigger", TriggerState), ("session", SessionState), ("message", MessageState)):
        for state in get_args(states):
            metrics.ENTERED.labels(kind, state)
    for state in ("progressing", "stuck", "drifting"):
        metrics.VERDICTS.labels(state)
    for action in ("nudged", "reported", "stopped"):
        metrics.ACTIONS.labels(action)
