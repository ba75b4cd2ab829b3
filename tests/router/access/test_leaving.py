"""The schedules of one whose access has ended."""

import pytest

from nightdesk.router.access import people
from nightdesk.router.intake import pipeline, reminders
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.db.schema import Message, Person, Trigger
from nightdesk.shared.domain.team import schedules
from nightdesk.shared.model import tools
from nightdesk.shared.settings.main import Settings


@pytest.mark.parametrize("end", [people.revoke, people.turn_away])
def test_their_schedules_wait_until_they_are_admitted_and_those_who_share_one_are_told(world, end):
    def plan(tx, person, space):
        asked = Incoming("api", space, person, person, "member", "Later", True)
        thread = pipeline.accept(tx, asked, Settings())[0].thread
        return schedules.create(tx, tools.Schedule(text="Look", at="1970-01-01T01:00"), thread, person, "UTC").ref

    def fired():
        world.write(reminders.fire, Settings())
        return [(each.sender, each.state) for each in world.rows(Trigger, Trigger.kind == "reminder")]

    world.write(people.issue, "member-1", None)
    shared = world.write(plan, "member-1", "team")
    world.write(plan, "member-1", "private:member-1")
    world.write(plan, "member-2", "team")
    for _ in range(2):
        world.write(lambda tx: end(tx, tx.get(Person, "member-1")))
    (notice,) = world.rows(Message)
    assert notice.text.startswith(f"The schedule {shared} is paused, as member-1's access has ended.")

    world.now += 86400
    assert fired() == [("member-2", "pending")]
    assert world.write(reminders._due)[0] == []  # or they would be looked at every second
    world.write(lambda tx: people.admit(tx, tx.get(Person, "member-1")))
    assert fired()[1:] == [("member-1", "pending")] * 2
