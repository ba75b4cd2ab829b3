"""OAuth logins, through the real command: to the MCP SDK's own server, and to Dovecot's IMAP and SMTP by XOAUTH2."""

import json
import secrets
import subprocess
import zipfile
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest

from nightdesk.bench.model import call
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings.main import load
from tests.support import launch
from tests.support.paths import ROOT
from tests.support.programs import free_port
from tests.support.scripts import done, every_role, job_events, team
from tests.support.service import environment, eventually
from tests.support.services.mail_servers import AGENT, MEMBER, SERVER, Dovecot, Smtp, body, certificate, mail
from tests.support.services.oauth_server import OauthServer

pytestmark = pytest.mark.long


def log_in(service, name, settings, *, port=None, paste=False, visit=True):
    """Play the operator and their browser. Return the address that was printed, and how the command ended."""
    port, pipes = port or free_port(), dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [launch.NIGHTDESK, "oauth", "login", name, "--port", str(port), "--data", service.data]
    with subprocess.Popen(command, env=environment(**settings), text=True, **pipes) as process:
        url, typed = process.stdout.readline().strip(), ""
        if url and not visit:
            process.kill()
        elif url:
            back = httpx.get(url, trust_env=False).headers["location"]
            if paste:
                typed = f"what?\n  {back} \n"
            else:
                assert httpx.get(f"http://127.0.0.1:{port}/?code=1&state=other", trust_env=False).status_code == 400
                httpx.get(back.replace("localhost", "127.0.0.1", 1), trust_env=False).raise_for_status()
        said = "".join(process.communicate(typed, timeout=120))
    return SimpleNamespace(url=url, status=process.returncode, said=said)


def server_settings(provider, **oauth):
    notes = {"description": "Notes", "url": f"{provider.url}/mcp", "oauth": oauth, "allow": ["*"]}
    return {"mcp": json.dumps({"notes": notes})}


def mail_client(provider):
    client = {"client_id": "mail", "client_secret": "client-secret", "scopes": ["use"]}
    return client | {"authorize_url": f"{provider.url}/authorize", "token_url": f"{provider.url}/token"}


def is_closed(service):
    try:
        service.http.get("/healthz")
    except httpx.TransportError:
        return True
    return False


def calls_whoami(request):
    if not request.step:
        return call("mcp_call", server="notes", tool="whoami")
    quick = [result for result in request.results if not result.startswith("Started")]
    said = [job["output"] for job in job_events(request)] or quick
    return done(said[0]) if said else "Waiting."


def answers(service, count=1):
    threads = [secrets.token_hex(4) for _ in range(count)]
    for thread in threads:
        service.say("Who am I?", thread)
    return [service.hears(thread)[0] for thread in threads]


def test_an_mcp_login_is_kept_secret_and_refreshed_by_one_router_at_a_time(new_cluster, own_model):
    own_model.script = team(calls_whoami)
    with OauthServer() as provider, new_cluster(routers=2, **(settings := server_settings(provider))) as service:
        assert "nightdesk oauth login mcp:notes" in answers(service)[0]
        assert log_in(service, "mcp:notes", settings).status == 0
        assert service.run("oauth", "list").stdout == "mcp:notes: logged in\n"
        assert answers(service)[0].startswith("You sent [")
        provider.access.clear()  # as when it has run out early
        assert all(answer.startswith("You sent [") for answer in answers(service, 6))
        assert (provider.refreshes, provider.reuses, provider.calls) == (1, 0, 7)

        provider.access.clear()
        provider.refuses = True
        assert "Invalid refresh token: [secret token]" in answers(service)[0]
        assert "invalid_grant" in service.run("oauth", "list").stdout
        assert "OAuth: the login mcp:notes could not be refreshed" in service.run("status").stdout
        assert service.person("member-2").get("/v1/status")["login_problems"] == []
        assert log_in(service, "mcp:notes", settings, paste=True).status == 0
        assert answers(service)[0].startswith("You sent [")

        assert service.person("member-2").http.get("/v1/logins").status_code == 403
        service.run("oauth", "logout", "mcp:notes")
        assert "nobody has logged in" in answers(service)[0]
        acts = [each["action"] for each in service.get("/v1/audit")["items"] if each["subject"] == "mcp:notes"]
        assert sorted(acts) == ["login-removed", "login-stored", "login-stored"]
        seen = service.log + "".join(request.text for request in own_model.requests)
        assert not [token for token in provider.issued if token in seen]


