"""Mail as triggers: real samples, quoted history, who counts as a member, and broken mail."""

import codecs
import json
from urllib.parse import urlencode

import pytest

from nightdesk.router.channels.base import UnreadableError
from nightdesk.router.channels.email import parsing
from nightdesk.router.channels.email.channel import parse
from nightdesk.shared.settings.channels import Email
from tests.support.services.mail_servers import AGENT, MEMBER, SERVER, mail
from tests.support.services.samples import samples

OURS = f"<nightdesk.{'0' * 32}@example.com>"
WROTE = "On Mon, 5 Jan 2026 at 10:02, Nightdesk <nightdesk@example.com> wrote:"
OUTLOOK = "From: Nightdesk\nSent: Monday, January 5, 2026 10:02 AM\nTo: Member\nSubject: A request\n\nEarlier words"


def one(raw):
    (trigger,) = parse(raw, None)
    return trigger


def sample(pattern):
    (path,) = samples(pattern)
    return one(path.read_bytes())


def words(trigger):
    return trigger.text.partition("\n\n")[2]


def received(raw, **settings):
    settings = Email(**{"address": AGENT, "authserv_id": SERVER} | settings)
    return parsing.trigger(raw, parsing.Mailbox(settings, {MEMBER: "member-1"}.get))


def reply(text, subject="Re: A request", parent=OURS):
    return one(mail(text, subject=subject, In_Reply_To=parent))


def part(content, kind):
    return f"From: {MEMBER}\nSubject: A request\nContent-Type: {kind}\n\n".encode() + content


def test_every_sample_is_read_or_dropped_for_a_reason():
    noise = {"mikel-raw_email_with_mimepart_without_content_type": "bounce", "mikel-raw_email_trailing_dot": "bulk"}
    noise["mikel-raw_email_multiple_from"] = "unreadable"
    for path in samples("email/*/*.eml"):
        trigger = one(path.read_bytes())
        expected = {"bounces": "bounce", "auto-replies": "auto_reply"}.get(path.parent.name) or noise.get(path.stem)
        assert (trigger.drop or trigger.kind) == (expected or "message"), path
        if expected:
            assert trigger.address is None, path
        else:
            assert trigger.sender == f"email:{trigger.address['to'].lower()}", path
            read = trigger.text + "".join(each.name for each in trigger.files) + (trigger.name or "")
            assert trigger.text, path
            assert not any(garbage in read for garbage in ("\ufffd", "=?", "Ã", "=20", "<div", "\r")), path


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("charsets/*iso_2022*", "すみません。"),
        ("charsets/*shift_jis*", "あいうえお"),
        ("charsets/*ks_c*", "스티해"),
        ("charsets/*raw_email10*", "Envoyé"),
        ("charsets/*utf8_headers*", "Säying Hello"),
        ("charsets/*partially_quoted*", '"漢字" mid "漢字" tail'),
        ("html-only/*header-only*", "Test Müller"),
        ("html-only/*inline*", "Test of HTML section"),
    ],
)
def test_samples_in_other_charsets_and_html(name, text):
    assert text in sample(f"email/{name}").text


@pytest.mark.parametrize(
    ("name", "file", "start"),
    [
        ("multipart/*attachment_pdf*", "broken.pdf", b"%PDF"),
        ("multipart/*base64_encoded_name*", "This is a test.pdf", b""),
        ("multipart/*nonascii_filename*", "ciële.txt", b""),
        ("multipart/*nested_attachment*", "truncated.png", b"\x89PNG"),
        ("multipart/*rfc822*", "ForwardedMessage.eml", b""),
        ("charsets/*japanese_attachment.eml", "てすと.txt", b"this is a test"),
    ],
)
def test_sample_attachments(name, file, start):
    (found,) = sample(f"email/{name}").files
    assert (found.name, found.content[: len(start)]) == (file, start)


def test_sample_replies_lose_their_history_and_keep_it_in_the_original():
    # These may be a forward, an answer under its quote, or a table, so they stay whole.
    whole = ("talon-outlook", "talon-thunderbird", "talon-reply-quotations-share-block")
    for path in samples("email/replies/talon-*"):
        trigger = one(path.read_bytes())
        if path.stem in whole:
            assert trigger.original is None, path
        else:
            assert words(trigger).split("\n\n")[0] == "Hello", path
            assert "Hi" not in trigger.text, path
            assert "Hi" in trigger.original or "Привет" in trigger.original, path
    assert len({one(path.read_bytes()).thread for path in samples("email/replies/mikel-example*")}) == 1


