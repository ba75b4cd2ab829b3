"""The sessions that the Router is shown. They come from SQL for every batch, so a rebuilt context forgets none.

A space may have thousands that are parked, so only a few from the end of an index are looked at.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import bindparam, func, select, union

from nightdesk.router.decide.view import progress, talk, times
from nightdesk.router.intake import alerts
from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import Event, headline, new_event, optional
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Link, Session, Step, Thread, Trigger
from nightdesk.shared.domain.team import lists

_THREADS = 5
_OF_TEAM = 10  # live sessions of the team's that a private space is shown, and half as many that have ended
_INVESTIGATIONS = 3  # that have ended. Their reports do not pass the Router, and signs of their incidents may follow
_ENDED = 5  # that triggers follow up on
_LATELY_SECONDS = 24 * 3600
_STEERING = "The agent gets your `text` alone, and not the triggers' words."
_LINE = re.compile(r'^{"kind": "session", "session": "s([0-9]+)"', re.MULTILINE)

_TASKS = (Session.space == bindparam("space"), Session.parent_id.is_(None))
_LIVE = (*_TASKS, Session.ended_at.is_(None))
_NEWEST = select(Session.id).where(*_LIVE).order_by(Session.id.desc()).limit(bindparam("most"))
_IN_THREADS = select(Link.session_id).where(Link.thread_id.in_(bindparam("threads")))
_SAME_SENDER = Session.requester.in_(bindparam("senders"))
_THEIRS = _NEWEST.where(_SAME_SENDER)
_CANDIDATES = union(_IN_THREADS, _THEIRS.subquery().select(), _NEWEST.subquery().select())
_NEAREST = (
    select(Session.id)
    .where(Session.id.in_(_CANDIDATES), *_LIVE)
    .order_by(Session.id.in_(_IN_THREADS).desc(), _SAME_SENDER.desc(), Session.id.desc())
    .limit(bindparam("most"))
)
_THEIRS_LIVE = _THEIRS.where(~Session.speculative)
_THEIRS_ENDED = (
    select(Session.id)
    .where(*_TASKS, _SAME_SENDER, Session.ended_at > bindparam("since"), ~Session.speculative)
    .order_by(Session.ended_at.desc())
    .limit(bindparam("most"))
)
_INVESTIGATED = (
    select(Session.id)
    .where(*_TASKS, Session.investigating, Session.ended_at > bindparam("since"))
    .order_by(Session.ended_at.desc())
    .limit(_INVESTIGATIONS)
)
_COUNT = select(func.count()).select_from(Session).where(*_LIVE)
_PLACES = (
    select(Link.session_id, Thread.name, Thread.room_name)
    .join(Thread)
    .where(Link.session_id.in_(bindparam("ids")))
    .order_by(Thread.id)
)
_OWN_NAME = select(Trigger.name).where(Trigger.session_id == Session.id, Trigger.sender == Session.requester)
_NAMES = select(Session.id, _OWN_NAME.limit(1).label("name")).where(Session.id.in_(bindparam("ids")))


def events(
    tx: Tx, space: str, triggers: Sequence[Trigger], most: int, zone: str, recent: Sequence[Step] = ()
) -> list[Event]:
    """Return events for up to `most` live sessions: first the batch's threads', then its senders', then the newest.

    Only a request can be about any one of them, so only with a request is each followed by what was last said to it.
    Reports and sifted talk don't depend on how other work stands, so for them a session that the `recent` steps show is
    not repeated. Every later call would pay to read it again.
    """
    near, senders = list({t.thread_id for t in triggers}), list({t.sender for t in triggers})
    ids = [number for (number,) in tx.columns(_NEAREST, space=space, most=most, threads=near, senders=senders)]
    others = tx.columns(_COUNT, space=space)[0][0] - most if len(ids) == most else 0
    askers = list({t.sender for t in triggers if t.addressed or t.follows})
    if askers and spaces.person_of(space):
        ids += _in_team(tx, askers, min(most, _OF_TEAM))
    is_routine = all(t.is_report or t.sifted in ("flagged", "failed") for t in triggers)
    familiar = _shown(recent) & set(ids) if is_routine else set()
    familiar -= {number for t in triggers for number in (t.session_id, t.thread.session_id)}
    ids += [number for (number,) in tx.columns(_INVESTIGATED, space=space, since=tx.now - alerts.LATELY_SECONDS)]
    named = (t.session or t.thread.session for t in triggers if not t.is_report)
    ids += [session.id for session in named if session and not session.live][:_ENDED]
    if not ids:
        return []
    said = talk.to_sessions(tx, ids, most, zone, only_news=not askers)
    own = _lines(tx, space, fresh) if (fresh := [number for number in ids if number not in familiar]) else {}
    lines = (line for number in sorted(set(ids)) for line in (own.get(number), *said[number]) if line)
    return [*lines, *lists.unlisted("sessions", others)]


def _shown(steps: Sequence[Step]) -> set[int]:
    return {int(number) for step in steps if step.type == "events" for number in _LINE.findall(step.content)}


def _in_team(tx: Tx, askers: list[str], most: int) -> list[int]:
    """Return the askers' sessions in the team's space. This Router has seen no report of theirs, so some that ended."""
    theirs = {"space": spaces.TEAM, "senders": askers}
    live = tx.columns(_THEIRS_LIVE, **theirs, most=most)
    ended = tx.columns(_THEIRS_ENDED, **theirs, most=most // 2, since=tx.now - _LATELY_SECONDS)
    return [number for (number,) in (*live, *ended)]


def _lines(tx: Tx, space: str, ids: list[int]) -> dict[int, Event]:
    listed, threads, rooms = tx.copies(Session, id=ids), defaultdict(list), defaultdict[int, dict[str, None]](dict)
    for number, name, room in tx.columns(_PLACES, ids=ids):
        threads[number].append(name)
        rooms[number] |= {room: None} if room else {}
    names, standing = {row.id: row.name for row in tx.columns(_NAMES, ids=ids)}, progress.of(tx, listed)
    found: dict[int, Event] = {}
    for session in listed:
        event = new_event("session", session=session.ref, state=session.state, requester=session.requester)
        event |= optional(name=names[session.id] != session.requester and names[session.id])
        event |= optional(space=session.space != space and session.space, rooms=list(rooms[session.id])[:_THREADS])
        event |= {"threads": threads[session.id][:_THREADS]} | optional(
            more_threads=len(threads[session.id][_THREADS:])
        )
        event |= optional(speculative=session.speculative, investigating=session.investigating)
        event |= optional(agent=session.agent, steering=session.agent and _STEERING)
        event |= {"age": times.span(tx.now - session.created_at), "brief": headline(session.brief, 160)}
        found[session.id] = event | standing[session.id]
    return found
