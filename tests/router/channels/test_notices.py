"""Alerts, the generic hook and calendars, through one real service."""

import base64
import hmac
import json
import re
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from standardwebhooks import Webhook

from nightdesk.bench.model import ScriptedModel
from tests.support.paths import ROOT
from tests.support.service import Service, environment, eventually, on_model
from tests.support.services.notices import Alertmanager, alert, event, feed, group

pytestmark = pytest.mark.xdist_group("notices")

TOKEN, SIGNING_SECRET = "alerts-token-for-tests", "grafana-secret-for-tests"
SECRET = "whsec_" + base64.b64encode(b"a generic secret for the tests").decode()
BEARER = {"authorization": f"Bearer {TOKEN}"}
FEED_PATH = "/unguessable-path.ics"


class FeedHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, body = self.server.answer if self.path == FEED_PATH else (302, b"")
        self.send_response(status)
        self.send_header("Location", FEED_PATH)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def feeds():
    with ThreadingHTTPServer(("127.0.0.1", 0), FeedHandler) as server:
        server.answer = (503, b"")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def service(tmp_path_factory, sandbox_kind, feeds):
    data = tmp_path_factory.mktemp("notices") / "data"
    data.mkdir()
    url = f"http://127.0.0.1:{feeds.server_port}/unguessable-redirect"
    (data / "nightdesk.toml").write_text(f'[calendars.team]\nurl = "{url}"\npoll_seconds = 0.5\n')
    own = {"alerts__token": TOKEN, "alerts__signing_secret": SIGNING_SECRET, "generic__secret": SECRET}
    with (
        ScriptedModel(lambda request: "Nothing.") as model,
        Service(data, **on_model(model), sandbox__kind=sandbox_kind, **own) as service,
    ):
        yield service


def post(service, source, body, headers):
    return httpx.post(f"{service.url}/hooks/{source}", content=body, headers=headers, trust_env=False, timeout=60)


def heard(service, prefix=""):
    return [trigger for trigger in service.items("/v1/triggers") if trigger["thread"].startswith(prefix)]


def grafana(body, age=None, secret=SIGNING_SECRET):
    headers = {} if age is None else {"x-grafana-alerting-signature-timestamp": str(int(time.time() - age))}
    signed = "".join(f"{stamp}:" for stamp in headers.values()).encode() + body
    return headers | {"x-grafana-alerting-signature": hmac.new(secret.encode(), signed, "sha256").hexdigest()}


def standard(body, name, age=0):
    then = datetime.now(UTC) - timedelta(seconds=age)
    signature = Webhook(SECRET).sign(name, then, body.decode())
    return {"webhook-id": name, "webhook-timestamp": str(int(then.timestamp())), "webhook-signature": signature}


def test_a_real_alertmanager_is_heard_once_for_each_change(service, tmp_path):
    def settles_at(count):
        eventually(lambda: len(heard(service, "Latency")) >= count)
        before = manager.count("notifications_total")
        eventually(lambda: manager.count("notifications_total") >= before + 2)

    hosts = [{"alertname": "Latency", "host": host} for host in ("web-1", "web-2")]
    with Alertmanager(tmp_path, f"{service.url}/hooks/alerts", TOKEN) as manager:
        for count, labels in enumerate(hosts, 1):
            manager.send(labels, annotations={"summary": "Slow answers"})
            settles_at(count)
        for labels in reversed(hosts):
            manager.send(labels, endsAt=datetime.now(UTC).isoformat())
        eventually(lambda: heard(service, "Latency")[-1]["text"].startswith("Resolved"))
        manager.send(hosts[0])
        settles_at(4)
        assert manager.count("notifications_failed_total") == 0
    triggers = heard(service, "Latency")
    assert [trigger["text"].split(":")[0] for trigger in triggers] == ["Firing", "Firing", "Resolved", "Firing"]
    assert "(2 firing)" in triggers[1]["text"]
    assert len({(each["thread"], each["kind"], each["sender"], each["addressed"]) for each in triggers}) == 1
    assert service.settled(triggers[0]["id"])["state"] == "ignored"  # by the Router, so no rule dropped it


