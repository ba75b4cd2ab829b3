"""Slack: events come by Socket Mode or to `/hooks/slack`, and answers leave by the Web API."""

import asyncio
import re
from collections.abc import Mapping
from typing import Any

from slack_sdk.signature import SignatureVerifier

from nightdesk.router.channels.base import (
    Address,
    Asker,
    Channel,
    ChannelError,
    Hook,
    Outgoing,
    Someone,
    UnverifiedError,
)
from nightdesk.router.channels.hub import Hub
from nightdesk.router.channels.slack import events, mrkdwn, places, socket_mode
from nightdesk.router.channels.slack.api import Api, answer
from nightdesk.router.channels.slack.catch_up import CatchUp
from nightdesk.router.channels.slack.commands import Commands
from nightdesk.router.channels.slack.directory import SOURCE, Directory
from nightdesk.router.channels.slack.events import OwnIds, Payload
from nightdesk.router.channels.slack.intake import Intake, room_key
from nightdesk.router.channels.slack.triggers import parse
from nightdesk.router.intake.incoming import Attachment, Incoming
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.domain.team.places import Place

__all__ = ["open_channel", "parse"]

_STYLES = {"Approve": "primary", "Deny": "danger"}
_AUDIENCE_SECONDS = 5  # how old our knowledge of a room's readers may be when we speak there


def open_channel(hub: Hub) -> Channel | None:
    settings = hub.settings.slack
    bot, app, secret = (
        each.get_secret_value().strip() if each else ""
        for each in (settings.bot_token, settings.app_token, settings.signing_secret)
    )
    if not (bot or app or secret):
        return None
    if not re.fullmatch(r"xoxb-[!-~]+", bot):
        raise UserError("Bad setting: slack.bot_token: set it to the app's Bot User OAuth Token, which starts xoxb-")
    if app and not re.fullmatch(r"xapp-[!-~]+", app):
        raise UserError("Bad setting: slack.app_token: set it to an app-level token, which starts xapp-")
    if not (app or secret):
        raise UserError("Bad setting: slack: set app_token for Socket Mode, or signing_secret for the Events API")
    return Slack(hub, Api(bot, settings.api_url), app, SignatureVerifier(secret) if secret else None)


