"""What needs no server: accounts of other servers, mentions as each kind of client writes them, and formatting."""

import json

import pytest

from nightdesk.router.channels.base import UnreadableError
from nightdesk.router.channels.matrix import formatting
from nightdesk.router.channels.matrix.accounts import Accounts
from nightdesk.router.channels.matrix.channel import parse
from nightdesk.shared.settings.main import Settings

ME = "@nightdesk:example.com"
OTHER, REPLY = "@member-2:example.com", {"m.relates_to": {"m.in_reply_to": {"event_id": "$earlier"}}}
PILL = f'<a href="https://matrix.to/#/{ME}">Nightdesk</a>'


def parsed(body, **content):
    event = {"type": "m.room.message", "room_id": "!r", "event_id": "$e", "sender": "@member-1:example.com"}
    (trigger,) = parse(json.dumps(event | {"content": {"msgtype": "m.text", "body": body, **content}}).encode())
    return trigger


@pytest.mark.parametrize(
    ("account", "role"),
    [
        ("@anyone:example.com", "member"),
        ("@anyone:example.com.example.net", "outsider"),
        ("@anyone:example.com:8448", "outsider"),
        ("@anyone:chat.example.com", "outsider"),
        ("@irc_anyone:example.com", "outsider"),
        ("@42:example.com", "outsider"),
        ("@hooks:example.com", "bot"),
        ("@contractor:example.org", "member"),
        ("@Contractor:example.org", "outsider"),
        ("@contractor:example.net", "outsider"),
    ],
)
def test_who_is_a_member(account, role):
    own = {"servers": ["example.com"], "outsiders": ["@irc_*:example.com"], "bots": ["@hooks:example.com"]}
    accounts = Accounts(Settings(matrix=own, people={"member-1": ["matrix:@contractor:example.org"]}))
    assert accounts.role(account) == role
    assert (accounts.sender(account) == "member-1") == (account == "@contractor:example.org")


@pytest.mark.parametrize(
    ("body", "content", "text", "addressed"),
    [
        ("Nightdesk: hi", {"m.mentions": {"user_ids": [ME]}}, "hi", True),
        ("Nightdesk /stop", {"m.mentions": {"user_ids": [ME]}}, "/stop", True),
        ("ask Nightdesk", {"formatted_body": f"ask {PILL}"}, "ask Nightdesk", True),
        ("ask Nightdesk", {"formatted_body": f"ask {PILL}", "m.mentions": {}}, "ask Nightdesk", False),
        ("@nightdesk approve a3", {}, "/approve a3", True),
        (f"{ME} !status", {}, "/status", True),
        ("@nightdesk:example.org hi", {}, "@nightdesk:example.org hi", False),
        ("@nightdesk-2 hi", {}, "@nightdesk-2 hi", False),
        ("nightdesk is slow", {}, "nightdesk is slow", False),
        ("approve a3", {}, "approve a3", False),
        (
            f"> <@guest:example.org> {ME}\n> more\n\nyes",
            {"formatted_body": f"<mx-reply>{PILL}</mx-reply>"},
            "yes",
            False,
        ),
        (f"[{ME}](https://matrix.to/#/{ME}) !stop", {"m.mentions": {"user_ids": [ME]}}, "/stop", True),
        ("ask [Member 2](https://matrix.to/#/%40member-2%3Aexample.com)", {}, "ask Member 2", False),
        ("see [that](https://matrix.to/#/!r/$e)", {}, "see [that](https://matrix.to/#/!r/$e)", False),
        ("me too", REPLY | {"m.mentions": {"user_ids": [OTHER, ME]}}, "me too", False),
        (
            "ask Nightdesk",
            REPLY | {"m.mentions": {"user_ids": [OTHER, ME]}, "formatted_body": PILL},
            "ask Nightdesk",
            True,
        ),
        ("thanks", REPLY | {"m.mentions": {"user_ids": [ME]}}, "thanks", True),
        ("> my own quotation\n\nyes", {}, "> my own quotation\n\nyes", False),
    ],
)
def test_mentions_and_commands(body, content, text, addressed):
    trigger = parsed(body, **content)
    assert (trigger.text, trigger.addressed) == (text, addressed)


@pytest.mark.parametrize("payload", [b"[", b"{}", b'{"type": "m.room.message", "sender": "@a:b"}'])
def test_what_is_no_event_is_refused(payload):
    with pytest.raises(UnreadableError):
        parse(payload)


@pytest.mark.parametrize(
    ("markdown", "written"),
    [
        ("**a** _b_ ~~c~~ `<d>`", "<strong>a</strong> <em>b</em> <del>c</del> <code>&lt;d&gt;</code>"),
        ("<img src=x> & __init__.py", "&lt;img src=x&gt; &amp; __init__.py"),
        ("[a](https://example.com/?b=1&c)", '<a href="https://example.com/?b=1&amp;c">a</a>'),
        ("![a](mxc://example.com/b)", "a (mxc://example.com/b)"),
        ("a\n\n```sh\nb\nc\n```\n\n> d", 'a<pre><code class="language-sh">b\nc</code></pre><blockquote>d</blockquote>'),
        ("- a\n- b", "• a<br>• b"),
    ],
)
def test_formatting(markdown, written):
    assert [part["formatted_body"] for part in formatting.parts(markdown)] == [written]
