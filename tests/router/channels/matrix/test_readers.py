"""Who can read a room decides its space, and what was written for some readers never reaches more."""

import pytest

from nightdesk.router.channels.matrix.sending import READERS_CHANGED
from tests.router.channels.matrix.test_talk import first_prompt
from tests.router.channels.slack.test_slack import answers, shares
from tests.support.scripts import Gate, team
from tests.support.service import eventually

pytestmark = pytest.mark.xdist_group("synapse")


def history(visibility):
    return {"m.room.history_visibility": {"history_visibility": visibility}}


def open_to(parent):
    allowed = [{"type": "m.room_membership", "room_id": parent}]
    return {"m.room.join_rules": {"join_rule": "restricted", "allow": allowed}}


def space_of(office, room):
    return office.trigger(office.one.say(room, words := f"talk {len(office.everything('triggers'))}.") and words)[
        "space"
    ]


def test_each_kind_of_room_has_its_space(office):
    invited = office.room()
    office.one.invite(invited, office.guest)
    left = office.room(office.guest)
    office.guest.leave(left)
    once_a_group = office.room(office.two, name="")
    office.two.leave(once_a_group)
    private = [office.room(), office.room(office.two, office.bot), left, once_a_group]
    private.append(office.room(state=open_to(office.team)))
    public = [office.room(office.guest), invited, office.room(preset="public_chat")]
    public += [office.room(state=history("world_readable")), office.room(state=open_to(office.support))]
    public.append(office.room(state=open_to(office.one.make_room())))  # where the agent can't look
    assert [space_of(office, room) for room in private] == [f"private:matrix/{room}" for room in private]
    assert [space_of(office, room) for room in public] == [f"public:matrix/{room}" for room in public]
    assert [space_of(office, room) for room in (office.team, office.dm())] == ["team", "private:member-1"]


def test_an_outsider_is_told_once_how_to_join_and_is_heard_only_where_that_is_set(office):
    room = office.room(office.guest)
    asked = office.ask(room, "who is on holiday?", office.guest)
    office.ask(room, "well?", office.guest)
    assert f"matrix:{office.guest.id}" in office.hears(room, asked)[0]
    assert office.trigger("well?")["reason"] == "outsider"
    assert (len(office.said(room)), office.model.requests) == (1, [])
    assert office.hears(office.support, office.ask(office.support, "help", office.guest)) == ["re: help"]


def answer_after(office, room, change):
    """Ask, change the room while the model thinks, and return the request."""
    gate = Gate()
    office.model.script = gate.holding(answers("The secret."))
    asked = office.ask(room, "what is the secret?")
    gate.wait()
    change()
    gate.open()
    return asked


@pytest.mark.parametrize("change", ["dm grows", "outsider invited", "opened", "history opened", "newcomer"])
def test_an_answer_is_withheld_from_readers_that_it_was_not_written_for(office, change):
    one, two = office.one, office.two
    room, act = {
        "dm grows": lambda: (dm := office.dm(), lambda: one.invite(dm, two)),
        "outsider invited": lambda: (office.shrinking, lambda: one.invite(office.shrinking, office.guest)),
        "opened": lambda: (made := office.room(), lambda: one.set(made, "m.room.join_rules", join_rule="public")),
        "history opened": lambda: (
            made := office.room(),
            lambda: one.set(made, "m.room.history_visibility", history_visibility="world_readable"),
        ),
        "newcomer": lambda: (made := office.room(state=history("invited")), lambda: one.invite(made, two)),
    }[change]()
    answer_after(office, room, act)
    assert room in office.failure(room)
    assert office.said(room) == [READERS_CHANGED]


def test_an_answer_goes_out_if_a_reader_has_left_or_the_newcomer_can_read_the_question(office):
    room = office.room(office.two, state=history("joined"))
    assert office.hears(room, answer_after(office, room, lambda: office.two.leave(room))) == ["The secret."]
    room = office.room()
    assert office.hears(room, answer_after(office, room, lambda: office.one.invite(room, office.two))) == [
        "The secret."
    ]


def test_each_withheld_answer_of_a_thread_is_told_of(office):
    room = office.room(state=history("invited"))
    root = answer_after(office, room, lambda: office.one.invite(room, office.two))
    office.hears(room, root)
    office.model.script = (gate := Gate()).holding(answers("The secret."))
    office.ask(room, "and now?", thread=root)
    gate.wait()
    office.one.invite(room, office.three)
    office.three.join(room)
    gate.open()
    assert office.hears(room, root, 2) == [READERS_CHANGED] * 2


def waiting_for_approval(office):
    room, office.model.script = office.room(office.two, state=history("invited")), team(shares("news", "It is fixed."))
    asked = office.ask(room, "tell the team")
    office.hears(room, asked)
    return room, asked


def test_an_approval_can_be_answered_after_a_reader_has_left(office):
    room, asked = waiting_for_approval(office)
    office.two.leave(room)
    office.one.react(room, office.one.posts(office.agent, room, asked)[0]["event_id"], "❌")
    assert "is denied" in office.hears(room, asked, 2)[1]


def test_after_a_newcomer_only_the_asker_can_stop_earlier_work_and_nothing_is_told_of_it(office):
    room, asked = waiting_for_approval(office)
    office.one.invite(room, office.three)
    office.three.join(room)
    office.ask(room, "!stop", office.three, thread=asked)
    assert office.hears(room, asked, 2)[1] == "Nothing is running in this thread."
    office.ask(room, "!stop", thread=asked)
    eventually(lambda: office.everything("sessions")[-1]["state"] == "stopped")
    assert office.said(room)[2:] == [READERS_CHANGED]


def test_a_newcomer_learns_nothing_of_a_past_that_the_room_hides_from_them(office):
    room = office.room(office.two, state=history("joined"))
    root = office.one.say(room, "member-3 is to be promoted")
    office.two.say(room, "with a raise", thread=root)
    assert "to be promoted" in first_prompt(office, room)
    office.one.invite(room, office.three)
    office.three.join(room)
    office.model.requests.clear()
    first_prompt(office, room, thread=root)
    first_prompt(office, room, by=office.three)
    assert not [request for request in office.model.requests if "promoted" in request.text or "a raise" in request.text]
