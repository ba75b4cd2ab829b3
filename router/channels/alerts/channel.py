"""The alerts channel, which takes Alertmanager's and Grafana's webhooks at `/hooks/alerts`."""

import asyncio
import hmac
import re
import time
from collections.abc import Mapping
from dataclasses import replace

from nightdesk.router.channels.alerts.parsing import read
from nightdesk.router.channels.base import Channel, Hook, UnverifiedError
from nightdesk.router.channels.hub import Hub
from nightdesk.router.channels.payloads import has_secret
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.settings import channels

SIGNATURE = "x-grafana-alerting-signature"
TIMESTAMP = "x-grafana-alerting-signature-timestamp"
_FRESH_SECONDS = 300


def open_channel(hub: Hub) -> Channel | None:
    return Alerts(hub) if hub.settings.alerts.token or hub.settings.alerts.signing_secret else None


def parse(payload: bytes, event: str | None = None) -> list[Incoming]:
    return [read(payload, channels.Alerts())[0]]


class Alerts(Channel):
    takes_hooks = True
    max_hook_bytes = 16 * 2**20  # neither sender has a cap of its own

    def __init__(self, hub: Hub) -> None:
        self._hub, self._settings = hub, hub.settings.alerts

    def screen(self, headers: Mapping[str, str]) -> None:
        signed = self._settings.signing_secret and SIGNATURE in headers
        if not (signed or has_secret(headers, self._settings.token)):
            raise UnverifiedError("the token or the signature is wrong or missing")

    async def receive(self, hook: Hook) -> None:
        if not has_secret(hook.headers, self._settings.token):
            self._check_signature(hook)
        trigger, dated = await asyncio.to_thread(read, hook.body, self._settings)
        if dated or trigger.drop:
            await self._hub.accept(trigger)
            return
        # Without times, only a count of the rule's changes tells a new firing from a reminder of the last.
        status, changes = (await self._hub.cursors()).get(trigger.thread, (None, 0))
        changes += status != trigger.status
        counted = replace(trigger, key=f"{trigger.key}/{changes}")
        await self._hub.accept(counted, cursors={trigger.thread: [trigger.status, changes]})

    def _check_signature(self, hook: Hook) -> None:
        secret, stamp = self._settings.signing_secret, hook.headers.get(TIMESTAMP)
        if not secret:
            raise UnverifiedError("the token is wrong or missing")
        signed = hook.body
        if stamp is not None:
            if not re.fullmatch("[0-9]{1,12}", stamp) or abs(time.time() - int(stamp)) > _FRESH_SECONDS:
                raise UnverifiedError("the timestamp is more than five minutes off")
            signed = f"{stamp}:".encode() + signed
        expected = hmac.new(secret.get_secret_value().encode(), signed, "sha256").hexdigest()
        if not hmac.compare_digest(hook.headers.get(SIGNATURE, "").encode(), expected.encode()):
            raise UnverifiedError("the signature is wrong or missing")
