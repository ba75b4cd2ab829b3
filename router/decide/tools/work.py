"""The tools that start, steer and stop work, or decide that none is needed."""

from pydantic import Field

from nightdesk.router.decide import dispatch, on_call
from nightdesk.router.decide.decision import Decision, RouterTool, is_request
from nightdesk.router.decide.tools import agents
from nightdesk.router.decide.tools.base import OnTriggers
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Session, Trigger
from nightdesk.shared.domain.work import budgets, pulls, sessions
from nightdesk.shared.model.tools import Text, ToolError
from nightdesk.shared.settings.main import Settings

_NONE_WAITS = "none of these triggers is waiting for a decision."


class Dispatch(OnTriggers):
    """Start a Worker on a request that needs files read or changed, or commands run. Later messages in these
    triggers' threads go straight to it."""

    starts_work = True

    triggers: list[str] = Field(min_length=1, description="The ids of the triggers that it is for.")
    brief: Text = Field(description="The goal, and what counts as done.")
    speculative: bool | None = Field(None, description="True if nobody asked: silent unless it succeeds.")
    machine: str | None = Field(None, description="Only if the requester wants it done on a particular one.")

    def act(self, tx: Tx, decision: Decision, named: list[Trigger], settings: Settings) -> str:
        _refuse_answers(named)
        if not named:
            raise ToolError(_NONE_WAITS)
        _, older = decision.resolve(self.refs)
        agents.refuse_agents_words([*named, *older], settings)
        if _is_incident(named):
            session, joined = on_call.investigate(tx, self.brief, _waiting(named), settings, older)
            return f"Attached to {session.ref}, which is on this incident." if joined else f"Dispatched {session.ref}."
        if all(t.follows and t.thread.mode == "mention" for t in named) and self.speculative:
            raise ToolError("this room wants no work that nobody asked for.")
        if not any(t.urgent or t.follows for t in named) and not budgets.may_speak_unasked(tx, settings.budget):
            raise ToolError("today's limit on unasked messages is reached, so start no unasked work.")
        speculative = False if self.speculative is None and any(t.follows for t in named) else self.speculative
        talk = decision.talk_before(named)
        session = dispatch.dispatch(tx, self.brief, named, settings, older, speculative, self.machine, talk=talk)
        return f"Dispatched {session.ref}."


class Steer(OnTriggers):
    """Give a session new information or instructions. Reopens it if it has ended."""

    implies_trigger = True

    session: str
    text: Text
    triggers: list[str] | None = Field(None, description="The ids of triggers to hand to it.")

    def act(self, tx: Tx, decision: Decision, named: list[Trigger], settings: Settings) -> str:
        _refuse_answers(named)
        session = decision.session(self.session)
        if self.triggers and not named:
            raise ToolError(_NONE_WAITS)
        if session.agent:
            _, older = decision.resolve(self.refs)
            return agents.follow_up(tx, decision, session, self.text, named, older, settings)
        agents.refuse_agents_words(named or decision.batch, settings)
        if signs := _signs_for(session, named):
            taker = on_call.attach(tx, session, _waiting(signs), settings)
            named = [trigger for trigger in named if trigger not in signs]
            if not named and not (taker is session and session.at_work):
                return _attached(session, taker)
        dispatch.steer(tx, session, self.text, named, after_report=any(t.is_report for t in decision.batch))
        return f"Steered {session.ref}."


class Attach(OnTriggers):
    """Give a session other threads about the same incident. Each then gets its outcome."""

    session: str
    triggers: list[str] = Field(min_length=1)

    def act(self, tx: Tx, decision: Decision, named: list[Trigger], settings: Settings) -> str:
        if not named:
            raise ToolError(_NONE_WAITS)
        taker = session = decision.session(self.session)
        if session.agent:
            raise ToolError(f"{session.ref} is with another agent, which takes no other threads. Reply or dispatch.")
        if signs := _signs_for(session, named):
            taker = on_call.attach(tx, session, _waiting(signs), settings)
        if others := [trigger for trigger in named if trigger not in signs]:
            dispatch.attach(tx, session, others)
        return _attached(session, taker)


class Stop(OnTriggers):
    """Stop a session and its jobs. Those who asked for it are told."""

    implies_trigger = True

    session: str
    triggers: list[str] | None = Field(None, description="The ids of the triggers that ask for this.")

    def act(self, tx: Tx, decision: Decision, named: list[Trigger], settings: Settings) -> str:
        asking = [trigger for trigger in named if trigger.addressed or trigger.follows]
        member = next((trigger.sender for trigger in asking if is_request(trigger)), None)
        if not (session := decision.session(self.session, stopped_by=member)).live:
            return f"{session.ref} had already ended ({session.state})."
        has_cause = (t.role == "member" or (t.is_report and t.session is session) for t in decision.batch)
        if session.investigating and not any(has_cause):  # or an alert's text could end it
            raise ToolError(f"{session.ref} is an investigation, which is stopped only for a member or the Watchdog.")
        if not asking:
            agents.refuse_agents_words([t for t in decision.batch if t.session is not session], settings)
        by = asking[0].sender if asking else settings.name
        sessions.stop(tx, session, by)
        decision.stopped.append((session, by, asking))
        return f"Stopped {session.ref}."


class Ignore(RouterTool):
    """Record that these triggers need nothing."""

    failure_holds_replies = False

    triggers: list[str]

    def order(self) -> int:
        return 3

    def carry_out(self, tx: Tx, decision: Decision, settings: Settings) -> str:
        """A Worker's report on work that a person asked for is their answer, so it stays to be passed on."""
        awaited = []
        for t in (trigger for trigger in decision.resolve(self.refs)[0] if trigger.state == "pending"):
            if t.is_report and t.source == "worker" and t.session and not t.session.speculative:
                awaited.append(t.ref)
            else:
                t.state, t.reason = "ignored", "the Router chose to"
        if awaited:
            raise ToolError(f"someone is waiting for {', '.join(awaited)}. Pass it on with `reply`.")
        return "Ignored."


def _is_incident(named: list[Trigger]) -> bool:
    """A member's request is ordinary work, unless a page comes with it."""
    is_asked = any(trigger.urgent or trigger.follows for trigger in named)
    return any(trigger.page if is_asked else on_call.is_sign(trigger) for trigger in named)


def _signs_for(session: Session, named: list[Trigger]) -> list[Trigger]:
    """Return the triggers that reach the session as signs of an incident, and not as talk."""
    if session.read_only:
        return [t for t in named if on_call.is_sign(t) or (session.investigating and not (t.urgent or t.follows))]
    return [trigger for trigger in named if trigger.page]


def _attached(chosen: Session, taker: Session) -> str:
    return f"Attached to {taker.ref}." if taker is chosen else f"{chosen.ref} can't take that, so {taker.ref} has it."


def _waiting(signs: list[Trigger]) -> list[Trigger]:
    """Leave out what an earlier call has taken, as the first takes a whole storm, and rooms that are only observed."""
    heard = [t for t in signs if not t.is_report and (t.addressed or t.thread.mode != "observe")]
    if waiting := [trigger for trigger in heard if trigger.state == "pending"]:
        return waiting
    raise ToolError(_NONE_WAITS)


def _refuse_answers(named: list[Trigger]) -> None:
    if answer := next(filter(pulls.answers_comments, named), None):
        raise ToolError(f"{answer.ref} answers comments on a pull request. Pass it on with `reply`.")
