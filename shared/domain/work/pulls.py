"""A session's pull requests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Select, select

from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, InboxItem, Pull, Session, Thread, Trigger
from nightdesk.shared.domain.work import listeners, messages
from nightdesk.shared.settings.channel_registry import channel_names

RELAY = "relay"  # the source of a follower's own thread. What is said there is passed to those who asked for the work
WORLD = "world/"  # prefix of a forge's cursor for a repository, which is true if anyone at all can read it
_FINISHED = "its session has finished with it"


def of_session(tx: Tx, session: Session, *states: str) -> list[Pull]:
    """Return the session's pull requests in these states; by default, all that are not merged or closed."""
    every = tx.rows(Pull, session_id=session.id)
    return [pull for pull in every if (pull.state in states if states else pull.state not in ("merged", "closed"))]


def in_repository(tx: Tx, session: Session, repository: str) -> Pull | None:
    return next((pull for pull in of_session(tx, session) if pull.repository == repository), None)


def outstanding(tx: Tx, session: Session) -> bool:
    """Return whether the session has a pull request that is open, or that only waits for approval."""
    return bool(of_session(tx, session, "asked", "approved", "open"))


def followed() -> Select[Pull]:
    return select(Pull).join(Session).where(Pull.state == "open", Session.state.in_(LIVE)).order_by(Pull.id)


def of_opener(tx: Tx, pull: Pull) -> list[Pull]:
    """Return the opener's row for a follower's pull request, unless that row is merged or closed."""
    same = select(Pull).filter_by(source=pull.source, repository=pull.repository, branch=pull.branch)
    return list(tx.scalars(same.where(Pull.id < pull.id, Pull.state.not_in(("merged", "closed")))))


def follower_of(tx: Tx, pull: Pull) -> Session | None:
    """Return the session to which the opener has handed this pull request, if any."""
    with tx.everywhere():
        later = tx.first(Pull, source=pull.source, repository=pull.repository, branch=pull.branch, after=pull.id)
        return later.session if later else None


def is_follower(session: Session) -> bool:
    return any(link.thread.source == RELAY for link in session.root.links)


def is_private_follower(session: Session) -> bool:
    """Return whether this is a follower in a person's private space, of which it must be told nothing."""
    return spaces.person_of(session.space) is not None and is_follower(session)


def is_push_invited(tx: Tx, pull: Pull) -> bool:
    """Return whether failed CI, a conflict or a member called for a push, and nobody has asked since it ended."""
    asked_since = False
    for trigger in _heard(tx, pull):
        if trigger and _invites(trigger, pull):
            return not (asked_since and trigger.reason == _FINISHED)
        asked_since |= trigger is None or trigger.addressed or trigger.role == "outsider"
    return False


def note_finished(tx: Tx, session: Session) -> None:
    """Mark a public session's latest call for a push as finished, for `is_push_invited` to read."""
    for pull in of_session(tx, session, "open") if spaces.is_public(session.space) else []:
        if latest := next((each for each in _heard(tx, pull) if each and _invites(each, pull)), None):
            latest.reason = _FINISHED


def _heard(tx: Tx, pull: Pull) -> list[Trigger | None]:
    """Return the triggers that the session has read since its task, newest first. None stands for a steer."""
    read = tx.rows(InboxItem, session_id=pull.session_id, unread=False, kind=["trigger", "steer"], newest=True)
    return [item.trigger for item in read]


def _invites(trigger: Trigger, pull: Pull) -> bool:
    there = trigger.thread_id == pull.thread_id
    if trigger.kind in ("ci", "conflict"):
        return there and (trigger.kind == "conflict" or trigger.outcome == "failure")
    return trigger.is_members_own and (there or trigger.addressed)


def holds_private(tx: Tx, session: Session) -> bool:
    """Return whether the session's public space is a repository that not everyone is known to be able to read."""
    source, _, place = session.space.removeprefix("public:").partition("/")
    return source in channel_names("forge") and not listeners.cursors(tx, source).get(WORLD + place.lower())


def on_thread(session: Session, thread: Thread) -> bool:
    return any(link.pull and link.thread_id == thread.id for link in session.links)


def is_on_forge(thread: Thread) -> bool:
    return thread.via in channel_names("forge")


def is_inline(trigger: Trigger) -> bool:
    """Return whether this comment, or this answer to one, belongs in a review thread of its own."""
    return is_on_forge(trigger.thread) and "reply_to" in trigger.address


def unanswered(tx: Tx, session: Session) -> list[Trigger]:
    """Return what the session owes an answer to: the inline comments that began it, and all that came since."""
    began = tx.rows(Trigger, session_id=session.id, state="dispatched", addressed=True)
    inline = [trigger for trigger in began if is_inline(trigger) and not _is_answered(tx, session, trigger)]
    return inline + [tx.get_one(Trigger, number) for number in session.owed]


def to_answer_apart(tx: Tx, session: Session) -> str:
    """Return the ids of the unanswered comments, if a report could only be an answer to several threads of them."""
    waiting = unanswered(tx, session)
    if not all(is_on_forge(trigger.thread) for trigger in waiting):
        return ""
    apart = any(len(places(trigger.thread, waiting)) > 1 for trigger in waiting)
    return ", ".join(trigger.ref for trigger in waiting) if apart else ""


def is_settled(tx: Tx, session: Session, thread: Thread) -> bool:
    """Return whether all that was asked in this thread was inline, and has had its answer since the session began."""
    asked = tx.rows(Trigger, session_id=session.id, thread_id=thread.id, addressed=True)
    return bool(asked) and all(is_inline(each) and _is_answered(tx, session, each, session.began_at) for each in asked)


def _is_answered(tx: Tx, session: Session, asked: Trigger, since: float = 0) -> bool:
    reports = tx.rows(Trigger, sender=session.ref, thread_id=asked.thread_id, outcome="done", after=asked.id)
    return any(report.address == asked.address and report.created_at >= since for report in reports)


def places(thread: Thread, triggers: Sequence[Trigger]) -> list[dict[str, Any]]:
    """Return where in the thread an answer to these triggers goes. On a forge, each review thread gets its own."""
    here = [trigger for trigger in triggers if trigger.thread is thread]
    if not any(map(is_inline, here)):
        return [messages.common_address(here)]
    addresses = [trigger.address for trigger in here]
    return [address for index, address in enumerate(addresses) if address not in addresses[:index]]


@dataclass(frozen=True)
class Opened:
    number: int
    url: str
    thread: str  # the name and address that its triggers will have
    address: Mapping[str, Any]


def answers_comments(trigger: Trigger) -> bool:
    """Return whether this report answers pull request comments. It goes out as written: outsiders may read it."""
    own = trigger.session is not None and on_thread(trigger.session, trigger.thread)
    return trigger.is_report and (own or is_inline(trigger))
