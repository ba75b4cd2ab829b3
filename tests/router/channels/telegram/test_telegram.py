"""The real service and the real client library, against a stand-in for Telegram."""

import asyncio
import itertools
import json
import socket

import pytest

from nightdesk.bench.model import ScriptedModel, call
from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.hub import Hub
from nightdesk.router.channels.telegram.api import Api
from nightdesk.router.channels.telegram.channel import open_channel
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings.main import Settings
from tests.support.scripts import done, finish_with_output, play, requests_of, run_and_report, team
from tests.support.service import Service, eventually, on_model
from tests.support.services.samples import samples
from tests.support.services.telegram_server import TOKEN, RefusalError, TelegramServer, message, user

pytestmark = pytest.mark.xdist_group("telegram")

MEMBER, COLLEAGUE, OUTSIDER = user(1), user(2), user(9)
HOME, OPS = -1000, -2000
SECRET = "secret-for-tests"
SETTINGS = f"""
home = "telegram:{HOME}"

[people]
member-1 = ["telegram:1"]
member-2 = ["telegram:2"]

[router]
sender_per_minute = 1000

[alerts]
token = "{SECRET}"

[telegram]
token = "{TOKEN}"
poll_seconds = 1

[telegram.rooms."{HOME}"]
space = "team"

[telegram.rooms."{OPS}"]
space = "team"
"""
ALERT = {"status": "firing", "groupKey": "disk", "alerts": [{"status": "firing", "labels": {"alertname": "Disk"}}]}
NUMBERS = itertools.count(-3000, -1)


def echo(request):
    return [
        call("reply", thread=each["thread"], triggers=[each["trigger"]], text=f"Heard: {each['text']}")
        for each in request.triggers
    ]


def answers_with(text):
    return lambda request: [call("reply", thread=each["thread"], text=text) for each in request.triggers]


def service_on(telegram, model, data, *arguments, **settings):
    data.mkdir()
    (data / "nightdesk.toml").write_text(SETTINGS)
    return Service(data, *arguments, **on_model(model), telegram__api_url=telegram.url, **settings)


@pytest.fixture(scope="module")
def running(tmp_path_factory, sandbox_kind):
    data = tmp_path_factory.mktemp("telegram") / "data"
    with TelegramServer() as telegram, ScriptedModel(echo) as model:
        telegram.webhook = {"url": "https://example.com/hooks/telegram"}  # as if it had used one before
        with service_on(telegram, model, data, sandbox__kind=sandbox_kind) as service:
            yield service, model, telegram
        assert TOKEN not in service.log
    assert not model.rejected


@pytest.fixture
def desk(running):
    yield running[0]
    running[1].script = lambda request: "Nothing."
    running[0].stop_sessions()
    running[0].quiet()


@pytest.fixture
def model(running, desk):
    running[1].script = echo
    running[1].requests.clear()
    return running[1]


@pytest.fixture
def telegram(running, model):
    return running[2]


@pytest.fixture
def group(telegram, desk):
    """A new group, whose space is the one that `desk` looks at."""
    chat = telegram.chat(next(NUMBERS))
    desk.space = f"private:telegram/{chat['id']}"
    return chat


def sent(telegram, chat, count=1):
    return eventually(lambda: len(found := telegram.sent_to(chat)) >= count and found)


def outcomes(desk, count):
    found = eventually(lambda: len(triggers := desk.items("/v1/triggers")) >= count and triggers)
    return [each["reason"] if each["state"] == "dropped" else each["text"] for each in found]


def problem(desk):
    return next(each["problem"] for each in desk.get("/v1/status")["channels"] if each["source"] == "telegram")


def test_a_direct_request_gets_a_sign_and_an_answer_from_real_work(desk, model, telegram):
    model.script, desk.space, chat = team(run_and_report), "private:member-1", telegram.chat(1)
    asked = telegram.say(chat, MEMBER, 'echo "**$((6 * 7))** <b> &"')
    (answer,) = sent(telegram, chat)
    assert (answer["given"]["text"], answer["answers"]) == ("<b>42</b> &lt;b&gt; &amp;", asked["message_id"])
    assert json.loads(answer["given"]["link_preview_options"]) == {"is_disabled": True}
    eventually(lambda: telegram.called("setmessagereaction", chat_id=1, message_id=asked["message_id"]))
    assert [session["requester"] for session in desk.items("/v1/sessions")] == ["member-1"]
    eventually(lambda: not telegram.queue)
    assert desk.http.post("/hooks/telegram", json={"update_id": 1}).status_code == 404


