"""Gives each incident one investigation. The Router says which signs belong together, within limits that code keeps.

A page never depends on the Router: if it has no session when it is due, or when the Router is done with it, code
starts one.
"""

from collections.abc import Sequence
from importlib.resources import files
from math import inf

from sqlalchemy import select

from nightdesk.router.decide import dispatch
from nightdesk.router.intake import alerts
from nightdesk.router.intake.briefing import opening_events
from nightdesk.shared.base import spaces
from nightdesk.shared.base.broker import Lane
from nightdesk.shared.base.text import Event, steer_event
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import LIVE, Session, Trigger
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.work import budgets, forks, inbox, messages, sessions
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import halt_state, owners
from nightdesk.shared.turns.background import surviving

TOGETHER_SECONDS = 30  # after an investigation began, a sign of another kind is taken for the same incident
MOST_AT_WORK = 5  # investigations in one space whose reports are not overdue. Further signs go to the newest
_AT_ONCE, _LEAST_SECONDS = 20, 0.2
_BRIEF = "Investigate this incident."
_REPORT_NOW = "People are waiting. Use `report` now to say what you have so far, or finish."


def is_sign(trigger: Trigger) -> bool:
    """Return whether work on this trigger is an investigation."""
    return trigger.page or (trigger.thread.mode == "investigate" and not (trigger.urgent or trigger.follows))


def investigate(
    tx: Tx, brief: str, triggers: Sequence[Trigger], settings: Settings, quoted: Sequence[Trigger] = ()
) -> tuple[Session, bool]:
    """Return the investigation for these pending triggers, and whether they joined one that there was already."""
    space = triggers[0].space
    at_work = tx.rows(Session, *sessions.TASKS, space=space, state=LIVE, investigating=True, following=False)
    fresh = [session for session in at_work if session.began_at > tx.now - alerts.REPORT_SECONDS]
    session = None if any(t.handed_back for t in triggers) else _same_incident(tx, triggers, quoted, at_work)
    if session is None and len(fresh) >= MOST_AT_WORK:
        session = fresh[-1]
        text = f"I have {len(fresh)} investigations under way, so {session.ref} takes this too, and any more that come."
        messages.say_once(tx, triggers[0].thread, text, key=f"investigating:{session.ref}:more", session=session)
    if session:
        _join(tx, session, triggers, settings)
        return session, True
    if spaces.is_public(space):  # where anyone could start them without end
        if not budgets.may_speak_unasked(tx, settings.budget):
            raise ToolError("today's limit on unasked messages is reached, so start no unasked work.")
        budgets.spoke_unasked(tx)
    ranked = sorted(_with_their_like(tx, triggers), key=lambda trigger: (not trigger.page, trigger.id))
    rest = [trigger for trigger in ranked if trigger.kind == "alert"][alerts.IN_FULL :]
    first = [trigger for trigger in ranked if trigger not in rest]
    others = {trigger.thread.live_session for trigger in first}
    session = dispatch.dispatch(tx, brief, first, settings, quoted, on_call=_instructions())
    for other in others:
        if other and other.silent:
            sessions.stop(tx, other, f"{session.ref}, which investigates the same")
    _acknowledge(tx, session, first[0])
    alerts.watch(tx, session)
    if rest:
        alerts.gather(tx, session, rest)
    return session, False


def _same_incident(
    tx: Tx, triggers: Sequence[Trigger], quoted: Sequence[Trigger], at_work: list[Session]
) -> Session | None:
    """Return the session that these triggers have to join, whatever the Router thinks."""
    found: list[Session | None] = [each.session for each in quoted if each.session in at_work]
    found += [trigger.thread.session for trigger in triggers if trigger.thread.session in at_work]
    found += [alerts.of_storm(tx, trigger) for trigger in triggers[:1]]
    kinds = {trigger.kind for trigger in triggers}
    young = select(Session).where(Session.ended_at > tx.now - TOGETHER_SECONDS, *sessions.TASKS)
    for session in [*at_work, *tx.scalars(young.filter_by(space=triggers[0].space, investigating=True, state="done"))]:
        began_with = {trigger.kind for trigger in tx.rows(Trigger, session_id=session.id, state="dispatched")}
        if session.created_at > tx.now - TOGETHER_SECONDS and began_with and kinds.isdisjoint(began_with):
            found.append(session)
    asked = any(trigger.addressed for trigger in triggers)
    return next((session for session in found if session and (session.live or not asked)), None)


