"""Finds Slack's rooms and people by name, and opens direct messages."""

from nightdesk.router.channels.base import Asker, ChannelError, Someone
from nightdesk.router.channels.slack.api import Api, RefusedError, answer
from nightdesk.router.channels.slack.directory import SOURCE, Directory, Room
from nightdesk.shared.domain.team.places import Place, plain


async def rooms(api: Api, directory: Directory, name: str, asker: Asker) -> list[Place]:
    found = []
    for listed in await directory.joined():
        if listed.get("is_im") or plain(name) not in (plain(listed.get("name", "")), plain(listed["id"])):
            continue
        room = await directory.room(listed["id"], seconds=0)
        if not room.private or await has_any(api, room.id, *asker.accounts):
            found.append(_place(room).but(label=f"#{room.name}", room_name=f"#{room.name}", names=(room.name, room.id)))
    return found


async def has_any(api: Api, room: str, *accounts: str) -> bool:
    members = await api.all("conversations.members", "members", channel=room)
    return any(account.upper() in members for account in accounts)


async def people(directory: Directory, name: str) -> list[Someone]:
    """Return the members whose names include this one, whole or as a first name, so that none hides another."""
    site = (await directory.identity()).get("url")
    return [
        Someone(user.sender, user.name or account, site and f"{site}team/{account}")
        for account, user in (await directory.everyone()).items()
        if user.role == "member" and user.person and not user.gone
        if name in map(plain, (user.sender, account, *user.names, *(each.split()[0] for each in user.names)))
    ]


async def direct(api: Api, directory: Directory, account: str) -> Place:
    user = await directory.user(account := account.upper(), fresh=True)
    if user.role != "member" or user.gone or not user.person:
        raise ChannelError("their Slack account is not a member's", permanent=True)
    try:
        room = (await answer(api.client.conversations_open(users=account)))["channel"]["id"]
    except RefusedError as error:  # an app without im:write can still use a conversation that they began
        begun = await directory.joined() if error.code == "missing_scope" else []
        if not (room := next((each["id"] for each in begun if each.get("is_im") and each["user"] == account), None)):
            raise
    return _place(Room(room, partner=user.sender))


def _place(room: Room) -> Place:
    address = {"channel": room.id, "thread_ts": None, "space": room.space}
    return Place(source=SOURCE, space=room.space, label=room.id, address=address, room=room.id)
