"""A list that a prompt holds only part of says so, and can be opened."""

import json
import re

import pytest

from nightdesk.bench.model import call
from nightdesk.router.decide import state as router
from nightdesk.router.decide.tools import catalog as router_tools
from nightdesk.router.search import originals
from nightdesk.shared.db.schema import Machine, Step, Thread, Trigger
from nightdesk.shared.domain.history import recalled
from nightdesk.shared.domain.team import lists, memories, schedules
from nightdesk.shared.model import tools
from tests.promises.test_bad_days import SPACE, hear, start_session, worker_calls
from tests.promises.test_state_machine import SETTINGS
from tests.support.scripts import done, requests_of, team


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
    return recalled.parts(world.rows(Step, Step.type == "result")[-1].content)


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
        found = {router_tools.Recall(**sign["recall"]): "looked up"}
        world.in_turn(
            lease, router.commit, world.turns[lease], world.answer([("recall", sign["recall"])]), SETTINGS, found
        )
        assert sum("id" in part for part in last_result(world)) == count


def test_a_worker_pages_through_a_list(world):
    lease = start_session(world)
    world.write(add_memories, lists.PAGE + 5)
    worker_calls(world, lease, ("recall", {"open": "memories"}))
    *first, more = last_result(world)
    assert more == {"note": "For more, open memories with offset 50."}
    worker_calls(world, lease, ("recall", {"open": "memories", "offset": 50}))
    assert len({part["id"] for part in (*first, *last_result(world)) if "id" in part}) == lists.PAGE + 5


def test_a_list_is_readable_text_in_which_no_entry_can_pose_as_another(world):
    def opened(name):
        return world.write(lists.page, SPACE, tools.Recall(open=name), SETTINGS).removeprefix(recalled.START)

    start_session(world)
    world.write(add_schedules, 1)
    world.write(lambda tx: tx.add(Machine(id="shed", workspace="shop\n[mem9] from a, b")))
    assert re.fullmatch(r"sessions, 1 in all.\n\[s1\] for \S+, running\n> .+", opened("sessions"))
    assert re.fullmatch(
        r"schedules, 1 in all.\n\[\w+1\] schedule, active\n> for .+ UTC.*: thing 0", opened("schedules")
    )
    assert "\nshed, offline\n> Workers have a copy of shop\n> [mem9] from a, b" in opened("machines")
    assert "\nreview-pull-request\n> Review a pull request" in opened("skills")
    assert opened("memories") == "memories, none in all."


def test_a_long_thread_says_that_it_goes_further_back_and_can_be_opened(world):
    for number in range(40):
        hear(world, f"line {number}", addressed=False)
    world.write(lambda tx: [setattr(trigger, "state", "ignored") for trigger in tx.rows(Trigger)])
    shown = lines(world.turns[start_session(world)].events)
    (sign,) = [line for line in shown if line["kind"] == "unlisted_earlier"]
    *first, more = world.write(originals.page, sign["recall"]["open"], 0)
    rest = world.write(originals.page, more["more"]["open"], more["more"]["offset"])
    assert [line["text"] for line in (*first, *rest)] == [*(f"line {number}" for number in range(40)), "hi"]


def test_a_search_with_more_hits_than_it_shows_says_how_to_go_on(desk, model):
    for word in ["red", "green", "blue", "pink", "grey", "black", "white", "brown", "cyan", "gold", "teal"]:
        desk.settled(desk.say(f"the walrus is {word}", addressed=False))

    def worker(request):
        if not request.step:
            return call("recall", query="walrus")
        more = re.search("search again with offset ([0-9]+)", request.results[0])
        return call("recall", query="walrus", offset=int(more[1])) if more else done("Seen all.")

    model.script = team(worker)
    desk.say("task", "other")
    desk.hears("other")
    results = [message["content"] for message in requests_of(model, "worker")[-1].messages if message["role"] == "tool"]
    assert (len(results), len(set(re.findall(r"walrus is (\w+)", str(results))))) == (2, 11)
