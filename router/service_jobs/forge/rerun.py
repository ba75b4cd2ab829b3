"""Starts a CI run's failed jobs again. The request is never repeated once it may have arrived."""

from nightdesk.router.channels.base import ChannelError, CredentialsError
from nightdesk.router.service_jobs.base import ServiceJob
from nightdesk.router.service_jobs.forge import issues, writing
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import ServiceJobError
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.operations import Rerun
from nightdesk.shared.db.schema import Job, Owner, Trigger
from nightdesk.shared.domain.work import pulls
from nightdesk.shared.turns import owners

_MOST = 2  # for one run in one session


async def run(service_job: ServiceJob) -> str:
    asked = Rerun.of(service_job.job)
    forge = writing.hosted(service_job, asked.source)
    if asked.sent:
        raise ServiceJobError("The forge's answer was lost, so the run may or may not have started again.")
    await issues.reachable(forge, asked.repository, public=spaces.is_public(service_job.job.space))
    await service_job.turn.write(_begin)
    try:
        with forge.answers():
            await forge.tracker.rerun(asked.repository, asked.run)
    except ChannelError as error:
        if error.permanent or error.retry_after or isinstance(error, CredentialsError):  # so it is known not to have
            await service_job.turn.write(_set_sent, False)
        raise
    return f"The failed jobs of run {asked.run} have been started again."


def _begin(tx: Tx, owner: Owner) -> None:
    job = owners.SERVICE_JOB.subject(tx, owner)
    session, asked = job.session, Rerun.of(job)
    own = any(
        pulls.on_thread(session, each.thread)
        and each.thread.address.get("repository") == asked.repository
        and each.text.endswith(f"\nrun: {asked.run}")
        for each in tx.rows(Trigger, session_id=session.id, source=asked.source, kind="ci")
    )
    if not (own or writing.requests(tx, session)):
        raise ServiceJobError("That run is not of your own pull request, so starting it takes a member's request.")
    earlier = [each.operation for each in tx.rows(Job, session_id=session.id, by_service=True)]
    if earlier.count(asked.changed(sent=True)) >= _MOST:
        raise ServiceJobError(f"You have started that run again {_MOST} times. Find the cause, or say that you can't.")
    _set_sent(tx, owner, True)


def _set_sent(tx: Tx, owner: Owner, sent: bool) -> None:
    job = owners.SERVICE_JOB.subject(tx, owner)
    job.operation = job.operation.changed(sent=sent)
