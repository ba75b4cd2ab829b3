"""Posting in a room by its name. The rest of speaking elsewhere is in the longer `test_posts.py`."""

import pytest

from tests.router.outbox.conftest import answer, claims, plans, post
from tests.support.scripts import requests_of
from tests.support.services.slack_server import OTHER_MEMBER

pytestmark = pytest.mark.xdist_group("outbox")


def test_a_post_reaches_a_room_where_nobody_has_spoken_and_a_reply_to_it_is_answered_there(office):
    room, name = office.room()
    text = "Version 2 is out. @here <!channel> <@UMEMBER1>"
    where = office.ask(f"announce it in {name} and ping member-2", post(name, text, mention=["member-2"]))
    assert office.slack.hears(*where) == [f"Posted in {name}."]
    (posted,) = office.slack.posted(None, room)
    assert posted["text"].startswith(f"<@{OTHER_MEMBER}> Version 2 is out.")
    assert office.slack.pinged == [(room, OTHER_MEMBER)]

    office.model.script = plans(answer("The export."))
    office.slack.say("What changed?", room, OTHER_MEMBER, posted["ts"])
    assert office.slack.hears(posted["ts"], room) == ["The export."]
    assert "Version 2 is out." in requests_of(office.model, "router")[-1].triggers[0]["replies_to_your_post"]


def test_an_unknown_room_and_a_private_one_that_the_asker_is_not_in_get_the_same_question(office):
    hidden, name = office.room(is_private=True, members=[OTHER_MEMBER])
    questions = []
    for to in (name, "#no-such-room"):
        where = office.ask(f"post it in {to}", claims, post(to))
        office.slack.hears(*where)
        (question,) = office.texts(*where)
        questions.append(question.replace(to, "X"))
    assert questions[0] == questions[1]
    assert questions[0].startswith("Where? Error: I know of no room called 'X'.")
    assert office.texts(None, hidden) == []
    assert office.slack.hears(*office.ask(f"post it in {name}", post(name), user=OTHER_MEMBER)) == [
        f"Posted in {name}."
    ]
