"""The tools for commands and files on the session's machine."""

import re

from pydantic import Field

from nightdesk.daemon.protocol import frames
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Session
from nightdesk.shared.domain.work import forks, inbox, jobs, sessions
from nightdesk.shared.model.tools import Text, ToolError
from nightdesk.shared.settings.main import Settings
from nightdesk.worker import results
from nightdesk.worker.tools.base import LONGEST_WAIT_SECONDS, QUICK_SECONDS, WorkerTool, is_personal, start_job

_IMAGE = re.compile(r"\.(png|jpe?g|gif|webp)$", re.IGNORECASE)


class Shell(WorkerTool):
    command: Text
    timeout_seconds: float | None = Field(None, gt=0, le=30 * 86400, description="Default: no limit.")

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        return start_job(tx, session, frames.Command(self.command, self.timeout_seconds))

    def conclude(self, tx: Tx, session: Session, job: Job) -> str:
        return results.of_command(job)


class Bash(Shell):
    """Run a shell command. If it outlasts the wait, or a message arrives, you get `Started`, and later an event."""

    wait_seconds = QUICK_SECONDS
    yields_to_messages = blocks_finish = True

    wait: float | None = Field(
        None, alias="wait_seconds", gt=0, description="Default: 5. Raise it for tests or builds."
    )

    def seconds_to_wait(self) -> float:
        return min(self.wait or self.wait_seconds, LONGEST_WAIT_SECONDS)


class Start(Shell):
    """Start a server, or a command to run while you do other work. An event gives its result."""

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
        return results.of_command(job)


class Output(WorkerTool):
    """Read a page of the output of a job that is still running, or whose result was `truncated`."""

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
    """Read a page of a text file, with its lines numbered, or look at an image."""

    path: Text
    line: int = Field(1, ge=1, lt=2**53, description="The first line to show.")
    lines: int | None = Field(None, ge=1, lt=2**53, description="How many.")

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        if _IMAGE.search(self.path):
            return start_job(tx, session, frames.Fetch([self.path]))
        return start_job(tx, session, frames.Read(self.path, self.line, self.lines))

    def conclude(self, tx: Tx, session: Session, job: Job) -> str:
        if not job.succeeded:
            return super().conclude(tx, session, job)
        if job.operation.type == "read":
            return results.numbered(job.output, self.line)
        inbox.put(tx, session, "note", jobs.image_event(job))  # most providers take no image in a tool's result
        return "The image follows."


class Search(WorkerTool):
    """List the files under a folder, or with `pattern` the lines in them that match. Prefer it to a command."""

    path: Text = "."
    names: Text | None = Field(None, max_length=200, description="Only files of such a name, as in *.py.")
    pattern: Text | None = Field(None, max_length=1000, description="An extended regular expression.")

    @classmethod
    def unusable(cls, session: Session, settings: Settings) -> str | None:
        return None if is_personal(session) else "here `bash` can list and search files."

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        return start_job(tx, session, frames.Search(self.path, self.names, self.pattern))


class Write(WorkerTool):
    """Create or replace a text file."""

    path: Text
    content: str

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        return start_job(tx, session, frames.Write(self.path, self.content))


class Edit(WorkerTool):
    """Replace text in a file. `old` must occur exactly once, unless `all` is true."""

    path: Text
    old: str = Field(min_length=1)
    new: str
    all: bool | None = False

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        return start_job(tx, session, frames.Edit(self.path, self.old, self.new, bool(self.all)))


def _command(tx: Tx, session: Session, ref: str) -> Job:
    job = tx.find(Job, ref)
    if job is None or job.session_id != session.id or not (job.announce or job.operation.type == "command"):
        running = ", ".join(job.ref for job in jobs.running(tx, session)) or "none"
        raise ToolError(f"you have no command with that job id. Running now: {running}.")
    return job
