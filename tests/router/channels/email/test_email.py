"""Mail through a real service, real Dovecot and a real SMTP server."""

import asyncio
import base64
import hashlib
import hmac
import secrets
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from urllib.parse import urlencode

import httpx
import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from nightdesk.bench.model import ScriptedModel, call
from nightdesk.router.channels.base import ChannelError, CredentialsError, Hook, UnverifiedError
from nightdesk.router.channels.email import channel as email_channel
from nightdesk.router.channels.email import hook_forms
from nightdesk.router.channels.email.channel import open_channel
from nightdesk.router.channels.email.smtp import Writer
from nightdesk.router.channels.hub import Hub
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings.channels import MailServer
from nightdesk.shared.settings.main import Settings
from tests.support.scripts import run_and_report, team
from tests.support.service import Service, eventually, on_model
from tests.support.services.mail_servers import (
    AGENT,
    BARRED,
    MEMBER,
    PASSWORD,
    SERVER,
    Dovecot,
    Smtp,
    body,
    certificate,
    mail,
)

pytestmark = pytest.mark.xdist_group("email")

HOME, SECRET, MAILGUN = "member-2@example.com", "hook-secret-for-tests", "mailgun-key-for-tests"
SENDGRID = ec.generate_private_key(ec.SECP256R1())
SETTINGS = """
home = "email:{home}"

[people]
member-1 = ["email:{member}"]
member-2 = ["email:{home}"]

[router]
sender_per_minute = 1000

[email]
address = "{agent}"
authserv_id = "{server}"
webhook_secret = "{secret}"
mailgun_signing_key = "{mailgun}"
sendgrid_public_key = "{sendgrid}"
imap = {{ host = "127.0.0.1", port = {imap}, folder = "Requests", poll_seconds = 0.2 }}
smtp = {{ host = "127.0.0.1", port = {smtp}, security = "starttls" }}
"""


def route(request):
    """Runs what follows a `$`, and otherwise says what it heard."""
    calls = []
    for each in request.triggers:
        ids, (_, dollar, command) = [each["trigger"]], each["text"].partition("$ ")
        if each["kind"] == "report":
            calls.append(call("reply", thread=each["thread"], triggers=ids))
        elif dollar:
            calls.append(call("dispatch", triggers=ids, brief=command.split("\n")[0]))
        else:
            calls.append(call("reply", thread=each["thread"], triggers=ids, text=f"Heard: {each['text']}"))
    return calls or "Nothing to do."


class Office:
    def __init__(self, service, model, dovecot, smtp, pem):
        self.service, self.model, self.dovecot, self.smtp, self.pem = service, model, dovecot, smtp, pem

    def put(self, *mails, **options):
        self.dovecot.put(*mails, folder="Requests", **options)

    def hook(self, raw=None, path="/hooks/email", **request):
        request = request or {"headers": {"Authorization": f"Bearer {SECRET}"}}
        return httpx.post(self.service.url + path, content=raw, trust_env=False, timeout=60, **request)

    def triggers(self, word):
        return [each for each in self.service.get("/v1/triggers", limit=1000)["items"] if word in each["text"]]

    def heard(self, word):
        return eventually(lambda: self.triggers(word))[0]

    def sent(self, word, to=MEMBER):
        return [each for each in self.smtp.to(to) if word in body(each) or word in each["Subject"]]

    def answer(self, word, to=MEMBER):
        return eventually(lambda: self.sent(word, to))[0]

    def problem(self):
        return self.service.get("/v1/status")["channels"][0]["problem"]

    def catch_up(self):
        """Mail is read in order, so all that came before this one has been read."""
        self.put(mail(word := secrets.token_hex(4), Precedence="bulk"))
        self.heard(word)


