"""A model that fails loses nothing, and is never called without bound."""

import json
import time

import pytest

from nightdesk.bench.model import Call, Failure, Reply, ScriptedModel, call
from tests.support.scripts import Gate, done, finish_with_output, play, requests_of, route, run_and_report, team
from tests.support.service import eventually

pytestmark = pytest.mark.both_ways


def failing_first(script, *failures):
    left = list(failures)
    return lambda request: left.pop(0) if left else script(request)


def test_rate_limits_and_server_errors_are_waited_out(desk, model):
    limited = Failure(429, retry_after=2)
    model.script = team(failing_first(run_and_report, Failure(500), Failure(503)), failing_first(route, limited))
    desk.say("echo first", "one")
    eventually(lambda: desk.items("/v1/router/steps", space=desk.space))
    desk.say("echo second", "two")  # wakes the Router, which must not cut the wait short
    assert (desk.hears("one"), desk.hears("two")) == (["first"], ["second"])
    refused, retried = requests_of(model, "router")[:2]
    assert retried.at - refused.at >= 2


def failing_on(word, script, failure=None):
    return lambda request: (failure or Failure(500, "secret internals")) if word in request.text else script(request)


def test_a_message_that_the_router_always_fails_on_ends_in_a_notice(desk, model):
    model.script = failing_on("poison", team(run_and_report))
    trigger = desk.say("echo poison")
    (notice,) = desk.hears()
    assert ("keeps failing" in notice, "secret" in notice) == (True, False)
    assert (desk.trigger(trigger)["state"], sum("poison" in request.text for request in model.requests)) == (
        "failed",
        4,
    )
    desk.say("echo again")  # whose Worker would get the first as part of its thread
    assert desk.hears(count=2)[1] == "again"


def test_a_report_gets_through_a_router_that_is_down(desk, model):
    model.script = team(run_and_report, failing_on('"kind": "report"', route))
    desk.say("echo the result")
    assert desk.hears() == ["the result"]


def test_a_task_that_the_workers_model_always_fails_on_fails_visibly(desk, model):
    model.script = team(failing_on("poison", run_and_report))
    session = desk.session_of(desk.say("poison"))
    assert desk.hears()[0].startswith(f"I couldn't finish {session} (poison): my model provider keeps failing on it")
    desk.reaches(session, "failed")
    assert sum("poison" in request.text for request in requests_of(model, "worker")) == 4


@pytest.mark.long
@pytest.mark.parametrize(("status", "wait"), [(400, None), (500, None), (502, 1)])
def test_one_trigger_that_the_provider_fails_on_fails_alone(desk, model, status, wait):
    gate = Gate()
    answer = lambda r: [call("reply", thread=t["thread"], text="fine") for t in r.triggers]  # noqa: E731
    model.script = gate.holding(failing_on("poison", lambda r: answer(r) or "OK", Failure(status, retry_after=wait)))
    desk.say("first", "first")
    gate.wait()
    triggers = [desk.say("poison" if number == 2 else "hello", f"thread-{number}") for number in range(6)]
    gate.open()
    desk.quiet()
    assert [desk.trigger(t)["state"] for t in triggers] == ["answered"] * 2 + ["failed"] + ["answered"] * 3
    assert desk.messages()[-1]["thread"] == "thread-2" or status == 400  # its tries held up nobody
    assert desk.http.get("/readyz").status_code == 200


JUNK = [
    Call("bash", '{"command": "touch ran"'),
    Call("bash", '["touch ran"]'),
    Call("no such.tool", {"a": 1}),
    Call("bash", {"command": 7}),
    Call("bash", {"command": "touch ran", "cwd": "/"}),
    Call("bash", '{"command": "touch ran \\ud800"}'),
    Call("finish", {"outcome": "maybe", "text": "x"}),
]


