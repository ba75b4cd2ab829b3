"""The tools that need a forge. A router carries them out, since only routers hold its token."""

import re

from pydantic import Field

from nightdesk.daemon.protocol import frames
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Session, Trigger
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.work import approvals, jobs, pulls, sessions
from nightdesk.shared.model.tools import Text, ToolError
from nightdesk.shared.settings import repositories
from nightdesk.shared.settings.channel_registry import has_repositories
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners
from nightdesk.worker.tools.base import READS_ONLY, WorkerTool, check_none_running, is_personal, start_job

_NO_FORK = "a fork writes nothing on the forge. Tell your parent."


class InRepository(WorkerTool):
    repository: str

    @classmethod
    def is_offered(cls, settings: Settings) -> bool:
        return has_repositories(settings)

    @classmethod
    def unusable(cls, session: Session, settings: Settings) -> str | None:
        return None if repositories.granted(settings, session.space) else "no repository is granted here."

    def operation(
        self, kind: operations.OnForge, session: Session, settings: Settings, **more: object
    ) -> operations.Operation:
        granted = repositories.granted(settings, session.space)
        name = next((name for name in granted if name.lower() == self.repository.lower()), None)
        if name is None:
            raise ToolError(f"that repository is not granted here. These are: {', '.join(granted) or 'none'}.")
        return operations.load(self.model_dump() | more | {"type": kind, "repository": name, "source": granted[name]})


class InCheckout(InRepository):
    @classmethod
    def unusable(cls, session: Session, settings: Settings) -> str | None:
        if is_personal(session):
            return "on a person's own machine, use their own clone and git."
        return super().unusable(session, settings)


class OpenPullRequest(InCheckout):
    """Push your commits and open a pull request. Call it again to push more, or to change any of these."""

    blocks_finish = True

    title: Text | None = Field(None, max_length=200)
    body: str | None = Field(None, max_length=30_000)
    draft: bool | None = None
    reviewers: list[Text] | None = Field(None, max_length=15)
    labels: list[Text] | None = Field(None, max_length=15)
    images: list[str] | None = Field(None, max_length=10, description="Paths.")

    @classmethod
    def unusable(cls, session: Session, settings: Settings) -> str | None:
        if session.parent_id:
            return "a fork opens no pull request. Attach a patch to your report."
        return super().unusable(session, settings)

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        check_none_running(tx, session, "checkout", "propose")
        _check_in_turn(tx, session)
        operation = self.operation("propose", session, settings, images=_once(self.images))
        if (pull := pulls.in_repository(tx, session, vars(operation)["repository"])) is None:
            raise ToolError("`checkout` the repository first, and commit your work there.")
        return jobs.create_service_job(tx, session, operation.changed(pull=pull.id))


class CiLog(InRepository):
    """Read a CI run's failed steps, or one job's log from a `line` on. Or `rerun` its failed jobs."""

    run: str = Field(max_length=100, coerce_numbers_to_str=True)
    job: str | None = Field(None, max_length=300, coerce_numbers_to_str=True)
    line: int | None = Field(None, ge=1, lt=2**31)
    rerun: bool | None = Field(None, exclude=True)

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        if not self.rerun:
            return jobs.create_service_job(tx, session, self.operation("ci_log", session, settings))
        _check_may_write(session)
        if session.investigating:
            raise ToolError(READS_ONLY)
        return jobs.create_service_job(tx, session, self.operation("rerun", session, settings, job=None, line=None))


class Issues(InRepository):
    """Read, list or search issues and pull requests."""

    query: str | None = Field(
        None, max_length=200, coerce_numbers_to_str=True, description="#12, or words, is:pr, is:issue, is:closed."
    )
    page: int | None = Field(None, ge=1, le=1000)

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        return jobs.create_service_job(tx, session, self.operation("issues", session, settings))


class Comment(InRepository):
    """Comment or review. With `title` in place of `on`, file an issue."""

    blocks_finish = True

    on: str | None = Field(None, coerce_numbers_to_str=True, description="#12, or a comment's trigger id to answer it.")
    text: Text = Field(max_length=30_000)
    title: Text | None = Field(None, max_length=200)
    inline: list[Text] | None = Field(None, max_length=50, description="Each as PATH:LINE: TEXT")
    images: list[str] | None = Field(None, max_length=10)

    @classmethod
    def unusable(cls, session: Session, settings: Settings) -> str | None:
        return _NO_FORK if session.parent_id else super().unusable(session, settings)

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> str | Job:
        _check_may_write(session)
        _check_in_turn(tx, session)
        operation = self.operation("post", session, settings, images=_once(self.images))
        if bool(self.on) == bool(self.title):
            raise ToolError("give either `on` to comment, or `title` to file an issue.")
        if self.title and self.inline:
            raise ToolError("only a pull request takes `inline`.")
        if not self.on or re.fullmatch("[#!]?[1-9][0-9]{0,8}", self.on):
            return jobs.create_service_job(tx, session, operation)
        self._asked(tx, session)
        return start_job(tx, session, frames.Fetch(self.images)) if self.images else self._answer(tx, session, [])

    def _asked(self, tx: Tx, session: Session) -> Trigger:
        trigger = tx.find(Trigger, self.on or "")
        if not (trigger and trigger.session is session and trigger.addressed and pulls.is_on_forge(trigger.thread)):
            raise ToolError("`on` is a number such as #12, or the id of a comment to you on the forge.")
        if self.inline:
            raise ToolError("an answer takes no `inline`. For a review, give the pull request's number.")
        return trigger

    def _answer(self, tx: Tx, session: Session, files: list[int]) -> str:
        """An answer goes out as a report does, under the same rules, but only to the comment's own thread."""
        asked = self._asked(tx, session)
        same = [each.id for each in pulls.unanswered(tx, session) if each.address == asked.address]
        session.owed = [number for number in session.owed if number not in same]
        sessions.tell_router(tx, session, "done", self.text, files, threads=[asked.thread], answers=[asked])
        rest = ", ".join(each.ref for each in pulls.unanswered(tx, session))
        return f"Answered. Still unanswered: {rest}." if rest else "Answered."

    def conclude(self, tx: Tx, session: Session, job: Job) -> str:
        if job.by_service or not job.succeeded:
            return super().conclude(tx, session, job)
        return self._answer(tx, session, job.files)

    def still_running(self, tx: Tx, session: Session, job: Job) -> str:
        if not job.by_service:
            jobs.stop(tx, job)
            raise ToolError("nothing was sent: the machine did not give the images in time.")
        started = super().still_running(tx, session, job)
        asked = "\nIt waits for a member's approval, and finishing would withdraw it."
        return started + asked if approvals.awaited_by(tx, session) else started


def _once(paths: list[str] | None) -> list[str] | None:
    return paths and list(dict.fromkeys(paths))


def _check_in_turn(tx: Tx, session: Session) -> None:
    """Keep a push or a comment from overtaking a command of the same reply, such as a commit with slow hooks."""
    _, results = steps.last_calls(tx, owners.SESSION.of(tx, session))
    slow = {result.data.get("running") for result in results}
    if any(job.ref in slow and not job.by_service for job in jobs.running(tx, session)):
        raise ToolError("a command in this reply is still running. See its result, then call this again.")


def _check_may_write(session: Session) -> None:
    if session.parent_id:
        raise ToolError(_NO_FORK)
    if session.silent:
        raise ToolError("nobody asked for this work, so it writes nothing on the forge. Say it when you finish.")
