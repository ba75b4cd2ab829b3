"""The check of single sign-on. It signs nobody in."""

import secrets
from contextlib import suppress
from importlib import import_module

from nightdesk.cli.setup.checks.checking import Check, FaultError
from nightdesk.router.access.sso.provider import Provider, RefusedError, callback_url, discover
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.settings.sso import is_secure


def provider(settings: Settings) -> Check:
    import_module("authlib.integrations.httpx_client")

    async def run() -> str:
        found = await discover(settings)
        await found.keys()
        with suppress(RefusedError):  # a provider checks the client first, and only then refuses a made-up code
            await found.redeem(secrets.token_urlsafe(), secrets.token_urlsafe(48))
        _warn(found)
        return (
            f"{found.metadata.issuer} answers, and did not refuse the client. Its redirect address there must be "
            f"{callback_url(settings)}. Access ends at most {settings.sso.trust_seconds:g} s after a group is lost."
        )

    return Check("sso", run, "Check [sso] in the settings against docs/how-to/single-sign-on.md.")


def _warn(found: Provider) -> None:
    offers, settings = found.metadata, found.settings
    if not is_secure(str(settings.public_url)):
        remedy = "Put a TLS proxy in front, and set public_url to its https:// address."
        raise FaultError("public_url is plain HTTP, so sign-ins can be read on the way.", remedy, state="warning")
    if offers.code_challenge_methods_supported and "S256" not in offers.code_challenge_methods_supported:
        raise FaultError("The provider does not offer PKCE with S256.", "Turn that on there.", state="warning")
