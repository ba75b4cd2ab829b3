"""What a feed's entries become."""

from datetime import UTC, date, datetime

import pytest

from nightdesk.router.channels.base import UnreadableError
from nightdesk.router.channels.calendar import entries as calendar_entries
from nightdesk.router.channels.calendar.channel import parse_between
from tests.support.services.notices import event, feed
from tests.support.services.samples import samples

GOOD = event("Good", "DTSTART:20300301T090000Z")

# As a record of the output: how many reminders from 2000 to 2026, when the first is, and why others are dropped.
SAMPLES = {
    "alarm_etar_future": (1, "2024-10-05T13:00", []),
    "alarm_google_future": (1, "2024-10-04T19:15", []),
    "alarm_thunderbird_future": (1, "2024-10-23T15:00", []),
    "america_new_york": (1, "2014-08-29T08:00", []),
    "issue_156_RDATE_with_PERIOD_TZID_khal": (19, "2018-03-27T08:00", []),
    "issue_313_globally_unique_tzid": (3, "2020-04-26T14:00", []),
    "issue_466_convert_tzid_with_slash": (219, "2022-10-21T20:00", []),
    "issue_722_missing_timezones": (2, "2014-08-29T08:00", ["unreadable", "unreadable"]),
    "issue_836_do_not_quote_tzid": (1, "2024-10-28T17:00", []),
    "pacific_fiji": (0, None, ["unreadable"]),
    "timezoned": (1, "2012-02-13T10:00", []),
    "x_location": (2655, "2016-10-28T14:00", []),
    "Office-2012-owa": (0, None, ["unreadable", "unreadable", "unreadable", "unreadable"]),
    "biweekly-exdate-until": (511, "2017-02-16T09:00", []),
    "daily-count-exdate-recurrence-id": (8, "2015-07-06T12:00", []),
    "dst-transition-rules": (1, "2022-10-09T10:00", []),
    "duplicate-uid-sequence": (2, "2024-01-15T10:00", []),
    "event-with-valarm": (1, "2013-04-18T11:00", []),
    "exchange-custom-tz": (1, "2019-04-30T09:00", []),
    "exchange_whole_day_moved_recurrence": (51, "2026-02-19", []),
    "festival-multiday-rrule": (159, "2011-08-04T12:00", []),
    "floating-dtstart-custom-vtimezone": (1, "2025-06-10T14:00", []),
    "germany_at_end_of_day_repeating": (0, None, ["unreadable"]),
    "google-calendar-kiev-tz": (4, "2016-08-25T14:00", []),
    "google-recurrence-order": (3, "2026-02-10T10:00", []),
    "meetup-timed-tz": (1, "2011-11-09T19:00", []),
    "mixed-timezone-handling": (5, "2002-10-27T17:20", []),
    "ms_timezones": (137, "2020-07-07T12:00", ["unreadable"]),
    "music-school-weekly-until": (0, None, ["unreadable"]),
    "non-utc-until-ny": (15, "2024-03-01T14:00", []),
    "recurrence-sequence": (7, "2024-01-01T10:00", []),
    "sabredav-school-holidays": (1, "2018-07-02", []),
    "tentative-apple-calendar": (3, "2022-07-04T16:00", ["cancelled"]),
    "test_date_time_duration": (1, "2024-02-15T09:00", []),
    "utf8-french-calendar": (0, None, ["unreadable"]),
    "vtodo-vfreebusy": (3, "2002-10-28T14:00", []),
    "whole_day_moved_over_dst_change_berlin": (3, "2024-10-27", []),
    "windows-quoted-tz-rrule": (0, None, ["unreadable"]),
    "yearly-party": (10, "2022-07-14T14:00", []),
}


def march(*entries):
    return parse_between(feed(*entries), date(2030, 3, 1), date(2030, 4, 1))


