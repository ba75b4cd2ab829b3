import secrets
import shutil
import signal
from contextlib import contextmanager
from functools import partial

import pytest
from hypothesis import settings

from nightdesk.bench.model import ScriptedModel, pass_nothing
from nightdesk.daemon.sandboxes import sandbox_kinds
from nightdesk.shared.base.imports import uncollected
from tests.support import programs
from tests.support.cluster import Cluster
from tests.support.scripts import run_and_report, team
from tests.support.service import Service, on_model
from tests.support.services.gitea_server import Gitea
from tests.support.services.synapse_server import Synapse

pytest.register_assert_rewrite("tests.cli.command", "tests.router.web.dashboard.browsing")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A run in the background ignores SIGINT, and would pass that on to the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# `make test-long` runs the tests that have one of these as a fixture or a parameter, and those that are marked `long`:
# restarts, outages, floods, real waits, network namespaces, real package tools, installs and benchmarks, and the
# further variants of a test that `make test` runs once.
HEAVY = {
    "distributed",
    "new_cluster",
    "postgres",
    "own_postgres",
    "postgresql",
    "docker",
    "docker_engine",
    "browser",
    "gitea",
    "glewlwyd",
    "synapse",
}

RULES = """
[[rules]]
name = "standup"
thread = "standup-*"

[[rules]]
name = "deploy-failures"
action = "keep"
sender = "deploy-bot"
text = "(?i)failed"
"""


@pytest.fixture(scope="session")
def postgres():
    server = programs.Postgres()
    yield server
    server.remove()


@pytest.fixture(scope="session")
def gitea():
    with Gitea() as server:
        yield server


@pytest.fixture(scope="session")
def synapse():
    with Synapse() as server:
        yield server


@pytest.fixture(scope="session")
def sandbox_kind():
    """The tests' commands are their own, so where there is no sandbox they can run without one."""
    return "host" if sandbox_kinds.problem("bubblewrap") else "bubblewrap"


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_ways") and "way" in metafunc.fixturenames:
        # One group, so that only one test process has to start the shared cluster.
        group = [] if "new_either" in metafunc.fixturenames else [pytest.mark.xdist_group("cluster")]
        metafunc.parametrize("way", ["embedded", pytest.param("distributed", marks=group)])


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with uncollected():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that need a heavy part as long. Slow ones go first, so that no process ends the run alone."""
    for item in items:
        given = item.callspec.params.values() if hasattr(item, "callspec") else ()
        needs = {*item.fixturenames, *(value for value in given if isinstance(value, str))}
        if needs & HEAVY and not item.get_closest_marker("smoke"):
            item.add_marker("long")
    slow = {"new_cluster", "new_either", "new_service", "docker_engine"}
    items.sort(key=lambda item: slow.isdisjoint(item.fixturenames))


@pytest.fixture
def empty_home(tmp_path_factory):
    """A home folder with nothing in it but a cache. At each new path, a daemon would ask every package tool again."""
    (home := tmp_path_factory.getbasetemp() / "home").mkdir(exist_ok=True)
    for path in set(home.iterdir()) - {home / ".cache"}:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return home


@pytest.fixture
def way():
    return "embedded"


@contextmanager
def shared(root, make, sandbox_kind):
    """Starting a service takes seconds, so tests that need no restart or special setting share one."""
    (root / "project").mkdir()
    (root / "project" / "notes.txt").write_text("one\ntwo\n")
    (root / "data").mkdir()
    (root / "data" / "nightdesk.toml").write_text(RULES)
    with ScriptedModel(team(run_and_report)) as model:
        own = {"sandbox__kind": sandbox_kind, "models__attempts": 4, "worker__max_steps": 60}
        with make(root / "data", "--workspace", root / "project", **on_model(model), **own) as service:
            yield service, model


@pytest.fixture(scope="session")
def embedded(tmp_path_factory, sandbox_kind):
    with shared(tmp_path_factory.mktemp("embedded"), Service, sandbox_kind) as both:
        yield both


@pytest.fixture(scope="session")
def distributed(tmp_path_factory, sandbox_kind, postgres):
    make = partial(Cluster, database_url=postgres.new_database(), workers=2)
    with shared(tmp_path_factory.mktemp("distributed"), make, sandbox_kind) as both:
        yield both


@pytest.fixture
def shared_service(request, way):
    return request.getfixturevalue(way)


@pytest.fixture
def desk(shared_service):
    """The shared service, seen from a space of this test's own."""
    service, model = shared_service
    service.space = f"private:{secrets.token_hex(4)}"
    model.script, model.context_tokens = team(run_and_report), 100_000
    model.sift = pass_nothing
    model.requests.clear()
    model.sifts.clear()
    model.rejected.clear()
    yield service
    rejected = list(model.rejected)
    model.script = lambda request: "Nothing."
    service.http.post("/v1/resume").raise_for_status()  # in case the test ended during a halt
    service.stop_sessions()
    service.quiet()
    assert not rejected, "a provider would have refused this history"


@pytest.fixture
def model(shared_service, desk):
    return shared_service[1]


@pytest.fixture
def world():
    """The service's transactions with no process around them, and a clock that the test moves."""
    from tests.promises.test_state_machine import Service

    world = Service()
    yield world
    world.teardown()


@pytest.fixture
def people(desk):
    """Two members, each with a token and a space of their own."""
    return [desk.person(f"member-{number}-{secrets.token_hex(3)}") for number in (1, 2)]


@pytest.fixture
def own_model():
    with ScriptedModel(team(run_and_report)) as model:
        yield model
    assert not model.rejected


@pytest.fixture
def new_service(tmp_path, own_model, sandbox_kind):
    """Makes a service of the test's own, on `own_model`."""

    def make(*arguments, name="data", **settings):
        return Service(tmp_path / name, *arguments, **on_model(own_model) | {"sandbox__kind": sandbox_kind} | settings)

    return make


@pytest.fixture
def new_cluster(tmp_path, own_model, sandbox_kind, postgres):
    """Makes a distributed service of the test's own, with a database and a Redis of its own.

    Routers sweep too, so only a test of the judge has to pay for `watchdogs=1`.
    """

    def make(*arguments, watchdogs=0, **settings):
        usual = on_model(own_model) | {"sandbox__kind": sandbox_kind, "database_url": postgres.new_database()}
        return Cluster(tmp_path / "data", *arguments, watchdogs=watchdogs, **usual | settings)

    return make


@pytest.fixture
def new_either(request, way):
    return request.getfixturevalue("new_service" if way == "embedded" else "new_cluster")