@pytest.fixture(scope="module")
def office(tmp_path_factory, sandbox_kind):
    root = tmp_path_factory.mktemp("email")
    pem = certificate(root)
    with ExitStack() as stack:
        stack.callback((dovecot := Dovecot(pem)).remove)
        stack.callback((smtp := Smtp(pem)).stop)
        with dovecot.client() as client:
            client.create_folder("Requests")
        dovecot.put(mail("before the first start"), folder="Requests", arrived=datetime.now(UTC) - timedelta(hours=1))
        public = SENDGRID.public_key().public_bytes(
            serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
        )
        names = {"home": HOME, "member": MEMBER, "agent": AGENT, "server": SERVER, "secret": SECRET}
        names |= {"mailgun": MAILGUN, "sendgrid": base64.b64encode(public).decode()}
        (root / "data").mkdir()
        (root / "data" / "nightdesk.toml").write_text(SETTINGS.format(imap=dovecot.tls_port, smtp=smtp.port, **names))
        model = stack.enter_context(ScriptedModel(team(run_and_report, route)))
        own = {"email__imap__password": PASSWORD, "email__smtp__password": PASSWORD, "sandbox__kind": sandbox_kind}
        service = stack.enter_context(Service(root / "data", env={"SSL_CERT_FILE": str(pem)}, **on_model(model), **own))
        yield Office(service, model, dovecot, smtp, pem)
        assert PASSWORD not in service.log


def test_a_first_start_replays_nothing_and_mail_stays_unread(office):
    office.catch_up()
    assert not office.triggers("before the first start")
    with office.dovecot.client() as client:
        client.select_folder("Requests", readonly=True)
        assert client.search("UNSEEN") == client.search("ALL") != []


@pytest.mark.long
def test_a_member_is_mailed_at_anothers_request_and_can_answer_and_no_stranger_is(office, monkeypatch):
    def router(request):
        return call("post", to=request.triggers[0]["text"].split()[-1], text="The build is green")

    monkeypatch.setattr(office.model, "script", team(None, router))
    office.service.say("tell stranger@example.com", "mailing")
    assert "I know of no member or room called 'stranger@example.com'" in office.service.hears("mailing")[0]
    office.service.say("tell member-1", "mailing")
    sent = office.answer("The build is green")
    assert (sent["Subject"], sent["In-Reply-To"], sent["Auto-Submitted"]) == (
        "The build is green",
        None,
        "auto-generated",
    )
    assert office.service.hears("mailing", 2)[1] == "Posted in a direct message to member-1 on email."
    monkeypatch.undo()
    office.put(mail("Which build?", subject="Re: The build is green", In_Reply_To=sent["Message-ID"]))
    office.answer("Which build?")
    posted, answer = office.service.get("/v1/messages", thread=office.heard("Which build?")["thread"])["items"]
    assert (posted["text"], answer["space"]) == ("The build is green", "private:member-1")
    assert not office.smtp.to("stranger@example.com")


def test_a_members_request_is_worked_on_and_answered_in_its_thread_to_them_alone(office):
    first, others = f"<{'a' * 120}@example.com>", {"Reply_To": "other@example.com", "Cc": "other@example.com"}
    request = {"subject": "Größe", "files": {"log.txt": b"seven lines"}, "Message_ID": first}
    office.put(raw := mail("$ cat ~/attachments/*/log.txt", **request, **others))
    answer, trigger = office.answer("seven lines"), office.heard("Größe")
    assert (trigger["sender"], trigger["space"]) == ("member-1", "private:member-1")
    assert (answer.recipients, answer["To"], answer["Cc"], answer["Subject"]) == ([MEMBER], MEMBER, None, "Re: Größe")
    assert answer["Auto-Submitted"] == "auto-replied"
    assert f"In-Reply-To: {first}\r\n".encode() in answer.raw

    ours = answer["Message-ID"]
    quoting = "And the rest?\n\nOn 5 Jan 2026, Nightdesk wrote:\n> seven lines"
    office.put(mail(quoting, subject="Renamed", In_Reply_To=ours, Message_ID="<second@example.com>"))
    second = office.answer("And the rest?")
    assert body(second) == "Heard: Subject: Renamed\n\nAnd the rest?"
    assert office.heard("Renamed")["thread"] == trigger["thread"]
    assert second["References"].split() == [ours, "<second@example.com>"]

    assert office.hook(raw).status_code == 200
    office.put(raw)
    office.catch_up()
    assert len(office.triggers("cat ~/attachments")) == 1


