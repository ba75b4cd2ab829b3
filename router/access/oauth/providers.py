"""Gets and refreshes tokens through the MCP SDK's OAuth client, for mail too. The SDK is slow to import."""

from dataclasses import dataclass, replace

import httpx2
from mcp.client import oauth
from mcp.client.oauth import OAuthError, PendingAuthorization, Tokens

from nightdesk.router.access import masking
from nightdesk.shared.base import logs
from nightdesk.shared.base.text import clean, headline
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.settings.oauth import Client, MailClient

SECONDS = 20  # for a request to a token endpoint

_STEPS = oauth.OAuthSteps()
_MICROSOFT = "https://login.microsoftonline.com/{}/oauth2/v2.0/"


@dataclass(frozen=True)
class _Mail:
    authorize_url: str = ""
    token_url: str = ""
    scopes: tuple[str, ...] = ()
    access_type: str | None = None  # Google's way to ask for a refresh token


def _mail(client: MailClient) -> _Mail:
    known = {
        "google": _Mail(
            "https://accounts.google.com/o/oauth2/v2/auth",
            "https://oauth2.googleapis.com/token",
            ("https://mail.google.com/",),
            "offline",
        ),
        "microsoft": _Mail(
            _MICROSOFT.format(client.tenant) + "authorize",
            _MICROSOFT.format(client.tenant) + "token",
            (
                "https://outlook.office.com/IMAP.AccessAsUser.All",
                "https://outlook.office.com/SMTP.Send",
                "offline_access",
            ),
        ),
    }
    own = client.model_dump(include={"authorize_url", "token_url", "scopes"}, exclude_none=True)
    return replace(known.get(client.provider or "", _Mail()), **own)


class Flow:
    """One trip through a browser. `begin` gives the address to open, and `finish` takes the one that it ends at."""

    def __init__(self, settings: Settings, client: Client, target: str, redirect: str) -> None:
        self._client, self._address = client, settings.email.address
        self._context = _context(client, target, None, redirect, settings.name)

    async def begin(self) -> PendingAuthorization:
        client, extra = self._client, dict[str, str | None]()
        if isinstance(client, MailClient):
            mail = _mail(client)
            server = oauth.AuthorizationServerMetadata(
                issuer=mail.token_url,
                authorization_endpoint=mail.authorize_url,
                token_endpoint=mail.token_url,
                code_challenge_methods_supported=("S256",),
                token_endpoint_auth_methods_supported=("client_secret_post",),
            )
            found = oauth.Discovery(authorization_server=server, resource="", scopes=tuple(mail.scopes))
            # Microsoft refuses `resource`. Without `consent`, Google gives a refresh token only the first time.
            extra = {"resource": None, "access_type": mail.access_type, "login_hint": self._address}
            extra["prompt"] = "select_account" if client.provider == "microsoft" else "consent"
        else:
            found = await _STEPS.discover(self._context)
        context = self._context = _with_client(self._context, client, found.authorization_server.issuer)
        scopes = await _STEPS.select_scopes(context, found)
        registered = await _STEPS.get_client(context, found, scopes)
        return await _STEPS.start_authorization(context, found, registered, scopes, **extra)

    async def finish(self, pending: PendingAuthorization, callback: str) -> Tokens:
        if not isinstance(self._client, MailClient):
            return await _STEPS.finish_authorization(self._context, pending, callback)
        # `iss` tells servers apart for a client that discovers them. Mail has one, whose issuer is not in the settings.
        callback = str(httpx2.URL(callback).copy_remove_param("iss"))
        tokens = await _STEPS.finish_authorization(self._context, pending, callback, resource=None)
        return tokens.model_copy(update={"resource": None})


async def refresh(client: Client, target: str, stored: str) -> Tokens:
    """The client's secret is taken from the settings each time, so it can be replaced without a new login."""
    tokens = Tokens.model_validate_json(stored)
    return await _STEPS.refresh(_context(client, target, tokens.authorization_server.issuer), tokens)


def cause(error: OAuthError, client: Client, *sent: str | None) -> str:
    """Say what went wrong, with no secret in it. Some providers repeat the token that they refuse."""
    said = clean(" ".join(filter(None, [f"{str(error).rstrip('.')}.", error.description])))
    secrets = [("token", each) for each in (*sent, *logs.secrets_of(client)) if each]
    return headline(masking.mask(said, secrets), 400).rstrip(".")


def _context(
    client: Client, target: str, issuer: str | None, redirect: str | None = None, name: str | None = None
) -> oauth.StepContext:
    settings = oauth.ServerSettings(
        scopes=client.scopes, redirect_uri=redirect, allow_fixed_redirect_uri=True, token_timeout=SECONDS
    )
    context = oauth.StepContext(server_url=target, settings=settings, client_name=name)
    return _with_client(context, client, issuer) if issuer else context


def _with_client(context: oauth.StepContext, client: Client, issuer: str) -> oauth.StepContext:
    if not client.client_id:
        return context
    secret = client.client_secret.get_secret_value() if client.client_secret else None
    registered = oauth.RegisteredClient(issuer=issuer, client_id=client.client_id, client_secret=secret)
    return replace(context, settings=replace(context.settings, client=registered))
