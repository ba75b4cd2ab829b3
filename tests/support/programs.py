"""Real servers that tests start for themselves, on loopback."""

import glob
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import psycopg
import pytest
import redis

from tests.support.paths import ROOT
from tests.support.service import eventually


def missing(remedy):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(remedy)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Redis:
    def __init__(self):
        if not shutil.which("redis-server"):
            missing("Redis is not installed: apt install redis-server, or brew install redis")
        self._port = free_port()
        self.url = f"redis://127.0.0.1:{self._port}/0"
        self.client = redis.Redis(port=self._port, retry=None)
        self.start()

    def start(self):
        """It keeps nothing on disk, so a restart also empties it."""
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self._port), "--save", "", "--dir", "/"]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        eventually(self._answers)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False


class Postgres:
    def __init__(self):
        found = glob.glob("/usr/lib/postgresql/*/bin/initdb") or [shutil.which("initdb")]
        if not found[0]:
            missing("PostgreSQL is not installed: apt install postgresql, or brew install postgresql")
        self._bin = Path(max(found)).parent
        self._user = {"user": "postgres"} if os.geteuid() == 0 else {}  # it refuses to run as root
        self._folder = tempfile.mkdtemp(prefix="nightdesk-postgres-")
        if self._user:
            shutil.chown(self._folder, "postgres")
        init = [self._bin / "initdb", "-D", self._folder, "-U", "nightdesk", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run([*init, "--locale=C"], check=True, capture_output=True, cwd="/", **self._user)
        self._port = free_port()
        self.start()

    def start(self):
        command = [self._bin / "postgres", "-D", self._folder, "-p", str(self._port), "-h", "127.0.0.1", "-k", ""]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd="/", **self._user)
        eventually(self._answers)

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(30)

    @contextmanager
    def frozen(self):
        """Each connection has a process of its own. The first is stopped first, so that it starts no more."""
        self.process.send_signal(signal.SIGSTOP)
        everything = [first := psutil.Process(self.process.pid), *first.children()]
        try:
            _signal(everything, signal.SIGSTOP)
            yield
        finally:
            _signal([*first.children(), first], signal.SIGCONT)

    def remove(self):
        self.stop()
        shutil.rmtree(self._folder)

    def new_database(self):
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, database):
        return f"postgresql://nightdesk@127.0.0.1:{self._port}/{database}"

    def _answers(self):
        try:
            psycopg.connect(self._url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True


def _program(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or missing(
        f"apt install {name}, or brew install {name}"
    )


@contextmanager
def _listening(command, port, **options):
    def listens():
        assert process.poll() is None
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(command, cwd="/", **options) as process:
        try:
            eventually(listens)
            yield
        finally:
            process.kill()


@contextmanager
def haproxy(folder, port, router_ports):
    """Run HAProxy on the file that the manual gives, with only its addresses changed and no TLS."""
    ports = iter(router_ports)
    text = re.sub(r"bind :443 .*", f"bind 127.0.0.1:{port}", (ROOT / "deploy/haproxy.cfg").read_text())
    (folder / "haproxy.cfg").write_text(re.sub(r"10\.0\.0\.\d:7420", lambda _: f"127.0.0.1:{next(ports)}", text))
    with _listening([_program("haproxy"), "-db", "-f", folder / "haproxy.cfg"], port):
        yield


@contextmanager
def pgbouncer(url):
    """Run PgBouncer in transaction mode, with its defaults for all else, and yield its address for this database."""
    port, server = free_port(), urlsplit(url)
    with tempfile.TemporaryDirectory(prefix="nightdesk-pgbouncer-") as folder:
        Path(folder).chmod(0o755)
        Path(folder, "users").write_text(f'"{server.username}" "{(password := "made-up")}"\n')
        Path(folder, "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port}\n[pgbouncer]\npool_mode = transaction\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_file = {folder}/users\n"
        )
        user = {"user": "postgres"} if os.geteuid() == 0 else {}  # it refuses to run as root
        with _listening([_program("pgbouncer"), "--quiet", f"{folder}/pgbouncer.ini"], port, **user):
            yield f"postgresql://{server.username}:{password}@127.0.0.1:{port}{server.path}"
