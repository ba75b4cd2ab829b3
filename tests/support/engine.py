"""Private Docker and Podman engines, shared by all test processes of this user. The last to leave stops them.

Their images stay in ~/.cache/nightdesk/engine, since making them takes minutes. No image is pulled: the
default image's base is made by debootstrap, and the daemon's own code builds daemon/scripts/Dockerfile on it.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import docker
import psutil
import pytest

from nightdesk.daemon.isolation import SYSTEM_PATH
from nightdesk.daemon.sandboxes.docker import images
from nightdesk.daemon.system import script
from tests.support.programs import missing
from tests.support.service import eventually

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nightdesk" / "engine"
RUN = Path("/run") / f"nightdesk-{hashlib.sha256(bytes(CACHE)).hexdigest()[:8]}"  # sockets need short paths
PODMAN_RUN, PODMAN_USER = RUN.with_name(f"{RUN.name}-podman"), 61236
BASE = re.search(r"ARG BASE=(\S+)", script("Dockerfile"))[1]
GROUP = 61234  # no account has it, so only a test's own processes can use the socket
BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


@dataclass(frozen=True)
class Engine:
    host: str  # for DOCKER_HOST
    image: str  # the default image, already built
    client: docker.DockerClient

    def containers(self, data):
        """Those of the daemon with this data folder, dead or alive."""
        return self.client.api.containers(all=True, filters={"label": f"nightdesk.data={data}"})

    def running(self, data, word):
        """The descriptions of those that are running with `word` in their command. Podman's list does not give that."""
        found = []
        for container in self.containers(data):
            with contextlib.suppress(OSError):  # it has just gone
                found.append(self.client.api.inspect_container(container))
        return [each for each in found if each["State"]["Running"] and word in str(each["Config"]["Entrypoint"])]

    def volumes(self, data):
        return self.client.api.volumes(filters={"label": f"nightdesk.data={data}"})["Volumes"] or []

    def contents(self, data):
        """Where this process finds what is in a daemon's volume."""
        (volume,) = self.volumes(data)
        return Path(volume["Mountpoint"].replace(str(PODMAN_RUN / "home"), str(CACHE / "podman")))


@pytest.fixture(scope="session")
def docker_engine():
    with engine() as running:
        yield running


@pytest.fixture(scope="session")
def podman_engine(docker_engine):
    """Podman, run by an ordinary user to whom /tmp looks empty. Its images are copies of Docker's."""
    if not all(map(shutil.which, ("podman", "newuidmap", "runc"))):
        missing("The Podman tests need an engine: apt install podman uidmap runc")
    with _shared("podman-users", _stop_podman):
        with _no_time_limit(), _turn():
            if not _process(PODMAN_RUN):
                _start_podman()
            client = eventually(lambda: _connect(PODMAN_RUN))
            for name in (BASE, docker_engine.image):
                if not any(tag.endswith(name) for image in client.api.images() for tag in image["RepoTags"] or ()):
                    list(client.api.load_image(docker_engine.client.api.get_image(name)))
        with contextlib.closing(client):
            yield Engine(_host(PODMAN_RUN), docker_engine.image, client)


@contextlib.contextmanager
def engine():
    if sys.platform != "linux" or os.geteuid() != 0:
        missing("The Docker tests start an engine of their own: run them as root on Linux")
    if not (shutil.which("dockerd") and shutil.which("debootstrap")):
        missing("The Docker tests need an engine and a base image: apt install docker.io debootstrap")
    with _shared("users", _stop):
        with _no_time_limit(), _turn():
            if not _process():
                _start(_host(RUN))
            client = eventually(lambda: _connect(RUN))
            if not client.api.images(BASE):
                _import_base(client)
            images.obtain(client.api, images.default_name())
        with contextlib.closing(client):
            yield Engine(_host(RUN), images.default_name(), client)


@contextlib.contextmanager
def _shared(name, stop):
    """Counts this process among an engine's users, and stops the engine if it is the last to leave."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / name).open("w") as users:
        try:
            with _no_time_limit(), _turn():
                fcntl.flock(users, fcntl.LOCK_SH)
            yield
        finally:
            with _turn(), contextlib.suppress(BlockingIOError):
                fcntl.flock(users, fcntl.LOCK_UN)
                fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stop()
                fcntl.flock(users, fcntl.LOCK_UN)


@contextlib.contextmanager
def _turn():
    with (CACHE / "turn").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _no_time_limit():
    """Pauses pytest-timeout's alarm, which allows less than a first build takes."""
    left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, left)


