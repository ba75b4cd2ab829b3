"""`checkout`: gives the session a copy of a granted repository."""

from pydantic import Field

from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Session
from nightdesk.shared.domain.work import jobs
from nightdesk.shared.settings.main import Settings
from nightdesk.worker.tools.base import LONGEST_WAIT_SECONDS, check_none_running
from nightdesk.worker.tools.forge import InCheckout


class Checkout(InCheckout):
    """Clone a granted repository and set it up: in your working directory if that is empty, or else where it says."""

    yields_to_messages = blocks_finish = True

    ref: str | None = Field(None, max_length=200, description="A branch, tag or commit, or #12 for a pull request.")

    def seconds_to_wait(self) -> float:
        return LONGEST_WAIT_SECONDS

    def still_running(self, tx: Tx, session: Session, job: Job) -> str:
        return f"{super().still_running(tx, session, job)}\nLeave its files alone until an event says that it is done."

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        check_none_running(tx, session, "checkout", "propose")
        return jobs.create_service_job(tx, session, self.operation("checkout", session, settings))
