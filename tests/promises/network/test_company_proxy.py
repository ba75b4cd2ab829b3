"""Behind a company's proxy, with its own certificate authority. Only the proxy knows the servers' name."""

import asyncio
import json
import os
import ssl
import subprocess
import sys
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import httpx
import pytest

from nightdesk.bench.model import ScriptedModel, call
from nightdesk.shared.base import outbound
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.imports import load_litellm
from nightdesk.shared.model.provider import Bill, ModelError, Provider
from nightdesk.shared.settings.main import Model
from tests.cli.command import complaint, nightdesk
from tests.shared.model.providers.server import NAMES, Providers
from tests.support import mcp_server
from tests.support.paths import SUPPORT
from tests.support.programs import free_port, missing
from tests.support.scripts import done, team
from tests.support.service import NIGHTDESK, Service, environment, eventually, on_model
from tests.support.services import forge_desk, slack_server, telegram_server
from tests.support.services.forge_server import toml
from tests.support.services.github_server import GitHubServer
from tests.support.services.gitlab_server import GitLabServer
from tests.support.squid import PASSWORD, Authority, Squid

pytestmark = pytest.mark.long

HOST = "outside.corp.test"
FEED = "BEGIN:VCALENDAR\r\nVERSION:2.0\r\nPRODID:tests\r\nEND:VCALENDAR\r\n"
MCP = f"""import sys, uvicorn, mcp_server as notes
app = notes.guarded(notes.server.streamable_http_app(host="{HOST}"))
uvicorn.run(app, port=int(sys.argv[1]), log_level="critical")"""


