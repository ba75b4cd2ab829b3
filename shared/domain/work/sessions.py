"""How a session reports, ends and is reopened."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Literal

from sqlalchemy import func, select

from nightdesk.shared.base import metrics, spaces
from nightdesk.shared.base.text import headline, quoted, steer_event
from nightdesk.shared.db import operations, traces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Owner, Pull, Session, Thread, Trigger
from nightdesk.shared.domain.history import audit, steps
from nightdesk.shared.domain.work import approvals, budgets, forks, inbox, jobs, messages, posts, pulls
from nightdesk.shared.tracing import spans
from nightdesk.shared.turns import halt_state, marks, owners

Outcome = Literal["progress", "question", "done", "failed"]
Ending = Literal["done", "failed", "stopped"]

PARENT = "its parent"
TASKS = (Session.parent_id.is_(None), Session.space != spaces.THINKERS)  # what people think of as pieces of work
_MANY_PAGES, _LISTED = 4, 20
_IS_DUE = Trigger.due_at.is_not(None)
_UNREAD_PAGE_SECONDS = 30  # until an investigation is called back for a page that it missed. It doubles each time
THINKER = "thinker:"  # begins the requester of a session whose result a thinker reads


def create(
    tx: Tx,
    space: str,
    requester: str,
    brief: str,
    *,
    speculative: bool,
    cause: Trigger | Session | None = None,
    **columns: object,
) -> Session:
    session = Session(**{"state": "queued"} | columns, space=space, requester=requester, brief=brief, links=[])
    session.speculative = session.began_speculative = speculative
    session.judged_at = session.began_at = session.created_at = tx.now
    if space != spaces.THINKERS:  # a thinker's sandbox never ends, and nor would its trace
        session.trace = spans.under(cause.trace if cause else None)
    return tx.insert(session)


def title(session: Session) -> str:
    return f"{session.ref} ({headline(session.brief, 60)})"


def report(tx: Tx, session: Session, outcome: Outcome, text: str, files: Sequence[int] = ()) -> None:
    """Report to those who asked for the work, or on the pull request if it can only be an answer to comments there."""
    owed = [tx.get_one(Trigger, number) for number in session.owed]
    answers = pulls.unanswered(tx, session)
    comments = [trigger for trigger in owed if pulls.on_thread(session, trigger.thread)]
    final = outcome == "failed" or (outcome == "done" and not session.following)
    if comments and comments == owed and not final:
        session.owed, threads = [], [trigger.thread for trigger in comments]
    elif session.investigating:  # all hear the outcome. Other words go to who asked, or else to one place
        session.owed = [trigger.id for trigger in comments]
        asking = [trigger.thread for trigger in owed if trigger.addressed and trigger not in comments]
        threads = session.audience if final else asking or session.audience[:1]
        text += _pages_covered(tx, session) if final else ""
    else:
        session.owed = [trigger.id for trigger in comments]
        threads = [*session.audience, *(link.thread for link in session.links if link.attached and final)]
    if session.owed:
        note = "That went to those who asked for this work. Your next report answers the comments on your pull request."
        inbox.put(tx, session, "note", steer_event(steps.SERVICE, note))
    # Where each comment has had its own answer, nothing is left to say.
    waiting = [thread for thread in threads if outcome != "done" or not pulls.is_settled(tx, session, thread)]
    if waiting or not threads:
        tell_router(tx, session, outcome, text, files, threads=waiting, answers=answers)


def _pages_covered(tx: Tx, session: Session) -> str:
    """Return a list of a storm's pages, if they are of several sorts. The Worker may not have spoken of each."""
    pages = select(Trigger.thread_id, func.substr(Trigger.text, 1, 120)).filter_by(session_id=session.id, page=True)
    latest = {row[0]: row[1] for row in tx.execute(pages.where(Trigger.state != "pending").order_by(Trigger.id))}
    sorts = Counter(text.partition("\n")[0] for text in latest.values()).most_common()
    if len(sorts) < 2 or len(latest) < _MANY_PAGES:
        return ""
    lines = [f"{count} x {title}" for title, count in sorts[:_LISTED]]
    lines += [f"and {len(sorts) - _LISTED} more sorts"] if sorts[_LISTED:] else []
    return "\n\nThese pages were taken as one incident:\n\n" + quoted("\n".join(lines))