def starts(*entries, zone=None):
    span = (datetime(2030, month, 1, tzinfo=UTC).timestamp() for month in (3, 12))
    occurrences, faults = calendar_entries.expand(feed(*entries), *span, zone)
    assert not faults
    return [f"{datetime.fromtimestamp(each.start, UTC):%m-%d %H:%M}" for each in occurrences if not each.cancelled]


def test_every_sample_gives_reminders_or_reasoned_drops():
    for path in samples("ical/*"):
        triggers = parse_between(path.read_bytes(), date(2000, 1, 1), date(2027, 1, 1))
        kept = [trigger for trigger in triggers if not trigger.drop]
        first = kept[0].thread.rpartition("/")[2] if kept else None
        assert (len(kept), first, [t.drop for t in triggers if t.drop]) == SAMPLES[path.stem.partition("-")[2]], path
        assert len({trigger.key for trigger in kept}) == len(kept)
        assert not any("\ufffd" in trigger.text or "\\n" in trigger.text for trigger in triggers)


def test_a_reminder_reads_well_however_its_file_was_saved():
    lines = ["DTSTART;TZID=Europe/Berlin:20300301T090000", "DURATION:PT1H", "LOCATION:Room 1\\, left"]
    clean = feed(event("Café", *lines, "DESCRIPTION:One\\nTwo"))
    split_character = clean.replace(b"Y:Caf\xc3", b"Y:Caf\xc3\r\n ")
    for saved in (clean, b"\xef\xbb\xbf" + clean, clean.replace(b"\r\n", b"\n"), split_character):
        (trigger,) = parse_between(saved, date(2030, 3, 1), date(2030, 3, 2))
        assert (
            trigger.text == "Reminder: Café\nWhen: 2030-03-01 09:00 to 10:00 (UTC+0100)\nWhere: Room 1, left\nOne\nTwo"
        )
        assert (trigger.kind, trigger.role, trigger.addressed, trigger.address) == ("reminder", "bot", False, None)
        assert trigger.thread == "calendar/Café/2030-03-01T09:00"
    assert not parse_between(clean, date(2030, 2, 1), date(2030, 3, 1))


def test_floating_and_all_day_times_take_the_zone():
    entries = [event("a", "DTSTART:20300302T090000"), event("b", "DTSTART;VALUE=DATE:20300304")]
    assert starts(*entries) == ["03-02 09:00", "03-04 00:00"]
    assert starts("X-WR-TIMEZONE:Europe/Berlin", *entries) == ["03-02 08:00", "03-03 23:00"]
    assert starts("X-WR-TIMEZONE:Europe/Berlin", *entries, zone="Asia/Tokyo") == ["03-02 00:00", "03-03 15:00"]


@pytest.mark.parametrize(
    ("start", "rule", "expected"),
    [
        ("20300330T023000", "COUNT=3", ["03-30 01:30", "03-31 01:30", "04-01 00:30"]),  # an hour that is skipped
        ("20301026T023000", "COUNT=3", ["10-26 00:30", "10-27 00:30", "10-28 01:30"]),  # and one that comes twice
        ("20300302T090000", "UNTIL=20300303", ["03-02 08:00", "03-03 08:00"]),
        ("20300302T090000", "UNTIL=20300303T083000", ["03-02 08:00"]),
    ],
)
def test_a_daily_event_comes_once_a_day_in_its_zone(start, rule, expected):
    assert starts(event("a", f"DTSTART;TZID=Europe/Berlin:{start}", f"RRULE:FREQ=DAILY;{rule}")) == expected


def test_an_all_day_series_keeps_its_last_day():
    series = event("a", "DTSTART;VALUE=DATE:20300302", "RRULE:FREQ=DAILY;UNTIL=20300302T230000Z")
    assert starts(series, zone="Europe/Berlin") == ["03-01 23:00", "03-02 23:00"]