def _with_their_like(tx: Tx, triggers: Sequence[Trigger]) -> list[Trigger]:
    """Add the alerts that wait in the same threads, and in a storm all that wait from the same source."""
    threads = {trigger.thread for trigger in triggers}
    senders = {trigger.sender for trigger in {t.sender: t for t in triggers}.values() if alerts.is_storm(tx, trigger)}
    waiting = tx.rows(Trigger, state="pending", space=triggers[0].space, kind="alert", handed_back=False)
    like = [t for t in waiting if t.thread in threads or (t.sender in senders and t.thread.mode != "observe")]
    return list(dict.fromkeys([*triggers, *like]))


def attach(tx: Tx, session: Session, triggers: Sequence[Trigger], settings: Settings) -> Session:
    """Give signs to the session that the Router chose, and return the one that has them.

    If that session can't take them, they are investigated all the same, since the Router is not asked twice.
    """
    if not (refusal := _why_not_join(tx, session, triggers)):
        _join(tx, session, triggers, settings)
        return session
    if not any(map(is_sign, triggers)):
        raise ToolError(f"{session.ref} {refusal}. Dispatch.")
    return investigate(tx, _BRIEF, triggers, settings)[0]


def _why_not_join(tx: Tx, session: Session, triggers: Sequence[Trigger]) -> str | None:
    if not session.read_only or session.requester.startswith(sessions.THINKER):
        return "can't take an incident"  # an alert's text must not direct work that has a member's rights
    if any(trigger.handed_back and trigger.session is session for trigger in triggers):
        return "handed that back"
    has_report = session.investigating and session.following and all(t.kind != "alert" for t in triggers)
    return None if session.at_work or has_report or alerts.if_current(tx, session) else "has given its outcome"


def _join(tx: Tx, session: Session, triggers: Sequence[Trigger], settings: Settings) -> None:
    """Give more signs to the session that is on their incident. Speculation becomes an investigation."""
    if begins := session.speculative:
        _put_on_call(tx, session, settings)
    triggers = _with_their_like(tx, triggers)
    for trigger in (each for each in triggers if each.kind != "alert"):
        if session.at_work:
            dispatch.attach(tx, session, [trigger])
        else:
            _give_outcome(tx, session, trigger)
    if fired := [trigger for trigger in triggers if trigger.kind == "alert"]:
        alerts.gather(tx, session, fired)
    if begins:
        _acknowledge(tx, session, next((trigger for trigger in triggers if trigger.page), triggers[0]))


def _put_on_call(tx: Tx, session: Session, settings: Settings) -> None:
    for each in forks.family(tx, session):
        each.speculative, each.investigating = False, True
    for link in session.links:
        link.attached = True
    owners.promote(tx, owners.SESSION.of(tx, session), Lane.ASKED)
    inbox.put(tx, session, "task", {**opening_events(tx, session, settings)[0], **_instructions()})
    alerts.watch(tx, session)


def _instructions() -> Event:
    return {"on_call": files(__package__).joinpath("investigation.md").read_text("utf-8").strip()}


def _give_outcome(tx: Tx, session: Session, trigger: Trigger) -> None:
    """Answer a sign that came after the report with that report, unless its place has had it."""
    trigger.state, trigger.reason, trigger.session = "answered", f"{session.ref} has reported on this", session
    if all(link.thread.place != trigger.thread.place for link in session.links):
        messages.say(tx, trigger.thread, session.result or f"{session.ref} has ended.", [trigger])
    inbox.link(session, trigger.thread, asked=False)


