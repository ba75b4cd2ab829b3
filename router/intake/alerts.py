"""Settles the alerts that need no Router: those of an incident that has an investigation, and those of a storm.

They are gathered, and the investigation is given them at growing intervals. So neither a storm nor an alert that flaps
costs a model call each time.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from sqlalchemy import ColumnElement, func, select

from nightdesk.shared.base.text import headline, new_event, optional, quoted, steer_event
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Session, Trigger
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.work import inbox, messages

STORM_GROUPS, STORM_SECONDS = 5, 60  # one source pages for this many groups in this time
LATELY_SECONDS = 3600  # after its end, an investigation still takes its own alerts
REPORT_SECONDS = 1200  # after which people are told that there is no report yet
IN_FULL = 3  # alerts that a Worker gets word for word at one time
_COMPANY_SECONDS, _LONGER_SECONDS = 1, 4  # a page waits so that a storm shows itself; longer if it is not the first
_AT_ONCE = 3  # updates that a Worker gets with no wait
_FIRST_WAIT, _LONGEST_WAIT = 5, 600
_FIRST_REST = 30  # before an ended investigation looks again
_SORTS = 20  # of alerts, in one overview
_TAKEN = Trigger.page & Trigger.session_id.is_not(None) & (Trigger.state != "pending")
_RESOLVED = "All of this incident's alerts have resolved. Finish now, with what you had found and had yet to check."


def settle(tx: Tx, alert: Trigger) -> bool:
    """Give a new alert to the investigation that it belongs to, or end it. Return False if the Router has to decide."""
    if alert.thread.mode == "observe":
        return False
    own = investigation_of(tx, alert)
    if own and own.at_work:
        gather(tx, own, [alert])
    elif alert.outcome == "resolved" and (own or alert.thread.mode == "investigate"):
        if waiting := tx.first(Trigger, thread_id=alert.thread_id, state="pending", page=True):
            alert.not_before = waiting.not_before  # it goes wherever that page does
        elif tx.first(Trigger, inbox.GATHERED, thread_id=alert.thread_id) and own:
            gather(tx, own, [alert])
        elif not alert.thread.live_session:
            alert.state, alert.reason, alert.session = "ignored", "resolved, with no investigation under way", own
    elif session := (own if alert.page else None) or of_storm(tx, alert):
        gather(tx, session, [alert])
    elif alert.page:
        wait = _LONGER_SECONDS if len(_paging(tx, alert)) > 1 else _COMPANY_SECONDS
        alert.not_before = tx.now + wait
        inbox.set_due(tx, alert, wait + inbox.PAGE_SECONDS)
    return alert.state != "pending"


def investigation_of(tx: Tx, trigger: Trigger) -> Session | None:
    """Return the investigation that has the trigger's thread, or had it lately. A member's work may have taken it."""
    session = trigger.thread.session
    if (
        session
        and not session.read_only
        and (page := tx.first(Trigger, _TAKEN, thread_id=trigger.thread_id, newest=True))
    ):
        session = page.session
    return if_current(tx, session)


def if_current(tx: Tx, session: Session | None) -> Session | None:
    """Return the session if it is an investigation that still takes alerts. One with a pull request does not."""
    if session is None or not session.investigating or session.following:
        return None
    return session if (session.ended_at or tx.now) > tx.now - LATELY_SECONDS else None


def is_storm(tx: Tx, alert: Trigger) -> bool:
    return alert.kind == "alert" and not alert.handed_back and len(_paging(tx, alert)) == STORM_GROUPS


def of_storm(tx: Tx, alert: Trigger) -> Session | None:
    """If the alert is part of a storm, return the investigation that took its source's latest page."""
    if not is_storm(tx, alert):
        return None
    taken = select(Trigger.session_id).where(*_lately(tx, alert), Trigger.state.in_(("dispatched", "forwarded")))
    number = tx.scalar(taken.where(~Trigger.handed_back).order_by(Trigger.created_at.desc()).limit(1))
    return if_current(tx, tx.get(Session, number)) if number else None


def _paging(tx: Tx, alert: Trigger) -> Sequence[int]:
    return tx.scalars(select(Trigger.thread_id).where(*_lately(tx, alert)).distinct().limit(STORM_GROUPS)).all()


def _lately(tx: Tx, alert: Trigger) -> list[ColumnElement[bool]]:
    return [Trigger.sender == alert.sender, Trigger.created_at > tx.now - STORM_SECONDS, Trigger.page.is_(True)]


