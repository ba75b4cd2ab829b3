"""Properties of the projection, over seeded random trajectories."""

import json
from dataclasses import asdict

from hypothesis import given, settings
from hypothesis import strategies as st

from nightdesk.bench.strict import find_fault
from nightdesk.shared.base.text import clean, json_line
from nightdesk.shared.db.schema import Step
from nightdesk.shared.model.context import History, Reader, Window, project, rebuilt
from nightdesk.shared.model.replies import Call, Reply

BRIEF = json_line({"kind": "brief", "text": "the brief"})

texts = st.builds(lambda text, times: clean(text) * times, st.text(max_size=8), st.sampled_from([1, 1, 20, 400]))
rounds = st.lists(
    st.fixed_dictionaries(
        {
            "events": st.lists(texts, max_size=2),
            "text": texts,
            "calls": st.lists(st.tuples(texts, texts), max_size=3),
            "model": st.sampled_from(["first"] * 5 + ["fallback"]),
        }
    ),
    min_size=1,
    max_size=25,
)


def projections(script, budget, has_brief):
    """Play the rounds as a loop does, storing steps and rebuilds. Yields each request and how it came about."""
    steps, window, rebuilt_at, ids = [], Window(), 0, iter(range(1, 10**6))

    def add(kind, content, **data):
        steps.append(Step(id=next(ids), type=kind, content=content, data=data))

    for number, turn in enumerate(script):
        lines = [BRIEF] if number == 0 else []
        lines += [json_line({"round": number, "text": text}) for text in turn["events"]]
        if not lines and steps[-1].type != "result":
            lines = [json_line({"round": number})]
        shown = [step for step in steps if step.id >= window.start or (has_brief and step is steps[0])]
        projection = project(
            History(shown, has_brief, window, rebuilt_at), "\n".join(lines), Reader(turn["model"]), budget
        )
        yield turn, lines, projection
        if lines:
            add("events", "\n".join(lines))
        if projection.rebuilt:
            window, rebuilt_at = projection.rebuilt, next(ids)
        calls = [Call(f"c{number}-{i}", "bash", json_line({"command": c})) for i, (c, _) in enumerate(turn["calls"])]
        data = asdict(Reply(turn["text"].strip(), calls, turn["model"], reasoning={"reasoning_content": turn["model"]}))
        add("reply", data.pop("text"), **data)
        for _, result in turn["calls"]:
            add("result", result)


@settings(max_examples=150)
@given(rounds, st.sampled_from([3000, 8000, 10**6]), st.booleans())
def test_every_request_is_valid_in_budget_and_extends_the_last(script, budget, has_brief):
    before, last_model = [], None
    for turn, lines, projection in projections(script, budget, has_brief):
        messages = projection.messages
        assert find_fault({"model": "m", "messages": [{"role": "system", "content": "s"}, *messages]}) is None
        assert projection.tokens <= budget
        assert messages[0]["role"] == "user"
        assert not has_brief or messages[0]["content"].startswith(BRIEF)
        shown = [json.loads(line) for m in messages if m["role"] == "user" for line in m["content"].split("\n")]
        assert [event.get("round") for event in shown[len(shown) - len(lines) :]] == [
            json.loads(line).get("round") for line in lines
        ]
        reasoning = {message["reasoning_content"] for message in messages if "reasoning_content" in message}
        assert reasoning <= (set() if projection.rebuilt else {turn["model"]})
        if not projection.rebuilt and turn["model"] == last_model:
            assert messages[: len(before)] == before
        before, last_model = messages, turn["model"]


def test_a_rebuild_leaves_room_so_that_the_next_is_far_off():
    turn = {"events": [], "text": "", "calls": [("ls", "x" * 700)], "model": "first"}
    played = [projection for _, _, projection in projections([turn] * 200, 8000, has_brief=True)]
    rebuilds = [projection for projection in played if projection.rebuilt]
    assert 5 < len(rebuilds) < 20
    assert all(projection.rebuilt.clip is None and 3000 < projection.tokens < 5000 for projection in rebuilds)


def test_a_rebuild_keeps_only_the_last_word_on_each_session_and_then_only_grows():
    def batch(number, **states):
        sessions = [{"kind": "session", "session": name, "state": state} for name, state in states.items()]
        said = {"kind": "said", "to": "s1", "id": "t1", "text": "Use the blue one."}
        trigger = {"trigger": f"t{number}", "text": json_line({"kind": "session", "session": "s1"})}
        return "\n".join(map(json_line, [*sessions, said, trigger]))

    def shown(messages):
        events = [json.loads(line) for m in messages if m["role"] == "user" for line in m["content"].split("\n")]
        return [e.get("trigger") or e.get("id") or f"{e['session']} {e['state']}" for e in events]

    def answered(number, events):
        reply = Step(id=number + 1, type="reply", content="", data=asdict(Reply("", [], "first")))
        return [Step(id=number, type="events", content=events), reply]

    steps = answered(1, batch(2, s1="queued", s10="running", s2="waiting")) + answered(3, batch(3, s1="running"))
    history, third = History(steps, False, Window(), 0), batch(4, s1="waiting", s2="done")
    first = rebuilt(history, third, Reader("first"), Window()).messages
    assert shown(first) == ["s10 running", "t2", "t3", "s1 waiting", "s2 done", "t1", "t4"]

    steps += [Step(id=5, type="events", content=third), answered(6, "")[1]]
    later = project(History(steps, False, Window(), 6), batch(5, s1="done"), Reader("first"), 10**6).messages
    assert later[: len(first)] == first
    assert shown(later[len(first) :]) == ["s1 done", "t1", "t5"]
