"""The Worker's loop and tools, on a real sandbox."""

import json
import random
import sys
from itertools import pairwise

import psutil
import pytest

from nightdesk.bench.exchange import job_in
from nightdesk.bench.model import Reply, call
from tests.support.scripts import Gate, done, finish_with_output, job_events, play, requests_of, team, until_file
from tests.support.service import eventually

pytestmark = pytest.mark.both_ways


def sleeper():
    """A 60-second command, and a check of whether it is running."""
    seconds = f"60.{random.SystemRandom().randrange(10**9)}"
    return f"sleep {seconds}", lambda: any(
        p.info["cmdline"] == ["sleep", seconds] for p in psutil.process_iter(["cmdline"])
    )


def started_job(request):
    (started,) = [m["content"] for m in request.messages if m["role"] == "tool" and m["content"].startswith("Started")]
    return started.removeprefix("Started ")


def test_a_worker_answers_a_question_while_its_sixty_second_job_runs(desk, model):
    command, running = sleeper()
    look = lambda request: call("output", job=started_job(request))  # noqa: E731
    model.script = team(
        play(call("start", command=f"echo halfway; {command}"), "Waiting.", look, lambda r: r.results[0])
    )
    session = desk.session_of(desk.say("build it"))
    desk.reaches(session, "waiting")
    eventually(running)
    desk.say("how far is it?")
    assert "halfway" in desk.hears()[0]
    assert running()
    assert desk.reaches(session, "waiting")
    assert len(desk.texts()) == 1


def test_a_message_cuts_the_wait_for_bash_short_and_the_result_still_arrives(desk, model):
    command = "touch began; " + until_file("go", "echo finally")
    model.script = team(play(call("bash", command=command), "Still going.", finish_with_output))
    session = desk.session_of(desk.say("task"))
    eventually(desk.workspace_file(session, "began").exists)
    desk.say("how is it going?")
    assert desk.hears() == ["Still going."]
    assert requests_of(model, "worker")[1].results[0].startswith("Started j")
    desk.workspace_file(session, "go").touch()
    assert desk.hears(count=2)[1] == "finally"