def test_noise_and_unreadable_mail_are_recorded_unanswered_and_block_nothing(office):
    office.put(mail("first words"))
    own = office.answer("first words").raw
    noise = [mail("noise", Auto_Submitted="auto-replied"), mail("noise", sender="MAILER-DAEMON@example.com")]
    office.put(own, *noise, mail("noise", List_Id="<a.example.com>"), b"\xff\xfe\r\n", mail("last words"))
    office.answer("last words")
    assert [each["reason"] for each in office.triggers("noise")] == ["auto_reply", "bounce", "bulk"]
    assert office.heard("Heard: Subject: A request\n\nfirst words")["reason"] == "echo"
    assert office.heard("it has no From header")["reason"] == "unreadable"
    assert not [each for each in office.smtp.taken if "noise" in body(each)]


def test_an_outsiders_mail_is_held_and_can_be_released_from_home(office):
    office.put(mail("held words", sender="stranger@example.com", proven=False))
    held, notice = office.heard("held words"), office.answer("held words", HOME)
    assert (held["sender"], held["reason"]) == ("unverified:stranger@example.com", "outsider")
    assert (notice["Subject"], notice["Auto-Submitted"]) == ("Nightdesk", "auto-generated")
    assert not any("held words" in each["text"] for request in office.model.requests for each in request.triggers)

    quote = "".join(f"> {line}\n" for line in body(notice).split("\n"))
    text = f"/release {held['id']}\n\nOn 5 Jan 2026, Nightdesk wrote:\n{quote}"
    office.put(mail(text, sender=HOME, subject="Re: Nightdesk", In_Reply_To=notice["Message-ID"]))
    assert "held words" in body(office.answer("I release this message", HOME))
    assert not office.sent("held words", "stranger@example.com")


@pytest.mark.parametrize("sender", [MEMBER, MEMBER.replace("@", "+tag@").upper()], ids=["listed", "tagged"])
def test_a_members_mail_that_fails_a_check_is_seen_and_released_by_them_alone(office, sender):
    word, service = f"salary{secrets.token_hex(4)}", office.service
    office.put(mail(f"About my {word}", sender=sender, subject=word, proven=False))
    held = office.heard(word)
    service.quiet()
    assert (held["space"], held["role"], held["reason"]) == ("private:member-1", "outsider", "outsider")
    assert not [request for request in office.model.requests if word in request.text]
    colleague, member = service.person("member-2"), service.person("member-1")
    for route in ("/v1/triggers", "/v1/messages"):
        assert [word in str(each.get(route, limit=1000)) for each in (colleague, member)] == [False, True]
    assert f"/release {held['id']}" in member.texts("home")[-1]
    assert colleague.http.post(f"/v1/triggers/{held['id']}/release").status_code == 404
    office.put(mail(f"/release {held['id']}", sender=HOME))
    office.answer(f"no outsider's message {held['id']}", HOME)
    office.put(mail(f"/release {held['id']}"))
    eventually(lambda: [each for each in office.sent(word) if "I release this message" in body(each)])
    assert not office.sent(word, HOME)


def test_text_stays_out_of_the_headers(office):
    subject = b"=?utf-8?q?odd=0D=0ABcc:_other@example.com_=3D=3Futf-8=3Fq=3F=3D0AX-Added:1=3F=3D?="
    text = "x" * 2000 + "\n.\nBcc: other@example.com"
    office.put(mail(text, subject="SUBJECT").replace(b"SUBJECT", subject))
    answer = office.answer("Re: odd")
    assert (answer.recipients, answer["Bcc"], answer["X-Added"]) == ([MEMBER], None, None)
    assert body(answer).endswith(text)


def test_files_are_attached_or_else_named(office):
    def worker(request):
        size = request.brief
        made = call("bash", command=f"head -c {size} /dev/zero > größe.bin")
        return [made, call("finish", outcome="done", text=f"made {size}.", files=["größe.bin"])][min(request.step, 1)]

    office.model.script = team(worker, route)
    try:
        office.put(mail("$ 3"), mail("$ 2000000"))
        small, large = office.answer("made 3."), office.answer("made 2000000.")
    finally:
        office.model.script = team(run_and_report, route)
    assert [(each.get_filename(), each.get_content()) for each in small.iter_attachments()] == [("größe.bin", bytes(3))]
    assert "Too large for the mail server, and left out: größe.bin" in body(large)


