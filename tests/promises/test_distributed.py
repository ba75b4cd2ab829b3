"""What only a service of many processes can do, or suffer."""

import signal
import threading
import time

import pytest

from nightdesk.bench.model import call
from tests.promises.test_recovery import COUNTED, dump
from tests.support.scripts import (
    Gate,
    done,
    finish_with_output,
    play,
    requests_of,
    route,
    run_and_report,
    team,
    until_file,
)
from tests.support.service import eventually

LEASE = 3


def busy_worker(cluster):
    running = 'nightdesk_turns_running{queue="worker"}'
    live = [part for part in cluster.parts["worker"] if part.process.poll() is None]
    return eventually(lambda: next((part for part in live if part.metrics()[running]), None))


def test_workers_may_freeze_drain_and_die(new_cluster, own_model):
    with new_cluster(workers=3, watchdog__lease_seconds=LEASE) as desk:
        gate = Gate()
        own_model.script = team(gate.holding([call("bash", command="echo stale"), done("stale")]))
        desk.say("task", "frozen")
        gate.wait()
        (frozen := busy_worker(desk)).freeze()
        own_model.script = team(play(done("fresh")))
        gate.open()
        assert desk.hears("frozen") == ["fresh"]
        desk.quiet()
        before = dump(desk.settings["database_url"])
        frozen.thaw()
        eventually(lambda: not frozen.metrics()['nightdesk_turns_running{queue="worker"}'])
        assert dump(desk.settings["database_url"]) == before

        gate = Gate()
        own_model.script = team(play(gate.holding(call("start", command=COUNTED)), *[finish_with_output] * 2))
        own_model.requests.clear()
        session = desk.session_of(desk.say("task", "drained"))
        gate.wait()
        (draining := busy_worker(desk)).process.send_signal(signal.SIGTERM)
        eventually(lambda: not draining.ready())
        gate.open()
        assert draining.process.wait(30) == 0
        desk.workspace_file(session, "go").touch()
        assert desk.hears("drained") == ["real output of 1 run"]
        assert [request.step for request in requests_of(own_model, "worker")].count(0) == 1

        gate = Gate()
        own_model.script = team(gate.holding(done("lost")))
        desk.say("task", "killed")
        gate.wait()
        busy_worker(desk).kill()
        killed_at, own_model.script = time.monotonic(), team(play(done("taken over")))
        gate.open()
        assert desk.hears("killed") == ["taken over"]
        assert requests_of(own_model, "worker")[-1].at - killed_at < 2 * LEASE


def test_losing_redis_costs_only_time_and_routers_share_the_spaces(new_cluster, own_model):
    with new_cluster(routers=2, watchdog__lease_seconds=LEASE) as desk:
        session = desk.session_of(desk.say(COUNTED, "running"))
        eventually(desk.workspace_file(session, "runs").exists)
        desk.redis.stop()
        eventually(lambda: "Redis is not answering" in desk.http.get("/readyz").text)
        desk.say("echo stored meanwhile", "meanwhile")
        desk.workspace_file(session, "go").touch()
        desk.redis.start()
        assert (desk.hears("running"), desk.hears("meanwhile")) == (["real output of 1 run"], ["stored meanwhile"])

        together = threading.Barrier(6, timeout=60)
        own_model.script = lambda r: [together.wait(), call("reply", thread="main", text="Hello.")][1]
        for number in range(6):
            desk.say("hello", space=f"private:member-{number}")
        desk.redis.client.flushall()
        desk.quiet()
        assert all(router.metrics()["nightdesk_router_batch_size_count"] for router in desk.parts["router"])
        eventually(lambda: not (desk.redis.client.keys("rq:job:*") or desk.redis.client.keys("rq:*:intermediate")))


def test_sessions_spread_over_the_pool_and_fail_visibly_when_their_machine_is_gone(new_cluster, own_model):
    own_model.script = team(lambda r: finish_with_output(r) if r.step else call("start", command=COUNTED))
    with new_cluster(
        daemons=2, watchdog__lease_seconds=LEASE, daemon__offline_seconds=1, daemon__gone_seconds=5
    ) as desk:
        sessions = [desk.reaches(desk.session_of(desk.say("task", f"thread-{n}")), "waiting") for n in range(4)]
        assert [session["machine"] for session in sessions] == ["local", "local1"] * 2
        eventually(desk.workspace_file(sessions[1]["id"], "runs").exists)
        (lost := desk.parts["daemon"][1]).kill()
        offline, gone = desk.hears("thread-1", 2)
        assert ("local1 is offline" in offline, "local1, is gone" in gone) == (True, True)
        assert desk.reaches(sessions[3]["id"], "failed")
        later = desk.reaches(desk.session_of(desk.say("task", "later")), "waiting")
        for session in (sessions[0], later):
            desk.workspace_file(session["id"], "go").touch()
            assert desk.hears(session["threads"][0]) == ["real output of 1 run"]
        lost.start()
        eventually(lambda: not list(desk.data.glob("machine1/sessions/*/sandbox.json")))
        assert len(desk.texts("thread-1")) == 2


@pytest.mark.long
@pytest.mark.both_ways
def test_a_follow_up_passes_a_full_house_and_requests_pass_speculation(new_either, own_model):
    gate = Gate()

    def router(request):
        guesses = [t for t in request.triggers if t["text"] == "guess" and t["kind"] == "message"]
        return call("dispatch", triggers=[guesses[0]["trigger"]], brief="guess") if guesses else route(request)

    def worker(request):
        if request.brief == "waits":
            return play(call("start", command=until_file("go", "true")), ".", "Here I am.")(request)
        return gate.holding(done("held"))(request) if request.brief == "hog" else done(request.brief)

    own_model.script = team(worker, router)
    with new_either(worker__slots=1) as desk:
        desk.reaches(desk.session_of(desk.say("waits", "waits")), "waiting")
        desk.say("hog", "hog")
        gate.wait()
        queued = [desk.session_of(desk.say(text, text, addressed=text == "asked")) for text in ("guess", "asked")]
        desk.say("are you there?", "waits")
        assert desk.hears("waits") == ["Here I am."]
        assert [desk.get(f"/v1/sessions/{session}")["state"] for session in queued] == ["queued", "queued"]
        gate.open()
        desk.hears("guess")
        assert [request.brief for request in requests_of(own_model, "worker")][-2:] == ["asked", "guess"]


@pytest.mark.smoke
@pytest.mark.xdist_group("cluster")
@pytest.mark.parametrize("way", ["distributed"])
def test_logs_and_metrics_tell_of_a_task_without_its_words_or_any_secret(desk, model):
    def total(name):
        return sum(part.metrics().get(name, 0) for part in desk.everything() if part.port)

    names = ('nightdesk_task_seconds_count{outcome="done"}', "nightdesk_decision_seconds_count")
    before = [total(name) for name in names]
    model.script = team(run_and_report)
    trigger = desk.say("echo confidential-words")
    desk.hears()
    desk.quiet()
    session = desk.session_of(trigger)
    assert [total(name) for name in names] == [count + 1 for count in before]
    assert total('nightdesk_tokens_total{kind="input",role="worker"}') > 1000
    told = [line for line in desk.log_lines() if line.get("session") == session]
    assert {"trigger": trigger, "state": "dispatched"}.items() <= next(
        line for line in told if "trigger" in line
    ).items()
    assert "done" in [line.get("state") for line in told]
    for secret in (
        "confidential-words",
        desk.token,
        desk.settings["models__api_key"],
        desk.settings["daemon__pool_token"],
    ):
        assert secret not in desk.log
