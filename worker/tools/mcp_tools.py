"""The two tools that reach every MCP server, so that a server's own tools cost no tokens until they are asked for."""

import json
from typing import Any

from pydantic import Field
from pydantic_core import from_json

from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.operations import Mcp
from nightdesk.shared.db.schema import Approval, Job, Session
from nightdesk.shared.domain.team import mcp_grants, placement
from nightdesk.shared.domain.work import jobs
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.settings.main import Settings
from nightdesk.worker.tools.base import WorkerTool

MOST_OPEN = 8  # calls of one session
_MOST_CHARS = 1_000_000
_TOOL_NAME = r"^[^\x00-\x1f]{1,200}$"


class OnServer(WorkerTool):
    wait_seconds = 5

    server: str

    @classmethod
    def is_offered(cls, settings: Settings) -> bool:
        return bool(settings.mcp)

    @classmethod
    def unusable(cls, session: Session, settings: Settings) -> str | None:
        return None if mcp_grants.of_space(settings, session) else "no MCP server is granted here."

    def _open_job(self, tx: Tx, session: Session, settings: Settings, mcp: Mcp) -> Job:
        server, machine = mcp_grants.check(settings, session, mcp.server, mcp.call), session.machine
        if server.command and machine and not placement.may_use(machine, session.space, session.requester):
            raise ToolError(f"the machine {machine.id} has been revoked, so this server can't run.")
        running = [job.ref for job in jobs.running(tx, session) if job.operation.type == "mcp"]
        if len(running) >= MOST_OPEN:
            raise ToolError(f"{', '.join(running)} are still running. Wait for one, or stop it.")
        return jobs.create_service_job(tx, session, mcp)


class McpTools(OnServer):
    """List the tools of one of the brief's `mcp_servers`, with their arguments."""

    tool: str | None = Field(None, pattern=_TOOL_NAME, description="Only this one.")

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        return self._open_job(tx, session, settings, Mcp(server=self.server, call=None, only=self.tool))


class McpCall(OnServer):
    """Call one of those tools. A slow call answers `Started`."""

    blocks_finish = True

    tool: str = Field(pattern=_TOOL_NAME)
    # Offered as text, since some providers refuse an object whose properties are not named.
    arguments: str | dict[str, Any] | None = Field(None, description="A JSON object.")

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        text = json.dumps(self.arguments) if isinstance(self.arguments, dict) else self.arguments or "{}"
        if len(text) > _MOST_CHARS:
            raise ToolError(f"`arguments` is over the limit of {_MOST_CHARS:,} characters.")
        try:
            arguments = from_json(text, allow_inf_nan=False)
        except ValueError as error:
            raise ToolError(f"`arguments` is not JSON: {error}.") from None
        if not isinstance(arguments, dict):
            raise ToolError('`arguments` must be a JSON object, such as {"query": "text"}.')
        return self._open_job(tx, session, settings, Mcp(server=self.server, call=self.tool, arguments=text))

    def still_running(self, tx: Tx, session: Session, job: Job) -> str:
        started = super().still_running(tx, session, job)
        if asked := tx.first(Approval, job_id=job.id, kind="tool", state="pending"):
            started += f"\nIt waits for {asked.approver} to approve {asked.ref}. Don't call it again."
        return started
