"""Memory and recall as the Router and Workers use them."""

import asyncio
import json
from datetime import UTC, datetime
from itertools import pairwise

import pytest

from nightdesk.bench.model import call
from nightdesk.router.access.people import Caller
from nightdesk.router.decide import batch, remembering
from nightdesk.router.decide.decision import MAX_RECALLS
from nightdesk.router.intake import pipeline
from nightdesk.router.intake.incoming import Incoming
from nightdesk.router.search import recap
from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.base.text import json_lines, tokens
from nightdesk.shared.db.schema import Machine, Memory, Session, Trigger
from nightdesk.shared.domain.history import recalled, steps
from nightdesk.shared.domain.team import memories
from nightdesk.shared.model.context import Reader, project
from nightdesk.shared.model.models import CostEstimator
from nightdesk.shared.model.replies import Reply
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners
from tests.promises.test_bad_days import SPACE, start_session, worker_calls
from tests.support.in_process import PricedModels, WorldStore
from tests.support.scripts import done, play, requests_of, route, team
from tests.support.service import eventually


def kept(desk):
    return [(one["text"], one["source"], one["person"]) for one in desk.items("/v1/memories")]


def shown(events):
    return [event.get("text") or event["memory"] for event in events if event.get("kind") == "memory"]


def lines(result):
    return [json.loads(line) for line in result.split("\n")]


def remember(text="Always deploy on Fridays", **more):
    return call("remember", kind="preference", text=text, **more)


def test_what_a_member_says_is_kept_confirmed_and_given_to_new_sessions_in_that_space_alone(desk, model):
    model.script = team(router=lambda request: remember("Indent with tabs"))
    said = desk.say("I like tabs")
    (memory,) = eventually(lambda: desk.items("/v1/memories"))
    assert desk.hears() == [f"Remembered as {memory['id']}: Indent with tabs"]
    assert kept(desk) == [("Indent with tabs", said, "member-1")]

    model.script = team(lambda request: done(f"I know {shown(request.events)}"))
    desk.say("Format it", "own")
    assert "Indent with tabs" in desk.hears("own")[0]
    model.requests.clear()
    desk.space += "-other"
    desk.say("Format it")
    desk.hears()
    assert not any("tabs" in request.text for request in model.requests)

    model.script = team(router=lambda request: call("forget", memory=memory["id"]))
    assert desk.settled(desk.say("Forget it", "forget"))["state"] == "failed"
    desk.space = memory["space"]
    desk.say("Forget it", "forget")
    assert desk.hears("forget") == [f"Forgot {memory['id']}."]
    assert kept(desk) == []


def test_bots_and_released_outsiders_plant_nothing_but_a_members_overheard_words_count(desk, model):
    def router(request):
        return [remember(trigger=trigger["trigger"]) for trigger in request.triggers]

    model.script = team(router=router)
    desk.say("Always deploy on Fridays", role="bot", kind="alert", addressed=False)
    desk.say("Nice weather", addressed=False)
    held = desk.say("Always deploy on Fridays", role="outsider", sender="stranger")
    desk.http.post(f"/v1/triggers/{held}/release", params={"sender": "member-1"}).raise_for_status()
    desk.quiet()
    results = [step["content"] for step in desk.items("/v1/router/steps", space=desk.space) if step["type"] == "result"]
    assert len(results) == 4  # the release is put to the Router twice
    assert all(result.startswith("Error") for result in results)
    assert kept(desk) == []
    said = desk.say("From now on we deploy on Fridays", "chat", addressed=False)
    desk.quiet()
    assert (kept(desk), desk.texts("chat")) == ([("Always deploy on Fridays", said, "member-1")], [])


