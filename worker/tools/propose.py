"""The tool by which a Worker proposes a change to the agent's own files. A router runs git."""

from pydantic import Field

from nightdesk.shared.base import spaces
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval, Job, Session
from nightdesk.shared.domain.work import approvals, jobs
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.settings.main import Settings
from nightdesk.worker.tools.base import READS_ONLY, WorkerTool, check_none_running

_NOT_YOURS = "a fork, or work that nobody asked for, proposes nothing. Put the idea in your report."


class Propose(WorkerTool):
    """Change your own rules, prompts, skills or thinkers. With no title, puts a fresh copy in ~/mind. Edit that, then
    call with a title to ask the team's approval."""

    title: str | None = Field(None, max_length=200)

    @classmethod
    def is_offered(cls, settings: Settings) -> bool:
        return settings.worker.propose  # off by default, since a tool costs tokens in every call

    @classmethod
    def unusable(cls, session: Session, settings: Settings) -> str | None:
        if not settings.worker.propose or session.space != spaces.TEAM:
            return "changes can be proposed only in the team's space, and only with worker.propose set."
        return _NOT_YOURS if session.parent_id else None

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        if session.silent:
            raise ToolError(_NOT_YOURS)
        if session.investigating:
            raise ToolError(READS_ONLY)
        check_none_running(tx, session, "mind_copy", "mind_branch")
        if not (self.title and self.title.strip()):
            return jobs.create_service_job(tx, session, operations.Operation(type="mind_copy"))
        others = Approval.kind == "merge", Approval.state == "pending", Approval.session_id != session.id
        if tx.count(Approval, *others) >= approvals.MOST_PENDING:
            raise ToolError(f"{approvals.MOST_PENDING} proposals wait for the team's answer already.")
        return jobs.create_service_job(tx, session, operations.Branch(title=self.title))
