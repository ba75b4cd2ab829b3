"""Hands a pull request to a fresh session, when the one that opened it knows more than its readers may.

The follower lives in the readers' space, so it has nothing to give away. The opener keeps a row for the branch, but no
tie to the thread: it hears no comment, answers none, and pushes only what is approved.
"""

from typing import Any

from nightdesk.router.intake import briefing
from nightdesk.shared.base import spaces
from nightdesk.shared.base.spaces import public_space
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Pull, Session, Thread, Trigger
from nightdesk.shared.domain.work import inbox, pulls, sessions
from nightdesk.shared.domain.work.pulls import Opened
from nightdesk.shared.settings.channel_registry import CHANNELS
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners


def is_needed(tx: Tx, pull: Pull, *, public: bool) -> bool:
    """Return whether the pull request needs a follower, because its session knows more than its readers may.

    A follower in a private space may speak freely only on the pull request that it was made for.
    """
    if spaces.is_public(pull.space):
        return False
    handed_to_it = pulls.is_follower(pull.session) and tx.first(Pull, session_id=pull.session_id) is pull
    return public or (pull.space != spaces.TEAM and not handed_to_it)


def opened(tx: Tx, pull: Pull, there: Opened, granted_to: str) -> Pull:
    """Give a newly opened pull request to the session that is to follow it, and return that session's row for it."""
    pull.number, pull.url = there.number, there.url
    public = bool(there.address.get("public"))
    with tx.everywhere():
        if is_needed(tx, pull, public=public):
            space = public_space(pull.source, pull.repository) if public else granted_to
            pull.state, pull = "new", _copy(tx, pull, _follower(tx, pull, space, there.thread))
        key: dict[str, Any] = {"space": pull.space, "source": pull.source, "name": there.thread}
        thread = tx.first(Thread, **key) or tx.insert(Thread(**key))
        thread.via, thread.address, thread.session = pull.source, dict(there.address), pull.session
        pull.state, pull.thread = "open", thread
        inbox.link(pull.session, thread, asked=False).pull = True
        tx.flush()
    return pull


def catch_up_all(tx: Tx, settings: Settings) -> None:
    for pull in tx.scalars(pulls.followed()).all():
        catch_up(tx, pull, settings)


def catch_up(tx: Tx, pull: Pull, settings: Settings) -> None:
    """Hand a pull request to a follower if its opener still has it, as in a store from before there were followers."""
    session, thread = pull.session, pull.thread
    if not (thread and pull.number and is_needed(tx, pull, public=bool(thread.address.get("public")))):
        return
    there = Opened(pull.number, pull.url or "", thread.name, thread.address)
    comments = _take_comments(tx, session, thread)
    session.links = [link for link in session.links if link.thread is not thread]
    thread.via, thread.address, thread.session = None, {}, None
    listed = CHANNELS[pull.source].settings_in(settings).repositories.get(pull.repository)
    taken = opened(tx, pull, there, listed.space if listed else pull.space)
    for comment in comments:
        comment.space, comment.thread = taken.space, tx.get_one(Thread, taken.thread_id)
        briefing.brief_follower(tx, taken.session, settings)
        inbox.forward(tx, taken.session, comment)
    sessions.end_if_idle(tx, session)


def _take_comments(tx: Tx, session: Session, thread: Thread) -> list[Trigger]:
    """Remove from the session, and return, the thread's comments that it has yet to read or to answer."""
    found = tx.rows(Trigger, id=list(session.owed), thread_id=thread.id)
    session.owed = [number for number in session.owed if number not in {each.id for each in found}]
    for item in inbox.unread(tx, session):
        if item.trigger and item.trigger.thread is thread and not item.trigger.is_report:
            item.unread = False
            found.append(item.trigger)
    return found


def _follower(tx: Tx, pull: Pull, space: str, name: str) -> Session:
    """Create the follower, parked until something happens. Of the opener's words it gets only the posted ones."""
    opener, brief = pull.session, f"Follow {pull.url}: {headline(pull.title)}"
    session = sessions.create(
        tx, space, opener.requester, brief, speculative=opener.speculative, cause=opener, state="waiting"
    )
    session.following, session.result, session.investigating = True, f"Took over {pull.url}", opener.investigating
    owners.SESSION.of(tx, session)
    askers = {"threads": [thread.id for thread in opener.audience]}
    relay = Thread(space=space, source=pulls.RELAY, name=f"those who asked for {name}", mode="mention", address=askers)
    inbox.link(session, tx.insert(relay), asked=True)
    return session


def _copy(tx: Tx, pull: Pull, session: Session) -> Pull:
    same = ["source", "repository", "branch", "base", "title", "body", "footer", "head", "earlier_heads"]
    same += ["number", "url"]
    return tx.insert(Pull(space=session.space, session=session, **{name: getattr(pull, name) for name in same}))
