"""The tools by which a Worker reaches people: reports, posts, shares and schedules."""

from abc import abstractmethod
from typing import Any, Literal

from pydantic import Field

from nightdesk.daemon.protocol import frames
from nightdesk.shared.base import spaces
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Session, Trigger
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.team import schedules
from nightdesk.shared.domain.work import approvals, inbox, jobs, posts, pulls, sessions
from nightdesk.shared.model import tools
from nightdesk.shared.model.tools import Text, ToolError
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners
from nightdesk.worker.tools.base import READS_ONLY, WorkerTool, start_job

_LOOKED_AT = 500  # of a session's latest triggers
_FILES = "Paths to attach, 20 MB in all."
_NO_PERSON = "a fork reaches no person. Finish, and tell your parent what is needed."
_NO_SCHEDULES = "only work that a member asked for, away from outsiders, can change schedules."
_PUBLIC = "work that outsiders can read speaks only in its own thread."
_NOT_ATTACHED = "nothing was reported, because the files could not be attached"


class Reporting(WorkerTool):
    """A tool that may first have to fetch files from the machine."""

    @abstractmethod
    def deliver(self, tx: Tx, session: Session, files: list[int]) -> str: ...

    def conclude(self, tx: Tx, session: Session, job: Job) -> str:
        if not job.succeeded:
            raise ToolError(f"{_NOT_ATTACHED}: {job.output}")
        return self.deliver(tx, session, job.files)

    def still_running(self, tx: Tx, session: Session, job: Job) -> str:
        jobs.stop(tx, job)
        raise ToolError(f"{_NOT_ATTACHED}: the machine did not answer in time.")


class Report(Reporting):
    """Tell the requester something before you are finished, or ask them a question."""

    text: Text
    wait: bool | None = Field(False, description="True for a question: you rest until someone answers.")
    files: list[str] | None = Field(None, max_length=20, description=_FILES)

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> str | Job:
        _check_heard(session, by_person=bool(self.wait))
        if not self.wait and (apart := pulls.to_answer_apart(tx, session)):
            raise ToolError(f"{apart} are in different threads. Answer each with `comment`, giving its id as `on`.")
        return start_job(tx, session, frames.Fetch(self.files)) if self.files else self.deliver(tx, session, [])

    def deliver(self, tx: Tx, session: Session, files: list[int]) -> str:
        sessions.report(tx, session, "question" if self.wait else "progress", self.text, files)
        if not self.wait:
            return "Reported."
        session.question, session.asked_at, session.continues = self.text, tx.now, False
        session.remind_at, session.reminded = None, False
        return "Asked. The answer will come as an event."


class Finish(Reporting):
    """End the task with your final report. Jobs that are still running are stopped."""

    outcome: Literal["done", "failed"]
    text: Text
    files: list[str] | None = Field(None, max_length=20, description=_FILES)

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> str | Job:
        if any("running" in result.data for result in steps.last_calls(tx, owners.SESSION.of(tx, session))[1]):
            raise ToolError("a command in this reply is still running. See its result, then finish.")
        return start_job(tx, session, frames.Fetch(self.files)) if self.files else "Finished."

    def deliver(self, tx: Tx, session: Session, files: list[int]) -> str:
        return "Finished."  # `afterwards` ends the session, once this result is recorded

    def afterwards(self, tx: Tx, session: Session, job: Job | None) -> bool:
        sessions.finish(tx, session, self.outcome, self.text, job.files if job else ())
        return True


