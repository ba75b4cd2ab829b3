"""Real Dovecot and a real SMTP server on loopback, both with TLS, and mail to put through them."""

import grp
import ipaddress
import os
import pwd
import re
import secrets
import shutil
import socket
import ssl
import subprocess
import tempfile
from datetime import UTC, datetime, timedelta
from email import message_from_bytes, policy
from email.message import EmailMessage
from pathlib import Path

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import SMTP, AuthResult
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from imapclient import IMAPClient

from tests.support.programs import free_port, missing
from tests.support.service import eventually

AGENT, MEMBER, SERVER = "nightdesk@example.com", "member-1@example.com", "mx.example.com"
BARRED = "barred@example.com"  # has the right password, and may not log in
PASSWORD = "mail-password-for-tests"


def mail(text="Hello", *, sender=MEMBER, subject="A request", proven=True, files=None, **headers):
    """Raw MIME, as the receiving server hands it on. `In_Reply_To` is In-Reply-To, and None leaves a header out."""
    message = EmailMessage(policy.SMTP.clone(max_line_length=998))
    results = f"{SERVER}; dmarc={'pass' if proven else 'fail'} header.from={sender.rpartition('@')[2].rstrip('>')}"
    usual = {"Authentication_Results": results, "From": sender, "To": AGENT, "Subject": subject}
    for name, value in (usual | {"Message_ID": f"<{secrets.token_hex(8)}@example.com>"} | headers).items():
        if value is not None:
            message[name.replace("_", "-")] = value
    message.set_content(text)
    for name, content in (files or {}).items():
        message.add_attachment(content, "application", "octet-stream", filename=name)
    return message.as_bytes()


