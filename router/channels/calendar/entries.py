"""An iCalendar feed's occurrences in a span of time.

A recurrence rule can take hours to expand, only a signal interrupts it, and icalendar keeps every feed's time zones in
one cache. So `expand` must have a process's main thread to itself, and the service runs this module as a program.
"""

import hashlib
import json
import re
import signal
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

import icalendar
import recurring_ical_events

from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import clip, headline

MAX_FEED_BYTES = 10 * 2**20
MAX_OCCURRENCES = 10_000  # of a feed, in one span
MAX_DAILY = 100  # of one event
_ENTRY_CPU_SECONDS = 2
_DAY = 86400
_TIMES = ("DTSTART", "DTEND", "RECURRENCE-ID", "EXDATE", "RDATE")
_NEEDED = (*_TIMES, "DURATION", "RRULE", "SEQUENCE", "STATUS", "UID")
# Left out before parsing, so that a fault in one costs no reminder.
_UNUSED = re.compile(rb"(?im)^(?:BEGIN:VALARM\n(?s:.*?)^END:VALARM|(?:ORGANIZER|ATTENDEE|ATTACH|X-).*)\n")


@dataclass(frozen=True)
class Occurrence:
    id: str  # the same for as long as its event's UID and its start are
    start: float
    all_day: bool
    title: str
    when: str  # its start, as its calendar shows it
    text: str
    cancelled: bool


@dataclass(frozen=True)
class Fault:
    """A calendar entry that can't be read."""

    id: str
    title: str
    cause: str


class _TooSlow(BaseException):
    """An entry used up its CPU time. This is not an `Exception`, because the libraries might swallow one."""


def expand(payload: bytes, start: float, end: float, zone: str | None) -> tuple[list[Occurrence], list[Fault]]:
    """Return the occurrences from `start` until before `end`, in order, and the unreadable entries.

    Raises `UserError` if the whole feed is unreadable.
    """
    feed = _unfolded(payload)
    icalendar.timezone.tzp.use_zoneinfo()  # which forgets the zones of the feed before
    for block in _blocks(feed, b"VTIMEZONE"):
        with _guard([], block):  # the events that need a broken zone are reported
            icalendar.Timezone.from_ical(block.decode())
    local = ZoneInfo(zone) if zone else icalendar.timezone.tzp.timezone(_value(feed, b"X-WR-TIMEZONE") or "UTC") or UTC
    withdrawn = _value(feed, b"METHOD").upper() == "CANCEL"
    faults: list[Fault] = []
    series: dict[str, list[tuple[bytes, Any]]] = defaultdict(list)
    for block in _blocks(feed, b"VEVENT"):
        with _guard(faults, block):
            event = _event(block, local)
            series[str(event["UID"])].append((block, event))
    if not series and not faults and (task := next(_blocks(feed, b"VTODO"), None)):
        faults.append(_fault(task, "the feed is a list of to-dos, and only events give reminders"))
    found: list[tuple[bytes, list[Occurrence]]] = []
    for entries in series.values():
        with _guard(faults, entries[0][0]):
            events = [event for _, event in entries]
            found.append((entries[0][0], _occurrences(events, start, end, local, withdrawn=withdrawn)))
    kept: list[Occurrence] = []
    for block, some in sorted(found, key=lambda each: len(each[1])):  # so that the most frequent give way
        if len(kept) + len(some) > MAX_OCCURRENCES:
            faults.append(_fault(block, f"the feed has more than {MAX_OCCURRENCES:,} occurrences in the time read"))
        else:
            kept += some
    return sorted(kept, key=lambda each: (each.start, each.id)), faults


def _unfolded(payload: bytes) -> bytes:
    """Join folded lines, as bytes: a fold may split a character, and one entry's bad bytes must not spoil the rest."""
    if len(payload) > MAX_FEED_BYTES:
        raise UserError(f"the feed is larger than {MAX_FEED_BYTES // 2**20} MiB")
    lines = payload.removeprefix(b"\xef\xbb\xbf").strip().splitlines()
    unfolded = re.sub(rb"\n[ \t]", b"", b"\n".join(filter(None, lines)))
    feed = b"\n".join(line.rstrip() for line in unfolded.split(b"\n")) + b"\n"
    if not re.search(rb"(?im)^BEGIN:VCALENDAR$", feed):
        raise UserError("this is not iCalendar in UTF-8: it has no line BEGIN:VCALENDAR")
    if not re.search(rb"(?im)^END:VCALENDAR$", feed):
        raise UserError("the feed is cut short: it has no line END:VCALENDAR")
    return feed


