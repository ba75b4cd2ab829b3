"""A service of many processes goes on while they are restarted in turn, or while one router is lost."""

import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest
from httpx_sse import connect_sse

from nightdesk.daemon.protocol import frames
from tests.promises.chaos.network import PartedCluster
from tests.support import launch
from tests.support.cluster import POOL_TOKEN
from tests.support.programs import free_port, haproxy
from tests.support.scripts import until_file
from tests.support.service import NIGHTDESK, client, environment, eventually, on_model
from tests.support.services.slack_server import SlackServer

pytestmark = pytest.mark.long


class Traffic:
    """Clients that never try a request again. Any failure ends its thread, and is raised by `end`."""

    def __init__(self, url, token):
        self._url, self._token = url, token
        self._over, self._threads = threading.Event(), ThreadPoolExecutor(5)
        self.tasks, self.events, self.streams = {}, [], 0
        self._running = [self._threads.submit(work) for work in (self._send, self._look, self._upload)]
        self._follower, self._last_event = self._threads.submit(self._follow), None

    def end(self):
        self._over.set()
        for future in self._running:
            future.result()

    def follow_to(self, last_event):
        self._last_event = last_event
        eventually(lambda: self._follower.done() or self.events[-1] >= last_event)
        return self._follower

    def _rounds(self, pause):
        return itertools.takewhile(lambda _: not self._over.wait(pause), itertools.count())

    def _send(self):
        with client(self._url, self._token) as http:  # on one connection, which is kept alive
            for number in self._rounds(0.5):
                command = f"echo task-{number} >> ledger; sleep {number % 3}; echo $(({number} * 3))"
                body = {"thread": f"task-{number}", "text": command, "sender": "member-1"}
                http.post("/v1/triggers", json=body).raise_for_status()
                self.tasks[f"task-{number}"] = str(number * 3)
                # On a busy machine, a steady pace would only build a backlog.
                eventually(lambda: http.get("/v1/status").raise_for_status().json()["working_sessions"] < 6)

    def _look(self):
        with client(self._url, self._token) as http:
            for _ in self._rounds(0.3):
                http.get("/v1/machines", headers={"Connection": "close"}).raise_for_status()

    def _upload(self):
        """Each request is under way for longer than a router lingers."""

        def slowly(body):
            for at in range(10):
                self._over.wait(1.2)
                yield body[len(body) * at // 10 : len(body) * (at + 1) // 10]

        def upload(number):
            body = json.dumps({"thread": f"slow-{number}", "text": "talk", "addressed": False}).encode().ljust(500_000)
            headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
            with client(self._url, self._token) as http:
                http.post("/v1/triggers", content=slowly(body), headers=headers).raise_for_status()

        with ThreadPoolExecutor(16) as uploads:
            for each in [uploads.submit(upload, number) for number in self._rounds(2)]:
                each.result()

    def _follow(self):
        """A stream may end, but whole, and the next one must open at the first try."""
        with client(self._url, self._token) as http:
            while True:
                headers = {"Last-Event-ID": str(self.events[-1] if self.events else 0)}
                with connect_sse(http, "GET", "/v1/events", headers=headers) as source:
                    source.response.raise_for_status()
                    self.streams += 1
                    for event in source.iter_sse():
                        self.events += [int(event.id)] if event.data else []
                        if self._last_event and self.events[-1] >= self._last_event:
                            return


def serves(router):
    with suppress(httpx.TransportError), client(router.url) as http:
        return http.get("/servingz").is_success


def recoveries(part):
    """How many turns it took over from a process that had not handed them on."""
    return part.port and sum(
        count for name, count in part.metrics().items() if name.startswith("nightdesk_recoveries_total")
    )


def replayed(desk, last_event):
    with connect_sse(desk.http, "GET", "/v1/events", headers={"Last-Event-ID": "0"}) as source:
        for event in source.iter_sse():
            yield from [int(event.id)] if event.data else []
            if int(event.id) >= last_event:
                return


@pytest.mark.timeout(600)
def test_a_rolling_restart_loses_nothing_and_refuses_no_request(new_cluster, own_model, tmp_path):
    port, script = free_port(), own_model.script
    own_model.script = lambda request: time.sleep(0.5) or script(request)  # so that calls are under way
    with ExitStack() as stack:
        settings = {"router__sender_per_minute": 10**6, "budget__person_daily_tokens": 10**9}
        desk = new_cluster(routers=2, workers=2, watchdogs=1, **settings)
        stack.enter_context(desk)
        stack.enter_context(haproxy(tmp_path, port, [router.port for router in desk.parts["router"]]))
        stack.callback(desk.connect, desk.url, ready=False)
        desk.route = lambda *_: f"http://127.0.0.1:{port}"  # a second daemon knows only the balancer
        desk.add("daemon")
        desk.connect(f"http://127.0.0.1:{port}")
        eventually(lambda: len(desk.items("/v1/machines")) == 2)
        traffic = Traffic(desk.url, desk.token)
        try:
            for part in desk.everything():
                sent = len(traffic.tasks)
                eventually(lambda: len(traffic.tasks) > sent + 3)  # noqa: B023
                assert not recoveries(part)
                part.process.terminate()
                assert part.process.wait(60) == 0
                part.start()
                eventually(lambda: serves(part) if part in desk.parts["router"] else part.ready())  # noqa: B023
        finally:
            traffic.end()
        desk.quiet()
        assert {task: desk.texts(task) for task in traffic.tasks} == {
            task: [text] for task, text in traffic.tasks.items()
        }
        ledgers = desk.data.glob("machine*/sessions/*/*/workspace/ledger")
        assert sorted(line for ledger in ledgers for line in ledger.read_text().split()) == sorted(traffic.tasks)
        assert {session["machine"] for session in desk.items("/v1/sessions")} == {"local", "local1"}
        assert not any(map(recoveries, desk.everything()))

        last_event = desk.get("/v1/status")["last_event"]
        follower = traffic.follow_to(last_event)
        seen = [event for event in traffic.events if event <= last_event]
        desk.say("talk", "last", addressed=False)  # which wakes the follower, to end
        follower.result()
        assert traffic.streams > 1
        assert seen == list(replayed(desk, last_event))


def test_a_router_that_is_leaving_hands_slack_over_and_keeps_its_socket_to_the_end(new_cluster):
    """Slack sends a command once, on any socket that is open. The lease is too long to run out."""
    settings = {"watchdog__lease_seconds": 3000, "router__linger_seconds": 600}
    with SlackServer() as slack, new_cluster(**slack.settings(), **settings) as desk:
        eventually(lambda: slack.connections)
        leaving, staying = desk.parts["router"][0], desk.add("router")
        eventually(lambda: serves(staying))
        desk.connect(staying.url, ready=False)
        leaving.process.terminate()
        eventually(lambda: slack.connections == 2)
        assert slack.open_sockets == 2
        leaving.process.terminate()
        assert leaving.process.wait(60) == 0
        eventually(lambda: slack.open_sockets == 1)
        slack.command("status")
        assert slack.connections == 2


@contextmanager
def killed(desk, router):
    router.kill()
    yield


@contextmanager
def frozen(desk, router):
    router.freeze()
    yield


@contextmanager
def draining(desk, router):
    router.process.terminate()
    eventually(lambda: not serves(router))
    with client(router.url, desk.token) as http:
        answer = http.get("/v1/status")
        assert (answer.status_code, answer.headers["Connection"]) == (200, "close")
        assert (
            http.get(frames.SOCKET_PATH, headers={"Connection": "Upgrade", "Upgrade": "websocket"}).status_code == 503
        )
    yield
    assert router.process.poll() is None


@contextmanager
def without_its_database(desk, router):
    with desk.cut(router.name, "postgres"):
        yield
        assert not serves(router)


@contextmanager
def out_of_reach(desk, router):
    with desk.cut("local", "router"):
        yield


@pytest.mark.parametrize("fault", [killed, frozen, draining, without_its_database, out_of_reach])
def test_a_daemon_moves_on_from_a_router_that_is(fault, tmp_path, own_model, sandbox_kind, postgres):
    settings = on_model(own_model) | {"sandbox__kind": sandbox_kind, "database_url": postgres.new_database()}
    settings |= {"watchdog__lease_seconds": 5, "router__linger_seconds": 600}
    with PartedCluster(tmp_path / "data", routers=2, watchdogs=0, **settings) as desk:
        # The daemon took whichever router was up first. Now that both are, it takes its first.
        (daemon,), (first, second) = desk.parts["daemon"], desk.parts["router"]
        daemon.kill()
        daemon.start()
        desk.connect(second.url)
        session = desk.session_of(desk.say("echo ran >> runs; " + until_file("go", "cat runs")))
        eventually(desk.workspace_file(session, "runs").exists)
        assert desk.links_in_use("local", "router") == [True, False]
        with fault(desk, first):
            eventually(lambda: desk.links_in_use("local", "router")[1], 30)
            desk.workspace_file(session, "go").touch()
            assert desk.hears() == ["ran"]


def test_a_daemon_takes_its_addresses_from_its_settings_and_follows_the_one_that_answers(new_service, tmp_path):
    with new_service(daemon__pool_token=POOL_TOKEN) as desk:
        (data := tmp_path / "pool").mkdir()
        urls = f"http://127.0.0.1:{free_port()}, {desk.url}"
        (data / "nightdesk.toml").write_text(f'[daemon]\nurl = "{urls}"\nfollow_service = true\n')
        daemon = launch.start([NIGHTDESK, "daemon", "--data", data], env=environment(daemon__pool_token=POOL_TOKEN))
        try:
            eventually(lambda: len(desk.items("/v1/machines")) == 2)
        finally:
            daemon.kill()
