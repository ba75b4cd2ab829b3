"""Talks to the OpenID Connect provider, through Authlib. Authlib is slow to import, so it is loaded on first use."""

import asyncio
import secrets
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import headline
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.settings.sso import is_secure

CALLBACK_PATH = "/signin/callback"
# With a shared secret or with none, a signature would not show that the provider made it.
ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)] + ["EdDSA", "Ed25519"]
_SECONDS = 10  # for each request
_CLOCK_SKEW_SECONDS = 120
_NOT_ABOUT_THEM = ("server_error", "temporarily_unavailable", "unsupported_grant_type", "invalid_scope")

Claims = dict[str, Any]


class ProviderError(UserError):
    """The provider is down, or its answer can't be used. This says nothing about the person."""


class RefusedError(ProviderError):
    """The provider does not take this code or refresh token."""


class Attempt(BaseModel):
    """The secrets of one trip to the provider. The browser carries them, encrypted, in a cookie."""

    next: str
    expires_at: float
    state: str = Field(default_factory=secrets.token_urlsafe)
    nonce: str = Field(default_factory=secrets.token_urlsafe)
    verifier: str = Field(default_factory=lambda: secrets.token_urlsafe(48))


class Metadata(BaseModel):
    issuer: str
    authorization_endpoint: str
    token_endpoint: str
    jwks_uri: str
    userinfo_endpoint: str | None = None
    scopes_supported: list[str] | None = None
    code_challenge_methods_supported: list[str] | None = None
    token_endpoint_auth_methods_supported: list[str] | None = None


class Tokens(BaseModel):
    access_token: str = Field(repr=False)
    id_token: str | None = Field(None, repr=False)
    refresh_token: str | None = Field(None, repr=False)


def callback_url(settings: Settings) -> str:
    return str(settings.public_url).rstrip("/") + CALLBACK_PATH


async def discover(settings: Settings) -> "Provider":
    """Read the provider's discovery document. Nothing is kept, so new keys or addresses need no restart."""
    issuer = str(settings.sso.issuer)
    url = issuer.rstrip("/") + "/.well-known/openid-configuration"
    async with _client(settings, url) as client:
        metadata = Metadata.model_validate(await _get(client, url))
    if metadata.issuer != issuer:
        raise ProviderError(f"The provider calls itself {headline(metadata.issuer, 200)}, and sso.issuer is {issuer}")
    for each in (
        metadata.authorization_endpoint,
        metadata.token_endpoint,
        metadata.jwks_uri,
        metadata.userinfo_endpoint,
    ):
        if each is not None and not is_secure(each):
            raise ProviderError(f"The provider names the address {headline(each, 200)}, which is not https://")
    return Provider(settings, metadata)


