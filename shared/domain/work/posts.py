"""Speaking somewhere else at a member's request: now, when a session is done, or on a schedule.

A text that would reach new readers, or whose place is in doubt, goes out only once the asker has approved it.
"""

from collections.abc import Sequence
from typing import Any

from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import clip, headline, steer_event
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import TO_POST, Approval, Message, Post, Session, Thread, Trigger
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.team import schedules
from nightdesk.shared.domain.team.places import Place
from nightdesk.shared.domain.work import approvals, inbox, messages
from nightdesk.shared.model import tools
from nightdesk.shared.model.tools import ToolError

_NEAR_THREADS = 4
_ANSWERED_CHARS = 600


def may_direct(trigger: Trigger) -> bool:
    """Return whether the trigger can have something posted: a member's request or reminder, away from outsiders."""
    asks = bool(trigger.addressed or trigger.follows) and trigger.role == "member" and not trigger.withheld
    return asks and not spaces.is_public(trigger.space)


def given_to(request: Trigger) -> Session | None:
    return request.session if request.state in ("dispatched", "forwarded") else None


def as_post(share: tools.Share, here: Thread) -> tools.Post | None:
    """Return the post that a share amounts to, or None if it names a thread by space, or one of the API."""
    among_api_threads = here.source == messages.API and not share.thread.startswith(("#", "@"))
    if among_api_threads or share.space not in (None, spaces.TEAM) or spaces.is_public(here.space):
        return None
    return tools.Post(to=share.thread, text=share.text)


def now(tx: Tx, request: Trigger, place: Place, text: str, by: Session | None = None) -> Approval | None:
    """Post the text, or return the approval that it waits for. The session `by` hears the decision."""
    replaced = replaced_by_own(tx, request, place, by) if by else []
    place = _keeping_mentions(place, replaced)
    if _why_ask(tx, request, place, text):
        approvals.check_room(tx, request.space, request.sender)
    _withdraw(replaced)
    return _send(tx, _record(tx, request, place), text, by=by)


def replaced_by_own(tx: Tx, request: Trigger, place: Place, session: Session) -> list[Post]:
    """Return the waiting posts that the session's own words there replace, so that nothing is announced twice.

    The asker's own notice of the end is not among them: they may be relying on it.
    """
    return [] if _is_for_asker(request, place) else _waiting(tx, place, session_id=session.id, trigger_id=request.id)


def when_done(tx: Tx, request: Trigger, place: Place, session: Session, text: str | None = None) -> str:
    """Have the session's outcome, or else this text, posted when it is done. Return what to tell the asker."""
    _withdraw(earlier := _waiting(tx, place, session_id=session.id, person=request.sender))
    place = _keeping_mentions(place, earlier)
    post = _record(tx, request, place)
    post.session_id, post.text = session.id, text
    first = " I will show you the text first." if _why_ask(tx, request, place, text) else ""
    return f"When {session.ref} is done, I will post in {place.described}.{first}"


def is_over(session: Session, request: Trigger, place: Place) -> bool:
    """Return whether there is an outcome to post now. An asker's own notice waits for the pull request's end."""
    at_rest = session.following and session.state == "waiting" and request.id not in session.owed
    return not session.live or (at_rest and not _is_for_asker(request, place))


def outcome_now(tx: Tx, request: Trigger, place: Place, session: Session, text: str | None) -> Approval | None:
    """Post the outcome that the session has given already, or return the approval that it waits for."""
    if (ending := "done" if session.live else session.state) != "done" and not _is_for_asker(request, place):
        raise ToolError(f"{session.ref} has no outcome to post: it ended as {ending}. Tell them so, or give `text`.")
    post = _record(tx, request, place)
    post.text = text
    report = tx.first(Trigger, sender=session.ref, source="worker", kind="report", newest=True)
    files = report.files if report and report.outcome == ending else ()
    return _settle(tx, post, session, ending, session.result or "", files)


def settle(
    tx: Tx, session: Session, ending: str, text: str, files: Sequence[int] = (), *, goes_on: bool = False
) -> None:
    """Carry out the posts that wait for this outcome.

    If the session `goes_on`, a request that it has yet to read waits for the next outcome. If it also follows a pull
    request, so does any that it was not given.
    """
    unread = {item.trigger_id for item in inbox.unread(tx, session)}
    with tx.everywhere():  # a direct message may wait for the team's session
        for post in tx.rows(Post, session_id=session.id):
            is_watching = session.following and post.trigger.session_id != session.id
            if not (goes_on and (post.trigger_id in unread or is_watching)):
                _settle(tx, post, session, ending, text, files)
        tx.flush()


def hand_back(tx: Tx, session: Session, request: Trigger) -> None:
    """Withdraw the posts of a request that is back with the Router, since this session's outcome is not its answer."""
    if waiting := tx.rows(Post, session_id=session.id, trigger_id=request.id):
        _withdraw(waiting)
        request.reason = f"{request.reason}, so `post` again for what was to follow its outcome"


