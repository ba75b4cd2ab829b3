"""A project's services, with the real PostgreSQL and Redis of the machine or of an image."""

import contextlib
import hashlib
import io
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import websockets

from nightdesk import daemon
from nightdesk.daemon.protocol.frames import Release
from tests.daemon.environments.test_checkouts import prepare, told
from tests.daemon.machine import Machine, every_sandbox
from tests.support import launch
from tests.support.programs import missing

USER = 61235
SETTINGS = """
services = ["postgres", "redis"]
setup = '''createdb shop && psql -q shop -c "create table t as select 'seeded' as v" && redis-cli set k seeded'''
"""
ASK = "psql -At shop -c 'select v from t'; redis-cli get k"


def image_with_servers(engine):
    install = "apt-get update && apt-get install -y --no-install-recommends postgresql redis-server"
    recipe = f"FROM {engine.image}\nRUN {install}\n".encode()
    name = f"with-servers:{hashlib.sha256(recipe).hexdigest()[:12]}"
    if not engine.client.api.images(name):
        engine.client.images.build(fileobj=io.BytesIO(recipe), tag=name, network_mode="host", forcerm=True, timeout=600)
    return name


@pytest.mark.long
@pytest.mark.timeout(600)
@every_sandbox
def test_each_session_has_its_own_seeded_servers_which_come_back_with_the_sandbox(idle, settings):
    settings.write_text((f"image = '{image_with_servers(idle.engine)}'" if idle.engine else "") + SETTINGS)
    idle.start("--workspace", settings.parent)
    check_servers(idle)


@pytest.mark.long
@pytest.mark.skipif(os.geteuid() != 0, reason="the test above has an ordinary user")
def test_so_it_is_under_an_ordinary_users_daemon(monkeypatch):
    with tempfile.TemporaryDirectory() as name:  # that user can read neither pytest's folders nor root's Python
        folder = Path(name)
        shutil.copytree(daemon.__path__[0], folder / "nightdesk" / "daemon")
        shutil.copytree(websockets.__path__[0], folder / "websockets")
        (folder / "source").mkdir()
        (folder / "source" / ".nightdesk.toml").write_text(SETTINGS)
        subprocess.run(["chown", "-R", f"{USER}:{USER}", folder], check=True)
        monkeypatch.setattr(launch, "DAEMON", ["/usr/bin/python3", "-m", "nightdesk.daemon"])
        with contextlib.closing(Machine(folder, "bubblewrap")) as machine:
            under = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]
            env = {"PYTHONPATH": name, "HOME": name, "PATH": "/usr/bin:/bin"}
            machine.start("--workspace", folder / "source", under=under, env=env, cwd=folder)
            check_servers(machine)


def check_servers(idle):
    if not (idle.engine or (shutil.which("redis-server") and list(Path("/usr/lib/postgresql").glob("*/bin/initdb")))):
        missing("apt install postgresql redis-server")
    running = "postgres on 127.0.0.1:5432 (user postgres, no password), redis on 127.0.0.1:6379"
    for session in ("s1", "s2"):
        output = idle.ok(ASK, session)
        assert (running in output, output.endswith("]\nseeded\nseeded\n")) == (True, True), output
        idle.ok(f"psql shop -c \"update t set v = '{session}'\"; redis-cli set k {session}", session)
    idle.ok(Release())
    assert idle.ok(ASK).endswith("]\ns1\ns1\n")
    assert idle.do("kill -KILL -1", "s2").state != "timed_out"
    assert idle.ok("psql -At shop -c 'select v from t'; redis-cli ping", "s2").endswith("]\ns2\nPONG\n")
    for session in ("s1", "s2"):
        idle.ok(Release(), session)


def test_a_service_of_the_projects_own_is_waited_for_and_a_failure_is_told(machine):
    text = """
    variables.GREETING = "hello"
    [services.files]
    command = "sleep 0.2; echo $GREETING > index.html; exec python3 -m http.server $PORT -b 127.0.0.1"
    port = 8123
    [services.search]
    command = "echo no such index >&2; exit 7"
    port = 7700
    """
    said = told(machine, prepare(text))
    assert "Running: files on 127.0.0.1:8123." in said
    assert said.endswith("search did not start. See ~/.services/search.log.]\nIt exited with code 7.\nno such index")
    assert machine.ok("curl -s 127.0.0.1:8123") == "hello\n"
    other = prepare("[services.web]\ncommand = 'true'\nport = 8123", "repos/b", project="acme/b")
    assert "an earlier one has its name or port" in told(machine, other)


@pytest.mark.parametrize("kind", ["docker", "host"])
def test_the_worker_is_told_why_a_built_in_service_is_missing(machine):
    cause = {"docker": "PostgreSQL's server is not installed here", "host": "this machine has no sandbox"}
    assert cause[machine.kind] in told(machine, prepare("services = ['postgres']"))


def test_what_only_a_server_has_printed_is_told_again_since_nobody_reads_its_output(idle, settings):
    settings.write_text('setup = "echo broken; exit 3"')
    idle.start("--workspace", settings.parent)
    idle.until_printed(idle.submit("echo serving; sleep 600"), "serving")
    assert "failed with exit code 3" in idle.ok("true")
    assert idle.ok("true") == ""
