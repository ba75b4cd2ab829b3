"""The calendar channel. Each occurrence in an iCalendar feed becomes a reminder when due, or is recorded as missed."""

import asyncio
import hashlib
import time
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from typing import Any

from nightdesk.router.channels.base import Channel, ChannelError, UnreadableError
from nightdesk.router.channels.calendar import entries
from nightdesk.router.channels.calendar import feeds as calendar_feed
from nightdesk.router.channels.calendar.entries import Fault, Occurrence
from nightdesk.router.channels.hub import Hub
from nightdesk.router.channels.payloads import digest, notice, slug
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base.errors import UserError

SOURCE = "calendar"
_DAY = 86400
_CATCH_UP_DAYS = 31
_BATCH = 200  # triggers in one transaction, which holds up every other writer


def open_channel(hub: Hub) -> Channel | None:
    return Calendars(hub) if hub.settings.calendars else None


def parse_between(payload: bytes, start: date, end: date) -> list[Incoming]:
    """Return triggers for the occurrences from `start` until before `end` (UTC), then for the unreadable entries."""
    first, last = (datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp() for day in (start, end))
    if not date(1, 1, 3) < start <= end < date(9999, 12, 29):
        raise UserError("The dates must be in order, and within the years 2 to 9998")
    try:
        occurrences, faults = entries.expand(payload, first, last, None)
    except UserError as error:
        raise UnreadableError(f"The calendar can't be read: {error}") from None
    return [_reminder(SOURCE, each) for each in occurrences] + [_unreadable(SOURCE, fault) for fault in faults]


def _trigger(name: str, thread: str, text: str, key: str, drop: str | None) -> Incoming:
    own: dict[str, Any] = {"thread": f"{slug(name)}/{thread}", "key": digest(name, key), "text": text, "drop": drop}
    return notice(source=SOURCE, kind="reminder", sender=SOURCE if name == SOURCE else f"{SOURCE}:{name}", **own)


def _reminder(name: str, occurrence: Occurrence) -> Incoming:
    thread = f"{slug(occurrence.title) or 'event'}/{occurrence.when.replace(' ', 'T')}"
    if occurrence.cancelled:  # under a key of its own, since it may be put back
        return _trigger(name, thread, occurrence.text, f"cancelled/{occurrence.id}", "cancelled")
    return _trigger(name, thread, occurrence.text, occurrence.id, None)


def _unreadable(name: str, fault: Fault) -> Incoming:
    return _trigger(name, "unreadable", _describe(fault), f"unreadable/{fault.id}", "unreadable")


def _describe(fault: Fault) -> str:
    return f'The entry "{fault.title}" can\'t be read: {fault.cause}'


@dataclass
class _Copy:
    """A feed as it was last read."""

    checksum: bytes = b""
    start: float = 0
    end: float = 0
    waiting: list[Occurrence] = field(default_factory=list)  # in order
    faults: list[Fault] = field(default_factory=list)


