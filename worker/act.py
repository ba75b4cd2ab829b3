"""A Worker's tool that carries itself out, so that it can live in a module of its own."""

from abc import abstractmethod
from typing import ClassVar

from nightdesk.shared.settings import Settings
from nightdesk.shared.store import jobs, placement
from nightdesk.shared.store.database import Tx
from nightdesk.shared.store.schema import Job, Session
from nightdesk.shared.text import json_line
from nightdesk.shared.tools import Tool, ToolError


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
