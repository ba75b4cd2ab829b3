"""One service on a real Synapse, whose Router repeats what it is told unless a test gives it another script."""

import itertools
import secrets

import pytest

from nightdesk.bench.model import ScriptedModel
from tests.router.channels.slack.test_slack import repeats
from tests.support.service import Service, eventually, on_model
from tests.support.services.forge_server import toml

_NUMBERS = itertools.count(1)


class Office:
    """New accounts: the agent, three members under [people], a bot of the team's, and an outsider."""

    def __init__(self, synapse):
        self.synapse, tag = synapse, secrets.token_hex(3)
        self.agent = synapse.account(f"nightdesk-{tag}", "Nightdesk")
        self.members = [synapse.account(f"member-{number}-{tag}", f"Member {number}") for number in (1, 2, 3)]
        self.one, self.two, self.three = self.members
        self.bot, self.guest = synapse.account(f"deploys-{tag}"), synapse.account(f"guest-{tag}")
        self.desk = self.model = None

    def settings(self, rooms=(), url=None, **more):
        own = {"url": url or self.synapse.url, "token": self.agent.token, "bots": [self.bot.id], **more}
        people = {f"member-{number}": [f"matrix:{each.id}"] for number, each in enumerate(self.members, 1)}
        listed = {f'matrix.rooms."{room}"': fields for room, fields in dict(rooms).items()}
        return toml({"people": people, "router": {"sender_per_minute": 1000}, "matrix": own, **listed})

    def room(self, *others, joined=True, **fields):
        """A named room of the first member's. Once the service runs, it accepts its own invitation."""
        room = self.one.make_room(self.agent, *others, **{"name": f"room-{next(_NUMBERS)}"} | fields)
        for each in others:
            each.join(room)
        if joined:
            self.one.sees(room, self.agent)
        return room

    def name(self, room):
        return "#" + self.one.api("GET", "rooms", room, "state", "m.room.name")["name"]

    def dm(self, member=None):
        room = (member := member or self.one).make_room(self.agent, is_direct=True, preset="trusted_private_chat")
        member.sees(room, self.agent)
        return room

    def ask(self, room, text, by=None, **options):
        return (by or self.one).say(room, text, to=self.agent, **options)

    def hears(self, room, thread=None, count=1, by=None):
        return (by or self.one).hears(self.agent, room, thread, count)

    def said(self, room):
        """All that the agent has said there, once nothing more is coming."""
        self.desk.quiet()
        return [each["content"]["body"] for each in self.one.events(room, self.agent)]

    def everything(self, what):
        return self.desk.get(f"/v1/{what}", limit=1000)["items"]

    def trigger(self, text):
        return eventually(lambda: [each for each in self.everything("triggers") if text in each["text"]])[-1]

    def dropped(self, room, reason):
        found = lambda: [t for t in self.everything("triggers") if room in t["thread"] and t["reason"] == reason]  # noqa: E731
        return eventually(found)

    def failure(self, room):
        failed = lambda: [m for m in self.everything("messages") if room in m["thread"] and m["state"] == "failed"]  # noqa: E731
        return eventually(failed)[0]["error"]

    @property
    def problem(self):
        (channel,) = self.desk.get("/v1/status")["channels"]
        return channel["problem"]


@pytest.fixture(scope="package")
def running(synapse, tmp_path_factory, sandbox_kind):
    office, data = Office(synapse), tmp_path_factory.mktemp("matrix") / "data"
    office.team, office.shrinking = office.room(office.two, joined=False), office.room(joined=False)
    office.support = office.room(office.guest, joined=False)
    rooms = {room: {"space": "team"} for room in (office.team, office.shrinking)}
    data.mkdir()
    (data / "nightdesk.toml").write_text(
        office.settings(rooms | {office.support: {"public": True, "auto_reply": True}})
    )
    with ScriptedModel(repeats) as office.model:
        with Service(data, **on_model(office.model), sandbox__kind=sandbox_kind) as office.desk:
            for room in (*rooms, office.support):
                office.one.sees(room, office.agent)
            yield office
        assert office.agent.token not in office.desk.log


@pytest.fixture
def office(running):
    running.model.script = repeats
    running.model.requests.clear()
    yield running
    running.desk.stop_sessions()
    running.desk.quiet()
    assert not running.problem
