"""Single sign-on in the browser: the way to the provider, and the way back."""

import logging
import secrets
import time

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import ValidationError

from nightdesk.router.access.sso import accounts, claims, provider
from nightdesk.router.access.sso.provider import Attempt, ProviderError
from nightdesk.router.access.tokens import digest
from nightdesk.router.web.dashboard import login
from nightdesk.router.web.dashboard.render import HEADERS
from nightdesk.router.web.deps import Served, Service
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import clean, headline
from nightdesk.shared.domain.history import audit

log = logging.getLogger(__name__)

_ATTEMPT_SECONDS = 600
_NOT_SET_UP = "Single sign-on is not set up."
_STALE = "That sign-in was not begun in this browser, or was begun over ten minutes ago. Try again."

routes = APIRouter(include_in_schema=False)


@routes.get(login.SSO_PATH)
async def leave(request: Request, service: Served, next: str = "/") -> Response:
    if not service.settings.sso.issuer:
        return login.form(service, next, 404, _NOT_SET_UP)
    attempt = Attempt(next=login.own_page(next), expires_at=time.time() + _ATTEMPT_SECONDS)
    try:
        url = await (await provider.discover(service.settings)).authorization_url(attempt)
    except ProviderError as error:
        return _failed(service, next, error)
    response, sealed = RedirectResponse(url, 303, HEADERS), service.vault.seal(attempt.model_dump_json())
    name, path = _cookie_name(attempt.state), provider.CALLBACK_PATH
    login.set_cookie(request, service, response, name, sealed, _ATTEMPT_SECONDS, path)
    return response


@routes.get(provider.CALLBACK_PATH)
async def come_back(request: Request, service: Served, state: str = "") -> Response:
    if not service.settings.sso.issuer:
        return login.form(service, "/", 404, _NOT_SET_UP)
    if not (attempt := _attempt(request, service, clean(state))):
        return login.form(service, "/", 400, _STALE)
    try:
        response = await _finish(request, service, attempt)
    except ProviderError as error:
        response = _failed(service, attempt.next, error)
    response.delete_cookie(_cookie_name(attempt.state), provider.CALLBACK_PATH)
    return response


async def _finish(request: Request, service: Service, attempt: Attempt) -> Response:
    answer, settings = request.query_params, service.settings
    if not (code := answer.get("code")):
        cause = headline(answer.get("error_description") or answer.get("error") or "it gave no cause", 300)
        return login.form(service, attempt.next, 403, f"The provider did not sign you in: {cause}")
    found = await provider.discover(settings)
    tokens = await found.redeem(clean(code), attempt.verifier)
    someone = claims.read(await found.claims(tokens, nonce=attempt.nonce), settings)
    sealed = tokens.refresh_token and service.vault.seal(tokens.refresh_token)
    with audit.coming_from(audit.Origin("dashboard")):
        cookie = await service.store.write(accounts.sign_on, someone, sealed, settings)
    if isinstance(cookie, UserError):
        return login.form(service, attempt.next, 403, f"{cookie}.")
    if not sealed:
        log.warning("The provider gave no refresh token, so a sign-on may last only sso.trust_seconds")
    return login.enter(request, service, cookie, attempt.next)


def _attempt(request: Request, service: Service, state: str) -> Attempt | None:
    try:
        attempt = Attempt.model_validate_json(service.vault.unseal(request.cookies.get(_cookie_name(state), "")) or "")
    except ValidationError:
        return None
    is_same = secrets.compare_digest(attempt.state.encode(), state.encode())
    return attempt if is_same and attempt.expires_at > time.time() else None


def _cookie_name(state: str) -> str:
    """Each attempt has a cookie of its own, since several tabs may sign in at once."""
    return f"nightdesk-sso-{digest(state)[:12]}"


def _failed(service: Service, page: str, error: ProviderError) -> Response:
    log.warning("Single sign-on failed. %s", error)
    return login.form(service, page, 502, f"Single sign-on failed. {error}. Try again, or tell an operator.")