def _blocks(feed: bytes, name: bytes) -> Iterator[bytes]:
    """Yield each `name` component, to be parsed alone, because icalendar gives up on a whole feed at some faults."""
    for rest in re.split(rb"(?im)^BEGIN:%b\n" % name, feed)[1:]:
        end = re.search(rb"(?im)^END:%b\n" % name, rest)
        yield b"BEGIN:%b\n%b" % (name, rest[: end.end()] if end else rest)


def _value(block: bytes, name: bytes) -> str:
    found = re.search(rb"(?im)^%b(?:;[^:\n]*)?:(.*)" % name, block)
    return found[1].decode(errors="replace").strip() if found else ""


@contextmanager
def _guard(faults: list[Fault], block: bytes) -> Iterator[None]:
    """Limit the CPU time spent on one entry, and record any error in `faults` instead of raising it."""

    def interrupt(*_: object) -> None:
        raise _TooSlow

    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, _ENTRY_CPU_SECONDS)
            with warnings.catch_warnings(action="ignore"):
                yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except _TooSlow:
        faults.append(_fault(block, "its repeats take too long to work out"))
    except UnicodeDecodeError:
        faults.append(_fault(block, "it is not UTF-8 text"))
    except Exception as error:  # the libraries raise many kinds for bad entries
        faults.append(_fault(block, str(error)))
    finally:
        signal.signal(signal.SIGVTALRM, before)


def _fault(block: bytes, cause: str) -> Fault:
    uid, title = _value(block, b"UID"), _value(block, b"SUMMARY")
    title = re.sub(r"\\([,;\\])", r"\1", title) or uid or "(no title)"
    return Fault(_id(uid or title, _value(block, b"DTSTART"), cause), headline(title), headline(cause, 200))


def _id(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]


def _event(block: bytes, local: tzinfo) -> Any:
    if not block.upper().endswith(b"\nEND:VEVENT\n"):
        raise ValueError("it has no line END:VEVENT")
    event: Any = icalendar.Event.from_ical(_UNUSED.sub(b"", block).decode())
    for name, error in event.errors:
        if name is None or name in _NEEDED:
            raise ValueError(f"{name}: {error}" if name else error)
    if "DTSTART" not in event:
        raise ValueError("it has no DTSTART")
    if "EXRULE" in event:
        raise ValueError("EXRULE is not supported; use EXDATE")
    for name in ("DTSTART", "DTEND", "DURATION", "RECURRENCE-ID", "SEQUENCE", "STATUS", "UID"):
        if isinstance(event.get(name), list):
            raise ValueError(f"it has more than one {name}")
    _check_zones(event)
    _settle_times(event, local)
    if not event.get("UID"):
        event["UID"] = _id(_words(event, "SUMMARY"), _value(block, b"DTSTART"))
    return event


def _all(event: Any, name: str) -> list[Any]:
    value = event.get(name, [])
    return value if isinstance(value, list) else [value]


def _words(event: Any, name: str) -> str:
    return "\n".join(map(str, _all(event, name))).strip()


def _check_zones(event: Any) -> None:
    """Refuse a time in an unknown zone. icalendar would read it as floating, which fires at the wrong hour."""
    for value in (value for name in _TIMES for value in _all(event, name)):
        for moment in (each.dt for each in getattr(value, "dts", [value])):
            first = moment[0] if isinstance(moment, tuple) else moment
            if "TZID" in value.params and isinstance(first, datetime) and first.tzinfo is None:
                raise ValueError(f"its time zone {value.params['TZID']!r} is unknown, and no VTIMEZONE defines it")


def _settle_times(event: Any, local: tzinfo) -> None:
    """Correct the times that real feeds get wrong and the libraries would misread."""
    for name in ("DTSTART", "DTEND"):
        value = event.get(name)
        if (
            value
            and value.params.get("VALUE") == "DATE"
            and isinstance(value.dt, datetime)
            and value.dt.time() == time()
        ):
            event[name] = icalendar.vDDDTypes(value.dt.date())  # a date with a TZID is still a whole day
    start = event["DTSTART"].dt
    if "DTEND" in event and _placed(event["DTEND"].dt, local) < _placed(start, local):
        del event["DTEND"]  # or it would be taken for the start
    for rule in _all(event, "RRULE"):
        if "UNTIL" in rule:
            with suppress(OverflowError):  # the year 9999 stands for no end
                rule["UNTIL"] = [_until(rule["UNTIL"][0], start, local)]


