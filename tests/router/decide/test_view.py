"""What the Router is shown. The real transactions, with no process around them, and then a real service."""

import json
from dataclasses import replace

import pytest

from nightdesk.bench.model import call
from nightdesk.router.decide.view import abilities, times
from nightdesk.shared.db.schema import Job, Machine, Message, Owner, Pull, Secret, Session, Trigger
from nightdesk.shared.domain.team.places import Place
from nightdesk.shared.domain.work import posts
from nightdesk.shared.settings.channels import Policy
from nightdesk.shared.settings.main import Settings
from nightdesk.worker import state as worker
from tests.promises.test_state_machine import ESTIMATOR, SETTINGS
from tests.router.intake.test_edits import DELETE, SAID, SECRET, forget_lost_turns, prompt
from tests.router.intake.test_threads import ALERT, CHAT, decide, hear  # noqa: F401
from tests.support.scripts import play, route, team

# ruff: noqa: F811

TALK = replace(CHAT, room="C1", room_name="#billing", name="Member One", sender="slack:U1")
ASK = replace(TALK, addressed=True)
PRIVATELY = replace(ASK, space="private:slack:U1", room="D1", room_name=None)


def shown(world, *calls, kind=None):
    lines = [json.loads(line) for line in decide(world, *calls).split("\n")]
    return [line for line in lines if kind in (None, line["kind"])]


def start(world, hear, brief, **changes):
    asked = hear(ASK, **{"thread": brief} | changes)
    decide(world, ("dispatch", {"triggers": [asked.ref], "brief": brief}))
    return world.rows(Session)[-1].ref


def act(world, session, name, **arguments):
    world.turns_start_or_go_on()
    forget_lost_turns(world)
    (lease,) = [lease for lease in world.asked("s") if lease.owner == session]
    world.in_turn(lease, worker.commit, world.turns[lease], world.answer([(name, arguments)]), SETTINGS, ESTIMATOR)


def look(world, hear, incoming=ASK, kind="session"):
    """Returns the lines of a kind that come with a new request."""
    asked = hear(incoming, thread=f"look/{world.now}", text="What is going on?")
    return shown(world, ("ignore", {"triggers": [asked.ref]}), kind=kind)


def test_a_trigger_has_its_room_its_time_and_its_senders_name(world, hear):
    world.now = 1_800_000_000  # Friday, 08:00 UTC
    late = hear(ASK, thread="a", written_at=world.now - 10 * 3600)
    ahead = hear(ASK, thread="b", written_at=10**15)
    lines = shown(world, ("ignore", {"triggers": [late.ref, ahead.ref]}), kind="message")
    assert [(line["room"], line["name"], line["at"]) for line in lines] == [
        ("#billing", "Member One", "Thu 2027-01-14 22:00"),
        ("#billing", "Member One", "08:00"),
    ]


@pytest.mark.parametrize(
    ("seconds", "words"),
    [(-5, "under 1 min"), (119, "1 min"), (7199, "119 min"), (7200, "2 hours"), (10**6, "11 days")],
)
def test_ages_read_as_people_say_them(seconds, words):
    assert times.span(seconds) == words


def test_a_sessions_line_says_where_it_stands(world, hear):
    building, asking, sharing = (start(world, hear, brief) for brief in ("build", "ask", "follow"))
    act(world, building, "bash", command="make release", wait_seconds=3600)
    act(world, asking, "report", text="Which branch?", wait=True)
    url = "https://forge.example/acme/shop/pull/7"
    pull = {"source": "github", "repository": "acme/shop", "branch": "b", "base": "main", "state": "open", "url": url}
    world.write(lambda tx: tx.insert(Pull(space="team", session_id=Session.number_of(sharing), **pull)))
    decide(world, ("reply", {"thread": "ask"}))
    world.now += 600
    first, second, third = look(world, hear)
    assert (first["age"], first["name"], first["rooms"]) == ("10 min", "Member One", ["#billing"])
    assert first["last_step"] == '10 min ago: bash {"command": "make release", "wait_seconds": 3600}'
    assert first["waits_for"] == "a job, for 10 min now"
    assert second["waits_for"] == "an answer to: Which branch?"
    assert (third["pull_requests"], third.get("waits_for")) == ([f"{url} (open)"], None)
    world.write(lambda tx: setattr(tx.get(Machine, "local"), "online_until", 0))
    world.write(lambda tx: setattr(tx.get(Owner, asking), "held_by", "session"))
    assert [line["waits_for"] for line in look(world, hear)[:2]] == [
        "a machine, as none is online for it",
        "more budget",
    ]
    for thread in ("build", "ask", "follow"):
        hear(ASK, thread=thread, text="/stop")


