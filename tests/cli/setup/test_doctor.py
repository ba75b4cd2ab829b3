"""`nightdesk doctor`. Every address that it is given is one of the test's own."""

import json
import socket
import sqlite3
from contextlib import ExitStack, closing

import pytest

from nightdesk.bench.model import Failure, ScriptedModel
from tests.cli.command import nightdesk, no_docker
from tests.support.engine import docker_engine  # noqa: F401
from tests.support.programs import Redis
from tests.support.scripts import every_role
from tests.support.service import environment, on_model
from tests.support.services.github_server import GitHubServer
from tests.support.services.slack_server import SlackServer
from tests.support.services.telegram_server import TOKEN, TelegramServer


def doctor(data, *flags, env=None, **settings):
    return nightdesk("doctor", "--data", data, *flags, env=environment(**settings) | no_docker(data) | (env or {}))


def findings(result):
    found = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.stderr == ""
    assert all(one["remedy"] for one in found if one["state"] != "ok")
    assert result.returncode == any(one["state"] == "fault" for one in found)
    return {one["check"]: f"{one['state']}: {one['detail']} {one['remedy'] or ''}" for one in found}


@pytest.fixture
def silent():
    """Takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def refusing():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def test_a_sound_set_up_passes_and_nothing_is_posted_or_stored(tmp_path, postgres, sandbox_kind):
    with ExitStack() as stack:
        model = stack.enter_context(ScriptedModel(every_role))
        slack, telegram = stack.enter_context(SlackServer()), stack.enter_context(TelegramServer())
        github, redis = stack.enter_context(GitHubServer(tmp_path / "forge")), Redis()
        stack.callback(redis.stop)
        (data := tmp_path / "data").mkdir()
        (data / "nightdesk.toml").write_text('[people]\nmember-1 = ["telegram:7"]\n' + github.settings())
        own = {"database_url": postgres.new_database(), "redis_url": redis.url, "sandbox__kind": sandbox_kind}
        own |= {"telegram__token": TOKEN, "telegram__api_url": telegram.url, "home": "slack:CGENERAL"}
        result = doctor(data, "--json", **on_model(model), **slack.settings(), **own)
        assert (slack.posts, telegram.sent, redis.client.keys()) == ([], [], [])
    found = findings(result)
    assert result.returncode == 0, found
    assert f"A command ran in {sandbox_kind}" in found.pop("sandbox") or sandbox_kind == "host"
    assert all(text.startswith("ok") for text in found.values()), found
    assert {"model openai/light", "model openai/strong", "redis", "telegram", "github", "home"} <= set(found)
    assert "@nightdesk in Example" in found["slack"]
    assert "is empty" in found["database"]
    asked = {(request.model, request.role, request.step) for request in model.requests}
    assert asked == {("light", "summary", 0), ("light", "watchdog", 0)} | {
        (name, role, step) for name, role in (("light", "router"), ("strong", "worker")) for step in (0, 1)
    }
    assert [path.name for path in data.iterdir()] == ["nightdesk.toml"]


def test_every_fault_is_found_in_one_run_with_a_remedy_and_no_secret(tmp_path, refusing):
    def script(request):
        return "Hello." if request.model == "light" else Failure(401, "\x1b[2Jmodel-key-for-tests is no key")

    with ScriptedModel(script) as model, SlackServer() as slack:
        own = {"database_url": f"postgresql://desk:hidden-word@{refusing}/desk", "sandbox__kind": "docker"}
        own |= {"redis_url": f"redis://:hidden-word@{refusing}", "slack__bot_token": "xoxb-hidden-word"}
        own |= {"telegram__token": "1:hidden-word", "telegram__api_url": f"http://{refusing}", "home": "email:a@b.c"}
        own |= {
            "mcp": json.dumps({"notes": {"description": "Notes", "url": f"http://{refusing}/mcp"}}),
            "modles__router": "x",
        }
        result = doctor(tmp_path, "--json", **on_model(model) | slack.settings() | own)
    found = findings(result)
    for check, cause in {
        "model openai/light": "As router, watchdog: It answered, but called no tool",
        "model openai/strong": "refuses the key",
        "sandbox": "no engine at",
        "database": "refused",
        "redis": "refused",
        "slack": "invalid_auth",
        "telegram": "docs/how-to/channels/telegram.md",
        "home": "[email] is not set up",
        "mcp notes": "[mcp.notes]",
    }.items():
        assert found[check].startswith("fault"), found[check]
        assert cause in found[check]
    assert found["settings"].startswith("warning: NIGHTDESK_MODLES__ROUTER")
    assert not any(text in result.stdout for text in ("hidden-word", "model-key-for-tests", "\x1b"))


def test_a_server_that_never_answers_is_a_fault_and_holds_nothing_up(tmp_path, silent):
    own = {"email__address": "a@example.com", "email__imap__host": "127.0.0.1", "email__imap__password": "word"}
    result = doctor(tmp_path, "--timeout", 2, email__imap__port=silent.partition(":")[2], **own)
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.returncode == 1
    assert "fault email No answer in 2 s." in lines
    assert lines[lines.index("fault models No model is set.") + 1].startswith("Remedy: Export one of")


def test_bad_settings_are_the_one_finding(tmp_path):
    (tmp_path / "nightdesk.toml").write_text("[budget]\ndayly_usd = 1\n")
    assert "budget.dayly_usd: no such setting" in findings(doctor(tmp_path, "--json"))["settings"]


def test_a_newer_or_damaged_store_is_named_and_left_alone(tmp_path):
    store = tmp_path / "nightdesk.db"
    with closing(sqlite3.connect(store)) as connection:
        connection.executescript("CREATE TABLE alembic_version (version_num); INSERT INTO alembic_version VALUES ('z')")
    assert findings(doctor(tmp_path, "--json"))["database"].startswith("fault: The database was written by a newer")
    store.write_text("not a store" * 100)
    assert "restore a backup" in findings(doctor(tmp_path, "--json"))["database"]
    assert store.read_text() == "not a store" * 100


def test_a_running_service_and_its_store_are_looked_at(desk):
    found = findings(doctor(desk.data, "--json"))
    assert found["service"].startswith(f"ok: Ready at {desk.url}")
    assert "is up to date" in found["database"]


def test_a_command_is_tried_in_docker_but_no_image_is_fetched(tmp_path, docker_engine):  # noqa: F811
    def sandbox(**settings):
        own = {"DOCKER_HOST": docker_engine.host}
        return findings(doctor(tmp_path, "--json", env=own, sandbox__kind="docker", **settings))["sandbox"]

    assert sandbox().startswith("ok: A command ran in docker")
    assert "image is not here yet" in sandbox(sandbox__image="127.0.0.1:1/absent")
