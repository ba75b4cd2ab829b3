"""Lists of which a prompt may hold only a part. The prompt then says so, and `recall` pages through the whole."""

from collections.abc import Callable

from sqlalchemy import select

from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import Event, headline, json_lines, new_event, optional
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Machine, Session
from nightdesk.shared.domain.team import memories, placement, schedules, skills
from nightdesk.shared.model.tools import Recall
from nightdesk.shared.settings import repositories
from nightdesk.shared.settings.main import Settings

PAGE = 50


def unlisted(name: str, count: int) -> list[Event]:
    """Return the line that follows a list from which `count` entries were left out, if any were."""
    return [{"kind": f"unlisted_{name}", "count": count, "recall": {"open": name}}] if count > 0 else []


def page(tx: Tx, space: str, tool: Recall, settings: Settings) -> str | None:
    """Return a page of the list that the call opens, or None if it opens no list. Its `offset` counts entries."""
    name, start = (tool.open or "").strip().lower(), tool.offset or 0
    if name not in _LISTS:
        return None
    entries = _LISTS[name](tx, space, settings)
    more = [{"more": {"open": name, "offset": start + PAGE}}] if len(entries) > start + PAGE else []
    return json_lines([{"recall": name, "count": len(entries)}, *entries[start : start + PAGE], *more])


def of_schedules(tx: Tx, space: str, length: int = 120) -> list[Event]:
    timed = [schedules.describe(each, length) for each in schedules.active(tx, space)]
    return [new_event("schedule", text=text) for text in (*timed, *schedules.describe_posts(tx, space))]


def of_machines(tx: Tx, space: str) -> list[Event]:
    """Return an event for each usable machine. They tell the Router that a Worker can look at "our project"."""
    machines = [] if spaces.is_public(space) else [*placement.personal(tx, space), *placement.pool(tx)]
    return [_machine(machine, tx.now) for machine in machines]


def _machine(machine: Machine, now: float) -> Event:
    event = new_event("machine", machine=machine.id, online=machine.online(now))
    if machine.owner:
        return event | {"personal_machine_of": machine.owner, "folders": machine.folders}
    return event | optional(workers_have_a_copy_of=machine.workspace)


def _sessions(tx: Tx, space: str) -> list[Event]:
    live = select(Session.id, Session.state, Session.requester, Session.brief).order_by(Session.id)
    live = live.where(Session.space == space, Session.ended_at.is_(None), Session.parent_id.is_(None))
    return [
        {"session": Session.ref_of(number), "state": state, "requester": requester, "brief": headline(brief)}
        for number, state, requester, brief in tx.execute(live)
    ]


def _skills(tx: Tx, space: str) -> list[Event]:
    ready = [skill for skill in skills.every(tx, space) if skill.state == "ready"]
    return [{"skill": skill.name, "text": headline(skill.description, 200)} for skill in ready]


_LISTS: dict[str, Callable[[Tx, str, Settings], list[Event]]] = {
    "machines": lambda tx, space, _: of_machines(tx, space),
    "memories": lambda tx, space, _: [memories.event(memory) for memory in memories.listed(tx, space)],
    "repositories": lambda _, space, settings: [{"repository": name} for name in repositories.granted(settings, space)],
    "schedules": lambda tx, space, _: of_schedules(tx, space, length=2000),
    "sessions": lambda tx, space, _: _sessions(tx, space),
    "skills": lambda tx, space, _: _skills(tx, space),
}
