"""The Slack channel in a real service, against the stand-in."""

import json
import re
import sqlite3
from contextlib import closing

import pytest

from nightdesk.bench.model import ScriptedModel, call
from tests.support.scripts import Gate, done, finish_with_output, play, requests_of, route, team
from tests.support.service import Service, eventually, on_model
from tests.support.services.samples import samples
from tests.support.services.slack_server import (
    APP_TOKEN,
    BOT_TOKEN,
    BURST,
    GUEST,
    MEMBER,
    MENTION,
    OTHER_MEMBER,
    STRANGER,
    SlackServer,
)

pytestmark = pytest.mark.xdist_group("slack")

SETTINGS = """
home = "slack:CHOME"

[people]
contractor = ["slack:UCONTRACTOR"]

[slack.rooms."#support"]
public = true
auto_reply = true

[slack.rooms.CWATCHED]
mode = "proactive"
"""


def repeats(request):
    """A Router that answers every trigger itself."""
    return [
        call("reply", thread=t["thread"], triggers=[t["trigger"]], text=f"re: {t['text']}") for t in request.triggers
    ]


def answers(text):
    return lambda request: call("reply", thread=request.triggers[0]["thread"], text=text)


def shares(thread, text):
    def worker(request):
        if decisions := [event["state"] for event in request.fresh if event["kind"] == "approval"]:
            return done(decisions[0])
        return "Waiting." if request.step else call("share", thread=thread, text=text)

    return worker


@pytest.fixture(scope="module")
def running(tmp_path_factory, sandbox_kind):
    data = tmp_path_factory.mktemp("slack") / "data"
    data.mkdir()
    (data / "nightdesk.toml").write_text(SETTINGS)
    with SlackServer() as slack, ScriptedModel(repeats) as model:
        for room in ("CHOME", "CWATCHED"):
            slack.add_room(room)
        slack.add_room("CSUPPORT", [MEMBER, STRANGER], is_ext_shared=True)
        slack.add_user("UCONTRACTOR", "contractor", is_restricted=True)
        own = {"sandbox__kind": sandbox_kind, "router__sender_per_minute": 1000}
        with Service(data, **on_model(model), **slack.settings(), **own) as service:
            yield service, slack, model
        assert not any(secret in service.log for secret in (BOT_TOKEN, APP_TOKEN, "socket-ticket"))


@pytest.fixture
def desk(running):
    service, slack, model = running
    model.script = repeats
    model.requests.clear()
    yield service
    slack.hook = None
    slack.faults.clear()
    slack.allowance.clear()
    service.stop_sessions()
    service.quiet()
    assert not slack.crowds_pinged


@pytest.fixture
def slack(running, desk):
    return running[1]


@pytest.fixture
def model(running, desk):
    return running[2]


@pytest.fixture(params=["socket", "hook"])
def either_way(request, slack, desk):
    slack.hook = desk.url if request.param == "hook" else None


def everything(desk, what):
    return desk.get(f"/v1/{what}", limit=1000)["items"]


def heard(desk, room):
    there = [trigger for trigger in everything(desk, "triggers") if trigger["thread"].startswith(f"{room}/")]
    return [trigger for trigger in there if trigger["kind"] not in ("echo", "report")]


def failure(desk, room):
    failed = lambda: [m for m in everything(desk, "messages") if room + "/" in m["thread"] and m["state"] == "failed"]  # noqa: E731
    return eventually(failed)[0]["error"]


def problem(desk):
    (channel,) = desk.get("/v1/status")["channels"]
    return channel["problem"]


