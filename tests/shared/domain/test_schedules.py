from datetime import UTC, datetime, timedelta

import pytest

from nightdesk.bench.model import call
from nightdesk.router.intake import pipeline, reminders
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.db.schema import Thread, Trigger
from nightdesk.shared.domain.team import schedules
from nightdesk.shared.model import tools
from tests.promises.test_state_machine import SETTINGS
from tests.support.scripts import team


def moment(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def plan(world, now, **when):
    world.now, tool = moment(now), tools.Schedule(text="stand up", **when)
    world.write(pipeline.accept, Incoming("api", "team", "main", "member-1", "member", "Remind me", True), SETTINGS)
    return world.write(lambda tx: schedules.add(tx, tool, tx.get(Thread, 1), "member-1", "Europe/Paris"))


def pass_time(world, until, step=600):
    while world.now < moment(until):
        world.now = min(world.now + step, moment(until))
        world.write(reminders.fire, SETTINGS)
    return [(t.text.split()[5:7], t.reason) for t in world.rows(Trigger, Trigger.kind == "reminder")]


@pytest.mark.both_ways
def test_a_request_for_later_is_confirmed_comes_back_once_and_can_be_cancelled(desk, model):
    def router(request):
        (trigger,) = request.triggers
        if trigger["kind"] == "reminder":
            return call("reply", thread="main", text="Time for tea.")
        soon = (datetime.now(UTC) + timedelta(seconds=2)).isoformat()
        return call("schedule", text="Tea", **({"at": soon} if "soon" in trigger["text"] else {"cron": "0 9 1 1 *"}))

    model.script = team(router=router)
    desk.say("Remind me soon")
    confirmed, reminded = desk.hears(count=2)
    assert (confirmed.startswith("Scheduled r"), reminded) == (True, "Time for tea.")
    desk.say("And every year")
    ref = desk.hears(count=3)[-1].split()[1]
    for command in ("/status", f"/cancel {ref}", "/status"):
        desk.say(command)
    listed, *rest = desk.hears(count=6)[3:]
    assert "01-01 09:00 UTC, and then by `0 9 1 1 *`: Tea" in listed
    assert rest == [f"Cancelled {ref}.", "Nothing is running."]


@pytest.mark.parametrize(
    ("start", "end", "times"),
    [
        ("2031-03-29T12:00", "2031-03-31T12:00", [["2031-03-30", "03:00"], ["2031-03-31", "02:30"]]),
        ("2031-10-25T12:00", "2031-10-27T12:00", [["2031-10-26", "02:30"], ["2031-10-27", "02:30"]]),
    ],
)
def test_an_hour_that_the_clocks_skip_or_repeat_fires_once(world, start, end, times):
    plan(world, start, cron="30 2 * * *")
    assert pass_time(world, end) == [(time, None) for time in times]


def test_after_downtime_the_latest_fires_and_the_rest_are_recorded_as_missed(world):
    plan(world, "2031-01-01T00:00", cron="0 9 * * *")
    fired = pass_time(world, "2031-01-03T08:30", step=10**6)
    assert [reason for _, reason in fired] == ["missed", "missed", None]
    world.now -= 3600  # the system's clock is set back
    assert pass_time(world, "2031-01-03T12:00") == fired


def test_a_single_reminder_fires_however_late_and_a_long_gap_is_bounded(world):
    plan(world, "2031-01-01T00:00", at="2031-01-01T09:00")
    plan(world, "2031-01-01T00:00", cron="* * * * *")
    fired = pass_time(world, "2032-01-01T00:00", step=10**8)
    assert [time for time, reason in fired if not reason] == [["2032-01-01", "01:00"], ["2031-01-01", "09:00"]]
    assert len(fired) < 100


@pytest.mark.parametrize(
    ("when", "cause"),
    [
        ({}, "either"),
        ({"at": "tomorrow"}, "not a valid time"),
        ({"at": "2020-01-01T09:00"}, "in the past"),
        ({"cron": "0 9 30 2 *"}, "not a valid time"),
        ({"cron": "* * * * * *"}, "five fields"),
        ({"cron": "0 9 * * *", "zone": "../Paris"}, "no time zone"),
    ],
)
def test_a_bad_time_names_its_cause(world, when, cause):
    with pytest.raises(tools.ToolError, match=cause):
        plan(world, "2031-01-01T00:00", **when)