def tell_router(
    tx: Tx,
    session: Session,
    outcome: str,
    text: str,
    files: Sequence[int] = (),
    *,
    source: str = "worker",
    threads: Sequence[Thread] = (),
    answers: Sequence[Trigger] = (),
) -> None:
    """Give the Router one report for each thread that asked. A fork tells its parent; speculation, only success.

    An investigation's own reports go out at once, as written, so that no model can lose or change them.
    """
    if session.parent_id:
        forks.tell_parent(tx, session, outcome, text, files)
        return
    if session.silent and outcome != "done":
        return
    if session.silent and session.requester.startswith(THINKER) and not pulls.outstanding(tx, session):
        return
    if session.speculative:
        budgets.spoke_unasked(tx)
    audience, direct = dict.fromkeys(threads or session.audience), session.investigating and source == "worker"
    for thread, address in [(each, place) for each in audience for place in pulls.places(each, answers)]:
        trigger = Trigger(
            source=source,
            kind="report",
            space=session.space,
            thread=thread,
            sender=session.ref,
            role="bot",
            text=text,
            addressed=False,
            address=address,
            outcome=outcome,
            files=list(files),
            state="pending",
            session=session,
            trace=session.trace,
            created_at=tx.now,
        )
        if direct:
            trigger.state, trigger.reason = "answered", "passed on as written: it is an investigation's"
        tx.insert(trigger)
        if direct:
            messages.say(tx, thread, text, [trigger])
    if not direct:
        owners.wake(tx, owners.ROUTER.of(tx, session.space))


def notify(tx: Tx, session: Session, text: str, skip: Collection[Thread] = ()) -> None:
    """Tell the threads that asked, with no model in between. Speculation tells nobody."""
    if not session.silent:
        for thread in session.audience:
            if thread not in skip:
                messages.say(tx, thread, text, session=session)


def finish(tx: Tx, session: Session, outcome: Literal["done", "failed"], text: str, files: Sequence[int] = ()) -> None:
    if outcome == "done" and pulls.of_session(tx, session, "held"):
        _rest(tx, session)
        jobs.create_service_job(tx, session, operations.Publish(report=text, files=list(files))).announce = True
        return
    conclude(tx, session, outcome, text, files)
    if session.live and session.following and pulls.outstanding(tx, session):
        _rest(tx, session)


def conclude(tx: Tx, session: Session, outcome: Literal["done", "failed"], text: str, files: Sequence[int]) -> None:
    """Report, and end unless there is a pull request to follow. Work that nobody waits for on it is not news."""
    posts.settle(tx, session, outcome, text, files, goes_on=True)
    if session.owed or outcome == "failed" or not session.following:
        report(tx, session, outcome, text, files)
    elif (last := _last_report(tx, session)) and last.outcome == "progress":  # so someone still waits for the rest
        threads = [last.thread] if pulls.on_thread(session, last.thread) else []
        tell_router(tx, session, outcome, text, files, threads=threads, answers=[last])
    if pulls.outstanding(tx, session):
        session.following, session.result = True, session.result or text
        return
    # A steer that came too late to be read counts as coming just after the end, when it would reopen.
    steered = not session.investigating and any(item.kind == "steer" for item in inbox.unread(tx, session))
    _end(tx, session, outcome, text, keep_inbox=steered)
    if steered:
        reopen(tx, session)


def _last_report(tx: Tx, session: Session) -> Trigger | None:
    return tx.first(Trigger, sender=session.ref, source="worker", kind="report", newest=True)


def pull_ended(tx: Tx, pull: Pull, trigger: Trigger) -> bool:
    """Record a merge or closing, and return whether it ended the session. One at work is left to end by itself."""
    session = pull.session
    end_pull(tx, pull, trigger.outcome)
    if not _only_follows(tx, session) or pulls.outstanding(tx, session):
        return False
    trigger.state, trigger.session = "forwarded", session
    _end(tx, session, "done", f"{session.result}\n\n{pull.url} was {pull.state}.")
    return True


