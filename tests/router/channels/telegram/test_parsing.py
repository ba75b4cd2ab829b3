"""Telegram's updates as triggers, and Markdown as Telegram's HTML."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightdesk.router.channels.base import UnreadableError
from nightdesk.router.channels.telegram.channel import parse
from nightdesk.router.channels.telegram.formatting import parts
from nightdesk.router.channels.telegram.parsing import Reader
from nightdesk.router.channels.telegram.updates import User
from nightdesk.shared.settings.channels import TelegramRoom
from tests.support.services.samples import samples
from tests.support.services.telegram_server import BOT, message, shown, user

# By sample: the kind of its trigger, or else why it is dropped. The others are messages.
NOISE = {
    "unknown_event": "business_message callback_query deleted_business_messages forum_topic_created guest_message "
    "inline_query pinned_message",
    "channel_post": "channel_post edited_channel_post",
    "other_bot": "command_tag_wrong",
    "migration": "migrate_from_chat_id migrate_to_chat_id",
    "join": "left_chat_member my_chat_member new_chat_members",
    "reaction": "message_reaction",
    "edit": "edited_message",
}
# The samples whose text is not simply the message's own.
TEXTS = {
    "animation": "[File: {m[animation][file_name]}]",
    "audio": "[File: {m[audio][file_name]}]",
    "document": "[File: {m[document][file_name]}]",
    "video": "[File: {m[video][file_name]}]",
    "voice": "[File: voice-{m[message_id]}.ogg]",
    "photo": "{m[caption]}",
    "sticker": "[Sticker: {m[sticker][emoji]}]",
    "contact": "[Contact: {m[contact][first_name]}, {m[contact][phone_number]}]",
    "location": "[Location: {m[location][latitude]}, {m[location][longitude]}]",
    "message_poll": "[Poll: {m[poll][question]} {m[poll][options][0][text]} / {m[poll][options][1][text]}]",
    "message_forward_origin": "[Forwarded from {m[forward_origin][sender_user][first_name]}]\n{m[text]}",
    "entities": "{m[text]:.23}[look here]({m[entities][2][url]})",
    "command_tag_valid": "/test",
    "mention": "hi",
}
GROUP = {"id": -100, "type": "supergroup", "title": "Ops"}
MEMBER, OUTSIDER = user(1), user(9)


def read(said, rooms=None, name="message"):
    return Reader(User(**BOT), {"1": "member-1"}.get, rooms or {}).update({"update_id": 1, name: said})


def test_every_sample_gives_its_trigger_or_a_reasoned_drop():
    for path in samples("telegram/updates/*.json"):
        name, update = path.stem.partition("-")[2], json.loads(path.read_bytes())
        (trigger,) = parse(path.read_bytes())
        expected = next((reason for reason, names in NOISE.items() if name in names.split()), "message")
        assert (trigger.drop or trigger.kind) == expected, name
        if expected not in ("message", "edit"):
            assert not trigger.addressed, name
            continue
        said = update.get("message") or update["edited_message"]
        chat, direct = said["chat"]["id"], said["chat"]["type"] == "private"
        start = said["reply_to_message"] if name.endswith(("_reply", "edited_message")) else said
        assert (trigger.sender, trigger.addressed) == (f"telegram:{said['from']['id']}", direct), name
        assert trigger.space == (f"private:telegram:{chat}" if direct else f"public:telegram/{chat}"), name
        assert trigger.thread == f"{chat}/{start['message_id']}", name
        assert trigger.room == (f"{chat}/33" if said.get("is_topic_message") else str(chat)), name
        assert trigger.role == ("bot" if name == "rich_message" else "member"), name
        if name == "rich_message":
            assert trigger.text.splitlines()[1:3] == ["mario", "Codes | Colors"]
        else:
            assert trigger.text == TEXTS.get(name, "{m[text]}").format(m=said), name


@pytest.mark.parametrize(
    ("text", "fields", "heard", "addressed"),
    [
        ("@Desk_Bot, fix it", {}, "fix it", True),
        ("😀😀 ask @desk_bot", {}, "😀😀 ask @desk_bot", True),
        ("@desk_bot", {}, "@desk_bot", True),
        ("@desk_bot2 fix it", {}, "@desk_bot2 fix it", False),
        ("/stop@desk_bot s7", {}, "/stop s7", True),
        ("@desk_bot /stop", {}, "/stop", True),
        ("/stop@other_bot", {}, "/stop@other_bot", False),
        ("😀 @desk_bot", {"entities": [{"type": "code", "offset": 3, "length": 9}]}, "😀 `@desk_bot`", False),
        ("a```b", {"entities": [{"type": "pre", "offset": 0, "length": 5}]}, "``````\na```b\n``````", False),
        ("/halt@desk_bot", {"forward_origin": {"sender_user_name": "A"}}, "[Forwarded from A]\n/halt@desk_bot", False),
        ("yes", {"reply_to": message(1, GROUP, BOT, "Shall I?")}, "yes", True),
        ("why?", {"reply_to": message(1, GROUP, MEMBER, "a b"), "quote": {"text": "b"}}, "> b\n\nwhy?", False),
        ("why?", {"reply_to": message(1, GROUP, OUTSIDER, "a b"), "quote": {"text": "b"}}, "why?", False),
        ("half \ud83d", {"entities": []}, "half ?", False),
    ],
)
def test_what_a_group_message_says_and_whether_it_is_for_us(text, fields, heard, addressed):
    said = message(2, GROUP, MEMBER, text.encode(errors="replace").decode(), **fields) | {"text": text}
    assert (read(said).text, read(said).addressed) == (heard, addressed)


@pytest.mark.parametrize(
    ("chat", "room", "space"),
    [
        (GROUP, {}, "private:telegram/-100"),
        (GROUP, {"space": "team"}, "team"),
        (GROUP, {"public": True}, "public:telegram/-100"),
        (GROUP | {"username": "ops"}, {"space": "team"}, "public:telegram/-100"),
        ({"id": 1, "type": "private", "username": "somebody"}, {}, "private:member-1"),
    ],
)
def test_a_chat_s_space(chat, room, space):
    assert read(message(1, chat, MEMBER, "hello"), {"-100": TelegramRoom(**room)}).space == space


def test_only_a_listed_account_that_writes_as_itself_is_a_member():
    authors = [(MEMBER, {}), (user(9, username="member-1"), {}), (MEMBER, {"sender_chat": GROUP}), (None, {})]
    triggers = [read(message(1, GROUP, author, "hello", **fields)) for author, fields in authors]
    assert [(each.sender, each.role, each.unheard) for each in triggers] == [
        ("member-1", "member", "tell"),
        ("telegram:9", "outsider", "tell"),
        ("telegram:-100", "outsider", None),
        ("telegram:-100", "outsider", None),
    ]


def test_edits_have_keys_of_their_own_and_a_moving_location_is_no_news():
    said = message(1, GROUP, MEMBER, "one")
    edits = [read(said | {"text": text, "edit_date": 5}, name="edited_message") for text in ("two", "three")]
    assert len({each.key for each in (read(said), *edits)}) == 3
    assert {each.ref for each in edits} == {read(said).ref}
    moved = message(2, GROUP, MEMBER, location={"latitude": 1, "longitude": 2})
    assert read(moved, name="edited_message").drop == "live_location"


@pytest.mark.parametrize("payload", [b"", b"\xff", b"[]", b'{"message": {}}', b"[" * 100_000])
def test_what_is_no_update_is_refused(payload):
    with pytest.raises(UnreadableError, match="Telegram update"):
        parse(payload)


@pytest.mark.parametrize(
    ("markdown", "markup"),
    [
        ("**a _b_** ~~c~~", "<b>a </b><i><b>b</b></i> <s>c</s>"),
        ("**see `a<b`**", "<b>see </b><code>a&lt;b</code>"),
        ("<b>1 & 2</b> snake_case_name", "&lt;b&gt;1 &amp; 2&lt;/b&gt; snake_case_name"),
        ("# Title\ntext\nmore", "<b>Title</b>\n\ntext\nmore"),
        ("- a\n  - b\n- c\n\n3. d\n\nend", "• a\n   • b\n• c\n\n3. d\n\nend"),
        ("> a\n> > b\n\nc", "<blockquote>a\n\nb</blockquote>\n\nc"),
        ("```py\nx < 1\n```", '<pre><code class="language-py">x &lt; 1</code></pre>'),
        ("[`a`](https://example.com/?a=1&b=2)", '<a href="https://example.com/?a=1&amp;b=2">a</a>'),
        ("[all](tg://user?id=1) [b](http://localhost/b)", "all (tg://user?id=1) b (http://localhost/b)"),
        ("![chart](https://example.com/c.png)", "chart (https://example.com/c.png)"),
        ("|a|b|\n|-|-|\n|long|[c](https://example.com)|", "<pre>a    | b\nlong | c (https://example.com)</pre>"),
        ("#", "#"),
        pytest.param("[" * 200 + "[a](https://example.com)", "[" * 200 + "[a](https://example.com)", id="brackets"),
    ],
)
def test_markdown_becomes_telegram_s_html(markdown, markup):
    assert parts(markdown) == [markup]


MARKS = [*'*_`~[]()<>&"#|\\!\n a😀', "**", "~~", "\n\n", "\n```", "\n> ", "\n- ", "\n1. ", "\n|-|\n", "    "]


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*MARKS, "](https://example.com)", "&lt;", "<b>", "word"]), max_size=40).map("".join))
def test_telegram_takes_whatever_a_model_writes(markdown):
    assert "".join(map(shown, parts(f"{markdown}\n\nend"))).endswith("end")


@pytest.mark.parametrize(
    ("markdown", "word", "times", "count"),
    [
        ("😀" * 2048, "😀", 2048, 1),
        ("😀" * 2049, "😀", 2049, 2),
        ("a&" * 2048, "a&", 2048, 1),
        ("```\n" + "x < 1\n" * 1000 + "```", "x < 1", 1000, 2),
        ("`x` " * 150, "x", 150, 2),
        (f"[x](https://example.com/{'y' * 900}) " * 40, "x", 40, 2),
    ],
    ids=["emoji that fit", "one emoji more", "escapes are free", "code", "many tags", "long links"],
)
def test_long_answers_are_split_by_telegram_s_own_measures(markdown, word, times, count):
    texts = [shown(part) for part in parts(markdown)]
    assert (len(texts), sum(text.count(word) for text in texts)) == (count, times)
