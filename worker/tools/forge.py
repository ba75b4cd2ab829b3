"""The tools that need a forge. A router carries them out, since only routers hold its token."""

from pydantic import Field

from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Session
from nightdesk.shared.domain.work import jobs, pulls
from nightdesk.shared.model.tools import Text, ToolError
from nightdesk.shared.settings import repositories
from nightdesk.shared.settings.channel_registry import has_repositories
from nightdesk.shared.settings.main import Settings
from nightdesk.worker.tools.base import WorkerTool, check_none_running


class InRepository(WorkerTool):
    repository: str

    @classmethod
    def is_offered(cls, settings: Settings) -> bool:
        return has_repositories(settings)

    def operation(self, kind: operations.OnForge, session: Session, settings: Settings) -> operations.Operation:
        granted = repositories.granted(settings, session.space)
        name = next((name for name in granted if name.lower() == self.repository.lower()), None)
        if name is None:
            raise ToolError(f"that repository is not granted here. These are: {', '.join(granted) or 'none'}.")
        return operations.load(self.model_dump() | {"type": kind, "repository": name, "source": granted[name]})


class OpenPullRequest(InRepository):
    """Push your checkout's commits to a branch of your own, and open a pull request. Call it again to push more."""

    title: Text | None = Field(None, max_length=200, description="Needed the first time.")
    body: str | None = Field(None, max_length=30_000)

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        check_sandbox(tx, session)
        if session.parent_id:
            raise ToolError("a fork opens no pull request. Attach a patch to your report.")
        operation = self.operation("propose", session, settings)
        if (pull := pulls.in_repository(tx, session, vars(operation)["repository"])) is None:
            raise ToolError("`checkout` the repository first, and commit your work there.")
        if not pull.number and not (self.title or pull.title):
            raise ToolError("a new pull request needs a `title`.")
        return jobs.create_service_job(tx, session, operation.changed(pull=pull.id))


class CiLog(InRepository):
    """Read the steps of a CI run that failed. With `job` and `line`, read a page of that job's whole log."""

    run: str = Field(max_length=100, coerce_numbers_to_str=True, description="As the CI trigger gives it.")
    job: str | None = Field(None, max_length=300, coerce_numbers_to_str=True, description="A failed job's id or name.")
    line: int | None = Field(None, ge=1, lt=2**31, description="The page's first line.")

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        return jobs.create_service_job(tx, session, self.operation("ci_log", session, settings))


def check_sandbox(tx: Tx, session: Session) -> None:
    if session.machine and session.machine.owner:
        raise ToolError("on a person's own machine, use their own clone and git.")
    check_none_running(tx, session, "checkout", "propose")