class Feed:
    """Follows one calendar. Triggers' keys make every step safe to repeat, so the cursor only says where to start."""

    def __init__(self, hub: Hub, name: str) -> None:
        self._hub, self._name, self._settings = hub, name, hub.settings.calendars[name]
        self._copy = _Copy()
        self._polled: float | None = None
        self.problem: str | None = None

    async def step(self, now: float) -> None:
        """Poll if it is time to, and store the reminders that are due. An unreachable feed's last copy is used."""
        cursor = None
        if self._polled is None or not 0 <= now - self._polled < self._settings.poll_seconds:
            try:
                cursor = await self._poll(now)
                self.problem = self._faults()
            except ChannelError as error:
                self.problem = f"{self._name}: {error}"
            self._polled = now
        waiting = self._copy.waiting
        due = [each for each in waiting if each.start - self._settings.lead_seconds <= now]
        await self._store([self._settled(each, now) for each in due])
        del waiting[: len(due)]
        if cursor:
            await self._hub.accept(cursors={self._name: cursor})

    async def _poll(self, now: float) -> dict[str, float]:
        """Fetch and expand the feed. Return the cursor to save once all due reminders are stored."""
        if not (cursor := (await self._hub.cursors()).get(self._name)):
            await self._hub.accept(cursors={self._name: (cursor := {"since": now, "read": now})})
        since, read = min(cursor["since"], now), min(cursor["read"], now)  # the clock may have been set back
        payload = await calendar_feed.fetch(self._settings, self._hub.http)
        # A day is read again, for events that reach the feed after their time.
        start = max(since, read - _DAY, now - _CATCH_UP_DAYS * _DAY)
        needed = now + self._settings.lead_seconds + self._settings.poll_seconds + _DAY
        checksum, copy = hashlib.sha256(payload).digest(), self._copy
        if checksum != copy.checksum or start < copy.start or needed > copy.end:
            waiting, faults = await calendar_feed.expand(payload, start, needed + _DAY, self._settings.zone)
            await self._store([_unreadable(self._name, fault) for fault in faults])
            self._copy = _Copy(checksum, start, needed + _DAY, waiting, faults)
        if start > read:
            days = [f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M}" for moment in (read, start)]
            text = f"Every reminder from {days[0]} to {days[1]} (UTC) was missed: the calendar was not read."
            await self._store([_trigger(self._name, "missed", text, f"gap/{read}", "missed")])
        return {"since": since, "read": now}

    def _settled(self, occurrence: Occurrence, now: float) -> Incoming:
        """Return a due occurrence's trigger: dropped as missed if too late, else with how soon it starts."""
        trigger = _reminder(self._name, occurrence)
        late = now - occurrence.start
        if not trigger.drop and late > max(self._settings.late_seconds, _DAY if occurrence.all_day else 0):
            return replace(trigger, drop="missed")
        minutes = round(abs(late) / 60)
        if trigger.drop or occurrence.all_day or not minutes:
            return trigger
        timing = f"It started {minutes} min ago." if late > 0 else f"It starts in {minutes} min."
        return replace(trigger, text=f"{trigger.text}\n{timing}")

    async def _store(self, triggers: list[Incoming]) -> None:
        for first in range(0, len(triggers), _BATCH):
            await self._hub.accept(*(replace(t, space=self._settings.space) for t in triggers[first : first + _BATCH]))

    def _faults(self) -> str | None:
        if not (faults := self._copy.faults):
            return None
        more = f" (and {len(faults) - 1} more)" if faults[1:] else ""
        # Everybody sees a channel's problem, and only its space may see a private calendar's titles.
        if self._settings.space != "team":
            return f"{self._name}: an entry can't be read{more}; see its dropped triggers"
        return f"{self._name}: {_describe(faults[0])}{more}"


class Calendars(Channel):
    async def listen(self) -> None:
        feeds = [Feed(self._hub, name) for name in self._hub.settings.calendars]

        async def follow(feed: Feed) -> None:
            shown: object = ...
            while True:
                await feed.step(time.time())
                if feed.problem != shown:
                    shown = feed.problem
                    await self._hub.report("; ".join(each.problem for each in feeds if each.problem) or None)
                await asyncio.sleep(1)  # never until the next is due, as the clock may jump meanwhile

        async with asyncio.TaskGroup() as tasks:  # a slow feed holds up no other
            for feed in feeds:
                tasks.create_task(follow(feed))

    async def check(self) -> str:
        now = time.time()
        for name, calendar in self._hub.settings.calendars.items():
            try:
                payload = await calendar_feed.fetch(calendar, self._hub.http)
                await calendar_feed.expand(payload, now, now + _DAY, calendar.zone)
            except ChannelError as error:
                raise ChannelError(f"{name}: {error}") from None
        return f"a reader of {', '.join(self._hub.settings.calendars)}"
