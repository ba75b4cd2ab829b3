"""`nightdesk oauth`: logging the service in to its mailbox and to MCP servers."""

from pathlib import Path

import click

from nightdesk.cli.client.http import Client, path, with_client
from nightdesk.cli.options import config_option, json_option
from nightdesk.cli.terminal import aside, listing, show
from nightdesk.shared.base.errors import UserError


@click.group()
def oauth() -> None:
    """Log the service in to its mailbox or an MCP server."""


@oauth.command()
@click.argument("name")
@click.option(
    "--port", default=7429, type=click.IntRange(1, 65535), show_default=True, metavar="N", help="On localhost."
)
@config_option
@with_client
def login(name: str, port: int, config: Path | None, client: Client) -> None:
    """Log in through a browser, and have the service keep the tokens. NAME is email or mcp:SERVER."""
    import asyncio

    from nightdesk.cli.setup import oauth_browser
    from nightdesk.router.access.oauth.logins import wanted
    from nightdesk.shared.base import outbound
    from nightdesk.shared.settings.main import load

    settings = load(client.data, config, warn=aside)
    if not (own := wanted(settings).get(name)):
        known = ", ".join(wanted(settings)) or "none: add [email.oauth] or [mcp.NAME.oauth]"
        raise UserError(f"The settings have no OAuth for {name}. They have {known}")
    if name not in [each["name"] for each in client.items(path("logins"))]:
        raise UserError(f"The running service has no OAuth settings for {name} yet. Restart it first")
    outbound.prepare()
    tokens = asyncio.run(oauth_browser.log_in(settings, own, port))
    client.request("PUT", path("logins", name), json={"target": own.target, "tokens": tokens.model_dump(mode="json")})
    show(f"Logged in for {name}.")
    if tokens.expires_at and not tokens.refresh_token:
        minutes = round((tokens.expires_at - tokens.issued_at) / 60)
        aside(f"It ends in {minutes} minutes, as there is no refresh token. `scopes` may need offline_access.")


@oauth.command("list")
@json_option
@with_client
def list_logins(as_json: bool, client: Client) -> None:
    """Show each login that the settings call for, and what is wrong with it."""
    found, empty = client.items(path("logins")), "The settings call for no OAuth login."
    listing(found, lambda one: f"{one['name']}: {one['problem'] or 'logged in'}", as_json=as_json, empty=empty)


@oauth.command()
@click.argument("name")
@with_client
def logout(name: str, client: Client) -> None:
    """Delete a login's tokens."""
    client.request("DELETE", path("logins", name))
    show(f"The tokens of {name} are deleted. Copies in backups work until you also end the access at the provider.")
