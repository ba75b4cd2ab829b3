import socket
from contextlib import closing

import pytest

from nightdesk.daemon.protocol.frames import REFUSED, Refused
from tests.daemon.machine import Machine, eventually, linux_only
from tests.support.programs import free_port


@pytest.fixture
def kind():
    return "host"


def last_line(machine, process):
    assert process.wait() == 1
    process.stdin.close()
    (line,) = machine.errors.read_text().splitlines()
    return line


def test_a_wrong_token_ends_the_daemon(idle):
    assert "HTTP 401" in last_line(idle, idle.launch(env={"NIGHTDESK_DAEMON__POOL_TOKEN": "wrong"}))


def test_a_refusal_ends_the_daemon_with_its_reason(idle):
    idle.greeting = Refused("Update this machine.")
    assert "Update this machine." in last_line(idle, idle.launch())


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["--url", "localhost"], "--url"), (["--workspace", "absent"], "not a folder")]
)
def test_a_bad_argument_gets_one_line(idle, arguments, cause):
    assert cause in last_line(idle, idle.launch(*arguments))


@pytest.fixture
def other(tmp_path):
    """A second router."""
    with closing(Machine(tmp_path / "other", "host")) as router:
        yield router


def test_a_result_goes_to_the_next_address_when_a_router_leaves(idle, other):
    idle.start("--url", f"http://127.0.0.1:{free_port()}, {other.url}/")
    job = idle.submit("touch begun; until [ -e go ]; do sleep 0.1; done; echo fine")
    eventually((idle.workspace() / "begun").exists)
    idle.socket.close()
    assert job.job in other.hello().sessions["s1"]
    (idle.workspace() / "go").touch()
    assert other.result(job).output == "fine\n"
    assert idle.errors.read_text() == ""


@pytest.mark.long
def test_an_address_that_never_answers_is_passed_over(idle):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        idle.url = f"http://127.0.0.1:{silent.getsockname()[1]},{idle.url}"
        idle.start()
        assert idle.ok("echo fine") == "fine\n"


def test_a_refusal_ends_the_daemon_only_once_every_router_has_given_one(idle, other):
    idle.greeting = Refused("Update this machine.")
    idle.start("--url", other.url)
    other.hello()
    assert other.ok("echo fine") == "fine\n"
    assert "Update this machine." in idle.errors.read_text()
    other.greeting = idle.greeting
    other.socket.close()
    assert idle.process.wait(30) == 1
    idle.process.stdin.close()


@pytest.mark.long
def test_a_daemon_that_is_told_to_stop_leaves_no_command_half_started(idle, tmp_path):
    """Its disk is slow, so the signal comes between a command's entry in the journal and its start."""
    (tmp_path / "sitecustomize.py").write_text("import os, time\nos.fsync = lambda _: time.sleep(1)\n")
    idle.start(env={"PYTHONPATH": str(tmp_path)})
    job = idle.submit("echo ran >> runs; cat runs")
    eventually((idle.data / "journal" / "open" / f"{job.job}.start").exists)
    idle.process.terminate()
    assert idle.process.wait(30) == 0
    idle.kill()
    idle.start()
    idle.send(job)
    assert ((result := idle.result(job)).state, result.output) == ("exited", "ran\n")


def test_every_address_must_be_encrypted(idle):
    assert "not encrypted" in last_line(idle, idle.launch("--url", "http://nightdesk.invalid"))


def test_a_second_daemon_on_one_folder_gives_way(machine):
    assert "Another daemon" in last_line(machine, machine.launch())
    assert machine.ok("echo fine") == "fine\n"


def test_proxy_settings_and_malformed_frames_do_not_disturb_it(idle):
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "ws_proxy"), idle.url) | {"no_proxy": ""}
    hello = idle.start("--name", "laptop", env=proxies)
    assert (hello.name, hello.sandbox, hello.problem) == ("laptop", "host", None)
    idle.socket.send('{"type": "run", "job": "../x"}')
    assert idle.ok("echo fine") == "fine\n"
    assert "run.job" in idle.errors.read_text()


def test_public_work_is_refused_on_the_host(machine):
    assert "needs a sandbox" in machine.fails("echo ran", REFUSED, public=True)
    assert not machine.workspace().exists()


@linux_only
@pytest.mark.parametrize("installed", [False, True])
def test_with_no_working_sandbox_jobs_get_the_remedy(idle, tmp_path, installed):
    if installed:
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'setting up uid map: Permission denied' >&2; exit 1\n")
        (tmp_path / "bwrap").chmod(0o755)
    hello = idle.start("--sandbox", "auto", env={"PATH": str(tmp_path)})
    assert hello.sandbox is None
    assert "set DOCKER_HOST" in hello.problem
    assert ("AppArmor" if installed else "install bubblewrap") in hello.problem
    assert idle.fails("echo ran", REFUSED) == hello.problem
