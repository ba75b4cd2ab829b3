"""The pages' routes. Each page is read and rendered in one snapshot, through its visitor's space filter."""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from urllib.parse import unquote

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.staticfiles import StaticFiles

from nightdesk.router.access import sign_in
from nightdesk.router.web.dashboard import login, sign_on, standings
from nightdesk.router.web.dashboard.chat import audience
from nightdesk.router.web.dashboard.pages import (
    audit,
    changes,
    home,
    mind,
    session,
    session_list,
    spend,
    timeline,
    triggers,
)
from nightdesk.router.web.dashboard.pages import service as service_page
from nightdesk.router.web.dashboard.render import html
from nightdesk.router.web.dashboard.visit import Values, Visit
from nightdesk.router.web.deps import served
from nightdesk.router.web.health import problems_of
from nightdesk.shared.base.text import clean
from nightdesk.shared.db.database import Tx

Page = Callable[[Tx, Visit], Values]

PAGES: dict[str, tuple[str, Page]] = {
    "/": ("home", home.load),
    "/sessions": ("sessions", session_list.load),
    "/sessions/{id}": ("session", session.load),
    "/sessions/{id}/changes": ("changes", changes.load),
    "/triggers": ("triggers", triggers.load_all),
    "/triggers/{id}": ("trigger", triggers.load),
    "/timeline": ("timeline", timeline.load),
    "/spend": ("spend", spend.load),
    "/mind": ("mind", mind.load),
    "/service": ("service", service_page.load),
    "/audit": ("audit", audit.load),
}


def mount(app: FastAPI) -> None:
    app.include_router(login.routes)
    app.include_router(sign_on.routes)
    app.mount("/static", StaticFiles(directory=str(files(__package__) / "static")))
    for path, (template, load) in PAGES.items():
        app.add_route(path, _endpoint(template, load), include_in_schema=False)


def _endpoint(template: str, load: Page) -> Callable[[Request], Awaitable[Response]]:
    def render(tx: Tx, visit: Visit) -> Response:
        problems = problems_of(tx, visit.service, detailed=visit.service.caller.is_operator)
        frame = {"visitor": visit.visitor, "now": tx.now, "page": template, "problems": problems}
        frame |= standings.for_templates(tx) | {"readers": partial(audience.readers, tx, visit.visitor)}
        try:
            return html(template, 200, **frame, **load(tx, visit))
        except HTTPException as error:
            return html("error", error.status_code, **frame, problem=error.detail, forbidden=error.status_code == 403)

    async def endpoint(request: Request) -> Response:
        if not (visitor := request.scope.get("visitor")):
            return login.ask_to_sign_in(request)
        service = await served(request)
        asked = {name: clean(value) for name, value in {**request.query_params, **request.path_params}.items()}
        cookie = f"{sign_in.cookie_name(request)}-chat"
        last_chat = clean(unquote(request.cookies.get(cookie, "")))
        return await service.store.read(render, Visit(service, visitor, asked, cookie, last_chat))

    return endpoint
