"""The generic channel, for scripts and other CI: any JSON object at `/hooks/generic`, signed as Standard Webhooks."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nightdesk.router.channels.base import Channel, Hook
from nightdesk.router.channels.generic.standard import StandardSignature
from nightdesk.router.channels.hub import Hub
from nightdesk.router.channels.payloads import MAX_NOTICE_CHARS, digest, field_lines, json_object, notice, thread_name
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base.text import clip
from nightdesk.shared.settings.channels import Alerts, FeedMode

SOURCE = "generic"
_CI_WORDS = {
    "success": ("passed", "succeeded"),
    "failure": ("failed", "error", "unstable"),
    "cancelled": ("canceled", "aborted"),
    "skipped": (),
    "queued": ("pending",),
    "running": ("started",),
}
_CI_STATUS = {word: status for status, others in _CI_WORDS.items() for word in (status, *others)}


def open_channel(hub: Hub) -> Channel | None:
    secret = hub.settings.generic.secret
    return Generic(hub, StandardSignature(secret, "generic.secret")) if secret else None


def parse(payload: bytes, event: str | None = None) -> list[Incoming]:
    return [_read(payload, Alerts(), None)]


def _read(payload: bytes, alerts: Alerts, mode: FeedMode | None) -> Incoming:
    body = json_object(payload)
    words, workflow, said = _text(body, "text"), _text(body, "workflow"), _text(body, "status").lower()
    # Anybody's JSON may have a `status`. Only in our own form does it speak of CI, where a success is dropped.
    status = _CI_STATUS.get(said) if words or workflow else None
    if status:
        name = "/".join(filter(None, [_text(body, "repository"), workflow or _text(body, "thread") or "ci"]))
        thread = thread_name("@".join(filter(None, [name, _text(body, "branch")])))
    else:
        thread = thread_name(_text(body, "thread") or _text(body, "type") or "events")
    rest = {name: value for name, value in body.items() if name not in ("text", "thread") or not _text(body, name)}
    details = clip("\n".join(field_lines(rest, MAX_NOTICE_CHARS)), MAX_NOTICE_CHARS)
    return notice(
        source=SOURCE,
        kind="ci" if status else "alert",
        sender=SOURCE,
        thread=thread,
        room=thread if status else None,
        status=status or (said if said in ("firing", "resolved") else None),
        text="\n".join(filter(None, [clip(words, MAX_NOTICE_CHARS), details])) or "An event with no content",
        policy=alerts.policy_for([body, labels] if isinstance(labels := body.get("labels"), dict) else [body], mode),
    )


def _text(body: Mapping[str, Any], name: str) -> str:
    value = body.get(name)
    return str(value).strip() if type(value) in (str, int) else ""


class Generic(Channel):
    takes_hooks = True

    def __init__(self, hub: Hub, signature: StandardSignature) -> None:
        self._hub, self._signature = hub, signature

    def screen(self, headers: Mapping[str, str]) -> None:
        self._signature.screen(headers)

    async def receive(self, hook: Hook) -> None:
        self._signature.check(hook)
        settings = self._hub.settings
        trigger = await asyncio.to_thread(_read, hook.body, settings.alerts, settings.generic.mode)
        await self._hub.accept(replace(trigger, key=digest(hook.headers["webhook-id"])))