@pytest.mark.usefixtures("either_way")
def test_a_mention_is_one_request_with_a_sign_and_an_answer_in_its_thread(desk, slack):
    room = slack.add_room()
    slack.say("lunch?", room)
    ts = slack.say(f"{MENTION} ask <@{OTHER_MEMBER}> &amp; me", room)
    slack.event(slack.message_event(room, slack.message(room, ts)))  # a retry
    assert slack.hears(ts, room) == ["re: ask @member-2 &amp; me"]
    eventually(lambda: (room, ts, "eyes") in slack.reactions)
    eventually(
        lambda: [t for t in everything(desk, "triggers") if (t["thread"], t["kind"]) == (f"{room}/{ts}", "echo")]
    )
    assert [(t["space"], t["sender"], t["state"], t["reason"]) for t in heard(desk, room)] == [
        ("team", f"slack:{MEMBER}", "dropped", "not_mentioned"),
        ("team", f"slack:{MEMBER}", "answered", None),
    ]


@pytest.mark.parametrize(
    ("fields", "space"),
    [
        ({"is_private": True}, "private:slack/{}"),
        ({"is_private": True, "is_mpim": True}, "private:slack/{}"),
        ({"is_private": True, "members": [MEMBER, GUEST]}, "public:slack/{}"),
        ({"members": [MEMBER, GUEST]}, "public:slack/{}"),
        ({"members": [MEMBER, "UUNLISTED"]}, "public:slack/{}"),
        ({"members": [MEMBER, "UCONTRACTOR"]}, "team"),
        ({"is_ext_shared": True}, "public:slack/{}"),
        ({"is_pending_ext_shared": True}, "public:slack/{}"),
        ({"is_org_shared": True}, "public:slack/{}"),
    ],
)
def test_a_rooms_space_follows_from_who_can_read_it(desk, slack, fields, space):
    room = slack.add_room(**fields)
    slack.say("hello", room)
    assert [trigger["space"] for trigger in heard(desk, room)] == [space.format(room)]


def test_one_guest_is_found_in_a_crowd_without_asking_about_everyone(desk, slack):
    crowd = [slack.add_user(f"UCROWD{number}", "member", is_ultra_restricted=number == 249) for number in range(250)]
    room, asked = slack.add_room(members=[MEMBER, *crowd]), slack.calls.count("users.info")
    slack.say("hello", room)
    assert heard(desk, room)[0]["space"] == f"public:slack/{room}"
    assert slack.calls.count("users.info") - asked <= 1


@pytest.mark.long
@pytest.mark.parametrize(("guest", "fault"), [(True, None), (False, 500)])
def test_a_list_of_accounts_is_read_to_its_end_through_rate_limits_and_faults(desk, slack, guest, fault):
    crowd = [slack.add_user(f"UMANY{guest}{n}", "member", is_restricted=guest and n == 399) for n in range(400)]
    room, before = slack.add_room(members=[MEMBER, *crowd]), slack.calls.count("users.list")
    slack.allowance["users.list"], slack.faults["users.list"] = 3, [None, fault, fault]
    ts = slack.say(f"{MENTION} hello", room, heard=False)
    slack.offer("events_api", slack.callback(slack.message_event(room, slack.message(room, ts))))
    assert eventually(lambda: heard(desk, room), 40)[0]["space"] == (f"public:slack/{room}" if guest else "team")
    pages = len(slack.users) // 100 + 1
    assert slack.calls.count("users.list") - before <= (pages + 2) * 4 // 3 + 1
    slack.hears(ts, room)


def test_a_members_post_through_another_app_is_heard_and_decides_nothing(desk, slack, model):
    """It has the member's account and the app's bot: https://github.com/anneschuth/claude-threads/issues/526"""
    room, app = slack.add_room(is_private=True), {"bot_id": "BOTHER", "app_id": "AOTHER"}
    slack.say(f"{MENTION} beep", room, slack.add_user("UOTHERAPP", "app", is_bot=True), **app)
    assert heard(desk, room)[0]["reason"] == "bot_chatter"
    model.script = team(shares("news", "the news"))
    ts = slack.say(f"{MENTION} tell the team", room, **app)
    assert heard(desk, room)[1]["sender"] == f"slack:{MEMBER}"
    approval = re.search(r"/approve (a\d+)", slack.hears(ts, room)[0])[1]
    for count, command in enumerate((f"/approve {approval}", "/release t1"), 2):
        slack.say(f"{MENTION} {command}", room, thread=ts, **app)
        assert "type it yourself" in slack.hears(ts, room, count)[-1]
    slack.say(f"{MENTION} /deny {approval}", room, thread=ts)
    eventually(lambda: slack.hears(ts, room)[-1] == "denied")
    (entry,) = desk.get("/v1/audit", subject=approval)["items"]
    assert (entry["actor"], entry["via"], entry["action"]) == (f"slack:{MEMBER}", "slack", "denied")


