"""The page that shows sessions along a period, each as a bar of what it did and what it waited for."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from math import ceil, floor
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

from sqlalchemy import select, union_all

from nightdesk.router.web.dashboard.visit import Values, Visit
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, Session
from nightdesk.shared.domain.standing import times
from nightdesk.shared.domain.standing.times import Part, Times
from nightdesk.shared.domain.work import sessions

_SPANS = {"hour": 3600, "day": 86400, "week": 7 * 86400, "month": 30 * 86400}
_TASKS = 40
_CELLS = 120  # across a bar. The briefer parts within one are drawn as a part of each kind
_NARROWEST = 0.15  # percent
_TICKS = 4


@dataclass(frozen=True)
class Period:
    since: float
    until: float
    zone: ZoneInfo

    def percent(self, moment: float) -> float:
        return round(100 * (moment - self.since) / (self.until - self.since), 3)

    def field(self, moment: float) -> str:
        """Return the moment as a form's field has it."""
        return f"{datetime.fromtimestamp(max(moment, 86400), self.zone):%Y-%m-%dT%H:%M:%S}"

    def clock(self, moment: float, *, dated: bool = False) -> str:
        """Return the moment as briefly as the period allows."""
        length = self.until - self.since
        form = "%H:%M:%S" if length < 3600 else "%H:%M"
        return f"{datetime.fromtimestamp(moment, self.zone):{'%Y-%m-%d ' * (dated or length > 86400)}{form}}"

    def link(self, since: float, until: float) -> str:
        return "?" + urlencode({"from": self.field(floor(since)), "to": self.field(ceil(until))})

    def shifted(self, lengths: int) -> str:
        by = lengths * (self.until - self.since)
        return self.link(self.since + by, self.until + by)

    @property
    def ticks(self) -> list[float]:
        return [self.since + (self.until - self.since) * at / _TICKS for at in range(_TICKS + 1)]


@dataclass(frozen=True)
class Shape:
    kind: str
    left: float
    width: float
    title: str


@dataclass(frozen=True)
class Bar:
    session: Session
    depth: int  # 0 for a task, 1 for its fork
    times: Times
    shapes: list[Shape]


def load(tx: Tx, visit: Visit) -> Values:
    asked, zone, problem = visit.asked, ZoneInfo(visit.service.settings.zone), None
    chosen: str | None = asked["show"] if asked.get("show") in _SPANS else "day"
    period = whole = Period(tx.now - _SPANS[chosen or "day"], tx.now, zone)
    try:
        if asked.get("from") or asked.get("to"):
            chosen, period = None, (whole := _asked_period(asked, period))
    except UserError as error:
        problem = str(error)
    tasks, older = _tasks(tx, visit, period)
    family = _with_forks(tx, tasks)
    spent = {each: own for each, own in times.of(tx, list(family), period.since, period.until).items() if own.parts}
    if chosen and spent:  # a few minutes of work would be lost in a day
        since = min(own.parts[0].start for own in spent.values())
        period = Period(since, max(since + 1, *(own.parts[-1].end for own in spent.values())), zone)
    bars = [Bar(each, family[each], own, list(_shapes(own.parts, period))) for each, own in spent.items()]
    fields = {"from": whole.field(whole.since), "to": whole.field(whole.until)}
    return {
        "bars": bars,
        "totals": times.totals(part for own in spent.values() for part in own.parts),
        "period": period,
        "whole": whole,
        "fields": {name: asked.get(name, "") for name in fields} if problem else fields,
        "problem": problem,
        "older": older,
        "filters": list(_SPANS),
        "chosen": chosen,
        "kinds": times.KINDS,
        "work": times.WORK,
        "length": length,
    }


def length(seconds: float) -> str:
    """Return a length of time in at most two units."""
    if seconds < 9.95:
        return f"{seconds:.1f} s" if seconds >= 0.05 else "under 0.1 s"
    for size, unit, small, smaller in ((86400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s")):
        whole, rest = divmod(round(seconds / small), size // small)
        if round(seconds) >= size:
            return f"{whole} {unit} {rest} {smaller}" if rest else f"{whole} {unit}"
    return f"{seconds:.0f} s"


def _asked_period(asked: Mapping[str, str], usual: Period) -> Period:
    """Return the period from the form. With no end it lasts until now, and with no start a day."""
    until = _moment(asked["to"], "To", usual.zone) if asked.get("to") else usual.until
    since = _moment(asked["from"], "From", usual.zone) if asked.get("from") else until - _SPANS["day"]
    if since >= until:
        raise UserError("The period must begin before it ends.")
    return Period(since, until, usual.zone)


def _moment(text: str, name: str, zone: ZoneInfo) -> float:
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise UserError(f"“{name}” must be a date and time, such as 2031-05-06T09:00.") from None
    if not 1970 <= moment.year < 3000:
        raise UserError(f"“{name}” must be in a year from 1970 to 2999.")
    return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()


def _tasks(tx: Tx, visit: Visit, period: Period) -> tuple[list[Session], str | None]:
    """Return a page of the tasks that may have run in the period, oldest first, and the link to older ones."""
    ids = select(Session.id).where(Session.created_at < period.until)
    ran = union_all(ids.where(Session.state.in_(LIVE)), ids.where(Session.ended_at > period.since))
    found, older = visit.newest(tx, Session, select(Session).where(*sessions.TASKS, Session.id.in_(ran)), _TASKS)
    return found[::-1], older


def _with_forks(tx: Tx, tasks: list[Session]) -> dict[Session, int]:
    """Return the depth of each task and fork, with every fork after its parent."""
    children, level = defaultdict[int | None, list[Session]](list), tasks
    while level := tx.rows(Session, parent_id=[each.id for each in level]):
        for fork in level:
            children[fork.parent_id].append(fork)

    def walk(siblings: list[Session], depth: int) -> Iterator[tuple[Session, int]]:
        for session in siblings:
            yield session, depth
            yield from walk(children[session.id], depth + 1)

    return dict(walk(tasks, 0))


def _shapes(parts: list[Part], period: Period) -> Iterator[Shape]:
    """Yield what a bar is drawn of. However many steps a session has taken, that is a few for each cell."""
    for group in _groups(parts, (period.until - period.since) / _CELLS):
        start, when = group[0].start, f"{period.clock(group[0].start)} to {period.clock(group[-1].end)}"
        for kind, seconds in times.totals(group).items():
            left, title = period.percent(start), f"{times.KINDS[kind]}: {length(seconds)}, from {when}"
            start += seconds
            width = max(round(period.percent(start) - left, 3), _NARROWEST)
            yield Shape(kind, min(left, 100 - _NARROWEST), width, title)


def _groups(parts: list[Part], seconds: float) -> Iterator[list[Part]]:
    """Yield the parts, with those together that follow each other within so many seconds."""
    group: list[Part] = []
    for part in parts:
        if group and (part.end - group[0].start > seconds or part.start > group[-1].end):
            yield group
            group = []
        group.append(part)
    yield group
