"""What only the Docker sandbox does. The other files here run their tests in it too."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from nightdesk.daemon.isolation import Exposure, RefusedError
from nightdesk.daemon.protocol.frames import REFUSED, Edit, Release
from nightdesk.daemon.sandboxes.docker import images as docker_images
from nightdesk.daemon.sandboxes.docker.sandbox import Docker
from tests.daemon.machine import eventually
from tests.support.engine import BASE, GROUP
from tests.support.programs import free_port

# It may read everything, only because the tests' Python and folders are root's.
READER = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
ORDINARY_USER = ["setpriv", "--reuid=61235", "--regid=61235", f"--groups={GROUP}", *READER]

pytestmark = pytest.mark.long


@pytest.fixture
def kind():
    return "docker"


@pytest.fixture
def website():
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def own_image(docker_engine):
    """It has no Python or git, and settings that would each break a session if they were heeded."""
    api, name = docker_engine.client.api, f"project:{secrets.token_hex(4)}"
    container = api.create_container(BASE, "true")
    changes = ["ENV PATH=/opt/tool/bin:/usr/bin TOOL=1", 'ENTRYPOINT ["false"]', "USER root", "WORKDIR /root"]
    api.commit(container, *name.split(":"), changes=changes)
    api.remove_container(container)
    yield name
    with contextlib.suppress(OSError):
        api.remove_image(name, force=True)


def test_auto_prefers_a_container_that_is_confined_and_goes_at_release(idle):
    assert idle.start("--sandbox", "auto").sandbox == "docker"
    assert idle.ok("id -u; id -g; grep NoNewPrivs /proc/self/status") == "65532\n65532\nNoNewPrivs:\t1\n"
    idle.ok("git --version && node -e 1 && echo 'int main() {}' | cc -xc - && ./a.out && python -c 'import ensurepip'")
    (container,) = (found for found in idle.containers() if "supervisor.sh" in found["Command"])
    settings = idle.engine.client.api.inspect_container(container)["HostConfig"]
    assert (settings["NetworkMode"], settings["LogConfig"]["Type"]) == ("none", "none")
    idle.ok(Release())
    assert not idle.supervisors()
    eventually(lambda: not idle.engine.containers(idle.data))


def test_the_built_in_image_gets_its_proxy_without_a_second_container(idle, website):
    began, sessions = int(time.time()), ("s1", "s2", "s3")
    idle.start("--allow-private", website)
    for session in sessions:
        idle.ok(f"curl -fsS --noproxy '' http://{website}/ && test ! -e /run/session/handover/socket", session)
    ours = {"event": "create", "label": f"nightdesk.data={idle.data}"}
    created = list(idle.engine.client.api.events(began, int(time.time()) + 1, ours, decode=True))
    assert len(created) - len(sessions) in (0, 1)  # one may have listed the machine's programs


def test_memory_processes_and_cpus_are_limited(idle):
    idle.start("--memory-mb", "100", "--processes", "40", "--cpus", "9999", "--network", "none")
    assert idle.do("python3 -c 'b\"x\" * 300 * 2**20'").signal == signal.SIGKILL
    threads = "import threading as t, time\nfor _ in range({}): t.Thread(target=time.sleep, args=[9], daemon=1).start()"
    idle.ok(f"python3 -c '{threads.format(10)}'")
    assert "can't start new thread" in idle.fails(f"python3 -c '{threads.format(60)}'")
    quota = idle.ok("cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us 2>/dev/null; true").split()[0]
    assert int(quota) == idle.engine.client.api.info()["NCPU"] * 100_000


def test_an_ordinary_users_daemon_serves_its_proxy_in_an_image_without_python(idle, website, own_image):
    idle.data.mkdir()
    os.chown(idle.data, 61235, 61235)
    options = "--image", own_image, "--allow-private", website
    request = f"printf 'GET http://{website}/ HTTP/1.1\\r\\nHost: {website}\\r\\n\\r\\n' >&3"
    fetch = f"exec 3<>/dev/tcp/127.0.0.1/${{http_proxy##*:}}; {request}; head -1 <&3"
    idle.start(*options, under=ORDINARY_USER)
    assert idle.ok("id -u; command -v python3; touch /tmp/same; sleep 100 &") == "61235\n"
    assert " 200 " in idle.ok(fetch)
    idle.kill()
    idle.start(*options, under=ORDINARY_USER)
    assert " 200 " in idle.ok(f"test -e /tmp/same && {{ {fetch}; }}")


def test_a_workspace_names_its_own_image_and_a_failed_pull_says_why(idle, tmp_path, own_image):
    (source := tmp_path / "source").mkdir()
    (source / ".nightdesk.toml").write_text(f"image = '{own_image}'")
    absent = f"127.0.0.1:{free_port()}/absent:1"
    idle.start("--workspace", source, "--image", absent, "--network", "none")
    assert idle.ok("whoami; pwd; echo $TOOL ${PATH%%:*}") == "worker\n/workspace\n1 /opt/tool/bin\n"
    refusal = idle.fails("true", REFUSED, session="outside", public=True)
    assert f"{absent} could not be pulled" in refusal
    assert "connection refused" in refusal


def test_an_image_without_a_shell_fails_the_job_and_leaves_nothing(idle):
    api, name = idle.engine.client.api, f"empty:{secrets.token_hex(4)}"
    api.import_image_from_data(bytes(10240), *name.split(":"))
    idle.start("--image", name)
    assert "/bin/sh" in idle.fails("true", REFUSED)
    assert not idle.containers()
    eventually(lambda: not idle.engine.containers(idle.data))  # nor does the survey, which fails in the same way
    api.remove_image(name)


def test_an_image_is_built_once_for_all_who_ask_and_a_failure_gives_its_cause(docker_engine, monkeypatch):
    api, builds = docker_engine.client.api, []
    build, recipe = api.build, f"FROM {BASE}\nRUN sleep 1; echo no such $((6 * 7)); exit 9\n"
    monkeypatch.setattr(docker_images, "script", lambda name: recipe)
    monkeypatch.setattr(api, "build", lambda **options: builds.append(options["tag"]) or build(**options))
    with pytest.raises(RefusedError, match=r"(?s)could not be built.*no such 42"):
        docker_images.obtain(api, docker_images.default_name())
    recipe = f"FROM {BASE}\nRUN echo {secrets.token_hex(4)}\n"
    with ThreadPoolExecutor(100) as pool:
        images = set(pool.map(lambda _: docker_images.obtain(api, docker_images.default_name())["Id"], range(100)))
    api.remove_image(docker_images.default_name())
    assert len(images) == 1
    assert len(builds) == len(set(builds)) == 2


def test_a_starting_daemon_collects_its_own_orphans_only(idle, tmp_path):
    api = idle.engine.client.api

    def container(data):
        return api.create_container(BASE, "sleep 100", labels={"nightdesk.data": str(data)}, network_disabled=True)

    idle.start("--network", "none")
    idle.ok("touch /tmp/same; sleep 100 &")
    idle.kill()
    eventually(lambda: len(idle.containers()) == 1)  # the network's helper removes itself
    (kept,) = idle.containers()
    container(idle.data)
    api.start(container(idle.data))
    foreign = container(tmp_path / "data-of-another")
    idle.start("--network", "none")
    eventually(lambda: [found["Id"] for found in idle.containers()] == [kept["Id"]])  # a helper may come and go
    idle.ok("test -e /tmp/same")
    assert idle.engine.containers(tmp_path / "data-of-another")
    api.remove_container(foreign)


def test_a_session_moves_between_kinds_whatever_the_umask(idle):
    for kind in ("docker", "bubblewrap", "docker"):
        idle.start("--sandbox", kind, "--network", "none", umask=0o077)
        idle.ok("mkdir -p folder; echo old >> folder/file; echo >> ~/file")
        idle.ok(Edit("folder/file", "old", kind))
        idle.kill()
    assert (idle.workspace() / "folder/file").read_text() == "docker\nbubblewrap\ndocker\n"


def test_allowed_folders_are_writable_and_what_is_hidden_stays_covered(idle, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", idle.engine.host)
    folder, engine_socket = tmp_path / "allowed", Path(idle.engine.host.removeprefix("unix://"))
    subprocess.run(f"mkdir -p {folder}/a/keys; cd {folder}; echo hunter2 | tee a/keys/key token", shell=True)
    subprocess.run(["chmod", "-R", "a+rwX", folder])
    hidden = folder / "a" / "keys", folder / "token", folder / "absent"
    docker = Docker(Exposure(mounts=(engine_socket.parent,), hidden=hidden, folders=(folder,)))
    root = idle.data / "sessions" / "s1"
    for name in ("copy/workspace", "copy/base", "home", "spool", "control"):
        (root / name).mkdir(parents=True)
    os.mkfifo(root / "control" / "replies")
    (root / "control" / "supervisor.sh").write_text(f"""exec 4<>"$3/replies"; cd {folder}
        {{ cat a/keys/key token; mv a b; mv token moved; touch absent/new a/keys/new; }} >seen 2>/dev/null
        test -S {engine_socket} && echo engine >>seen; test -e {engine_socket.parent}/pid && touch a/new
        echo ready; sleep 100""")
    docker.end(docker.start(root, "1"), "1")
    assert (folder / "seen").read_text() == ""
    found = sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
    assert found == ["a", "a/keys", "a/keys/key", "a/new", "absent", "seen", "token"]


@pytest.mark.parametrize("installed", [True, False])
def test_the_sdk_is_not_loaded_without_an_engine_nor_needed(tmp_path, installed):
    if not installed:
        (tmp_path / "socket").touch()
    program = "import sys; from nightdesk.daemon.sandboxes import sandbox_kinds as sandbox; "
    program += "" if installed else "sys.modules['docker'] = None; "
    program += "print(sandbox.problem('docker'), sys.modules.get('docker'))"
    environment = os.environ | {"DOCKER_HOST": f"unix://{tmp_path}/socket"}
    said = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert said.endswith(". None\n")
    assert ("no engine" if installed else "pip install docker") in said