def test_one_whose_access_has_ended_is_an_outsider_until_they_are_admitted(desk, model, telegram, group):
    desk.http.post("/v1/people/member-2/revoke").raise_for_status()
    for text in ("what is new?", "/halt"):
        telegram.say(group, COLLEAGUE, f"@desk_bot {text}")
    assert outcomes(desk, 2) == ["outsider", "outsider"]
    desk.http.post("/v1/people/member-2/admit").raise_for_status()
    telegram.say(group, COLLEAGUE, "@desk_bot back")
    notice, answer = (each["text"] for each in sent(telegram, group, 2))
    assert (notice.startswith("Your access has ended"), answer) == (True, "Heard: back")
    assert not any("what is new" in request.text for request in model.requests)


def test_a_thread_is_a_message_and_its_replies_and_never_the_room(desk, telegram, group):
    telegram.say(group, COLLEAGUE, "lunch?")
    telegram.say(group, MEMBER, "@desk_bot one")
    telegram.say(group, COLLEAGUE, "yes, lunch", reply_to=telegram.say(group, COLLEAGUE, "now?"))
    telegram.say(group, COLLEAGUE, "two", reply_to=sent(telegram, group)[0])
    sent(telegram, group, 2)
    telegram.say(group, MEMBER, "@desk_bot three")
    assert [each["text"] for each in sent(telegram, group, 3)] == ["Heard: one", "Heard: two", "Heard: three"]
    one, two, three = (each["thread"] for each in desk.messages())
    assert one == two != three
    assert outcomes(desk, 6).count("not_mentioned") == 3


def test_an_answer_stays_in_its_topic_and_a_group_without_reactions_sees_typing(telegram, group):
    telegram.refusals["setmessagereaction", group["id"]] = [RefusalError(400, "Bad Request: REACTION_INVALID")]
    topic = {"message_thread_id": 77_000, "is_topic_message": True}
    created = message(77_000, group, MEMBER, forum_topic_created={"name": "Deploys"})
    for text in ("one", "two"):
        telegram.say(group, MEMBER, f"@desk_bot {text}", reply_to=created, **topic)
    assert [each["message_thread_id"] for each in sent(telegram, group, 2)] == [77_000, 77_000]
    eventually(lambda: telegram.called("sendchataction", chat_id=group["id"], message_thread_id=77_000))


def test_an_edit_that_adds_a_mention_is_a_request_and_an_unchanged_one_is_not(desk, telegram, group):
    said = telegram.say(group, MEMBER, "help")
    edited = message(said["message_id"], group, MEMBER, "@desk_bot help", date=said["date"])
    telegram.push(edited_message=edited | {"edit_date": 1})
    sent(telegram, group)
    telegram.push(edited_message=edited | {"edit_date": 2})
    assert outcomes(desk, 3) == ["not_mentioned", "help", "unchanged"]


def test_a_worker_gets_a_file_that_was_posted_before_and_the_caption_as_edited(model, telegram, group):
    model.script = team(lambda r: finish_with_output(r) if r.step else call("bash", command="cat ~/attachments/*/*"))
    log = telegram.file("crash.log", b"boom")
    said = telegram.say(group, COLLEAGUE, "from Monday", document=log)
    edited = message(said["message_id"], group, COLLEAGUE, "from Friday", document=log, date=said["date"])
    telegram.push(edited_message=edited | {"edit_date": 1})
    telegram.say(group, MEMBER, "@desk_bot look at that")
    assert sent(telegram, group)[0]["text"] == "boom"
    assert [e["text"] for e in requests_of(model, "worker")[0].events if e["kind"] == "earlier"] == ["from Friday"]


def test_what_an_inline_bot_wrote_for_a_member_approves_nothing(telegram, group):
    telegram.say(group, MEMBER, "/approve a1", via_bot=user(7, is_bot=True))
    assert "type it yourself" in sent(telegram, group)[0]["text"]