def test_outsiders_are_told_once_how_to_join_unless_listed_or_in_a_public_room(desk, slack):
    dm = slack.add_dm(GUEST)
    slack.say("hello", dm, GUEST)
    slack.say("hello?", dm, GUEST)
    assert f"slack:{GUEST}" in slack.hears(None, dm)[0]
    assert {(t["space"], t["reason"]) for t in heard(desk, dm)} == {(f"public:slack/{dm}", "outsider")}
    listed = slack.add_dm("UCONTRACTOR")
    slack.say("hello", listed, "UCONTRACTOR")
    assert slack.hears(None, listed) == ["re: hello"]
    assert [(t["space"], t["sender"]) for t in heard(desk, listed)] == [("private:contractor", "contractor")]
    assert slack.hears(slack.say(f"{MENTION} help", "CSUPPORT", STRANGER), "CSUPPORT") == ["re: help"]
    assert len(slack.posted(None, dm)) == 1


def test_a_proactive_room_is_overheard_but_not_its_bots(desk, slack):
    slack.say("deployed", "CWATCHED", None, bot_id="BOTHER", subtype="bot_message")
    assert slack.hears(slack.say("it is slow", "CWATCHED"), "CWATCHED") == ["re: it is slow"]
    assert heard(desk, "CWATCHED")[0]["reason"] == "bot_chatter"
    assert not [reaction for reaction in slack.reactions if reaction[0] == "CWATCHED"]


def test_an_event_whose_audience_is_unknown_is_not_taken_until_it_is_known(desk, slack):
    room, slack.faults["conversations.members"] = slack.add_room(members=[MEMBER, GUEST]), 500
    ts = slack.say(f"{MENTION} hello", room, heard=False)
    event = slack.callback(slack.message_event(room, slack.message(room, ts)))
    envelope = slack.offer("events_api", event)
    slack.hook = desk.url
    assert slack.request(json.dumps(event)).status_code == 503
    assert "HTTP 500" in eventually(lambda: problem(desk))
    assert (heard(desk, room), envelope in slack.acknowledged) == ([], False)
    slack.faults.clear()
    assert slack.hears(ts, room) == ["re: hello"]
    assert [trigger["space"] for trigger in heard(desk, room)] == [f"public:slack/{room}"]
    eventually(lambda: not problem(desk))


def test_an_answer_for_the_team_is_not_posted_once_a_guest_has_joined(desk, slack, model):
    room, gate = slack.add_room(), Gate()
    model.script = gate.holding(repeats)
    ts = slack.say(f"{MENTION} the plan?", room)
    gate.wait()
    slack.rooms[room]["members"].append(GUEST)
    slack.event({"type": "member_joined_channel", "channel": room, "user": GUEST})
    gate.open()
    assert "Outsiders can read" in failure(desk, room)
    assert not slack.posted(ts, room)


def test_a_dm_is_a_conversation_with_or_without_threads(desk, slack, model):
    dm = slack.add_dm(MEMBER)
    slack.say("the build is red", dm)
    assert slack.hears(None, dm) == ["re: the build is red"]
    answer = slack.posted(None, dm)[0]["ts"]
    desk.quiet()
    slack.say("since when?", dm, thread=answer)
    assert slack.hears(answer, dm) == ["re: since when?"]
    model.script = team(play(done("fixed")))
    slack.say("fix that", dm)
    assert slack.hears(None, dm, count=2)[1] == "fixed"
    assert "re: the build is red" in requests_of(model, "worker")[0].text
    first, reply, follow_up = heard(desk, dm)
    assert (first["space"], first["thread"] == reply["thread"] != follow_up["thread"]) == (
        f"private:slack:{MEMBER}",
        True,
    )


