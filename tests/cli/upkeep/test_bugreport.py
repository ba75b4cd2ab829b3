"""Bug reports hold no secret, and can be made when nothing else works."""

import base64
import json
import zipfile

from nightdesk.cli import folder
from tests.promises.test_state_machine import VAULT

SETTINGS = """
name = "Desk"
[models]
api_key = "plain-model-0001"
[models.worker]
name = "bedrock/strong"
api_base = "https://user:plain-url-0002@models.example.com"
options = { aws_secret_access_key = "plain-option-0003", reasoning_effort = "high" }
[slack]
bot_token = "plain-slack-0004"
signing_secret = "plain-signing-0005"
[outbox]
webhook_url = "https://example.com/hooks/plain-path-0006"
[mcp.tickets]
description = "Tickets"
command = "tickets --api-key plain-flag-0007"
"""
UNKNOWN = [
    "nd_" + "a1" * 20,
    "http://127.0.0.1:7420/sign-in?code=" + "b2" * 20,
    "Authorization: Bearer " + "c3" * 20,
    "ghp_" + "d4" * 20,
    "-----BEGIN RSA PRIVATE KEY-----\n" + "e5" * 20 + "\n-----END RSA PRIVATE KEY-----",
]


def contents(path):
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name).decode() for name in file.namelist()}


def test_every_secret_is_removed(story, command, tmp_path):
    (story.data / "nightdesk.toml").write_text(SETTINGS)
    folder.write(story.data, "secret_key", "key")
    folder.write(story.data, "api_token", "plain-operator-0008")
    story.write(VAULT.put, "DEPLOY", named := 'plain "named"\n0009', ["private:member-2"])
    known = ["model-0001", "url-0002", "option-0003", "slack-0004", "path-0006", "operator-0008", "provider-0010"]
    pasted = " ".join([*(f"plain-{each}" for each in known if each != "path-0006"), *UNKNOWN])
    session = story.starts("member-1", f"Rotate these: {pasted} {named}", "keys")
    story.works(session, ("bash", {"command": f"echo {base64.b64encode(named.encode()).decode()}"}))
    (story.data / "nightdesk.log.1").write_text("an older line\n")
    (story.data / "nightdesk.log").write_text(f"{pasted}\n")

    env = {"GROQ_API_KEY": "plain-provider-0010"}
    said = command("bugreport", session, "--to", tmp_path / "report.zip", "--data", story.data, env=env)
    parts = contents(tmp_path / "report.zip")
    assert all(name in said for name in parts)
    whole = "\n".join(parts.values())
    hidden = [
        *known,
        "signing-0005",
        "flag-0007",
        "named",
        "cGxhaW4g",
        *(pair * 8 for pair in ("a1", "b2", "c3", "d4", "e5")),
    ]
    assert [each for each in hidden if each in whole] == []
    assert json.loads(parts["settings.json"])["models"]["worker"]["options"]["reasoning_effort"] == "high"
    assert "Rotate these" in json.loads(parts["trajectory.json"])["steps"][0]["content"]
    assert parts["nightdesk.log"].startswith("an older line\n")
    assert json.loads(parts["store.json"])["jobs"] == {"open": 1}
    assert "No service is running" in parts["status.json"]

    assert "no session" in command("bugreport", "s9", "--to", tmp_path, "--data", story.data, refused=True)
    folder.write(story.data, "secret_key", "another")
    assert "another key" in command("bugreport", session, "--to", tmp_path, "--data", story.data, refused=True)
    assert not list(tmp_path.glob("*bugreport*"))


def test_it_works_with_broken_settings_or_no_store(command, tmp_path):
    command("bugreport", "--to", tmp_path / "first.zip", "--data", tmp_path)
    assert "There is no store" in contents(tmp_path / "first.zip")["store.json"]
    (tmp_path / "nightdesk.toml").write_text('secret_key = "too-short-0001"\n')
    command("bugreport", "--to", tmp_path / "second.zip", "--data", tmp_path)
    problem = contents(tmp_path / "second.zip")["settings.json"]
    assert "secret_key" in problem
    assert "too-short-0001" not in problem


def test_a_secret_anywhere_in_an_address_is_removed(command, tmp_path):
    (tmp_path / "nightdesk.toml").write_text("""
[models]
api_base = "https://user:ab@plain-0001@models.example.com"
[outbox]
webhook_url = "https://example.com/hooks/plain-0002?key=abcdef"
[mcp.tickets]
description = "Tickets"
url = "https://example.com/s/plain-0003/mcp"
""")
    command("bugreport", "--to", tmp_path / "report.zip", "--data", tmp_path)
    shown = contents(tmp_path / "report.zip")["settings.json"]
    assert [each for each in ("0001", "0002", "0003") if each in shown] == []
    assert "@models.example.com" in shown


def test_a_database_password_that_would_be_shown_as_the_host_is_refused(command, tmp_path):
    (tmp_path / "nightdesk.toml").write_text('database_url = "postgresql://desk:ab@plain-0001@127.0.0.1:1/desk"')
    said = command("models", "--data", tmp_path, refused=True, env={"NIGHTDESK_MODELS__ROUTER": "openai/small"})
    assert "%40" in said
    assert "0001" not in said
