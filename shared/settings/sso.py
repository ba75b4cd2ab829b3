"""The settings of single sign-on."""

from contextlib import suppress
from ipaddress import ip_address
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from nightdesk.shared.settings.section import Section, Url, shaped

Address = Annotated[str, shaped(r"(\*|[^\s@*]+)@[^\s@*]+", "a mail address, or *@ and a domain")]
Scope = Annotated[str, shaped(r"\S+", "one scope, with no spaces")]

_OWN_PARAMETERS = {"client_id", "redirect_uri", "response_type", "response_mode", "scope", "state", "nonce", "url"}


def is_secure(url: str) -> bool:
    """Return whether what is sent there is encrypted, or stays on this machine."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.hostname and parts.scheme in ("https", "http"):
            return parts.scheme == "https" or parts.hostname == "localhost" or ip_address(parts.hostname).is_loopback
    return False


class Sso(Section):
    """Single sign-on with OpenID Connect. It is on once `issuer` is set, and needs `public_url`."""

    issuer: Url | None = None  # The provider's address, exactly as its discovery document gives it.
    client_id: str | None = None  # The client that you registered there.
    client_secret: SecretStr | None = None  # Its secret. Unset: it is a public client.
    label: str = Field("single sign-on", max_length=40)  # What follows "Sign in with" on the button.
    member_groups: list[str] = []  # Whoever is in one of these groups is a member.
    operator_groups: list[str] = []  # Whoever is in one of these groups is an operator.
    members: list[Address] = []  # Verified addresses that make a member. `*@example.com` is a whole domain.
    operators: list[Address] = []  # Verified addresses that make an operator.
    groups_claim: str = "groups"  # The claim that lists a person's groups. Dots lead into a nested one.
    assume_verified: bool = False  # Takes an address as verified if the provider sends no `email_verified`.
    trust_seconds: float = Field(900, ge=3, le=7 * 86400)  # How long access lasts unless the provider confirms it.
    scopes: list[
        Scope
    ] = []  # Asked for with `openid`. Unset: `email`, `profile`, and any `groups` or `offline_access`.
    parameters: dict[str, str] = {}  # Added to the request that browsers take to the provider, such as `prompt`.

    @field_validator("issuer")
    @classmethod
    def _is_encrypted(cls, issuer: str | None) -> str | None:
        if issuer and not is_secure(issuer):
            raise ValueError("must start with https://, unless the provider is on this machine")
        return issuer

    @field_validator("parameters")
    @classmethod
    def _are_extra(cls, parameters: dict[str, str]) -> dict[str, str]:
        if own := [name for name in parameters if name in _OWN_PARAMETERS or name.startswith("code_")]:
            raise ValueError(f"can't have {own[0]}, which Nightdesk sets")
        return parameters

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        lets_in = self.member_groups or self.operator_groups or self.members or self.operators
        if (self.issuer or self.client_id or lets_in) and not (self.issuer and self.client_id):
            raise ValueError("needs both issuer and client_id")
        if self.issuer and not lets_in:
            raise ValueError("lets nobody in: set member_groups, operator_groups, members or operators")
        return self
