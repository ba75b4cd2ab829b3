"""Slack's settings, and the check of its credentials."""

import asyncio

import pytest

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.hub import Hub
from nightdesk.router.channels.slack.channel import open_channel
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings.main import Settings
from tests.support.services.slack_server import APP_TOKEN, BOT_TOKEN, GUEST, SlackServer


def channel(home=None, **slack):
    return open_channel(Hub("slack", Settings(home=home, slack=slack), None, None))


def check(**settings):
    async def run():
        opened = channel(**{"bot_token": BOT_TOKEN, "app_token": APP_TOKEN, "api_url": f"{slack.url}/api"} | settings)
        try:
            return await opened.check()
        finally:
            await opened.close()

    with SlackServer() as slack:
        slack.add_room("CGUESTS", [GUEST])
        return asyncio.run(run())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"app_token": APP_TOKEN}, "slack.bot_token"),
        ({"bot_token": APP_TOKEN, "app_token": BOT_TOKEN}, "starts xoxb-"),
        ({"bot_token": BOT_TOKEN, "app_token": BOT_TOKEN}, "starts xapp-"),
        ({"bot_token": BOT_TOKEN, "signing_secret": " "}, "app_token for Socket Mode, or signing_secret"),
    ],
)
def test_a_half_set_channel_names_what_is_missing(settings, cause):
    with pytest.raises(UserError, match=cause):
        channel(**settings)


def test_home_takes_an_id_and_hooks_need_their_secret():
    opened = channel(bot_token=BOT_TOKEN, app_token=APP_TOKEN)
    assert not opened.takes_hooks
    with pytest.raises(UserError, match="channel's id"):
        opened.address_of("#general")


def test_check_says_who_we_are():
    assert check(home="slack:CGENERAL", rooms={"#general": {}, "cguests": {}}) == "@nightdesk in Example"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"bot_token": "xoxb-wrong"}, "invalid_auth; check the tokens"),
        ({"app_token": "xapp-wrong"}, "invalid_auth; check the tokens"),
        ({"rooms": {"#genral": {}}}, "#genral, where the app has not been invited"),
        ({"home": "slack:CGUESTS"}, "Outsiders can read CGUESTS"),
    ],
)
def test_check_names_what_is_wrong(settings, cause):
    with pytest.raises(ChannelError, match=cause):
        check(**settings)
