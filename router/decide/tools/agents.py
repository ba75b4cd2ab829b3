"""`delegate`, which hands a task to another agent, and the rules for what goes to one and comes back."""

from collections.abc import Sequence

from pydantic import Field

from nightdesk.router.decide import dispatch
from nightdesk.router.decide.decision import Decision
from nightdesk.router.decide.tools.base import OnTriggers
from nightdesk.router.intake.incoming import MAX_FILES_BYTES
from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Session, Trigger, TriggerState
from nightdesk.shared.domain.work import approvals, delegations, inbox, pulls, sessions
from nightdesk.shared.model.tools import Text, ToolError
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners

MAX_CHARS = 20_000


class Delegate(OnTriggers):
    """Give a task to one of the `agents`, if asked to or if it suits better than a Worker."""

    triggers: list[str] = Field(min_length=1)
    agent: str
    text: Text = Field(description="All that it is told. The triggers' files go too, even older ones'.")

    @classmethod
    def is_offered(cls, settings: Settings) -> bool:
        return bool(settings.agents)

    def act(self, tx: Tx, decision: Decision, named: list[Trigger], settings: Settings) -> str:
        if not (named := [trigger for trigger in named if trigger.state != "ignored"]):
            raise ToolError("none of these triggers is waiting for a decision.")
        _, older = decision.resolve(self.refs)
        refuse_agents_words([*named, *older], settings)
        asking, requester, approver = _check(tx, decision.space, self.agent, self.text, named, settings)
        files = _files(tx, [*older, *named])
        if any(_is_same(each.session, self.agent, self.text, tx.now) for each in named):
            raise ToolError(f"{self.agent} has just been given this.")
        rounds = dispatch.next_round(named)
        session = sessions.create(
            tx, decision.space, requester, self.text, speculative=False, cause=asking, agent=self.agent
        )
        session.rounds = rounds
        owners.DELEGATION.of(tx, session)
        for trigger in named:
            _hand(session, trigger, "dispatched")
        return _write(tx, decision, session, self.text, files, approver, asking)


def follow_up(
    tx: Tx,
    decision: Decision,
    session: Session,
    text: str,
    named: list[Trigger],
    older: list[Trigger],
    settings: Settings,
) -> str:
    """Carry out a `steer` of an agent's session. Only its text is sent, never the words of its triggers."""
    assert session.agent
    given = [trigger for trigger in (*older, *named) if not _is_from(trigger, session)]
    refuse_agents_words(given, settings)
    asking, _, approver = _check(tx, session.space, session.agent, text, named, settings, session)
    files = _files(tx, given)
    session.rounds = dispatch.next_round(named)
    if not session.live:
        sessions.reopen(tx, session, asking)
    for trigger in named:
        if _is_from(trigger, session):
            trigger.state, trigger.reason = "forwarded", f"the Router steered {session.ref} instead"
        else:
            _hand(session, trigger, "forwarded")
    return _write(tx, decision, session, text, files, approver, asking)


def refuse_agents_words(triggers: Sequence[Trigger], settings: Settings) -> None:
    """Refuse to act on an untrusted agent's report. It is an outsider's text, so a member reads it first."""
    for trigger in triggers:
        if (name := trigger.agent) and not (name in settings.agents and settings.agents[name].trusted):
            raise ToolError(f"{trigger.ref} is from {name}, an outside agent, and directs no work. Pass it on.")


def _check(
    tx: Tx, space: str, name: str, text: str, named: list[Trigger], settings: Settings, session: Session | None = None
) -> tuple[Trigger, str, str | None]:
    """Return the trigger that asks for this, who waits on it, and who has to approve. Or refuse."""
    agent = settings.agents.get(name)
    if agent is None or not agent.serves(space):
        known = ", ".join(each for each, its in settings.agents.items() if its.serves(space)) or "none"
        raise ToolError(f"there is no agent {headline(name, 40)} here. Agents: {known}.")
    if not (askers := [(trigger, asker) for trigger in named if (asker := _asker(trigger, session))]):
        raise ToolError("an agent gets only work that someone asked for, named in `triggers`.")
    asking, asker = askers[0]
    if delegations.hops(tx, [trigger.thread for trigger in named]) >= delegations.MAX_HOPS:
        raise ToolError("too many agents have passed this on already. Dispatch it, or reply.")
    if len(text) > MAX_CHARS:
        raise ToolError(f"an agent gets up to {MAX_CHARS:,} characters.")
    if agent.trusted:
        return asking, asker, None
    approver, asked_in = (approvals.ANY_MEMBER, spaces.TEAM) if spaces.is_public(space) else (asker, space)
    with tx.everywhere():
        approvals.check_room(tx, asked_in, approver)
    return asking, asker, approver


def _files(tx: Tx, triggers: list[Trigger]) -> list[int]:
    files = list(dict.fromkeys(file for trigger in triggers if not trigger.withheld for file in trigger.files))
    if delegations.size_of(tx, files) > MAX_FILES_BYTES:
        raise ToolError(f"an agent gets up to {MAX_FILES_BYTES // 2**20} MiB of files.")
    return files


def _asker(trigger: Trigger, steered: Session | None) -> str | None:
    """Return who waits on the trigger: the member or peer who wrote it, or who asked for the work that it reports.

    As with a Worker, an answer in the thread where the agent's question was put needs no mention.
    """
    if trigger.is_report:
        session = None if pulls.answers_comments(trigger) else trigger.session
        return session.requester if session and not session.read_only else None
    may_ask = trigger.role == "member" or spaces.is_peer(trigger.sender)
    answers = steered and steered.question and trigger.kind == "message" and trigger.thread in steered.audience
    return trigger.sender if may_ask and (trigger.addressed or trigger.follows or answers) else None


def _is_from(trigger: Trigger, session: Session | None) -> bool:
    return trigger.is_report and session is not None and trigger.sender == session.ref


def _is_same(session: Session | None, agent: str, text: str, now: float) -> bool:
    return session is not None and (session.agent, session.brief, session.created_at) == (agent, text, now)


def _hand(session: Session, trigger: Trigger, state: TriggerState) -> None:
    inbox.link(session, trigger.thread, asked=True)
    trigger.state, trigger.reason, trigger.session = state, None, session
    trigger.thread.session = trigger.thread.live_session or session


def _write(
    tx: Tx, decision: Decision, session: Session, text: str, files: list[int], approver: str | None, asking: Trigger
) -> str:
    if not (approval := delegations.write(tx, session, text, files, approver, asking.thread)):
        return f"It is on its way to {session.agent}, as {session.ref}. The answer comes as a report."
    decision.held.update(session.audience)
    return f"{approver} has been asked, as {approval.ref}. If they approve, {session.ref} sends it to {session.agent}."
