"""A repository's environment, in a checkout from a real Gitea into the workspace. The models are scripted."""

import pytest

from nightdesk.bench.model import ScriptedModel
from tests.router.service_jobs.mirrors.stories import checkout, need, work
from tests.router.service_jobs.mirrors.test_checkout import changed_files
from tests.support.service import Service, eventually, on_model

pytestmark = pytest.mark.xdist_group("mirrors")

SETTINGS = """
setup = "cat /proc/sys/kernel/random/uuid > made; echo rewritten > shop.lock; redis-cli set k seeded"
services = ["redis"]
"""
STATE = "cat made; redis-cli get k; cat code shop.lock; git status --short"


def test_the_diff_is_only_the_workers_and_a_cleaned_up_session_gets_its_environment_back(tmp_path, gitea, sandbox_kind):
    if sandbox_kind == "host":
        pytest.skip("needs bubblewrap")
    need("redis-server", "redis-server")
    shop = gitea.repository("prepared", files={".nightdesk.toml": SETTINGS, "shop.lock": "pinned\n", "code": "one\n"})
    (tmp_path / "nightdesk.toml").write_text(shop.settings(hooks=False, poll_seconds=60))
    settings = {"sandbox__kind": sandbox_kind, "daemon__keep_seconds": 0.1, "watchdog__lease_seconds": 6}
    with ScriptedModel(None) as model, Service(tmp_path, **on_model(model), **settings) as service:
        first = work(service, model, checkout(shop), "echo two >> code", STATE)
        assert ("Checked out into /workspace" in first[0], "redis on 127.0.0.1:6379" in first[0]) == (True, True)
        made, *rest = first[-1].split()
        assert rest == ["seeded", "one", "two", "pinned", "M", "code"]
        eventually(lambda: not list(service.data.glob(f"machine/sessions/{first.session}-*")))
        assert changed_files(service.run("apply", first.session, "--dry-run").stdout) == ["code"]
        news, state = work(service, model, "true", STATE, again=first)
        assert ("redis on 127.0.0.1:6379" in news, state) == (True, first[-1])

        shop.commit("main", {"code": "later\n"})
        assert work(service, model, checkout(shop), STATE)[1].split() == [made, "seeded", "later", "pinned"]
