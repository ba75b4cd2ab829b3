"""The transactions of a session that another agent carries out: what to do next, and what came of it.

A letter is marked as `sending` before it leaves. If its answer is lost, it is looked for among the agent's tasks, and
never sent again.
"""

from dataclasses import dataclass
from typing import Literal

from nightdesk.router.intake.incoming import Attachment
from nightdesk.router.peers.exchange import AgentError, News, Outgoing
from nightdesk.shared.base import spaces
from nightdesk.shared.base.retries import backoff
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Delegation, File, InboxItem, Message, Owner, Session, Trigger
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.work import delegations, messages, sessions
from nightdesk.shared.domain.work.delegations import Letter
from nightdesk.shared.domain.work.files import store
from nightdesk.shared.settings.agents import Agent
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners

_SHORTEST_WAIT, _LONGEST_WAIT = 0.5, 15  # between looks at a task
_MOST_NOTES = 100
_SEARCHES = 3  # for a letter that may still be on its way
_UNCERTAIN = "I can't tell whether it got my message, and I have not sent that again"


@dataclass(frozen=True)
class Call:
    """What a turn is to ask of the agent."""

    agent: str
    kind: Literal["send", "search", "look", "cancel"]
    task: str | None
    message_id: str = ""  # of the letter to search for


def next_call(tx: Tx, owner: Owner, settings: Settings) -> Call | None:
    """Return the call to make, or park. A task that is open is looked at before anything more is sent for it."""
    session, state = _subject(tx, owner)
    name, agent = session.agent or "", settings.agents.get(session.agent or "")
    if session.live and not (agent and agent.serves(session.space)):
        state.task = state.sending = None
        _fail(tx, session, "is no longer set up here")
    if session.live:
        delegations.mark(tx, session)
    if agent and state.sending:
        return Call(name, "search", state.task, _message_id(session, state.sending))
    if agent and state.task:
        return Call(name, "look" if session.live else "cancel", state.task)
    if agent and session.live and _ready(tx, owner, session, state):
        session.state = "running"
        return Call(name, "send", None)
    _rest(tx, owner, session, state)
    return None


def begin_sending(tx: Tx, owner: Owner) -> tuple[Outgoing, str | None, str | None] | None:
    """Return the next letter with its task and context, and mark it as on its way. With none, park."""
    session, state = _subject(tx, owner)
    if not (letter := _ready(tx, owner, session, state)):
        _rest(tx, owner, session, state)
        return None
    state.sending, session.state = letter.item, "running"
    files = [Attachment(file.name, file.content) for file in tx.rows(File, id=letter.files)]
    hops = delegations.hops(tx, [link.thread for link in session.links]) + 1
    return Outgoing(_message_id(session, letter.item), letter.text, files, hops), state.task, state.context


def arrived(tx: Tx, owner: Owner, news: News, agent: Agent) -> None:
    """Record that the letter on its way has reached the agent, and what the agent made of it."""
    session, state = _subject(tx, owner)
    letter = next((each for each in delegations.waiting(tx, session) if each.item == state.sending), None)
    if letter:
        tx.get_one(InboxItem, letter.item).unread = False
        steps.note(tx, owner, f"Sent to {session.agent}: {letter.text}")
    state.sending, state.since, session.question = None, tx.now, None
    if heard(tx, owner, news, agent):
        _rest(tx, owner, session, state)


def heard(tx: Tx, owner: Owner, news: News, agent: Agent) -> bool:
    """Act on how the task stands, and return whether the turn goes on."""
    session, state = _subject(tx, owner)
    is_over, is_new = news.state in ("done", "failed"), news.digest != state.heard
    state.task, state.context, state.heard = None if is_over else news.task, news.context or state.context, news.digest
    if is_over:
        _in_reach(owner, state)
    if not session.live:  # it was stopped while a letter was on its way
        owners.park(tx, owner, tx.now)
    elif news.state == "done" or news.state == "failed":
        delegations.waiting(tx, session)  # so that only a letter can reopen it
        state.deferred = state.heard = None
        text = f"{session.agent} answers:" if news.state == "done" else f"{session.agent} did not finish the task."
        sessions.finish(tx, session, news.state, f"{text}\n\n{news.text or '(no text)'}", _stored(tx, session, news))
    elif news.state == "question" and is_new:
        session.question, session.asked_at, state.deferred = news.text or "(no text)", tx.now, None
        text = f"{session.agent} asks:\n\n{session.question}"
        steps.note(tx, owner, text)
        sessions.report(tx, session, "question", text, _stored(tx, session, news))
        return True
    else:
        if is_new and session.question:  # it has gone on by itself
            session.question, state.since = None, tx.now
        if is_new and news.text and state.notes < _MOST_NOTES:
            state.notes += 1
            steps.note(tx, owner, f"{session.agent} is working: {headline(news.text, 1000)}")
        if session.question or tx.now < state.since + agent.timeout_seconds:
            return True
        _fail(tx, session, f"did not finish in {agent.timeout_seconds:g} s")
    return False