def test_a_temporary_refusal_is_retried_with_the_same_id_and_a_final_one_is_shown(office):
    office.smtp.refusals[MEMBER] = ["451 Try later"]
    office.put(mail("delayed words"))
    assert office.answer("delayed words")["Message-ID"] == office.smtp.refused[-1]["Message-ID"]

    office.smtp.refusals[MEMBER] = ["550 No such user"]
    office.put(mail("refused words"))
    thread = office.heard("refused words")["thread"]
    (failed,) = eventually(
        lambda: [m for m in office.service.get("/v1/messages", thread=thread)["items"] if m["state"] == "failed"]
    )
    assert "550 No such user" in failed["error"]
    assert len({each["Message-ID"] for each in office.smtp.taken}) == len(office.smtp.taken)


def mailgun(raw, *, key=MAILGUN, age=0, token=None):
    timestamp, token = str(int(time.time()) - age), token or secrets.token_hex(25)
    signature = hmac.new(key.encode(), (timestamp + token).encode(), hashlib.sha256).hexdigest()
    fields = {"timestamp": timestamp, "token": token, "signature": signature, "sender": MEMBER}
    return {"path": "/hooks/email/mime", "data": fields | ({"body-mime": raw.decode()} if raw else {"body-plain": "x"})}


def sendgrid(raw, *, key=SENDGRID, age=0, field="email"):
    form = f'--b\r\nContent-Disposition: form-data; name="{field}"\r\n\r\n'.encode() + raw + b"\r\n--b--\r\n"
    timestamp, prefix = str(int(time.time()) - age), "X-Twilio-Email-Event-Webhook"
    signature = base64.b64encode(key.sign(timestamp.encode() + form, ec.ECDSA(hashes.SHA256()))).decode()
    return {"raw": form, "headers": {f"{prefix}-Signature": signature, f"{prefix}-Timestamp": timestamp}}


def postmark(raw, *, secret=SECRET):
    return {"json": {"TextBody": "x"} | ({"RawEmail": raw.decode()} if raw else {}), "auth": ("any", secret)}


@pytest.mark.parametrize("form", [mailgun, sendgrid, postmark])
def test_each_providers_form_is_stored_once(office, form):
    word = f"through {form.__name__}"
    raw = mail(word, files={"large": bytes(2**20)})
    for request in [form(raw)] * 2 + [form(raw)]:
        assert office.hook(**request).status_code == 200
    assert [each["sender"] for each in office.triggers(word)] == ["member-1"]


def test_a_wrong_missing_or_stale_credential_stores_nothing(office):
    raw = mail("never stored")
    assert office.hook(**mailgun(mail(Precedence="bulk"), token="used")).status_code == 200
    requests = [
        {"raw": raw, "headers": {}},
        {"raw": b"{", "headers": {"Authorization": "Basic !"}},
        {"raw": raw, "headers": {"Authorization": "Bearer wrong"}},
        postmark(raw, secret="wrong"),
        mailgun(raw, key="wrong"),
        mailgun(raw, age=3600),
        mailgun(raw, token="used"),
        sendgrid(raw, key=ec.generate_private_key(ec.SECP256R1())),
        sendgrid(raw, age=3600),
        sendgrid(raw) | {"raw": raw},
    ]
    assert [office.hook(**request).status_code for request in requests] == [401] * len(requests)
    assert not office.triggers("never stored")


def test_a_form_is_parsed_only_once_its_signature_is_found_good(office, monkeypatch):
    request = mailgun(mail("in parts", Subject="token=a timestamp=1 signature=b"))
    parts = {name: (None, value) for name, value in request["data"].items()}
    assert office.hook(path=request["path"], files=parts).status_code == 200
    monkeypatch.setattr(hook_forms, "read", lambda payload: pytest.fail("a stranger's form was parsed"))
    settings = Settings.model_validate({"email": {"address": AGENT, "mailgun_signing_key": MAILGUN}})
    channel = email_channel.open_channel(Hub("email", settings, None, None))
    with pytest.raises(UnverifiedError):
        asyncio.run(channel.receive(Hook({}, urlencode(mailgun(b"x", key="wrong")["data"]).encode())))


def test_a_form_without_raw_mime_names_the_option(office):
    forms = {
        "end in mime": mailgun(None),
        "POST the raw": sendgrid(b"x", field="headers"),
        "Include raw": postmark(None),
    }
    for option, request in forms.items():
        response = office.hook(**request)
        assert (response.status_code, option in response.json()["detail"]) == (400, True)


