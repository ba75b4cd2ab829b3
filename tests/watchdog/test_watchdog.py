"""The judge: a looping Worker is nudged, reported and stopped, and nothing else is touched."""

import time

import pytest

from nightdesk.bench.model import Failure, call
from tests.support.scripts import done, finish_with_output, requests_of, route, until_file
from tests.support.service import ENDED, eventually

pytestmark = pytest.mark.both_ways


def worker(request):
    nudged = any(event.get("from") == "watchdog" for event in request.events)
    if request.brief == "silent build":
        return finish_with_output(request) if request.step else call("start", command=until_file("go", "echo built"))
    if request.brief == "question":
        return call("report", text="Which one?", wait=True)
    if request.brief == "heeds advice" and nudged:
        return done("Changed course.")
    if request.brief == "slow loop":
        return "Waiting." if request.results else call("start", command="sleep 0.3")
    time.sleep(0.2)
    return call("bash", command="echo the same again")


def script(judge):
    return lambda request: {"router": route, "worker": worker, "watchdog": judge}[request.role](request)


def cases(model, brief):
    return [request for request in requests_of(model, "watchdog") if request.brief == brief]


def test_only_a_looping_worker_is_acted_on_and_only_by_a_judge_that_works(new_either, own_model, way):
    own_model.script = script(lambda request: Failure(500))
    own_process = {"watchdogs": 1} if way == "distributed" else {}
    with new_either(watchdog__judge_seconds=2, **own_process) as desk:
        briefs = ("silent build", "question", "loop", "slow loop", "heeds advice")
        sessions = {brief: desk.session_of(desk.say(brief, brief)) for brief in briefs}
        eventually(lambda: len(cases(own_model, "loop")) >= 2)
        own_model.script = script(lambda request: "It looks stuck to me.")
        eventually(lambda: len(cases(own_model, "loop")) >= 3)
        assert desk.texts() == ["Which one?"]
        assert not any('"from": "watchdog"' in request.text for request in requests_of(own_model, "worker"))

        # This judge condemns all that it is shown, so whatever is spared is spared by code.
        own_model.script = script(lambda request: call("verdict", state="stuck", reason="It repeats itself."))
        for brief in ("loop", "slow loop"):
            assert desk.reaches(sessions[brief], *ENDED)["state"] == "stopped"
            reported, stopped = desk.hears(brief, 2)
            assert reported.startswith(f"{sessions[brief]} ({brief}) seems stuck: It repeats itself.")
            assert stopped.startswith(f"I stopped {sessions[brief]}")
            steps = desk.steps(sessions[brief])
            assert sum('"from": "watchdog"' in step["content"] for step in steps) == 1
            assert [step["source"] for step in steps].count("watchdog") == 3
        assert desk.hears("heeds advice") == ["Changed course."]
        assert "the same again" in cases(own_model, "loop")[-1].messages[-1]["content"]
        assert cases(own_model, "question") == []
        assert desk.texts("silent build") == []
        desk.workspace_file(sessions["silent build"], "go").touch()
        assert desk.hears("silent build") == ["built"]
        assert desk.get(f"/v1/sessions/{sessions['question']}")["state"] == "waiting"
