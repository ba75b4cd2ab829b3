"""A long trajectory's prompt: in budget, and still covering every step."""

import json
import re
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import insert

from nightdesk.bench.model import Failure, call
from nightdesk.shared.db.schema import Step
from nightdesk.shared.domain.history import summaries
from nightdesk.shared.model import tiers
from nightdesk.shared.model.context import size_of
from nightdesk.shared.turns import owners
from tests.support.scripts import done, requests_of, route


@given(st.integers(0, 10**6), st.sampled_from([100, 1000, 6000, 30_000]), st.sampled_from(["short", "長" * 3000]))
def test_the_lines_hold_every_step_once_within_their_room(count, tokens, text):
    blocks = tiers.cover(count, tokens)
    assert [0, *(block.end for block in blocks)] == [*(block.start for block in blocks), count]
    assert all(block.start % block.size == 0 and block.size % 10 == 0 for block in blocks[:-1])
    assert all(older.size >= newer.size for older, newer in pairwise(blocks))
    rendered = tiers.render([tiers.Line(f"st{b.start}", f"st{b.end - 1}", b.size, text) for b in blocks], tokens)
    assert size_of(rendered) <= tokens
    assert sum(json.loads(line)["count"] for line in rendered.split("\n") if line) == count


def test_large_blocks_are_made_from_their_parts_and_nothing_is_made_twice(world):
    def play(tx):
        owner, made = owners.ROUTER.of(tx, "team"), Counter()
        step = {"owner_id": owner.id, "space": "team", "type": "result", "source": "bash", "data": {}, "created_at": 0}
        tx.execute(insert(Step), [step | {"position": n, "content": f"fact {n}"} for n in range(5000)])
        for count in range(700, 5001, 430):
            blocks = tiers.cover(count, 20_000)
            while wanted := summaries.next_to_make(tx, owner, blocks, 8):
                for block in wanted:
                    material = summaries.material(tx, owner, block, 10_000)
                    summaries.save(tx, owner, block, re.search(r"fact \d+", material)[0])
                    made[block] += 1
                    assert len(material.split("\n")) <= 100
        return made, summaries.lines(tx, owner, blocks)

    made, lines = world.write(play)
    assert set(made.values()) == {1}
    assert lines[0] == ("st1", "st1000", 1000, "fact 0")
    assert lines[-1] == ("st4991", "st5000", 10, "fact 4990")


@pytest.mark.parametrize("works", [True, False], ids=["summaries", "their model is down"])
def test_a_session_that_outgrows_its_window_still_sees_all_its_steps(desk, model, works):
    moves = iter(range(40))

    def script(request):
        if request.role == "summary":
            return f"It began at {request.events[0]['step']}." if works else Failure(500)
        if request.role == "router":
            return route(request)
        move = next(moves, None)
        return done("Finished.") if move is None else call("stop", job=f"move {move} " + "x" * 1500)

    model.script, model.context_tokens = script, 12_000
    session = desk.session_of(desk.say("Work for a long time"))
    assert desk.hears(seconds=120) == ["Finished."]
    shown = [step["id"] for step in desk.steps(session) if step["type"] in ("events", "reply", "result")]
    last = requests_of(model, "worker")[-1]
    lines = [event for event in last.events if event["kind"] == "summary"]
    covered = sum(line["count"] for line in lines)
    assert covered + len(last.messages) - 2 == len(shown) - 2  # less the system text and the brief; less the finish
    assert (lines[0]["steps"], last.brief) == (f"{shown[0]}-{shown[9]}", "Work for a long time")
    if works:
        assert lines[0]["text"] == f"It began at {shown[0]}."
        assert set(Counter(request.text for request in requests_of(model, "summary")).values()) == {1}
    else:
        assert "move 0" in lines[0]["text"]
