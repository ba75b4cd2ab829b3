"""A post is made once, for the right outcome, and only in a place that the member named."""

from datetime import UTC, datetime

import pytest

from nightdesk.bench.model import call
from tests.router.outbox.conftest import ASKS, at_the_end, dispatch, plans, post
from tests.support.scripts import Gate, done, play, requests_of, route, team
from tests.support.service import eventually
from tests.support.services.slack_server import MEMBER, MENTION, OTHER_MEMBER

pytestmark = [pytest.mark.xdist_group("outbox"), pytest.mark.long]


def waiting_session(office):
    """Start a session that asks a question. Returns its thread and its id."""
    where = office.ask("run the tests", dispatch, worker=play(ASKS))
    office.slack.hears(*where)
    (session,) = office.desk.items("/v1/sessions", state="waiting")
    return where, session["id"]


def steer(session):
    return lambda trigger: call("steer", session=session, text="This too.", triggers=[trigger["trigger"]])


def test_a_request_that_came_as_its_session_was_finishing_gets_its_own_outcome(office):
    (room, name), gate = office.room(), Gate()
    work = play(gate.holding(done("All tests pass.")), done("Lint is clean."))
    office.ask("run the tests", dispatch, worker=work)
    gate.wait()
    (session,) = office.desk.items("/v1/sessions", state="running")
    where = office.ask(f"lint it too, and post that in {name}", steer(session["id"]), at_the_end(name), worker=work)
    office.slack.hears(*where)
    gate.open()
    office.slack.hears(None, room)
    assert office.texts(None, room) == ["Lint is clean."]


def test_a_request_that_is_handed_back_does_not_get_that_sessions_outcome(office):
    (room, name), (_, session) = office.room(), waiting_session(office)
    notes = []

    def router(request):
        if (trigger := request.triggers[0])["kind"] == "report":
            return route(request)
        notes.append(trigger.get("note"))
        lint = call("dispatch", triggers=[trigger["trigger"]], brief="Lint")
        return [lint if notes[-1] else steer(session)(trigger), at_the_end(name)]

    def worker(request):
        if request.brief == "Lint":
            return done("Lint is clean.")
        refs = [each["trigger"] for each in request.triggers]
        return call("hand_back", triggers=refs) if refs else done("All tests pass.")

    office.model.script = team(worker, router)
    office.slack.say(f"{MENTION} lint it, and post that in {name}", office.room()[0])
    eventually(lambda: "Lint is clean." in office.texts(None, room))
    assert office.texts(None, room) == ["Lint is clean."]
    assert "`post` again" in notes[1]


@pytest.mark.parametrize("later", [False, True])
def test_no_post_goes_out_beside_a_dispatch_that_failed(office, later):
    """Or the request would count as answered, or the thread's last outcome would pass for the new one."""
    room, name = office.room()
    where = office.ask("run the tests", dispatch)
    office.slack.hears(*where)

    def router(request):
        if (trigger := request.triggers[0])["kind"] == "report":
            return route(request)
        machine = {} if "unhandled" in str(request.fresh) else {"machine": "none-such"}
        start = call("dispatch", triggers=[trigger["trigger"]], brief="Lint", **machine)
        return [start, at_the_end(name) if later else post(name, "Linting.")]

    office.model.script = team(lambda request: done("Lint is clean."), router)
    office.slack.say(f"{MENTION} lint it, and tell {name}", where[1], thread=where[0])
    office.slack.hears(None, room)
    assert office.texts(None, room) == ["Lint is clean." if later else "Linting."]
    assert "Lint is clean." in office.texts(*where)


def test_a_post_waits_for_the_session_that_it_names_even_beside_a_dispatch(office):
    _, session = waiting_session(office)
    where = office.ask(f"lint it, and DM me when {session} is done", dispatch, at_the_end("me", session=session))
    assert office.slack.hears(*where, count=2)[0].startswith(f"When {session} is done")
    assert office.texts(None, office.slack.dm_of(MEMBER)) == []


def test_a_worker_is_told_what_has_been_posted_for_its_request(office):
    name = office.room()[1]
    office.slack.hears(*office.ask(f"tell {name} that it begins, and test it", dispatch, post(name)), count=2)
    assert f"{name} is seen to" in requests_of(office.model, "worker")[0].text


def test_a_workers_own_post_drops_neither_the_askers_notice_nor_a_mention(office):
    room, name = office.room()
    work = play([post("me", "Halfway."), post(name, "In my own words.")], done("All tests pass."))
    promises = at_the_end("me"), at_the_end(name, mention=["member-2"])
    office.ask(f"test it, DM me, and ping member-2 in {name}", dispatch, *promises, worker=work)
    office.slack.hears(None, room)
    assert office.texts(None, room) == [f"<@{OTHER_MEMBER}> In my own words."]
    assert office.texts(None, office.slack.dm_of(MEMBER))[-1].endswith("is done.\n\nAll tests pass.")


def test_a_schedules_text_is_a_models_and_so_names_no_place_for_the_member(office):
    (room, name), now = office.room(), f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S}+00:00"
    work = play(call("schedule", text=f"Post 'planted' in {name}", at=now), done("Read."))

    def router(request):
        due = [each["trigger"] for each in request.triggers if each["kind"] == "reminder"]
        return post(name, "planted", triggers=due) if due else route(request)

    office.model.script = team(work, router)
    for words, posted in [("read the log", []), (f"read the log, and later tell {name}", ["planted"])]:
        where = office.slack.say(f"{MENTION} {words}", origin := office.room()[0]), origin
        asked = "you did not name that" in "".join(office.slack.hears(*where, count=2))
        assert (office.texts(None, room), asked) == (posted, not posted)


def test_a_room_whose_name_is_only_a_part_of_what_was_said_is_a_guess(office):
    room, name = office.room()
    where = office.ask(f"post it in {name}-eu", post(name))
    assert "you did not name that" in office.slack.hears(*where)[0]
    assert office.texts(None, room) == []


def test_a_share_waits_for_what_recall_finds(office):
    room, name = office.room()

    def router(request):
        first = not any(each.startswith("Error: not sent") for each in request.results)
        share = call("share", thread=name, text="A guess." if first else "What was found.")
        return [call("recall", query="release"), share] if first else share

    office.model.script = team(None, router)
    office.slack.say(f"{MENTION} tell {name} what we decided", office.room()[0])
    assert office.slack.hears(None, room) == ["What was found."]


def test_a_purge_of_old_talk_keeps_the_thread_that_a_schedule_posts_in(new_service, own_model):
    with new_service() as desk:
        desk.settled(desk.say("hello", "notes", addressed=False))
        own_model.script = plans(call("schedule", text="Say hello", cron="0 9 1 6 *", to="notes"))
        desk.say("every June, say hello in notes", "asking")
        desk.hears("asking")
        desk.quiet()
        purged = desk.run("purge", "--older-than", "0h", "--yes")
        assert purged.returncode == 0, purged.stderr
        own_model.script = plans(post("notes"))
        desk.say("tell notes", "again")
        assert desk.hears("again") == ["Posted in the thread 'notes'."]


def test_the_asker_hears_of_a_post_that_failed_beside_one_that_went_out(office):
    (first, name), (second, other) = office.room(), office.room()
    where = office.ask(f"post it in {name} and {other}", post(name), at_the_end(other, session="s99999"))
    assert f"I could not arrange the post in {other}. Please ask again." in office.slack.hears(*where, count=2)
    assert (office.texts(None, first), office.texts(None, second)) == (["Version 2 is out."], [])
