"""The dashboard's login: signing in by link or token, and signing out."""

from typing import Annotated

from fastapi import APIRouter, Form, HTTPException, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, Field

from nightdesk.router.access import sign_in
from nightdesk.router.access.tokens import digest
from nightdesk.router.web.dashboard.render import HEADERS, html
from nightdesk.router.web.deps import Acting, Served, Service, bearer
from nightdesk.shared.base.text import clean

PATH = "/signin"

routes = APIRouter(include_in_schema=False)
api_routes = APIRouter(tags=["dashboard"])


class Link(BaseModel):
    path: str = Field(description="Signs one browser in to the dashboard, as the caller")
    url: str | None = Field(description="The same, at the service's public_url")
    seconds: int


def link_path(code: str) -> str:
    return f"{PATH}?code={code}"


@api_routes.post("/links", status_code=201)
async def make_link(request: Request, service: Served, person: Acting) -> Link:
    """Make a one-time link that signs a browser in to the dashboard."""
    if not (token := bearer(request)):
        raise HTTPException(403, "A link needs a token. A browser that is signed in can't sign another in")
    path = link_path(await service.store.write(sign_in.issue, "link", digest(token), person))
    public = service.settings.public_url
    return Link(path=path, url=f"{str(public).rstrip('/')}{path}" if public else None, seconds=sign_in.SECONDS["link"])


@api_routes.post("/signout", status_code=204)
async def sign_out(request: Request, response: Response, service: Served) -> None:
    """End this browser's sign-in to the dashboard."""
    await service.store.write(sign_in.end, request.cookies.get(sign_in.cookie_name(request), ""))
    response.delete_cookie(sign_in.cookie_name(request))


@routes.get(PATH)
async def by_link(request: Request, service: Served, code: str | None = None) -> Response:
    if code is None:
        return html("signin", problem=None)
    cookie = await service.store.write(sign_in.with_link, clean(code))
    return _enter(request, service, cookie, "That link has been used, or is over an hour old.")


@routes.post(PATH)
async def by_token(request: Request, service: Served, token: Annotated[str, Form()] = "") -> Response:
    if request.headers.get("sec-fetch-site", "same-origin") not in ("same-origin", "none"):
        return html("signin", 403, problem="That form was sent by another site.")
    cookie = await service.store.write(sign_in.with_token, clean(token), service.api_token)
    return _enter(request, service, cookie, "That token is wrong, or has been revoked.")


def _enter(request: Request, service: Service, cookie: str | None, problem: str) -> Response:
    if cookie is None:
        return html("signin", 401, problem=problem)
    public = service.settings.public_url  # behind a TLS proxy, the request itself is plain
    secure = request.url.scheme == "https" or bool(
        public and (public.scheme, public.host) == ("https", request.url.hostname)
    )
    response = RedirectResponse("/", 303, HEADERS)
    name, age = sign_in.cookie_name(request), sign_in.SECONDS["cookie"]
    response.set_cookie(name, cookie, age, secure=secure, httponly=True, samesite="lax")
    return response
