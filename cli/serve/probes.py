"""The HTTP app of a worker or watchdog process: health and metrics, and nothing else."""

from collections.abc import Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from nightdesk.cli import folder
from nightdesk.router.web import health
from nightdesk.shared.base.broker import Broker
from nightdesk.shared.db.database import Store
from nightdesk.shared.settings.main import Settings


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
