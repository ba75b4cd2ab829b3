"""`nightdesk init`. Every address that it is given is one of the test's own."""

import signal
import tomllib
from contextlib import suppress

import pytest

from nightdesk.bench.model import ScriptedModel
from tests.cli.command import complaint, nightdesk, no_docker, on_terminal
from tests.support.scripts import every_role, run_and_report, team
from tests.support.service import Service, eventually
from tests.support.services import mail_servers as mail
from tests.support.services.gitlab_server import GitLabServer
from tests.support.services.slack_server import APP_TOKEN, BOT_TOKEN, SlackServer

KEY = 'key-"for"-\\tests'
UNTRIED = ("--yes", "--no-check", "--router=small", "--worker=large", "--api-base=http://127.0.0.1:1/v1")


@pytest.fixture
def endpoint():
    with ScriptedModel(every_role, api_key=KEY) as model:
        yield model


def init(data, *flags, env=None):
    return nightdesk("init", "--data", data, *flags, env=no_docker(data) | (env or {}))


def written(data):
    file = data / "nightdesk.toml"
    assert file.stat().st_mode & 0o777 == 0o600
    return tomllib.loads(file.read_text())


def converse(terminal, *turns):
    """Each turn is a text that must newly appear, and what to type at the question that then waits."""
    seen = 0
    for text, answer in turns:
        seen = asks(terminal, text, seen)
        terminal.type(answer + "\n")


def asks(terminal, text, seen):
    def waits():
        return text in " ".join(terminal.screen[seen:].split()) and terminal.screen.endswith(": ")

    with suppress(AssertionError):
        eventually(lambda: terminal.process.poll() is not None or waits(), 90)
    assert waits(), f"no {text!r} in {terminal.screen[seen:]!r}"
    return len(terminal.screen)


def test_the_interview_asks_again_until_answers_work_and_the_service_runs_on_its_file(tmp_path, endpoint, sandbox_kind):
    data = tmp_path / "data"
    with (
        SlackServer() as slack,
        on_terminal(
            "init", "--data", data, env=no_docker(data) | {"NIGHTDESK_SLACK__API_URL": f"{slack.url}/api/"}
        ) as terminal,
    ):
        converse(
            terminal,
            ("calls itself", "x" * 41),
            ("at most 40", 'Désk "2"'),
            ("The provider", "mine"),
            ("must be one of", "other"),
            ("Your endpoint", "localhost"),
            ("models.api_base", endpoint.url),
            ("API key", "a-wrong-key"),
            ("light model", ""),
            ("needs an answer", "small"),
            ("strong model", "large"),
            ("Incorrect API key", ""),
            ("[other]", ""),
            (f"[{endpoint.url}]", ""),
            ("[as before]", KEY),
            ("[small]", ""),
            ("[large]", ""),
            ("recall by meaning", f"local/{tmp_path}/absent"),
            ("could not be loaded", "skip"),
            ("Where commands run", "docker"),
            ("they can reach", "some"),
            ("must be one of", "none"),
            ("no engine at", "retry"),
            ("Where commands run", "host"),
            ("commands run as you", "n"),
            ("Where commands run", sandbox_kind),
            *([("no sandbox?", "y")] if sandbox_kind == "host" else []),
            ("[none]", "ask"),
            ("A command ran", "slak"),
            ("no questions for slak", "slack"),
            ("xoxb", "xoxb-wrong"),
            ("xapp", APP_TOKEN),
            ("invalid_auth", ""),
            ("xoxb", BOT_TOKEN),
            ("xapp", ""),
            ("@nightdesk in Example", "-1"),
            ("must be at least 0", "inf"),
            ("budget.daily_usd", "7.5"),
            ("one person", ""),
            ("one session", ""),
            ("encrypt backups", "age1wrong"),
            ("must be a public key", ""),
        )
        assert terminal.ends() == 0
        assert not any(secret in terminal.screen for secret in (KEY, "a-wrong-key", BOT_TOKEN, APP_TOKEN))
        assert written(data) == {
            "name": 'Désk "2"',
            "models": {"api_base": endpoint.url, "api_key": KEY, "router": "small", "worker": "large"},
            "sandbox": {"kind": sandbox_kind, "network": "ask"},
            "slack": {"bot_token": BOT_TOKEN, "app_token": APP_TOKEN},
            "budget": {"daily_usd": 7.5, "person_daily_usd": 10, "session_usd": 5},
        }
        assert "# Dollars for one session\nsession_usd = 5\n" in (data / "nightdesk.toml").read_text()
        endpoint.script = team(run_and_report)
        with Service(data, env=no_docker(data), slack__api_url=f"{slack.url}/api/") as service:
            assert service.run("say", "echo $((6 * 7))").stdout == "42\n"