def test_sample_bodies_never_lose_their_own_words():
    kept = []
    for path in samples("email/reply-bodies-text/*.expected.txt"):
        trigger = reply(path.with_name(path.name.replace(".expected", "")).read_text())
        assert words(trigger).startswith(path.read_text().strip()), path
        kept += [] if trigger.original else [path.name.split(".")[0].removeprefix("discourse-")]
    for path in samples("email/reply-bodies-html/*"):
        trigger = one(b"In-Reply-To: <1@example.com>\n" + part(path.read_bytes(), "text/html"))
        assert words(trigger).split()[:6] == ["Hi.", "I", "am", "fine.", "Thanks,", "Alex"], path
        kept += [] if trigger.original else [path.stem]
    assert kept == ["embedded_email_1", "embedded_email_2", "forwarded_gmail", "talon-windows_mail"]


def test_sample_forms():
    assert words(sample("postmark/*with-raw*")) == "This is a test text body."
    assert words(sample("sendgrid/*raw_data.txt")) == "Hello Twilio SendGrid!"
    assert sample("sendgrid/*attachments*").files[0].content.startswith(b"\xff\xd8")
    for name, option in [
        ("postmark/*payload.json", "Include raw email content"),
        ("postmark/jpadilla*", "Include raw email content"),
        ("sendgrid/*default*", "POST the raw, full MIME message"),
    ]:
        with pytest.raises(UnreadableError, match=option):
            sample(name)


def test_one_mail_gives_one_trigger_however_it_comes():
    raw = part("Grüße & 1+1".encode("latin-1"), "text/plain; charset=iso-8859-1")
    multipart = b'--b\r\nContent-Disposition: form-data; name="body-mime"\r\n\r\n' + raw + b"\r\n--b--\r\n"
    forms = [
        codecs.BOM_UTF8 + raw.replace(b"\n", b"\r\n"),
        b"Received: by mx.example.com\n" + raw,
        urlencode({"sender": MEMBER, "body-mime": raw}).encode(),
        multipart,
        multipart.replace(b"\r\n--b--", b"\n--b--"),
        json.dumps({"RawEmail": raw.decode("latin-1")}).encode(),
    ]
    assert words(one(raw)) == "Grüße & 1+1"
    assert [one(form) for form in forms] == [one(raw)] * len(forms)
    with pytest.raises(UnreadableError, match="ends before its last boundary"):
        one(multipart[:-12])


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (b"", "not a mail"),
        (b"some words", "not a mail"),
        (mail().decode().encode("utf-16"), "in ASCII or UTF-8"),
        (b'{"RawEmail": ', "can't be read"),
        (b'{"RawEmail": 3}', "no raw MIME"),
        (b"body-plain=Hello&token=1", "must end in mime"),
    ],
    ids=range(6),
)
def test_what_is_no_mail_is_refused_with_the_cause(payload, cause):
    with pytest.raises(UnreadableError, match=cause):
        parse(payload, None)


@pytest.mark.parametrize(
    "history",
    [
        f"{WROTE}\n> Earlier words\n>\n> More",
        f"{WROTE}\n\n> Earlier words\n\n-- \nMember One",
        "On Mon, 5 Jan 2026 at 10:02, Nightdesk <\nnightdesk@example.com> wrote:\n\n> Earlier words",
        f"________________________________\n{OUTLOOK}",
        f"-----Original Message-----\n{OUTLOOK}",
    ],
)
def test_history_is_trimmed_and_the_request_keeps_its_shape(history):
    request = "Run this:\n\n    if x:\n        y()\n\n> an error\n\n- one\n- two\nOn 5 May 2026 deploy it."
    trigger = reply(f"{request}\n{history}")
    assert words(trigger) == request
    assert "Earlier words" in trigger.original


@pytest.mark.parametrize(
    ("subject", "text"),
    [
        ("Fwd: Outage", f"Please handle this.\n\n{WROTE}\n> The site is down"),
        ("FW: A request", f"Please handle this.\n\n{OUTLOOK}"),
        ("Re: A request", f"Yours.\n\n---------- Forwarded message ---------\n{OUTLOOK}"),
        ("Re: A request", f"Two things.\n\n{WROTE}\n> Which branch?\nmain\n> Which host?\nstaging\n> Thanks"),
        ("Re: A request", f"{WROTE}\n> Which branch?\n\nmain"),
        ("Re: A request", f"{WROTE}\n> Only a quote"),
        ("Re: A request", f"My answers are below.\n\n{OUTLOOK}"),
        ("Re: A request", "Now fix this error:\n\n> KeyError: 500"),
        ("Re: A request", "Copy the data.\n\nFrom: production\nTo: staging\nDate: 2026-01-05\n\nThen tell me."),
        ("Re: A request", "Its headers:\n\nFrom: a@example.com\nTo: b@example.com\nDate: 5 Jan 2026\n\nWhy spam?"),
    ],
)
def test_nothing_is_trimmed_where_the_request_could_be_lost(subject, text):
    assert words(reply(text, subject)) == text


