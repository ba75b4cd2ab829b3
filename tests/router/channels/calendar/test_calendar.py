"""When reminders fire: a real store and feed file, and a clock that the test moves."""

import asyncio
from datetime import UTC, datetime

import httpx
import pytest
from sqlalchemy import select

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.calendar.channel import Calendars, Feed
from nightdesk.router.channels.hub import Hub
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.schema import Trigger
from nightdesk.shared.settings import main as settings_file
from tests.shared.db.test_store import open_store
from tests.support.services.notices import event, feed

DAILY = event("Daily", "DTSTART:20300101T090000Z", "RRULE:FREQ=DAILY")


class Desk:
    def __init__(self, folder, *entries, **options):
        self.file, self._store, self._seen = folder / "team.ics", open_store(folder / "db"), 0
        own = settings_file.Settings.model_validate({"calendars": {"team": {"file": self.file, **options}}})
        self.hub = Hub("calendar", own, self._store, httpx.AsyncClient())
        self.write(*entries)
        self.restart()

    def write(self, *entries):
        self.file.write_bytes(feed(*entries))

    def restart(self):
        self.feed = Feed(self.hub, "team")

    def at(self, moment):
        """The threads of what is stored at that time of 2030, each with the reason if it was dropped."""

        def news(tx):
            found = tx.scalars(select(Trigger).order_by(Trigger.id)).all()[self._seen :]
            self._seen += len(found)
            self.spaces = {each.space for each in found}
            return [f"{each.thread.name.removeprefix('team/')} {each.reason or ''}".strip() for each in found]

        async def step():
            await self.feed.step(datetime.fromisoformat(f"2030-{moment}").replace(tzinfo=UTC).timestamp())
            return await self._store.read(news)

        return asyncio.run(step())


def test_each_fires_once_or_is_missed_across_downtime_and_clock_changes(tmp_path):
    desk = Desk(tmp_path, DAILY)
    assert desk.at("03-01 09:01") == []
    assert desk.at("03-02 08:49") == []
    assert desk.at("03-02 08:50") == ["Daily/2030-03-02T09:00"]
    desk.restart()
    assert desk.at("03-02 08:51") == []
    desk.restart()
    missed = [f"Daily/2030-03-0{day}T09:00 missed" for day in (3, 4)]
    assert desk.at("03-05 09:10") == [*missed, "Daily/2030-03-05T09:00"]
    assert desk.at("03-03 08:55") == []
    assert desk.at("03-06 08:55") == ["Daily/2030-03-06T09:00"]
    gap, *days = desk.at("06-01 12:00")
    assert (gap, days[0], len(days)) == ("missed missed", "Daily/2030-05-02T09:00 missed", 31)


def test_a_changed_feed(tmp_path):
    def at(hour, title, *lines, uid=None):
        return event(title, f"DTSTART:20300301T{hour}0000Z", *lines, uid=uid)

    desk = Desk(tmp_path, at(10, "Renamed"), at(11, "Moved"), at(12, "Off"), at(13, "Deleted"), poll_seconds=60)
    assert desk.at("03-01 07:00") == []
    assert desk.at("03-01 09:55") == ["Renamed/2030-03-01T10:00"]
    renamed = at(10, "New name", "SEQUENCE:2", uid="Renamed")
    desk.write(renamed, at(14, "Moved"), at(12, "Off", "STATUS:CANCELLED"), at("08", "Late"))
    assert desk.at("03-01 09:57") == ["Late/2030-03-01T08:00 missed"]
    assert desk.at("03-01 13:55") == ["Off/2030-03-01T12:00 cancelled", "Moved/2030-03-01T14:00"]


def test_the_last_copy_serves_while_the_feed_is_away_and_the_rest_is_caught_up(tmp_path):
    desk = Desk(tmp_path, DAILY)
    desk.at("03-01 08:00")
    desk.file.write_text("<html>Sign in</html>")
    assert desk.at("03-01 08:55") == ["Daily/2030-03-01T09:00"]
    assert "not iCalendar" in desk.feed.problem
    with pytest.raises(ChannelError, match="team: this is not iCalendar"):
        asyncio.run(Calendars(desk.hub).check())
    desk.file.unlink()
    desk.restart()
    assert desk.at("03-04 12:00") == []
    assert "No such file" in desk.feed.problem
    desk.write(DAILY)
    assert desk.at("03-04 13:00") == [f"Daily/2030-03-0{day}T09:00 missed" for day in (2, 3, 4)]
    assert desk.feed.problem is None


def test_a_private_calendar_keeps_its_titles_to_its_space(tmp_path):
    entries = event("Holiday", "DTSTART;VALUE=DATE:20300302"), event("Interview", "DTSTART:soon")
    desk = Desk(tmp_path, *entries, space="private:member-1", zone="Asia/Tokyo")
    assert desk.at("03-01 14:00") == ["unreadable unreadable"]
    assert "can't be read" in desk.feed.problem
    assert "Interview" not in desk.feed.problem
    assert desk.at("03-01 20:00") == ["Holiday/2030-03-02"]
    assert desk.spaces == {"private:member-1"}


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("", "either a url or a file"),
        ('url = "calendar.example.com"', "must start with"),
        ('file = "team.ics"', "absolute"),
        ('file = "/team.ics"\nzone = "Berlin"', "zone: must be the name of a time zone"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, lines, cause):
    (tmp_path / "nightdesk.toml").write_text(f"[calendars.team]\n{lines}")
    with pytest.raises(UserError, match=cause):
        settings_file.load(tmp_path)
