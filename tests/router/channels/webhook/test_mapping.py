import json

import pytest

from nightdesk.router.channels.base import UnreadableError
from nightdesk.router.channels.webhook import mapping
from nightdesk.shared.settings.channels import Webhook
from tests.router.channels.webhook import events as e
from tests.router.on_call.night import Night, ignores


def read(body, headers=None, **settings):
    hook = mapping.with_preset(Webhook(**settings))
    return mapping.read(settings.get("preset", "own"), hook, json.dumps(body).encode(), headers or {})


def one(body, **settings):
    (trigger,) = read(body, **settings)
    return trigger


STORIES = {
    "sentry": [
        (e.sentry_issue("created"), "issue/501", "firing", False),
        (e.sentry_alert(), "issue/501", "firing", False),
        (e.sentry_alert("e2"), "issue/501", "firing", False),
        (e.sentry_issue("resolved"), "issue/501", "resolved", False),
        (e.sentry_issue("unresolved", lastSeen="later", level="fatal"), "issue/501", "firing", True),
        (e.sentry_issue("resolved", lastSeen="later"), "issue/501", "resolved", False),
        (e.sentry_metric("warning"), "alert/3", "firing", False),
        (e.sentry_metric("critical"), "alert/3", "firing", True),
        (e.sentry_metric("resolved"), "alert/3", "resolved", False),
    ],
    "pagerduty": [
        (e.pagerduty("triggered", 1), "Q1", "firing", True),
        (e.pagerduty("annotated", 2), "Q1", "news", False),
        (e.pagerduty("resolved", 3), "Q1", "resolved", True),
        (e.pagerduty("reopened", 4, "low"), "Q1", "firing", False),
    ],
    "linear": [
        (e.linear_issue("create"), "uuid-1", "news", False),
        (e.linear_comment(), "uuid-1", "news", False),
        (e.linear_issue("update", "started", {"priority": 0}), "uuid-1", "news", False),
        (e.linear_issue("update", "completed", {"stateId": "1"}), "uuid-1", "resolved", False),
    ],
    "jira": [
        (e.jira("jira:issue_created"), "SHOP-9", "news", False),
        (e.jira_change("priority", "new"), "SHOP-9", "news", False),
        (e.jira_change("status", "done"), "SHOP-9", "resolved", False),
        (e.jira("comment_created", "done", comment={"id": "1", "body": "It is back."}), "SHOP-9", "news", False),
    ],
}


@pytest.mark.parametrize("preset", mapping.presets())
def test_a_preset_follows_one_matter_on_one_thread(preset):
    triggers = [one(body, preset=preset) for body, *_ in STORIES[preset]]
    assert [(each.drop, each.thread, each.status, each.policy.mode == "investigate") for each in triggers] == [
        (None, f"{preset}/{thread}", status, page) for _, thread, status, page in STORIES[preset]
    ]
    assert len({each.key for each in triggers} - {None}) == len(triggers)


def test_the_settings_offer_each_preset():
    assert set(Webhook.model_json_schema()["properties"]["preset"]["anyOf"][0]["enum"]) == set(mapping.presets())


def test_models_read_the_stack_and_not_the_visitor_s_data():
    assert one(e.sentry_alert(), preset="sentry").text.splitlines() == [
        "triggered KeyError: 'vat'",
        "level: error",
        "rule: New errors",
        "at cart/views.py 8",
        "at cart/totals.py 31 add_tax",
    ]


def test_a_second_try_has_the_same_key_though_its_time_differs():
    assert len({one(e.linear_issue("create", sent=sent), preset="linear").key for sent in (1, 2)}) == 1


@pytest.mark.parametrize(
    ("preset", "body"),
    [
        ("sentry", e.sentry_issue("assigned")),
        ("sentry", {"action": "created", "data": {"installation": {}}}),
        (
            "sentry",
            {"action": "triggered", "data": e.sentry_issue("", level="fatal")["data"] | {"activity": {"id": 1}}},
        ),
        ("jira", {"webhookEvent": "comment_created", "comment": {"id": "1", "body": "twice"}}),
        ("pagerduty", e.pagerduty("acknowledged", 1)),
        ("pagerduty", {"event": {"event_type": "pagey.ping"}}),
        ("linear", e.linear_issue("update", was={"sortOrder": 4})),
        ("jira", e.jira_change("Rank", "new")),
        ("jira", e.jira("jira:issue_created", fields={"security": {"name": "Leads"}})),
        ("jira", e.jira("comment_created", comment={"id": "1", "body": "twice", "visibility": {"type": "role"}})),
    ],
)
def test_an_unwanted_event_is_recorded_without_its_words(preset, body):
    trigger = one(body, preset=preset)
    assert (trigger.drop, trigger.thread) == ("unwanted", f"{preset} (dropped)")
    assert trigger.text.startswith(f"webhooks.{preset}.when does not hold: ")
    assert "twice" not in trigger.text


