"""A list that a prompt holds only part of says so, and can be opened."""

import json

import pytest

from nightdesk.router import state as router
from nightdesk.shared import tools
from nightdesk.shared.store import lists, memories, schedules
from nightdesk.shared.store.schema import Step, Thread
from tests.test_bad_days import SPACE, hear, start_session, worker_calls
from tests.test_state_machine import SETTINGS


def add_schedules(tx, count):
    for number in range(count):
        tool = tools.Schedule(text=f"thing {number}", cron=f"{number} 9 * * *")
        schedules.add(tx, tool, tx.first(Thread), "member-1", "UTC")


def add_memories(tx, count):
    for number in range(count):
        memories.add(tx, SPACE, "fact", f"Fact {number} is long. " * 10, source="t1", person="member-1")


def lines(text):
    return [json.loads(line) for line in text.split("\n")]


def last_result(world):
    return lines(world.rows(Step, Step.type == "result")[-1].content)


@pytest.mark.parametrize(
    ("name", "kind", "add", "count"),
    [
        ("schedules", "schedule", add_schedules, 12),
        ("schedules", "schedule", add_schedules, 45),
        ("memories", "memory", add_memories, 45),
    ],
)
def test_the_router_sees_all_or_is_told_how_to(world, name, kind, add, count):
    hear(world, "what is there?")
    world.write(add, count)
    world.turns_start_or_go_on()
    (lease,) = world.asked("router")
    shown = lines(world.turns[lease].events)
    signs = [line for line in shown if line["kind"] == f"unlisted_{name}"]
    assert sum(line["kind"] == kind for line in shown) + sum(sign["count"] for sign in signs) == count
    assert bool(signs) == (count > 12)
    for sign in signs:
        found = {tools.Recall(**sign["recall"]): "looked up"}
        world.in_turn(
            lease, router.commit, world.turns[lease], world.answer([("recall", sign["recall"])]), SETTINGS, found
        )
        assert sum(line.get("kind") == kind for line in last_result(world)) == count


def test_a_worker_pages_through_a_list(world):
    lease = start_session(world)
    world.write(add_memories, lists.PAGE + 5)
    worker_calls(world, lease, ("recall", {"open": "memories"}))
    *first, more = last_result(world)
    worker_calls(world, lease, ("recall", more["more"]))
    assert len({line["memory"] for line in (*first, *last_result(world)) if "memory" in line}) == lists.PAGE + 5
