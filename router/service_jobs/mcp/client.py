"""Makes one MCP listing or call with the SDK's client, and turns whatever the server does into an outcome."""

import asyncio
import logging
from collections.abc import Iterator
from dataclasses import replace

from mcp import ClientSession, types
from mcp.shared.exceptions import MCPError
from pydantic import ValidationError
from pydantic_core import from_json
from sqlalchemy.exc import SQLAlchemyError

from nightdesk.router.access.oauth.logins import Logins
from nightdesk.router.service_jobs.mcp import http, results, stdio
from nightdesk.router.service_jobs.mcp.outcome import Outcome, ServerError
from nightdesk.shared.base.errors import describe_invalid
from nightdesk.shared.base.text import clip
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.operations import Mcp
from nightdesk.shared.db.schema import Job, Owner
from nightdesk.shared.domain.team import mcp_grants
from nightdesk.shared.settings.mcp import McpServer
from nightdesk.shared.turns import owners
from nightdesk.shared.turns.owners import LeaseLostError
from nightdesk.shared.turns.runner import Turn

_MOST_PAGES = 20
_CLOSING_SECONDS = 5
_REFUSALS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)  # the server turned it down before doing anything

# The SDK would log what servers send. What matters of that is in the call's result.
for _name in ("mcp", "client"):
    logging.getLogger(_name).setLevel(logging.CRITICAL + 1)


async def perform(turn: Turn, job: Job, server: McpServer, logins: Logins) -> Outcome:
    auth = http.Bearer(logins, f"mcp:{Mcp.of(job).server}") if server.oauth else None
    outcome = await _perform(turn, job, server, auth)
    return replace(outcome, tokens=frozenset(auth.sent)) if auth else outcome


async def _perform(turn: Turn, job: Job, server: McpServer, auth: http.Bearer | None) -> Outcome:
    operation, sent, outcome = Mcp.of(job), False, None
    connection = stdio.connect(turn, job, server) if server.command else http.connect(server, auth)
    limit = asyncio.timeout(server.timeout_seconds)
    try:
        async with limit, connection as (session, call_tool):
            if operation.call is None:
                allowed = mcp_grants.only_tools(server, job.session)
                outcome = results.listing(await _tools(session), session.instructions, operation.only, allowed)
            else:
                await turn.write(_record_intent)
                sent = True
                try:
                    outcome = results.of_call(await call_tool(operation.call, from_json(operation.arguments)))
                except MCPError as error:
                    if error.code not in _REFUSALS:
                        raise
                    outcome = Outcome("exited", f"The server refused the call: {error.message}", 1)
            limit.reschedule(asyncio.get_running_loop().time() + _CLOSING_SECONDS)
    except Exception as error:  # a server's words can bring the SDK to raise nearly anything
        causes = list(_leaves(error))
        if ours := next((cause for cause in causes if isinstance(cause, LeaseLostError | SQLAlchemyError)), None):
            raise ours from None
        if outcome:  # only the goodbye failed
            return outcome
        if limit.expired():
            return Outcome.failed(f"no answer came within {server.timeout_seconds:g} s.", sent=sent, late=True)
        plainest = next((cause for cause in causes if isinstance(cause, ServerError)), causes[0])
        return Outcome.failed(clip(_describe(plainest), 2000), sent=sent)
    return outcome


def _record_intent(tx: Tx, owner: Owner) -> None:
    job = owners.SERVICE_JOB.subject(tx, owner)
    job.operation = job.operation.changed(sent=True)


async def _tools(session: ClientSession) -> list[types.Tool]:
    tools, params = [], None
    for _ in range(_MOST_PAGES):
        page = await session.list_tools(params=params)
        tools += page.tools
        if not page.next_cursor:
            return tools
        params = types.PaginatedRequestParams(cursor=page.next_cursor)
    raise ServerError(f"the server's list of tools is longer than {_MOST_PAGES} pages.")


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _leaves(inner)
    else:
        yield error


def _describe(error: BaseException) -> str:
    if isinstance(error, ValidationError):
        return f"the server's answer is not valid MCP: {describe_invalid(error.errors()[:3], 'unknown')}"
    return str(error) if isinstance(error, ServerError | MCPError) else f"{type(error).__name__}: {error}"
