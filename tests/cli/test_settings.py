"""`nightdesk --help`, `models`, and settings that are mistyped. No service here gets as far as serving."""

import pytest

from nightdesk.shared.settings.roles import DEFAULTS
from tests.cli.command import complaint, nightdesk

ENDPOINT = '[models]\napi_base = "http://127.0.0.1:9/v1"\n'
MODELS = ENDPOINT + 'router = "openai/léger"\nworker = { name = "openai/strong", fallbacks = ["openai/spare"] }\n'


@pytest.mark.parametrize("arguments", [["--help"], ["up", "--help"]], ids=" ".join)
def test_help_imports_nothing_heavy(arguments):
    shown = nightdesk(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert shown.returncode == 0
    assert shown.stdout.startswith("Usage: nightdesk")
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in shown.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"litellm", "sqlalchemy", "fastapi"}


@pytest.mark.parametrize("key", ["ANTHROPIC_API_KEY", "GEMINI_API_KEY"])
def test_a_providers_key_picks_its_light_and_strong_models(tmp_path, key):
    light, strong = DEFAULTS[key]
    shown = nightdesk("models", "--data", tmp_path, env={key: "made-up"})
    assert (shown.returncode, shown.stdout) == (0, f"Router: {light}. Workers: {strong}.\n")


@pytest.mark.parametrize("text", [MODELS, "\ufeff" + MODELS.replace("\n", "\r\n")], ids=["clean", "BOM and CRLF"])
def test_models_in_the_settings_come_before_a_providers_key(tmp_path, text):
    (tmp_path / "nightdesk.toml").write_bytes(text.encode())
    shown = nightdesk("models", "--data", tmp_path, env={"ANTHROPIC_API_KEY": "made-up"})
    assert (shown.returncode, shown.stdout) == (0, "Router: openai/léger. Workers: openai/strong, then openai/spare.\n")


def test_with_no_model_models_says_what_to_set_and_exits_with_3(tmp_path):
    shown = nightdesk("models", "--data", tmp_path)
    assert shown.returncode == 3
    assert all(name in shown.stdout for name in (*DEFAULTS, "models.router", str(tmp_path / "nightdesk.toml")))


def test_an_endpoint_is_not_given_a_providers_model_names(tmp_path):
    (config := tmp_path / "own.toml").write_text(ENDPOINT)
    shown = nightdesk("models", "--data", tmp_path, "--config", config, env={"OPENAI_API_KEY": "made-up"})
    assert shown.returncode == 3
    assert f"also name models.router and models.worker in {config}" in shown.stdout


MISTAKES = {
    "key": ('api_tokn = "x"', "nightdesk.toml: api_tokn: no such setting"),
    "nested key": ('[models]\nruter = "x"', "nightdesk.toml: models.ruter: no such setting"),
    "type": ('[worker]\nslots = "many"', "worker.slots: must be a whole number"),
    "TOML": ("[models]\nrouter = openai/light", "not valid TOML: Invalid value (at line 2"),
    "regex": ('[[rules]]\nname = "noise"\ntext = "(open"', "text: must be a valid regular expression"),
    "database_url": ('database_url = "user:hush@db"', "database_url is not an address"),
    "redis_url": ('redis_url = "user:hush@cache"', "redis_url is not an address"),
}


@pytest.mark.parametrize(("text", "cause"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistyped_setting_gives_one_line_that_names_it(tmp_path, sandbox_kind, text, cause):
    if sandbox_kind == "host" and "_url" in text:
        pytest.skip("needs bubblewrap: without a sandbox, a warning comes before the address is read")
    (tmp_path / "nightdesk.toml").write_text(text)
    line = complaint(nightdesk("up", "--data", tmp_path, "--port", 0, env={"NIGHTDESK_SANDBOX__KIND": sandbox_kind}))
    assert cause in line
    assert "hush" not in line


def test_a_mistyped_variable_is_named_and_not_the_file(tmp_path):
    line = complaint(nightdesk("up", "--data", tmp_path, "--port", 0, env={"NIGHTDESK_WORKER__SLOTS": "many"}))
    assert "Bad setting in NIGHTDESK_WORKER__SLOTS:" in line


def test_a_worker_without_redis_says_that_it_needs_it(tmp_path):
    assert "needs redis_url" in complaint(nightdesk("worker", "--data", tmp_path))


def test_a_daemon_refuses_a_pattern_that_is_too_wide(tmp_path):
    assert "'*.com' is too wide" in complaint(nightdesk("daemon", "--allow-host", "*.com", "--data", tmp_path))