def test_a_mail_that_the_server_cannot_hand_over_blocks_no_other(office):
    folder = office.dovecot.folder / "nightdesk" / ".Requests"
    broken = folder / "tmp" / "1.broken"
    broken.write_bytes(mail("unreachable"))
    broken.chmod(0)
    broken.rename(folder / "new" / broken.name)
    eventually(lambda: "FETCH failed" in office.service.log)
    office.put(mail("behind the broken one"))
    office.answer("behind the broken one")
    assert office.heard("failed 3 times")["reason"] == "unreadable"


@pytest.mark.long
def test_mail_of_a_downtime_and_a_renumbered_folder_is_read_once(office):
    office.put(seen := mail("before the downtime"))
    office.answer("before the downtime")
    office.service.quiet()
    office.service.stop()
    office.put(mail("during the downtime"))
    office.service.start()
    office.answer("during the downtime")

    with office.dovecot.client() as client:
        client.create_folder("Restored")
        client.append("Restored", mail("from the archive"), msg_time=datetime.now(UTC) - timedelta(hours=1))
        client.append("Restored", seen)
        client.append("Restored", mail("during the move"))
        client.rename_folder("Requests", "Old")
        eventually(lambda: "Requests" in (office.problem() or ""))  # a poll that is cut short fails in other words
        client.rename_folder("Restored", "Requests")
    office.answer("during the move")
    office.catch_up()
    words = ("from the archive", "before the downtime", "during the downtime", "during the move")
    assert [len(office.triggers(word)) for word in words] == [0, 1, 1, 1]
    eventually(lambda: not office.problem())


def channel(**email):
    return open_channel(Hub("email", Settings(email={"address": AGENT} | email), None, None))


def test_check_logs_in_to_both_servers_and_says_what_is_wrong(office, monkeypatch):
    def check(imap=None, smtp=None):
        usual = {"host": "127.0.0.1", "security": "starttls", "password": PASSWORD}
        sides = {"imap": usual | {"port": office.dovecot.port} | (imap or {})}
        return asyncio.run(channel(**sides, smtp=usual | {"port": office.smtp.port} | (smtp or {})).check())

    for imap in (None, {"security": "none"}):  # the second gets as far as SMTP
        with pytest.raises(ChannelError, match=f"{'SMTP' if imap else 'IMAP'} server.*CERTIFICATE_VERIFY_FAILED"):
            check(imap)
    monkeypatch.setenv("SSL_CERT_FILE", str(office.pem))
    assert check() == AGENT
    for side, given, reason in [
        ("imap", {"password": "wrong"}, r"\[AUTHENTICATIONFAILED\] Authentication failed.$"),
        ("imap", {"password": "wröng"}, r"\[AUTHENTICATIONFAILED\]"),
        ("imap", {"user": BARRED}, ".*IMAP-is-turned-off$"),
        ("smtp", {"password": "wröng"}, "535 5.7.8 Authentication credentials invalid"),
    ]:
        with pytest.raises(ChannelError, match=rf"{side.upper()} server 127.0.0.1 refused the login of \S+: {reason}"):
            check(**{side: given})


@pytest.mark.parametrize(("password", "reason"), [("wrong", "535 5.7.8"), (None, "530 5.7.0")])
def test_an_answer_waits_for_a_login_that_works(office, monkeypatch, password, reason):
    monkeypatch.setenv("SSL_CERT_FILE", str(office.pem))
    server = MailServer(host="127.0.0.1", port=office.smtp.port, security="starttls", password=password)
    address = {"to": MEMBER, "subject": "A request", "references": []}
    message = SimpleNamespace(id="m1", address=address, text="Done", files=())
    with pytest.raises(CredentialsError, match=f"{reason}.*email.smtp"):
        asyncio.run(Writer(server, AGENT).send(message, "store"))


def test_wrong_settings_are_named():
    assert channel() is None
    for settings, cause in [
        ({"address": None}, "Set email.address"),
        ({"address": f"Nightdesk <{AGENT}>"}, "not a plain address"),
        ({"sendgrid_public_key": "abc"}, "sendgrid_public_key must be"),
    ]:
        with pytest.raises(UserError, match=cause):
            channel(webhook_secret=SECRET, **settings)
    for home, cause in [(AGENT, "other than the agent's own"), (HOME, r"set \[email.smtp\]")]:
        with pytest.raises(UserError, match=cause):
            channel(webhook_secret=SECRET).address_of(home)
