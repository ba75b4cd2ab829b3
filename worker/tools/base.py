"""The base class of the Worker's tools."""

from typing import ClassVar

from nightdesk.daemon.protocol import frames
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Session
from nightdesk.shared.domain.team import placement
from nightdesk.shared.domain.work import jobs
from nightdesk.shared.model.tools import Action, ToolError
from nightdesk.shared.settings.main import Settings
from nightdesk.worker import results

QUICK_SECONDS, LONGEST_WAIT_SECONDS = 5, 900
READS_ONLY = "an investigation only reads. Suggest it in your report, or hand back a member's request for it."


class WorkerTool(Action[Session, str | Job]):
    """`carry_out` returns the result, or a job to await. A job that outlasts the wait reports later, as an event."""

    wait_seconds: ClassVar[float] = 60  # file operations are quick, but a session's first job waits for its workspace
    yields_to_messages: ClassVar[bool] = False  # a new message ends the wait
    blocks_finish: ClassVar[bool] = False  # if its job outlasts the wait, the same reply may not finish

    @classmethod
    def unusable(cls, session: Session, settings: Settings) -> str | None:
        """Return why this session can never use the tool, or None. It is then not offered, and a call is refused.

        The answer must not change while the session runs, or the provider's cache of its requests is lost.
        """
        return None

    def seconds_to_wait(self) -> float:
        return self.wait_seconds

    def conclude(self, tx: Tx, session: Session, job: Job) -> str:
        """Return the result of a job that ended in time."""
        if job.state != "exited":
            return results.of_command(job)
        if not job.succeeded:
            raise ToolError(results.plain(job.output))
        return results.plain(job.output)

    def still_running(self, tx: Tx, session: Session, job: Job) -> str:
        """Return the result of a job that is still open when the wait ends."""
        job.announce = True
        return f"{job.ref} has been told to stop; an event will confirm it." if job.stopping else f"Started {job.ref}"

    def afterwards(self, tx: Tx, session: Session, job: Job | None) -> bool:
        """Act once the result is recorded. Return True if that has closed the reply's remaining calls."""
        return False


def start_job(tx: Tx, session: Session, operation: frames.Operation) -> Job:
    """Open a job on the session's machine."""
    check_machine(session)
    return jobs.create(tx, session, operations.load(frames.to_json(operation)))


def is_personal(session: Session) -> bool:
    return bool(session.machine and session.machine.owner)


def check_machine(session: Session) -> None:
    if (machine := session.machine) and not placement.may_use(machine, session.space, session.requester):
        raise ToolError(f"the machine {machine.id} has been revoked, so nothing more can run. Finish, and say so.")


def check_none_running(tx: Tx, session: Session, *types: operations.ByService) -> None:
    if busy := next((job for job in jobs.running(tx, session) if job.operation.type in types), None):
        raise ToolError(f"{busy.ref} is still running. Wait for its result first.")