class HandBack(WorkerTool):
    """Return triggers that are not about your task to the Router."""

    triggers: list[str] = Field(min_length=1)

    @classmethod
    def unusable(cls, session: Session, settings: Settings) -> str | None:
        return _NO_PERSON if session.parent_id else None

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> str:
        triggers = []
        for ref in dict.fromkeys(self.triggers):
            trigger = tx.find(Trigger, ref)
            yours = trigger and trigger.session_id == session.id and trigger.state in ("forwarded", "dispatched")
            if not trigger or not yours or trigger.is_report:
                raise ToolError(f"{ref} is not a message that you were given.")
            if pulls.on_thread(session, trigger.thread):
                raise ToolError(f"{ref} is about your own pull request, so nobody else can take it.")
            if session.investigating and trigger is inbox.first_sign(tx, session):
                raise ToolError(f"{ref} is what you are to investigate. If there is nothing to it, finish and say so.")
            if trigger.handed_back:
                raise ToolError(f"{ref} has been handed back before, and the Router chose you. Answer it yourself.")
            triggers.append(trigger)
        for trigger in triggers:
            inbox.hand_back(tx, session, trigger)
            posts.hand_back(tx, session, trigger)
        return "Handed back."


class Post(tools.Post, WorkerTool):
    """Speak elsewhere, or mention people, when asked."""

    trigger: str | None = None

    @classmethod
    def unusable(cls, session: Session, settings: Settings) -> str | None:
        return _NO_PERSON if session.parent_id else _PUBLIC if spaces.is_public(session.space) else None

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> Job:
        return _speak(tx, session, self.trigger, self.to, text=(self.text or "").strip() or None, mention=self.mention)


class Share(tools.Share, WorkerTool):
    @classmethod
    def unusable(cls, session: Session, settings: Settings) -> str | None:
        return _NO_PERSON if session.parent_id else None

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> str | Job:
        _check_heard(session)
        if (
            (post := posts.as_post(self, session.audience[0]))
            and not session.investigating
            and _request(tx, session, None)
        ):
            return _speak(tx, session, None, post.to, text=post.text, shares=True)
        approver = approvals.ANY_MEMBER if session.investigating else session.requester
        approval = approvals.ask_to_share(tx, self, session.audience[0], approver, session)
        session.continues, session.owed = False, []
        return f"{approver} has been asked, as {approval.ref}. Their decision will come as an event."


class Scheduling(WorkerTool):
    @classmethod
    def unusable(cls, session: Session, settings: Settings) -> str | None:
        return _NO_PERSON if session.parent_id else _NO_SCHEDULES if spaces.is_public(session.space) else None


class Schedule(tools.Schedule, Scheduling):
    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> str | Job:
        _check_may_schedule(session)
        schedules.check_asked_by_person(tx, session)
        if self.to:
            return _speak(tx, session, self.trigger, self.to, schedule=self.model_dump())
        return schedules.add(tx, self, session.audience[0], session.requester, settings.zone)


class Unschedule(tools.Unschedule, Scheduling):
    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> str:
        _check_may_schedule(session)
        return schedules.cancel(tx, self.schedule, session.space, session.requester)


def _speak(tx: Tx, session: Session, ref: str | None, to: str, **what: Any) -> Job:
    _check_heard(session)
    if session.investigating:  # any word from a member would let an alert's text speak anywhere
        raise ToolError(READS_ONLY)
    request = posts.check_request(_request(tx, session, ref))
    return jobs.create_service_job(tx, session, operations.Speak(request=request.id, to=to, **what))


def _request(tx: Tx, session: Session, ref: str | None) -> Trigger | None:
    """Return the named request, or else the latest that the session has read."""
    unread = {item.trigger_id for item in inbox.unread(tx, session)}
    given = tx.rows(Trigger, session_id=session.id, state=("dispatched", "forwarded"), newest=True, limit=_LOOKED_AT)
    asking = (each for each in given if (each.addressed or each.follows) and each.id not in unread)
    return next((each for each in asking if ref in (None, each.ref)), None)


def _check_heard(session: Session, *, by_person: bool = True) -> None:
    if by_person and session.parent_id:
        raise ToolError(_NO_PERSON)
    if session.silent:
        raise ToolError("nobody asked for this work, so nobody hears of it until you finish as done.")


def _check_may_schedule(session: Session) -> None:
    _check_heard(session)
    if session.read_only:
        raise ToolError(READS_ONLY if session.investigating else _NO_SCHEDULES)