def certificate(folder):
    """One file with a key and a self-signed certificate for 127.0.0.1. Clients trust it through SSL_CERT_FILE."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=mail for tests")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    signed, pem = builder.add_extension(loopback, False).sign(key, hashes.SHA256()), serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "mail.pem").write_bytes(private + signed.public_bytes(pem))
    return folder / "mail.pem"


_DOVECOT = """
base_dir = {folder}/run
state_dir = {folder}/run
log_path = {folder}/log
protocols = imap
listen = 127.0.0.1
ssl_cert = <{pem}
ssl_key = <{pem}
auth_failure_delay = 0
default_login_user = {user}
default_internal_user = {user}
default_internal_group = {group}
first_valid_uid = 1
mail_location = maildir:{folder}/%n
passdb {{
  driver = passwd-file
  args = {folder}/barred
}}
passdb {{
  driver = static
  args = password={password}
}}
userdb {{
  driver = static
  args = uid={user} gid={group} home={folder}/%n
}}
service anvil {{
  chroot =
  unix_listener anvil-auth-penalty {{
    mode = 0
  }}
}}
service imap-login {{
  chroot =
  inet_listener imap {{
    port = {port}
  }}
  inet_listener imaps {{
    port = {tls_port}
  }}
}}
"""


_XOAUTH2 = """
auth_mechanisms = plain xoauth2
passdb {{
  driver = oauth2
  mechanisms = xoauth2
  args = {folder}/oauth2
}}
submission_relay_host = 127.0.0.1
submission_relay_port = {relay}
submission_relay_user = relay
submission_relay_password = {password}
submission_relay_ssl = starttls
submission_relay_ssl_verify = no
service submission-login {{
  chroot =
  inet_listener submission {{
    port = {smtp_port}
  }}
}}
"""


class Dovecot:
    """Every user has the same password, and a mailbox of their own.

    With `tokeninfo`, it also takes the OAuth tokens which that address vouches for, and sends mail through `relay`.
    """

    def __init__(self, pem, tokeninfo=None, relay=None):
        self._program = shutil.which("dovecot", path=f"{os.environ['PATH']}:/usr/sbin")
        if not self._program:
            missing("Dovecot is not installed: apt install dovecot-imapd")
        if not subprocess.check_output([self._program, "--version"]).startswith(b"2.3."):
            missing("These tests configure Dovecot 2.3, and another version is installed")
        user = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())  # it refuses root
        self.folder = Path(tempfile.mkdtemp(prefix="nightdesk-dovecot-"))
        os.chown(self.folder, user.pw_uid, user.pw_gid)
        self.port, self.tls_port = free_port(), free_port()
        names = {"user": user.pw_name, "group": grp.getgrgid(user.pw_gid).gr_name, "password": PASSWORD, "pem": pem}
        conf = _DOVECOT.format(**vars(self), **names)
        if tokeninfo:
            if not any(Path(f"/usr/{lib}/dovecot/submission").exists() for lib in ("lib", "libexec")):
                missing("Dovecot can't send mail: apt install dovecot-submissiond")
            self.smtp_port = free_port()
            conf = conf.replace("protocols = imap", "protocols = imap submission")
            conf = _XOAUTH2.format(**vars(self), **names, relay=relay.port) + conf
            checks = "username_attribute = email\nactive_attribute = active\nactive_value = true\n"
            (self.folder / "oauth2").write_text(f"tokeninfo_url = {tokeninfo}?access_token=\n{checks}")
        (self.folder / "conf").write_text(conf)
        (self.folder / "barred").write_text(f"{BARRED}:{{PLAIN}}{PASSWORD}::::::nologin=y reason=IMAP-is-turned-off\n")
        self.start()

    def start(self):
        self.process = subprocess.Popen([self._program, "-F", "-c", self.folder / "conf"])
        eventually(self._answers)

    def stop(self):
        self.process.terminate()
        self.process.wait(30)

    def remove(self):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def client(self, user=AGENT):
        client = IMAPClient("127.0.0.1", self.port, ssl=False, timeout=30)
        client.login(user, PASSWORD)
        return client

    def put(self, *mails, user=AGENT, folder="INBOX", arrived=None):
        with self.client(user) as client:
            for raw in mails:
                client.append(folder, raw, msg_time=arrived)

    def _answers(self):
        assert self.process.poll() is None, "Dovecot did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class _Session(SMTP):
    async def smtp_MAIL(self, arg):  # noqa: N802
        """A server that offers AUTH has to take that parameter too, which Dovecot sends and aiosmtpd refuses."""
        await super().smtp_MAIL(arg and re.sub(r" AUTH=\S+", "", arg))


class _Controller(Controller):
    def factory(self):
        return _Session(self.handler, **self.SMTP_kwargs)


class Smtp:
    """Demands STARTTLS and a login, and refuses lines over 1,000 octets and mail over 1 MB."""

    def __init__(self, pem):
        self.port, self.taken = free_port(), []
        self.refusals = {}  # by recipient: the replies to give to the next DATA commands
        self.refused = []
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(pem)
        guards = {"require_starttls": True, "auth_required": True, "data_size_limit": 10**6, "ready_timeout": 60}
        self._server = _Controller(
            self,
            "127.0.0.1",
            self.port,
            server_hostname=SERVER,
            tls_context=context,
            authenticator=self._check,
            **guards,
        )
        self._server.start()

    def stop(self):
        self._server.stop()

    def _check(self, server, session, envelope, mechanism, given):
        return AuthResult(success=given.password == PASSWORD.encode(), handled=False)

    async def handle_DATA(self, server, session, envelope):  # noqa: N802
        message = message_from_bytes(envelope.content, policy=policy.default)
        message.recipients, message.raw = envelope.rcpt_tos, envelope.content
        if replies := self.refusals.get(envelope.rcpt_tos[0]):
            self.refused.append(message)
            return replies.pop(0)
        self.taken.append(message)
        return "250 OK"

    def to(self, address):
        return [message for message in self.taken if address in message.recipients]


def body(message):
    return message.get_body().get_content().replace("\r\n", "\n").rstrip("\n")
