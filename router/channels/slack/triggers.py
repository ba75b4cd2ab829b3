"""Turns a Slack event into a trigger, once its sender and its room are known."""

from collections.abc import Mapping

from nightdesk.router.channels.base import Address
from nightdesk.router.channels.slack import events, message_text
from nightdesk.router.channels.slack.directory import SOURCE, Room, User
from nightdesk.router.channels.slack.events import Event
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base import spaces
from nightdesk.shared.settings.channels import OPEN, Policy


def parse(payload: bytes, event: str | None = None) -> list[Incoming]:
    """Parse a payload without asking Slack, so guests, and a mention in a private channel, are not recognised."""
    decoded = events.decode(payload)
    found = events.read(decoded, events.named_us(decoded))
    user = User(f"{SOURCE}:{found.account}" if found.account else SOURCE, "bot" if found.bot else "member", found.name)
    room = None
    if found.room:
        kind = found.room_type or {"D": "im", "G": "group"}.get(found.room[0], "channel")
        partner = user.sender if kind == "im" and not found.bot else None
        room = Room(found.room, private=kind != "channel", outside=found.shared, partner=partner)
    return [trigger(found, user, room, OPEN, {})]


def trigger(event: Event, user: User, room: Room | None, policy: Policy, names: Mapping[str, str]) -> Incoming:
    """Return the event's trigger. `names` has the names of the users whom it mentions, by id."""
    top = event.root or event.ts
    # What is not itself a message, such as a button's press, belongs where the message that it is about does.
    parents = [event.root] if event.spoken else dict.fromkeys([event.ts, event.root])
    lines = [message_text.readable(event.text, names), *(f"[File: {file.label}]" for file in event.files)]
    return Incoming(
        source=SOURCE,
        space=room.space if room else spaces.TEAM,
        thread=event.key if event.command else "/".join(filter(None, [event.room or "events", top])),
        sender=user.sender,
        name=user.name,
        written_at=float(event.ts) if event.kind == "message" and event.spoken and event.ts else None,
        role=user.role,
        text="\n".join(filter(None, lines)),
        addressed=not event.noise and (event.addressed or bool(room and room.partner)),
        kind=event.kind,
        key=event.key,
        room=event.room,
        room_name=f"#{room.name}" if room and room.name else None,
        drop=event.drop,
        relayed=event.relayed is not None,
        policy=policy,
        address=_address(event, room) if room and not event.noise else None,
        ref=f"{event.room}/{event.ts}" if event.spoken or (event.ts and event.drop == "deleted") else None,
        parents=[f"{event.room}/{ts}" for ts in parents if ts],
        unheard="tell",
    )


def _address(event: Event, room: Room) -> Address:
    """Return where to answer: in a thread, except that a DM is answered in line so that it reads as a conversation."""
    return {"channel": room.id, "thread_ts": event.root or (None if room.partner else event.ts), "space": room.space}