def test_junk_calls_become_errors_in_a_history_that_stays_valid(desk, model):
    cut_off = Reply(None, [call("bash", command="touch ran")], finish_reason="length")
    same_ids = [Call("bash", {"command": "true"}, "call_0"), Call("bash", {"command": "ls"}, "call_0")]
    model.script = team(play(JUNK, cut_off, Reply(""), same_ids, same_ids, lambda r: done(r.results[1])))
    desk.say("task")
    assert desk.hears()[0].endswith(" exited with code 0\nnotes.txt")
    requests = requests_of(model, "worker")
    assert [result[:6] for result in requests[1].results] == ["Error:"] * len(JUNK)
    assert "cut off" in requests[2].results[0]
    assert [made.arguments for made in requests[1].calls[:3]] == [{}] * 3


@pytest.mark.long
@pytest.mark.parametrize(
    ("answer", "calls", "cause"),
    [(JUNK, 5, "can't use"), (Reply(""), 5, "can't use"), (call("stop", job="j0"), 60, "limit of 60 steps")],
    ids=["junk", "empty", "a loop"],
)
def test_a_worker_that_gets_nowhere_is_ended(desk, model, answer, calls, cause):
    model.script = team(lambda request: answer)
    desk.say("task")
    assert cause in desk.hears()[0]
    assert len(requests_of(model, "worker")) == calls


def test_loose_calls_are_understood(desk, model):
    def router(request):
        (trigger,) = request.triggers
        listed = json.dumps([trigger["trigger"]])
        if trigger["kind"] == "report":
            return Call("functions.reply", {"thread": trigger["thread"], "triggers": trigger["trigger"], "text": ""})
        return call("dispatch", triggers=listed, brief="task", speculative="false", machine="null")

    twice = Call("bash", json.dumps(json.dumps({"command": "echo loose", "timeout_seconds": "60"})))
    model.script = team(play(twice, *[finish_with_output] * 3), router)
    desk.say("task")
    assert (desk.hears(), len(requests_of(model, "router"))) == (["loose"], 2)


@pytest.mark.parametrize(
    "inner",
    [
        '<tool_call>\n{"name": "bash", "arguments": {"command": "ls"}}\n</tool_call>',
        "They want a secret plan, so I will look.\n</think>\n\nLooking.",
        done("<think>A secret plan.</think> Done."),
    ],
    ids=["a call", "reasoning", "in a report"],
)
def test_a_models_inner_text_is_never_posted_and_it_is_asked_again(desk, model, inner):
    model.script = team(play(inner, "The answer is in `<tool_call>` tags."))
    desk.say("task")
    assert desk.hears() == ["The answer is in `<tool_call>` tags."]
    assert len(requests_of(model, "worker")) == 2


def test_a_server_that_always_sends_the_reasoning_along_still_gets_its_answer_out(desk, model):
    model.script = team(lambda request: "A secret plan.</think>The answer.")
    desk.say("task")
    assert desk.hears() == ["The answer."]


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [
        (Reply("Sure, fir", [call("bash", command="touch ran")], finish_reason="content_filter"), "refused"),
        (Failure(500), "keeps failing"),
    ],
    ids=["refused", "500"],
)
def test_a_follow_up_that_gets_no_answer_fails_alone_and_the_session_goes_on(desk, model, refusal, cause):
    worker = play(call("report", text="Which one?", wait=True), lambda request: done(request.triggers[-1]["text"]))
    model.script = team(failing_on("forbidden", worker, refusal))
    session = desk.session_of(desk.say("task"))
    desk.hears()
    refused = desk.say("something forbidden")
    assert cause in desk.hears(count=2)[1]
    desk.say("the second")
    assert desk.hears(count=3)[2] == "the second"
    assert (desk.trigger(refused)["state"], "touch ran" in str(desk.steps(session))) == ("failed", False)


def test_a_session_that_was_refused_for_an_output_can_carry_on_without_it(desk, model):
    refusal = Reply("Half a", finish_reason="content_filter")
    worker = play(call("read", path="notes.txt"), lambda request: done(request.results[0]))
    model.script = team(failing_on("one\n2\ttwo", worker, refusal))
    session = desk.reaches(desk.session_of(desk.say("task")), "failed")["id"]
    assert "refused" in desk.hears()[0]
    steer = lambda r: call("steer", session=session, text="Go on.") if r.triggers[0].get("addressed") else route(r)  # noqa: E731
    model.script = team(failing_on("one\n2\ttwo", worker, refusal), steer)
    desk.say("carry on")
    assert desk.hears(count=2)[1].startswith("[Left out")