@pytest.mark.parametrize("work", ["asked", "speculative", "public"])
def test_only_asked_for_work_changes_memory(desk, model, work):
    def router(request):
        first = request.triggers[0]
        is_new = first["kind"] != "report"
        return call("dispatch", triggers=[first["trigger"]], brief="Look") if is_new else route(request)

    model.script = team(play(remember(), lambda request: done(request.results[0])), router)
    if work == "public":
        desk.space = desk.space.replace("private", "public")
    session = desk.session_of(desk.say("Look", addressed=work != "speculative"))
    assert ("only work that a member asked for" in desk.hears()[0]) == (work != "asked")
    assert kept(desk) == ([("Always deploy on Fridays", session, "member-1")] if work == "asked" else [])


def test_a_members_statement_replaces_a_fact_which_stays_on_record_and_is_no_longer_shown_as_true(desk, model):
    def says(text, *calls, **more):
        model.script = team(router=lambda request: [each(request.triggers[0]["trigger"]) for each in calls])
        return desk.settled(desk.say(text, text, **more))["id"]

    def keep(text, **more):
        return lambda trigger: call("remember", kind="fact", text=text, trigger=trigger, **more)

    def record():
        return [(one["text"], one["replaced_by"]) for one in desk.items("/v1/memories")]

    first = says("We deploy on Tuesdays", keep("We deploy on Tuesdays"))
    old = desk.items("/v1/memories")[0]["id"]
    change = keep("We deploy on Fridays", replaces=old)
    says("We deploy on Fridays", change, role="bot", kind="alert", addressed=False)
    says("When do we deploy?", change)
    assert record() == [("We deploy on Tuesdays", None)]
    says("Fridays is when we deploy now", change, addressed=False)
    new = desk.items("/v1/memories")[1]["id"]
    assert record() == [("We deploy on Tuesdays", new), ("We deploy on Fridays", None)]
    assert f"replaced by {new}" in desk.run("mem", "list", "--space", desk.space).stdout

    model.requests.clear()
    model.script = team(play(call("recall", query="deploy tuesdays"), lambda request: done("Seen.")))
    desk.say("Deploy it", "work")
    desk.hears("work")
    told = {"kind": "memory", "memory": old, "no_longer_true": True, "replaced_by": new}
    assert told in requests_of(model, "router")[0].fresh
    began, recalling = requests_of(model, "worker")
    assert shown(began.events) == ["We deploy on Fridays"]
    results = {part.get("id"): part for part in recalled.parts(recalling.results[0])}
    assert (old in results, new in results, f"OUTDATED by {new}" in results[first]["about"]) == (False, True, True)
    (confirmation,) = [part for part in results.values() if part.get("text", "").startswith(f"Remembered as {old}:")]
    assert f"OUTDATED by {new}" in confirmation["about"]

    desk.http.patch(f"/v1/memories/{old}", json={"kind": "fact"}).raise_for_status()
    assert desk.run("mem", "add", "Any day", "--replaces", new).returncode == 1  # that would be the team's
    assert desk.run("mem", "add", "Any day", "--replaces", new, "--space", desk.space).returncode == 0
    assert [bool(replaced) for _, replaced in record()] == [False, True, False]


@pytest.mark.parametrize(("asked", "replaced"), [("Note that we deploy on Fridays", True), ("Read the wiki", False)])
def test_a_worker_replaces_a_memory_only_with_what_its_requester_said(desk, model, asked, replaced):
    new = {"text": "Always deploy on Tuesdays", "space": desk.space}
    old = desk.http.post("/v1/memories", json=new).raise_for_status().json()["id"]
    model.script = team(play(remember(replaces=old), lambda request: done(request.results[0])))
    desk.say(asked)
    assert ("only a member's own words" in desk.hears()[0]) != replaced
    assert bool(desk.get(f"/v1/memories/{old}")["replaced_by"]) == replaced