def end_pull(tx: Tx, pull: Pull, outcome: str | None) -> None:
    """Mark the pull request merged or closed. If a follower had it, tell those who asked, who can't see it end."""
    pull.state = "merged" if outcome == "merged" else "closed"
    with tx.everywhere():
        for first in pulls.of_opener(tx, pull):
            first.state = pull.state
            approvals.cancel(tx, pull_id=first.id)
            for thread in first.session.audience:
                messages.say(tx, thread, f"{pull.url} was {pull.state}.", session=first.session)
            end_if_idle(tx, first.session)


def end_if_idle(tx: Tx, session: Session) -> None:
    """End a session that has given its report, and stayed only for a pull request that is no longer its own."""
    if _only_follows(tx, session) and not pulls.outstanding(tx, session):
        _end(tx, session, "done", session.result or "")


def _only_follows(tx: Tx, session: Session) -> bool:
    at_rest = session.state == "waiting" and not (session.question or session.continues)
    return session.following and at_rest and not (jobs.running(tx, session) or forks.live(tx, session))


def _rest(tx: Tx, session: Session) -> None:
    _close_calls(tx, session)
    session.continues, session.question = False, None
    pulls.note_finished(tx, session)
    _stop_children(tx, session)
    for job in jobs.running(tx, session):
        if not job.by_service or job.operation.type == "mcp":
            job.announce = False
            jobs.stop(tx, job)
    jobs.release(tx, session)


def extend_budget(tx: Tx, session: Session, by: str | None = None) -> bool:
    """Let a session that has spent its own budget spend it once more."""
    held = [s for s in forks.family(tx, session.root) if s.live and owners.SESSION.of(tx, s).held_by == "session"]
    if held:
        session.root.allowances += 1
        audit.record(tx, "budget-renewed", session.root.ref, by=by, space=session.space)
    for each in held:
        owner = owners.SESSION.of(tx, each)
        each.state, owner.held_by = "queued", None
        owners.wake(tx, owner)
    return bool(held)


def fail(tx: Tx, session: Session, cause: str, *, resumable: bool = True) -> None:
    """End a session whose model cannot do so."""
    hint = " Its work so far is kept; ask me to carry on." if resumable else ""
    if not session.parent_id:
        notify(tx, session, f"I couldn't finish {title(session)}: {cause}.{hint}")
    forks.tell_parent(tx, session, "failed", f"Failed: {cause}.")
    _end(tx, session, "failed", f"Failed: {cause}.")
    _call_off(tx, session, "forwarded")  # the notice also answers the alerts that it was yet to read


def stop(tx: Tx, session: Session, by: str) -> None:
    if by != PARENT:
        forks.tell_parent(tx, session, "stopped", f"Stopped by {by}.")
    _end(tx, session, "stopped", f"Stopped by {by}.")
    _call_off(tx, session, "forwarded")


def stop_notice(tx: Tx, session: Session, by: str) -> str:
    return f"{messages.name_of(tx, by)} stopped {title(session)}."


def reopen(tx: Tx, session: Session, cause: Trigger | None = None) -> None:
    session.trace = spans.under((cause and cause.trace) or session.trace)
    session.state, session.result, session.ended_at = "queued", None, None
    session.strikes = session.steps = session.warnings = 0
    session.dismissed = False
    session.judged_at = session.began_at = tx.now
    session.allowances += session.investigating  # it can't wait for a /resume
    for link in session.links:
        if session.investigating:  # they have had the outcome
            link.asked = link.attached = False
        if link.thread.live_session is None:
            link.thread.session = session
    owners.wake(tx, owners.SESSION.of(tx, session))


