"""A real daemon, and a stand-in for the service's end of its socket."""

import base64
import contextlib
import itertools
import os
import queue
import shutil
import subprocess
import sys
import threading
from http import HTTPStatus

import psutil
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from nightdesk.daemon.protocol import frames
from nightdesk.daemon.protocol.frames import (
    Ack,
    Command,
    Connections,
    Diff,
    Hello,
    HostDecision,
    HostQuestion,
    Indexes,
    Output,
    Run,
    Welcome,
)
from tests.support import launch, service

TOKEN = "pool-token-for-tests"
PATIENCE = 40
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, finding processes is best effort")
PODMAN = pytest.param("podman", marks=pytest.mark.long)  # rootless, and reached through the relay
every_kind = pytest.mark.parametrize("kind", ["docker", "bubblewrap", "host"])
every_sandbox = pytest.mark.parametrize("kind", ["docker", "bubblewrap"])
every_engine = pytest.mark.parametrize("kind", ["docker", PODMAN, "bubblewrap", "host"])


def eventually(check):
    return service.eventually(check, PATIENCE)


def running(word):
    """The live processes that have `word` in an argument."""
    return [p for p in psutil.process_iter(["cmdline"]) if any(word in part for part in p.info["cmdline"] or [])]


class Machine:
    def __init__(self, folder, kind, engine=None):
        self.engine = engine
        self.data, self.kind, self.errors = folder / "data", kind, folder / "stderr"
        self.process = self.socket = None
        self.greeting = Welcome("m1")
        self.rule = lambda host_question: HostDecision(
            host_question.session, host_question.host, host_question.ground, "open"
        )  # None: no answer
        self.host_questions, self.connections = [], []
        self._hellos, self._results, self._early = queue.Queue(), queue.Queue(), []
        self._ids = (f"j{number}" for number in itertools.count(1))
        self._server = serve(self._handle, "127.0.0.1", 0, process_request=self._authorize, max_size=None)
        self.url = f"http://127.0.0.1:{self._server.socket.getsockname()[1]}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def _authorize(self, socket, request):
        if (request.path, request.headers["Authorization"]) != (frames.SOCKET_PATH, f"Bearer {TOKEN}"):
            return socket.respond(HTTPStatus.UNAUTHORIZED, "Unknown token.")
        return None

    def _handle(self, socket):
        with contextlib.suppress(ConnectionClosed):
            for frame in map(frames.from_machine, socket):
                if isinstance(frame, Hello):
                    self.socket = socket
                    self.send(self.greeting)
                    self._hellos.put(frame)
                elif isinstance(frame, HostQuestion):
                    self.host_questions.append(frame)
                    if decision := self.rule(frame):
                        self.send(decision)
                elif isinstance(frame, Connections):
                    self.connections.append(frame)
                elif not isinstance(frame, Indexes | frames.Programs | frames.Allowed):
                    self._results.put(frame)

    def launch(self, *arguments, env=None, under=(), **options):
        command = [*under, *launch.DAEMON, "--url", self.url, "--data", self.data]
        host = self.engine.host if self.engine else f"unix://{self.data}/no-engine"  # never the machine's own
        environment = service.environment(daemon__pool_token=TOKEN) | {"DOCKER_HOST": host} | (env or {})
        with self.errors.open("a") as errors:
            command += ["--sandbox", self.kind, "--exit-with-stdin", *arguments]
            return launch.start(command, env=environment, stdin=subprocess.PIPE, stderr=errors, **options)

    def start(self, *arguments, **options):
        self.process = self.launch(*arguments, **options)
        return self.hello()

    def hello(self):
        return self._hellos.get(timeout=PATIENCE)

    def kill(self):
        self.process.kill()
        self.process.wait()
        if self.process.stdin:
            self.process.stdin.close()

    def close(self):
        if self.process and self.process.returncode is None:
            self.kill()
        self._server.shutdown()
        for container in self.engine.containers(self.data) if self.engine else ():
            with contextlib.suppress(OSError):  # it is removing itself
                self.engine.client.api.remove_container(container, force=True)
        for volume in self.engine.volumes(self.data) if self.engine else ():
            eventually(lambda: not self.engine.containers(self.data))
            self.engine.client.api.remove_volume(volume["Name"])
        shutil.rmtree(self.data, ignore_errors=True)

    def send(self, frame):
        self.socket.send(frames.encode(frame))

    def submit(self, operation, session="s1", **options):
        operation = Command(operation) if isinstance(operation, str) else operation
        frame = Run(next(self._ids), session, operation, **options)
        self.send(frame)
        return frame

    def result(self, frame, ack=True):
        while not (found := [result for result in self._early if result.job == frame.job]):
            self._early.append(self._results.get(timeout=PATIENCE))
        self._early.remove(found[0])
        if ack:
            self.send(Ack(frame.job))
        assert len(found[0].output) <= frames.MAX_OUTPUT_CHARS
        return found[0]

    def do(self, operation, session="s1", **options):
        return self.result(self.submit(operation, session, **options))

    def ok(self, operation, session="s1", **options):
        result = self.do(operation, session, **options)
        assert (result.state, result.exit_code) == ("exited", 0), result
        return result.output

    def fails(self, operation, code=1, **options):
        result = self.do(operation, **options)
        assert (result.state, result.exit_code) == ("exited", code), result
        return result.output

    def until_printed(self, frame, word):
        eventually(lambda: word in self.ok(Output(frame.job), frame.session))

    def patch(self, since=None, session="s1"):
        result = self.do(Diff(since), session)
        assert result.exit_code == 0, result
        return base64.b64decode(result.files[frames.PATCH])

    def root(self, session="s1"):
        """The folder that holds the session's workspace, home and spool."""
        is_moved = (self.data / "sessions" / session / "in-volume").exists()
        return (self.engine.contents(self.data) if is_moved else self.data) / "sessions" / session

    def workspace(self, session="s1"):
        return self.root(session) / "copy" / "workspace"

    def containers(self):
        return without_survey(self.engine.containers(self.data))

    def supervisors(self):
        """The outermost process of each session's sandbox."""
        if self.engine:
            found = []
            for container in without_survey(self.engine.running(self.data, "supervisor.sh")):
                with contextlib.suppress(psutil.Error):  # it has just gone
                    found.append(psutil.Process(container["State"]["Pid"]))
            return found
        found = running(str(self.data / "sessions"))
        return [process for process in found if is_leader(process)]


def without_survey(containers):
    """A daemon that has just started may be listing its programs, in a sandbox that belongs to no session."""
    return [each for each in containers if "surveys/survey-" not in str(each)]


def is_leader(process):
    with contextlib.suppress(ProcessLookupError):
        return "serve" in process.info["cmdline"] and os.getsid(process.pid) == process.pid
    return False