def schedule(tx: Tx, tool: tools.Schedule, request: Trigger, place: Place, zone: str) -> str:
    """Add a schedule with a place. If posting there needs approval, its own words can have that now, once for all."""
    if why := _why_ask(tx, request, place, None):
        approvals.check_room(tx, request.space, request.sender)
    made = schedules.create(tx, tool, request.thread, request.sender, zone)
    made.place = place.model_dump(mode="json")
    if not why:
        return f"Scheduled {schedules.describe(made)}"
    summary = f"post in {place.described}{why}, whenever {made.ref} is due"
    if place.new_readers(request.space, request.sender):
        summary += " (these words or a part of them: I will show you any other text first)"
    approval = Approval(kind="share", summary=summary, text=made.text, proposal={"schedule": made.id})
    approvals.ask(tx, approval, request.thread, request.sender)
    return f"Scheduled {schedules.describe(made)}\nNothing is posted without your approval ({approval.ref})."


def place_of(tx: Tx, reminder: Trigger) -> Place | None:
    made = schedules.of_reminder(tx, reminder) if reminder.outcome == TO_POST else None
    return Place(**made.place) if made else None


def follow_reminder(tx: Tx, trigger: Trigger) -> None:
    """If a session has just been given a reminder, have its outcome posted in the schedule's place."""
    session = given_to(trigger)
    place = place_of(tx, trigger) if session else None
    if session and place and not _waiting(tx, place, session_id=session.id, trigger_id=trigger.id):
        when_done(tx, trigger, place, session)


def answered_by(tx: Tx, trigger: Trigger) -> str | None:
    """Return the start of the post that a message answers. Whoever reads it now may never have seen that post."""
    if not trigger.addressed or trigger.kind != "message":
        return None
    threads = [thread := trigger.thread]
    if thread.room and spaces.person_of(thread.space) == trigger.sender:  # a DM is answered in line, in a new thread
        threads += tx.rows(Thread, space=thread.space, room=thread.room, newest=True, limit=_NEAR_THREADS)
    last = tx.first(Message, thread_id=[each.id for each in threads], newest=True)
    return clip(last.text, _ANSWERED_CHARS) if last and last.post_id and not last.quotes_withheld else None


def tell_worker(tx: Tx, session: Session, place: Place, *, of_outcome: bool) -> None:
    """Tell a session that has just been given the request of this post, which it would otherwise make again."""
    text = f"What was to be posted in {place.label} is seen to. Don't post it again."
    if of_outcome:
        text = f"Your final report will be posted in {place.label} for you, so write it for those readers."
    inbox.put(tx, session, "note", steer_event(steps.SERVICE, text))


def _waiting(tx: Tx, place: Place, **where: Any) -> list[Post]:
    return [post for post in tx.rows(Post, **where) if Place(**post.place).is_same(place)]


def _withdraw(waiting: Sequence[Post]) -> None:
    for post in waiting:
        post.session_id = None


def _keeping_mentions(place: Place, replaced: Sequence[Post]) -> Place:
    return Place(**replaced[-1].place) if replaced and not place.mentions else place


def _record(tx: Tx, request: Trigger, place: Place) -> Post:
    return tx.insert(
        Post(space=request.space, trigger=request, person=request.sender, place=place.model_dump(mode="json"))
    )


def _settle(tx: Tx, post: Post, session: Session, ending: str, text: str, files: Sequence[int]) -> Approval | None:
    """Post an outcome. Work that failed or was stopped is news only for the asker."""
    post.session_id, request, place = None, post.trigger, Place(**post.place)
    happened = {"done": "is done", "stopped": "was stopped"}.get(ending, "failed")
    news = f"{session.ref} ({headline(session.brief, 60)}) {happened}."
    if ending == "done" and post.text:
        return _send(tx, post, post.text)
    if place.thread_id == request.thread_id and request.thread in session.audience:  # the report itself goes there
        return _send(tx, post, news)
    if _is_for_asker(request, place):
        return _send(tx, post, f"{news}\n\n{text}", files)
    if ending == "done":
        return _send(tx, post, text, files)
    messages.say(tx, request.thread, f"I posted nothing in {place.label}: {news}", [request])
    return None


def _is_for_asker(request: Trigger, place: Place) -> bool:
    return place.person == request.sender or place.thread_id == request.thread_id


def _send(tx: Tx, post: Post, text: str, files: Sequence[int] = (), by: Session | None = None) -> Approval | None:
    request, place = post.trigger, Place(**post.place)
    why = _why_ask(tx, request, place, None if files else text)
    if place.person not in (None, request.sender):  # or it would read as the agent's own word
        text = f"From {messages.name_of(tx, request.sender)}:\n\n{text}"
    if not why:
        messages.post(tx, post, text, files)
        return None
    summary = f"post this{f', with {len(files)} attached,' if files else ''} in {place.described}{why}"
    approval = Approval(kind="share", summary=summary, text=text, proposal={"post": post.id, "files": list(files)})
    return approvals.ask(tx, approval, request.thread, request.sender, by, files)


def _why_ask(tx: Tx, request: Trigger, place: Place, text: str | None) -> str:
    """Return the words that explain a request for approval, or "" if none is needed. None is a text yet unknown."""
    readers = place.new_readers(request.space, request.sender)
    made = schedules.of_reminder(tx, request)
    if made and made.approved and Place(**made.place).is_same(place) and text and text.strip() in made.text:
        readers = None
    return (f", which {readers}" if readers else "") + (f", though {place.doubt}" if place.doubt else "")


def check_request(request: Trigger | None) -> Trigger:
    if request is None or not may_direct(request):
        raise ToolError(
            "only a member's own request or schedule, away from outsiders, can have something posted elsewhere. "
            "What was already arranged is posted with no further call."
        )
    return request