def _acknowledge(tx: Tx, session: Session, sign: Trigger) -> None:
    text = f"I'm investigating this as {session.ref}, and will report here."
    if halt_state.current(tx):
        text = f"I've been halted, so I'll investigate this, as {session.ref}, only once I'm resumed."
    text += "" if sign.thread.via else f"\n\n{alerts.title(sign)}"
    messages.say_once(tx, sign.thread, text, key=f"investigating:{session.ref}", session=session)


def take_pages(tx: Tx, triggers: Sequence[Trigger], settings: Settings) -> None:
    """Start an investigation for each of these that is a page with no session, whatever else was decided for it."""
    left = [t for t in triggers if t.kind == "alert" and t.state not in ("dispatched", "forwarded")]
    paging = {alert.thread for alert in left if alert.page}
    for alert in left:
        if alert.thread in paging:
            alert.state = "pending"
    for page in left:
        if page.page and page.state == "pending":
            investigate(tx, _BRIEF, [page], settings)


async def keep_watch(store: Store, settings: Settings) -> float:
    """Act on the triggers that are due, and return the seconds until the next is. A repeat changes nothing."""
    waits = await store.read(_soonest)
    for number in [number for number, seconds in waits.items() if seconds <= 0]:
        with surviving(f"The alert {Trigger.ref_of(number)}"):  # one that fails holds up no other
            await store.write(act, number, settings)
    return max(min(waits.values(), default=inf), _LEAST_SECONDS)


def _soonest(tx: Tx) -> dict[int, float]:
    query = select(Trigger.id, Trigger.due_at).where(Trigger.due_at.is_not(None)).order_by(Trigger.due_at, Trigger.id)
    return {number: (due_at or 0) - tx.now for number, due_at in tx.execute(query.limit(_AT_ONCE))}


def act(tx: Tx, number: int, settings: Settings) -> None:
    trigger = tx.get_one(Trigger, number)
    if trigger.due_at is None or trigger.due_at > tx.now:
        return
    tx.audience, session = spaces.Audience.of_prompts(trigger.space), trigger.session
    if session and trigger.state == "forwarded":
        _give_gathered(tx, session)
        return
    trigger.due_at = None
    if session and trigger.state == "dispatched":
        _ask_for_report(tx, session)
    else:
        take_pages(tx, [trigger], settings)


def _give_gathered(tx: Tx, session: Session) -> None:
    """If the investigation has reported meanwhile, only a page calls it back."""
    gathered = tx.rows(Trigger, inbox.GATHERED, session_id=session.id)
    if not session.at_work:
        for alert in gathered:
            if session.following and alert.page:
                inbox.return_to_router(tx, alert, f"{session.ref} reported before reading this")
            elif session.following or not any(each.page for each in gathered):
                alert.due_at = None
        if not tx.first(Trigger, inbox.GATHERED, session_id=session.id):
            return
        sessions.reopen(tx, session, next((alert for alert in gathered if alert.page), None))
        session.rounds += 1
        alerts.watch(tx, session)
    alerts.update(tx, session)


def _ask_for_report(tx: Tx, session: Session) -> None:
    last = tx.first(Trigger, session_id=session.id, kind="report", source="worker", newest=True)
    page = tx.first(Trigger, session_id=session.id, page=True, newest=True)
    waits_since = max(session.began_at, page.created_at if page else 0)
    if session.at_work and not (last and last.created_at >= waits_since):
        minutes = round((tx.now - session.began_at) / 60)
        text = f"{sessions.title(session)} has no result after {minutes} minutes. Don't wait for it."
        sessions.notify(tx, session, text)
        inbox.put(tx, session, "steer", steer_event(steps.SERVICE, _REPORT_NOW))
