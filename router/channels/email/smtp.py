"""Writes an answer as a mail, and hands it to the SMTP server."""

import asyncio
import hashlib
import mimetypes
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from email import policy
from email.message import EmailMessage
from email.utils import formatdate

import aiosmtplib

from nightdesk.router.access.oauth.logins import Logins
from nightdesk.router.channels.base import ChannelError, CredentialsError, Outgoing
from nightdesk.router.channels.email import login
from nightdesk.router.channels.email.mime import ADDRESS
from nightdesk.router.channels.email.quotes import REPLY_PREFIX
from nightdesk.shared.base.text import clean, headline
from nightdesk.shared.settings.channels import MailServer

TIMEOUT_SECONDS = 120
_TOO_LARGE = 552
_LOG_IN_FIRST = (530, 534, 535)


def message_id(sender: str, *parts: str) -> str:
    digest = hashlib.sha256(clean("\n".join(parts)).encode()).hexdigest()[:32]
    return f"<nightdesk.{digest}@{sender.rpartition('@')[2].encode('idna').decode()}>"


class Writer:
    def __init__(self, settings: MailServer, sender: str, logins: Logins | None = None) -> None:
        self._settings, self._sender, self._logins = settings, sender, logins

    async def check(self) -> None:
        async with self._connected():
            pass

    async def send(self, message: Outgoing, store_id: str) -> None:
        """Mail the message to its thread's address. A repeat has the same Message-ID, so programs show it once."""
        if not ADDRESS.fullmatch(to := message.address["to"]):
            raise ChannelError(f"{to!r} is not a mail address", permanent=True)
        ref = message_id(self._sender, store_id, message.id)
        try:
            await self._hand_over(message, ref)
        except _TooLargeError:
            names = ", ".join(each.name for each in message.files)
            text = f"{message.text}\n\n[Too large for the mail server, and left out: {names}]"
            await self._hand_over(replace(message, text=text, files=()), ref)
        await message.posted(ref)

    async def _hand_over(self, message: Outgoing, ref: str) -> None:
        to = message.address["to"]
        options = [] if (to + self._sender).isascii() else ["SMTPUTF8"]
        raw = await asyncio.to_thread(self._compose, message, ref, utf8=bool(options))
        async with self._connected() as client:
            try:
                await client.sendmail(self._sender, [to], raw, mail_options=options)
            except aiosmtplib.SMTPNotSupported:
                raise ChannelError(f"the SMTP server can't send to {to}: it lacks SMTPUTF8", permanent=True) from None
            except aiosmtplib.SMTPRecipientsRefused as error:
                raise self._refusal(error.recipients[0], message) from None
            except aiosmtplib.SMTPResponseException as error:
                raise self._refusal(error, message) from None

    def _refusal(self, error: aiosmtplib.SMTPResponseException, message: Outgoing) -> Exception:
        if error.code == _TOO_LARGE and message.files:
            return _TooLargeError()
        if error.code in _LOG_IN_FIRST:
            return aiosmtplib.SMTPAuthenticationError(error.code, error.message)
        cause = f"the SMTP server {self._settings.host} refused the mail: {error.code} {headline(error.message, 200)}"
        return ChannelError(cause, permanent=error.code >= 500)

    async def _no_login(self, error: aiosmtplib.SMTPResponseException, secret: str) -> CredentialsError:
        settings = self._settings
        cause = await login.refusal(error.message, settings, secret, self._logins)
        return CredentialsError(
            f"the SMTP server {settings.host} refused the login of {settings.user or self._sender}: "
            f"{error.code} {cause} (see email.smtp.user and .{'oauth' if settings.oauth else 'password'})"
        )

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[aiosmtplib.SMTP]:
        """Connect and log in. A failure to do so is not the mail's fault, so it is never permanent."""
        settings = self._settings
        client = aiosmtplib.SMTP(
            hostname=settings.host,
            port=settings.port,
            use_tls=settings.security == "tls",
            start_tls=settings.security == "starttls",
            timeout=TIMEOUT_SECONDS,
        )
        user, secret = settings.user or self._sender, await login.secret_for(settings, self._logins)
        try:
            await client.connect()
            if settings.oauth:
                await client.ehlo()  # which `login` does by itself
                await client.auth_xoauth2(user, secret)
            elif secret:
                await client.login(user, secret)
            yield client
            with suppress(aiosmtplib.SMTPException, OSError):  # the server has the mail by now
                await client.quit(timeout=5)
        except aiosmtplib.SMTPAuthenticationError as error:
            raise await self._no_login(error, secret) from None
        except (aiosmtplib.SMTPException, OSError) as error:
            raise ChannelError(f"the SMTP server {settings.host} failed: {headline(str(error), 200)}") from None
        finally:
            client.close()

    def _compose(self, message: Outgoing, ref: str, *, utf8: bool) -> bytes:
        address, is_first = message.address, message.address["subject"] is None  # it answers no mail
        unprompted = is_first or address.get("home", False)
        mail = EmailMessage(policy.SMTP.clone(utf8=utf8, cte_type="7bit", refold_source="none"))
        subject = _header_text(headline(message.text, 70) if is_first else address["subject"]) or "Your mail"
        mail["Subject"] = subject if unprompted or REPLY_PREFIX.match(subject) else f"Re: {subject}"
        mail["From"], mail["To"] = f"Nightdesk <{self._sender}>", address["to"]
        mail["Date"] = formatdate(usegmt=True)
        mail["Auto-Submitted"] = "auto-generated" if unprompted else "auto-replied"
        mail["X-Auto-Response-Suppress"] = "All"
        # Set raw, because the library would encode an id that is longer than a line, and so break the thread.
        mail.set_raw("Message-ID", ref)
        if references := address["references"]:
            mail.set_raw("In-Reply-To", references[-1])
            mail.set_raw("References", "\r\n ".join(references))
        mail.set_content(clean(message.text), cte="quoted-printable")
        for each in message.files:
            kind, compression = mimetypes.guess_type(each.name)
            if not kind or compression or kind.startswith(("message/", "multipart/")):  # those two forbid base64
                kind = "application/octet-stream"
            main, _, sub = kind.partition("/")
            mail.add_attachment(each.content, main, sub, filename=_header_text(each.name)[-200:])
        return mail.as_bytes()


class _TooLargeError(Exception):
    """The server refused the mail as too large, and it has files that can be left out."""


def _header_text(text: str) -> str:
    """Return the text as one line. `=?` is broken up, since the library would decode it, perhaps to a line break."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", clean(text)).split()).replace("=?", "= ?")
