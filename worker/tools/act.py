"""A Worker's tool that carries itself out, so that it can live in a module of its own."""

from abc import abstractmethod
from typing import ClassVar

from nightdesk.shared.base.text import json_line
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Session
from nightdesk.shared.domain.team import placement
from nightdesk.shared.domain.work import jobs
from nightdesk.shared.model.tools import Tool, ToolError
from nightdesk.shared.settings.main import Settings


class Act(Tool):
    wait_seconds: ClassVar[float | None] = None  # before it answers `Started`, if not as long as a file operation

    @abstractmethod
    def begin(self, tx: Tx, session: Session, settings: Settings) -> str | Job:
        """Return the result, or a job to await. A slow job answers `Started`, and its result comes as an event."""

    def conclude(self, tx: Tx, session: Session, job: Job) -> str:
        """Return the result of a job that ended in time."""
        if job.state != "exited":
            return json_line(jobs.event(job))
        if not job.succeeded:
            raise ToolError(job.output)
        return job.output


def check_machine(session: Session) -> None:
    if (machine := session.machine) and not placement.may_use(machine, session.space, session.requester):
        raise ToolError(f"the machine {machine.id} has been revoked, so nothing more can run. Finish, and say so.")
