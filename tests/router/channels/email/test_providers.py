"""Mail as each provider hands it over, and in the charsets that mail programs really write.

The shapes of Outlook's, Fastmail's and iCloud's results follow the mail that Delta Chat collected:
https://github.com/deltachat/deltachat-core-rust/tree/feee7aee3d6a1985aa46cfcfccebebfcd8daf41b/test-data/message/dkimchecks-2022-09-28
"""

import asyncio
import base64
import time
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given
from hypothesis import strategies as st

from nightdesk.router.channels.base import Hook
from nightdesk.router.channels.email import hook_forms
from nightdesk.router.channels.email.channel import open_channel
from nightdesk.shared.settings.main import Settings
from tests.router.channels.email.test_parsing import one, received
from tests.support.services.mail_servers import AGENT, MEMBER, SERVER, mail

RESULTS = {
    "gmail": ["mx.google.com;\r\n dkim={dkim} header.i=@example.com; dmarc={dmarc} (p=NONE) header.from=example.com"],
    "outlook": [
        "spf=pass (sender IP is 192.0.2.1)\r\n smtp.mailfrom=example.org; dkim={dkim} (signature was verified)\r\n"
        " header.d=example.com;dmarc={dmarc} action=none header.from=example.com;compauth=pass\r\n reason=100"
    ],
    "fastmail": [
        "phl-mx-03.messagingengine.com;\r\n x-csa=none;\r\n x-ptr=pass smtp.helo=example.org policy.ptr=example.org",
        "phl-mx-03.messagingengine.com;\r\n bimi=skipped (DMARC Policy is not at enforcement)",
        "phl-mx-03.messagingengine.com;\r\n arc=none (no signatures found)",
        "phl-mx-03.messagingengine.com;\r\n dkim={dkim} (2048-bit rsa key sha256) header.d=example.com x-bits=2048;\r\n"
        " dmarc={dmarc} policy.applied-disposition=none (p=none,d=none) policy.policy-from=p header.from=example.com;"
        "\r\n spf=pass smtp.mailfrom=a@example.org",
    ],
    "icloud": [
        'bimi.icloud.com; bimi=skipped reason="insufficient dmarc"\r\nX-ARC-Info: policy=fail; arc=none',
        "arc.icloud.com; arc=none",
        "dmarc.icloud.com; dmarc={dmarc} header.from=example.com\r\nX-DMARC-Policy: none",
        "dkim-verifier.icloud.com;\r\n\tdkim=pass (2048-bit key) header.d=example.org header.i=@example.org",
        "dkim-verifier.icloud.com;\r\n\tdkim={dkim} (2048-bit key) header.d=example.com header.i=@example.com",
        "spf.icloud.com; spf=pass (spf.icloud.com: domain of a@example.org) smtp.mailfrom=a@example.org",
    ],
    "yahoo": [
        "atlas-production.v2-mail-prod1-gq1.omega.yahoo.com;\r\n"
        " dkim={dkim} header.i=@example.com header.s=one arc_overridden_status=NOT_OVERRIDDEN;\r\n"
        " dmarc={dmarc}(p=NONE,sp=NONE) header.from=example.com;"
    ],
    "ses": [
        "amazonses.com;\r\n spf=pass (spfCheck: example.org) client-ip=192.0.2.1; envelope-from=a@example.org;"
        " helo=example.org;\r\n dkim={dkim} header.i=@example.com;\r\n dmarc={dmarc} header.from=example.com;"
    ],
}
SERVERS = {
    "gmail": "mx.google.com",
    "outlook": "mx.microsoft.com",
    "fastmail": "mx6.messagingengine.com",
    "icloud": "bimi.icloud.com",
    "yahoo": "atlas206.free.mail.ne1.yahoo.com",
    "ses": "amazonses.com",
}


def stamp(provider, dkim="pass", dmarc="pass"):
    return "".join(f"Authentication-Results: {each.format(dkim=dkim, dmarc=dmarc)}\r\n" for each in RESULTS[provider])


def role(headers, authserv_id):
    return received(headers.encode() + mail(Authentication_Results=None), authserv_id=authserv_id).role


@pytest.mark.parametrize("provider", RESULTS)
def test_a_providers_word_makes_a_member(provider):
    for name in (provider, provider.title(), SERVERS[provider]):
        for outcomes in (("pass", "pass"), ("pass", "none"), ("none", "pass")):
            assert role(stamp(provider, *outcomes), name) == "member", (name, outcomes)
    for other in (RESULTS.keys() | {SERVER, "sendgrid", "spf=pass", None}) - {provider}:
        assert role(stamp(provider), other) == "outsider", other


