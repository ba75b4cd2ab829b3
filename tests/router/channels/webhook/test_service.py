"""Webhooks that the settings describe, through the real command."""

import base64
import hmac
import json
import re
import time
from datetime import UTC, datetime

import httpx
import pytest
from standardwebhooks import Webhook

from nightdesk.bench.model import ScriptedModel, call
from tests.router.channels.webhook import events
from tests.support import launch
from tests.support.paths import ROOT
from tests.support.scripts import done
from tests.support.service import Service, environment, eventually, on_model

pytestmark = pytest.mark.xdist_group("webhooks")

SECRET = "whsec_" + base64.b64encode(b"a secret for the webhook tests").decode()
MANUAL = re.findall(r"(?s)```toml\n(.*?)```", (ROOT / "docs/how-to/channels/webhook.md").read_text())
SETTINGS = re.sub('secret = ".*"', f'secret = "{SECRET}"', "".join(MANUAL))
SETTINGS += "".join(
    f'[webhooks.{name}]\nsecret = "{SECRET}"\n{lines}\n'
    for name, lines in {
        "pagerduty": 'preset = "pagerduty"',
        "linear": 'preset = "linear"',
        "jira": 'preset = "jira"',
        "bearer": 'signed = "token"',
        "keyed": 'signed = "token"\nheader = "X-Key"\nprefix = "Key "',
        "standard": 'signed = "standard"',
        "base64": 'signed = "hmac"\nheader = "X-Mac"\nencoding = "base64"\nalgorithm = "sha512"',
    }.items()
)
DOWN = {"id": "d1", "monitor": {"name": "shop", "url": "https://shop.example.com"}, "state": "down", "reason": "502"}


def mac(body, secret, algorithm="sha256"):
    return hmac.digest(secret.encode(), body, algorithm)


def timed(body, secret, age=0):
    now = int(time.time() - age)
    return {"billing-signature": f"t={now},v1={mac(f'{now}.'.encode() + body, secret).hex()},v0=00"}


def standard(body, secret):
    now, name = datetime.now(UTC), str(hash(body))
    signature = Webhook(secret).sign(name, now, body.decode())
    return {"webhook-id": name, "webhook-timestamp": str(int(now.timestamp())), "webhook-signature": signature}


SENDERS = {
    "sentry": (events.sentry_issue("created"), lambda body, key: {"sentry-hook-signature": mac(body, key).hex()}),
    "pagerduty": (
        events.pagerduty("triggered", 0, "low"),
        lambda body, key: {"x-pagerduty-signature": f"v1={'0' * 64},v1={mac(body, key).hex()}"},
    ),
    "linear": (events.linear_issue("create"), lambda body, key: {"linear-signature": mac(body, key).hex()}),
    "jira": (
        events.jira("jira:issue_created"),
        lambda body, key: {"x-hub-signature": f"sha256={mac(body, key).hex()}"},
    ),
    "uptime": (DOWN, lambda body, key: {"x-signature": f"sha256={mac(body, key).hex().upper()}"}),
    "billing": ({"id": "b1", "type": "payout.failed"}, timed),
    "standard": ({"n": 1}, standard),
    "bearer": ({"n": 1}, lambda body, key: {"authorization": f"Bearer {key}"}),
    "keyed": ({"n": 1}, lambda body, key: {"x-key": f"Key {key}"}),
    "base64": ({"n": 1}, lambda body, key: {"x-mac": base64.b64encode(mac(body, key, "sha512")).decode()}),
}
WITHOUT_A_KEY = ("bearer", "keyed", "base64")


def script(request):
    if request.role != "router":
        return done(" ".join(f"Looked into: {each['text']}" for each in request.triggers))
    pages = [each["trigger"] for each in request.triggers if each.get("mode") == "investigate"]
    return call("dispatch", triggers=pages, brief="Find the cause.") if pages else "Nothing."


@pytest.fixture(scope="module")
def service(tmp_path_factory, sandbox_kind):
    (data := tmp_path_factory.mktemp("webhooks") / "data").mkdir()
    (data / "nightdesk.toml").write_text(SETTINGS)
    with ScriptedModel(script) as model, Service(data, **on_model(model), sandbox__kind=sandbox_kind) as service:
        yield service


def post(service, name, body, headers):
    url = f"{service.url}/hooks/webhook/{name}"
    return httpx.post(url, content=body, headers=headers, trust_env=False, timeout=60)


def send(service, name, event):
    return post(service, name, body := json.dumps(event).encode(), SENDERS[name][1](body, SECRET)).raise_for_status()


def heard(service, name):
    return [each for each in service.items("/v1/triggers") if each["sender"] == f"webhook:{name}"]


