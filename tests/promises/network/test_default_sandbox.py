"""A Worker installs a project's dependencies and runs its tests, in the sandbox that `auto` picks."""

import functools
import http.server
import socket
import threading
import zipfile
from importlib.metadata import distribution

import pytest

from nightdesk.bench.model import call
from tests.support.engine import docker_engine  # noqa: F401 (a fixture)
from tests.support.scripts import finish_with_output, team

HOST = "127.0.0.2"  # on this machine's loopback, but not a name that a sandbox takes for its own

TEST = """
import unittest
from sortedcontainers import SortedList

class Orders(unittest.TestCase):
    def test_stay_sorted(self):
        self.assertEqual(list(SortedList([3, 1, 2])), [1, 2, 3])
"""


@pytest.fixture
def index(tmp_path):
    """Serves a real package, packed again from the copy that is installed here."""
    package = distribution("sortedcontainers")
    (site := tmp_path / "site").mkdir()
    with zipfile.ZipFile(site / f"sortedcontainers-{package.version}-py2.py3-none-any.whl", "w") as wheel:
        for path in (path for path in package.files if path.suffix != ".pyc"):
            wheel.write(path.locate(), path)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer((HOST, 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"{HOST}:{server.server_port}"
        server.shutdown()


def test_dependencies_install_and_this_machines_ports_stay_shut(new_service, own_model, tmp_path, docker_engine, index):  # noqa: F811
    (project := tmp_path / "project").mkdir()
    (project / "requirements.txt").write_text(
        f"--no-index\n-f http://{index}/\n--trusted-host {HOST}\nsortedcontainers\n"
    )
    (project / "test_orders.py").write_text(TEST)
    own_model.script = team(lambda r: finish_with_output(r) if r.step else call("start", command=r.brief))
    service = new_service("--workspace", project, sandbox__kind=None)
    service.env |= {"DOCKER_HOST": docker_engine.host, "PIP_INDEX_URL": f"http://{index}/simple"}
    with service as desk, socket.create_server(("127.0.0.1", 0)) as shut:
        assert desk.items("/v1/machines")[0]["sandbox"] == "docker"
        desk.say(
            "! python3 -m unittest 2>/dev/null && pip install -qr requirements.txt && python3 -m unittest", "install"
        )
        assert desk.hears("install", seconds=90)[0].endswith("OK")

        url = f"http://127.0.0.1:{shut.getsockname()[1]}/"
        desk.say(
            f"curl -s {url}; echo direct $?; curl -s --noproxy '' -o /dev/null -w 'proxy %{{http_code}}' {url}", "pry"
        )
        [told] = desk.hears("pry")
        assert told.startswith("direct 7\nproxy 403\n[Nightdesk sandbox: 127.0.0.1:")
        assert not desk.items("/v1/approvals")
        shut.setblocking(False)
        with pytest.raises(BlockingIOError):
            shut.accept()