def test_housekeeping_is_not_what_a_session_waits_for(world, hear):
    def make_housekeeping(tx):
        tx.get(Session, 1).awaited_job_id = None
        for job in tx.rows(Job):
            job.announce, job.step_of = False, None

    act(world, start(world, hear, "build"), "start", command="make release")
    assert look(world, hear)[0]["waits_for"].startswith("a job")
    world.write(make_housekeeping)  # as a diff is
    assert look(world, hear)[0].get("waits_for") is None
    hear(ASK, thread="build", text="/stop")


def test_a_follow_up_comes_with_the_line_of_the_session_that_has_ended(world, hear):
    session = start(world, hear, "Count the rows")
    act(world, session, "finish", outcome="done", text="There are 12.")
    decide(world, ("reply", {"thread": "Count the rows"}))
    assert look(world, hear) == []
    asked = hear(ASK, thread="Count the rows")
    (line,) = shown(world, ("ignore", {"triggers": [asked.ref]}), kind="session")
    assert (line["state"], line["brief"], line["result"]) == ("done", "Count the rows", "There are 12.")


def test_a_sessions_line_names_the_places_that_await_its_outcome(world, hear):
    session = start(world, hear, "Count the rows")
    place = Place(source="slack", space="team", label="#releases", room="C2")
    world.write(lambda tx: posts.when_done(tx, tx.get(Trigger, 1), place, tx.find(Session, session)))
    assert look(world, hear)[0]["outcome_will_be_posted_in"] == ["#releases"]


def test_a_wait_for_an_approval_is_named_only_in_its_own_space(world, hear):
    asked = hear(PRIVATELY, source="api", thread="dm")  # where `share` needs no channel to look up a name
    decide(world, ("dispatch", {"triggers": [asked.ref], "brief": "Tell the team"}))
    act(world, "s1", "share", thread="news", text="the news")
    (line,) = look(world, hear, PRIVATELY)
    assert line["waits_for"].startswith("the approval a1, to post this in")
    assert look(world, hear) == []


def test_talk_that_went_straight_to_a_session_follows_its_line(world, hear):
    first, second = start(world, hear, "Mend the tests"), start(world, hear, "Look at the logs")
    for text in ("one", "two", "three", "Forget that. Do the export instead. " + "x" * 500):
        hear(TALK, thread="Mend the tests", text=text)
    hear(TALK, thread="elsewhere", sender="slack:U2", policy=Policy(mode="proactive"))
    assert [line["text"][:5] for line in shown(world, kind="said")] == ["two", "three", "Forge"]
    hear(TALK, thread="elsewhere", sender="slack:U2", policy=Policy(mode="proactive"))
    assert shown(world, kind="said") == []  # other people's talk needs it only once
    lines = [line for line in look(world, hear, kind=None) if line["kind"] in ("session", "said")]
    assert [line.get("session") or line["to"] for line in lines] == [first] * 4 + [second]
    assert len(lines[3]["text"]) == 200
    assert not any("trigger" in line for line in lines)


def test_a_request_comes_with_the_talk_before_it_that_rules_kept_back(world, hear):
    hear(TALK, thread="0", text="long ago")
    world.now += 7200
    hear(TALK, thread="1", text="The export drops rows", sender="slack:U2")
    hear(TALK, thread="2", text="another room", room="C2")
    hear(TALK, thread="3", text="an outsider", role="outsider", drop="history")
    assert [line["text"] for line in look(world, hear, kind="earlier")] == ["The export drops rows"]
    assert look(world, hear, kind="earlier") == []  # its context has that now
    hear(TALK, thread="4", text="in the thread", sender="slack:U2")
    asked = hear(ASK, thread="4")
    assert [line["text"] for line in shown(world, ("ignore", {"triggers": [asked.ref]}), kind="earlier")] == [
        "in the thread"
    ]


