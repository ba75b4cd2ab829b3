"""Puts the HTTP app together, behind its guards."""

from importlib import import_module
from importlib.metadata import version
from pkgutil import walk_packages

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from sqlalchemy.exc import DBAPIError

from nightdesk.router.intake.pipeline import TooFastError
from nightdesk.router.web import api, health, hooks, invalid, mirrors, socket
from nightdesk.router.web.api import triggers
from nightdesk.router.web.api.grants import machines, peers
from nightdesk.router.web.dashboard import app as dashboard
from nightdesk.router.web.dashboard import login
from nightdesk.router.web.deps import Service
from nightdesk.router.web.guard import Guard, store_down
from nightdesk.router.web.mcp_server import route as mcp
from nightdesk.router.web.shares import Quotas
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import clean


def create_app(service: Service, connections: int) -> FastAPI:
    """Build the router's HTTP app. `connections` is the most connections that the process holds at once."""
    # FastAPI's own documentation pages load scripts from a CDN; /openapi.json does not.
    app = FastAPI(title="Nightdesk", version=version("nightdesk"), docs_url=None, redoc_url=None)
    app.state.service = service
    bearer = Depends(HTTPBearer(auto_error=False))  # describes to OpenAPI what Guard enforces
    found = walk_packages(api.__path__, f"{api.__name__}.")
    resources = [import_module(each.name) for each in found if not each.ispkg]
    resources.sort(key=lambda module: module is not triggers)  # routes are tried in turn, and these are the busiest
    for routes in (*(module.routes for module in resources), health.status_routes, login.api_routes):
        app.include_router(routes, prefix="/v1", dependencies=[bearer])
    app.include_router(health.routes)
    app.include_router(hooks.routes)
    dashboard.mount(app)
    app.include_router(machines.open_routes)
    app.include_router(peers.open_routes)
    app.include_router(socket.routes)
    app.include_router(mirrors.routes)
    app.router.routes.append(mcp.route)
    app.add_middleware(Guard, service=service, shares=Quotas(connections))
    app.exception_handler(RequestValidationError)(invalid.answer)
    app.exception_handler(DBAPIError)(store_down)
    app.exception_handler(UserError)(_conflict)
    app.exception_handler(TooFastError)(_too_fast)
    return app


async def _conflict(request: Request, error: UserError) -> JSONResponse:
    return JSONResponse({"detail": clean(str(error))}, 409)


async def _too_fast(request: Request, error: TooFastError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 429, {"Retry-After": "60"})
