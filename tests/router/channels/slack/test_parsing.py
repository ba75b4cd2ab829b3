"""Slack's payloads and markup, with no service."""

import json
import re
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nightdesk.router.channels.base import UnreadableError
from nightdesk.router.channels.slack.channel import parse
from nightdesk.router.channels.slack.mrkdwn import MAX_PART, parts
from tests.support.services.samples import samples

# By the end of a sample's name: kind or drop, whether it is addressed, its thread's ts, and the start of its text.
EXPECTED = {
    # These two are masked with one id for the author and the app, so by their own word they are our echoes.
    "morphism-message_changed": ("echo", False, "1701735043.989889", "edited message"),
    "morphism-message_changed_by_bot": ("echo", False, "1701735043.989889", "edited message"),
    "directDM": ("message", True, "1771442483.260129", "hello hello"),
    "direct-followUp": ("message", True, "1771442498.377609", "cool!!"),
    "01-message": ("message", True, "1766458026.240809", "1"),
    "02-app_mention": ("message", True, "1766458026.240809", "1"),
    "03-message-own-bot": ("echo", False, "1766458026.240809", "Thanks for"),
    "04-message": ("message", False, "1766458026.240809", "2"),
    "05-message-own-bot": ("echo", False, "1766458026.240809", "Processing"),
    "06-message_changed-own-bot": ("echo", False, "1766458026.240809", "Just a"),
    "07-message_changed-own-bot": ("echo", False, "1766458026.240809", "Thanks for"),
    "app_context_changed": ("unknown_event", False, "", "app_context_changed"),
    "09-message": ("message", True, "1771460600.222190", "summarize"),
    "app_home_opened": ("unknown_event", False, "", "app_home_opened"),
    "11-message": ("message", False, "1771460800.444100", "@U00FAKEUSER1 archived the channel #C"),
    "12-message": ("message", False, "1786120899.208429", "Which devices"),
    "memberJoinedChannel": ("join", False, "", "member_joined"),
    "joined-channel-mention": ("message", True, "1772518347.953719", "test"),
    "team1-mention": ("message", True, "1770676954.663639", "testing"),
    "team2-mention": ("message", True, "1770677100.789012", "hello"),
    "aiMention": ("message", True, "1767406613.568609", "AI What"),
    "aiMentionWithFile": ("message", True, "1770241970.822989", "[AI] I"),
    "streaming-followUp": ("message", False, "1767406613.568609", "Who are"),
    "promptMessage": ("echo", False, "1775407823.782829", "*Which option"),
    "threadFollowUp": ("message", False, "1775407823.782829", "ping?"),
    "handshake_payload": ("handshake", False, "", "url_verification"),
    "workspace_mentions": ("message", False, "1719211249.499799", "@channel @here Sorry"),
    "reactions-mention": ("message", True, "1767326125.870439", "Test"),
    "reactions-reaction": ("reaction", False, "1767326126.896109", ":+1:"),
    "mention-mention": ("message", True, "1773327463.619929", "Can you"),
    "dmMessage": ("message", True, "1767377001.319859", "Hey!"),
    "dmRequest": ("message", False, "1767376988.871629", "DM me"),
    "dm-mention": ("message", True, "1767376988.871629", "Hey"),
    "slack-followUp": ("message", False, "1767224888.280449", "Hi"),
    "slack-mention": ("message", True, "1767224888.280449", "Hey"),
    "reactions-action": ("unknown_action", False, "1767326125.870439", "info"),
    "radioButtonsAction": ("unknown_action", False, "1767326125.870439", "plan_selected"),
    "staticSelectAction": ("unknown_action", False, "1767326125.870439", "quick_action"),
    "buttonAction": ("unknown_action", False, "1775407823.782829", "option-select"),
    "slashCommand": ("message", True, "command-", "/status"),
    "slashCommandWithArgs": ("message", True, "command-", "some arguments"),
}


def sample(name):
    (path,) = samples(f"slack/*/*{name}.json")
    return path.read_bytes()