def gather(tx: Tx, session: Session, alerts: Sequence[Trigger]) -> None:
    """Keep alerts for the investigation's next update. If it has ended, say at once that it will look again."""
    ahead = tx.first(Trigger, inbox.GATHERED, session_id=session.id)
    wait = ahead.due_at - tx.now if ahead and ahead.due_at else _wait(session)
    for alert in alerts:
        take(session, alert)
        inbox.set_due(tx, alert, wait)
    page = next((alert for alert in alerts if alert.page), None)
    if session.live and page:
        watch(tx, session)
    if session.live and wait <= 0:
        update(tx, session)
    elif page and not session.live:
        when = f"in {round(wait / 60)} minutes" if wait > 90 else "shortly"
        text = f"This has fired since {session.ref} ended. I'll look again {when}, at it and at any more that fire."
        messages.say_once(tx, page.thread, f"{text}\n\n{title(page)}", key=f"again:{session.ref}:{session.ended_at}")


def watch(tx: Tx, session: Session) -> None:
    """Have the investigation looked at when its report is overdue. The sign that began it holds that time."""
    if (first := inbox.first_sign(tx, session)) and first.due_at is None:
        inbox.set_due(tx, first, REPORT_SECONDS)


def _wait(session: Session) -> float:
    if session.state == "stopped":
        return LATELY_SECONDS
    if not session.live:
        return min(_FIRST_REST * 2.0 ** min(session.rounds, 20), LATELY_SECONDS)
    late = session.updates - _AT_ONCE
    return 0 if late < 0 else min(_FIRST_WAIT * 2.0 ** min(late, 20), _LONGEST_WAIT)


def take(session: Session, alert: Trigger) -> None:
    """Give the investigation the alert, and its thread unless a member's work has that."""
    alert.state, alert.reason, alert.session, alert.due_at = "forwarded", None, session, None
    holder = alert.thread.live_session
    if holder is None or holder.read_only or holder.following:
        alert.thread.session = session
    if session.live:
        inbox.attach_place(session, alert.thread)


def update(tx: Tx, session: Session) -> None:
    """Give a live session its gathered alerts: of each group the latest, and of many groups only an overview."""
    gathered = tx.rows(Trigger, inbox.GATHERED, session_id=session.id)
    for alert in gathered:
        take(session, alert)
    session.updates += 1
    latest = sorted({_subject(alert): alert for alert in gathered}.values(), key=lambda alert: alert.id)
    if len(latest) > IN_FULL:
        _give_overview(tx, session, latest)
    else:
        times = Counter(map(_subject, gathered))
        for alert in latest:
            skipped = optional(changes_left_out=times[_subject(alert)] - 1)
            inbox.put(tx, session, "trigger", {**inbox.for_worker(tx, alert), **skipped}, alert)
    if any(alert.outcome == "resolved" for alert in latest) and not _still_fires(tx, session):
        inbox.put(tx, session, "note", steer_event(steps.SERVICE, _RESOLVED))


def _subject(alert: Trigger) -> str:
    """Equal for alerts of which the latest says it all. A group's does, but any generic event may be news."""
    return alert.thread.ref if alert.source == "alerts" else alert.ref


def _give_overview(tx: Tx, session: Session, alerts: Sequence[Trigger]) -> None:
    """Give a line for each sort of alert: the commonest, and the rarest, which may be of another incident."""
    alike = defaultdict(list)
    for alert in alerts:
        alike[_first_line(alert)].append(alert)
    sorts = sorted(alike.values(), key=len, reverse=True)
    shown = sorts if len(sorts) <= _SORTS else sorts[: _SORTS // 2] + sorts[-_SORTS // 2 :]
    for *others, alert in shown:
        event = new_event("alerts", id=alert.ref, groups=len(others) + 1, text=headline(alert.wording, 240))
        inbox.put(tx, session, "trigger", event, alert)
    if left := len(alerts) - sum(map(len, shown)):
        inbox.put(tx, session, "note", new_event("alerts", groups=left, text="Of other sorts. `recall` finds them."))


def _still_fires(tx: Tx, session: Session) -> bool:
    last = select(func.max(Trigger.id)).filter_by(session_id=session.id, kind="alert").group_by(Trigger.thread_id)
    last = last.where(Trigger.outcome.is_distinct_from(inbox.NEWS))
    return bool(tx.count(Trigger, Trigger.id.in_(last), Trigger.outcome.is_distinct_from("resolved")))


def title(alert: Trigger) -> str:
    """Return the alert's first line for a notice. Anyone may have written it, so it mentions and links nothing."""
    return quoted(_first_line(alert))


def _first_line(alert: Trigger) -> str:
    return headline(alert.wording.partition("\n")[0], 200)
