"""The scenes' chat service, in which the Router's `post` looks up rooms and people. It delivers nothing."""

from nightdesk.cli.evaluate import arrivals
from nightdesk.cli.evaluate.arrivals import CHAT
from nightdesk.cli.evaluate.scene import Scene
from nightdesk.router.channels.base import Address, Asker, Channel, Someone
from nightdesk.shared.base import spaces
from nightdesk.shared.domain.team.places import Place, plain

_ROOMS = ("dev", "general", "random", "releases", "support")  # and those to which a scene gives a mode


class Chat(Channel):
    can_mention = True

    def __init__(self, scene: Scene) -> None:
        self._scene = scene

    async def rooms(self, name: str, asker: Asker) -> list[Place]:
        if (room := plain(name)) not in (*_ROOMS, *self._scene.rooms):
            return []
        label, channel = f"#{room}", arrivals.channel_of(room)
        return [Place(source=CHAT, space=spaces.TEAM, label=label, names=(room,), room=channel, room_name=label)]

    async def people(self, name: str, address: Address) -> list[Someone]:
        return [Someone(sender, each) for sender, each in self._scene.people.items() if plain(each) == name]

    async def direct(self, account: str) -> Place:
        person = next(name for name, own in arrivals.SETTINGS.people.items() if f"{CHAT}:{account}" in own)
        return Place(source=CHAT, space=arrivals.space_of("dm", person), label="", room=arrivals.channel_of(person))
