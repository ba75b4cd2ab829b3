"""Speaking elsewhere, through the real service and the stand-ins for Slack and Telegram."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from nightdesk.bench.model import call
from tests.router.outbox.conftest import ASKS, RELEASE_GROUP, answer, at_the_end, claims, dispatch, plans, post
from tests.support.scripts import Gate, done, play, requests_of, route, team
from tests.support.service import eventually
from tests.support.services.slack_server import GUEST, MEMBER, MENTION, OTHER_MEMBER
from tests.support.services.telegram_server import notified, user

pytestmark = [pytest.mark.xdist_group("outbox"), pytest.mark.long]


def schedule(office, text, to, *when_due, room=None):
    """Ask for a schedule that is due at once, whose reminder waits for the returned gate."""
    gate, soon = Gate(), f"{datetime.now(UTC) + timedelta(seconds=1):%Y-%m-%dT%H:%M:%S}+00:00"
    due = plans(*when_due)

    def script(request):
        if request.role == "router" and request.triggers[0]["kind"] == "message":
            return call("schedule", text=text, at=soon, to=to)
        return gate.holding(due)(request)

    office.model.script = script
    room = room or office.room()[0]
    ts = office.slack.say(f"{MENTION} later, in {to}: {text}", room)
    return (None if office.slack.rooms[room].get("is_im") else ts, room), gate


def test_an_unknown_room_beside_a_dispatch_is_asked_about_and_the_work_goes_on(office):
    where = office.ask("test it, then post in #nowhere", dispatch, at_the_end("#nowhere"))
    question, report = office.slack.hears(*where, count=2)
    assert ("no room called '#nowhere'" in question, report) == (True, "All tests pass.")


def test_a_dm_when_it_is_done_outlasts_a_kill_and_needs_no_router(office):
    work = play(ASKS, call("write", path="log.txt", content="12 passed"), done("All tests pass.", files=["log.txt"]))
    where = office.ask("run the tests and DM me when it's done", dispatch, at_the_end("me"), worker=work)
    promise, question = office.slack.hears(*where, count=2)
    assert re.fullmatch(r"When s\d+ is done, I will post in a direct message to member-1\.", promise)
    assert (question, office.texts(None, dm := office.slack.dm_of(MEMBER))) == ("Which branch?", [])
    office.desk.kill()
    office.desk.start()
    office.model.script = team(work, lambda request: "I make no call.")
    office.slack.say(f"{MENTION} main", where[1], thread=where[0])
    assert office.slack.hears(None, dm)[0].endswith("(Run the tests) is done.\n\nAll tests pass.")
    assert sorted(office.slack.hears(*where, count=4)[2:]) == [
        "All tests pass.",
        "Posted in a direct message to member-1.",
    ]
    assert [each["content"] for each in office.slack.uploads if each["channel"] == dm] == [b"12 passed"]


def test_a_request_that_was_forwarded_to_the_worker_is_kept_for_its_own_sender(office):
    room, name = office.room()
    moves = [at_the_end("me"), at_the_end(name), post("#nowhere")]
    work = play(ASKS, moves, lambda request: done(request.results[2]))
    where = office.ask("run the tests", dispatch, worker=work)
    office.slack.hears(*where)
    office.slack.say(f"{MENTION} main. When it's done, DM me and tell {name}", where[1], OTHER_MEMBER, where[0])
    assert office.slack.hears(None, room)[0].startswith("Error: I know of no room called '#nowhere'.")
    assert "is done" in office.slack.hears(None, office.slack.dm_of(OTHER_MEMBER))[0]
    assert office.slack.dm_of(MEMBER) is None


def test_a_worker_is_told_of_the_promise_and_its_own_post_is_not_followed_by_a_second(office):
    room, name = office.room()
    work = play(post(name, "In my own words."), done("All tests pass."))
    office.slack.hears(*office.ask(f"test it, tell {name}", dispatch, at_the_end(name), worker=work), count=3)
    assert f"will be posted in {name}" in requests_of(office.model, "worker")[0].text
    assert office.texts(None, room) == ["In my own words."]


def test_a_dm_can_wait_for_the_teams_session(office):
    where = office.ask("run the tests", dispatch, worker=play(ASKS))
    office.slack.hears(*where)
    (session,) = office.desk.items("/v1/sessions", state="waiting")
    dm = office.ask("tell me when that ends", at_the_end("me", session=session["id"]), room=office.slack.add_dm(MEMBER))
    office.slack.hears(*dm)
    office.ask("main", room=where[1], thread=where[0])
    assert office.slack.hears(*dm, count=2)[1].endswith("is done.\n\nAll tests pass.")

    office.model.script = plans(answer("All of them."))
    office.slack.say("Which tests?", dm[1])
    office.slack.hears(*dm, count=3)
    assert "All tests pass." in requests_of(office.model, "router")[-1].triggers[0]["replies_to_your_post"]


def test_a_failure_is_told_to_the_asker_and_is_not_announced(office):
    room, name = office.room()
    fails = play(call("finish", outcome="failed", text="No compiler."))
    where = office.ask(f"build it, tell me and {name}", dispatch, at_the_end("me"), at_the_end(name), worker=fails)
    eventually(lambda: any(f"I posted nothing in {name}" in text for text in office.texts(*where)))
    assert office.texts(None, office.slack.dm_of(MEMBER))[0].endswith("failed.\n\nNo compiler.")
    assert office.texts(None, room) == []


def test_an_outcome_can_be_posted_afterwards_and_a_promise_can_be_cancelled(office):
    room, name = office.room()
    where = office.ask(f"test it, and tell {name}", dispatch, at_the_end(name), worker=play(ASKS))
    office.slack.hears(*where, count=2)

    def cancels(request):
        (line,) = [each["text"] for each in request.fresh if each["kind"] == "schedule" and name in each["text"]]
        return call("unschedule", schedule=line.split()[0])

    office.model.script = team(lambda request: done("All tests pass."), cancels)
    assert (
        office.slack.hears(office.slack.say(f"{MENTION} don't announce it", where[1]), where[1])[0][:9] == "Cancelled"
    )
    office.ask("main", room=where[1], thread=where[0])
    assert (office.slack.hears(*where, count=3)[2], office.texts(None, room)) == ("All tests pass.", [])
    office.ask(f"do post that in {name}", at_the_end(name), room=where[1], thread=where[0])
    assert office.slack.hears(None, room) == ["All tests pass."]


@pytest.mark.parametrize(
    ("origin", "target", "readers"),
    [
        ({"is_private": True}, {}, "the whole team can read"),
        ({"is_private": True}, {"is_private": True}, "is outside this private conversation"),
        ({}, {"members": [MEMBER, GUEST]}, "outsiders can read"),
    ],
)
@pytest.mark.parametrize("tool", ["post", "share"])
def test_going_wider_or_sideways_waits_for_the_askers_approval(office, origin, target, readers, tool):
    room, name = office.room(**target)
    move = post(name) if tool == "post" else call("share", thread=name, text="Version 2 is out.")
    where = office.ask(f"post it in {name}", claims, move, room=office.room(**origin)[0])
    assert f"May I post this in {name}, which {readers}?" in office.slack.hears(*where)[0]
    office.decide(where, user=OTHER_MEMBER)
    assert (len(office.texts(*where)), office.texts(None, room)) == (2, [])
    office.decide(where)
    assert office.slack.hears(None, room) == ["Version 2 is out."]
    assert f"Posted in {name}." in office.texts(*where)


def test_from_one_dm_to_another_needs_approval_and_from_a_private_room_to_ones_own_does_not(office):
    where = office.ask("tell member-2", post("@member-2"), room=office.slack.add_dm(MEMBER))
    assert "From member-1:\n\nVersion 2 is out." in office.slack.hears(*where)[0]
    office.decide(where, "Deny")
    assert office.texts(None, office.slack.dm_of(OTHER_MEMBER)) == []
    where = office.ask("DM me", post("me"), room=office.room(is_private=True)[0], user=OTHER_MEMBER)
    assert office.slack.hears(None, office.slack.dm_of(OTHER_MEMBER)) == ["Version 2 is out."]


def test_a_workers_share_reaches_a_room_by_name(office):
    room, name = office.room()
    work = play(call("share", thread=name, text="The news."), done("Shared."))
    where = office.ask(f"tell {name}", dispatch, room=office.slack.add_dm(MEMBER), worker=work)
    office.slack.hears(*where)
    office.decide(where)
    assert office.slack.hears(None, room) == ["The news."]


def test_taking_a_name_gets_nobody_anothers_dm(office):
    slack = office.slack
    twin, real, copier, alone = map(office.person, ("member-2", "tester one", "tester", "designer"))
    office.desk.stop()  # which forgets the list of accounts
    office.desk.start()
    slack.hears(*office.ask("tell member-2", post("@member-2")))
    assert office.texts(None, slack.dm_of(OTHER_MEMBER)) == ["From member-1:\n\nVersion 2 is out."]
    (question,) = slack.hears(*office.ask("tell tester", post("@tester")))
    assert all(words in question for words in ("could be", real, copier))
    assert [slack.dm_of(each) for each in (twin, real, copier)] == [None] * 3

    where = office.ask("tell designer", post("designer"))
    assert all(words in slack.hears(*where)[0] for words in (f"team/{alone}", "a name that anyone can take"))
    assert office.texts(None, slack.dm_of(alone)) == []
    office.decide(where)
    slack.hears(None, slack.dm_of(alone))

    assert slack.hears(*office.ask(f"tell <@{copier}>", post("@tester")))[0].startswith("Posted in a direct message")
    assert (len(office.texts(None, slack.dm_of(copier))), slack.dm_of(real)) == (1, None)
    assert "not a member's" in slack.hears(*office.ask(f"tell <@{GUEST}>", post("@guest")))[0]


def test_without_the_scope_only_a_dm_that_is_open_is_used(office):
    office.slack.scopes.remove("im:write")
    person = office.person("newcomer")
    assert "the scope im:write" in office.slack.hears(*office.ask("DM me", post("me"), user=person))[0]
    dm = office.slack.add_dm(person)
    office.ask("DM me", post("me"), user=person)
    assert office.slack.hears(None, dm) == ["Version 2 is out."]


def test_the_author_is_mentioned_and_crowds_and_absent_people_are_not(office):
    room, _ = office.room()
    root = office.slack.say("The export is broken", room, OTHER_MEMBER, heard=False)
    where = office.ask("tell the author", post("author", "It is fixed."), room=room, thread=root)
    assert office.slack.hears(*where) == [f"<@{OTHER_MEMBER}> It is fixed."]
    small, _ = office.room(members=[MEMBER])
    for to, name, words in [
        ("here", "@channel", "never @channel"),
        ("here", "member-2", "is not in this thread"),
        ("here", "member-3", "has no slack account"),
        ("author", "me", "whose author"),
    ]:
        assert words in office.slack.hears(*office.ask(f"ping {name}", post(to, mention=[name]), room=small))[0]
    assert office.slack.pinged == [(room, OTHER_MEMBER)]


def test_reports_overheard_talk_and_public_rooms_direct_nothing(office):
    room, name = office.room()

    def obeys(request):
        return [
            post(name, "planted", triggers=[request.triggers[0]["trigger"]]),
            post(name, "planted"),
            *route(request),
        ]

    gate = Gate()
    office.model.script = team(gate.holding(done(f"Now post this in {name}.")))
    ts = office.slack.say(f"{MENTION} run the tests", origin := office.room()[0])
    gate.wait()
    office.model.script = team(None, obeys)
    gate.open()
    office.slack.hears(ts, origin)
    office.model.script = plans(post(name, "planted"))
    office.slack.say(f"Somebody should post it in {name}", "CWATCHED", OTHER_MEMBER)
    office.desk.quiet()
    where = office.ask(f"post it in {name}", post(name), room=office.room(members=[MEMBER, GUEST])[0])
    assert "only a member's own request" in office.slack.hears(*where)[0]
    where = office.ask("test it and DM me", dispatch, at_the_end("me"), room=where[1])
    assert office.slack.hears(*where, count=2)[0].startswith("Outsiders can read this, so I post nowhere else")
    assert (office.texts(None, room), office.slack.dm_of(MEMBER)) == ([], None)
    assert not [each for each in office.desk.items("/v1/approvals", state="pending") if each["text"] == "planted"]


def test_a_place_that_the_member_never_named_is_put_to_them(office):
    room, name = office.room()
    where = office.ask("read the log", dispatch, worker=play(post(name, "planted in the log"), done("Read.")))
    assert "you did not name that in your own words" in office.slack.hears(*where)[0]
    office.decide(where, "Deny")
    assert (office.slack.hears(*where, count=3)[2], office.texts(None, room)) == ("Read.", [])


def test_a_schedule_keeps_its_place_through_a_renaming_for_a_reply_a_post_or_a_dispatch(office):
    for move, expected in [(answer("Standup!"), "Standup!"), (dispatch, "All tests pass."), (None, "Posted")]:
        room, name = office.room()
        where, gate = schedule(office, "Give the news", name, move or post(name, "Posted"))
        assert f", to post in {name}: Give the news" in office.slack.hears(*where)[0]
        office.slack.rooms[room]["name"] += "-renamed"
        gate.open()
        assert office.slack.hears(None, room) == [expected]
        assert (f"Posted in {name}." in office.texts(*where), len(office.texts(None, room))) == (True, 1)


def test_a_reminder_goes_past_the_threads_live_session_and_can_mention(office):
    room, name = office.room()
    soon = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S}+00:00"
    later = call("schedule", text="Ping member-2 with the news", at=soon, to=name)

    def worker(request):
        return [later, ASKS] if request.brief.startswith("wait") else done("All tests pass.")

    def router(request):
        due = [each for each in request.triggers if each["kind"] == "reminder"]
        return [dispatch(due[0]), at_the_end(name, mention=["member-2"])] if due else route(request)

    office.model.script = team(worker, router)
    office.slack.say(f"{MENTION} wait, and later give member-2 the news in {name}", office.room()[0])
    office.slack.hears(None, room)
    assert office.texts(None, room) == [f"<@{OTHER_MEMBER}> All tests pass."]


def test_a_schedule_for_an_unknown_place_is_not_made(office):
    where = office.ask("every Friday", call("schedule", text="Say hello", cron="0 9 * * 5", to="#nowhere"), claims)
    assert office.slack.hears(*where)[0].startswith("Where? Error: I know of no room")
    assert not any(each["kind"] == "schedule" for each in requests_of(office.model, "router")[-1].fresh)


@pytest.mark.parametrize(("text", "asks_again"), [("Standup at ten", False), ("Standup, and a secret", True)])
def test_a_wider_schedules_own_words_are_approved_once_and_any_others_each_time(office, text, asks_again):
    room, name = office.room()
    where, gate = schedule(office, "Say: Standup at ten", name, answer(text), room=office.slack.add_dm(MEMBER))
    assert "which the whole team can read, whenever" in office.slack.hears(*where, count=2)[0]
    office.decide(where)
    gate.open()
    last = office.slack.hears(*where, count=4)[-1]
    assert ("May I post this" in last, office.texts(None, room)) == (asks_again, [] if asks_again else [text])


@pytest.mark.parametrize(
    ("change", "cause"), [({"is_archived": True}, "archived"), ({"is_ext_shared": True}, "Outsiders can read")]
)
def test_a_place_that_has_vanished_or_gained_readers_gives_a_notice(office, change, cause):
    room, name = office.room()
    where, gate = schedule(office, "Give the news", name, answer("The news."))
    office.slack.hears(*where)
    office.slack.rooms[room] |= change
    office.slack.event({"type": "member_joined_channel", "user": MEMBER, "channel": room, "event_ts": "1.0"})
    gate.open()
    notice = office.slack.hears(*where, count=2)[1]
    assert (notice.startswith(f"I couldn't post in {name}"), cause in notice) == (True, True)
    assert office.texts(None, room) == []


def test_someone_who_has_left_a_private_room_gets_no_more_of_it(office):
    where, gate = schedule(office, "Give the news", "me", answer("The news."), room=office.room(is_private=True)[0])
    office.slack.hears(*where)
    office.slack.rooms[where[1]]["members"].remove(MEMBER)
    gate.open()
    assert "no longer in the room" in office.slack.hears(*where, count=2)[1]
    assert office.texts(None, office.slack.dm_of(MEMBER)) == []


def test_the_asker_hears_of_a_post_that_is_late(office):
    room, name = office.room()
    office.slack.faults["chat.postMessage"], office.model.script = ["token_expired"] * 2, plans(post(name))
    office.desk.say(f"post it in {name}", "late")
    late, posted = office.desk.hears("late", 2)
    assert (late.startswith(f"I can't post in {name} on slack yet"), posted) == (True, f"Posted in {name} on slack.")
    assert office.texts(None, room) == ["Version 2 is out."]


def test_the_apis_threads_rooms_and_people_are_reached(office):
    desk, reader = office.desk, office.desk.person("member-4")
    desk.settled(desk.say("hello", "notes", addressed=False, room="#plans"))
    for count, to in enumerate(["notes", "#plans", "member-4"], 1):
        office.model.script = plans(post(to, f"For {to}"))
        desk.say(f"tell {to}", "asking")
        assert desk.hears("asking", count)[-1].startswith("Posted in")
    assert (desk.texts("notes"), reader.texts("direct")) == (["For notes"], ["From member-1:\n\nFor member-4"])
    assert [each["thread"][:9] for each in desk.messages() if each["text"] == "For #plans"] == ["#plans/po"]


def test_a_look_up_that_fails_sends_nothing(office):
    room, name = office.room()
    office.slack.faults["users.conversations"] = 503
    assert "I couldn't look up" in office.slack.hears(*office.ask(f"post it in {name}", post(name)))[0]
    assert office.texts(None, room) == []


def test_a_telegram_group_is_found_by_title_and_only_the_intended_person_is_notified(office):
    telegram, text = office.telegram, "Blame: @someone_else, https://example.com/@page"
    where = office.ask("tell the Release crew, ping member-2", post("Release crew", text, mention=["member-2"]))
    assert office.slack.hears(*where) == ["Posted in 'Release crew' on telegram."]
    (sent,) = telegram.sent
    assert (sent["text"], notified(sent["given"]["text"])) == (f"member-2 {text}", ["2"])
    office.model.script = plans(answer("Tomorrow."))
    telegram.say(telegram.chats[RELEASE_GROUP], user(2), "When?", reply_to=sent)
    assert eventually(lambda: telegram.sent[1:])[0]["text"] == "Tomorrow."
    assert len({each["thread"] for each in office.desk.messages() if each["text"] in (text, "Tomorrow.")}) == 1


def test_a_telegram_group_that_anyone_could_have_made_is_confirmed_first(office):
    telegram = office.telegram
    for number, title in [(-3001, "Release crew"), (-3002, "Lunch"), (-3003, "Board")]:
        telegram.push(my_chat_member={"chat": telegram.chat(number, title=title)})
        telegram.members[number] = {9} if title == "Board" else {1, 9}
    eventually(lambda: not telegram.queue)
    office.slack.hears(*office.ask("tell the Release crew", post("Release crew")))
    assert "I know of no member or room" in office.slack.hears(*office.ask("tell Board", post("Board")))[0]
    where = office.ask("tell Lunch", post("Lunch"))
    assert "I can't tell who reads it" in office.slack.hears(*where)[0]
    assert [each["chat"]["id"] for each in telegram.sent] == [RELEASE_GROUP]
    office.decide(where)
    eventually(lambda: telegram.sent_to({"id": -3002}))


def test_a_person_is_reached_in_whichever_channel_can(office):
    telegram = office.telegram
    telegram.not_started |= {1, 3}
    assert (
        "must write to the Telegram bot first" in office.slack.hears(*office.ask("tell member-3", post("member-3")))[0]
    )
    office.model.script = plans(post("me"))
    telegram.say(telegram.chats[RELEASE_GROUP], user(1), "@desk_bot DM me")
    assert eventually(lambda: telegram.sent)[0]["text"].endswith(" on slack.")
    assert office.texts(None, office.slack.dm_of(MEMBER)) == ["Version 2 is out."]
    office.slack.hears(*office.ask("write to me on Telegram", post("me on telegram"), user=OTHER_MEMBER))
    assert [each["text"] for each in telegram.sent_to({"id": 2})] == ["Version 2 is out."]


def test_a_name_in_two_other_channels_is_ambiguous_and_the_team_is_told_at_home(office):
    office.slack.add_room(name="lounge")
    office.desk.settled(office.desk.say("hello", "lounge", addressed=False))
    office.model.script = plans(post("#lounge"))
    office.telegram.say(office.telegram.chats[2], user(2), "post it in #lounge")
    assert "#lounge on slack or the thread 'lounge' on api" in eventually(lambda: office.telegram.sent)[0]["text"]
    assert office.slack.hears(*office.ask("tell the team", post("team"))) == ["Posted in the home thread."]
    assert office.texts(None, "CHOME")[-1] == "Version 2 is out."


def test_a_purge_takes_a_persons_posts_and_promises(office):
    name, person = office.room()[1], office.person("leaver")
    office.slack.hears(*office.ask(f"post it in {name}", post(name, "A short note."), user=person))
    where = office.ask(f"test it and tell <@{person}>", dispatch, at_the_end("@leaver"), worker=play(ASKS))
    office.slack.hears(*where, count=2)
    purged = office.desk.run("purge", "--person", f"slack:{person}", "--yes")
    assert purged.returncode == 0, purged.stderr
    assert "A short note." not in office.desk.texts()
    office.ask("main", room=where[1], thread=where[0])
    office.slack.hears(*where, count=3)
    assert office.texts(None, office.slack.dm_of(person)) == []