def _start(host):
    RUN.mkdir(exist_ok=True)
    (RUN / "daemon.json").write_text("{}")
    command = ["dockerd", "--host", host, "--group", str(GROUP), "--config-file", RUN / "daemon.json"]
    command += ["--data-root", CACHE / "data", "--exec-root", RUN / "exec", "--pidfile", RUN / "dockerd.pid"]
    command += ["--containerd-namespace", RUN.name, "--iptables=false", "--ip-forward=false", "--ip-masq=false"]
    if not Path("/sys/class/net/docker0").exists():  # this option would delete another engine's bridge
        command.append("--bridge=none")
    _launch(RUN, command)


def _start_podman():
    """Its user's account exists only in its own mount namespace, so the machine's accounts stay as they are."""
    run, user = PODMAN_RUN, PODMAN_USER
    shutil.rmtree(run, ignore_errors=True)
    for folder in (run, run / "home", CACHE / "podman"):
        folder.mkdir(exist_ok=True)
        os.chown(folder, user, user)
    (run / "passwd").write_text(f"root:x:0:0::/root:/bin/sh\npodman:x:{user}:{user}::{run}/home:/bin/sh\n")
    for name in ("subuid", "subgid"):
        (run / name).write_text("podman:500000:65536\n")
        Path("/etc", name).touch()
    (run / "containers.conf").write_text('[engine]\nruntime="runc"\ncgroup_manager="cgroupfs"\nevents_logger="file"')
    (run / "storage.conf").write_text('[storage]\ndriver="overlay"')
    script = f"""mount --bind {shlex.quote(str(CACHE / "podman"))} {run}/home
        mount -t tmpfs tmpfs /tmp
        for name in passwd subuid subgid; do mount --bind {run}/$name /etc/$name; done
        exec setpriv --reuid={user} --regid={user} --clear-groups env -i PATH={SYSTEM_PATH} HOME={run}/home \\
            XDG_RUNTIME_DIR={run} CONTAINERS_CONF={run}/containers.conf CONTAINERS_STORAGE_CONF={run}/storage.conf \\
            ftp_proxy=http://member-1:hunter2@proxy "$@"
    """
    _launch(run, ["unshare", "--mount", "sh", "-ec", script, "sh", "podman", "system", "service", "-t0", _host(run)])


def _launch(run, command):
    with (CACHE / f"{run.name}.log").open("w") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(command, cwd="/", start_new_session=True, **streams)
    (run / "pid").write_text(str(process.pid))
    eventually(lambda: _process(run) or process.poll() is not None)  # Linux shows its arguments a moment after exec


def _host(run):
    return f"unix://{run}/docker.sock"


def _process(run=RUN):
    """Process ids are reused, so it must still have our socket as an argument."""
    with contextlib.suppress(FileNotFoundError, psutil.Error):
        process = psutil.Process(int((run / "pid").read_text()))
        return process if _host(run) in process.cmdline() else None
    return None


def _connect(run):
    try:
        return docker.DockerClient(_host(run), timeout=300)
    except docker.errors.DockerException:
        if not _process(run):
            missing(f"The engine did not start: {(CACHE / f'{run.name}.log').read_text()[-1000:]}")
        return None


def _stop_podman():
    if process := _process(PODMAN_RUN):
        keeper = psutil.Process(int((PODMAN_RUN / "libpod/tmp/pause.pid").read_text()))  # of its namespaces
        for each in (*process.children(), process, keeper):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.terminate()
        eventually(lambda: not _process(PODMAN_RUN))
        shutil.rmtree(PODMAN_RUN, ignore_errors=True)


def _stop():
    if process := _process():
        process.terminate()
        eventually(lambda: not _process())
        subprocess.run(["umount", RUN / "exec" / "netns" / "default"], capture_output=True)  # a build leaves it
        shutil.rmtree(RUN, ignore_errors=True)


def _import_base(client):
    """The base trusts what this machine trusts, in case packages come through a proxy with its own CA."""
    repository, tag = BASE.split(":")
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        root, archive = Path(folder, "root"), f"{folder}/root.tar"
        # In a mount namespace of its own, an interrupted debootstrap leaves no /proc mounted in the cache.
        bootstrap = ["unshare", "--mount", "debootstrap", "--variant=minbase", tag.removesuffix("-slim"), root]
        done = subprocess.run(bootstrap, capture_output=True, text=True, timeout=900)
        if done.returncode:
            missing(f"debootstrap could not make a base image: {(done.stdout + done.stderr)[-1000:]}")
        if Path(own := "/usr/local/share/ca-certificates").is_dir():
            shutil.copytree(own, root / own[1:], dirs_exist_ok=True)
        (root / "etc/dpkg/dpkg.cfg.d/quick").write_text("force-unsafe-io\npath-exclude /usr/share/doc/*\n")
        subprocess.run(["tar", "-C", root, "--exclude=*.deb", "-cf", archive, "."], check=True)
        changes = [f"ENV {name}={BUNDLE}" for name in ("PIP_CERT", "NODE_EXTRA_CA_CERTS")]
        client.api.import_image_from_file(archive, repository, tag, changes=changes)
