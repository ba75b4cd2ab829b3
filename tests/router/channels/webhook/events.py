"""Events in the shapes that each service's documentation gives."""


def sentry_issue(action, **fields):
    issue = {"id": "501", "shortId": "SHOP-4", "title": "KeyError: 'vat'", "culprit": "cart.totals in add_tax"}
    issue |= {"level": "error", "count": "3", "userCount": 2, "lastSeen": "2026-03-01T10:00:00Z"}
    issue |= {"project": {"slug": "shop"}, "web_url": "https://sentry.example.com/issues/501/"}
    return {"action": action, "data": {"issue": issue | fields}, "installation": {"uuid": "1"}}


def sentry_alert(event_id="e1"):
    frames = [{"filename": "cart/views.py", "lineno": 8, "function": None}]
    frames += [{"filename": "cart/totals.py", "lineno": 31, "function": "add_tax", "vars": {"card": "4111"}}]
    event = {"event_id": event_id, "issue_id": "501", "title": "KeyError: 'vat'", "level": "error", "project": 7}
    event |= {"exception": {"values": [{"stacktrace": {"frames": frames}}]}, "request": {"cookies": "id=4111"}}
    return {"action": "triggered", "data": {"event": event, "triggered_rule": "New errors"}}


def sentry_metric(action):
    data = {"description_title": f"{action.title()}: Slow checkout", "description_text": "900 ms in the last minute"}
    return {"action": action, "data": data | {"metric_alert": {"id": "12", "alert_rule": {"id": "3"}}}}


def pagerduty(kind, number, urgency="high"):
    data = {"id": "Q1", "type": "incident", "title": "Checkout is down", "urgency": urgency, "priority": None}
    data |= {"service": {"summary": "Shop"}, "html_url": "https://pager.example.com/incidents/Q1"}
    if kind == "annotated":
        data = {"id": "N1", "content": "Rolled back", "incident": {"id": "Q1", "summary": "Checkout is down"}}
    return {"event": {"id": f"event-{number}", "event_type": f"incident.{kind}", "agent": None, "data": data}}


def linear_issue(action, state="unstarted", was=None, sent=1):
    data = {"id": "uuid-1", "identifier": "WEB-9", "title": "Tax is wrong", "description": "It is added twice."}
    data |= {"updatedAt": f"time of {state}", "state": {"name": state.title(), "type": state}, "labels": []}
    return {"type": "Issue", "action": action, "data": data, "updatedFrom": was, "webhookTimestamp": sent}


def linear_comment():
    issue = {"id": "uuid-1", "identifier": "WEB-9", "title": "Tax is wrong"}
    data = {"id": "uuid-2", "updatedAt": "now", "body": "Only in Norway.", "issueId": "uuid-1", "issue": issue}
    return {"type": "Comment", "action": "create", "data": data, "actor": {"name": "member-1"}}


def jira(event, category="new", fields=None, **more):
    known = {"summary": "Tax is wrong", "status": {"name": "Some status", "statusCategory": {"key": category}}}
    known |= {"description": "It is added twice.", "security": None}
    return {"webhookEvent": event, "issue": {"id": "10", "key": "SHOP-9", "fields": known | (fields or {})}} | more


def jira_change(field, category):
    return jira("jira:issue_updated", category, changelog={"id": f"of {field}", "items": [{"field": field}]})
