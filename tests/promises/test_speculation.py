"""Speculation is silent until it succeeds, whatever the models try."""

import pytest

from nightdesk.bench.model import Failure, call
from tests.support.scripts import done, play, requests_of, route, team
from tests.support.service import ENDED

pytestmark = pytest.mark.both_ways


def talkative(request):
    trigger = request.triggers[0]
    if trigger["kind"] == "report":
        return route(request)
    dispatch = call("dispatch", triggers=[trigger["trigger"]], brief="Look into it.", speculative=True)
    return [call("reply", thread=trigger["thread"], text="I'm on it!"), dispatch]


def overhear(desk):
    return desk.session_of(desk.say("the build is red", addressed=False))


def test_success_is_the_first_that_anyone_hears(desk, model):
    model.script = team(play(call("report", text="Nearly there."), done("Fixed it.")), talkative)
    session = overhear(desk)
    desk.quiet()
    assert desk.texts() == ["Fixed it."]
    assert desk.get(f"/v1/sessions/{session}")["speculative"]


@pytest.mark.parametrize(
    "moves",
    [
        [call("finish", outcome="failed", text="No luck.")],
        ["I think that it's fixed."],
        [call("report", text="Which test?", wait=True), call("finish", outcome="failed", text="Unclear.")],
        [Failure(400)],
        [call("nonsense")] * 5,
    ],
    ids=["failed", "plain text", "question", "model error", "junk"],
)
def test_anything_else_ends_in_silence(desk, model, moves):
    model.script = team(play(*moves), talkative)
    assert desk.reaches(overhear(desk), *ENDED)["state"] == "failed"
    desk.quiet()
    assert (desk.texts(), len(requests_of(model, "router"))) == ([], 1)


def test_stopping_it_tells_nobody(desk, model):
    model.script = team(play(call("start", command="sleep 60"), "."), talkative)
    session = desk.reaches(overhear(desk), "waiting")["id"]
    assert desk.http.post(f"/v1/sessions/{session}/stop").json()["state"] == "stopped"
    assert desk.texts() == []


def test_a_member_who_addresses_it_ends_the_speculation(desk, model):
    moves = call("start", command="sleep 60"), ".", call("finish", outcome="failed", text="I couldn't fix it.")
    model.script = team(play(*moves), talkative)
    session = desk.reaches(overhear(desk), "waiting")["id"]
    desk.say("any luck?")
    assert desk.hears() == ["I couldn't fix it."]
    assert not desk.get(f"/v1/sessions/{session}")["speculative"]


def test_a_request_is_never_speculative(desk, model):
    model.script = team(play(call("finish", outcome="failed", text="No luck.")), talkative)
    desk.say("please fix the build")
    assert desk.hears(count=2) == ["I'm on it!", "No luck."]


def test_a_bots_word_starts_only_speculation(desk, model):
    model.script = team(
        play("Done."),
        lambda r: call("dispatch", triggers=[r.triggers[0]["trigger"]], brief="Do it.", speculative=False),
    )
    session = desk.session_of(desk.say("disk full", kind="alert", role="bot"))
    assert desk.reaches(session, *ENDED)["speculative"]


def test_speculation_goes_on_when_the_message_that_ended_it_is_handed_back(desk, model):
    hand_back = lambda request: call("hand_back", triggers=[request.triggers[0]["trigger"]])  # noqa: E731
    worker = play(call("start", command="sleep 60"), ".", hand_back, call("finish", outcome="failed", text="No luck."))
    model.script = team(worker, talkative)
    session = desk.reaches(overhear(desk), "waiting")["id"]
    model.script = team(
        worker,
        lambda r: route(r) if r.triggers[0]["kind"] == "report" else call("reply", thread="main", text="Friday."),
    )
    desk.say("which day is it?")
    desk.reaches(session, "failed")
    desk.quiet()
    assert desk.texts() == ["Friday."]
