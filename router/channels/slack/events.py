"""Parses Slack's payloads into events: what happened, before we ask who the sender is and who can read the room."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any
from urllib.parse import parse_qsl

from pydantic import BaseModel, Field, ValidationError

from nightdesk.router.channels.base import UnreadableError
from nightdesk.router.channels.payloads import json_digest
from nightdesk.router.channels.slack import message_text
from nightdesk.router.intake.commands import COMMAND
from nightdesk.shared.base.errors import in_plain_words

Payload = Mapping[str, Any]
Id = Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]
Ts = Annotated[str, Field(pattern=r"^[0-9]{1,16}\.[0-9]{1,9}$")]  # a message's id, and its time

_BUTTONS = {"approve": "/approve {}", "always": "/approve {} always", "deny": "/deny {}"}  # by action_id
SLACK_ITSELF = ("USLACKBOT", "USLACK")

_SPEECH = (None, "bot_message", "file_share", "me_message", "thread_broadcast")
_JOINS = ("channel_join", "channel_leave", "group_join", "group_leave", "member_joined_channel", "member_left_channel")


@dataclass(frozen=True)
class OwnIds:
    """The ids by which Slack knows our app."""

    user: str = ""
    bot: str | None = None
    app: str | None = None


class File(BaseModel):
    id: str = ""
    name: str | None = None
    size: int = 0
    url_private_download: str | None = None
    is_external: bool = False
    file_access: str | None = None

    @property
    def label(self) -> str:
        return self.name or self.id


class _Edited(BaseModel):
    ts: Ts


class _Named(BaseModel):
    name: str | None = None


class Message(BaseModel):
    ts: Ts
    thread_ts: Ts | None = None
    latest_reply: Ts | None = None
    subtype: str | None = None
    user: Id | None = None
    bot_id: Id | None = None
    app_id: str | None = None
    username: str | None = None
    bot_profile: _Named | None = None
    text: str | None = None
    blocks: list[Any] | None = None
    attachments: list[dict[str, Any]] | None = None
    files: list[File] | None = None
    edited: _Edited | None = None


class _Where(BaseModel):
    channel: Id
    channel_type: str | None = None


class _Change(BaseModel):
    message: Message
    previous_message: dict[str, Any] | None = None


class _Deletion(BaseModel):
    deleted_ts: Ts | None = None
    previous_message: Message | None = None


class _Command(BaseModel):
    channel_id: Id
    user_id: Id
    trigger_id: str
    text: str = ""


@dataclass(frozen=True)
class Event:
    key: str
    text: str  # mrkdwn
    kind: str = "message"
    drop: str | None = None
    room: str | None = None
    room_type: str | None = None  # im, mpim, group or channel, if the event says
    shared: bool = False  # the event says that another organisation is in the room
    account: str | None = None
    bot: bool = False
    relayed: str | None = None  # the account in whose name an app posted it, which may be that app's own bot
    name: str | None = None  # of a bot
    ts: str | None = None  # of the message that it is, or is about
    root: str | None = None  # of the Slack thread, if that message is a reply
    spoken: bool = False  # it is that message, by someone other than us
    command: bool = False  # a slash command
    addressed: bool = False
    files: Sequence[File] = ()

    @property
    def noise(self) -> bool:
        return self.drop is not None or self.kind not in ("message", "edit")


def decode(body: bytes) -> Payload:
    """Parse a request body. An event is JSON, a slash command a form, and an interaction JSON in a form's `payload`."""
    try:
        text = body.decode("utf-8-sig").strip()
        if text.startswith(("{", "[")):
            payload = json.loads(text)
        else:
            form = dict(parse_qsl(text, keep_blank_values=True, strict_parsing=True))
            payload = json.loads(form["payload"]) if "payload" in form else form
    except (ValueError, RecursionError) as error:
        raise UnreadableError("This is not a Slack payload: it is neither JSON nor a form") from error
    if not isinstance(payload, dict) or not ("type" in payload or "command" in payload):
        raise UnreadableError("This is not a Slack payload: it has no `type` and no `command`")
    return payload


def named_us(payload: Payload) -> OwnIds:
    """Return our own ids as the payload gives them."""
    match payload.get("authorizations"):
        case [{"user_id": str(user), "is_bot": True}, *_]:
            return OwnIds(user, app=payload.get("api_app_id"))
    return OwnIds(app=payload.get("api_app_id"))


def read(payload: Payload, us: OwnIds) -> Event:
    try:
        match payload:
            case {"type": "event_callback", "event": {"type": "message" | "app_mention"} as inner}:
                event = _message_event(inner, us)
            case {"type": "event_callback", "event": dict(inner)}:
                event = _other_event(inner, str(payload.get("event_id") or json_digest(inner, 12)))
            case {"type": "block_actions", "channel": {"id": room}, "message": dict(), "actions": [dict(action), *_]}:
                event = _press(payload, _Where(channel=room).channel, action)
            case {"command": _}:
                event = _command(_Command.model_validate(payload))
            case _:
                drop = "handshake" if payload.get("type") == "url_verification" else "unknown_event"
                event = Event(json_digest(payload, 12), str(payload.get("type")), kind="other", drop=drop)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise UnreadableError(f"Slack's `{where}` is wrong: it {in_plain_words(fault)}") from error
    except RecursionError as error:
        raise UnreadableError("This Slack payload's blocks are nested too deeply") from error
    return replace(event, shared=payload.get("is_ext_shared_channel") is True)


