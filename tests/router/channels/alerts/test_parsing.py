"""What alerts and generic events become."""

import json
from types import SimpleNamespace

import pytest

from nightdesk.router.channels.alerts import channel
from nightdesk.router.channels.base import UnreadableError
from nightdesk.router.channels.generic import channel as generic
from nightdesk.router.channels.payloads import MAX_NOTICE_CHARS
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings.main import Settings
from tests.support.services.notices import alert, group
from tests.support.services.samples import samples

SAMPLES = {
    "msteams-prom_post_request": ("high_memory_load", "Firing: high_memory_load (1 firing)", "usage with 23.28%"),
    "prombot-big_output": ("something_happend-server01.int-9100", "Firing: something_happend", "characters left out"),
    "prombot-emptyValue": ("empty_value-server01.int-9100", "Firing: empty_value", "Oops, empty value!"),
    "prombot-noGenURL": ("node_down", "Resolved: node_down (8 resolved)", "mail01.example.com has been down"),
    "prombot-production_example": ("483b197c-7fe8-11e6-b772-acb57db47f23", "Firing: LoadAverage", "Heartbeat ❤️"),
    "prombot-simpe": ("something_happend-server01.int-9100", "Firing: something_happend", "Oops, something"),
    "zulip-alert": ("alerts", "Firing: High CPU Temperature (2 firing)", "17.625C"),
    "zulip-single_alert_firing": ("DiskSpaceRunningLow-web-prod-02-warning", "Firing: DiskSpace", "team=devops"),
    "zulip-single_alert_resolved": ("alerts", "Resolved: High CPU Temperature", "host=andromeda"),
    "zulip-alert_multiple_v8": ("alerts", "Firing: High memory usage, High CPU usage (2 firing)", "zone=eu-1"),
    "zulip-alert_no_alertname_v11": ("Memory-copy-device", "Firing: Memory (copy)", "viewPanel=2"),
    "zulip-alert_ok_v7": ("Test-rule", "Resolved: Test rule", "High value = 0"),
    "zulip-alert_v8": ("alerts", "Resolved: TestAlert", "and 1 more"),
    "zulip-alert_values_v11": ("Memory-copy-device", "Firing: Memory (copy)", "value=2.473545728e+09"),
}


def one(payload):
    (trigger,) = channel.parse(payload)
    return trigger


def sent(**body):
    (trigger,) = generic.parse(json.dumps(body).encode())
    return trigger


def test_every_sample_is_one_readable_alert():
    for path in samples("alertmanager/*") + samples("grafana/*"):
        trigger, (thread, opening, detail) = one(path.read_bytes()), SAMPLES[path.stem]
        assert (trigger.kind, trigger.role, trigger.sender) == ("alert", "bot", path.parent.name)
        assert (trigger.addressed, trigger.address, trigger.drop) == (False, None, None)
        assert (trigger.thread.rpartition("-")[0], trigger.status) == (thread, opening.partition(":")[0].lower())
        assert trigger.text.startswith(opening)
        assert detail in trigger.text
        assert "0001-01-01" not in trigger.text


def test_only_a_change_in_what_fires_is_news():
    first, second = alert("a"), alert("b")
    assert one(group(first, second)).key == one(group(second, alert("a", value="97%"), externalURL="peer")).key
    assert one(group(first, alert("b", "resolved"))).key == one(group(first)).key
    story = [[first], [first, second], [alert("a", "resolved")], [alert("a", since="2030-01-02T00:00:00Z")]]
    triggers = [one(group(*step)) for step in story] + [one(group(first, truncatedAlerts=1))]
    assert len({trigger.key for trigger in triggers}) == 5
    assert len({trigger.thread for trigger in triggers}) == 1
    assert one(group(first, groupKey="another route")).thread != triggers[0].thread


def test_a_huge_group_is_bounded_and_shows_its_newest_alert():
    old = [alert(f"host-{number}", summary="x" * 5000) for number in range(999)]
    text = one(group(*old, alert("newest", since="2030-06-01T00:00:00Z"))).text
    assert len(text) <= MAX_NOTICE_CHARS
    assert "host=newest" in text
    assert text.endswith(f"and {1000 - text.count('- firing')} more")


def test_what_is_no_alert_is_dropped_with_a_reason():
    assert one(b'{"hello": 1}').drop == "unknown_event"
    assert one(b'{"ruleName": "Load", "state": "paused"}').drop == "not_firing"
    assert one(b'{"ruleName": "Load", "state": "no_data", "evalMatches": null}').text == "Firing: Load (no data)"


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (b"", "not JSON"),
        (b"\xff", "not JSON"),
        (b"[" * 10**5, "not JSON"),
        (b"[]", "object"),
        (b'{"alerts": 1}', "list"),
    ],
    ids=range(5),
)
def test_a_malformed_body_names_its_fault(payload, cause):
    with pytest.raises(UnreadableError, match=cause):
        channel.parse(payload)


@pytest.mark.parametrize(("said", "status"), [("FAILED", "failure"), ("success", "success"), ("aborted", "cancelled")])
def test_a_ci_status_goes_to_its_workflow_and_branch(said, status):
    trigger = sent(text="Build 7", status=said, repository="shop", workflow="tests", branch="main", thread="other")
    assert (trigger.kind, trigger.status, trigger.role, trigger.addressed) == ("ci", status, "bot", False)
    assert trigger.thread == trigger.room == "shop/tests@main"
    assert trigger.text == f"Build 7\nstatus: {said}\nrepository: shop\nworkflow: tests\nbranch: main"


def test_any_other_object_is_an_alert_in_readable_text():
    foreign = sent(type="backup.done", status="success", data={"größe": 3}, text=["a"])
    assert (foreign.kind, foreign.thread, foreign.status, foreign.room) == ("alert", "backup.done", None, None)
    assert foreign.text == 'type: backup.done\nstatus: success\ndata: {"größe": 3}\ntext: ["a"]'
    assert (sent().thread, sent().text) == ("events", "An event with no content")
    assert sent(text="Back", thread="disk", status="resolved").status == "resolved"
    long = [sent(text="x" * 10**6, thread="y" * 999 + end) for end in "12"]
    assert long[0].thread != long[1].thread
    assert len(long[0].thread) < 130
    assert len(long[0].text) < MAX_NOTICE_CHARS + 100


@pytest.mark.parametrize("secret", ["whsec_c2hvcnQ=", "a password, however long it may be, is no key"])
def test_a_secret_that_is_no_key_is_refused(secret):
    with pytest.raises(UserError, match="base64"):
        generic.open_channel(SimpleNamespace(settings=Settings.model_validate({"generic": {"secret": secret}})))