@pytest.mark.long
def test_an_album_is_one_request_and_files_travel_both_ways(desk, model, telegram, group):
    join = call("bash", command="cat ~/attachments/*/* > all.txt; touch empty.txt")
    model.script = team(play(join, done("Joined.", files=["all.txt", "empty.txt"])))
    album = {"media_group_id": "album"}
    first = telegram.say(group, MEMBER, document=telegram.file("a.txt", b"one\n"), **album)
    eventually(lambda: not telegram.queue)  # so the items come in separate polls
    telegram.say(group, MEMBER, document=telegram.file("huge.iso", b"", file_size=21_000_000), **album)
    telegram.say(group, MEMBER, document={"file_id": "lost", "file_name": "lost.txt"}, **album)
    telegram.say(group, MEMBER, "@desk_bot join these", document=telegram.file("b.txt", b"two\n"), **album)
    text, file, note = sent(telegram, group, 3)
    assert (text["text"], note["text"]) == ("Joined.", "empty.txt was not sent: it is empty.")
    assert file["given"]["document"] == ("all.txt", b"one\ntwo\n")
    request, *items = outcomes(desk, 4)[:4]
    assert request.splitlines() == [
        "join these",
        "[huge.iso was left out. Telegram gives bots no file over 20 MB]",
        "[lost.txt was left out. Telegram refused: Wrong file_id or the file is temporarily unavailable]",
    ]
    assert items == ["album_item"] * 3
    model.script = echo
    telegram.say(group, COLLEAGUE, "@desk_bot and this one?", reply_to=first)
    sent(telegram, group, 4)
    assert len({each["thread"] for each in desk.messages()}) == 1


@pytest.mark.parametrize(("author", "read"), [(COLLEAGUE, True), (OUTSIDER, False)], ids=["member", "outsider"])
def test_a_worker_gets_the_message_that_a_request_answers(model, telegram, group, author, read):
    model.script = team(play(done("Done.")))
    log = telegram.file("crash.log", b"boom")
    telegram.say(group, MEMBER, "@desk_bot fix that", reply_to=message(88_000, group, author, "it broke", document=log))
    sent(telegram, group)
    prompt = requests_of(model, "worker")[0].text
    assert ("it broke" in prompt, "crash.log" in prompt) == (read, read)
    assert bool(telegram.called("getfile", file_id=log["file_id"])) == read


def test_a_long_answer_waits_out_a_rate_limit_and_repeats_no_part(model, telegram, group):
    lines = [f"{number} < 😀😀😀😀" for number in range(600)]
    model.script = answers_with("\n".join(["```", *lines, "```"]))
    telegram.refusals["sendmessage", group["id"]] = [None, RefusalError(429, "Too Many Requests", retry_after=1)]
    telegram.say(group, MEMBER, "@desk_bot list them")
    parts = sent(telegram, group, 3)
    assert [line for part in parts for line in part["text"].splitlines()] == lines
    assert all(part["given"]["text"].startswith("<pre>") for part in parts)
    assert len(telegram.called("sendmessage", chat_id=group["id"])) == 4


def test_what_has_no_thread_to_answer_in_is_said_at_home(desk, model, telegram):
    model.script, desk.space, home = answers_with("The disk is full."), "team", telegram.chat(HOME)
    desk.http.post("/hooks/alerts", json=ALERT, headers={"Authorization": f"Bearer {SECRET}"}).raise_for_status()
    (notice,) = sent(telegram, home)
    assert notice["text"].endswith("The disk is full.")
    telegram.say(home, MEMBER, "which one?", reply_to=notice)
    sent(telegram, home, 2)
    assert len({each["thread"] for each in desk.messages()[-2:]}) == 1


def test_a_permanent_failure_is_visible_and_blocks_nothing(desk, telegram, group):
    telegram.refusals["sendmessage", group["id"]] = [RefusalError(403, "Forbidden: bot was kicked")]
    telegram.say(group, MEMBER, "@desk_bot one")
    (failed,) = eventually(lambda: [each for each in desk.messages() if each["state"] == "failed"])
    assert failed["error"] == "Telegram refused: Forbidden: bot was kicked"
    telegram.say(group, MEMBER, "@desk_bot two")
    assert sent(telegram, group)[0]["text"] == "Heard: two"


