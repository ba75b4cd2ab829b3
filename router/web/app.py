"""Puts the HTTP app together, behind its guards."""

from importlib.metadata import version

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from sqlalchemy.exc import DBAPIError

from nightdesk.router.web import health, hooks, socket
from nightdesk.router.web.api import (
    approvals,
    control,
    events,
    history,
    machines,
    mcp,
    memories,
    messages,
    network,
    people,
    replay,
    sessions,
    skills,
    steering,
    thinkers,
    triggers,
)
from nightdesk.router.web.dashboard import app as dashboard
from nightdesk.router.web.dashboard import login
from nightdesk.router.web.deps import Service
from nightdesk.router.web.guard import Guard, store_down
from nightdesk.router.web.shares import Quotas
from nightdesk.shared.base.errors import UserError, describe_invalid
from nightdesk.shared.base.text import clean


def create_app(service: Service, connections: int) -> FastAPI:
    """Build the router's HTTP app. `connections` is the most connections that the process holds at once."""
    # FastAPI's own documentation pages load scripts from a CDN; /openapi.json does not.
    app = FastAPI(title="Nightdesk", version=version("nightdesk"), docs_url=None, redoc_url=None)
    app.state.service = service
    bearer = Depends(HTTPBearer(auto_error=False))  # describes to OpenAPI what Guard enforces
    resources = (
        triggers,
        messages,
        sessions,
        steering,
        approvals,
        mcp,
        machines,
        network,
        people,
        control,
        replay,
        skills,
        thinkers,
        events,
        memories,
        history,
    )
    for routes in (*(module.routes for module in resources), health.status_routes):
        app.include_router(routes, prefix="/v1", dependencies=[bearer])
    app.include_router(health.routes)
    app.include_router(hooks.routes)
    app.include_router(login.api_routes, prefix="/v1", dependencies=[bearer])
    dashboard.mount(app)
    app.include_router(machines.open_routes)
    app.include_router(socket.routes)
    app.add_middleware(Guard, service=service, shares=Quotas(connections))
    app.exception_handler(RequestValidationError)(_invalid)
    app.exception_handler(DBAPIError)(_store_down)
    app.exception_handler(UserError)(_conflict)
    return app


async def _invalid(request: Request, error: RequestValidationError) -> JSONResponse:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return JSONResponse({"detail": f"The body is not valid JSON: {first['ctx']['error']}"}, 400)
    if isinstance(error.body, bytes) and error.body:
        return JSONResponse({"detail": "The body must be JSON, sent with Content-Type: application/json"}, 415)
    errors = [item | {"loc": item["loc"][1:] or item["loc"]} for item in error.errors()]
    return JSONResponse({"detail": clean(describe_invalid(errors, "no such field"))}, 422)


async def _conflict(request: Request, error: UserError) -> JSONResponse:
    return JSONResponse({"detail": clean(str(error))}, 409)


async def _store_down(request: Request, error: DBAPIError) -> Response:
    return store_down(request, error)