def test_flags_set_up_a_forge_and_mail_and_a_key_in_the_environment_stays_there(tmp_path, endpoint, sandbox_kind):
    pem = mail.certificate(tmp_path)
    imap, smtp = mail.Dovecot(pem), mail.Smtp(pem)
    with GitLabServer(tmp_path / "forge") as gitlab:
        (tmp_path / "token").write_text(gitlab.token + "\n")
        (tmp_path / "password").write_text(mail.PASSWORD)
        pairs = [f"gitlab.url={gitlab.url}", f"gitlab.token=@{tmp_path}/token", "gitlab.repositories=acme/tools/shop"]
        pairs += [f"email.address={mail.AGENT}", f"email.authserv_id={mail.SERVER}", f"email.account={mail.MEMBER}"]
        pairs += [f"email.imap.port={imap.tls_port}", f"email.smtp.port={smtp.port}", "email.smtp.security=starttls"]
        pairs += ["email.imap.host=127.0.0.1", "email.smtp.host=127.0.0.1", f"email.smtp.password=@{tmp_path}/password"]
        env = {
            "NIGHTDESK_MODELS__API_KEY": KEY,
            "NIGHTDESK_EMAIL__IMAP__PASSWORD": mail.PASSWORD,
            "SSL_CERT_FILE": str(pem),
        }
        flags = ["--yes", "--provider=openai", f"--api-base={endpoint.url}", "--router=small", "--worker=large"]
        flags += [f"--sandbox={sandbox_kind}", *(f"--set={pair}" for pair in pairs)]
        try:
            result = init(tmp_path, *flags, env=env)
        finally:
            smtp.stop()
            imap.remove()
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"Set up as {mail.AGENT}." in result.stdout
    settings = written(tmp_path)
    assert "api_key" not in settings["models"]
    assert "password" not in settings["email"]["imap"]
    assert settings["gitlab"]["repositories"] == {"acme/tools/shop": {"mode": "mention"}}
    assert list(settings["people"].values()) == [[f"email:{mail.MEMBER}"]]


def test_unattended_a_failed_check_writes_nothing(tmp_path, endpoint):
    result = init(tmp_path, "--yes", "--router=small", "--worker=small", f"--api-base={endpoint.url}")
    assert result.returncode == 1
    assert "Remedy: Check the API key" in result.stdout
    assert list(tmp_path.iterdir()) == []


def test_an_embedding_model_is_written_if_one_is_named(tmp_path):
    assert init(tmp_path, *UNTRIED, "--set=models.embedding=local").returncode == 0
    assert written(tmp_path)["models"]["embedding"] == "local"


def test_a_file_is_replaced_only_when_asked_and_then_kept(tmp_path):
    (file := tmp_path / "nightdesk.toml").write_text("mine")
    assert "--force" in complaint(init(tmp_path, *UNTRIED))
    with on_terminal("init", "--no-check", "--data", tmp_path) as terminal:
        converse(terminal, ("exists", ""))
        assert terminal.ends() == 1
    with on_terminal("init", "--no-check", "--data", tmp_path) as terminal:
        converse(terminal, ("exists", "y"), ("calls itself", "Desk"))
        terminal.shows("The provider")
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.ends() == 130
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]

    assert init(tmp_path, *UNTRIED, "--force").returncode == 0
    assert written(tmp_path)["models"]["worker"] == "large"
    kept = file.with_name("nightdesk.toml.1")
    assert (kept.read_text(), kept.stat().st_mode & 0o777) == ("mine", 0o600)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (UNTRIED[1:], "Pass --yes"),
        (UNTRIED[:2], "models.provider needs an answer"),
        ((*UNTRIED, "--daily-usd=lots"), "budget.daily_usd"),
        ((*UNTRIED, "--set=slack.bot_token=xoxb-hidden"), "slack.bot_token=@FILE"),
        ((*UNTRIED, "--set=slack.tokn=xoxb-hidden"), "does not ask for slack.tokn"),
        ((*UNTRIED, "--set=github.repositories=acme/shop"), "github.token needs an answer"),
    ],
)
def test_bad_flags_are_named_and_nothing_is_written(tmp_path, flags, cause):
    line = complaint(init(tmp_path, *flags))
    assert cause in line
    assert "hidden" not in line
    assert list(tmp_path.iterdir()) == []