def test_the_worker_gets_history_that_it_may_not_know():
    quoting = f"Can you take this?\n\n{WROTE}\n> The site is down"
    (whole,) = reply(quoting, parent="<1@example.com>").files
    assert (whole.name, whole.content.decode().strip()) == ("whole-mail.txt", quoting)
    assert [each.name for each in reply(f"Done.\n\n{OUTLOOK}").files] == ["whole-mail.txt"]
    assert not reply(quoting).files


@pytest.mark.parametrize(
    "text",
    [
        "/approve a3",
        f"/approve a3\n\nThanks,\nMember One\n\n{WROTE}\n> Reply /deny a3",
        f"/approve a3\n\nSent from my phone\n\n{OUTLOOK}",
        f"{WROTE}\n> Reply /deny a3\n\n/approve a3\n-- \nMember One",
    ],
)
def test_a_command_is_bare(text):
    assert reply(text).text == "/approve a3"


@pytest.mark.parametrize("text", ["/approve a3\nThanks, but not yet", f"{WROTE}\n> /approve a3", "> /approve a3"])
def test_what_only_mentions_a_command_is_none(text):
    assert words(reply(text)) == text


def test_html_keeps_links_lists_and_tables_and_stays_small():
    html = (
        "<style>p {color: red}</style><script>x()</script><p style='display: none'>unseen</p>"
        "<p style='margin-left: 9999999em'>Fix <a href='https://example.com/1'>this</a> &amp; that</p>"
        "<table><tr><td>host</td><td>load</td></tr><tr><td>db</td><td>9</td></tr></table><pre>a\n  b</pre></html>late"
    )
    lines = [line for line in words(one(part(html.encode(), "text/html"))).split("\n") if line]
    assert lines == ["Fix [this](https://example.com/1) & that", "host | load", "db | 9", "a", "  b", "late"]


def test_text_in_several_parts_and_files_in_any_alternative():
    plain, blank = "--m\n\nBefore\n--m\nContent-Type: image/png\n\nx\n--m\n\nAfter\n--m--", "--a\n\n \n--a\n"
    assert words(one(part(plain.encode(), "multipart/mixed; boundary=m"))) == "Before\n\nAfter"
    nested = f"Content-Type: multipart/mixed; boundary=m\n\n{plain}\n--a--"
    for first, text in ((blank, "Before\n\nAfter"), ("--a\n\nPlain\n--a\n", "Plain")):
        trigger = one(part((first + nested).encode(), "multipart/alternative; boundary=a"))
        assert (words(trigger), [each.name for each in trigger.files]) == (text, ["attachment-1.png"])


def test_flowed_text_is_joined():
    assert words(one(part(b"a lo \nng  \nline\n From", "text/plain; format=flowed; delsp=yes"))) == "a long line\nFrom"


def test_text_reads_the_same_however_it_was_typed():
    assert one(part("cafe\u0301\xa0menu".encode(), "text/plain")) == one(part("café menu".encode(), "text/plain"))


def test_what_is_lost_is_named():
    assert "looks like UTF-8" in one(part("café".encode(), "text/plain; charset=iso-8859-1")).text
    for content, damaged in ((b"YWJj  \nZGVm  \n", False), (b"YWJjZ", True)):
        assert ("is damaged" in one(part(content, "a/b\nContent-Transfer-Encoding: base64")).text) == damaged
    assert "[Some characters could not be read as utf-8]" in one(part(b"caf\xe9", "text/plain")).text
    raw = part(b"--m\nContent-Type: a/b; name=big\n\n" + b"x" * (20 * 2**20 + 1), "multipart/mixed; boundary=m")
    trigger = one(raw + b'\n--m\nContent-Type: a/b; name="../../small"\n\nx\n--m--')
    assert [each.name for each in trigger.files] == ["small"]
    assert "[big was left out" in trigger.text


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"Subject: Hello\n\nwords", "no From header"),
        (b"From: nobody\n\nwords", "holds no address"),
        (part(b"--m\n\nx\n" * 600, "multipart/mixed; boundary=m"), "more than 500 parts"),
        (part(b"<b>" * 100_001, "text/html"), "more than 100000 tags"),
        (part(b"words", "text/plain; charset=hex"), "broken"),
    ],
    ids=range(5),
)
def test_an_unreadable_mail_is_a_drop_that_says_why_and_keeps_the_mail(raw, cause):
    trigger = one(raw)
    assert (trigger.drop, trigger.original, trigger.space) == ("unreadable", raw.decode(), "private:email/unreadable")
    assert cause in trigger.text