def _end(tx: Tx, session: Session, state: Ending, result: str, *, keep_inbox: bool = False) -> None:
    owner = owners.SESSION.of(tx, session)
    _close_calls(tx, session)
    posts.settle(tx, session, state, result, goes_on=keep_inbox)
    steps.note(tx, owner, f"Ended as {state}. {result}")
    tx.after_commit(metrics.TASK.labels(state).observe, tx.now - session.began_at)
    session.state, session.result, session.ended_at = state, result, tx.now
    traces.session_ended(tx, session)
    session.continues, session.following, session.owed = False, False, []
    session.question = session.remind_at = None
    owners.park(tx, owner)
    if session.agent:  # its task there may have to be canceled
        owners.wake(tx, owner)
    _mark_end(tx, session, owner, state)
    owners.reset_failures(owner)
    owner.held_by = None
    _stop_children(tx, session)
    # What it asked to share or merge may still be approved after it is done, but not once it has been stopped.
    approvals.cancel(tx, session_id=session.id, spared=("share", "merge") if state == "done" else ())
    for job in jobs.running(tx, session):
        jobs.stop(tx, job)
    jobs.release(tx, session)
    for item in [] if keep_inbox else inbox.unread(tx, session):
        if item.kind in ("trigger", "steer"):
            item.unread = False
            if item.trigger and item.trigger.state == "forwarded" and not item.trigger.is_report:
                _return_unread(tx, session, item.trigger)
    _call_off(tx, session, "dispatched")  # its report can't be overdue now


def _mark_end(tx: Tx, session: Session, owner: Owner, state: Ending) -> None:
    """Mark the end, and any hold-up that it cuts short."""
    doing, machine = marks.doing(owner), session.machine
    if doing == "queue" and (halted := halt_state.current(tx)):
        marks.held_up(tx, owner, "halt", halted.since)
    elif doing == "command":
        marks.held_up(tx, owner, "machine", machine.online_until if machine else session.began_at)
        for job in tx.rows(Job, session_id=session.id, state="open", asked=True):
            marks.held_up(tx, owner, "owner", job.created_at)
    marks.begin(tx, owner, state)


def _call_off(tx: Tx, session: Session, state: Literal["dispatched", "forwarded"]) -> None:
    """Cancel what code was due to do about an investigation's triggers in this state."""
    for trigger in tx.rows(Trigger, _IS_DUE, session_id=session.id) if session.investigating else ():
        if trigger.state == state:
            trigger.due_at = None


def _stop_children(tx: Tx, session: Session) -> None:
    for child in forks.live(tx, session):
        stop(tx, child, PARENT)


def _return_unread(tx: Tx, session: Session, trigger: Trigger) -> None:
    """Give the Router a trigger that the session left unread.

    After a second failure the trigger fails too, or the Router would reopen a failing session for ever. The failure
    notice has gone out by then.
    """
    reason = f"{session.ref} ended before reading this"
    if pulls.on_thread(session, trigger.thread):  # the Router knows things that its readers may not
        trigger.state, trigger.reason = "failed" if trigger.addressed else "ignored", reason
        if trigger.addressed:
            text = "I no longer follow this pull request, and did not read that. Mention me to ask again."
            messages.say(tx, trigger.thread, text, [trigger])
    elif session.investigating and not trigger.addressed:  # its place has had the outcome
        if trigger.page:
            inbox.set_due(tx, trigger, _UNREAD_PAGE_SECONDS * 2 ** min(session.rounds, 7))
    elif trigger.left_unread and session.state == "failed":
        trigger.state, trigger.reason = "failed", reason
    else:
        trigger.left_unread = True
        inbox.return_to_router(tx, trigger, reason)


def _close_calls(tx: Tx, session: Session) -> None:
    """Record a result for each unanswered tool call; providers reject histories without one."""
    close_calls(tx, session, "The session ended", "Never started: the session ended first.")


def close_calls(tx: Tx, session: Session, cause: str, unbegun: str) -> None:
    """Give every open call a result. A job that one of them awaits goes on."""
    owner = owners.SESSION.of(tx, session)
    calls, results = steps.last_calls(tx, owner)
    for call in calls[len(results) :]:
        result, facts = unbegun, {"job": session.awaited_job_id} if session.awaited_job_id else {"cut": True}
        if session.awaited_job_id:
            job = tx.get_one(Job, session.awaited_job_id)
            result = f"{cause} while this ran as {job.ref}; an event says how that job ended."
            job.announce, session.awaited_job_id = True, None
            if job.state != "open":
                jobs.ended(tx, job)
        steps.record_result(tx, owner, call, result, **facts)