def test_a_slow_bash_answers_started_and_cannot_be_finished_over_unseen(desk, model):
    model.script = team(
        play([call("bash", command=until_file("go", "echo real")), done("made up")], ".", finish_with_output)
    )
    session = desk.session_of(desk.say("task"))
    desk.reaches(session, "waiting")
    desk.workspace_file(session, "go").touch()
    assert desk.hears() == ["real"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets us find a fully detached process")
@pytest.mark.parametrize("how", ["the tool", "finish", "the API"])
def test_stopping_ends_a_detached_grandchild(desk, model, how):
    command, running = sleeper()
    stop = lambda request: call("stop", job=started_job(request))  # noqa: E731
    last = (
        [stop, lambda r: call("report", text=job_events(r)[0]["state"], wait=True)]
        if how == "the tool"
        else [done("bye")]
    )
    model.script = team(
        play(call("start", command=f"(setsid env -i {command} >/dev/null 2>&1 &); sleep 60"), ".", *last)
    )
    session = desk.session_of(desk.say("task"))
    desk.reaches(session, "waiting")
    eventually(running)
    if how == "the API":
        desk.http.post(f"/v1/sessions/{session}/stop")
    else:
        desk.say("enough")
    eventually(lambda: not running())
    assert desk.hears() == [
        {"the tool": "stopped", "finish": "bye"}.get(how, f"The operator stopped {session} (task).")
    ]


def test_only_a_stated_timeout_ends_a_job(desk, model):
    model.script = team(
        play(call("bash", command="sleep 60", timeout_seconds=0.3), lambda r: done(job_events(r)[0]["state"]))
    )
    desk.say("task")
    assert desk.hears() == ["timed_out"]


def test_calls_in_one_reply_run_in_order_on_a_copy_of_the_workspace(desk, model):
    calls = [
        call("write", path="new/a.txt", content="alpha $(beta) 'gamma'\n"),
        call("edit", path="new/a.txt", old="alpha", new="omega"),
        call("edit", path="notes.txt", old="absent", new="x"),
        call("bash", command="sleep 0.3; cat new/a.txt >> notes.txt; exit 3"),
        call("read", path="notes.txt"),
        call("stop", job="j999999"),
    ]
    model.script = team(play(calls, done("ok")))
    desk.say("task")
    desk.hears()
    results = requests_of(model, "worker")[1].results
    assert [result.startswith("Error:") for result in results] == [False, False, True, False, False, True]
    assert job_in(results[3])["exit_code"] == 3
    assert results[4] == "1\tone\n2\ttwo\n3\tomega $(beta) 'gamma'"
    assert (desk.data.parent / "project" / "notes.txt").read_text() == "one\ntwo\n"


@pytest.mark.parametrize(
    "command",
    ["head -c 300000 /dev/urandom", r"printf 'a\0b\xed\xa0\x80\xff'", "yes", "echo a\x00b"],
    ids=["binary", "nul and surrogate", "endless", "nul in the command"],
)
def test_awkward_output_breaks_nothing(desk, model, command):
    def finish(request):
        return done(f"{len(job_events(request)[0]['output'])}") if job_events(request) else "."

    model.script = team(play(call("bash", command=command, timeout_seconds=1), finish, finish))
    session = desk.session_of(desk.say("task"))
    assert 0 < int(desk.hears()[0]) <= 16_000
    assert any(step["type"] == "result" for step in desk.steps(session))


def test_a_question_parks_the_session_until_someone_answers(desk, model):
    model.script = team(
        play(call("report", text="Which branch?", wait=True), lambda r: f"Using {r.triggers[0]['text']}.")
    )
    session = desk.session_of(desk.say("deploy"))
    assert desk.hears() == ["Which branch?"]
    assert desk.reaches(session, "waiting")["question"] == "Which branch?"
    assert len(requests_of(model, "worker")) == 1
    desk.say("main")
    assert desk.hears(count=2)[1] == "Using main."
    assert desk.reaches(session, "done")["question"] is None


def test_a_result_that_arrives_during_a_plain_reply_is_still_read(desk, model):
    gate = Gate()
    model.script = team(play(call("start", command="echo quick"), gate.holding("Waiting."), finish_with_output))
    session = desk.session_of(desk.say("task"))
    gate.wait()
    desk.http.post(f"/v1/sessions/{session}/diff").raise_for_status()  # a later job, so the first has been run
    gate.open()
    assert desk.hears() == ["quick"]


def test_attached_files_can_be_downloaded(desk, model):
    name = 'out/ré"port\r\n.bin'
    make = call("bash", command=f"mkdir out; printf 'a\\0\\377' > '{name}'")
    model.script = team(
        play(make, done("Oops.", files=["absent"]), lambda r: done(r.results[0], files=[name, "notes.txt"]))
    )
    desk.say("task")
    assert desk.hears()[0].startswith("Error: nothing was reported")
    files = desk.messages()[0]["files"]
    assert [(file["name"], file["size"]) for file in files] == [(name[4:], 3), ("notes.txt", 8)]
    response = desk.http.get(files[0]["url"])
    assert response.content == b"a\0\377"
    assert response.headers["content-disposition"] == "attachment; filename*=UTF-8''r%C3%A9%22port%0D%0A.bin"


def test_a_session_stopped_in_mid_call_can_be_reopened(desk, model):
    calls = [call("bash", command="touch began; sleep 60"), call("bash", command="touch second")]
    model.script = team(play(calls, lambda request: done(request.results[-1])))
    session = desk.session_of(desk.say("task"))
    eventually(desk.workspace_file(session, "began").exists)
    desk.say("/stop")
    worker = model.script
    steer = lambda r: call("steer", session=session, text="Go on.", triggers=[r.triggers[0]["trigger"]])  # noqa: E731
    model.script = lambda r: steer(r) if r.role == "router" and r.triggers[0]["kind"] == "message" else worker(r)
    desk.say("carry on")
    assert desk.hears(count=2)[1].startswith("Never started")
    assert not desk.workspace_file(session, "second").exists()


def test_each_request_extends_the_last_and_reasoning_goes_back_unchanged(desk, model):
    thinking = Reply("Let me look.", [call("bash", command="true")], extra={"reasoning_content": "Private thoughts."})
    model.script = team(play(thinking, call("start", command=until_file("go", "echo x")), ".", finish_with_output))
    session = desk.session_of(desk.say("task"))
    desk.reaches(session, "waiting")
    desk.workspace_file(session, "go").touch()
    desk.hears()
    for role in ("router", "worker"):
        for before, after in pairwise(requests_of(model, role)):
            assert json.dumps(after.messages).startswith(json.dumps(before.messages)[:-1])
            assert after.body["tools"] == before.body["tools"]
    assert requests_of(model, "worker")[-1].messages[2]["reasoning_content"] == "Private thoughts."


@pytest.mark.long
@pytest.mark.parametrize("real_window", [100_000, 9_000], ids=["as assumed", "smaller than assumed"])
def test_a_long_session_keeps_its_brief_and_recent_steps_and_loses_none_from_the_store(desk, model, real_window):
    def worker(request):
        last = int(job_events(request)[0]["output"].split()[0]) if request.results else 0
        return done("end") if last == 25 else call("bash", command=f"echo {last + 1}; seq 10000 11200")

    model.script, model.context_tokens, model.oversize = team(worker), real_window, 0
    session = desk.session_of(desk.say("the original task"))
    assert desk.hears() == ["end"]
    last = requests_of(model, "worker")[-1]
    assert (last.brief, next(e["text"] for e in last.events if "trigger" in e)) == (
        "the original task",
        "the original task",
    )
    assert 0 < len(last.calls) < 15
    assert bool(model.oversize) == (real_window < 100_000)
    results = [job_in(step["content"]) for step in desk.steps(session) if step["source"] == "bash"]
    assert [result["output"].split() for result in results] == [
        [str(n), *map(str, range(10000, 11201))] for n in range(1, 26)
    ]


def test_a_wait_gets_one_reminder_and_one_slot_serves_many_parked_sessions(new_service, own_model):
    asks = play(call("report", text="Which branch?", wait=True), done("Deployed."))
    forgets = play(call("start", command="sleep 60"), "It's running.", lambda r: done(r.fresh[0]["from"]))
    own_model.script = team(lambda request: (asks if request.brief == "ask" else forgets)(request))
    with new_service(worker__remind_seconds=0.5, worker__slots=1) as desk:
        session = desk.session_of(desk.say("ask", "asks"))
        reminder = f"{session} is still waiting for an answer: Which branch?"
        assert set(desk.hears("asks", 2)) == {"Which branch?", reminder}  # one this early may overtake the Router
        for thread in ("forgets", "forgets-too"):
            desk.say("forget", thread)
            assert desk.hears(thread) == ["nightdesk"]
        desk.say("main", "asks")
        assert desk.hears("asks", 3)[2:] == ["Deployed."]


def test_chatter_is_no_answer_to_a_question(desk, model):
    model.script = team(play(call("report", text="Which branch?", wait=True), "Still waiting.", "Deployed."))
    session = desk.session_of(desk.say("deploy"))
    desk.hears()
    desk.say("lunch, anyone?", addressed=False)
    eventually(lambda: any(step["content"] == "Still waiting." for step in desk.steps(session)))
    assert desk.reaches(session, "waiting", "done")["question"] == "Which branch?"
    desk.say("main")
    assert desk.hears(count=2) == ["Which branch?", "Deployed."]
