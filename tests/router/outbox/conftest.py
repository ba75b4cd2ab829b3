"""One service with Slack and Telegram, whose Router makes the calls that a test has planned."""

import itertools

import pytest

from nightdesk.bench.model import ScriptedModel, call
from tests.support.scripts import done, route, team
from tests.support.service import Service, on_model
from tests.support.services.slack_server import MEMBER, MENTION, OTHER_MEMBER, SlackServer
from tests.support.services.telegram_server import TOKEN, TelegramServer

RELEASE_GROUP = -2000
SETTINGS = f"""
home = "slack:CHOME"

[people]
member-1 = ["slack:{MEMBER}", "telegram:1"]
member-2 = ["slack:{OTHER_MEMBER}", "telegram:2"]
member-3 = ["telegram:3"]

[router]
sender_per_minute = 1000

[slack.rooms.CWATCHED]
mode = "proactive"

[telegram]
token = "{TOKEN}"
poll_seconds = 1

[telegram.rooms."{RELEASE_GROUP}"]
space = "team"
"""
ASKS = call("report", text="Which branch?", wait=True)
_NUMBERS = itertools.count(1)


def plans(*calls, worker=None):
    """A Router that makes these calls for a request, and passes on reports. After an error it asks with its words."""

    def router(request):
        first = request.triggers[0]
        if first["kind"] == "report":
            return route(request)
        if "unhandled" in str(request.fresh):
            error = next(
                result for result in request.results if result.startswith("Error") and "not sent" not in result
            )
            return call("reply", thread=first["thread"], text=f"Where? {error}")
        return [each(first) if callable(each) else each for each in calls]

    return team(worker or (lambda request: done("All tests pass.")), router)


def post(to, text="Version 2 is out.", **more):
    return call("post", to=to, text=text, **more)


def at_the_end(to, **more):
    return call("post", to=to, **more)


def answer(text):
    return lambda trigger: call("reply", thread=trigger["thread"], text=text)


def dispatch(trigger):
    return call("dispatch", triggers=[trigger["trigger"]], brief="Run the tests")


def claims(trigger):
    return call("reply", thread=trigger["thread"], triggers=[trigger["trigger"]], text="I have posted it!")


class Office:
    def __init__(self, desk, model, slack, telegram):
        self.desk, self.model, self.slack, self.telegram = desk, model, slack, telegram

    def room(self, **fields):
        """Returns a new Slack room's id, and its name as people say it."""
        name = f"room-{next(_NUMBERS)}"
        return self.slack.add_room(name=name, **fields), f"#{name}"

    def person(self, name):
        return self.slack.add_user(f"UNEW{next(_NUMBERS)}", name)

    def ask(self, text, *calls, room=None, user=MEMBER, thread=None, worker=None):
        """Ask in Slack, by default in a new team room. Returns the thread and the room, as `slack.hears` takes them."""
        self.model.script = plans(*calls, worker=worker)
        room = room or self.room()[0]
        ts = self.slack.say(f"{MENTION} {text}", room, user, thread)
        return None if self.slack.rooms[room].get("is_im") else thread or ts, room

    def texts(self, thread, room):
        self.desk.quiet()
        return [post["text"] for post in self.slack.posted(thread, room)]

    def decide(self, where, label="Approve", user=MEMBER):
        self.slack.press([post for post in self.slack.posted(*where) if post.get("blocks")][-1], label, user)


@pytest.fixture(scope="package")
def running(tmp_path_factory, sandbox_kind):
    data = tmp_path_factory.mktemp("outbox") / "data"
    data.mkdir()
    (data / "nightdesk.toml").write_text(SETTINGS)
    with SlackServer() as slack, TelegramServer() as telegram, ScriptedModel(plans()) as model:
        for room in ("CHOME", "CWATCHED"):
            slack.add_room(room)
        for number in (1, 2, 3):
            telegram.chat(number, first_name=f"Account {number}")
        telegram.chat(RELEASE_GROUP, title="Release crew")
        telegram.members[RELEASE_GROUP] = {1, 2}
        own = {"sandbox__kind": sandbox_kind, "telegram__api_url": telegram.url}
        with Service(data, **on_model(model), **slack.settings(), **own) as service:
            yield Office(service, model, slack, telegram)


@pytest.fixture
def office(running):
    slack = running.slack
    for room in [room for room, fields in slack.rooms.items() if fields.get("is_im")]:
        del slack.rooms[room]
    slack.pinged.clear()
    running.telegram.sent.clear()
    running.model.requests.clear()
    yield running
    slack.faults.clear()
    slack.scopes.add("im:write")
    running.telegram.not_started.clear()
    running.desk.stop_sessions()
    running.desk.quiet()
    assert not slack.crowds_pinged