@pytest.mark.parametrize("setting", ["thread", "text", "key", "status"])
@pytest.mark.parametrize("expression", ["missing", "empty", "[missing]", "nothing[]"])
def test_an_expression_that_matches_nothing_is_named(setting, expression):
    trigger = one({"name": "disk", "empty": " ", "nothing": []}, **{setting: expression})
    assert trigger.drop == "unmatched"
    assert trigger.text.startswith(f'webhooks.own.{setting} matches nothing: {expression}\n{{"name": "disk"')


def test_a_key_that_matches_in_part_is_not_taken_for_a_duplicate():
    assert one({"type": "down", "id": 1}, key="[type, idd]").drop == "unmatched"


@pytest.mark.parametrize(
    "expression", ["join(' ', [name, missing])", "no_such(name)", "name > `1`", "ceil(to_number('inf'))"]
)
def test_an_expression_that_fails_is_named(expression):
    trigger = one({"name": "disk"}, thread=expression)
    assert trigger.drop == "unmatched"
    assert trigger.text.startswith("webhooks.own.thread fails (")


def test_zero_and_false_are_values():
    trigger = one({"id": 0, "up": False}, when="id", thread="id", key="id", status="up", firing=["false"])
    assert (trigger.drop, trigger.thread, trigger.status) == (None, "own/0", "firing")


def test_with_no_mapping_the_whole_body_is_read_and_each_delivery_is_new():
    trigger = one({"host": "db-1", "free": {"percent": 3}})
    assert (trigger.thread, trigger.text, trigger.key) == ("own", 'host: db-1\nfree: {"percent": 3}', None)


def test_a_list_is_many_events_and_headers_can_be_read():
    triggers = read([{"id": 1}, {"id": 2}], {"x-event": "bounce"}, thread="[header('X-Event'), id]")
    assert [each.thread for each in triggers] == ["own/bounce/1", "own/bounce/2"]
    with pytest.raises(UnreadableError, match="lists 1001 events, and the limit is 1000"):
        read([{}] * 1001)


def test_a_setting_replaces_the_preset_s():
    trigger = one(e.pagerduty("triggered", 1), preset="pagerduty", page="`false`", space="private:member-1")
    assert (trigger.policy.mode, trigger.space, trigger.status) == ("proactive", "private:member-1", "firing")


def test_a_sentry_alert_is_heard_without_the_fields_that_only_some_servers_send():
    alert, metric = e.sentry_alert(), e.sentry_metric("critical")
    del alert["data"]["triggered_rule"], alert["data"]["event"]["issue_id"], metric["data"]["description_text"]
    alert["data"]["event"]["issue_url"] = "https://sentry.example.com/api/0/issues/501/"
    assert [one(body, preset="sentry").drop for body in (alert, metric)] == [None, None]


def test_a_jira_comment_is_heard_once_in_whichever_form_it_comes():
    comment = {"id": "7", "body": "It is back.", "author": {"displayName": "member-1"}}
    cloud = one(e.jira("comment_created", "done", comment=comment), preset="jira")
    update = e.jira("jira:issue_updated", "done", comment=comment, issue_event_type_name="issue_commented")
    assert one(update, preset="jira") == cloud
    assert cloud.text == "Comment on SHOP-9 Tax is wrong\nby: member-1\nstatus: Some status\nIt is back."


def test_a_jira_change_says_what_changed():
    change = e.jira_change("priority", "new")
    change["changelog"]["items"][0]["fromString"] = "Low"
    assert one(change, preset="jira").text.startswith("Change of SHOP-9 Tax is wrong\npriority was Low\n")


def test_a_when_that_fails_keeps_none_of_the_body():
    trigger = one({"title": "Salaries"}, when="abs(title)")
    assert (trigger.drop, trigger.text) == ("unmatched", "webhooks.own.when fails: abs(title)")


def test_a_body_that_is_nested_too_deeply_is_refused():
    with pytest.raises(UnreadableError, match="nested too deeply"):
        mapping.read("own", Webhook(), b"[" * 700 + b"]" * 700, {})


def test_the_router_is_shown_a_ticket_as_news_unless_it_is_a_page(world):
    night, ticket = Night(world), e.jira("jira:issue_created")
    night.router = ignores
    night.hear(one(ticket, preset="jira"))
    night.hear(one(e.sentry_alert(), preset="sentry"))
    night.wait(30)
    night.hear(one(e.jira_change("priority", "new"), preset="jira", page="`true`"))
    night.wait(30)
    shown = [(line["kind"], line.get("status")) for lines in night.batches for line in lines if "trigger" in line]
    assert shown == [("news", None), ("alert", "firing"), ("alert", None)]


def test_a_note_on_a_resolved_incident_does_not_keep_its_investigation_going(world):
    night = Night(world)
    night.hear(one(e.pagerduty("triggered", 1), preset="pagerduty"))
    night.wait()
    for number, kind in enumerate([*["annotated"] * 3, "resolved", "annotated"], 2):  # the last two are gathered
        night.hear(one(e.pagerduty(kind, number), preset="pagerduty"))
    night.wait(30)
    assert "All of this incident's alerts have resolved" in night.given
