"""The dashboard's login: signing in by link or token, and signing out."""

import re
from typing import Annotated
from urllib.parse import unquote, urlencode

from fastapi import APIRouter, Form, HTTPException, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, Field

from nightdesk.router.access import sign_in
from nightdesk.router.access.tokens import digest
from nightdesk.router.web.dashboard.render import HEADERS, html
from nightdesk.router.web.deps import Acting, Served, Service, bearer
from nightdesk.shared.base.text import clean

PATH = "/signin"
SSO_PATH = f"{PATH}/sso"
_LONGEST_PAGE = 2000

routes = APIRouter(include_in_schema=False)
api_routes = APIRouter(tags=["dashboard"])


class Link(BaseModel):
    path: str = Field(description="Signs one browser in to the dashboard, as the caller")
    url: str | None = Field(description="The same, at the service's public_url")
    seconds: int


def link_path(code: str) -> str:
    return f"{PATH}?code={code}"


def own_page(address: str) -> str:
    """Return the address if it is a path on this site, and else Home's. Browsers read a backslash as a slash."""
    parts = unquote(address.partition("?")[0]).rstrip("/").split("/")[1:]
    is_plain = re.fullmatch(r"/(?!/)[!-\[\]-~]*", address) and not {"", ".", "..", PATH[1:]} & {*parts}
    return address if is_plain and len(address) <= _LONGEST_PAGE else "/"


def ask_to_sign_in(request: Request) -> Response:
    path, query = (request.scope[name].decode("latin-1") for name in ("raw_path", "query_string"))
    page = f"{path}?{query}".removesuffix("?").replace("\\", "%5C")
    return RedirectResponse(_returning_to(page, PATH), 303, HEADERS)


def _returning_to(page: str, path: str) -> str:
    return path if own_page(page) == "/" else f"{path}?{urlencode({'next': page})}"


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
async def by_link(request: Request, service: Served, code: str | None = None, next: str = "/") -> Response:
    if code is None:
        return form(service, next)
    if cookie := await service.store.write(sign_in.with_link, clean(code), service.api_token):
        return enter(request, service, cookie, next)
    return form(service, next, 401, "That link has been used, or is over an hour old.")


@routes.post(PATH)
async def by_token(
    request: Request, service: Served, token: Annotated[str, Form()] = "", next: Annotated[str, Form()] = "/"
) -> Response:
    if request.headers.get("sec-fetch-site", "same-origin") not in ("same-origin", "none"):
        return form(service, "/", 403, "That form was sent by another site.")
    if cookie := await service.store.write(sign_in.with_token, clean(token), service.api_token):
        return enter(request, service, cookie, next)
    return form(service, next, 401, "That token is wrong, or has been revoked.")


def form(service: Service, page: str, status: int = 200, problem: str | None = None) -> Response:
    """Return the sign-in page. Single sign-on begins at `public_url`, since its cookie has to be there at the end."""
    settings = service.settings
    sso_url = _returning_to(page, str(settings.public_url).rstrip("/") + SSO_PATH) if settings.sso.issuer else None
    return html("signin", status, problem=problem, next=own_page(page), sso_url=sso_url, label=settings.sso.label)


def enter(request: Request, service: Service, cookie: str, page: str) -> Response:
    response = RedirectResponse(own_page(page), 303, HEADERS)
    set_cookie(request, service, response, sign_in.cookie_name(request), cookie, sign_in.SECONDS["cookie"])
    return response


def set_cookie(
    request: Request, service: Service, response: Response, name: str, value: str, seconds: int, path: str = "/"
) -> None:
    public = service.settings.public_url  # behind a TLS proxy, the request itself is plain
    secure = request.url.scheme == "https" or bool(
        public and (public.scheme, public.host) == ("https", request.url.hostname)
    )
    response.set_cookie(name, value, seconds, path=path, secure=secure, httponly=True, samesite="lax")
