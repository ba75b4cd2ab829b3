"""Lists of which a prompt may hold only a part. The prompt then says so, and `recall` pages through the whole."""

from collections.abc import Callable
from itertools import chain

from sqlalchemy import select

from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import Event, headline, new_event, optional
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Machine, Session
from nightdesk.shared.domain.history import recalled
from nightdesk.shared.domain.team import memories, placement, schedules, skills
from nightdesk.shared.model.tools import Recall
from nightdesk.shared.settings import repositories
from nightdesk.shared.settings.main import Settings

PAGE = 50

Entry = list[Event]  # as `recalled` writes them


def unlisted(name: str, count: int) -> list[Event]:
    """Return the line that follows a list from which `count` entries were left out, if any were."""
    return [{"kind": f"unlisted_{name}", "count": count, "recall": {"open": name}}] if count > 0 else []


def page(tx: Tx, space: str, tool: Recall, settings: Settings) -> str | None:
    """Return a page of the list that the call opens, or None if it opens no list. Its `offset` counts entries."""
    name, start = (tool.open or "").strip().lower(), tool.offset or 0
    if name not in _LISTS:
        return None
    entries = _LISTS[name](tx, space, settings)
    parts = [recalled.note(f"{name}, {len(entries) or 'none'} in all."), *chain(*entries[start : start + PAGE])]
    more = [recalled.note(f"For more, open {name} with offset {start + PAGE}.")] * (len(entries) > start + PAGE)
    return recalled.written([*parts, *more])


def of_schedules(tx: Tx, space: str) -> list[Event]:
    return [new_event("schedule", text=text) for text in _described(tx, space, 120)]


def _described(tx: Tx, space: str, length: int) -> list[str]:
    timed = [schedules.describe(each, length) for each in schedules.active(tx, space)]
    return [*timed, *schedules.describe_posts(tx, space)]


def of_machines(tx: Tx, space: str) -> list[Event]:
    """Return an event for each usable machine. They tell the Router that a Worker can look at "our project"."""
    return [_machine(machine, tx.now) for machine in _usable(tx, space)]


def _usable(tx: Tx, space: str) -> list[Machine]:
    return [] if spaces.is_public(space) else [*placement.personal(tx, space), *placement.pool(tx)]


def _machine(machine: Machine, now: float) -> Event:
    event = new_event("machine", machine=machine.id, online=machine.online(now))
    if machine.owner:
        return event | {"personal_machine_of": machine.owner, "folders": machine.folders}
    return event | optional(workers_have_a_copy_of=machine.workspace)


def _machines(tx: Tx, space: str) -> list[Entry]:
    def entry(machine: Machine) -> Entry:
        head = f"{recalled.name(machine.id)}, {'online' if machine.online(tx.now) else 'offline'}"
        if machine.owner:
            folders = ", ".join(machine.folders) or "none"
            return _named(head, f"The personal machine of {machine.owner}. Folders: {folders}")
        return _named(head, machine.workspace and f"Workers have a copy of {machine.workspace}")

    return list(map(entry, _usable(tx, space)))


def _schedules(tx: Tx, space: str) -> list[Entry]:
    described = (text.split(" ", 1) for text in _described(tx, space, 2000))
    return [[recalled.result(ref, "schedule", ["active"], text)] for ref, text in described]


def _sessions(tx: Tx, space: str) -> list[Entry]:
    live = select(Session.id, Session.state, Session.requester, Session.brief).order_by(Session.id)
    live = live.where(Session.space == space, Session.ended_at.is_(None), Session.parent_id.is_(None))
    return [
        [recalled.result(Session.ref_of(number), f"for {requester}", [state], headline(brief))]
        for number, state, requester, brief in tx.execute(live)
    ]


def _skills(tx: Tx, space: str) -> list[Entry]:
    ready = [skill for skill in skills.every(tx, space) if skill.state == "ready"]
    return [_named(recalled.name(skill.name), headline(skill.description, 200)) for skill in ready]


def _named(head: str, text: str | None = None) -> Entry:
    """Return the entry for something that has a name and no id."""
    return [recalled.note(head), *([{"text": text}] if text else [])]


_LISTS: dict[str, Callable[[Tx, str, Settings], list[Entry]]] = {
    "machines": lambda tx, space, _: _machines(tx, space),
    "memories": lambda tx, space, _: [[memories.result(memory)] for memory in memories.listed(tx, space)],
    "repositories": lambda _, space, settings: [_named(name) for name in repositories.granted(settings, space)],
    "schedules": lambda tx, space, _: _schedules(tx, space),
    "sessions": lambda tx, space, _: _sessions(tx, space),
    "skills": lambda tx, space, _: _skills(tx, space),
}
