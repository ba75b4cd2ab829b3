"""Parses Alertmanager's and Grafana's notifications. Each becomes one trigger, on its alert group's thread."""

from collections.abc import Mapping
from functools import partial
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from nightdesk.router.channels.base import UnreadableError
from nightdesk.router.channels.payloads import MAX_NOTICE_CHARS, digest, field_lines, json_object, notice, slug
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base.errors import describe_invalid
from nightdesk.shared.base.text import clip, headline
from nightdesk.shared.settings.channels import Alerts

SOURCE = "alerts"
_SHOWN = 20  # alerts of one group
_RULE_STATES = {"alerting": "firing", "no_data": "firing", "ok": "resolved"}

Status = Literal["firing", "resolved"]

_alert = partial(notice, source=SOURCE, kind="alert")


class _Part(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: to_camel(name).replace("Url", "URL"), coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: object) -> object:
        """Drop null fields, because Go writes an empty map or list as null."""
        return {name: each for name, each in value.items() if each is not None} if isinstance(value, dict) else value


class _Alert(_Part):
    status: Status | None = None  # old versions give only the group's
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    starts_at: str = ""
    ends_at: str = ""
    generator_url: str = ""
    value_string: str = ""
    panel_url: str = ""
    dashboard_url: str = ""


class _Group(_Part):
    status: Status
    alerts: list[_Alert]
    group_key: str = ""
    group_labels: dict[str, str] = {}
    common_labels: dict[str, str] = {}
    common_annotations: dict[str, str] = {}
    truncated_alerts: int = 0
    org_id: str | None = None  # only Grafana has one


class _Match(_Part):
    metric: str = ""
    value: str = "no value"
    tags: dict[str, str] = {}


class _Rule(_Part):
    """A notification from Grafana's legacy alerting."""

    model_config = ConfigDict(alias_generator=to_camel)

    state: str
    rule_name: str
    rule_id: str = ""
    org_id: str = ""
    rule_url: str = ""
    message: str = ""
    tags: dict[str, str] = {}
    eval_matches: list[_Match] = []


def read(payload: bytes, settings: Alerts) -> tuple[Incoming, bool]:
    """Return the trigger, and whether its key tells one firing from the next (Grafana's legacy alerts don't)."""
    body = json_object(payload)
    try:
        if "alerts" in body:
            return _of_group(_Group.model_validate(body), settings), True
        if "ruleName" in body:
            return _of_rule(_Rule.model_validate(body), settings), False
    except ValidationError as error:
        raise UnreadableError(f"The alert can't be read: {describe_invalid(error.errors(), '')}") from None
    text = clip("\n".join(field_lines(body)), MAX_NOTICE_CHARS) or "{}"
    return _alert(sender="alerts", thread="unknown", text=text, key=digest(body), drop="unknown_event"), True


def _of_group(group: _Group, settings: Alerts) -> Incoming:
    firing = [alert for alert in group.alerts if (alert.status or group.status) == "firing"]
    resolved = [alert for alert in group.alerts if (alert.status or group.status) == "resolved"]
    identity = digest(group.org_id, group.group_key, group.group_labels)
    # Resolved alerts leave a firing group after one notification, and annotations change with each value. Neither
    # is in the key, or the next repeat would pass for news.
    members = sorted(digest(alert.labels, alert.starts_at) for alert in firing or resolved)
    values = [value for _, value in sorted(group.group_labels.items(), key=lambda at: (at[0] != "alertname", at[0]))]
    return _alert(
        sender="alertmanager" if group.org_id is None else "grafana",
        thread=f"{slug(' '.join(values)) or 'alerts'}-{identity[:6]}",
        text=_describe(group, firing, resolved),
        key=digest(identity, group.status, members, group.truncated_alerts),
        status=group.status,
        policy=settings.policy_for([group.common_labels, *(a.labels for a in firing or resolved)], settings.mode),
    )


def _describe(group: _Group, firing: list[_Alert], resolved: list[_Alert]) -> str:
    names = dict.fromkeys(
        labels.get("alertname") for labels in (group.common_labels, *(a.labels for a in group.alerts))
    )
    title = headline(", ".join(filter(None, names))) or "alerts"
    counts = [f"{len(some)} {word}" for some, word in ((firing, "firing"), (resolved, "resolved")) if some]
    shared = _own(group.common_labels, {"alertname": title})
    head = [f"{group.status.capitalize()}: {title} ({', '.join(counts) or 'none listed'})"]
    text = clip("\n".join(head + field_lines({"labels": _pairs(shared)} | group.common_annotations)), 3000)
    # The newest come first, since they are why a group that was firing already is news.
    listed = [("firing", alert) for alert in sorted(firing, key=lambda alert: alert.starts_at, reverse=True)]
    listed += [("resolved", alert) for alert in resolved]
    left = len(listed) + group.truncated_alerts
    for status, alert in listed[:_SHOWN]:
        entry = _entry(group, status, alert)
        if len(text) + len(entry) > MAX_NOTICE_CHARS - 50:
            break
        text, left = f"{text}\n{entry}", left - 1
    return f"{text}\n... and {left} more" if left > 0 else text


def _entry(group: _Group, status: str, alert: _Alert) -> str:
    times = f"since {alert.starts_at}" if alert.starts_at else ""
    if status == "resolved":
        times = f"at {alert.ends_at}" if alert.ends_at[:4] not in ("", "0001") else ""
    details = {"labels": _pairs(_own(alert.labels, group.common_labels))}
    details |= _own(alert.annotations, group.common_annotations)
    details |= {"values": alert.value_string, "source": alert.generator_url}
    details |= {"dashboard": alert.panel_url or alert.dashboard_url}
    return clip("\n  ".join([f"- {status} {times}".strip(), *field_lines(details)]), 3000)


def _of_rule(rule: _Rule, settings: Alerts) -> Incoming:
    status = _RULE_STATES.get(rule.state)
    identity = digest(rule.org_id, rule.rule_id, rule.rule_name)
    lines = [f"{(status or rule.state).capitalize()}: {rule.rule_name}{' (no data)' * (rule.state == 'no_data')}"]
    lines += field_lines({"message": rule.message, "labels": _pairs(rule.tags), "source": rule.rule_url})
    lines += [f"- {match.metric} = {match.value} {_pairs(match.tags)}".strip() for match in rule.eval_matches[:_SHOWN]]
    if len(rule.eval_matches) > _SHOWN:
        lines.append(f"... and {len(rule.eval_matches) - _SHOWN} more")
    return _alert(
        sender="grafana",
        thread=f"{slug(rule.rule_name) or 'alerts'}-{identity[:6]}",
        text=clip("\n".join(lines), MAX_NOTICE_CHARS),
        key=digest(identity, rule.state, sorted(digest(match.metric, match.tags) for match in rule.eval_matches)),
        status=status,
        policy=settings.policy_for([rule.tags], settings.mode),
        drop=None if status else "not_firing",
    )


def _own(pairs: Mapping[str, str], shared: Mapping[str, str]) -> dict[str, str]:
    """Return the pairs that differ from those that the whole group shares."""
    return {name: value for name, value in pairs.items() if shared.get(name) != value}


def _pairs(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in labels.items())