def test_each_credential_of_alerts_is_taken(service):
    basic = {"authorization": "Basic " + base64.b64encode(f"anyone:{TOKEN}".encode()).decode()}
    for number, sign in enumerate([lambda _: BEARER, lambda _: basic, grafana, lambda body: grafana(body, age=0)]):
        body = group(alert(f"host-{number}"), name="Taken")
        assert post(service, "alerts", body, sign(body)).is_success
    assert len(heard(service, "Taken")) == 4


def test_bad_requests_store_nothing(service):
    body, before = group(alert("a"), name="Refused"), len(heard(service))
    wrong = [{}, {"authorization": "Bearer no"}, {"authorization": "Basic ?a"}, {"authorization": b"Bearer \xff"}]
    for headers in [*wrong, grafana(body, secret="no"), grafana(body, age=400), grafana(b"{}")]:
        assert post(service, "alerts", body, headers).status_code == 401, headers
    garbled = standard(body, "1") | {"webhook-signature": "v1"}
    for headers in [{}, BEARER, standard(b"{}", "1"), standard(body, "1", age=400), garbled]:
        assert post(service, "generic", body, headers).status_code == 401, headers
    assert post(service, "alerts", b"nonsense", BEARER).status_code == 400
    assert post(service, "generic", b"[]", standard(b"[]", "2")).status_code == 400
    large = json.dumps({"text": "x" * 2**20}).encode()
    assert post(service, "generic", large, standard(large, "3")).status_code == 413
    assert len(heard(service)) == before


def test_a_legacy_rule_that_fires_again_is_news_and_its_reminders_are_not(service):
    for value, state in enumerate(["alerting", "alerting", "ok", "ok", "alerting", "alerting"]):
        body = {"ruleName": "Legacy", "state": state, "evalMatches": [{"metric": "load", "value": value}]}
        assert post(service, "alerts", json.dumps(body), BEARER).is_success
    assert [trigger["text"].split(":")[0] for trigger in heard(service, "Legacy")] == ["Firing", "Resolved", "Firing"]


def test_the_documented_sender_reports_ci(service):
    page = (ROOT / "docs/how-to/channels/generic.md").read_text()
    sender = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    env = environment() | {"HOOK_URL": f"{service.url}/hooks/generic", "HOOK_SECRET": SECRET}
    for status in ("failed", "failed", "success", "failed"):
        body = json.dumps(
            {"text": "Run ✗", "status": status, "workflow": "tests", "branch": "main"}, ensure_ascii=False
        )
        subprocess.run([sys.executable, "-c", sender, body], env=env, check=True, timeout=60)
    first, second, green, again = heard(service, "tests@main")
    assert (first["kind"], first["text"].splitlines()[0]) == ("ci", "Run ✗")
    assert first["thread"] == second["thread"] != again["thread"]
    assert (service.settled(first["id"])["state"], green["reason"]) == ("ignored", "ci_not_failed")


def test_any_signed_object_reaches_the_router_once(service):
    body = b'{"type": "backup.done", "data": {"size": 3}}'
    for _ in range(2):
        assert post(service, "generic", body, standard(body, "backup-1")).is_success
    (trigger,) = heard(service, "backup.done")
    assert service.settled(trigger["id"])["state"] == "ignored"


def test_a_feed_is_followed_and_its_faults_are_shown(service, feeds):
    def shown():
        return json.dumps(service.get("/v1/status"))

    eventually(lambda: "answered 503" in shown())
    soon, later = (f"DTSTART:{datetime.now(UTC) + timedelta(minutes=wait):%Y%m%dT%H%M%SZ}" for wait in (9, 90))
    entries = [event("Release", soon), event("Later", later), event("Past", "DTSTART:20200101T000000Z")]
    feeds.answer = (200, feed(*entries, event("Broken", "DTSTART:soon")))
    eventually(lambda: "Broken" in shown())
    broken, release = heard(service, "team/")
    assert (broken["reason"], release["kind"], release["sender"]) == ("unreadable", "reminder", "calendar:team")
    assert service.settled(release["id"])["state"] == "ignored"
    feeds.answer = (200, b" " * (10 * 2**20 + 1))
    eventually(lambda: "larger than 10 MiB" in shown())
    feeds.answer = (200, feed(*entries))
    eventually(lambda: "team: " not in shown())
    assert len(heard(service, "team/")) == 2
    assert "unguessable" not in service.log