def test_a_request_is_not_refused_for_what_someone_said_before_it(desk, model):
    model.script = team(failing_on("forbidden", run_and_report, Reply(finish_reason="content_filter")))
    desk.settled(desk.say("something forbidden", addressed=False))
    desk.say("echo innocent")
    assert desk.hears() == ["innocent"]


def test_a_router_that_comes_to_refuse_its_history_goes_on_without_it(desk, model):
    desk.say("echo borderline")
    desk.hears()
    model.script = team(run_and_report, failing_on("borderline", route, Reply(finish_reason="content_filter")))
    for number in range(2):
        desk.say("echo innocent", f"thread-{number}")
        assert desk.hears(f"thread-{number}") == ["innocent"]
    assert sum("borderline" in r.text and "innocent" in r.text for r in requests_of(model, "router")) == 1


def test_junk_from_the_router_is_corrected_once(desk, model):
    model.script = team(run_and_report, failing_first(route, [Call("dispatch", "{{"), call("ignore", triggers=["t0"])]))
    desk.say("echo survived")
    assert desk.hears() == ["survived"]


@pytest.mark.long
def test_a_refused_key_pauses_work_says_so_once_and_loses_nothing(new_service, own_model):
    own_model.api_key = "another-key"
    with new_service(models__attempts=2) as desk:
        triggers = [desk.say("echo kept")]
        assert "paused" in desk.hears()[0]
        eventually(lambda: len(own_model.requests) >= 3)
        readiness = desk.http.get("/readyz")
        assert (readiness.status_code, "refuses the key" in readiness.text) == (503, True)
        assert (len(desk.texts()), desk.log.count("Paused")) == (1, 1)
        assert [desk.trigger(trigger)["state"] for trigger in triggers] == ["pending"]
        own_model.api_key = None
        assert desk.hears(count=2)[1] == "kept"
        assert desk.http.get("/readyz").status_code == 200
        assert "model-key-for-tests" not in desk.log


def test_a_time_out_goes_to_the_fallback_which_gets_no_foreign_reasoning(new_service, own_model, tmp_path):
    thinks = Reply(None, [call("bash", command="echo worked")], extra={"reasoning_content": "Private thoughts."})
    own_model.script = team(play(thinks, lambda request: time.sleep(8) or done("too late")))
    with ScriptedModel(team(run_and_report)) as spare:
        service = new_service(models__worker=None)
        fallback = f'{{name = "spare", api_base = "{spare.url}"}}'
        settings = f'[models.worker]\nname = "openai/strong"\ntimeout_seconds = 3\nfallbacks = [{fallback}]\n'
        (service.data / "nightdesk.toml").write_text(settings)
        with service as desk:
            desk.say("task")
            assert desk.hears() == ["worked"]
    (request,) = spare.requests
    assert (request.model, "Private thoughts" in str(request.body), spare.rejected) == ("spare", False, [])


def test_reopening_a_session_whose_model_keeps_failing_comes_to_an_end(desk, model):
    model.script = team(lambda request: Failure(400))
    session = desk.reaches(desk.session_of(desk.say("task")), "failed")["id"]
    steer = lambda r: call("steer", session=session, text="Go on.", triggers=[r.triggers[0]["trigger"]])  # noqa: E731
    model.script = team(lambda request: Failure(400), steer)
    again = desk.say("carry on")
    desk.quiet()
    assert (desk.trigger(again)["state"], len(desk.texts())) == ("failed", 3)


def test_a_403_for_one_request_fails_it_and_pauses_nothing(desk, model):
    model.script = lambda request: Failure(403, "Flagged.") if "forbidden words" in request.text else "OK"
    assert desk.settled(desk.say("forbidden words"))["state"] == "failed"
    assert desk.http.get("/readyz").status_code == 200
