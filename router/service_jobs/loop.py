"""Runs service jobs' turns. One parks while a step runs on the machine, and may be repeated after a crash."""

import logging
from collections.abc import Mapping

from nightdesk.daemon.protocol.frames import MAX_OUTPUT_CHARS
from nightdesk.router.access import masking
from nightdesk.router.access.vault import Vault
from nightdesk.router.channels.base import ChannelError, CredentialsError, Forge
from nightdesk.router.search import recall
from nightdesk.router.search.meaning.finder import Finder
from nightdesk.router.service_jobs import page
from nightdesk.router.service_jobs.base import Runners, ServiceJob
from nightdesk.router.service_jobs.forge import branches, by_hand, issues, post, publish, rerun
from nightdesk.shared.base import spaces
from nightdesk.shared.base.broker import Queue
from nightdesk.shared.base.errors import ServiceJobError
from nightdesk.shared.base.retries import backoff
from nightdesk.shared.base.text import clip, headline
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Owner
from nightdesk.shared.domain.work import jobs, sessions
from nightdesk.shared.model.tools import Recall, ToolError
from nightdesk.shared.turns import owners
from nightdesk.shared.turns.runner import GAVE_UP, Turn

log = logging.getLogger(__name__)

SLOTS = 16  # a first fetch of a large repository holds one for minutes
_ATTEMPTS = 8


async def _ci_log(service_job: ServiceJob) -> str:
    asked = operations.CiLog.of(service_job.job)
    return await service_job.forge(asked.source).ci_log(asked.repository, asked.run, asked.job, asked.line)


async def run_recall(finder: Finder | None, service_job: ServiceJob) -> str:
    asked, store = operations.Recall.of(job := service_job.job), service_job.turn.store
    return await recall.answer(store, asked.space, Recall.model_validate(asked.arguments), finder, job.session_id)


_RUNNERS: Runners = {
    "propose": publish.propose,
    "publish": publish.publish,
    "ci_log": _ci_log,
    "rerun": rerun.run,
    "issues": issues.run,
    "post": post.run,
    "page": page.run,
}


class ServiceJobLoop:
    queue: Queue = "errand"

    def __init__(self, forges: Mapping[str, Forge], vault: Vault, more: Runners) -> None:
        self._forges, self._vault, self._runners = forges, vault, _RUNNERS | more

    async def run(self, turn: Turn) -> None:
        if not (found := await turn.write(_next)):
            return
        service_job = ServiceJob(turn, *found, self._forges, self._vault)
        try:
            if (result := await self._runners[service_job.job.operation.type](service_job)) is not None:
                await turn.write(self._end, result, 0)
        except ServiceJobError as error:
            await turn.write(self._end, str(error), 1, error.advice)
        except ToolError as error:
            await turn.write(self._end, str(error), 1)
        except ChannelError as error:
            await turn.write(self._failed, error)

    def give_up(self, tx: Tx, owner: Owner) -> None:
        self._end(tx, owner, f"This failed: {GAVE_UP}.", 1)

    def _end(self, tx: Tx, owner: Owner, output: str, exit_code: int, advice: str = "") -> None:
        """Record the result. The `advice` is for a model, so it is left out where people are told instead."""
        job = owners.SERVICE_JOB.subject(tx, owner)
        pull = jobs.approved_pull(tx, job) if job.session.following else None  # after its last report
        if advice and not (pull or by_hand.asks_for(job)):
            output += f"\n{advice}"
        output = masking.mask(clip(output, MAX_OUTPUT_CHARS), self._vault.to_mask(tx, owner.space))
        jobs.end_service_job(tx, job, "exited", output, exit_code)
        if by_hand.asks_for(job):
            by_hand.ended(tx, job)
        if exit_code and pull:
            cause = "." if spaces.is_public(owner.space) else f": {headline(output, 300)}"
            act = "pushed to" if pull.number or "onto" in pull.wishes else "opened"
            sessions.notify(tx, job.session, f"The approved pull request could not be {act}{cause}")

    def _failed(self, tx: Tx, owner: Owner, error: ChannelError) -> None:
        owner.failures += 1
        job, refused = owners.SERVICE_JOB.subject(tx, owner), isinstance(error, CredentialsError)
        if refused and isinstance(job.operation, operations.Publish):  # no model is left to ask again
            if not job.operation.told:
                cause = "." if spaces.is_public(owner.space) else f": {error}"
                sessions.notify(tx, job.session, f"The pull request waits for the forge to accept my token{cause}")
                job.operation = job.operation.changed(told=True)
            owners.back_off(tx, owner, backoff(min(owner.failures, _ATTEMPTS), 60))
        elif error.permanent or owner.failures >= (2 if refused else _ATTEMPTS):  # an App gets a new token by itself
            # A public session can tell outsiders what it reads, so it learns only what was wrong with its own request.
            its_own = (
                error.permanent
                and not refused
                and job.operation.type in ("checkout", "ci_log", "rerun", "issues", "post")
            )
            log.warning("%s failed: %s", job.ref, error)
            cause = str(error) if its_own or not spaces.is_public(owner.space) else "the operator's log has the cause."
            advice = error.advice if isinstance(error, branches.RefusedPushError) else ""
            self._end(tx, owner, f"The forge failed: {cause}", 1, advice)
        else:
            owners.back_off(tx, owner, max(error.retry_after, backoff(owner.failures, 60)))


def _next(tx: Tx, owner: Owner) -> tuple[Job, list[Job]] | None:
    job = owners.SERVICE_JOB.subject(tx, owner)
    steps = jobs.steps_of(tx, job)
    if job.state == "open" and all(step.state != "open" for step in steps):
        return job, steps
    owners.park(tx, owner)
    return None
