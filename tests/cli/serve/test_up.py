"""`nightdesk up`: starting and stopping, with no model, and with no sandbox."""

import os
import signal
import socket
import stat
from pathlib import Path

import pytest

from nightdesk.bench.model import call
from nightdesk.daemon.network import index_tools
from tests.cli.command import complaint, nightdesk, on_terminal
from tests.support.scripts import done, play, team
from tests.support.service import Service, eventually, on_model

OFFER = "Run commands directly on this machine anyway?"
WARNING = "the model's commands run as you"


@pytest.fixture
def no_sandbox(tmp_path):
    """Variables under which neither bubblewrap nor Docker is at hand. Nor are package tools, which are slow."""
    (programs := tmp_path / "bin").mkdir()
    found = {path.name: path for folder in os.defpath.split(":") for path in Path(folder).iterdir()}
    for name in found.keys() - {"bwrap", *index_tools.PROGRAMS}:
        (programs / name).symlink_to(found[name])
    return {"PATH": str(programs), "DOCKER_HOST": f"unix://{tmp_path}/none"}


def test_without_a_model_requests_are_kept_and_answered_after_a_restart_with_one(tmp_path, own_model, sandbox_kind):
    with Service(tmp_path / "data", sandbox__kind=sandbox_kind).start(ready=False) as desk:
        said = desk.run("say", "echo at last", "--thread", "main")
        assert (said.returncode, said.stdout) == (1, "")
        assert "The request is kept" in said.stderr
        for told in (desk.log, said.stderr, desk.run("status").stdout):
            assert "No model is set. Export one of ANTHROPIC_API_KEY" in told
        assert [trigger["state"] for trigger in desk.items("/v1/triggers")] == ["pending"]
        assert desk.texts() == []

        assert desk.stop() == 0
        desk.settings |= on_model(own_model)
        assert desk.start().hears() == ["at last"]


def test_a_busy_port_gives_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        line = complaint(nightdesk("up", "--data", tmp_path, "--port", port))
    assert f"port {port}: Address already in use" in line


def test_a_second_instance_gives_one_line_and_leaves_the_first_reachable(desk):
    assert f"already running on {desk.data} at {desk.url}" in complaint(desk.run("up", "--port", 0))
    assert desk.run("status").returncode == 0


def test_a_new_data_folder_is_private_and_ctrl_c_exits_cleanly_under_an_open_stream(tmp_path, sandbox_kind):
    service = Service(tmp_path / "data", cold=True, sandbox__kind=sandbox_kind)
    service.data.rmdir()
    with service.start(ready=False) as desk:
        for path in (desk.data, desk.data / "api_token", desk.data / "nightdesk.db"):
            assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
        assert desk.token not in desk.log

        with desk.http.stream("GET", "/v1/events") as stream:
            desk.say("hello")
            lines = stream.iter_lines()
            assert "event: trigger" in lines
            desk.process.send_signal(signal.SIGINT)
            assert desk.process.wait(30) == 0
        assert "No service is running" in complaint(desk.run("status"))


def test_with_no_sandbox_commands_are_refused_with_the_remedy(new_service, own_model, no_sandbox, tmp_path):
    own_model.script = team(play(call("bash", command=f"touch {tmp_path}/ran"), lambda r: done(r.results[0])))
    service = new_service(sandbox__kind=None)
    service.env = no_sandbox
    with service as desk:
        said = desk.run("say", "make a file")
        for told in (desk.log, said.stderr, said.stdout):
            assert "No sandbox is available" in told
            assert "bubblewrap" in told
        assert OFFER not in desk.log
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("answer", "notice", "sandbox"), [("y", WARNING, "host"), ("", "Commands will be refused", None)], ids=["yes", "no"]
)
def test_a_terminal_is_offered_host_once_with_a_warning(tmp_path, no_sandbox, answer, notice, sandbox):
    service = Service(tmp_path / "data")
    up = ("up", "--data", service.data, "--port", 0)
    with on_terminal(*up, env=no_sandbox) as first:
        first.shows(OFFER)
        assert WARNING in first.screen
        first.type(answer + "\n")
        first.shows(f"To be asked again, delete {service.data / 'host_sandbox'}")

    with on_terminal(*up, env=no_sandbox) as second:
        second.shows("Nightdesk is listening")
        assert OFFER not in second.screen
        assert notice in second.screen
        service.connect((service.data / "address").read_text().strip(), ready=False)
        assert eventually(lambda: service.items("/v1/machines"))[0]["sandbox"] == sandbox
    service.close()