def not_found(tx: Tx, owner: Owner) -> None:
    session, state = _subject(tx, owner)
    owner.faults += 1
    if owner.faults < _SEARCHES:
        owners.park(tx, owner, tx.now + backoff(owner.faults, _LONGEST_WAIT))
    else:
        _give_up(tx, owner, session, state, "was cut off from me")


def cancelled(tx: Tx, owner: Owner) -> None:
    session, state = _subject(tx, owner)
    steps.note(tx, owner, f"{session.agent} has canceled the task.")
    state.task = state.heard = None
    _in_reach(owner, state)
    owners.park(tx, owner, tx.now)  # it may have been reopened meanwhile


def failed(tx: Tx, owner: Owner, error: AgentError, agent: Agent, *, sending: bool) -> None:
    """Handle a failed call: try again while that may help, and otherwise end the session visibly."""
    session, state = _subject(tx, owner)
    if state.unreached_since is None:
        said = f" ({headline(error.detail, 500)})" if error.detail else ""
        token = agent.token.get_secret_value() if agent.token else None
        steps.note(tx, owner, f"{session.agent} {error}{said.replace(token, '[token]') if token else said}.")
    if sending and error.refused:
        letter, state.sending = state.sending, None
        if state.task and not (error.passing or session.question):  # some take a message only when they have asked
            state.deferred = letter
            owners.park(tx, owner, tx.now)
            return
    state.unreached_since = state.unreached_since or tx.now
    left = state.unreached_since + agent.offline_seconds - tx.now
    if error.passing and left > 0:
        owner.failures += 1
        owners.park(tx, owner, tx.now + min(left, backoff(owner.failures, _LONGEST_WAIT)))
    else:
        _give_up(tx, owner, session, state, str(error))


def abandon(tx: Tx, owner: Owner, cause: str) -> None:
    _give_up(tx, owner, *_subject(tx, owner), cause)


def _give_up(tx: Tx, owner: Owner, session: Session, state: Delegation, cause: str) -> None:
    doubt = f". {_UNCERTAIN}" if state.sending else ""
    state.sending = state.unreached_since = None
    if session.live:  # its task there is then canceled, if that can be done
        _fail(tx, session, f"{cause}{doubt}")
        return
    steps.note(tx, owner, f"The task may still be open: {session.agent} {cause}.")
    state.task = state.heard = None
    owners.reset_failures(owner)
    owners.park(tx, owner)


def _fail(tx: Tx, session: Session, cause: str) -> None:
    """End the session. A report that was handed on in place of being passed on is then all that the asker will get."""
    for report in tx.rows(Trigger, session_id=session.id, kind="report", state=("dispatched", "forwarded")):
        is_told = any(report.id in message.triggers for message in tx.rows(Message, thread_id=report.thread_id))
        if report.sender != session.ref and not is_told:
            messages.say(tx, report.thread, report.text, [report])
    sessions.fail(tx, session, f"the agent {session.agent} {cause}", resumable=False)


def _ready(tx: Tx, owner: Owner, session: Session, state: Delegation) -> Letter | None:
    """Return the next letter if it may go now. Those that were not approved are dropped."""
    for letter in delegations.waiting(tx, session):
        if (verdict := delegations.verdict(tx, letter)) in ("approved", "pending"):
            return letter if verdict == "approved" and state.deferred != letter.item else None
        tx.get_one(InboxItem, letter.item).unread = False
        steps.note(tx, owner, note := f"Nothing was sent to {session.agent}: {letter.approval} is {verdict}.")
        if verdict != "denied" or spaces.is_public(session.space):  # or they have just said so themselves
            sessions.notify(tx, session, note)
    return None


def _rest(tx: Tx, owner: Owner, session: Session, state: Delegation) -> None:
    """Park until there is something to send, or it is time to look again. The longer a task takes, the less often."""
    _in_reach(owner, state)
    if not session.live:
        owners.park(tx, owner)
    elif _ready(tx, owner, session, state):
        owners.park(tx, owner, tx.now)
    elif state.task and not session.question:
        session.state = "running"
        owners.park(tx, owner, tx.now + min(max((tx.now - state.since) / 10, _SHORTEST_WAIT), _LONGEST_WAIT))
    elif state.task or delegations.waiting(tx, session):
        session.state = "waiting"
        owners.park(tx, owner)
    else:
        sessions.stop(tx, session, "a member, who did not approve it")
    if session.live:
        delegations.mark(tx, session)


def _in_reach(owner: Owner, state: Delegation) -> None:
    state.unreached_since = None
    owners.reset_failures(owner)


def _subject(tx: Tx, owner: Owner) -> tuple[Session, Delegation]:
    session = owners.DELEGATION.subject(tx, owner)
    return session, delegations.of(tx, session)


def _message_id(session: Session, item: int) -> str:
    return f"{session.wire_id}-{item}"


def _stored(tx: Tx, session: Session, news: News) -> list[int]:
    return [store(tx, session.space, file.safe_name, file.content, session.id).id for file in news.files]