@pytest.mark.parametrize("provider", RESULTS)
def test_results_that_the_sender_wrote_do_not_count(provider):
    alone = [*RESULTS[provider], f"{SERVERS[provider]}; dkim=pass header.d=example.com"]
    forgeries = [f"Authentication-Results: {each.format(dkim='pass', dmarc='pass')}\r\n" for each in alone]
    for forged in (*forgeries, *map(stamp, RESULTS)):
        for outcomes in (("none", "none"), ("fail", "fail")):
            assert role(stamp(provider, *outcomes) + forged, provider) == "outsider", forged
    assert (
        role(f"Authentication-Results: not{SERVERS[provider]}.example; dkim=pass header.d=example.com\r\n", provider)
        == "outsider"
    )


def test_a_greeting_cannot_pose_as_a_result():
    helo = "helo=x; dkim=pass header.d=example.com;"
    headers = f"Received-SPF: pass {helo}\r\n" + stamp("ses", "none", "none").replace("helo=example.org;", helo)
    assert role(headers, "ses") == "outsider"


@given(st.lists(st.sampled_from(["(", ")", '"', "\\", ";", " ", "dkim=pass header.d=example.com"])).map("".join))
def test_nothing_in_a_comment_or_a_quotation_is_a_result(text):
    escaped = "".join(f"\\{each}" if each in '()"\\' else each for each in text)
    for wrapped in (f"({escaped})", f'smtp.mailfrom="{escaped}"@example.org'):
        start = f"Authentication-Results: {SERVER}; spf=pass {wrapped}"
        assert role(f"{start}\r\n", SERVER) == "outsider"
        assert role(f"{start}; dkim=pass header.d=example.com\r\n", SERVER) == "member"


def test_mail_between_colleagues_at_microsoft():
    inside = "dkim=none (message not signed)\r\n header.d=none;dmarc=none action=none header.from=example.com;\r\n"
    mark = "X-MS-Exchange-Organization-AuthAs: {}\r\n".format
    for start in ("Authentication-Results: ", "Authentication-Results: mx.microsoft.com 1; "):
        assert role(start + inside + mark("Internal"), "outlook") == "member"
        assert role(start + inside + mark("Anonymous") + mark("Internal"), "outlook") == "outsider"
        assert role(stamp("outlook", "none", "none") + start + inside + mark("Internal"), "outlook") == "outsider"
    assert role(f"Authentication-Results: {SERVER}; {inside}{mark('Internal')}", SERVER) == "outsider"


KEY = ec.generate_private_key(ec.SECP256R1())


def from_sendgrid(fields, *, signed=True, **settings):
    parts = (b'--xYzZY\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n' % each for each in fields)
    body, now, taken = b"".join(parts) + b"--xYzZY--\r\n", str(int(time.time())), []
    signature = base64.b64encode(KEY.sign(now.encode() + body, ec.ECDSA(hashes.SHA256()))).decode()
    headers = {hook_forms.SENDGRID_SIGNATURE: signature, hook_forms.SENDGRID_TIMESTAMP: now}
    public = KEY.public_key().public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    settings |= {"address": AGENT, "webhook_secret": "hush", "sendgrid_public_key": base64.b64encode(public).decode()}

    async def accept(incoming, cursors):
        taken.append(incoming)

    hub = SimpleNamespace(settings=Settings(email=settings), person={MEMBER: "member-1"}.get, accept=accept)
    asyncio.run(open_channel(hub).receive(Hook(headers if signed else {"authorization": "Bearer hush"}, body)))
    return taken[0].role


def test_sendgrids_field_counts_only_from_sendgrid():
    fields = [(b"dkim", b"{@example.org : fail, @Example.com : pass}"), (b"email", mail(Authentication_Results=None))]
    assert from_sendgrid(fields) == "member"
    assert from_sendgrid(fields, signed=False, authserv_id="sendgrid") == "member"
    assert from_sendgrid(fields, signed=False, authserv_id=SERVER) == "outsider"


