"""Chooses the triggers for the Router's next model call, and writes them out with their context."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Literal

from sqlalchemy import ColumnElement, case, func, or_, select

from nightdesk.router.decide import remembering
from nightdesk.router.decide.sift.state import UNSIFTED
from nightdesk.router.decide.view import abilities, roster, talk, times
from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import Event, clip, json_line, json_lines, new_event, optional, steer_event, tokens
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Owner, Session, Trigger
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.team import lists, schedules
from nightdesk.shared.domain.work import inbox, posts
from nightdesk.shared.model.context import History
from nightdesk.shared.settings import repositories
from nightdesk.shared.settings.main import Settings

MAX_TRIGGERS = 50
TALK_SHARE = 0.8  # of the context. So it is a call about talk that waits for a rebuild, and not a request
_LOOKED_AT = 2 * MAX_TRIGGERS
_PARTS = 7  # overheard triggers are split this many ways after a failed call. Urgent ones go one by one
_TEXT_CHARS = 6000  # enough to route by; a Worker gets the whole text, and a report is passed on whole
_SESSIONS = 40
_MACHINES = 10
_SCHEDULES = 20
_FORWARDS = 500
_PUBLIC = "People outside the team read this."
_PRIVATE = (
    "This is private, and so is what you remember here. A post to other readers waits for the asker's approval. "
    "A session of the team's can be stopped from here, but steered only in its own thread."
)
_URGENT_PER_OVERHEARD = 3
_URGENT = or_(Trigger.addressed, Trigger.kind == "report")
_OVERHEARD = ~_URGENT & ~UNSIFTED & (Trigger.sifted.is_(None) | (Trigger.sifted == "spared"))
_TALK = (Trigger.sifted == "flagged") | (Trigger.sifted == "failed")
_AWAITED = (_URGENT | Trigger.page) & (Trigger.failures == 0)


@dataclass(frozen=True)
class Batch:
    space: str
    history: History
    events: str
    triggers: list[int]
    noted: list[int]  # the forwarded triggers that `events` mentions
    bare: str = ""  # the events with no context but the time
    threads: Sequence[int] = ()
    suspect: bool = False  # its triggers were in a call that failed
    # Talk from the sift has one call at a time, and so has all the rest. A slow call holds up neither.
    lane: Literal["main", "talk", "slow"] = "main"
    probe: bool = False  # if its call fails, find out whether the model answers other requests
    usage: int = 0  # the id of the budget reservation for its call
    traces: Sequence[str | None] = ()  # its triggers'


def pending(tx: Tx, space: str, slow: Sequence[Batch] = ()) -> tuple[list[Trigger], float | None]:
    """Return the candidates for the next batch, and the time at which the first trigger that awaits a retry is due.

    Urgent triggers go first, with every fourth place kept for an overheard one. Triggers that were in a failed call are
    tried apart from the rest, and in turn with it. Talk from the sift comes last, and would slow a request, so it
    goes with one only if they share a thread.
    """
    taken = {number for batch in slow for number in batch.triggers}
    held = {thread for batch in slow if not batch.suspect for thread in batch.threads}  # to keep their order
    found = [[t for t in _round_robin(tx, space, sort) if t.id not in taken] for sort in (_URGENT, _OVERHEARD, _TALK)]
    retry_at = min((t.not_before for sort in found for t in sort if t.not_before > tx.now), default=None)
    asked, other, sifted = ([t for t in sort if t.not_before <= tx.now and t.thread_id not in held] for sort in found)
    busy, threads = {batch.lane for batch in slow}, {t.thread_id for t in (*asked, *other)}
    if "main" in busy:
        asked, other, sifted = [], [], [t for t in sifted if t.thread_id not in threads and not t.failures]
    elif "talk" in busy or asked or any(t.page for t in other):
        sifted = [t for t in sifted if t.thread_id in threads]
    urgent, overheard = iter(asked), chain(other, sifted)
    ordered: list[Trigger] = []
    while more := list(chain(islice(urgent, _URGENT_PER_OVERHEARD), islice(overheard, 1))):
        ordered += more
    first = next(iter(ordered), None)
    if first and first.failures:
        alike = [t for t in ordered if (t.failures, t.urgent) == (first.failures, first.urgent)]
        return alike[: max(1, MAX_TRIGGERS // _PARTS**first.failures) if not first.urgent else 1], retry_at
    return [trigger for trigger in ordered if not trigger.failures][:MAX_TRIGGERS], retry_at


def has_talk(tx: Tx, space: str) -> bool:
    return bool(tx.copies(Trigger, _TALK, state="pending", space=space, limit=1))


def is_awaited(tx: Tx, space: str, under_way: Sequence[Batch]) -> bool:
    """Return whether a request, report or page has come that is in none of these batches. It is one cheap query."""
    taken = {number for batch in under_way for number in batch.triggers}
    return any(t.id not in taken for t in tx.copies(Trigger, _AWAITED, state="pending", space=space, limit=_LOOKED_AT))


def _round_robin(tx: Tx, space: str, sort: ColumnElement[bool]) -> list[Trigger]:
    """Return each person's first pending trigger, then their second, and so on, so that no flood holds up others."""
    found = tx.rows(Trigger, sort, state="pending", space=space, limit=_LOOKED_AT)
    if len(found) == _LOOKED_AT:
        person = case((Trigger.kind == "report", Session.requester), else_=Trigger.sender)
        place = func.row_number().over(partition_by=person, order_by=Trigger.id)
        query = select(Trigger.id).outerjoin(Session, Trigger.session_id == Session.id)
        query = query.where(sort, Trigger.state == "pending", Trigger.space == space)
        found = tx.rows(Trigger, id=list(tx.scalars(query.order_by(place, Trigger.id).limit(_LOOKED_AT))))
    people = {t: t.session.requester if t.is_report and t.session else t.sender for t in found}
    seen, places = Counter[str](), {}
    for trigger, name in people.items():
        places[trigger], seen[name] = seen[name], seen[name] + 1
    return sorted(found, key=lambda trigger: (places[trigger], seen[people[trigger]]))  # people with fewer go first