def test_a_login_outlasts_a_restart_and_an_outage_but_does_not_follow_a_new_address(new_service, own_model):
    own_model.script, port = team(calls_whoami), free_port()
    with OauthServer(registers=False) as provider:
        provider.register("ours", "client-secret", port)
        settings = server_settings(provider, client_id="ours", client_secret="client-secret")
        with new_service(**settings) as service:
            refused = log_in(service, "mcp:notes", server_settings(provider))
            assert (refused.status, "set its `client_id`" in refused.said) == (1, True)
            provider.denies = True
            assert "access_denied" in log_in(service, "mcp:notes", settings, port=port).said
            provider.denies = False
            assert log_in(service, "mcp:notes", settings, port=port).status == 0
        stored = b"".join(file.read_bytes() for file in service.data.glob("nightdesk.db*"))
        assert not [token for token in provider.issued if token.encode() in stored]
        provider.access.clear()
        provider.is_down = True
        with new_service(**settings) as service:
            assert "It is tried again" in answers(service)[0]
            provider.is_down = False
            eventually(lambda: answers(service)[0].startswith("You sent ["))
        with new_service(mcp=settings["mcp"].replace("/mcp", "/mcp?moved")) as service:
            assert "nobody has logged in" in answers(service)[0]


def test_a_refresh_is_kept_when_the_service_is_stopped_during_it(new_service):
    with OauthServer() as provider:
        provider.register("mail", "client-secret", port := free_port())
        provider.life = 2
        provider.answers.clear()
        imap = {"host": "127.0.0.1", "port": free_port(), "oauth": True, "poll_seconds": 0.3}  # each try takes a token
        email = {"address": AGENT, "authserv_id": SERVER, "oauth": mail_client(provider), "imap": imap}
        with new_service(**(settings := {"email": json.dumps(email)})) as service:
            assert log_in(service, "email", settings, port=port).status == 0
            eventually(lambda: provider.refreshes)
            service.process.terminate()
            eventually(lambda: is_closed(service))
            provider.answers.set()
            assert service.process.wait(120) == 0
        with new_service(**settings):
            eventually(lambda: provider.refreshes > 1 or provider.reuses)
        assert provider.reuses == 0


def test_a_login_is_off_after_a_restore_until_it_is_reinstated(new_service, own_model, tmp_path):
    own_model.script = team(calls_whoami)
    with OauthServer() as provider:
        with new_service(**(settings := server_settings(provider))) as service:
            assert log_in(service, "mcp:notes", settings).status == 0
            assert answers(service)[0].startswith("You sent [")
            service.run("backup", backup := tmp_path / "desk.zip", check=True)
            service.run("bugreport", "--to", report := tmp_path / "report.zip", check=True)
        for archive in map(zipfile.ZipFile, (backup, report)):
            with archive:
                held = b"".join(map(archive.read, archive.namelist()))
            assert not [token for token in provider.issued if token.encode() in held]
        (service := new_service(name="restored", **settings)).run("restore", backup, check=True)
        with service:
            assert "the login mcp:notes is off since a restore" in service.run("doctor").stdout
            assert service.run("reinstate", "--yes").returncode == 0
            assert service.run("oauth", "list").stdout == "mcp:notes: logged in\n"


