"""The generic channel, for scripts and other CI: any JSON object at `/hooks/generic`, signed as Standard Webhooks."""

import asyncio
import base64
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from standardwebhooks.webhooks import Webhook, WebhookVerificationError

from nightdesk.router.channels.base import Channel, Hook, UnverifiedError
from nightdesk.router.channels.hub import Hub
from nightdesk.router.channels.payloads import MAX_NOTICE_CHARS, digest, field_lines, json_object, notice
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import clip, headline
from nightdesk.shared.settings.channels import Alerts, FeedMode

SOURCE = "generic"
_MIN_KEY_BYTES = 24  # the standard's
_HEADERS = ("webhook-id", "webhook-timestamp", "webhook-signature")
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
    if not (secret := hub.settings.generic.secret):
        return None
    # The library skips whatever is not base64, so a password would silently become some other, shorter key.
    encoded = secret.get_secret_value().removeprefix("whsec_").rstrip("=")
    try:
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        key = b""
    if len(key) < _MIN_KEY_BYTES:
        raise UserError(
            f"generic.secret must be {_MIN_KEY_BYTES} or more bytes in base64. "
            'Make one with: echo "whsec_$(openssl rand -base64 32)"'
        )
    return Generic(hub, Webhook(key))


def parse(payload: bytes, event: str | None = None) -> list[Incoming]:
    return [_read(payload, Alerts(), None)]


def _read(payload: bytes, alerts: Alerts, mode: FeedMode | None) -> Incoming:
    body = json_object(payload)
    words, workflow, said = _text(body, "text"), _text(body, "workflow"), _text(body, "status").lower()
    # Anybody's JSON may have a `status`. Only in our own form does it speak of CI, where a success is dropped.
    status = _CI_STATUS.get(said) if words or workflow else None
    if status:
        name = "/".join(filter(None, [_text(body, "repository"), workflow or _text(body, "thread") or "ci"]))
        thread = _name("@".join(filter(None, [name, _text(body, "branch")])))
    else:
        thread = _name(_text(body, "thread") or _text(body, "type") or "events")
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


def _name(text: str) -> str:
    """Return the text as a thread's name. A shortened name gets a hash, so names that begin alike stay apart."""
    return text if text == headline(text) else f"{headline(text)}-{digest(text)[:6]}"


class Generic(Channel):
    takes_hooks = True

    def __init__(self, hub: Hub, verifier: Webhook) -> None:
        self._hub, self._verifier = hub, verifier

    def screen(self, headers: Mapping[str, str]) -> None:
        if missing := [name for name in _HEADERS if not headers.get(name)]:
            raise UnverifiedError(f"the request lacks {', '.join(missing)}")

    async def receive(self, hook: Hook) -> None:
        try:
            self._verifier.verify(hook.body, dict(hook.headers), json_parse=False)
        except WebhookVerificationError as error:
            raise UnverifiedError(str(error).lower()) from None
        settings = self._hub.settings
        trigger = await asyncio.to_thread(_read, hook.body, settings.alerts, settings.generic.mode)
        await self._hub.accept(replace(trigger, key=digest(hook.headers["webhook-id"])))
