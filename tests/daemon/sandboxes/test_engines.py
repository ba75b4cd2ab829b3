"""Engines that share no files with the daemon. Podman also runs some of the other files' tests."""

import contextlib
import hashlib
import json
import os
import socket
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from nightdesk.daemon.protocol.frames import REFUSED, Edit, Output, Read, Release, Remove
from nightdesk.daemon.sandboxes.docker import address
from tests.daemon.machine import PODMAN, Machine, eventually
from tests.daemon.sandboxes.test_limits import GREEDY, SMALL, hog

SECRET = "hunter2-made-up-for-this-test"
MIB = 2**20
PIECE = bytes(range(256)) * 4096
either_engine = pytest.mark.parametrize("kind", ["docker", PODMAN])


@pytest.fixture(params=[PODMAN])
def kind(request):
    return request.param


@pytest.fixture
def start(idle, tmp_path):
    """Starts a daemon whose data folder is an empty one to the engine."""
    for folder in (idle.data, tmp_path / "private"):
        folder.mkdir()
    private = ["unshare", "--mount", "sh", "-ec", 'mount --bind "$0" "$1"; shift; exec "$@"', tmp_path / "private"]
    return lambda *arguments: idle.start(*arguments, under=[*private, idle.data])


class Download(BaseHTTPRequestHandler):
    def do_GET(self):
        pieces = int(self.path[1:])
        self.send_response(200)
        self.send_header("Content-Length", str(pieces * MIB))
        self.end_headers()
        with contextlib.suppress(OSError):
            for _ in range(pieces):
                self.wfile.write(PIECE)
                self.server.sent += 1


@pytest.fixture
def website():
    with ThreadingHTTPServer(("127.0.0.1", 0), Download) as server:
        server.sent, server.place = 0, f"127.0.0.1:{server.server_port}"
        server.get = f"curl -fsS --noproxy '' http://{server.place}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


