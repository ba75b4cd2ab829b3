"""The webhook channel, which takes each `[webhooks.NAME]` at `/hooks/webhook/NAME`."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace

from nightdesk.router.channels.base import Channel, Hook
from nightdesk.router.channels.hub import Hub
from nightdesk.router.channels.payloads import digest
from nightdesk.router.channels.webhook import mapping
from nightdesk.router.channels.webhook.signatures import signature_of


def open_channel(hub: Hub) -> Channel:
    return Webhooks(hub)


class Webhooks(Channel):
    def __init__(self, hub: Hub) -> None:
        self._hub, self._named = hub, {name: _Named(hub, name) for name in hub.settings.webhooks}

    def named(self, name: str) -> Channel | None:
        return self._named.get(name)

    async def check(self) -> str:
        return ", ".join(f"/hooks/webhook/{name}" for name in self._named)


class _Named(Channel):
    takes_hooks = True

    def __init__(self, hub: Hub, name: str) -> None:
        self._hub, self._name, self._settings = hub, name, mapping.with_preset(hub.settings.webhooks[name])
        self._signature = signature_of(name, self._settings)

    def screen(self, headers: Mapping[str, str]) -> None:
        self._signature.screen(headers)

    async def receive(self, hook: Hook) -> None:
        self._signature.check(hook)
        triggers = await asyncio.to_thread(mapping.read, self._name, self._settings, hook.body, hook.headers)
        if self._settings.signed == "standard":  # which gives each delivery an id
            triggers = [
                each if each.key or each.drop else replace(each, key=digest(self._name, hook.headers["webhook-id"], at))
                for at, each in enumerate(triggers)
            ]
        await self._hub.accept(*triggers)