def test_a_button_decides_as_whoever_pressed_it(desk, model, telegram, group):
    model.script = team(play(call("share", thread="news", text="the news"), ".", done("Shared.")))
    telegram.say(group, MEMBER, "@desk_bot tell the team")
    (question,) = sent(telegram, group)
    telegram.press(question, COLLEAGUE, "Approve")
    assert sent(telegram, group, 2)[1]["text"].startswith("Only member-1 can decide")
    telegram.press(question, MEMBER, "Approve")
    eventually(lambda: [each["state"] for each in desk.items("/v1/approvals")] == ["approved"])
    eventually(lambda: len(telegram.called("answercallbackquery")) == 2)
    assert len({each["thread"] for each in desk.items("/v1/triggers")}) == 1


def test_stop_with_our_name_ends_the_thread_s_session(desk, model, telegram, group):
    model.script = team(play(call("start", command="sleep 60"), "."))
    asked = telegram.say(group, MEMBER, "@desk_bot a long task")
    (session,) = eventually(lambda: desk.items("/v1/sessions"))
    telegram.say(group, MEMBER, "/stop@other_bot", reply_to=asked)
    telegram.say(group, MEMBER, "/stop@desk_bot", reply_to=asked)
    desk.reaches(session["id"], "stopped")
    assert outcomes(desk, 3) == ["a long task", "other_bot", "/stop"]


def test_an_unknown_sender_is_told_once_how_to_join(desk, model, telegram):
    desk.space, chat = "private:telegram:9", telegram.chat(9)
    for text in ("/start", "hello?"):
        telegram.say(chat, OUTSIDER, text)
    assert outcomes(desk, 2) == ["outsider", "outsider"]
    desk.quiet()
    (notice,) = telegram.sent_to(chat)
    assert "telegram:9" in notice["text"]
    assert not model.requests


def test_a_group_that_gets_a_new_id_keeps_its_settings(desk, telegram):
    old, new, desk.space = telegram.chat(OPS, type="group"), telegram.chat(next(NUMBERS)), "team"
    telegram.moved[OPS] = new["id"]  # while the request was on its way
    telegram.say(old, MEMBER, "@desk_bot before")
    assert sent(telegram, new)[0]["answers"] is None
    telegram.say(new, MEMBER, migrate_from_chat_id=OPS)
    telegram.say(new, MEMBER, "@desk_bot after")
    sent(telegram, new, 2)
    assert desk.texts()[-2:] == ["Heard: before", "Heard: after"]


def test_nothing_private_is_sent_to_a_group_that_has_become_public(desk, telegram, group):
    as_it_was = dict(group)
    group["username"] = "open_to_all"
    telegram.say(as_it_was, MEMBER, "@desk_bot private")
    (failed,) = eventually(lambda: [each for each in desk.messages() if each["state"] == "failed"])
    assert "is public" in failed["error"]
    telegram.say(group, MEMBER, "@desk_bot public")
    assert [each["text"] for each in sent(telegram, group)] == ["Heard: public"]
    desk.space = f"public:telegram/{group['id']}"
    assert desk.texts() == ["Heard: public"]


@pytest.mark.long
def test_a_stall_is_shown_and_caught_up(desk, telegram, group):
    telegram.stall(True)
    assert eventually(lambda: problem(desk)) == "Telegram did not answer within 5 s"
    telegram.say(group, MEMBER, "@desk_bot meanwhile")
    telegram.stall(False)
    assert sent(telegram, group)[0]["text"] == "Heard: meanwhile"
    assert problem(desk) is None


def test_ids_that_start_again_lower_and_an_unreadable_update_lose_nothing(desk, telegram, group):
    telegram.say(group, MEMBER, "@desk_bot one")
    sent(telegram, group)
    polls = len(telegram.called("getupdates"))
    eventually(lambda: len(telegram.called("getupdates")) > polls + 1)  # the quiet week
    telegram.next_update = 7
    telegram.push(message={"chat": "?"})
    telegram.say(group, MEMBER, "@desk_bot two")
    assert sent(telegram, group, 2)[1]["text"] == "Heard: two"
    eventually(lambda: not telegram.queue)
    desk.space = "private:telegram/updates"
    assert outcomes(desk, 1) == ["unreadable"]