def said(room: str, message: Message, us: OwnIds) -> Event:
    """Return a message's event, with the same key whether the message was pushed or read from a room's history."""
    if message.subtype == "tombstone":  # a thread's first message was deleted
        return _deleted(room, message.ts, None)
    text = message_text.whole(message.text or "", message.blocks or (), message.attachments or ())
    ours = message.user == us.user or any(a and a == b for a, b in [(message.bot_id, us.bot), (message.app_id, us.app)])
    kind = "echo" if ours else "join" if message.subtype in _JOINS else "message"
    return Event(
        key=f"{room}/{message.ts}",
        text=message_text.without_leading(text, us.user),
        kind=kind,
        drop="room_notice" if kind == "message" and message.subtype not in _SPEECH else None,
        room=room,
        account=message.bot_id or message.user,
        bot=bool(message.bot_id) or message.user in (None, *SLACK_ITSELF),
        relayed=message.user if (message.bot_id or message.app_id) and message.subtype != "bot_message" else None,
        name=message.username or (message.bot_profile.name if message.bot_profile else None),
        ts=message.ts,
        root=message.thread_ts if message.thread_ts != message.ts else None,
        spoken=not ours,
        addressed=us.user in message_text.mentioned(message.text or ""),  # not in what it forwards
        files=message.files or (),
    )


def edited(room: str, message: Message, us: OwnIds) -> Event:
    """Return an edit's event. An edit's time counts whole seconds, so its key also covers the text."""
    event = said(room, message, us)
    if event.drop == "deleted":
        return event
    key = f"{event.key}/edit/{message.edited.ts if message.edited else ''}/{json_digest(message.text, 12)}"
    return replace(event, key=key, kind="edit" if event.kind == "message" else event.kind)


def _message_event(inner: Payload, us: OwnIds) -> Event:
    where = _Where.model_validate(inner)
    room, at = where.channel, f"{where.channel}/{inner.get('ts')}"
    if inner.get("subtype") == "message_changed":
        event = _changed(room, _Change.model_validate(inner), us, at)
    elif inner.get("subtype") == "message_deleted":
        deletion = _Deletion.model_validate(inner)
        was = deletion.previous_message
        event = _deleted(room, deletion.deleted_ts or (was.ts if was else None), was.thread_ts if was else None)
    elif inner.get("hidden"):
        event = Event(f"{at}/unknown_event", str(inner.get("subtype")), kind="other", drop="unknown_event", room=room)
    else:
        message = Message.model_validate(inner)
        # A mention that an edit adds comes as `app_mention` too, with the original's `ts`.
        event = (edited if message.edited else said)(room, message, us)
        event = replace(event, addressed=event.addressed or inner["type"] == "app_mention")
    return replace(event, room_type=where.channel_type)


def _changed(room: str, change: _Change, us: OwnIds, at: str) -> Event:
    message, before = change.message, change.previous_message or {}
    event = edited(room, message, us)
    if event.kind != "edit" or (message.edited and message.text != before.get("text")):
        return event
    event = replace(event, key=f"{at}/changed", spoken=False)
    return replace(event, kind="link_preview") if message.attachments else replace(event, drop="unchanged")


def _deleted(room: str, ts: str | None, thread_ts: str | None) -> Event:
    root = thread_ts if thread_ts != ts else None
    return Event(f"{room}/{ts}/deleted", "message_deleted", kind="other", drop="deleted", room=room, ts=ts, root=root)


def _other_event(inner: Payload, key: str) -> Event:
    name = str(inner.get("type"))
    event = Event(key, name, kind="other", drop="unknown_event", room=_id(inner.get("channel")))
    event = replace(event, account=_id(inner.get("user")))
    match inner:
        case {"type": "reaction_added" | "reaction_removed", "item": {"channel": room, "ts": str(ts)}}:
            return replace(event, text=f":{inner.get('reaction')}:", kind="reaction", drop=None, room=_id(room), ts=ts)
    return replace(event, kind="join", drop=None) if name in _JOINS else event


def _press(payload: Payload, room: str, action: Payload) -> Event:
    message, user = Message.model_validate(payload["message"]), _id(payload.get("user"))
    event = Event(
        key=f"{room}/{message.ts}/press/{user}/{action.get('action_ts')}",
        text=_BUTTONS.get(str(action.get("action_id")), "").format(action.get("value")),
        room=room,
        account=user,
        ts=message.ts,
        root=message.thread_ts if message.thread_ts != message.ts else None,
        addressed=True,
    )
    if user and COMMAND.fullmatch(event.text):
        return event
    return replace(event, text=str(action.get("action_id")), kind="other", drop="unknown_action", addressed=False)


def _command(command: _Command) -> Event:
    """Return a slash command's event. Slack keeps a leading slash, so `/nightdesk stop s7` means `/stop s7`."""
    text = command.text.strip() or "status"
    found = COMMAND.fullmatch(f"/{text}")
    if found and (not found[2] or found[2].split()[0][1:].isdecimal()):
        text = f"/{text}"
    key = f"{command.channel_id}/command-{json_digest(command.trigger_id, 12)}"
    return Event(key, text, room=command.channel_id, account=command.user_id, command=True, addressed=True)


def _id(value: Any) -> str | None:
    """Return a valid id from a field that holds either the id or the whole object, else None."""
    found = value.get("id") if isinstance(value, dict) else value
    return found if isinstance(found, str) and found.isalnum() and len(found) <= 64 else None
