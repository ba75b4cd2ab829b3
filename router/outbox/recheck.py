"""Checks a post's people again as it is delivered, which may be weeks after it was asked for.

Each channel checks for itself that a room has gained no readers.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from nightdesk.router.channels.base import Channel, ChannelError, Destination
from nightdesk.router.outbox.people import accounts_on
from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Message, Person, Post
from nightdesk.shared.domain.team.places import Place
from nightdesk.shared.settings.main import Settings


@dataclass(frozen=True)
class Posting:
    place: Place
    asker: str
    private_room: Destination | None  # where it was asked for, if the text leaves a private room
    is_to_former_member: bool


def read_posting(tx: Tx, message: Message) -> Posting | None:
    with tx.everywhere():
        if (post := tx.get(Post, message.post_id) if message.post_id else None) is None:
            return None
        origin = post.trigger.thread
    leaves = origin.space not in (spaces.TEAM, f"private:{post.person}", message.space)
    room = Destination(origin.via, origin.address) if leaves and origin.via else None
    place = Place(**post.place)
    reader = tx.get(Person, place.person) if place.person else None
    return Posting(place, post.person, room, bool(reader and reader.is_shut_out))


async def recheck(posting: Posting, channels: Mapping[str, Channel], settings: Settings) -> None:
    place, room = posting.place, posting.private_room
    if posting.is_to_former_member:
        raise ChannelError(f"{place.person}'s access has ended", permanent=True)
    channel = channels.get(place.source)
    if place.account and channel and (await channel.direct(place.account)).space != place.space:
        raise ChannelError("that account is now someone else's", permanent=True)
    if room and (channel := channels.get(room.source)):
        accounts = accounts_on(room.source, posting.asker, settings)
        if not any([await channel.has_reader(room.address, account) for account in accounts]):
            raise ChannelError(f"{posting.asker} is no longer in the room where it was asked for", permanent=True)