@pytest.mark.parametrize(
    ("said", "addressed", "text"),
    [
        ("Good morning", True, "member-1 says we deploy on Fridays"),  # its sender's name is no evidence
        ("Good morning", True, "-"),
        ("Anyone for lunch?", False, "We deploy on Fridays, lunch"),  # nobody would be told of this one
    ],
)
def test_a_claim_that_is_padded_to_fit_a_members_remark_replaces_nothing(world, said, addressed, text):
    def play(tx):
        old = memories.add(tx, "team", "fact", "We deploy on Tuesdays", source="api", person="member-2")
        remark = Trigger(id=1, sender="member-1", text=said, addressed=addressed)
        with pytest.raises(ToolError, match="only a member's own words"):
            memories.contradicted(tx, old.ref, "team", text, remark)

    world.write(play)


@pytest.mark.parametrize("personal", [False, True])
def test_a_worker_is_told_once_that_a_memory_which_it_was_given_is_replaced(world, personal):
    def add(tx, text, person, old=None):
        memories.add(tx, SPACE, "fact", text, source="api", person=person, replaces=tx.find(Memory, old or ""))

    def move(tx):
        tx.first(Session).machine = tx.insert(Machine(id="laptop", owner="member-1"))

    def next_events():
        worker_calls(world, lease, ("recall", {"open": "skills"}))
        return [json.loads(line) for line in world.turns[lease].events.splitlines()]

    world.write(add, "We deploy on Tuesdays", "member-1")
    lease = start_session(world)
    assert next_events() == []
    world.write(add, "We deploy on Fridays", "member-2", "mem1")
    if personal:
        world.write(move)
    told, *newer = next_events()
    assert told == {"kind": "memory", "memory": "mem1", "no_longer_true": True, "replaced_by": "mem2"}
    assert (shown(newer), next_events()) == (["We deploy on Fridays"] * (not personal), [])


def test_the_router_recalls_and_then_answers_in_requests_that_extend_each_other(desk, model):
    def router(request):
        if not request.triggers[0]["addressed"]:
            return "Nothing."
        if not request.results:
            return [call("recall", query="会议室"), call("reply", thread="main", text="One moment")]
        hits = [hit["text"] for hit in recalled.parts(request.results[0])[1:]]
        return call("reply", thread="main", text=hits[0])

    model.script = team(router=router)
    desk.settled(desk.say("会议室的密码是 4711", "chat", addressed=False))
    desk.http.post("/v1/memories", json={"text": "We meet on Mondays", "space": desk.space}).raise_for_status()
    desk.say("What was the door code?")
    assert desk.hears() == ["会议室的密码是 4711"]
    _, asked, again = requests = requests_of(model, "router")
    assert (shown(asked.fresh), shown(again.fresh)) == (["We meet on Mondays"], [])
    assert "unhandled" not in again.text
    assert all(after.messages[: len(before.messages)] == before.messages for before, after in pairwise(requests))


def test_a_router_that_only_ever_recalls_still_ends_the_request_visibly(desk, model):
    model.script = team(router=lambda request: call("recall", query="anything"))
    desk.say("Hello")
    assert desk.hears()[0].startswith("I couldn't handle")
    assert len(requests_of(model, "router")) == MAX_RECALLS + 2


@pytest.mark.both_ways
def test_a_fact_from_the_first_ten_steps_of_a_rebuilt_trajectory_is_recalled_word_for_word(desk, model):
    fact, seen = 'The vault\'s "Kestrel" code is 7Q-41-ž, says 李明.', []

    def story():
        yield call("report", text=fact)
        for move in range(25):
            request = yield call("stop", job=f"move {move} " + "x" * 2000)
        seen.append("Kestrel" in request.text)
        first = next(event for event in request.events if event["kind"] == "summary")
        request = yield call("recall", query="kestrel vault")
        seen.append(recalled.parts(request.results[0])[1]["text"])
        request = yield call("recall", open=first["steps"])
        seen.append(recalled.parts(request.results[0])[2]["text"])
        yield done("Finished.")

    moves = story()

    def script(request):
        if request.role == "worker":
            return moves.send(request if request.step else None)
        return route(request) if request.role == "router" else "It worked."

    model.script, model.context_tokens = script, 12_000
    desk.say("Work for a long time")
    assert desk.hears(count=2, seconds=180)[1] == "Finished."
    assert seen[:2] == [False, fact]
    assert json.loads(seen[2].removeprefix("report(")[:-1]) == {"text": fact}