@pytest.mark.parametrize(
    ("headers", "reason"),
    [
        ({"sender": AGENT}, "echo"),
        ({"sender": "Nightdesk+tag@example.com"}, "echo"),
        ({"Message_ID": OURS}, "echo"),
        ({"Auto_Submitted": "auto-generated"}, "auto_reply"),
        ({"subject": "Out of office: A request"}, "auto_reply"),
        ({"Return_Path": "<>"}, "bounce"),
        ({"List_Id": "<news.example.com>"}, "bulk"),
        ({"Precedence": "bulk"}, "bulk"),
        ({"sender": "no-reply@example.com"}, "bulk"),
        ({"Auto_Submitted": "no"}, "message"),
        ({"subject": "Out of office replies are not being sent"}, "message"),
        ({"subject": "Undeliverable mail since Monday"}, "message"),
    ],
)
def test_what_no_person_wrote_has_no_address_to_answer(headers, reason):
    trigger = received(mail(**headers))
    assert (trigger.drop or trigger.kind, trigger.address is None) == (reason, reason != "message")


@pytest.mark.parametrize(
    ("results", "member"),
    [
        (f"{SERVER}; spf=fail smtp.mailfrom=example.com; dmarc=pass (p=NONE) header.from=example.com", True),
        (f'{SERVER.upper()}; dkim=pass (2048-bit key) header.d=Example.com header.b="a/b+c"; dkim-atps=neutral', True),
        (f"{SERVER}; dkim=pass header.i=@example.com header.s=one header.b=a/b+c", True),
        (None, False),
        (f"{SERVER}; none", False),
        (f"{SERVER}; spf=pass smtp.mailfrom=example.com", False),
        (f"{SERVER}; dmarc=pass header.from=example.org", False),
        (f"{SERVER}; dkim=pass header.d=notexample.com; dkim=fail header.d=example.com", False),
        (f"{SERVER}; dmarc=fail (dmarc=pass header.from=example.com) header.from=example.com", False),
        (f"{SERVER}.example.org; dmarc=pass header.from=example.com", False),
        (f"{SERVER}; dmarc=(((", False),
    ],
)
def test_membership_takes_the_servers_word(results, member):
    trigger = received(mail(sender=f"member-1 <{MEMBER.title()}>", Authentication_Results=results))
    outsider = (f"unverified:{MEMBER}", "outsider", "private:member-1", None, "show")
    expected = ("member-1", "member", "private:member-1", "member-1", None) if member else outsider
    assert (trigger.sender, trigger.role, trigger.space, trigger.name, trigger.unheard) == expected


def test_a_pass_counts_only_on_top_for_one_sender_and_mail_to_us():
    raw = mail()
    assert received(raw).role == "member"
    assert received(raw, authserv_id=None).role == "outsider"
    assert received(f"Authentication-Results: {SERVER}; dmarc=fail\r\n".encode() + raw).role == "outsider"
    assert received(f"From: {MEMBER}\r\n".encode() + mail(sender="other@example.com")).role == "outsider"
    assert received(mail(To="help@example.com")).role == "outsider"
    assert received(mail(To="a@example.com", Cc="Help@example.com"), aliases=["help@example.com"]).role == "member"
    stranger = received(mail(sender="member-1 <other@example.com>"))
    assert (stranger.sender, stranger.role, stranger.name) == ("email:other@example.com", "outsider", None)


def test_a_repeated_message_id_hides_no_mail():
    same = {"Message_ID": "<1@example.com>"}
    mails = [mail(**same), mail(proven=False, **same), mail("Other words", **same)]
    mails += [mail(files={"log": content}, **same) for content in (b"1", b"2")]
    assert len({received(raw).key for raw in mails}) == len(mails)


@pytest.mark.parametrize(
    "author",
    [f"{MEMBER} <forger@example.net>", f"forger@example.net, {MEMBER}", MEMBER.replace("@", "+forger@")],
    ids=["as a name", "second", "tagged"],
)
def test_a_mail_that_names_a_member_never_brings_their_space_another_address(author):
    held = received(f"From: {author}\nTo: {AGENT}\nSubject: Hello\n\nWords".encode())
    assert (held.space, held.role, held.address["to"]) == ("private:member-1", "outsider", MEMBER)
