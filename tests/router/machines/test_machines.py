"""Personal machines, through the real service and the daemon that it serves as a zipapp."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from nightdesk.bench.model import call
from nightdesk.daemon.protocol import frames
from nightdesk.daemon.protocol.frames import Hello, Result
from tests.support.paths import SUPPORT
from tests.support.programs import free_port, missing
from tests.support.scripts import done, finish_with_output, play, requests_of, route, run_and_report, team, until_file
from tests.support.service import environment, eventually

HELLO = Hello(frames.VERSION, "any", "journal", "Linux x86_64", "bubblewrap")


def onto(machine, **more):
    def router(request):
        (trigger,) = request.triggers
        if trigger["kind"] == "report":
            return route(request)
        return call("dispatch", triggers=[trigger["trigger"]], brief=trigger["text"], machine=machine, **more)

    return router


class Laptop:
    """Someone's computer: a home folder, a project in it, and a Python that has no packages."""

    def __init__(self, home, desk):
        self.desk, self.home, self.project = desk, home, home / "project"
        self.name = f"laptop-{secrets.token_hex(3)}"
        self.owner = desk.space.removeprefix("private:")
        self.project.mkdir(parents=True)
        (home / "bin").mkdir()
        (home / "bin" / "python3").write_text(f'#!/bin/sh\nexec {os.path.realpath(sys.executable)} -S -I "$@"\n')
        (home / "bin" / "python3").chmod(0o755)
        self.env = environment() | {"HOME": str(home), "PATH": f"{home / 'bin'}:{os.environ['PATH']}"}
        self.data, self.log, self.process = home / ".nightdesk-machine", home / "log", None

    def invite(self, *flags):
        added = self.desk.run("machine", "add", self.name, "--owner", self.owner, "--folder", self.project, *flags)
        assert added.returncode == 0, added.stderr
        return added.stdout

    def paste(self, line, *wrapper):
        with self.log.open("a") as log:
            command = [*wrapper, "sh", "-c", line.replace("&& python3", "&& exec python3")]
            self.process = subprocess.Popen(command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        eventually(lambda: self.state == "online" or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def daemon(self, *flags):
        command = ["python3", self.data / "daemon.pyz", *flags]
        return subprocess.run(
            command, env=self.env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60
        )

    def question(self):
        text = eventually(lambda: (out := self.daemon("--questions").stdout).startswith("Nightdesk asks") and out)
        return re.search(r"question is (\w+)\.", text)[1], text

    def say(self, text, **fields):
        return self.desk.say(text, **{"sender": self.owner} | fields)

    @property
    def state(self):
        return next(machine["state"] for machine in self.desk.items("/v1/machines") if machine["name"] == self.name)

    def close(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.desk.http.post(f"/v1/machines/{self.name}/revoke")
        shutil.rmtree(self.data, ignore_errors=True)
        assert not self.log.exists() or "Traceback" not in self.log.read_text()


@pytest.fixture
def laptop(desk, empty_home):
    laptop = Laptop(empty_home, desk)
    yield laptop
    laptop.close()


def test_a_machine_is_paired_at_the_address_that_answers_and_remembers_them_all(desk, laptop):
    dead = f"http://127.0.0.1:{free_port()}"
    laptop.paste(laptop.invite("--url", dead, "--url", desk.url))
    laptop.process.kill()
    eventually(lambda: laptop.state == "offline")
    laptop.env["NIGHTDESK_DAEMON__URL"] = dead  # as for a pool machine on the same computer
    laptop.paste("true && python3 ~/.nightdesk-machine/daemon.pyz")
    assert json.loads((laptop.data / "pairing.json").read_text())["url"] == f"{dead},{desk.url}"


def test_a_pasted_line_pairs_a_machine_that_works_in_place_and_asks_for_the_rest(desk, model, laptop):
    (laptop.project / "notes.txt").write_text("mine\n")
    laptop.paste(laptop.invite("--allow", "cat *"))
    assert f"{laptop.name}: online, personal machine of {laptop.owner}" in desk.run("machine", "list").stdout
    calls = [call("edit", path="notes.txt", old="mine", new="edited"), call("bash", command="cat notes.txt")]
    risky = call("bash", command="cat notes.txt > copy.txt; echo copied")
    model.script = team(play(calls, risky, finish_with_output, finish_with_output), onto(laptop.name))
    laptop.say("task")
    assert desk.hears() == [f"{laptop.name} needs your approval, on that machine, to run: {risky.arguments['command']}"]
    question, text = laptop.question()
    assert risky.arguments["command"] in text
    assert not (laptop.project / "copy.txt").exists()
    assert laptop.daemon("--approve", question).returncode == 0
    assert desk.hears(count=2)[1] == "copied"
    assert (laptop.project / "copy.txt").read_text() == "edited\n"
    audit = [json.loads(line) for line in (laptop.data / "audit.jsonl").read_text().splitlines()]
    assert [line["decision"] for line in audit if "decision" in line] == ["allowed", "allowed", "asked", "approved"]
    offered = next(event for event in model.requests[0].fresh if event["kind"] == "machine")
    assert (offered["personal_machine_of"], offered["machine"]) == (laptop.owner, laptop.name)
    assert requests_of(model, "worker")[0].events[1]["commands"] == ["cat *"]


def test_a_session_waits_for_the_machines_owner_only_until_they_allow_its_command(desk, model, laptop):
    def standing():
        return desk.get(f"/v1/sessions/{session}")["standing"]["code"]

    laptop.paste(laptop.invite())
    model.script = team(play(call("start", command=until_file("never", "true")), "Waiting."), onto(laptop.name))
    session = desk.session_of(laptop.say("task"))
    eventually(lambda: standing() == "owner")
    assert laptop.daemon("--approve", laptop.question()[0]).returncode == 0
    eventually(lambda: standing() == "command")


def test_only_its_owners_own_private_request_reaches_a_personal_machine(desk, model, laptop):
    with paired(desk, laptop):
        model.script = team(run_and_report, onto(laptop.name, speculative=False))
        own_space = desk.space
        for space, fields in [
            (own_space, {"sender": "member-2"}),
            (own_space, {"addressed": False}),
            (own_space, {"kind": "alert", "role": "bot"}),
            (f"{own_space}-other", {}),
            (f"public:{laptop.owner}", {"role": "outsider"}),
        ]:
            desk.space = space
            model.requests.clear()
            assert desk.settled(laptop.say("task", **fields))["state"] in ("failed", "ignored")
            assert desk.items("/v1/sessions") == []
            assert (laptop.name in str(model.requests[0].fresh)) == (space == own_space)
        desk.space, model.script = own_space, team(run_and_report)
        assert desk.reaches(desk.session_of(laptop.say("true")), "done")["machine"] == "local"


@pytest.mark.long
def test_revoking_ends_its_sessions_and_jobs_and_a_new_code_brings_it_back(desk, model, laptop):
    (laptop.project / "tick.sh").write_text("while sleep 0.05; do echo >> ticks; done\n")
    line = laptop.invite("--allow", "sh tick.sh")
    laptop.paste(line)
    model.script = team(play(call("start", command="sh tick.sh"), "."), onto(laptop.name))
    session = desk.session_of(laptop.say("task"))
    eventually((laptop.project / "ticks").exists)
    assert desk.run("machine", "revoke", laptop.name).returncode == 0
    assert desk.hears() == [f"I couldn't finish {session} (task): its machine, {laptop.name}, was revoked."]
    assert laptop.process.wait(30) == 1
    ticks = (laptop.project / "ticks").read_text()
    code = re.search(r"--code (\S+)", line)[1]
    assert "has been revoked" in laptop.daemon().stderr
    for bad in (code, "0000-1111"):
        refused = laptop.daemon("--url", desk.url, "--data", laptop.home / "thief", "--code", bad)
        assert (refused.returncode, "wrong, used, revoked or expired" in refused.stderr) == (1, True)
    assert (laptop.project / "ticks").read_text() == ticks
    laptop.paste(laptop.invite())


def test_a_machine_is_off_while_its_owner_has_no_access(desk, laptop):
    desk.person(laptop.owner)
    laptop.paste(laptop.invite())
    desk.run("person", "revoke", laptop.owner)
    eventually(lambda: "access has ended" in laptop.log.read_text())
    with dial(desk, json.loads((laptop.data / "pairing.json").read_text())["token"]) as socket:
        socket.send(frames.encode(HELLO))
        assert "access has ended" in frames.from_service(socket.recv(30)).reason
    eventually(lambda: laptop.state == "offline")
    desk.run("person", "admit", laptop.owner)
    eventually(lambda: laptop.state == "online")


def dial(desk, token, code=None):
    headers = {"Authorization": f"Bearer {token}"} | ({frames.CODE_HEADER: code} if code else {})
    return connect(desk.url.replace("http", "ws") + frames.SOCKET_PATH, additional_headers=headers, proxy=None)


@contextmanager
def paired(desk, laptop, first=None):
    """A stand-in for a personal machine's daemon."""
    code = desk.http.post("/v1/machines", json={"name": laptop.name, "owner": laptop.owner}).json()["code"]
    with dial(desk, secrets.token_hex(32), code) as socket:
        socket.send(first or frames.encode(HELLO))
        assert first or frames.from_service(socket.recv(30)).machine == laptop.name
        yield socket


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        ("{", "not JSON"),
        (b"\xff", "not JSON"),
        ('{"type": "run"}', "type must be one of"),
        ('{"type": "result", "job": "../j1", "state": "exited"}', "result.job"),
        (frames.encode(HELLO), "only once"),
        # Closing with the rest unread resets the connection, which may lose the reason.
        (" " * (frames.MAX_FRAME_BYTES + 1), "too big|no close frame"),
    ],
    ids=["cut short", "binary", "wrong direction", "bad id", "second hello", "oversize"],
)
def test_a_bad_frame_is_refused_and_disturbs_no_other_machine(desk, laptop, frame, cause):
    with paired(desk, laptop) as socket:
        try:
            socket.send(frame)
            reason = json.loads(socket.recv(30))["reason"]
        except ConnectionClosed as closed:
            reason = str(closed)
    assert re.search(cause, reason)
    desk.say("echo undisturbed")
    assert desk.hears() == ["undisturbed"]


def test_another_version_is_told_how_to_update_and_a_wrong_token_why(desk, laptop):
    with paired(desk, laptop, json.dumps(frames.to_json(HELLO) | {"version": 99})) as socket:
        assert f"download it again from {frames.ZIPAPP_PATH}" in socket.recv(30)
    for token in ("wrong", desk.token):
        with dial(desk, token) as socket:
            assert "the token is wrong" in socket.recv(30)


def test_a_machine_can_report_only_on_its_own_jobs(desk, model, laptop):
    model.script = team(
        lambda r: finish_with_output(r) if r.step else call("start", command=until_file("go", "echo true"))
    )
    session = desk.reaches(desk.session_of(desk.say("task")), "waiting")["id"]
    (script,) = eventually(lambda: list(desk.data.glob(f"machine/sessions/{session}-*/control/j*.sh")))
    with paired(desk, laptop) as socket:
        socket.send(frames.encode(frames.Asking(script.stem)))
        socket.send(frames.encode(Result(script.stem, "exited", 0, output="forged")))
        assert json.loads(socket.recv(30))["type"] == "ack"
    desk.workspace_file(session, "go").touch()
    assert desk.hears() == ["true"]


def test_plain_http_is_only_for_loopback_unless_asked_for(desk, laptop):
    refused = desk.run("machine", "add", laptop.name, "--url", "http://nightdesk.invalid")
    assert (refused.returncode, refused.stdout, "not encrypted" in refused.stderr) == (1, "", True)
    command = [sys.executable, "-m", "nightdesk.daemon", "--url", "http://nightdesk.invalid", "--code", "x"]
    daemon = subprocess.run(command, env=laptop.env, capture_output=True, text=True, timeout=60)
    assert (daemon.returncode, "--insecure" in daemon.stderr) == (1, True)


GATEWAY, AWAY = "192.0.2.1", "192.0.2.2"  # these exist only inside the test's own namespaces


class Wire:
    """Two network namespaces and a cable between them. The gateway's ends TLS and passes on to the service."""

    def __init__(self, stack, service_url):
        if sys.platform != "linux" or os.geteuid() != 0:
            pytest.skip("network namespaces need root on Linux")
        if not (shutil.which("ip") and shutil.which("openssl")):
            missing("Install iproute2 and openssl")
        self.gateway, self.away = (f"nightdesk-{side}-{secrets.token_hex(3)}" for side in ("gateway", "away"))
        self._stack, self._folder = stack, Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.certificate, self.url = self._folder / "gateway.pem", f"https://{GATEWAY}"
        for namespace in (self.gateway, self.away):
            self.ip(f"netns add {namespace}")
            stack.callback(self.ip, f"netns delete {namespace}")
        self.ip(f"-n {self.gateway} link add cable type veth peer name cable netns {self.away}")
        for namespace, address in ((self.gateway, GATEWAY), (self.away, AWAY)):
            self.ip(f"-n {namespace} address add {address}/30 dev cable")
            self.ip(f"-n {namespace} link set cable up")
        make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=gateway"
        files = ["-addext", f"subjectAltName=IP:{GATEWAY}", "-keyout", self.certificate, "-out", self.certificate]
        subprocess.run([*make.split(), *files], check=True, capture_output=True)
        self._relay([], self._folder / "socket", service_url.removeprefix("http://"))
        self.mend()

    def ip(self, arguments):
        subprocess.run(["ip", *arguments.split()], check=True)

    def cut(self):
        """The machine is told nothing: its packets just stop arriving."""
        self.ip(f"-n {self.gateway} link set cable down")
        self._front.kill()
        self._front.wait()

    def mend(self):
        inside = ["ip", "netns", "exec", self.gateway]
        self._front = self._relay(inside, "0.0.0.0:443", self._folder / "socket", self.certificate)
        self.ip(f"-n {self.gateway} link set cable up")

    def _relay(self, wrapper, *addresses):
        command = [*wrapper, sys.executable, SUPPORT / "relay.py", *addresses]
        relay = self._stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
        self._stack.callback(relay.kill)
        assert relay.stdout.readline() == b"ready\n"
        return relay


@pytest.mark.long
def test_a_job_outlives_a_cut_link_and_a_closed_lid_and_reports_once(new_service, own_model, tmp_path):
    job = "echo run >> runs; " + until_file("go", "touch ended; echo result of $(wc -l < runs) run")
    with new_service(daemon__offline_seconds=0.5, watchdog__lease_seconds=3) as desk, ExitStack() as stack:
        wire = Wire(stack, desk.url)
        desk.space = "private:member-1"
        stack.callback((laptop := Laptop(tmp_path / "home", desk)).close)
        (laptop.project / "job.sh").write_text(job)
        laptop.env |= {"SSL_CERT_FILE": wire.certificate, "CURL_CA_BUNDLE": wire.certificate, "no_proxy": GATEWAY}
        laptop.paste(laptop.invite("--url", wire.url, "--allow", "sh job.sh"), "ip", "netns", "exec", wire.away)
        moves = call("start", command="sh job.sh"), ".", lambda request: done(str([e["output"] for e in request.fresh]))
        own_model.script = team(play(*moves), onto(laptop.name))
        session = desk.session_of(laptop.say("task"))
        eventually((laptop.project / "runs").exists)

        wire.cut()
        notice = f"The machine {laptop.name} is offline, so {session} (task) waits until it is back."
        assert desk.hears() == [notice]
        laptop.process.send_signal(signal.SIGSTOP)
        (laptop.project / "go").touch()
        eventually((laptop.project / "ended").exists)
        laptop.process.send_signal(signal.SIGCONT)
        eventually(lambda: list(laptop.data.glob("journal/open/*.result")))
        assert desk.get(f"/v1/sessions/{session}")["state"] == "waiting"

        wire.mend()
        assert desk.hears(count=2, seconds=90) == [notice, "['result of 1 run\\n']"]
        desk.quiet()
        assert (len(desk.texts()), (laptop.project / "runs").read_text()) == (2, "run\n")


@pytest.mark.long
def test_a_machine_that_trusts_the_server_takes_its_owners_approval_from_chat(desk, model, laptop):
    laptop.data.mkdir()
    (laptop.data / "policy.toml").write_text(f"folders = [{json.dumps(str(laptop.project))}]\ntrust_server = true\n")
    laptop.paste(laptop.invite())
    model.script = team(run_and_report, onto(laptop.name))
    laptop.say("echo run >> runs; cat runs")
    assert desk.hears()[0].endswith(f"May I run this on {laptop.name}?\n\n```\necho run >> runs; cat runs\n```")
    (approval,) = desk.items("/v1/approvals")
    laptop.say(f"/approve {approval['id']}", sender="member-2")
    assert not (laptop.project / "runs").exists()
    laptop.say(f"/approve {approval['id']}")
    assert desk.hears(count=4)[3] == "run"
