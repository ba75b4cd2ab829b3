"""Turns due schedules into triggers. Firing and advancing one is a single transaction, so any router may do it."""

from collections.abc import Sequence
from math import inf

from sqlalchemy import ColumnElement, func, select

from nightdesk.router.intake import pipeline
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import TO_POST, Person, Schedule
from nightdesk.shared.domain.team import schedules
from nightdesk.shared.domain.team.places import Place
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns.background import surviving

LATEST_SECONDS = 3600  # a repeating one that is later than this is missed
_RECORDED = 20  # missed times of one schedule that are recorded one by one
_NOT_PAUSED = Schedule.person.not_in(select(Person.name).where(Person.is_shut_out))


async def fire_due(store: Store, settings: Settings) -> float:
    """Fire the schedules that are due, and return the seconds until the next may be."""
    due, left = await store.read(_due)
    for number in due:
        with surviving(f"The schedule {Schedule.ref_of(number)}"):  # one that fails holds up no other
            await store.write(fire, settings, Schedule.id == number)
    return min(left, 1 if due else inf)  # one that has just fired may be the next


def fire(tx: Tx, settings: Settings, *only: ColumnElement[bool]) -> None:
    for schedule in tx.scalars(
        select(Schedule).where(Schedule.next_at <= tx.now, _NOT_PAUSED, *only).order_by(Schedule.next_at)
    ).all():
        count = 0
        while (due := schedule.next_at) is not None and due <= tx.now:
            count += 1
            skips = count == _RECORDED and due < tx.now - LATEST_SECONDS
            schedule.next_at = later = schedules.after(schedule, tx.now - LATEST_SECONDS if skips else due)
            missed = schedule.cron and (due < tx.now - LATEST_SECONDS or (later is not None and later <= tx.now))
            times = schedules.when(due, schedule.zone) + (" and later times" if skips else "")
            pipeline.accept(tx, _reminder(schedule, due, times, missed=bool(missed)), settings)


def _due(tx: Tx) -> tuple[Sequence[int], float]:
    """Return the schedules to fire now, and the seconds until the first of the others."""
    due = tx.scalars(
        select(Schedule.id).where(Schedule.next_at <= tx.now, _NOT_PAUSED).order_by(Schedule.next_at)
    ).all()
    first = tx.scalar(select(func.min(Schedule.next_at)).where(Schedule.next_at > tx.now))
    return due, inf if first is None else first - tx.now


def _reminder(schedule: Schedule, due: float, times: str, *, missed: bool) -> Incoming:
    thread, text = schedule.thread, f"Scheduled as {schedule.ref} for {times}: {schedule.text}"
    if schedule.place:
        text += f"\n(The answer to this is posted in {Place(**schedule.place).label}, so write it for there.)"
    return Incoming(
        source=thread.source,
        space=thread.space,
        thread=thread.name,
        sender=schedule.person,
        role="member",
        text=text,
        addressed=True,
        kind="reminder",
        status=TO_POST if schedule.place else None,
        key=f"schedule/{schedule.ref}/{due:.0f}",
        drop="missed" if missed else None,
    )