def test_a_worker_gets_the_threads_history_and_files_and_sends_files_back(desk, slack, model):
    room = slack.add_room()
    root = slack.say("the export crashes", room, OTHER_MEMBER, heard=False, ts="1700000000.000100")
    slack.say("only on Mondays", room, thread=root, heard=False, ts="1700000001.000100")
    slack.say("words of a guest who has left", room, GUEST, root, heard=False, ts="1700000002.000100")
    with SlackServer() as elsewhere:
        files = [
            slack.add_file("trace.txt", b"\x00trace"),
            {"id": slack.add_file("shared.txt", b"shared")["id"], "file_access": "check_file_info"},
            slack.add_file("huge.bin", b"", size=2**30),
            slack.add_file("gone.txt", b"", url_private_download=f"{slack.url}/files/gone"),
            elsewhere.add_file("other.txt", b"other"),
        ]

        def copy(request):
            return call("bash", command=f"cat {' '.join(request.triggers[0]['files'])} > both.bin; touch empty")

        model.script = team(play(copy, done("here", files=["both.bin", "empty"])))
        slack.say(f"{MENTION} look", room, thread=root, subtype="file_share", files=files)
        assert not elsewhere.calls
    assert slack.hears(root, room, count=2) == ["here", "empty is empty."]
    assert slack.uploads == [{"channel": room, "thread_ts": root, "name": "both.bin", "content": b"\x00traceshared"}]
    prompt = requests_of(model, "worker")[0].text
    assert re.search("the export crashes.*only on Mondays", prompt, re.DOTALL)
    assert "words of a guest" not in prompt
    assert re.findall(r"\[(\S+) was left out", heard(desk, room)[-1]["text"]) == ["huge.bin", "gone.txt", "other.txt"]
    assert slack.calls.count("download") == 2


def test_nothing_is_fetched_for_chatter_and_a_failed_fetch_loses_no_request(desk, slack):
    room, before = slack.add_room(), len(slack.calls)
    root = slack.say("look", room, files=[slack.add_file("a.txt", b"a")])
    slack.say("nice", room, thread=root)
    assert not {"download", "conversations.replies"} & set(slack.calls[before:])
    slack.faults["conversations.replies"] = 500
    slack.say(f"{MENTION} and you?", room, thread=root)
    assert slack.hears(root, room) == ["re: and you?"]


def prints_attachments(request):
    if not request.step:
        return call("bash", command="cat ~/attachments/*/* || true")
    return finish_with_output(request)


def test_a_file_is_followed_through_redirects_and_the_token_stays_with_slack(desk, slack, model):
    room, model.script = slack.add_room(), team(prints_attachments)
    with SlackServer() as network:
        own, far = slack.add_file("a.txt", b"own "), network.add_file("b.txt", b"far")
        back = f"{network.url}/moved?to={own['url_private_download']}"
        ends = {"a": own["url_private_download"], "b": f"{network.url}/signed/{far['id']}", "back": back}
        files = [
            slack.add_file(name, b"", url_private_download=f"{slack.url}/moved?to={to}") for name, to in ends.items()
        ]
        files.append(slack.add_file("loop", b"", url_private_download=f"{slack.url}/moved"))
        ts = slack.say(f"{MENTION} look", room, files=files)
        assert network.tokens_seen == [None, None]
    assert slack.hears(ts, room) == ["own far"]
    assert re.findall(r"\[(\S+) was left out", heard(desk, room)[0]["text"]) == ["back", "loop"]


