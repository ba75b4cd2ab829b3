"""Takes what a provider won't answer out of a session, which would otherwise fail on it at every call."""

import json

from nightdesk.shared.base.text import json_line
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Former, InboxItem, Owner, Session, Step
from nightdesk.shared.domain.calls import model_retries, withholding
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.work import approvals, forks, inbox, jobs, messages, sessions
from nightdesk.shared.model.provider_errors import Failure
from nightdesk.shared.turns import owners

_LEFT_OUT = "[Left out, because your provider refused to go on after it.]"


def leave_out(tx: Tx, owner: Owner, session: Session, shown: list[InboxItem], failure: Failure) -> None:
    """Drop the likeliest cause among `shown`, the failed call's new events, or fail the session if none is left.

    One cause goes at each failure: first talk from before the task, then a follow-up.
    """
    shown, cause = [item for item in shown if item.unread], model_retries.CAUSES[failure]
    earlier = [item for item in shown if json.loads(item.line).get("kind") == "earlier"]
    follow_ups = [item for item in shown if item.kind == "trigger" and item.trigger]
    if earlier:
        for item in earlier:
            item.unread = False
    elif len(follow_ups) > 1:
        owner.faults += 1  # so that they are shown one at a time
    elif follow_ups and not any(item.kind == "task" for item in shown):
        _fail_follow_up(tx, owner, session, follow_ups[0], shown, cause)
        owners.reset_failures(owner)
        if session.investigating and not _has_work(tx, session):
            sessions.fail(tx, session, cause)
        elif not _has_work(tx, session):  # it was reopened for that message
            sessions.stop(tx, session, "its model's provider")
    elif failure == "declined":
        _fail_refused(tx, owner, session, shown, cause)
    else:
        sessions.fail(tx, session, cause)


def _has_work(tx: Tx, session: Session) -> bool:
    awaits = jobs.running(tx, session) or approvals.awaited_by(tx, session) or forks.live(tx, session)
    return bool(session.continues or session.question or session.following or awaits or inbox.unread(tx, session))


def _fail_follow_up(
    tx: Tx, owner: Owner, session: Session, item: InboxItem, shown: list[InboxItem], cause: str
) -> None:
    """Fail and withhold the message, and drop the Router's steer that came with it, which would say the same."""
    for each in shown:
        each.unread = each is not item and each.kind != "steer"
    assert item.trigger
    item.trigger.state, item.trigger.reason = "failed", cause
    if item.trigger.addressed:
        goes_on = f" {session.ref} goes on without it." if _has_work(tx, session) else ""
        text = f"I couldn't handle your message: {cause}.{goes_on}"
        messages.say(tx, item.trigger.thread, text, [item.trigger]).quotes_withheld = True
    withholding.withhold(tx, item.trigger, "refused", by=owner)


def _fail_refused(tx: Tx, owner: Owner, session: Session, shown: list[InboxItem], cause: str) -> None:
    """Fail the session, leaving out all that was new in the call, so that it can be reopened."""
    last = tx.first(Step, owner_id=owner.id, type="reply", newest=True)
    results = tx.rows(Step, owner_id=owner.id, type="result", after=last.id) if last else []
    for result in results:
        tx.insert(Former(space=result.space, trigger="", origin=result.ref, fields={"content": result.content}))
        result.content = _LEFT_OUT
    withholding.hide_passages(tx, [result.ref for result in results])
    for item in shown:
        event = json.loads(item.line)
        if not item.trigger and (item.kind in ("job", "steer") or event.get("kind") == "brief"):
            steps.note(tx, owner, f"Left out after a refusal: {item.line}")
            item.line = json_line(event | {key: _LEFT_OUT for key in ("text", "output") if key in event})
    asked = [item.trigger for item in shown if item.kind == "task" and item.trigger and not session.parent_id]
    sessions.fail(tx, session, cause, resumable=last is not None)
    for trigger in asked:
        trigger.state, trigger.reason = "failed", cause
        withholding.withhold(tx, trigger, "refused", by=owner)
