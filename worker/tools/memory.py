"""A Worker's tools for what lasts longer than its context."""

from nightdesk.shared.base import spaces
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Session, Trigger
from nightdesk.shared.domain.team import lists, memories
from nightdesk.shared.domain.work import jobs, pulls
from nightdesk.shared.model import tools
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.settings.main import Settings
from nightdesk.worker.tools.base import READS_ONLY, WorkerTool

_UNASKED = "only work that a member asked for, in their own words and away from outsiders, changes memory."


class Recall(tools.Recall, WorkerTool):
    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> str | Job:
        """Open a list at once. A search is a service job, so that it does not hold the store's write lock."""
        if pulls.is_private_follower(session):
            raise ToolError("you answer a pull request's readers, so this space's history is closed to you.")
        if page := lists.page(tx, session.space, self, settings):
            return page
        return jobs.create_service_job(tx, session, operations.Recall(space=session.space, arguments=self.model_dump()))

    def conclude(self, tx: Tx, session: Session, job: Job) -> str:
        return job.output if job.succeeded else super().conclude(tx, session, job)  # the lines are our own


class Remembering(WorkerTool):
    @classmethod
    def unusable(cls, session: Session, settings: Settings) -> str | None:
        return _UNASKED if spaces.is_public(session.space) else None


class Remember(tools.Remember, Remembering):
    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> str:
        asked = _request(tx, session)
        old = memories.contradicted(tx, self.replaces, session.space, self.text, asked)
        memory = memories.add(
            tx, session.space, self.kind, self.text, source=session.ref, person=asked.sender, replaces=old
        )
        return memories.line(memory)


class Forget(tools.Forget, Remembering):
    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> str:
        _request(tx, session)
        memories.forget(tx, memory := memories.own(tx, self.memory, session.space))
        return memories.line(memory)


def _request(tx: Tx, session: Session) -> Trigger:
    """Return the member's request that this work goes back to. Raise if there is none."""
    if (root := session.root).investigating:
        raise ToolError(READS_ONLY)
    request = tx.first(Trigger, session_id=root.id, state=("dispatched", "forwarded"), addressed=True, newest=True)
    if root.speculative or not (request and request.is_members_own):
        raise ToolError(_UNASKED)
    return request