def test_in_private_the_asker_sees_and_can_stop_only_their_own_team_work(world, hear):
    ended, own = start(world, hear, "Count the rows"), start(world, hear, "Mend the export")
    others = start(world, hear, "Upgrade Redis", sender="slack:U2")
    act(world, ended, "finish", outcome="done", text="There are 12.")
    decide(world, ("reply", {"thread": "Count the rows"}))
    lines = look(world, hear, PRIVATELY)
    assert [(line["session"], line["space"], line.get("result")) for line in lines] == [
        (ended, "team", "There are 12."),
        (own, "team", None),
    ]
    asked = hear(PRIVATELY, thread="dm", text="I am leaving, so stop it")
    about = {"triggers": [asked.ref]}
    decide(
        world, ("steer", {"session": own, "text": "They are leaving"} | about), ("stop", {"session": others} | about)
    )
    assert [session.live for session in world.rows(Session)] == [False, True, True]
    decide(world, ("stop", {"session": own} | about))
    assert [session.live for session in world.rows(Session)] == [False, False, True]
    told = [(message.space, message.text) for message in world.rows(Message)[1:]]
    assert told == [
        ("private:slack:U1", f"Stopped {own} (Mend the export)."),
        ("team", f"Member One (slack:U1) stopped {own} (Mend the export)."),
    ]
    assert "leaving" not in prompt(world, own) + prompt(world, "router:team")


def test_the_stop_command_reaches_the_same_work_from_in_private(world, hear):
    for session in (start(world, hear, "Mend the export"), start(world, hear, "Upgrade Redis", sender="slack:U2")):
        hear(ASK, space="public:slack/C9", policy=Policy(public=True), text=f"/stop {session}")
        assert world.rows(Message)[-1].text == "No such session is running."
        hear(PRIVATELY, text=f"/stop {session}")
    assert [session.live for session in world.rows(Session)] == [False, True]
    assert [message.text for message in world.rows(Message) if message.space == "team"] == [
        "Member One (slack:U1) stopped s1 (Mend the export)."
    ]


def test_a_public_space_is_shown_nothing_of_the_teams(world, hear):
    start(world, hear, "Mend the export")
    public = replace(ASK, space="public:slack/C9", room="C9", policy=Policy(public=True))
    lines = look(world, hear, public, kind=None)
    assert [line["kind"] for line in lines] == ["clock", "readers", "workers", "message"]


def test_a_deleted_message_leaves_the_sessions_lines_that_quoted_it(world, hear):
    session = start(world, hear, "Look")
    hear(TALK, thread="Look", text=SAID, ref="1")
    act(world, session, "start", command=f"login --password {SECRET}")
    for text in "abc":  # so that no line names the message itself
        hear(TALK, thread="Look", text=text)
    for incoming in (ASK, PRIVATELY):
        assert SECRET in look(world, hear, incoming)[0]["last_step"]
    hear(DELETE)
    forget_lost_turns(world)
    assert SECRET not in prompt(world, "router:team") + prompt(world, "router:private:slack:U1")
    assert SECRET not in look(world, hear)[0]["last_step"]


def test_workers_are_said_to_do_only_what_the_space_was_granted(world):
    granted = Settings.model_validate({
        "github": {"token": "made-up", "repositories": {"acme/shop": {}}},
        "sandbox": {"network": "none", "tcp": [{"to": "db.example:5432", "port": 5432}]},
        "mcp": {"tickets": {"description": "The ticket system", "url": "https://tickets.example/mcp"}},
    })  # fmt: skip
    world.write(lambda tx: tx.insert(Secret(name="STAGING", spaces=["team"], sealed="sealed")))
    inside, outside = (world.write(abilities.event, space, granted) for space in ("team", "public:slack/C9"))
    assert (inside["secrets"], inside["servers"]) == (["STAGING"], ["db.example:5432"])
    assert inside["tools"] == {"tickets": "The ticket system"}
    assert {"merge", "use the internet"} <= set(inside["cannot"])
    assert "open pull requests" in str(inside["can"])
    assert outside.keys().isdisjoint({"secrets", "servers", "tools"})
    assert "open pull requests" in str(outside["cannot"])


