"""`checkout`: gives the session a copy of a granted repository."""

from pydantic import Field

from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Session
from nightdesk.shared.domain.work import jobs
from nightdesk.shared.settings.main import Settings
from nightdesk.worker.tools.forge import InRepository, check_sandbox


class Checkout(InRepository):
    """Clone a granted repository. It says where."""

    ref: str | None = Field(None, max_length=200, description="A branch, tag or commit, or #12 for a pull request.")

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        check_sandbox(tx, session)
        return jobs.create_service_job(tx, session, self.operation("checkout", session, settings))
