"""Requests that come back later, once or by cron."""

from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from sqlalchemy import select

from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import InboxItem, Post, Schedule, Session, Thread, Trigger
from nightdesk.shared.domain.history import audit
from nightdesk.shared.domain.team.places import Place
from nightdesk.shared.model import tools
from nightdesk.shared.model.tools import ToolError

TOPIC = "schedules"
_MOST = 50  # in one space
_JUST_PAST_SECONDS = 300  # a model's clock is as old as its prompt
_AWAITED = Post.session_id.is_not(None)
_ACTIVE = Schedule.next_at.is_not(None)


def add(tx: Tx, tool: tools.Schedule, thread: Thread, person: str, zone: str) -> str:
    return f"Scheduled {describe(create(tx, tool, thread, person, zone))}"


def create(tx: Tx, tool: tools.Schedule, thread: Thread, person: str, zone: str) -> Schedule:
    if bool(tool.at) == bool(tool.cron):
        raise ToolError("give either `at` or `cron`.")
    if len(active(tx, thread.space)) >= _MOST:
        raise ToolError(f"there are {_MOST} schedules here already. Cancel one first.")
    schedule = Schedule(space=thread.space, thread=thread, person=person, text=tool.text, cron=tool.cron)
    schedule.zone, schedule.place = tool.zone or zone, {}
    schedule.next_at = _first(schedule, tool.at, tx.now)
    if schedule.next_at is None or schedule.next_at < tx.now - _JUST_PAST_SECONDS:
        raise ToolError(f"that is never, or in the past. It is now {when(tx.now, schedule.zone)}.")
    tx.topics.add(TOPIC)
    return tx.insert(schedule)


def of_reminder(tx: Tx, trigger: Trigger) -> Schedule | None:
    kind, _, rest = (trigger.key or "").partition("/")
    return tx.find(Schedule, rest.partition("/")[0]) if (trigger.kind, kind) == ("reminder", "schedule") else None


def decided(schedule: Schedule, verdict: str) -> None:
    """Act on the asker's word about a schedule's place. With none, each post is asked about by itself."""
    if verdict == "approved":
        schedule.approved, schedule.place = True, schedule.place | {"doubt": None}
    elif verdict == "denied":
        schedule.next_at = None


def check_asked_by_person(tx: Tx, session: Session) -> None:
    """Raise unless a member's own request set off this work. Otherwise schedules could multiply unasked."""
    read = select(InboxItem).outerjoin(Trigger).where(InboxItem.session_id == session.id, ~InboxItem.unread)
    last = tx.scalar(read.where(Trigger.addressed | (InboxItem.kind == "steer")).order_by(InboxItem.id.desc()).limit(1))
    order = last and last.trigger
    if not (order and order.addressed and order.role == "member" and order.kind != "reminder"):
        raise ToolError(
            "only a person's own request can add a schedule, and none set off this work. "
            "A repeating schedule comes back by itself. If another is needed, say so in your report."
        )


def cancel(tx: Tx, ref: str, space: str, by: str | None = None) -> str:
    if (post := tx.find(Post, ref)) and post.space == space and post.session_id:
        post.session_id = None
        audit.record(tx, "schedule-cancelled", post.ref, by=by, space=space)
        return f"Cancelled {post.ref}."
    schedule = tx.find(Schedule, ref)
    if schedule is None or schedule.space != space or schedule.next_at is None:
        raise ToolError(f"there is no schedule {headline(ref, 40)} here.")
    schedule.next_at = None
    audit.record(tx, "schedule-cancelled", schedule.ref, by=by, space=space, owner=schedule.person)
    return f"Cancelled {schedule.ref}."


def active(tx: Tx, space: str) -> list[Schedule]:
    return sorted(tx.rows(Schedule, _ACTIVE, space=space), key=lambda schedule: schedule.next_at or 0)


def describe(schedule: Schedule, length: int = 120) -> str:
    repeats = f", and then by `{schedule.cron}`" if schedule.cron else ""
    place = f", to post in {Place(**schedule.place).described}" if schedule.place else ""
    first = when(schedule.next_at or 0, schedule.zone)
    return f"{schedule.ref} for {first}{repeats}{place}: {headline(schedule.text, length)}"


def describe_posts(tx: Tx, space: str) -> list[str]:
    """Describe the posts that wait for a session. They are listed and cancelled as schedules are."""
    return [
        f"{post.ref} for when {Session.ref_of(post.session_id or 0)} is done, to post in {Place(**post.place).label}"
        for post in tx.rows(Post, _AWAITED, space=space)
    ]


def when(moment: float, zone: str) -> str:
    return f"{datetime.fromtimestamp(moment, ZoneInfo(zone)):%a %Y-%m-%d %H:%M} {zone}"


def after(schedule: Schedule, moment: float) -> float | None:
    """Return the schedule's first time after `moment`, or None if it does not repeat.

    As in Debian's cron, a fixed time that the clocks skip comes at the change, and one that they repeat comes once.
    """
    if not schedule.cron:
        return None
    times = CronSim(schedule.cron, datetime.fromtimestamp(moment, ZoneInfo(schedule.zone)))
    return next((time.timestamp() for time in times if time.timestamp() > moment), None)


def _first(schedule: Schedule, at: str | None, now: float) -> float | None:
    try:
        zone = ZoneInfo(schedule.zone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ToolError(f"there is no time zone {schedule.zone}. Use a name such as Europe/Paris.") from None
    try:
        if at:
            moment = datetime.fromisoformat(at)
            return (moment if moment.tzinfo else moment.replace(tzinfo=zone)).astimezone(zone).timestamp()
        if len((schedule.cron or "").split()) != 5:
            raise ToolError("`cron` needs five fields: minute, hour, day, month and weekday.")
        return after(schedule, now)
    except (ValueError, OverflowError, CronSimError) as error:
        raise ToolError(f"that is not a valid time: {error}.") from None
