"""Carries out a Worker's `post`, or a `schedule` with a place, whose names only the channels can look up."""

from nightdesk.router.service_jobs.base import ServiceJob
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval, Owner, Session, Trigger
from nightdesk.shared.domain.team.places import FindPlace, Place, PlaceError, UnknownError, Wish
from nightdesk.shared.domain.work import approvals, jobs, posts
from nightdesk.shared.model import tools
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.turns import owners

_INSTEAD = " Your final report will no longer be posted there, unless you `post` again with no text."


async def run(find: FindPlace, zone: str, service_job: ServiceJob) -> None:
    """The job ends in the transaction that acts on it, so a repeat after a crash posts nothing twice."""
    asked = operations.Speak.of(service_job.job)
    place: Place | None = None
    try:
        place = await find(Wish(asked.request, asked.to, tuple(asked.mention or ())))
    except PlaceError as error:
        if not (asked.shares and isinstance(error, UnknownError)):
            raise ToolError(error.result.removeprefix("Error: ")) from None

    def act(tx: Tx, owner: Owner) -> None:
        job = owners.SERVICE_JOB.subject(tx, owner)
        if job.state == "open":
            jobs.end_service_job(tx, job, "exited", _act(tx, job.session, asked, place, zone), 0)

    await service_job.turn.write(act)


def _act(tx: Tx, session: Session, asked: operations.Speak, place: Place | None, zone: str) -> str:
    request = posts.check_request(tx.get(Trigger, asked.request))
    if place is None:
        share = tools.Share(thread=asked.to, text=asked.text or "")
        return _wait(session, approvals.ask_to_share(tx, share, request.thread, request.sender, session))
    if asked.schedule:
        return posts.schedule(tx, tools.Schedule.model_validate(asked.schedule), request, place, zone)
    if not asked.text:
        return f"Arranged. Tell them: {posts.when_done(tx, request, place, session)}"
    instead = _INSTEAD if posts.replaced_by_own(tx, request, place, session) else ""
    if approval := posts.now(tx, request, place, asked.text, session):
        return _wait(session, approval) + instead
    return f"It is on its way to {place.label}. They are told when it has arrived.{instead}"


def _wait(session: Session, approval: Approval) -> str:
    session.continues, session.owed = False, []
    return f"{approval.approver} has been asked, as {approval.ref}. Their decision will come as an event."