def _until(until: date, start: date, local: tzinfo) -> datetime:
    """Return UNTIL in the form that `start` calls for. The library takes any other for UTC, and can lose a day."""
    zone = start.tzinfo if isinstance(start, datetime) else None
    if not isinstance(until, datetime):
        until = datetime.combine(until, time(23, 59, 59))
    if zone:
        return until.replace(tzinfo=until.tzinfo or zone).astimezone(UTC)
    return until.astimezone(local).replace(tzinfo=None) if until.tzinfo else until


def _occurrences(events: list[Any], start: float, end: float, local: tzinfo, *, withdrawn: bool) -> list[Occurrence]:
    calendar = icalendar.Calendar()
    calendar.subcomponents = events
    if len(events) == 1 and ("RRULE" in events[0] or "RDATE" in events[0]):
        events[0].pop("RECURRENCE-ID", None)  # the rest of a series, whose repeats the library would skip
    masters = [event for event in events if "RECURRENCE-ID" not in event]
    if masters and _cancelled(max(masters, key=lambda event: event.get("SEQUENCE", -1))):
        withdrawn = True  # with its moved occurrences
    # The library compares floating times with the span as if they shared a zone, so it is asked for more.
    span = datetime.fromtimestamp(start - _DAY, UTC), datetime.fromtimestamp(end + _DAY, UTC)
    near = recurring_ical_events.of(calendar).between(*span)
    if len(near) > MAX_DAILY * (span[1] - span[0]) / timedelta(days=1) + 1:
        raise ValueError(f"it repeats more than {MAX_DAILY} times a day")
    found = (_occurrence(event, local, cancelled=withdrawn or _cancelled(event)) for event in near)
    return list({(each.id, each.cancelled): each for each in found if start <= each.start < end}.values())


def _cancelled(event: Any) -> bool:
    return _words(event, "STATUS").upper() == "CANCELLED"


def _occurrence(event: Any, local: tzinfo, *, cancelled: bool) -> Occurrence:
    written = event["DTSTART"].dt
    all_day = not isinstance(written, datetime)
    begins, ends = _placed(written, local), _placed(event["DTEND"].dt, local)
    if all_day:
        when, last = f"{begins:%Y-%m-%d}", (ends - timedelta(days=1)).date()
        span = f"{when}, all day" + (f", until {last}" if last > written else "")
    else:
        when, ends = f"{begins:%Y-%m-%d %H:%M}", ends.astimezone(begins.tzinfo)
        until = f"{ends:%H:%M}" if ends.date() == begins.date() else f"{ends:%Y-%m-%d %H:%M}"
        span = f"{when}{f' to {until}' if ends > begins else ''} (UTC{begins:%z})".replace("+0000", "")
    title = headline(_words(event, "SUMMARY"), 300) or "(no title)"
    lines = [f"Reminder: {title}", f"When: {span}"]
    for label, name in (("Where", "LOCATION"), ("Link", "URL")):
        if words := _words(event, name):
            lines.append(f"{label}: {headline(words, 500)}")
    if words := _words(event, "DESCRIPTION"):
        lines.append(clip(words, 4000))
    # A floating time is named as written, so that a change of the `zone` setting repeats nothing.
    moment = written.isoformat() if all_day or written.tzinfo is None else str(begins.timestamp())
    return Occurrence(_id(event["UID"], moment), begins.timestamp(), all_day, title, when, "\n".join(lines), cancelled)


def _placed(moment: date, local: tzinfo) -> datetime:
    """Return the moment in its own time zone if it names one, else in the calendar's."""
    if not isinstance(moment, datetime):
        return datetime.combine(moment, time(), local)
    if moment.tzinfo is None:
        return moment.replace(tzinfo=local)
    return moment.astimezone(local) if moment.tzname() == "UTC" else moment


def _main(start: str, end: str, zone: str) -> None:
    try:
        found = expand(sys.stdin.buffer.read(), float(start), float(end), zone or None)
    except UserError as error:
        sys.exit(str(error))
    json.dump([list(map(asdict, part)) for part in found], sys.stdout)


if __name__ == "__main__":
    _main(*sys.argv[1:])
