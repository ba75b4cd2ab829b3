"""Crashes, freezes and restarts, on SQLite and on PostgreSQL."""

import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import psycopg
import pytest

from nightdesk.bench.model import call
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

COUNTED = "echo run >> runs; " + until_file("go", 'echo "real output of $(wc -l < runs | tr -d " ") run"')


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request):
    return request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None


def test_sigkill_at_every_stage_loses_nothing_and_repeats_no_command(new_service, own_model, database_url):
    router_gate, worker_gate = Gate(), Gate()

    def worker(request):
        return (worker_gate.holding(run_and_report) if request.brief == "echo thinking" else run_and_report)(request)

    own_model.script = team(worker)
    # The lease is longer than the test's patience: a restart must not wait it out.
    with new_service(database_url=database_url, watchdog__lease_seconds=600) as desk:
        ends_while_down, outlives = (desk.session_of(desk.say(COUNTED, thread)) for thread in ("down", "outlives"))
        for session in (ends_while_down, outlives):
            eventually(desk.workspace_file(session, "runs").exists)
        desk.say("echo thinking", "thinking")
        worker_gate.wait()
        own_model.script = team(worker, router_gate.holding(route))
        desk.say("echo deciding", "deciding")
        router_gate.wait()
        acknowledged = desk.say("echo acknowledged", "acknowledged", key="once")
        (daemon,) = psutil.Process(desk.process.pid).children()
        before = desk.steps(outlives)
        desk.kill()
        eventually(lambda: not daemon.is_running() or daemon.status() == psutil.STATUS_ZOMBIE)
        desk.workspace_file(ends_while_down, "go").touch()
        router_gate.open()
        worker_gate.open()

        desk.start()
        assert desk.say("echo acknowledged", "acknowledged", key="once") == acknowledged
        desk.workspace_file(outlives, "go").touch()
        desk.quiet()
        assert sorted((message["thread"], message["text"]) for message in desk.messages()) == [
            ("acknowledged", "acknowledged"),
            ("deciding", "deciding"),
            ("down", "real output of 1 run"),
            ("outlives", "real output of 1 run"),
            ("thinking", "thinking"),
        ]
        assert desk.steps(outlives)[: len(before)] == before


def test_the_daemon_has_no_keys_and_is_restarted_without_losing_its_job(desk, model):
    session = desk.session_of(desk.say(COUNTED))
    eventually(desk.workspace_file(session, "runs").exists)
    (daemon,) = psutil.Process(desk.process.pid).children()
    assert not {"model-key-for-tests", desk.token} & set(daemon.environ().values())
    daemon.kill()
    desk.workspace_file(session, "go").touch()
    assert desk.hears() == ["real output of 1 run"]


@pytest.mark.long
def test_a_machine_that_lost_its_journal_reruns_nothing(desk, model):
    report_state = lambda request: done(request.fresh[0]["state"])  # noqa: E731
    model.script = team(play(call("start", command="touch began; sleep 20"), ".", report_state))
    session = desk.session_of(desk.say("task"))
    eventually(desk.workspace_file(session, "began").exists)
    desk.reaches(session, "waiting")
    assert desk.stop() == 0
    (desk.data / "machine").rename(desk.data / "machine-lost")
    desk.start()
    assert desk.hears() == ["unknown"]
    assert not list(desk.data.glob("machine/**/began"))


def dump(url):
    with psycopg.connect(url) as connection:
        tables = ("steps", "jobs", "triggers", "messages", "sessions", "inbox")
        return {table: connection.execute(f"SELECT * FROM {table} ORDER BY id").fetchall() for table in tables}


def test_a_frozen_process_that_wakes_after_takeover_changes_nothing(new_service, own_model, postgres):
    url, gate = postgres.new_database(), Gate()
    own_model.script = team(gate.holding([call("bash", command="echo stale"), done("stale")]))
    settings = {"database_url": url, "watchdog__lease_seconds": 3}
    with new_service(name="first", **settings) as first:
        first.say("task")
        gate.wait()
        first.process.send_signal(signal.SIGSTOP)
        try:
            own_model.script = team(play(done("fresh")))
            gate.open()
            with new_service(name="second", **settings) as second:
                assert second.hears() == ["fresh"]
                second.quiet()
            before = dump(url)
        finally:
            first.process.send_signal(signal.SIGCONT)
        assert first.texts() == ["fresh"]
        assert first.stop() == 0  # by which time it has read the stale reply, or dropped it
        assert dump(url) == before


def test_the_service_rides_out_a_database_restart(new_service, own_model, postgres):
    own_model.script = team(lambda r: finish_with_output(r) if r.step else call("start", command=COUNTED))
    with new_service(database_url=postgres.new_database(), watchdog__lease_seconds=3) as desk:
        session = desk.session_of(desk.say("task"))
        desk.reaches(session, "waiting")
        go = desk.workspace_file(session, "go")  # so the machine has been sent the job
        postgres.stop()
        try:
            go.touch()
            assert desk.http.post("/v1/triggers", json={"thread": "a", "text": "not stored"}).status_code == 503
            assert desk.http.get("/readyz").status_code == 503
        finally:
            postgres.start()
        assert desk.hears() == ["real output of 1 run"]
        assert len(requests_of(own_model, "worker")) == 3


class Receiver(ThreadingHTTPServer):
    """A webhook whose answers the test decides."""

    def __init__(self, answer):
        self.seen = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(handler):  # noqa: N805
                message = json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))
                self.seen.append(message | {"headers": dict(handler.headers)})
                if status := answer(message):
                    handler.send_response(status)
                    handler.end_headers()

            def log_message(*_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def texts(self, thread):
        return [message["text"] for message in self.seen if message["thread"] == thread]


def test_messages_are_delivered_at_least_once_and_in_order_per_thread(new_service, own_model):
    gate, flaky = Gate(), [500, 429]

    def answer(message):
        if message["text"] == "b" and message["thread"] == "crash" and not restarted:
            return gate.holding(None)(message)
        if message["thread"] == "flaky" and flaky:
            return flaky.pop(0)
        return 400 if (message["thread"], message["text"]) == ("refused", "a") else 200

    restarted, receiver = False, Receiver(answer)
    own_model.script = lambda r: [call("reply", thread=t["thread"], text=text) for t in r.triggers for text in "abc"]
    url = f"http://127.0.0.1:{receiver.server_port}/in"
    with new_service(outbox__webhook_url=url, outbox__webhook_token="hook") as desk:
        for thread in ("crash", "flaky", "refused"):
            desk.say("hello", thread)
        gate.wait()
        eventually(lambda: [m["state"] for m in desk.messages("flaky") + desk.messages("refused")].count("sent") == 5)
        desk.kill()
        restarted = True
        gate.open()
        desk.start().quiet()
        assert receiver.texts("crash") == ["a", "b", "b", "c"]
        assert receiver.texts("flaky") == ["a", "a", "a", "b", "c"]
        assert receiver.texts("refused") == ["a", "b", "c"]
        refused = desk.messages("refused")[0]
        assert (refused["state"], refused["error"]) == ("failed", "the webhook answered 400")
        assert all(
            (m["headers"]["Idempotency-Key"], m["headers"]["Authorization"]) == (m["id"], "Bearer hook")
            for m in receiver.seen
        )
    receiver.shutdown()