def one(payload):
    (trigger,) = parse(payload if isinstance(payload, bytes) else json.dumps(payload).encode(), None)
    return trigger


def event(**fields):
    inner = {"type": "message", "channel": "C1", "channel_type": "channel", "user": "U1", "ts": "10.000100"} | fields
    return one({"type": "event_callback", "event": inner, "authorizations": [{"user_id": "UDESK", "is_bot": True}]})


def test_every_sample_gives_its_trigger():
    for path in samples("slack/*/*"):
        ((what, addressed, thread, text),) = [row for name, row in EXPECTED.items() if path.stem.endswith(name)]
        trigger, raw = one(path.read_bytes()), path.read_text()
        assert (trigger.drop or trigger.kind, trigger.addressed) == (what, addressed), path
        assert trigger.thread.partition("/")[2].startswith(thread), path
        assert trigger.text.startswith(text), path
        assert not re.search("<[@#!]|&amp;", trigger.text), path
        if what != "handshake":
            assert f'"{trigger.sender.removeprefix("slack:")}"' in raw, path
            assert (trigger.role == "bot") == (trigger.sender[6] == "B" or trigger.sender == "slack:USLACK"), path
        assert one(b"\xef\xbb\xbf" + raw.replace("\n", "\r\n").encode()) == trigger, path


def test_samples_in_detail():
    assert one(sample("01-message")) == one(sample("02-app_mention"))
    assert one(sample("directDM")).space == "private:slack:U0ADXQT6CRW"
    assert one(sample("12-message")).text.endswith("\nManufacturer | Identifier Listed | Units\nSamsung | QB55C | 3")
    assert one(sample("WithFile")).text.endswith("\n[File: image.png]")
    edit = one(json.loads(sample("morphism-message_changed")) | {"authorizations": []})
    assert (edit.kind, edit.space, edit.ref) == ("edit", "private:slack/CXXXXXXXXXX", edit.thread)
    assert edit.key != edit.ref


def test_forms_read_like_their_fields():
    command, action = sample("WithArgs"), sample("buttonAction")
    assert one(urlencode(json.loads(command)).encode()) == one(command)
    assert one(urlencode({"payload": action}).encode()) == one(action)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<@UDESK>: /stop", "/stop"),
        ("<@UDESK>", "@UDESK"),
        ("ask <@U2|member-2> in <#C2|ops> or <!subteam^S1|@oncall>", "ask @member-2 in #ops or @oncall"),
        ("a &lt;b&gt; &amp;&amp; &amp;lt;", "a <b> && &lt;"),
        ("<https://example.com/?a=1&amp;b=2|the log>", "the log (https://example.com/?a=1&b=2)"),
        ("run <http://setup.py|setup.py>, <mailto:a@example.com|a@example.com>", "run setup.py, a@example.com"),
        ("by <!date^1700000000^{date}|14 November>", "by 14 November"),
    ],
)
def test_mrkdwn_becomes_what_its_writer_saw(text, expected):
    assert event(text=text).text == expected


def test_blocks_attachments_and_forwards_are_read_and_previews_are_not():
    section = {"type": "section", "text": {"type": "mrkdwn", "text": "*api* is down"}}
    attachments = [
        {"title": "Latency", "fields": [{"title": "p99", "value": "4 s"}]},
        {"original_url": "https://example.com", "text": "a page's words"},
        {"is_msg_unfurl": True, "author_name": "member-2", "text": "<@UDESK> one\ntwo"},
    ]
    trigger = event(text="Alert", blocks=[section, {"type": "new_kind"}], attachments=attachments)
    assert trigger.text == "Alert\n*api* is down\nLatency\np99: 4 s\n[Forwarded from member-2]\n> @UDESK one\n> two"
    assert not trigger.addressed