class Tunnel:
    """Forwards an engine's socket, as `ssh -L` does. When it is cut, the engine does not hear of it."""

    def __init__(self, path, engine):
        self.path, self.engine, self.is_stalled, self.near, self.far = path, engine, False, [], []
        self.open()

    def open(self):
        self.is_stalled, self.listener = False, socket.create_server(self.path, family=socket.AF_UNIX)
        threading.Thread(target=self._accept, args=(self.listener,), daemon=True).start()

    def cut(self):
        os.unlink(self.path)
        while self.near:
            with self.near.pop() as near, contextlib.suppress(OSError):
                near.shutdown(socket.SHUT_RDWR)
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while near := listener.accept()[0]:
                (far := socket.socket(socket.AF_UNIX)).connect(self.engine.host.removeprefix("unix://"))
                self.near.append(near)
                self.far.append(far)
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=(near, *ends), daemon=True).start()

    def _carry(self, near, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                if not self.is_stalled:
                    target.sendall(data)
            if near in self.near:
                target.shutdown(socket.SHUT_WR)


@pytest.fixture
def tunnel(idle):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield (tunnel := Tunnel(f"{folder}/engine", idle.engine))
        tunnel.cut()
        for far in tunnel.far:
            far.close()


def relays(idle):
    return [found["Id"] for found in idle.engine.running(idle.data, "code.zip")]


@either_engine
def test_a_job_outlives_the_daemon_and_its_relay_and_nothing_is_left_at_the_end(idle, start, website, tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "file").write_text("old\n")
    options = "--workspace", source, "--allow-private", website.place
    assert start("--sandbox", "auto", *options).sandbox == "docker"
    waits = "echo once >> runs; echo begun; until [ -e go ]; do sleep 0.1; done"
    job = idle.submit(f"{waits}; {website.get}/1 --retry 20 --retry-all-errors 2>/dev/null | wc -c; exit 7")
    idle.until_printed(job, "begun")
    idle.kill()
    eventually(lambda: not relays(idle))
    start(*options)
    idle.send(job)
    idle.ok(Edit("file", "old", "new"))
    (first,) = relays(idle)
    idle.engine.client.api.kill(first)
    eventually(lambda: set(relays(idle)) - {first})
    idle.ok("touch go")
    result = idle.result(job)
    assert (result.exit_code, result.output) == (7, f"begun\n{MIB}\n")
    assert b"+new\n" in idle.patch()

    idle.ok(Release())
    assert idle.ok(Output(job.job)) == result.output
    assert idle.ok("cat runs") == "once\n"
    assert not list((tmp_path / "private/sessions/s1/copy/workspace").iterdir())
    idle.ok(Remove([]))
    assert not list((idle.engine.contents(idle.data) / "sessions").iterdir())


def test_no_job_is_lost_while_the_engine_is_out_of_reach_for_a_moment(idle, tunnel):
    idle.start("--network", "none", env={"DOCKER_HOST": f"unix://{tunnel.path}"})
    job = idle.submit("echo begun; until [ -e go ]; do sleep 0.1; done; echo ended")
    idle.until_printed(job, "begun")
    tunnel.is_stalled = True
    second = idle.submit("echo once >> runs")
    time.sleep(1)  # so that its request to the supervisor is on the way
    tunnel.cut()
    time.sleep(1)
    tunnel.open()
    assert idle.result(second).exit_code == 0
    assert idle.ok("touch go; cat runs") == "once\n"
    result = idle.result(job)
    assert (result.state, result.output) == ("exited", "begun\nended\n")
    assert len(relays(idle)) == 1


@pytest.mark.long
@pytest.mark.parametrize("kind", ["docker"])
def test_a_daemon_leaves_alone_another_machines_that_has_the_same_data_path(idle, start, tmp_path):
    start("--network", "none")
    job = idle.submit("echo begun; until [ -e go ]; do sleep 0.1; done")
    idle.until_printed(job, "begun")
    other = Machine(tmp_path, "docker", idle.engine)
    other.start("--network", "none")
    other.kill()
    idle.ok("touch go")
    assert idle.result(job).exit_code == 0


@either_engine
def test_a_download_goes_no_faster_than_its_reader_and_holds_up_no_other(idle, start, website):
    start("--allow-private", website.place)
    idle.ok("true")
    before = psutil.Process(idle.process.pid).memory_info().rss
    slow = idle.submit(f"{website.get}/200 | {{ until [ -e go ]; do sleep 0.1; done; sha256sum; }}")
    eventually(lambda: website.sent)
    sizes = idle.ok(f"for n in $(seq 20); do {website.get}/1 | wc -c & done; wait")
    assert sizes == f"{MIB}\n" * 20
    assert website.sent < 100
    idle.ok("touch go")
    assert idle.result(slow).output.split()[0] == hashlib.sha256(PIECE * 200).hexdigest()
    assert psutil.Process(idle.process.pid).memory_info().rss - before < 60 * MIB


@either_engine
def test_limits_hold_and_are_named(idle, start):
    start(*SMALL)
    greedy = {"memory_mb": hog(200), "processes": GREEDY["processes"][0], "disk_mb": GREEDY["disk_mb"][1]}
    for limit, command in greedy.items():
        assert f"(sandbox.{limit})" in idle.do(command).output
    assert idle.ok("echo fine") == "fine\n"


def test_a_want_of_space_names_the_engines_disk(machine):
    assert "the container engine's volumes has " in machine.fails("echo x > /dev/full")


def test_a_secret_does_not_stay_in_the_volume(machine):
    job = machine.submit('echo "$TOKEN"', secrets={"TOKEN": SECRET})
    assert machine.result(job).output == f"{SECRET}\n"
    files = [path for path in machine.root().rglob("*") if path.is_file()]
    assert [path.name for path in files if SECRET.encode() in path.read_bytes()] == []
    assert machine.ok(Output(job.job)).startswith("[secret TOKEN]")


def test_a_sessions_files_move_into_the_volume_and_back(idle):
    for kind in ("bubblewrap", "docker", "bubblewrap", "docker"):
        idle.start("--sandbox", kind, "--network", "none")
        idle.ok("echo old >> file; echo >> ~/lines; ln -sfn file link; chmod +x file; mkdir -p shut; chmod 500 shut")
        idle.ok(Edit("link", "old", kind))
        idle.kill()
    idle.start("--network", "none")
    assert idle.ok("test -x file && cat file && wc -l < ~/lines") == "bubblewrap\ndocker\n" * 2 + "4\n"
    idle.ok(Release())
    idle.workspace().rename(idle.workspace().with_name("lost"))
    assert "no longer has them" in idle.fails(Read("file"), REFUSED)


def test_a_mount_is_shown_only_if_the_engine_has_that_very_folder_and_what_is_hidden_stays_so(idle, tmp_path):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as shared:
        os.chmod(shared, 0o777)
        Path(shared, "file").write_text("shared\n")
        Path(shared, "keys").mkdir()
        Path(shared, "keys", "key").write_text(SECRET)
        idle.start("--mount", shared, "--hide", f"{shared}/keys", "--network", "none")
        assert idle.ok(f"cd {shared}; cat file; ls keys; ! touch new 2>/dev/null") == "shared\n"
    (tmp_path / "tools").mkdir()
    for number, unseen in enumerate((tmp_path / "tools", "/tmp")):
        idle.kill()
        idle.start("--mount", unseen, "--network", "none")
        assert f"can't show {unseen} " in idle.fails("true", REFUSED, session=f"other{number}")


def test_another_folder_that_changed_in_the_same_second_is_not_shown(idle):
    with tempfile.TemporaryDirectory(dir="/tmp") as ours:
        Path(ours, "file").touch()
        os.utime(ours, (1000, 1000))
        api, script = idle.engine.client.api, f"mkdir {ours} && touch {ours}/other && touch -d @1000 {ours}"
        host = api.create_host_config(binds=["/tmp:/tmp"], network_mode="none")
        maker = api.create_container(idle.engine.image, entrypoint=["sh", "-c", script], user="0", host_config=host)
        api.start(maker)
        assert api.wait(maker)["StatusCode"] == 0
        api.remove_container(maker)
        idle.start("--mount", ours, "--network", "none")
        assert "it has another folder at that path" in idle.fails("true", REFUSED)


def test_an_engine_is_found_without_settings(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, contextlib.ExitStack() as listeners:
        home = Path(folder).resolve()
        for name in ("DOCKER_HOST", "DOCKER_CONFIG", "DOCKER_CONTEXT", "CONTAINER_HOST"):
            monkeypatch.delenv(name, raising=False)
        for name in ("HOME", "XDG_RUNTIME_DIR", "TMPDIR"):
            monkeypatch.setenv(name, folder)
        monkeypatch.setattr(address, "SOCKETS", [each for each in address.SOCKETS if each.startswith("{")])

        def found_after_binding(name, *, answers=True):
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (listener := listeners.enter_context(socket.socket(socket.AF_UNIX))).bind(str(home / name))
            if answers:
                listener.listen()
            monkeypatch.setattr(address, "_found", [])
            return address.host().removeprefix(f"unix://{home}/")

        assert found_after_binding("podman/podman.sock") == "podman/podman.sock"
        assert found_after_binding(".docker/desktop/docker.sock", answers=False) == "podman/podman.sock"
        for name in ("docker.sock", ".docker/run/docker.sock"):
            assert found_after_binding(name) == name
        (context := home / ".docker/contexts/meta" / hashlib.sha256(b"mine").hexdigest()).mkdir(parents=True)
        (context / "meta.json").write_text(json.dumps({"Endpoints": {"docker": {"Host": f"unix://{home}/mine"}}}))
        (home / ".docker/config.json").write_text('{"currentContext": "mine"}')
        assert found_after_binding("mine") == "mine"
        monkeypatch.setenv("DOCKER_HOST", "unix:///named")
        assert address.host() == "unix:///named"
