"""The tools for commands and files on the session's machine."""

from pydantic import Field

from nightdesk.daemon.protocol import frames
from nightdesk.shared.base.text import json_line
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Session
from nightdesk.shared.domain.work import forks, jobs, sessions
from nightdesk.shared.model.tools import Text, ToolError
from nightdesk.shared.settings.main import Settings
from nightdesk.worker.tools.base import WorkerTool, start_job


class Shell(WorkerTool):
    command: Text
    timeout_seconds: float | None = Field(None, gt=0, le=30 * 86400, description="Default: no limit.")

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        return start_job(tx, session, frames.Command(self.command, self.timeout_seconds))

    def conclude(self, tx: Tx, session: Session, job: Job) -> str:
        return json_line(jobs.event(job))


class Bash(Shell):
    """Run a shell command and get its exit code and output. If it is still running after 5 seconds, or a
    message arrives, you get `Started` and a job id, and the result comes later as an event."""

    wait_seconds = 5
    yields_to_messages = blocks_finish = True


class Start(Shell):
    """Start a slow shell command and get its job id at once. The result comes later as an event."""

    wait_seconds = 0


class Stop(WorkerTool):
    """End a job and every process that it started."""

    job: str

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> str | Job:
        if child := next((each for each in forks.live(tx, session) if each.ref == self.job), None):
            sessions.stop(tx, child, sessions.PARENT)
            return f"Stopped {child.ref}."
        if (job := _command(tx, session, self.job)).state != "open":
            return f"{job.ref} had already ended ({job.state})."
        job.announce = False
        jobs.stop(tx, job)
        return job

    def conclude(self, tx: Tx, session: Session, job: Job) -> str:
        return json_line(jobs.event(job))


class Output(WorkerTool):
    """Read a page of the output of a job that is still running, or whose result was `truncated`. Any other result
    already holds all of its output."""

    job: str
    offset: int | None = Field(None, ge=0, lt=2**53, description="In bytes. Default: the last page.")

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> str | Job:
        if (job := _command(tx, session, self.job)).by_service:
            return f"{job.ref} is still running." if job.state == "open" else job.output
        return start_job(tx, session, frames.Output(job.wire_id, self.offset))

    def conclude(self, tx: Tx, session: Session, job: Job) -> str:
        if job.succeeded and not job.truncated and _command(tx, session, self.job).state != "open":
            return f"{job.output}\n[{self.job} has ended, and there is no more output.]".lstrip()
        return super().conclude(tx, session, job)


class Read(WorkerTool):
    """Read a text file, a page at a time."""

    path: Text
    line: int = Field(1, ge=1, lt=2**53, description="The first line to show.")

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        return start_job(tx, session, frames.Read(self.path, self.line))


class Write(WorkerTool):
    """Create or replace a text file. One that exists keeps its encoding and line endings."""

    path: Text
    content: str

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        return start_job(tx, session, frames.Write(self.path, self.content))


class Edit(WorkerTool):
    """Replace text in a file. `old` must occur exactly once."""

    path: Text
    old: str = Field(min_length=1)
    new: str

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        return start_job(tx, session, frames.Edit(self.path, self.old, self.new))


def _command(tx: Tx, session: Session, ref: str) -> Job:
    job = tx.find(Job, ref)
    if job is None or job.session_id != session.id or not (job.announce or job.operation.type == "command"):
        running = ", ".join(job.ref for job in jobs.running(tx, session)) or "none"
        raise ToolError(f"you have no command with that job id. Running now: {running}.")
    return job