class Company(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.squid, self.authority = self.enter_context(Squid([HOST])), Authority(folder, [HOST])
        own = {"SSL_CERT_FILE": str(self.authority.file), "no_proxy": "127.0.0.1,fd00::/8"}
        self.env = self.squid.environment() | own

    def start(self, *command, **options):
        process = subprocess.Popen(list(map(str, command)), **options)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def outside(self, url):
        """The address of a loopback server, as one that speaks TLS and that only the proxy can find."""
        url, port = httpx.URL(url), free_port()
        places = f"127.0.0.1:{port}", f"127.0.0.1:{url.port}"
        relay = self.start(sys.executable, SUPPORT / "relay.py", *places, self.authority.chain, stdout=subprocess.PIPE)
        self.enter_context(relay.stdout).readline()
        return str(url.copy_with(scheme="https", host=HOST, port=port)).rstrip("/")


@pytest.fixture
def company(tmp_path, monkeypatch):
    monkeypatch.delenv("GIT_SSL_CAINFO", raising=False)
    with Company(tmp_path) as company:
        yield company


@pytest.fixture
def plain_server(company):
    """It serves a calendar, and keeps what is posted to it."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(FEED.encode())

        def do_POST(self):
            server.posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posted, server.url = [], company.outside(f"http://127.0.0.1:{server.server_port}")
        Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_doctor_reaches_every_channel_and_provider(company, plain_server, tmp_path):
    github, gitlab = (company.enter_context(kind(tmp_path / kind.__name__)) for kind in (GitHubServer, GitLabServer))
    telegram, providers = company.enter_context(telegram_server.TelegramServer()), company.enter_context(Providers())
    company.callback(providers.shutdown)
    providers.script, base = lambda request: "Hello.", company.outside(f"http://127.0.0.1:{providers.server_port}")
    company.start(sys.executable, "-c", MCP, port := free_port(), cwd=SUPPORT)
    models = {name: providers.model(name, api_base=f"{base}/{name}") for name in NAMES}
    tables = {
        **{
            f"models.choices.{name}": {k: v for k, v in model.items() if k != "options"}
            for name, model in models.items()
        },
        "models.router": models["local"],
        "github": {"api_url": company.outside(f"{github.url}/api/v3"), "token": github.token},
        f'github.repositories."{github.repository}"': {},
        "gitlab": {"url": company.outside(gitlab.url), "token": gitlab.token},
        f'gitlab.repositories."{gitlab.repository}"': {},
        "telegram": {"api_url": company.outside(telegram.url), "token": telegram_server.TOKEN},
        "people": {"member-1": ["telegram:1"]},
        "calendars.team": {"url": plain_server.url},
        "mcp.notes": {
            "description": "Notes",
            "url": company.outside(f"http://127.0.0.1:{port}/mcp"),
            "token": mcp_server.TOKEN,
        },
    }
    (tmp_path / "nightdesk.toml").write_text(toml(tables))
    said = nightdesk("doctor", "--json", "--data", tmp_path, env=company.env).stdout
    found = {each["check"]: each for each in map(json.loads, said.splitlines())}
    assert "git" in found, said
    for check in ("github", "gitlab", "telegram", "calendar", "mcp notes", "proxy"):
        assert found[check]["state"] == "ok", found[check]
    assert {path.split("/")[1] for path, _ in providers.heads} == NAMES.keys()
    assert company.squid.address in found["proxy"]["detail"]
    assert PASSWORD not in said
    assert company.squid.url not in said


def test_a_service_and_its_machine_work_through_it(company, plain_server, tmp_path, sandbox_kind):
    """The proxy is named only as ALL_PROXY, with no scheme, which most of the libraries would not take."""

    def worker(request):
        if request.brief == "stay":
            return "Waiting." if request.step else call("start", command="sleep 600")
        ended = [event["output"] for event in request.fresh if event["kind"] == "job"] + request.results
        if checked_out := [text for text in ended if not text.startswith("Started ")]:
            return done(checked_out[0])
        return forge_desk.worker(request)

    slack, model = company.enter_context(slack_server.SlackServer()), company.enter_context(ScriptedModel(team(worker)))
    gitlab = company.enter_context(GitLabServer(tmp_path / "forge"))
    slack.url, gitlab.url = company.outside(slack.url), company.outside(gitlab.url)
    env = {name: "" if "http" in name.lower() else value for name, value in company.env.items() if name != "all_proxy"}
    env["ALL_PROXY"] = company.squid.url.removeprefix("http://")
    settings = on_model(model) | slack.settings() | {"models__api_base": company.outside(model.url)}
    settings |= {"sandbox__kind": sandbox_kind, "daemon__pool_token": "pool", "outbox__webhook_url": plain_server.url}
    service = Service(tmp_path / "data", env=env, **settings)
    forge = {"gitlab": {"url": gitlab.url, "token": gitlab.token}, f'gitlab.repositories."{gitlab.repository}"': {}}
    (service.data / "nightdesk.toml").write_text(toml(forge))
    with service:
        eventually(lambda: slack.connections)
        thread = slack.say(f"{slack_server.MENTION} {gitlab.repository}")
        assert "Checked out" in slack.hears(thread)[-1]
        service.say(gitlab.repository)
        assert "Checked out" in eventually(lambda: plain_server.posted)[0]["text"]
        service.workspace_file(service.session_of(service.say("stay", "near")), "any")  # so the next goes elsewhere
        flags = f"--url={company.outside(service.url)}", f"--data={tmp_path}/far", "--name=far"
        company.start(NIGHTDESK, "daemon", *flags, env=environment(daemon__pool_token="pool") | env)
        eventually(lambda: [each for each in service.items("/v1/machines") if each["name"] == "far" and each["online"]])
        service.say(gitlab.repository, "far")
        assert "Checked out" in service.hears("far")[-1]
        assert list(tmp_path.glob("far/sessions/*/copy/workspace/.git"))


@pytest.fixture
def clean(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


@pytest.mark.parametrize(
    ("given", "taken"),
    [
        ("*.corp.test, [::1]:80 fd00::/8,10.0.0.1", ".corp.test,::1,10.0.0.1"),
        ("router,*,", "*"),
        ("a.test:*;b.test", "a.test,b.test"),
    ],
)
def test_no_proxy_is_read_as_people_write_it(clean, given, taken):
    clean |= {"NO_PROXY": given, "HTTP_PROXY": "127.0.0.1:9"}
    outbound.prepare()
    proxy = "" if taken == "*" else "http://127.0.0.1:9"
    assert (clean["no_proxy"], clean["http_proxy"], clean.get("https_proxy")) == (taken, proxy, None)
    httpx.Client().close()


@pytest.mark.parametrize("proxy", ["u:secret@p:x", "http://u:secret#1@p", "http://u:1/secret@p", "socks4://p:1", "[:1"])
def test_a_proxy_that_cant_be_used_is_named_without_its_password(clean, proxy):
    clean["ALL_PROXY"] = proxy
    with pytest.raises(UserError, match=r"ALL_PROXY.* must be an HTTP proxy") as raised:
        outbound.prepare()
    assert "secret" not in str(raised.value)


def test_authorities_are_found_from_any_folder_and_a_binary_file_is_named(clean, tmp_path, monkeypatch):
    file = Authority(tmp_path, [HOST]).file
    monkeypatch.chdir(file.parent)
    clean["SSL_CERT_FILE"] = file.name
    outbound.prepare()
    assert Path(clean["SSL_CERT_FILE"]) == file
    file.write_bytes(ssl.PEM_cert_to_DER_cert(file.read_text()))
    with pytest.raises(UserError, match="PEM"):
        outbound.prepare()


def test_the_systems_authorities_are_trusted_and_a_missing_file_is_named(company, plain_server, tmp_path):
    if os.geteuid() or not (system := Path(ssl.get_default_verify_paths().openssl_cafile)).is_file():
        missing("This needs root, and a system file of certificate authorities")
    (tmp_path / "nightdesk.toml").write_text(toml({"calendars.team": {"url": plain_server.url}}))
    assert "SSL_CERT_FILE names" in complaint(nightdesk("doctor", "--data", tmp_path, env={"SSL_CERT_FILE": "absent"}))
    env = {name: value for name, value in (environment() | company.env).items() if not name.startswith("SSL_CERT")}
    script = 'mount --bind "$0" "$1" && shift && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", script, company.authority.file, system, NIGHTDESK, "doctor", "--json"]
    said = subprocess.run([*command, "--data", tmp_path], env=env, capture_output=True, text=True).stdout
    assert '"check": "calendar", "state": "ok"' in said, said


@pytest.mark.parametrize("provider", ["local", "anthropic"])
@pytest.mark.xdist_group("litellm")
def test_a_refused_password_is_in_no_error_of_a_models(company, provider, monkeypatch):
    for name, value in company.env.items():
        monkeypatch.setenv(name, value.replace("desk:", "desk:wrong-password"))
    model = Model(name=NAMES[provider][0], api_base=f"https://{HOST}:{free_port()}", api_key="key-for-tests")
    with pytest.raises(ModelError, match="407") as raised:
        asyncio.run(Provider(load_litellm(), model).probe("", [], Bill()))
    assert "wrong-password" not in str(raised.value)