def test_an_alert_comes_with_what_workers_can_do_and_other_talk_does_not(world, hear):
    hear(TALK, policy=Policy(mode="proactive"))
    assert shown(world, kind="workers") == []
    hear(ALERT)
    assert len(shown(world, kind="workers")) == 1


def test_only_a_requesters_next_message_soon_after_is_heard_without_a_mention(world, hear):
    asked = hear(ASK, thread="1")
    assert hear(TALK, thread="2", sender="slack:U2").reason == "not_mentioned"
    assert hear(TALK, thread="3", room="C2").reason == "not_mentioned"
    added = hear(TALK, thread="4", text="on staging, I mean")
    assert (added.state, added.addressed, added.follows) == ("pending", False, asked.id)
    assert hear(TALK, thread="5").reason == "not_mentioned"
    hear(ASK, thread="6")
    world.now += 300
    assert hear(TALK, thread="7").reason == "not_mentioned"


def test_a_message_soon_after_the_answer_is_heard_and_may_be_answered(world, hear):
    session = start(world, hear, "Count the rows")
    world.now += 3000
    act(world, session, "finish", outcome="done", text="There are 12.")
    decide(world, ("reply", {"thread": "Count the rows"}))
    hear(TALK, thread="2", text="was that on staging?")
    (line,) = shown(world, ("reply", {"thread": "2", "text": "Yes."}), kind="message")
    assert (line["follows"], world.rows(Message)[-1].text) == ("t1", "Yes.")


@pytest.mark.parametrize(("speculative", "started"), [(None, [False]), (True, [])])
def test_in_mention_mode_a_next_message_starts_asked_work_or_none(world, hear, speculative, started):
    asked, added = hear(ASK, thread="1"), hear(TALK, thread="2", text="and the changelog too")
    work = {"triggers": [added.ref], "brief": "Update it", "speculative": speculative}
    decide(world, ("ignore", {"triggers": [asked.ref]}), ("dispatch", work))
    assert [session.speculative for session in world.rows(Session)] == started
    assert world.rows(Trigger)[1].state != "pending"


def test_a_next_message_may_ask_for_a_schedule(world, hear):
    asked, added = hear(ASK, thread="1"), hear(TALK, thread="2", text="and remind me at nine")
    later = {"text": "Look at the export", "cron": "0 9 * * *", "trigger": added.ref}
    decide(world, ("ignore", {"triggers": [asked.ref]}), ("schedule", later))
    assert [(message.thread.name, message.text[:12]) for message in world.rows(Message)] == [("2", "Scheduled r1")]


@pytest.mark.both_ways
def test_the_one_about_the_export_is_the_one_that_stops(desk, model):
    def router(request):
        if request.triggers[-1]["text"] != "stop the one about the export":
            return route(request)
        (said,) = (line for line in request.fresh if line["kind"] == "said" and "export" in line["text"])
        (line,) = (line for line in request.fresh if line.get("session") == said["to"])
        assert "sleep 60" in line["last_step"]
        assert line["waits_for"].startswith("a job")
        return call("stop", session=said["to"])

    model.script = team(play(call("start", command="sleep 60"), *["Waiting."] * 3), router)
    sessions = [desk.session_of(desk.say("Mend the failing test", thread, room="#eng")) for thread in "abc"]
    for session in sessions:
        desk.reaches(session, "waiting")
    desk.settled(desk.say("Leave that, and do the export first", "b", addressed=False))
    desk.say("stop the one about the export", "d")
    assert desk.hears("d") == [f"Stopped {sessions[1]} (Mend the failing test)."]
    assert [desk.get(f"/v1/sessions/{each}")["state"] == "stopped" for each in sessions] == [False, True, False]
