"""A session that waits for a command: what is kept from the chat, and what ends the wait."""

import pytest

from nightdesk.bench.model import call
from nightdesk.shared.db.schema import InboxItem
from tests.support.scripts import finish_with_output, play, requests_of, team, until_file
from tests.support.service import eventually
from tests.watchdog.test_judging import start, step


@pytest.mark.parametrize("words", ["It is up at port 3000.", "Waiting for it. Its port is 3000."])
def test_an_answer_that_follows_a_command_which_never_ends_is_heard(desk, model, words):
    server = call("bash", command=until_file("go", "true"), wait_seconds=0.1)
    model.script = team(play(call("report", text="Which?", wait=True), server, words))
    desk.say("task")
    desk.hears()
    desk.say("Start the server, and tell me its port.")
    assert desk.hears(count=2) == ["Which?", words]


def test_stopping_a_session_that_is_parked_on_a_command_ends_that_and_runs_no_later_call(desk, model):
    slow = call(
        "bash", command="trap 'touch ended; exit' TERM; touch began; " + until_file("go", "true"), wait_seconds=600
    )
    model.script = team(play([slow, call("write", path="late", content="")], finish_with_output))
    session = desk.session_of(desk.say("task"))
    eventually(desk.workspace_file(session, "began").exists)
    desk.say("/stop")
    desk.hears()
    eventually(desk.workspace_file(session, "ended").exists)
    assert not desk.workspace_file(session, "late").exists()
    assert len(requests_of(model, "worker")) == 1


def test_an_image_that_comes_after_the_wait_is_still_shown(world):
    start(world)
    step(world, "read an image")
    world.time_passes(61)
    world.jobs_end(1)
    assert any('"images": {"a.png"' in item.line for item in world.rows(InboxItem))