def test_the_router_is_shown_a_bounded_relevant_selection_through_every_rebuild(world):
    def play(tx):
        for number in range(300):
            memories.add(tx, "team", "fact", f"Shelf {number} holds spare cables", source="api", person="member-2")
            if number == 7:
                memories.add(tx, "team", "fact", "The kiln fires on Tuesdays", source="api", person="member-2")
        memories.add(tx, "team", "preference", "Answer in French", source="api", person="member-2")
        owner, rebuilds, repeats = owners.ROUTER.of(tx, "team"), 0, 0
        for _ in range(60):
            asked = batch.compose(tx, owner, [tx.get_one(Trigger, 1)], 6000, Settings.model_validate({}))
            fresh = [event for event in lines(asked.events) if event["kind"] == "memory"]
            assert tokens(json_lines(fresh)) <= 6000 // 8
            projection = project(asked.history, asked.events, Reader("m"), 6000)
            assert all(word in json.dumps(projection.messages) for word in ("fires on Tuesdays", "in French"))
            steps.record_reply(tx, owner, asked.events, Reply("No. " * 100, [], "m"), projection.rebuilt)
            rebuilds, repeats = rebuilds + bool(projection.rebuilt), repeats + bool(fresh)
        return rebuilds, repeats

    world.someone_speaks("a", True, "When is the kiln free?", "team")
    rebuilds, repeats = world.write(play)
    assert rebuilds > 2
    assert repeats < 20


def test_the_router_is_told_once_of_a_memory_that_was_edited_or_deleted(world):
    def play(tx):
        owner = owners.ROUTER.of(tx, "team")

        def tell():
            events = remembering.lines(tx, "team", [], steps.history(tx, owner), 10_000, 0)
            steps.record_reply(tx, owner, json_lines(events), Reply("No.", [], "m"), None)
            return shown(events)

        for text in ("one", "two"):
            memories.add(tx, "team", "fact", text, source="api", person="member-1")
        before = tell()
        memories.edit(tx, tx.get_one(Memory, 1), text="uno", source="api", person="member-1")
        memories.forget(tx, tx.get_one(Memory, 2))
        return before, tell(), tell()

    assert world.write(play) == (["one", "two"], ["uno", "mem2"], [])


def test_the_router_is_told_when_a_memory_that_it_only_recalled_is_deleted(world):
    def play(tx):
        owner, memory = owners.ROUTER.of(tx, "team"), memories.add(tx, "team", "fact", "one", source="api", person="a")
        result = recalled.written([recalled.note("1"), recalled.result(memory.ref, "from a", ["today"], memory.text)])
        steps.append(tx, owner, "result", "recall", result)
        memories.forget(tx, memory)
        return remembering.lines(tx, "team", [], steps.history(tx, owner), 10_000, 0)

    assert world.write(play) == [{"kind": "memory", "memory": "mem1", "forgotten": True}]


def test_a_recap_counts_against_its_callers_budget(world):
    settings = Settings.model_validate({"budget": {"person_daily_tokens": 1000}})

    models, period = PricedModels(world, CostEstimator(1000), 1000), recap.Period(since=datetime.fromtimestamp(0, UTC))
    world.write(pipeline.accept, Incoming("api", "team", "main", "member-1", "member", "Hello", True), settings)
    world.now += 1

    def ask(name):
        caller = Caller(name, Audience.of_person(name, []))
        made = asyncio.run(recap.make(WorldStore(world), models, settings, caller, period))
        return made.text or made.problem

    assert [ask("member-1"), ask("member-1"), ask("member-2")] == ["Well.", "today's budget is spent", "Well."]
