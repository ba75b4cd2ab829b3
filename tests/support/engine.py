"""A private Docker engine, shared by all test processes of this user. The last to leave stops it.

Its images stay in ~/.cache/nightdesk/engine, since making them takes minutes. No image is pulled: the
default image's base is made by debootstrap, and the daemon's own code builds daemon/scripts/Dockerfile on it.
"""

import contextlib
import fcntl
import hashlib
import os
import re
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

from nightdesk.daemon.sandboxes.docker import images
from nightdesk.daemon.system import script
from tests.support.programs import missing
from tests.support.service import eventually

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nightdesk" / "engine"
RUN = Path("/run") / f"nightdesk-{hashlib.sha256(bytes(CACHE)).hexdigest()[:8]}"  # sockets need short paths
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


@pytest.fixture(scope="session")
def docker_engine():
    with engine() as running:
        yield running


@contextlib.contextmanager
def engine():
    if sys.platform != "linux" or os.geteuid() != 0:
        missing("The Docker tests start an engine of their own: run them as root on Linux")
    if not (shutil.which("dockerd") and shutil.which("debootstrap")):
        missing("The Docker tests need an engine and a base image: apt install docker.io debootstrap")
    CACHE.mkdir(parents=True, exist_ok=True)
    host = f"unix://{RUN}/docker.sock"
    with (CACHE / "users").open("w") as users:
        try:
            with _no_time_limit(), _turn():
                fcntl.flock(users, fcntl.LOCK_SH)
                if not _process():
                    _start(host)
                client = eventually(lambda: _connect(host))
                if not client.api.images(BASE):
                    _import_base(client)
                images.obtain(client.api, images.default_name())
            with contextlib.closing(client):
                yield Engine(host, images.default_name(), client)
        finally:
            with _turn(), contextlib.suppress(BlockingIOError):
                fcntl.flock(users, fcntl.LOCK_UN)
                fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _stop()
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
    with (CACHE / "log").open("w") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    (RUN / "pid").write_text(str(process.pid))
    eventually(lambda: _process() or process.poll() is not None)  # Linux shows its arguments a moment after exec


def _process():
    """Process ids are reused, so it must still have our folder as an argument."""
    with contextlib.suppress(FileNotFoundError, psutil.Error):
        process = psutil.Process(int((RUN / "pid").read_text()))
        return process if str(RUN / "exec") in process.cmdline() else None
    return None


def _connect(host):
    try:
        return docker.DockerClient(host, timeout=300)
    except docker.errors.DockerException:
        if not _process():
            missing(f"The Docker engine did not start: {(CACHE / 'log').read_text()[-1000:]}")
        return None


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