def compose(tx: Tx, owner: Owner, candidates: list[Trigger], budget: int, settings: Settings) -> Batch:
    """Build a batch of the candidates that fit half the token budget (at least one), in their order of arrival."""
    lines: dict[Trigger, str] = {}
    is_talk = all(t.sifted in ("flagged", "failed") and not t.failures for t in candidates)
    budget = int(budget * TALK_SHARE) if is_talk else budget
    room = budget // 2
    for trigger in candidates:
        line = json_line(_event(tx, trigger, settings.zone))
        if (room := room - tokens(line)) < 0 and lines:
            break
        lines[trigger] = line
    triggers = sorted(lines, key=lambda trigger: trigger.id)
    forwarded = tx.rows(Trigger, router_unaware=True, space=owner.space, limit=_FORWARDS)
    context = _setting(tx, owner.space, triggers, settings)
    history = steps.history(tx, owner)
    recent = remembering.newest(history.steps, room - budget // 4)  # which a rebuild would keep
    context += roster.events(tx, owner.space, triggers, min(_SESSIONS, max(3, budget // 400)), settings.zone, recent)
    if forwarded:
        counts = Counter(Session.ref_of(trigger.session_id) for trigger in forwarded if trigger.session_id)
        context.append(new_event("forwarded", messages_by_session=dict(counts)))
    context += talk.around(tx, triggers, history, budget // 8, settings.zone)
    used = budget // 2 - room + tokens(json_lines(context))
    context += remembering.lines(tx, owner.space, triggers, history, budget, used)
    if again := ", ".join(trigger.ref for trigger in triggers if trigger.corrected):
        text = f"Your last reply left {again} unhandled. Handle each now with a tool call; a report needs `reply`."
        context.append(steer_event(steps.SERVICE, text))
    events = "\n".join([json_lines(context), *(lines[trigger] for trigger in triggers)])
    bare = "\n".join([json_line(context[0]), *(lines[trigger] for trigger in triggers)])
    numbers, noted, threads = [t.id for t in triggers], [t.id for t in forwarded], [t.thread_id for t in triggers]
    suspect = any(t.failures for t in triggers)
    lane: Literal["main", "talk"] = "talk" if is_talk else "main"
    traces = [t.trace for t in triggers]
    return Batch(owner.space, history, events, numbers, noted, bare, threads, suspect, lane, traces=traces)


def alone(tx: Tx, numbers: list[int], settings: Settings) -> str:
    """Return the events for these triggers of one space, with no context but the setting."""
    triggers = tx.rows(Trigger, id=numbers)
    setting = _setting(tx, triggers[0].space, triggers, settings)
    return json_lines([*setting, *(_event(tx, trigger, settings.zone) for trigger in triggers)])


def _setting(tx: Tx, space: str, triggers: list[Trigger], settings: Settings) -> list[Event]:
    """Return the clock's line, and then those about the space. Some matter only to the answer to a request."""
    lines: list[Event] = [new_event("clock", now=schedules.when(tx.now, settings.zone))]
    if space != spaces.TEAM:
        lines.append(new_event("readers", text=_PUBLIC if spaces.is_public(space) else _PRIVATE))
    is_asked = any(trigger.addressed or trigger.follows for trigger in triggers)
    if is_asked or any(trigger.kind == "alert" for trigger in triggers):
        lines.append(abilities.event(tx, space, settings))
    if is_asked or any(trigger.is_report for trigger in triggers):
        lines += abilities.agents(space, settings)
    if is_asked:
        lines += _first("schedules", lists.of_schedules(tx, space), _SCHEDULES)
    if names := list(repositories.granted(settings, space)):
        lines.append(new_event("repositories", workers_can_check_out=names[:_SESSIONS]))
        lines += lists.unlisted("repositories", len(names) - _SESSIONS)
    return lines + _first("machines", lists.of_machines(tx, space), _MACHINES)


def _event(tx: Tx, trigger: Trigger, zone: str) -> Event:
    event, thread = inbox.trigger_event(trigger), trigger.thread
    del event["text"]
    event |= optional(room=thread.room_name) | {"at": times.at(trigger.said_at, tx.now, zone)}
    event |= optional(mode=thread.mode == "investigate" and thread.mode)  # code alone sees to the others
    event |= optional(follows=trigger.follows and Trigger.ref_of(trigger.follows))
    event |= optional(replies_to_your_post=posts.answered_by(tx, trigger))
    if trigger.files:
        event["files"] = len(trigger.files)
    if not trigger.is_report and (session := trigger.session or trigger.thread.session):
        event |= {"session": session.ref, "outcome": session.state}
        if trigger.reason:
            event["note"] = trigger.reason
    return event | {"text": clip(trigger.wording, _TEXT_CHARS)}


def _first(name: str, entries: list[Event], most: int) -> list[Event]:
    return [*entries[:most], *lists.unlisted(name, len(entries) - most)]
