"""Checks of outside services: channels, the home thread, MCP servers and other agents. They post nothing."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx
import sqlalchemy as sa

from nightdesk.cli.setup.checks.checking import Check, FaultError
from nightdesk.router.channels.base import Channel, ChannelError, channel_module
from nightdesk.router.channels.hub import Hub
from nightdesk.router.peers.exchange import AgentError
from nightdesk.shared.base.broker import LocalBroker
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Store
from nightdesk.shared.settings.agents import Agent
from nightdesk.shared.settings.channel_registry import CHANNELS, channel_names
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.settings.mcp import McpServer

_OAUTH = "`nightdesk oauth list` and `nightdesk status` say whether it works."


def channel(settings: Settings, source: str) -> Check:
    channel_module(source)
    section = f"[{CHANNELS[source].section or source}]"

    async def run() -> str:
        async with _opened(settings, source) as opened:
            if opened is None:
                raise FaultError(f"{section} has no credentials, so the channel is off.", state="warning")
            identity = await opened.check()
        listed = any(each.startswith(f"{source}:") for known in settings.people.values() for each in known)
        if CHANNELS[source].needs_people and not listed:
            remedy = f'List the members under [people], as in member-1 = ["{source}:..."].'
            raise FaultError(f"Set up as {identity or source}, but nobody there is a member.", remedy, state="warning")
        if source == "email" and settings.email.oauth:
            raise FaultError(f"Set up as {identity}. Its OAuth login was not tried.", _OAUTH, state="warning")
        return f"Set up as {identity}." if identity else f"Takes /hooks/{source}. Only a sender can try its secret."

    return Check(source, run, f"Check {section} in the settings against docs/how-to/channels/{source}.md.")


def home(settings: Settings) -> Check:
    source, _, place = (settings.home or "").partition(":")
    if source:
        channel_module(source)

    async def run() -> str:
        if not source:
            detail = "None is set, so notices and reports on alerts reach only the API and the dashboard."
            if any(CHANNELS[name].is_set(settings) for name in channel_names("feed")):
                raise FaultError(detail, state="warning")
            return detail
        async with _opened(settings, source) as opened:
            if opened is None:
                raise FaultError(f"[{source}] is not set up.")
            opened.address_of(place)
        return f"{settings.home} is a valid address. Nothing was posted there."

    return Check("home", run, "Set home to a place in a channel that is set up, as in slack:C0123456789.")


@asynccontextmanager
async def _opened(settings: Settings, source: str) -> AsyncIterator[Channel | None]:
    nowhere = Store(sa.create_engine("sqlite://"), LocalBroker())  # so that no check can touch the real store
    async with httpx.AsyncClient() as http:
        opened: Channel | None = channel_module(source).open_channel(Hub(source, settings, nowhere, http))
        try:
            yield opened
        except ChannelError as error:
            raise UserError(str(error)) from None
        finally:
            if opened:
                await opened.close()


def mcp(name: str, server: McpServer) -> Check:
    remedy = f"Check the url, token and headers of [mcp.{name}], and that the server is up."
    if server.command or server.oauth:

        async def untried() -> str:
            if server.oauth:
                raise FaultError("Not tried, since only the service has its tokens.", _OAUTH, state="warning")
            remedy = "It runs in a session's sandbox: ask the agent to list its tools."
            raise FaultError("Not tried, since starting it could install or change things.", remedy, state="warning")

        return Check(f"mcp {name}", untried, remedy)
    from nightdesk.router.service_jobs.mcp import http

    async def run() -> str:
        async with http.connect(server) as (session, _):
            page = await session.list_tools()
        return f"Tools listed: {len(page.tools)}{' and more' if page.next_cursor else ''}."

    return Check(f"mcp {name}", run, remedy)


def agent(name: str, settings: Agent) -> Check:
    from nightdesk.router.peers.client import Remote

    async def run() -> str:
        try:
            connection = await Remote(settings).connect()
            await connection.try_token()
        except AgentError as error:
            raise FaultError(f"It {error}.") from None
        return f"Answers as {headline(connection.name, 60)}."

    return Check(f"agent {name}", run, f"Check the url and token of [agents.{name}], and that the agent is up.")