@pytest.mark.parametrize("where", ["thread", "history", "room"])
def test_a_file_that_was_posted_earlier_is_in_the_workers_attachments(desk, slack, model, where):
    room, model.script = slack.add_room(), team(prints_attachments)
    old = {"heard": False, "ts": "1700000000.000100"} if where == "history" else {}
    root = slack.say("", room, OTHER_MEMBER, subtype="file_share", files=[slack.add_file("a.log", b"trace")], **old)
    ts = slack.say(f"{MENTION} look at that", room, thread=None if where == "room" else root)
    assert slack.hears(ts if where == "room" else root, room) == ["trace"]


def test_a_worker_reads_the_current_text_and_nothing_that_was_deleted(desk, slack, model):
    room, gate = slack.add_room(), Gate()
    model.script = team(play(done("done")), gate.holding(route))
    root = slack.say("root password: first-secret-1", room, files=[slack.add_file("key.pem", b"key")])
    reply = slack.say("and second-secret-2", room, thread=root)
    talk = slack.say("it fails on Mondays", room, thread=root)
    ts = slack.say(f"{MENTION} fix the import", room, thread=root)
    gate.wait()
    slack.delete(root, room)
    slack.delete(reply, room)
    slack.edit(talk, "it fails on Fridays", room)
    slack.edit(ts, f"{MENTION} fix the export", room)
    gate.open()
    assert slack.hears(root, room) == ["done"]
    (request,) = requests_of(model, "worker")
    assert not re.search("-secret-|key.pem|Mondays|the import", request.text)
    assert re.search("Fridays.*the export", request.text, re.DOTALL)
    assert desk.get("/v1/search", q="secret")["items"] == []
    assert "first-secret-1" in heard(desk, room)[0]["text"]


def test_an_edit_asks_only_by_adding_a_mention(desk, slack):
    room = slack.add_room()
    ts = slack.say("what time is it", room)
    slack.edit(ts, f"{MENTION} what time is it", room)
    assert slack.hears(ts, room) == ["re: what time is it"]
    asked = slack.say(f"{MENTION} helo", room)
    slack.hears(asked, room)
    slack.edit(asked, f"{MENTION} hello", room)
    assert [(t["kind"], t["state"]) for t in heard(desk, room)] == [
        ("message", "dropped"),
        ("edit", "answered"),
        ("message", "answered"),
        ("edit", "dropped"),
    ]


def test_a_long_answer_outlasts_the_rate_limit_and_repeats_nothing(desk, slack, model):
    room, limited = slack.add_room(), slack.limited
    paragraphs = [f"**part {number}** <!channel> {'word ' * 500}" for number in range(BURST + 3)]
    model.script = answers("\n\n".join(paragraphs))
    slack.faults["chat.postMessage"] = [None, None, 429]
    ts = slack.say(f"{MENTION} tell me all", room)
    texts = slack.hears(ts, room, len(paragraphs))
    desk.quiet()
    assert [text[: text.index(" word")] for text in texts] == [f"*part {n}* &lt;!channel&gt;" for n in range(BURST + 3)]
    assert len(slack.posted(ts, room)) == len(paragraphs)
    assert slack.limited - limited <= 3
    assert not any(post["unfurl_links"] for post in slack.posts)


def test_a_refusal_is_visible_and_holds_up_no_other_thread(desk, slack):
    room, slack.faults["chat.postMessage"] = slack.add_room(), ["not_in_channel"]
    slack.say(f"{MENTION} one", room)
    assert failure(desk, room) == "Slack refused: not_in_channel; invite the app to the channel"
    assert slack.hears(slack.say(f"{MENTION} two", room), room) == ["re: two"]


@pytest.mark.usefixtures("either_way")
def test_a_button_decides_as_whoever_pressed_it(desk, slack, model):
    room = slack.add_room(is_private=True)
    model.script = team(shares("news", "@here is the news"))
    ts = slack.say(f"{MENTION} tell the team", room)
    assert "@here is the news" in slack.hears(ts, room)[0]
    question = slack.posted(ts, room)[0]
    slack.press(question, "Approve", OTHER_MEMBER)
    assert slack.hears(ts, room, 2)[1].startswith(f"Only slack:{MEMBER} can decide")
    slack.press(question, "Deny" if slack.hook else "Approve")
    eventually(lambda: slack.hears(ts, room)[-1] == ("denied" if slack.hook else "approved"))