def test_a_webhook_is_registered_verified_and_watched(tmp_path, sandbox_kind):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    hooked = {"public_url": f"http://127.0.0.1:{port}", "telegram__webhook_secret": SECRET}
    with TelegramServer() as telegram, ScriptedModel(echo) as model:
        chat = telegram.chat(1)
        asked = telegram.say(chat, MEMBER, "while you were down")
        telegram.hook_error = {"last_error_message": "Connection refused", "last_error_date": asked["date"]}
        with service_on(
            telegram, model, tmp_path / "data", "--port", str(port), sandbox__kind=sandbox_kind, **hooked
        ) as desk:
            desk.space = "private:member-1"
            assert eventually(lambda: problem(desk)) == "Telegram can't deliver to the webhook: Connection refused"

            def post(body, secret=SECRET):
                headers = {"X-Telegram-Bot-Api-Secret-Token": secret} if secret else {}
                return desk.http.post("/hooks/telegram", content=body, headers=headers).status_code

            update = json.dumps(telegram.queue[0])
            assert [post(update, secret) for secret in (None, "wrong", b"\xe9")] == [401] * 3
            assert (post("{"), post(update + " " * 2**20)) == (400, 413)
            assert not desk.get("/v1/triggers")["items"]

            telegram.push(message=asked)
            telegram.push(from_the_future={})
            telegram.post_hooks()
            assert [each["reason"] for each in desk.get("/v1/triggers")["items"]][1:] == ["unknown_event"]
            sent(telegram, chat)
            eventually(lambda: problem(desk) is None)

            for text in ("look", ""):
                telegram.say(chat, MEMBER, text, photo=[telegram.file("", b"jpeg")], media_group_id="album")
            telegram.post_hooks()
            assert [each["text"] for each in sent(telegram, chat, 2)] == ["Heard: while you were down", "Heard: look"]
            assert not telegram.called("getupdates")


def opened(**settings):
    return open_channel(Hub("telegram", Settings(**settings), None, None))


@pytest.mark.parametrize(
    ("telegram_settings", "people", "cause"),
    [
        ({"token": f"bot{TOKEN}"}, {}, "telegram.token"),
        ({"token": None, "webhook_secret": SECRET}, {}, "telegram.token"),
        ({"webhook_secret": "two words"}, {}, "telegram.webhook_secret"),
        ({"rooms": {"@ops": {}}}, {}, "group's id"),
        ({"rooms": {"-5": {"public": True, "space": "team"}}}, {}, "is public"),
        ({}, {"member-1": ["telegram:@somebody"]}, "people.member-1"),
    ],
)
def test_a_wrong_setting_is_named(telegram_settings, people, cause):
    with pytest.raises(UserError, match=cause) as error:
        opened(telegram={"token": TOKEN, "api_url": "http://127.0.0.1"} | telegram_settings, people=people)
    assert TOKEN not in str(error.value)


def test_check_names_the_bot_or_the_fault():
    async def check(url, token=TOKEN):
        channel = opened(telegram={"token": token, "api_url": url})
        try:
            return await channel.check()
        except ChannelError as error:
            return str(error)
        finally:
            await channel.close()

    with TelegramServer() as telegram:
        assert asyncio.run(check(telegram.url)) == "@desk_bot"
        assert "Check telegram.token" in asyncio.run(check(telegram.url, "1:wrong"))
        telegram.webhook = {"url": "https://example.com/another-program"}
        assert "sends its updates to example.com" in asyncio.run(check(telegram.url))
        assert {method for method, _ in telegram.calls} == {"getme", "getwebhookinfo"}
    assert "can't be reached" in asyncio.run(check(telegram.url))


@pytest.mark.filterwarnings("ignore:.*`retry_after` will be of type")
def test_every_sample_error_is_waited_out_or_permanent():
    async def failure(url):
        api = Api(url, TOKEN)
        with pytest.raises(ChannelError) as error:
            await api.me()
        await api.close()
        return error.value

    with TelegramServer() as telegram:
        for path in samples("telegram/api-errors/*.json"):
            body = json.loads(path.read_bytes())
            wait = body.get("parameters", {})
            telegram.refusals["getme", None] = [RefusalError(body["error_code"], body["description"], **wait)]
            error = asyncio.run(failure(telegram.url))
            assert (error.permanent, error.retry_after) == (not wait, wait.get("retry_after", 0)), path.name