def test_mail_waits_for_the_login_and_goes_on_across_refreshes(new_service, own_model, tmp_path, request):
    own_model.script, port, pem = every_role, free_port(), certificate(tmp_path)
    request.addfinalizer((relay := Smtp(pem)).stop)
    with OauthServer(email=AGENT) as provider:
        provider.register("mail", "client-secret", port)
        provider.life = 6
        dovecot = Dovecot(pem, tokeninfo=f"{provider.url}/tokeninfo", relay=relay)
        request.addfinalizer(dovecot.remove)
        email = {"address": AGENT, "authserv_id": SERVER, "oauth": mail_client(provider)}
        email["imap"] = {"host": "127.0.0.1", "port": dovecot.tls_port, "oauth": True, "poll_seconds": 0.3}
        email["smtp"] = {"host": "127.0.0.1", "port": dovecot.smtp_port, "oauth": True, "security": "starttls"}
        settings = {"email": json.dumps(email), "people": json.dumps({"member-1": [f"email:{MEMBER}"]})}
        with new_service(env={"SSL_CERT_FILE": str(pem)}, **settings) as service:
            eventually(lambda: "nightdesk oauth login email" in service.run("status").stdout)
            dovecot.put(mail("echo one"))
            assert log_in(service, "email", settings, port=port).status == 0
            assert body(eventually(lambda: relay.to(MEMBER))[0]).endswith("\none")
            eventually(lambda: provider.refreshes >= 2)
            provider.life, before = 3600, len(provider.issued)
            eventually(lambda: len(provider.issued) > before)
            provider.access.clear()  # so Dovecot refuses a token that has not run out
            dovecot.put(mail("echo two"))
            assert body(eventually(lambda: relay.to(MEMBER)[1:])[0]).endswith("\ntwo")
            assert provider.reuses == 0
            assert not [token for token in provider.issued if token in service.log]
        assert (dovecot.folder / "log").read_text().count("method=XOAUTH2") >= 4


@pytest.mark.parametrize(
    ("provider", "start", "asked"),
    [
        (
            "google",
            "https://accounts.google.com/o/oauth2/v2/auth?",
            {"access_type": ["offline"], "prompt": ["consent"]},
        ),
        ("microsoft", "https://login.microsoftonline.com/common/oauth2/v2.0/authorize?", {"resource": None}),
    ],
)
def test_the_manual_s_settings_give_each_provider_s_address(new_service, tmp_path, provider, start, asked):
    manual = (ROOT / "docs/how-to/log-in-with-oauth.md").read_text().split("```toml\n")[1].split("```")[0]
    (data := tmp_path / "data").mkdir()
    settings = manual.replace('"google"', f'"{provider}"').replace("imap.gmail.com", "127.0.0.1")
    (data / "nightdesk.toml").write_text(settings.replace("smtp.gmail.com", "127.0.0.1"))
    with new_service() as service:
        url = log_in(service, "email", {}, visit=False).url
        assert "They have email" in log_in(service, "mcp:other", {}).said
    query = parse_qs(urlsplit(url).query, keep_blank_values=True)
    assert url.startswith(start)
    assert {name: query.get(name) for name in asked} == asked
    assert (query["code_challenge_method"], query["login_hint"]) == (["S256"], [AGENT])


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ('[email]\nimap = {host = "a"}', "needs a `password`, or `oauth = true`"),
        ('[email]\nsmtp = {host = "a", oauth = true, password = "b"}', "and not both"),
        ('[email.oauth]\nprovider = "google"', "needs a `client_id`"),
        ('[email.oauth]\nclient_id = "a"\ntoken_url = "http://example.com"', "must start with https://"),
        ('[mcp.a]\ndescription = "A"\ncommand = "a"\noauth = {}', "go with a `url`"),
    ],
)
def test_settings_that_can_not_work_are_refused(tmp_path, settings, error):
    (tmp_path / "nightdesk.toml").write_text(settings)
    with pytest.raises(UserError, match=error):
        load(tmp_path)