@pytest.mark.usefixtures("either_way")
def test_a_slash_command_is_answered_where_we_can_speak(desk, slack):
    room, without_us = slack.add_room(is_private=True), slack.add_room(is_member=False)
    assert slack.command("status", room) == {"response_type": "in_channel"}
    assert slack.hears(None, room) == ["Nothing is running."]
    for place in (without_us, "DOTHERS"):
        assert "Invite me" in slack.command("hello", place)["text"]
        assert heard(desk, place)[0]["reason"] == "not_in_room"


@pytest.mark.usefixtures("either_way")
def test_a_slash_command_is_acknowledged_while_the_store_is_busy_and_taken_later(desk, slack):
    room, without_us, told = slack.add_room(), slack.add_room(is_member=False), len(slack.responses)
    with closing(sqlite3.connect(desk.data / "nightdesk.db", timeout=30)) as busy:
        busy.execute("BEGIN IMMEDIATE")
        assert ["slow" in slack.command("hello", place)["text"] for place in (room, without_us)] == [True, True]
    assert slack.hears(None, room) == ["re: hello"]
    assert "Invite me" in eventually(lambda: slack.responses[told:])[0]


def test_home_is_the_top_of_a_channel_and_a_reply_there_joins_the_posts_thread(desk, slack, model):
    dm, model.script = slack.add_dm(MEMBER), team(shares("outage", "the disk was full"))
    slack.say("tell the team", dm)
    slack.hears(None, dm)
    slack.press(slack.posted(None, dm)[0], "Approve")
    (post,) = eventually(lambda: [post for post in slack.posted(None, "CHOME") if "disk was full" in post["text"]])
    eventually(lambda: slack.hears(None, dm)[-1] == "approved")
    desk.quiet()
    model.script = repeats
    slack.say("which disk?", "CHOME", thread=post["ts"])
    assert slack.hears(post["ts"], "CHOME") == ["re: which disk?"]
    assert desk.texts("outage")[-1] == "re: which disk?"


def test_hooks_take_only_what_slack_signed_and_record_the_unknown(desk, slack):
    slack.hook, before = desk.url, len(everything(desk, "triggers"))
    body = json.dumps(slack.callback({"type": "emoji_changed"}))
    assert desk.http.post("/hooks/slack", content=body).status_code == 401
    assert slack.request(body, secret="another").status_code == 401
    assert slack.request(body, age=400).status_code == 401
    assert slack.request("{").status_code == 400
    assert slack.request(" " * 2**22 + body).status_code == 413
    assert [t for t in everything(desk, "triggers")[before:] if t["kind"] != "echo"] == []
    assert slack.request(" " * 2**21 + body).status_code == 200
    assert [t["reason"] for t in everything(desk, "triggers") if t["text"] == "emoji_changed"] == ["unknown_event"]
    assert slack.request('{"type": "url_verification", "challenge": "abc"}').json() == {"challenge": "abc"}


def test_samples_from_other_workspaces_are_all_acknowledged_and_dropped(desk, slack):
    slack.hook, before = desk.url, len(everything(desk, "triggers"))
    assert {slack.request(path.read_text()).status_code for path in samples("slack/*/*")} == {200}
    assert {trigger["state"] for trigger in everything(desk, "triggers")[before:]} == {"dropped"}


def test_a_connection_that_slack_replaces_is_no_problem(desk, slack):
    connections, warnings = slack.connections, desk.log.count("socket")
    slack.disconnect("refresh_requested")
    assert slack.hears(slack.say(f"{MENTION} still there?")) == ["re: still there?"]
    assert (slack.connections, desk.log.count("socket")) == (connections + 1, warnings)