class Slack(Channel):
    can_mention = True
    max_hook_bytes = 4 * 2**20  # Slack names no cap. An edit has a message twice, each as text and as blocks

    def __init__(self, hub: Hub, api: Api, app_token: str, verifier: SignatureVerifier | None) -> None:
        self._hub, self._api, self._app_token, self._verifier = hub, api, app_token, verifier
        self.takes_hooks = verifier is not None
        self.listens_to_the_end = True  # Slack allows several sockets, and a command that finds none is lost
        self._directory = Directory(api, hub)
        self._intake = Intake(hub, api, self._directory)
        self._commands = Commands(hub, api, self._intake)
        self._catch_up = CatchUp(hub, api, self._directory, self._intake)

    def screen(self, headers: Mapping[str, str]) -> None:
        if "x-slack-signature" not in headers or "x-slack-request-timestamp" not in headers:
            raise UnverifiedError("X-Slack-Signature or X-Slack-Request-Timestamp is missing")

    async def receive(self, hook: Hook) -> Mapping[str, Any] | None:
        if not (self._verifier and self._verifier.is_valid_request(hook.body, hook.headers)):
            raise UnverifiedError("The signature is wrong, or its timestamp is more than five minutes off")
        return await self._take(events.decode(hook.body))

    async def _take(self, payload: Payload) -> Mapping[str, Any] | None:
        """Store a payload, and return the body to acknowledge it with, if any."""
        if payload.get("type") == "url_verification":
            await self._intake.take(events.read(payload, OwnIds()))
            return {"challenge": payload.get("challenge")}
        if payload.get("type") != "event_callback" and not (event := events.read(payload, OwnIds())).noise:
            return await self._commands.take(payload, event)
        try:
            await self._intake.take(events.read(payload, await self._directory.us()))
        except ChannelError:
            self._catch_up.soon()
            raise
        return None

    async def listen(self) -> None:
        await self._commands.resume()
        await self._directory.us()
        if not self._app_token:
            await self._catch_up.run()
        while True:
            url = await socket_mode.address(self._api, self._app_token)
            socket = await socket_mode.connected(url, self._hub.settings.slack.ping_seconds)
            async with socket, asyncio.TaskGroup() as tasks:
                catching_up = tasks.create_task(self._catch_up.run())
                await socket_mode.serve(socket, self._take)
                catching_up.cancel()

    async def acknowledge(self, incoming: Incoming) -> None:
        if incoming.ref:
            room, _, ts = incoming.ref.partition("/")
            await answer(self._api.client.reactions_add(channel=room, timestamp=ts, name="eyes"))

    def address_of(self, place: str) -> Address:
        if not re.fullmatch(r"[CGD][A-Z0-9]+", place):
            raise UserError("give the channel's id, from the foot of its details, as in slack:C0123456789")
        return {"channel": place, "thread_ts": None, "space": spaces.TEAM}

    async def deliver(self, message: Outgoing) -> None:
        await self._check_audience(message.address)
        texts = await asyncio.to_thread(mrkdwn.parts, message.text)
        texts[:1] = [mrkdwn.mentioning([each.account for each in message.mentions], text) for text in texts[:1]]
        parts: list[str | Attachment] = [*texts, *message.files]
        for number, part in list(enumerate(parts, 1))[message.parts_sent :]:
            if isinstance(part, str):
                buttons = message.buttons if number == len(texts) else {}
                await message.posted(await self._post(message.address, part, buttons))
            else:
                await message.posted(await self._upload(message.address, part))

    async def rooms(self, name: str, asker: Asker) -> list[Place]:
        return await places.rooms(self._api, self._directory, name, asker)

    async def people(self, name: str, address: Address) -> list[Someone]:
        return await places.people(self._directory, name)

    async def direct(self, account: str) -> Place:
        return await places.direct(self._api, self._directory, account)

    async def has_reader(self, address: Address, account: str) -> bool:
        return await places.has_any(self._api, address["channel"], account)

    async def _check_audience(self, address: Address) -> None:
        """Refuse to post if the room has gained readers since the request, as by a guest or by being made public."""
        room = await self._directory.room(address["channel"], seconds=_AUDIENCE_SECONDS)
        if spaces.is_wider(room.space, than=address["space"]):
            readers = "Outsiders" if room.outside else "All members"
            cause = f"{readers} can read {room.id}, and this was written for {address['space']}"
            raise ChannelError(cause, permanent=True)

    async def _post(self, address: Address, text: str, buttons: Mapping[str, str]) -> str:
        posted = await answer(
            self._api.client.chat_postMessage(
                channel=address["channel"],
                thread_ts=address["thread_ts"],
                text=text,
                blocks=_with_buttons(text, buttons) if buttons else None,
                link_names=False,
                # For a preview Slack would fetch an address that a model wrote, and that could carry anything.
                unfurl_links=False,
                unfurl_media=False,
            )
        )
        return f"{address['channel']}/{posted['ts']}"

    async def _upload(self, address: Address, file: Attachment) -> str | None:
        if not file.content:  # Slack refuses an empty file
            return await self._post(address, mrkdwn.escape(f"{file.name} is empty."), {})
        where = {"channel": address["channel"], "thread_ts": address["thread_ts"]}
        await answer(self._api.client.files_upload_v2(filename=file.name, file=file.content, **where))
        return None

    async def check(self) -> str:
        identity = await self._api.ask("auth.test")
        if self._app_token:
            await socket_mode.address(self._api, self._app_token)
        rooms = await self._directory.joined()
        known = {room_key(room.get(field, "")) for room in rooms for field in ("id", "name")}
        source, _, home = (self._hub.settings.home or "").partition(":")
        homes = [home] if source == SOURCE else []
        if absent := [name for name in (*self._hub.settings.slack.rooms, *homes) if room_key(name) not in known]:
            raise ChannelError(f"The settings name {', '.join(absent)}, where the app has not been invited")
        for place in homes:
            await self._check_audience(self.address_of(place))
        return f"@{identity['user']} in {identity['team']}"

    async def close(self) -> None:
        self._commands.close()
        await self._api.close()


def _with_buttons(text: str, answers: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return blocks for the text and its buttons. Slack wants each button to have its own `action_id`."""
    buttons = [
        {
            "type": "button",
            "action_id": label.lower(),
            "value": command.split()[1],
            "text": {"type": "plain_text", "text": label},
            **({"style": _STYLES[label]} if label in _STYLES else {}),
        }
        for label, command in answers.items()
    ]
    # Without `verbatim`, Slack makes a mention of a plain @here in a block.
    section = {"type": "section", "text": {"type": "mrkdwn", "text": text, "verbatim": True}}
    return [section, {"type": "actions", "elements": buttons}]