def test_only_a_change_of_words_is_an_edit():
    before = {"user": "U1", "ts": "5.000100", "text": "see <https://example.com>"}

    def changed(**fields):
        return event(subtype="message_changed", message=before | fields, previous_message=before)

    assert changed(attachments=[{"original_url": "https://example.com"}]).kind == "link_preview"
    assert changed(reply_count=1).drop == "unchanged"
    assert changed(subtype="tombstone", text="This message was deleted.").drop == "deleted"
    assert event(subtype="message_deleted", hidden=True).drop == "deleted"
    assert event(subtype="channel_topic", text="set the topic").drop == "room_notice"
    now = {"text": "<@UDESK> look", "edited": {"ts": "9.000000"}}
    edit = changed(**now)
    assert (edit.kind, edit.ref, edit.addressed) == ("edit", "C1/5.000100", True)
    assert edit.key == event(type="app_mention", **before | now).key != changed(**now | {"text": "again"}).key


def test_unknown_events_of_any_shape_are_drops():
    assert event(type="channel_created", channel={"id": "C9"}, user={"id": "U9"}).drop == "unknown_event"
    assert one({"type": "view_submission"}).drop == "unknown_event"


@pytest.mark.parametrize(
    ("text", "expected"), [("stop s7", "/stop s7"), ("/halt", "/halt"), ("stop deploying", "stop deploying")]
)
def test_a_slash_command_names_our_commands_without_their_slash(text, expected):
    fields = {"command": "/nightdesk", "channel_id": "C1", "user_id": "U1", "trigger_id": "1"}
    assert one(fields | {"text": text}).text == expected


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "no `type`"),
        (b"[1]", "no `type`"),
        (b'{"type": ', "neither JSON nor a form"),
        (b"\xff\xfe", "neither JSON nor a form"),
        (b'{"type": "event_callback", "event": {"type": "message", "channel": "C1"}}', "`ts` is wrong"),
    ],
)
def test_what_is_not_from_slack_is_refused_with_its_cause(body, cause):
    with pytest.raises(UnreadableError, match=cause):
        parse(body, None)


@pytest.mark.parametrize(
    ("markdown", "expected"),
    [
        ("# A **title**\n\n**b** *i* ~~s~~ `a<b` __init__.py", "*A title*\n\n*b* _i_ ~s~ `a&lt;b` `__init__.py`"),
        ("[log](https://example.com/?a=1&b=|)", "<https://example.com/?a=1&amp;b=%7C|log>"),
        ("[all](!channel) [you](@U1) <!here> &lt;!here&gt;", "all (!channel) you (@U1) &lt;!here&gt; &lt;!here&gt;"),
        ("- a\n  - b\n\n3. c\n4. d\n\n> e", "• a\n    • b\n\n3. c\n4. d\n\n> e"),
        ("````md\n```\n  **x** & y\n````", "```\n``\u200b`\n  **x** &amp; y\n```"),
        ("|name|n|\n|-|-|\n|[a](b)|**22**|", "```\nname  | n\na (b) | 22\n```"),
        ("[a]: https://example.com", "[a]: https://example.com"),
    ],
)
def test_markdown_becomes_mrkdwn(markdown, expected):
    assert parts(markdown) == [expected]


PIECES = [
    "<",
    ">",
    "!channel",
    "@U1",
    "&lt;",
    "&#60;",
    "[",
    "](",
    ")",
    "![",
    "`",
    "```",
    "\n",
    "\n\n",
    "|",
    "|-|",
    "\\",
]


@given(st.lists(st.sampled_from([*PIECES, "- ", "> ", "# ", "*", "https://example.com", "mailto:a"]), max_size=30))
def test_no_markdown_opens_anything_but_a_link(pieces):
    assert not re.search("<(?!https://|mailto:)", "".join(parts("".join(pieces))))


def test_long_answers_are_cut_by_their_length_as_sent():
    lines = [f"line {number} <&> 🙂" for number in range(1000)]
    sent = parts("```\n" + "\n".join(lines) + "\n```")
    assert all(len(part.encode("utf-16-le")) <= 2 * MAX_PART and part[:3] == part[-3:] == "```" for part in sent)
    assert re.findall(r"line (\d+) &lt;&amp;&gt; 🙂", "".join(sent)) == [str(number) for number in range(1000)]