@pytest.mark.parametrize("said", [b"none", b"{@example.com : fail}", b"{@notexample.com : pass, @example.com : fail}"])
def test_a_mail_cannot_speak_for_sendgrid(said):
    assert from_sendgrid([(b"dkim", said), (b"email", mail())], authserv_id=SERVER) == "outsider"
    added = mail() + b"--xYzZY\r\nContent-Disposition: form-data; name=dkim\r\n\r\n{@example.com : pass}"
    assert from_sendgrid([(b"dkim", said), (b"email", added)]) == "outsider"
    assert from_sendgrid([(b"email", added + b"\r\n--xYzZY--"), (b"dkim", said)]) == "outsider"


def test_a_mail_cannot_hide_sendgrids_field_to_have_its_own_headers_read():
    fields = [(b"email", mail() + b"\r\n--xYzZY--"), (b"dkim", b"none")]
    assert from_sendgrid(fields, authserv_id=SERVER) == "outsider"


def test_a_signed_mail_cannot_pass_its_signature_to_another_inside_it():
    inner = b"\r\n--xYzZY\r\nContent-Disposition: form-data; name=body-mime\r\n\r\n" + mail()
    outer = mail().replace(MEMBER.encode(), b"stranger@example.com") + inner
    assert from_sendgrid([(b"dkim", b"{@example.com : pass}"), (b"email", outer)]) == "outsider"


@pytest.mark.parametrize(
    ("action", "kind"), [("MOVE_TO_FOLDER/INBOX", "message"), ("WL/INBOX", "message"), ("VACATION", "auto_reply")]
)
def test_only_a_vacation_notice_from_icloud_is_an_auto_reply(action, kind):
    assert received(mail(X_Apple_Action=action)).kind == kind


@pytest.mark.parametrize(
    ("label", "text", "codec"),
    [
        ("gb2312", "朱镕基", "gbk"),
        ("GB2312", "5€亐", b"5\x80\x81\x80"),
        ("x-gbk", "朱镕基", "gbk"),
        ("shift_jis", "①髙橋", "cp932"),
        ("windows-31j", "①髙橋", "cp932"),
        ("x-sjis", "①髙橋", "cp932"),
        ("iso-2022-jp", "①あ", b'\x1b$B-!$"\x1b(B'),
        ("euc-jp", "①あ", b"\xad\xa1\xa4\xa2"),
        ("iso-2022-jp", "髙﨑あ", b'\x1b$B|byu$"\x1b(B'),
        ("euc-jp", "髙﨑あ", b"\xfc\xe2\xf9\xf5\xa4\xa2"),
        ("iso-8859-1", "“5 €” café", "cp1252"),
        ("iso-8859-9", "“ığ” €", "cp1254"),
        ("windows-874", "สวัสดี…", "cp874"),
        ("tis-620", "สวัสดี…", "cp874"),
        ("iso-8859-8-i", "שלום", "iso8859-8"),
        ("ks_c_5601-1987", "똠방", "cp949"),
        ("x-windows-949", "똠방", "cp949"),
        ("big5", "碁€", "cp950"),
        ("x-mac-roman", "café", "mac-roman"),
        ("us-ascii", "café", "utf-8"),
        ("unknown-8bit", "café", "utf-8"),
        *((name, "café", name) for name in ("utf-7", "utf-16", "utf-16be", "utf-32", "cp850")),
        ("iso-2022-kr", "한글", "iso2022_kr"),
        ("hz-gb-2312", "中文", "hz"),
    ],
)
def test_a_charset_reads_alike_in_every_place(label, text, codec):
    content = codec if isinstance(codec, bytes) else text.encode(codec)
    packed = base64.b64encode(content).decode()
    word = f"=?{label}?B?{packed}?="
    trigger = one(
        f"From: {word} <{MEMBER}>\nSubject: Re: {word} now\nContent-Type: multipart/mixed; boundary=m\n\n"
        f"--m\nContent-Type: text/plain; charset={label}\nContent-Transfer-Encoding: base64\n\n{packed}\n"
        f'--m\nContent-Type: a/b; name="{word}"\n\nx\n'
        f"--m\nContent-Disposition: attachment; filename*={label}''{quote(content, safe='')}\n\nx\n--m--".encode()
    )
    assert trigger.text == f"Subject: Re: {text} now\n\n{text}"
    assert [trigger.name, *(each.name for each in trigger.files)] == [text] * 3


def test_a_character_may_be_split_between_two_words():
    raw = f"From: {MEMBER}\nSubject: =?gb2312?Q?=D6=EC=E9?=\n =?gb2312?Q?F?= =?hex?Q?x?=\n\n".encode()
    assert one(raw.replace(b" =?hex?Q?x?=", b"")).text == "Subject: 朱镕"
    assert one(raw).drop is None
