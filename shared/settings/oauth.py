"""The settings of an OAuth client: `[email.oauth]` and `[mcp.NAME.oauth]`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, SecretStr, model_validator

from nightdesk.shared.settings.section import Section, shaped
from nightdesk.shared.settings.sso import is_secure


def _secure(url: str) -> str:
    if not is_secure(url):
        raise ValueError("must start with https://")
    return url


SecureUrl = Annotated[str, AfterValidator(_secure)]


class Client(Section):
    client_id: str | None = None  # The client that you registered. An MCP server can often register one by itself.
    client_secret: SecretStr | None = None  # That client's secret, if it has one.
    scopes: list[str] | None = None  # Unset: those that the MCP server suggests, or that the provider's mail needs.


class MailClient(Client):
    provider: Literal["google", "microsoft"] | None = None  # Fills in the addresses and scopes.
    tenant: Annotated[str, shaped(r"[\w.-]+", "a tenant's id or domain")] = "common"  # Your tenant at Microsoft.
    authorize_url: SecureUrl | None = None  # For another provider, its authorization endpoint.
    token_url: SecureUrl | None = None  # For another provider, its token endpoint.

    @model_validator(mode="after")
    def _is_whole(self) -> "MailClient":
        if not (self.client_id and (self.provider or (self.authorize_url and self.token_url))):
            raise ValueError("needs a `client_id`, and a `provider` or else `authorize_url` and `token_url`")
        return self
