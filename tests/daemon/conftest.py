import functools
import os
import random

import pytest

from nightdesk.daemon.sandboxes import sandbox_kinds
from tests.daemon.machine import Machine, eventually, running
from tests.support.engine import docker_engine, podman_engine  # noqa: F401 (fixtures)

problem = functools.cache(sandbox_kinds.problem)


@pytest.fixture(params=["bubblewrap", pytest.param("host", marks=pytest.mark.long)])
def kind(request):
    return request.param


@pytest.fixture
def idle(request, tmp_path, kind):
    """A machine whose daemon has not been started."""
    engine = request.getfixturevalue(f"{kind}_engine") if kind in ("docker", "podman") else None
    if not engine and (remedy := problem(kind)):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(remedy)
    machine = Machine(tmp_path, "docker" if engine else kind, engine)
    yield machine
    machine.close()
    assert "Traceback" not in (machine.errors.read_text() if machine.errors.exists() else "")


@pytest.fixture
def machine(idle):
    idle.start()
    return idle


@pytest.fixture
def nap():
    """Makes durations for `sleep` that identify its process."""
    return lambda: f"120.{random.SystemRandom().randrange(10**12):012}"


@pytest.fixture(scope="session", autouse=True)
def no_sandbox_outlives_the_tests(tmp_path_factory):
    yield
    folders = [folder / "data" / "sessions" for folder in tmp_path_factory.getbasetemp().iterdir()]
    eventually(lambda: not any(str(f) in " ".join(p.info["cmdline"]) for p in running("sessions") for f in folders))
