"""Runs MCP calls. They are service jobs with slots of their own, since a call holds its slot while it waits."""

import json
from collections import Counter

from pydantic_core import from_json
from sqlalchemy import select

from nightdesk.daemon.protocol.frames import MAX_OUTPUT_CHARS
from nightdesk.router.access import masking
from nightdesk.router.access.oauth.logins import Logins
from nightdesk.router.access.vault import Vault
from nightdesk.router.service_jobs.mcp.outcome import UNCERTAIN, Outcome
from nightdesk.shared.base.broker import Queue
from nightdesk.shared.base.imports import uncollected
from nightdesk.shared.base.text import clean, clip
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.operations import Mcp
from nightdesk.shared.db.schema import Approval, Connection, Job, Owner
from nightdesk.shared.domain.team import mcp_grants
from nightdesk.shared.domain.work import approvals, jobs
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.settings.mcp import McpServer
from nightdesk.shared.turns import owners
from nightdesk.shared.turns.runner import GAVE_UP, Turn

SLOTS_PER_SERVER = 16
_LOOK_AGAIN_SECONDS = 1


class McpLoop:
    queue: Queue = "mcp"

    def __init__(self, settings: Settings, vault: Vault, logins: Logins) -> None:
        self._settings, self._vault, self._logins = settings, vault, logins
        self._busy: Counter[str] = Counter()
        # The extra slot keeps the queue moving while every server is full, and refuses calls to unknown servers.
        self.slots = SLOTS_PER_SERVER * len(settings.mcp) + 1
        if settings.mcp:
            with uncollected():
                from nightdesk.router.service_jobs.mcp.client import perform
            self._perform = perform

    async def run(self, turn: Turn) -> None:
        if not (found := await turn.write(self._next)):
            return
        job, server = found
        name = Mcp.of(job).server
        if self._busy[name] >= SLOTS_PER_SERVER:
            await turn.write(_wait)
            return
        self._busy[name] += 1
        try:
            outcome = await self._perform(turn, job, server, self._logins)
        finally:
            self._busy[name] -= 1
        await turn.write(self._end, outcome)

    def give_up(self, tx: Tx, owner: Owner) -> None:
        self._end(tx, owner, Outcome.failed(GAVE_UP, sent=Mcp.of(owners.MCP_CALL.subject(tx, owner)).sent))

    def _next(self, tx: Tx, owner: Owner) -> tuple[Job, McpServer] | None:
        """Return the call and its server if it may go now. One that an earlier turn may have sent is never resent."""
        job = owners.MCP_CALL.subject(tx, owner)
        if job.state != "open":
            owners.park(tx, owner)
            return None
        if (mcp := Mcp.of(job)).sent:
            self._end(tx, owner, Outcome("unknown", f"The service was interrupted during this call. {UNCERTAIN}"))
            return None
        try:
            server = mcp_grants.check(self._settings, job.session, mcp.server, mcp.call)
        except ToolError as error:
            self._end(tx, owner, Outcome("exited", str(error), 1))
            return None
        if (verdict := _verdict(tx, job, server)) == "pending":
            owners.park(tx, owner)
            return None
        if verdict != "approved":
            self._end(tx, owner, Outcome.failed(f"the request for approval was {verdict}.", sent=False))
            return None
        if server.command and not mcp.begun:
            if _has_one_ahead(tx, job):
                _wait(tx, owner)
                return None
            job.operation = mcp.changed(begun=True)
        return job, server

    def _end(self, tx: Tx, owner: Owner, outcome: Outcome) -> None:
        job, hidden = owners.MCP_CALL.subject(tx, owner), self._vault.to_mask(tx, owner.space)
        if server := self._settings.mcp.get(Mcp.of(job).server):
            own = {name: value.get_secret_value() for name, value in server.headers.items()}
            own |= {"token": server.token.get_secret_value()} if server.token else {}
            hidden += [(name, value) for name, value in own.items() if len(value) >= masking.SHORTEST]
        hidden += [("token", token) for token in outcome.tokens]
        output = masking.mask(clean(clip(outcome.output, MAX_OUTPUT_CHARS)), hidden)
        if server and server.command and outcome.exit_code != 0:
            output += _refused_hosts(tx, job)
        jobs.end_service_job(tx, job, outcome.state, output, outcome.exit_code)


def _verdict(tx: Tx, job: Job, server: McpServer) -> str:
    """Return the state of the call's approval, asking for one now if it needs one. A listing needs none."""
    mcp = Mcp.of(job)
    if own := tx.first(Approval, job_id=job.id):
        return "from before a restore, so call again" if own.suspended and own.state == "approved" else own.state
    if mcp.call is None or server.lists(mcp.call):
        return "approved"
    standing = approvals.standing(tx, space=job.session.space, suspended=False)
    if any(each.proposal == {"server": mcp.server, "tool": mcp.call} for each in standing):
        return "approved"
    arguments = json.dumps(from_json(mcp.arguments), ensure_ascii=False, indent=2)
    approvals.ask_to_call(tx, job, arguments)
    return "pending"


def _refused_hosts(tx: Tx, job: Job) -> str:
    """Return a note on the hosts that the sandbox refused during the call. Servers seldom name that cause."""
    since = Connection.session_id == job.session_id, Connection.refused > 0, Connection.last_at >= job.created_at
    if not (names := tx.scalars(select(Connection.host).where(*since).order_by(Connection.id).limit(10)).all()):
        return ""
    return (
        f"\n[The server runs in your sandbox, which refused connections to {', '.join(names)}. If a request for "
        "approval is pending, call again once it is granted. `nightdesk network` allows hosts.]"
    )


def _has_one_ahead(tx: Tx, job: Job) -> bool:
    """Return whether another call must go first.

    A stdio server takes its session's calls one at a time and in order, except for those that wait for a person.
    """
    return any(
        other.operation.begun or (other.id < job.id and not tx.first(Approval, job_id=other.id, state="pending"))
        for other in tx.rows(Job, session_id=job.session_id, state="open", by_service=True)
        if isinstance(other.operation, Mcp) and other.operation.server == Mcp.of(job).server
    )


def _wait(tx: Tx, owner: Owner) -> None:
    owners.park(tx, owner, tx.now + _LOOK_AGAIN_SECONDS)
