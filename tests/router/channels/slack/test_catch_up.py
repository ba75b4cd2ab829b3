"""Slack through a stall and a restart, which needs a service of its own."""

import pytest

from tests.router.channels.slack.test_slack import problem, repeats
from tests.support.scripts import Gate
from tests.support.service import eventually
from tests.support.services.slack_server import MEMBER, MENTION, OTHER_MEMBER, SlackServer

pytestmark = pytest.mark.long


def test_a_stall_is_shown_and_what_was_said_meanwhile_or_while_down_is_answered_once(new_service, own_model):
    own_model.script = repeats
    with SlackServer() as slack:
        old = slack.say(f"{MENTION} before the first start", heard=False)
        slack.faults["auth.test"] = 503
        with new_service(**slack.settings(), slack__ping_seconds=1) as desk:
            eventually(lambda: problem(desk))
            slack.faults.clear()
            live = slack.say(f"{MENTION} live")
            slack.hears(live)
            plain = slack.say("plain", user=OTHER_MEMBER)
            eventually(lambda: not problem(desk))
            slack.refuses_sockets = True
            slack.stall()
            missed = slack.say(f"{MENTION} missed", heard=False)
            slack.say(f"{MENTION} in an old thread", thread=old, heard=False)
            slack.edit(plain, f"{MENTION} edited", heard=False)
            eventually(lambda: problem(desk))
            slack.refuses_sockets = False
            assert [slack.hears(ts) for ts in (missed, old, plain)] == [
                ["re: missed"],
                ["re: in an old thread"],
                ["re: edited"],
            ]
            eventually(lambda: not problem(desk))
            assert "has stalled" in desk.log
            desk.quiet()

            desk.stop()
            dm = slack.add_dm(MEMBER)
            slack.say("while down", dm, heard=False)
            slack.faults["conversations.history"] = [429]
            desk.settings["slack__app_token"] = None
            desk.start()
            assert slack.hears(None, dm) == ["re: while down"]
            desk.quiet()
            assert len(slack.posts) == 5


def test_answers_and_commands_wait_for_an_expired_token_to_be_replaced(new_service, own_model):
    gate = Gate()
    own_model.script = gate.holding(repeats)
    with SlackServer() as slack, new_service(**slack.settings()) as desk:
        ts = slack.say(f"{MENTION} hello")
        gate.wait()
        slack.expired.add(slack.token)
        gate.open()
        eventually(lambda: "Answers are waiting: Slack refused: token_expired" in str(problem(desk)), 20)
        assert desk.get("/v1/status")["failed_messages"] == 0
        room = slack.add_room()
        assert "slow" in slack.command("meanwhile", room)["text"]
        desk.kill()
        slack.token = desk.settings["slack__bot_token"] = "xoxb-replaced"
        desk.start()
        assert (slack.hears(ts), slack.hears(None, room)) == (["re: hello"], ["re: meanwhile"])
        eventually(lambda: not problem(desk))