def test_cancelled_excluded_and_moved_occurrences():
    series = ["DTSTART:20300301T090000Z", "RRULE:FREQ=DAILY;COUNT=4", "EXDATE:20300302T090000Z"]
    cancelled = event("a", "RECURRENCE-ID:20300303T090000Z", "DTSTART:20300303T090000Z", "STATUS:CANCELLED")
    moved = event("a", "RECURRENCE-ID:20300304T090000Z", "DTSTART:20300305T100000Z", "DTEND:20300304T100000Z")
    assert starts(event("a", *series), cancelled, moved) == ["03-01 09:00", "03-05 10:00"]
    assert starts(event("a", *series, "STATUS:CANCELLED"), moved) == []
    assert [trigger.drop for trigger in march("METHOD:CANCEL", GOOD)] == ["cancelled"]


def test_two_feeds_may_define_one_zone_name_differently():
    for offset, expected in (("+0100", "03-01 08:00"), ("+0500", "03-01 04:00")):
        rule = f"BEGIN:STANDARD\nDTSTART:19700101T000000\nTZOFFSETFROM:{offset}\nTZOFFSETTO:{offset}\nEND:STANDARD"
        zone = f"BEGIN:VTIMEZONE\nTZID:Office\n{rule}\nEND:VTIMEZONE"
        assert starts(event("a", "DTSTART;TZID=Office:20300301T090000"), zone) == [expected]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("DTSTART:soon", "DTSTART"),
        ("LOCATION:Here", "no DTSTART"),
        ("DTSTART;TZID=Mars/Base:20300301T090000", "'Mars/Base' is unknown"),
        ("DTSTART:20300301T090000Z\nRRULE:FREQ=OFTEN", "RRULE"),
        ("DTSTART:20300301T090000Z\nRRULE FREQ=DAILY", "RRULE"),
        ("DTSTART:20300301T090000Z\nEXDATE:never", "EXDATE"),
        ("DTSTART:20300301T090000Z\nRRULE:FREQ=MINUTELY;COUNT=4000", "100 times a day"),
        ("DTSTART:19700101T090000Z\nRRULE:FREQ=SECONDLY", "take too long"),
        ("DTSTART:20300301T090000Z\nLOCATION:LATIN", "not UTF-8"),
    ],
)
def test_one_unreadable_entry_blocks_no_other(lines, cause):
    payload = feed(event("Bad", lines), GOOD).replace(b"LATIN", b"Caf\xe9")
    good, bad = parse_between(payload, date(2030, 3, 1), date(2030, 4, 1))
    assert (good.drop, bad.drop) == (None, "unreadable")
    assert '"Bad"' in bad.text
    assert cause in bad.text


def test_faults_outside_an_events_own_times_cost_no_reminder():
    alarm = "BEGIN:VALARM\nTRIGGER:early\nEND:VALARM"
    odd = event("Odd", "DTSTART:20300302T090000Z", "DTSTAMP:never", 'ORGANIZER="nobody"', alarm)
    found = march("BEGIN:VTODO\nDUE:never\nEND:VTODO", "BEGIN:VEVENT\nSUMMARY:Open", odd, GOOD)
    assert [trigger.drop for trigger in found] == [None, None, "unreadable"]


def test_the_most_frequent_event_gives_way_in_a_crowded_feed(monkeypatch):
    monkeypatch.setattr(calendar_entries, "MAX_OCCURRENCES", 31)
    good, crowd = march(event("Daily", "DTSTART:20300301T090000Z", "RRULE:FREQ=DAILY"), GOOD)
    assert (good.drop, crowd.drop) == (None, "unreadable")
    assert "more than 31 occurrences" in crowd.text


@pytest.mark.parametrize(
    ("payload", "cause"),
    [(b"<html>Sign in</html>", "not iCalendar"), (feed(GOOD)[:-20], "cut short"), (b" " * 11 * 2**20, "10 MiB")],
    ids=["page", "cut", "large"],
)
def test_an_unreadable_feed_names_its_fault(payload, cause):
    with pytest.raises(UnreadableError, match=cause):
        parse_between(payload, date(2030, 3, 1), date(2030, 4, 1))