@dataclass(frozen=True)
class Provider:
    settings: Settings
    metadata: Metadata

    @property
    def scopes(self) -> list[str]:
        offered = [each for each in ("groups", "offline_access") if each in (self.metadata.scopes_supported or ())]
        return list(dict.fromkeys(["openid", *(self.settings.sso.scopes or ["email", "profile", *offered])]))

    async def authorization_url(self, attempt: Attempt) -> str:
        url = self.metadata.authorization_endpoint
        async with _client(self.settings, url, scope=" ".join(self.scopes), code_challenge_method="S256") as client:
            given = self.settings.sso.parameters | {"nonce": attempt.nonce}
            return str(client.create_authorization_url(url, attempt.state, attempt.verifier, **given)[0])

    async def redeem(self, code: str, verifier: str) -> Tokens:
        return await self._tokens(grant_type="authorization_code", code=code, code_verifier=verifier)

    async def refresh(self, refresh_token: str) -> Tokens:
        return await self._tokens(grant_type="refresh_token", refresh_token=refresh_token)

    async def keys(self) -> Any:
        from joserfc.jwk import KeySet

        async with _client(self.settings, self.metadata.jwks_uri) as client:
            return KeySet.import_key_set(await _get(client, self.metadata.jwks_uri))

    async def claims(self, tokens: Tokens, *, nonce: str | None = None, subject: str | None = None) -> Claims:
        """Return what the provider says of the person now. Give the `nonce` at sign-on, and the `subject` later."""
        if subject is None and not tokens.id_token:
            raise ProviderError("The provider sent no ID token. Check that the client may use the scope openid")
        sources = [await self._verified(tokens.id_token, tokens.access_token, nonce)] if tokens.id_token else []
        if url := self.metadata.userinfo_endpoint:
            async with _client(self.settings, url) as client:
                sources.append(dict(await _get(client, url, Authorization=f"Bearer {tokens.access_token}")))
        subject = subject or sources[0]["sub"]
        if not (sources and subject and isinstance(subject, str)) or any(s.get("sub") != subject for s in sources):
            raise ProviderError("The provider's answers are not all about the same person")
        claims: Claims = {}
        for source in sources:
            if source.get("email", claims.get("email")) != claims.get("email"):  # what was verified is another address
                claims.pop("email_verified", None)
            claims |= source
        return claims

    async def _tokens(self, **grant: str) -> Tokens:
        url, offered = self.metadata.token_endpoint, self.metadata.token_endpoint_auth_methods_supported or []
        by_post = self.settings.sso.client_secret and "client_secret_basic" not in offered
        method = "client_secret_post" if by_post and "client_secret_post" in offered else None
        async with _client(self.settings, url, token_endpoint_auth_method=method) as client:
            client.register_compliance_hook("access_token_response", _unless_refused)
            return Tokens.model_validate(dict(await client.fetch_token(url, **grant)))

    async def _verified(self, id_token: str, access_token: str, nonce: str | None) -> Claims:
        from authlib.oidc.core import CodeIDToken
        from joserfc import jws, jwt
        from joserfc.errors import JoseError

        client_id, keys = self.settings.sso.client_id, await self.keys()
        expected: dict[str, Any] = {"iss": {"values": [self.metadata.issuer]}, "aud": {"values": [client_id]}}
        given = {"nonce": nonce, "client_id": client_id, "access_token": access_token}
        try:
            token = jwt.decode(
                id_token, keys, registry=jws.JWSRegistry(algorithms=ALGORITHMS, strict_check_header=False)
            )
            CodeIDToken(token.claims, token.header, expected, given).validate(leeway=_CLOCK_SKEW_SECONDS)
        except (JoseError, ValueError, TypeError) as error:
            raise ProviderError(f"The provider's ID token is not valid: {headline(str(error), 200)}") from None
        return dict(token.claims)


def _unless_refused(response: Any) -> Any:
    """Tell a refusal of the grant from one of our client. Some providers give only 400, and no cause.

    A bare 403 is more likely a firewall's, and taking it for a refusal would turn everybody away.
    """
    if response.status_code not in (400, 401, 403):
        return response.raise_for_status()
    try:
        cause = headline(str(response.json()["error"]), 80)
    except (ValueError, KeyError, TypeError):
        cause = ""
    if cause in ("invalid_client", "unauthorized_client") or (response.status_code == 401 and not cause):
        raise ProviderError("The provider refuses Nightdesk's client. Check sso.client_id and sso.client_secret")
    if cause in _NOT_ABOUT_THEM or (response.status_code == 403 and not cause):
        raise ProviderError(f"The provider did not take the request ({cause or response.status_code})")
    raise RefusedError(f"The provider refused the request ({cause or response.status_code})")


async def _get(client: Any, url: str, **headers: str) -> Any:
    response = await client.request("GET", url, withhold_token=True, headers={"Accept": "application/json", **headers})
    return response.raise_for_status().json()


@asynccontextmanager
async def _client(settings: Settings, url: str, **options: Any) -> AsyncIterator[Any]:
    """Yield a client for a request to `url`, and turn each way in which that can fail into `ProviderError`."""
    import httpx2
    from authlib.common.errors import AuthlibBaseError
    from authlib.integrations.httpx_client import AsyncOAuth2Client
    from joserfc.errors import JoseError

    sso, options = settings.sso, options | {"redirect_uri": callback_url(settings), "verify": _tls(), "timeout": None}
    secret = sso.client_secret and sso.client_secret.get_secret_value()
    try:
        async with asyncio.timeout(_SECONDS), AsyncOAuth2Client(sso.client_id, secret, **options) as client:
            yield client
    except TimeoutError:
        raise ProviderError(f"The provider gave no answer in {_SECONDS} s, at {url}") from None
    except httpx2.HTTPStatusError as error:
        raise ProviderError(f"The provider answered {error.response.status_code}, at {url}") from None
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise ProviderError(f"The provider can't be reached at {url} ({error or type(error).__name__})") from None
    except ValidationError as error:  # whose own text would show the tokens
        lacking = ".".join(map(str, error.errors()[0]["loc"])) or "JSON object"
        raise ProviderError(f"The provider's answer at {url} has no valid {lacking}") from None
    except (AuthlibBaseError, JoseError, ValueError, TypeError, KeyError) as error:
        raise ProviderError(f"The provider's answer at {url} can't be read: {headline(str(error), 200)}") from None


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