@pytest.mark.parametrize("name", SENDERS)
def test_only_the_holder_of_the_secret_is_heard(service, name):
    event, sign = SENDERS[name]
    body, before = json.dumps(event).encode(), len(heard(service, name))
    refused = [post(service, name, body, headers) for headers in ({}, sign(body, SECRET.replace("YS", "Yi")))]
    if name not in ("bearer", "keyed"):
        refused.append(post(service, name, body + b" ", sign(body, SECRET)))
    assert {each.status_code for each in refused} == {401}
    assert len(heard(service, name)) == before
    assert [send(service, name, event).status_code for _ in range(2)] == [200, 200]
    new = heard(service, name)[before:]
    assert len(new) == (2 if name in WITHOUT_A_KEY else 1)
    assert {(each["kind"], each["addressed"], each["state"] == "dropped") for each in new} == {("alert", False, False)}


def test_an_old_signature_a_stranger_s_name_and_a_body_that_is_not_json_are_refused(service):
    old = post(service, "billing", b"{}", timed(b"{}", SECRET, age=400))
    assert (old.status_code, "five minutes" in old.text) == (401, True)
    assert post(service, "nobody", b"{}", {}).status_code == 404
    bad = post(service, "bearer", b"up=false", {"authorization": f"Bearer {SECRET}"})
    assert (bad.status_code, "not JSON" in bad.text) == (400, True)


def test_a_mapping_that_matches_nothing_is_a_drop_that_people_can_read(service):
    send(service, "uptime", {"id": "d2", "state": "down", "reason": "timed out"})
    trigger = heard(service, "uptime")[-1]
    assert (trigger["state"], trigger["reason"]) == ("dropped", "unmatched")
    assert trigger["text"].startswith("webhooks.uptime.thread matches nothing: monitor.name\n")
    assert "nightdesk parse webhook:NAME" in service.page("/triggers?state=dropped")


def test_a_page_is_investigated_and_its_end_is_only_recorded(service):
    send(service, "pagerduty", events.pagerduty("triggered", 1))
    session = service.session_of(heard(service, "pagerduty")[-1]["id"])
    service.reaches(session, "done")
    assert eventually(lambda: [text for text in service.texts() if "Looked into" in text and "service: Shop" in text])
    send(service, "pagerduty", events.pagerduty("resolved", 2))
    assert heard(service, "pagerduty")[-1]["reason"] == "resolved, with no investigation under way"


def command(tmp_path, settings, *arguments):
    (tmp_path / "nightdesk.toml").write_text(settings)
    return launch.run([launch.NIGHTDESK, *arguments, "--data", tmp_path], env=environment())


def parse(tmp_path, source, event, *more, settings=SETTINGS):
    (file := tmp_path / "event.json").write_text(json.dumps(event), "utf-8-sig")
    return command(tmp_path, settings, "parse", source, file, *more)


def test_parse_tries_a_webhook_or_a_preset_offline(tmp_path):
    own = json.loads(parse(tmp_path, "webhook:uptime", DOWN).stdout)
    assert (own["thread"], own["status"], own["state"]) == ("uptime/shop", "firing", "pending")
    assert own["text"] == "shop is down\nreason: 502\nlink: https://shop.example.com"
    preset = json.loads(parse(tmp_path, "webhook:jira", events.jira("jira:issue_created"), settings="").stdout)
    assert preset["thread"] == "jira/SHOP-9"
    settings = "[webhooks.own]\nthread = \"header('x-event')\""
    headed = parse(tmp_path, "webhook:own", DOWN, "--header", "X-Event", "push", settings=settings)
    assert json.loads(headed.stdout)["thread"] == "own/push"


@pytest.mark.parametrize(
    ("source", "settings", "error"),
    [
        ("sentry", "", "or webhook:NAME"),
        ("webhook:centry", "", "There are: sentry, pagerduty, linear, jira"),
        ("webhook:own", '[webhooks.own]\nthread = "a[."', "webhooks.own.thread: must be JMESPath"),
    ],
)
def test_parse_names_what_is_wrong(tmp_path, source, settings, error):
    result = parse(tmp_path, source, {}, settings=settings)
    assert result.returncode
    assert error in result.stderr


@pytest.mark.parametrize(
    ("lines", "error"),
    [
        ('preset = "jira"', "needs a `secret`"),
        (f'secret = "{SECRET}"', "a `preset` or `signed`"),
        (f'secret = "{SECRET}"\nsigned = "hmac"', "needs the `header`"),
        (f'secret = "{SECRET}"\npreset = "jira"\ntime_header = "X-Time"', "{time} in `content`"),
    ],
)
def test_a_webhook_that_could_not_be_checked_stops_the_start(tmp_path, lines, error):
    result = command(tmp_path, f"[webhooks.own]\n{lines}", "up", "--port", "0")
    assert result.returncode
    assert error in result.stderr
