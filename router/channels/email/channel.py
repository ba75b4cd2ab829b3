"""The email channel. Mail comes in by IMAP or webhook, and goes out by SMTP."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Mapping
from dataclasses import replace

from nightdesk.router.channels import base
from nightdesk.router.channels.base import Channel, ChannelError, Hook, UnreadableError, UnverifiedError
from nightdesk.router.channels.email import hook_forms, parsing, sender_proof, smtp
from nightdesk.router.channels.email.imap import Reader
from nightdesk.router.channels.email.mime import ADDRESS
from nightdesk.router.channels.hub import Hub
from nightdesk.router.channels.payloads import has_secret
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.domain.team.places import Place


def parse(payload: bytes, event: str | None = None) -> list[Incoming]:
    form = hook_forms.read(payload)
    return [parsing.trigger(form.mime(), None, transcoded=form.transcoded)]


def open_channel(hub: Hub) -> Channel | None:
    settings = hub.settings.email
    hooks = settings.webhook_secret or settings.mailgun_signing_key or settings.sendgrid_public_key
    if not (hooks or settings.imap or settings.smtp):
        return None
    if not settings.address:
        raise UserError("Set email.address to the agent's own mail address")
    for address in (settings.address, *settings.aliases):
        if not ADDRESS.fullmatch(address):
            raise UserError(f"email: {address!r} is not a plain address, such as nightdesk@example.com")
    if bool(settings.oauth) != any(server.oauth for server in (settings.imap, settings.smtp) if server):
        raise UserError("[email.oauth] goes with `imap.oauth = true` or `smtp.oauth = true`, and they with it")
    return Email(hub, settings.address)


class Email(Channel):
    max_hook_bytes = hook_forms.MAX_BYTES

    def __init__(self, hub: Hub, address: str) -> None:
        settings, imap = hub.settings.email, hub.settings.email.imap
        self._hub, self._address = hub, address
        self._mailbox = parsing.Mailbox(settings, hub.person)
        self._reader = Reader(hub, imap, imap.user or address, self._mailbox) if imap else None
        self._writer = smtp.Writer(settings.smtp, address, hub.logins) if settings.smtp else None
        self._naming = asyncio.Lock()
        self._secret, self._mailgun = settings.webhook_secret, settings.mailgun_signing_key
        self._sendgrid = hook_forms.sendgrid_key(key) if (key := settings.sendgrid_public_key) else None
        self.takes_hooks = bool(self._secret or self._mailgun or self._sendgrid)

    def screen(self, headers: Mapping[str, str]) -> None:
        signed = self._mailgun or (self._sendgrid and hook_forms.SENDGRID_SIGNATURE in headers)
        if not (signed or has_secret(headers, self._secret)):
            raise UnverifiedError("the webhook's secret or signature is wrong or missing")

    async def receive(self, hook: Hook) -> None:
        """Store a mail. One valid credential is enough, but a signature for which a key is set must be right."""
        self.screen(hook.headers)
        verified = has_secret(hook.headers, self._secret)
        from_sendgrid = verified and sender_proof.provider(self._mailbox.settings.authserv_id) == "sendgrid"
        if self._sendgrid and hook_forms.SENDGRID_SIGNATURE in hook.headers:
            await asyncio.to_thread(hook_forms.verify_sendgrid, hook, self._sendgrid)
            verified = from_sendgrid = True
        if not verified:
            key = self._mailgun.get_secret_value() if self._mailgun else None
            await asyncio.to_thread(hook_forms.screen_mailgun, hook.body, key)
        try:
            form = await asyncio.to_thread(hook_forms.read, hook.body)
        except UnreadableError:
            if verified:
                raise
            raise UnverifiedError("the webhook's secret or signature is wrong or missing") from None
        cursors = None
        if self._mailgun and (not verified or "signature" in form.fields):
            hook_forms.verify_mailgun(form, self._mailgun.get_secret_value())
            cursors = await self._spend_token(form)
        mailbox = self._mailbox
        if "dkim" in form.fields:  # SendGrid's form, in which any results among the headers are the sender's
            said = form.fields["dkim"].decode(errors="replace") if from_sendgrid else ""
            mailbox = replace(mailbox, sendgrid_dkim=said)
        incoming = await asyncio.to_thread(parsing.trigger, form.mime(), mailbox, transcoded=form.transcoded)
        await self._hub.accept(incoming, cursors=cursors)

    async def _spend_token(self, form: hook_forms.Form) -> dict[str, object]:
        """Return cursors that tie Mailgun's token to this mail. Mailgun signs only the token, so reuse is refused."""
        name = f"mailgun/{hashlib.sha256(form.fields.get('token', b'')).hexdigest()[:32]}"
        mail, now = hashlib.sha256(form.mime()).hexdigest(), time.time()
        spent = {key: value for key, value in (await self._hub.cursors()).items() if key.startswith("mailgun/")}
        if name in spent and spent[name]["mail"] != mail:
            raise UnverifiedError("this Mailgun signature came with another mail")
        stale: dict[str, object] = {key: None for key, value in spent.items() if value["until"] < now}
        return stale | {name: {"mail": mail, "until": now + 2 * hook_forms.FRESH_SECONDS}}

    async def listen(self) -> None:
        if self._reader:
            await self._reader.listen()

    def address_of(self, place: str) -> base.Address:
        if not ADDRESS.fullmatch(place) or self._mailbox.is_own(place):
            raise UserError("home must be email: and an address other than the agent's own")
        if not self._writer:
            raise UserError("home is a mail address, so set [email.smtp]")
        root = smtp.message_id(self._address, "home", place)  # so that mail programs show one thread
        return {"to": place, "subject": "Nightdesk", "references": [root], "home": True}

    async def direct(self, account: str) -> Place:
        if not self._writer:
            raise ChannelError("no mail can be sent until [email.smtp] is set", permanent=True)
        if not (person := self._hub.person(account)):
            raise ChannelError("their mail address is not under [people]", permanent=True)
        address: dict[str, object] = {"to": account, "subject": None, "references": []}
        return Place(source=parsing.SOURCE, space=f"private:{person}", label=account, address=address)

    async def deliver(self, message: base.Outgoing) -> None:
        if not self._writer:
            raise ChannelError("no mail can be sent until [email.smtp] is set", permanent=True)
        if not message.parts_sent:
            await self._writer.send(message, await self._store_id())

    async def _store_id(self) -> str:
        """Return this store's random id, made at first use, which keeps Message-IDs unique.

        A new store counts its messages from the start again, and mail programs hide a repeated Message-ID.
        """
        async with self._naming:
            if not (known := (await self._hub.cursors()).get("store")):
                await self._hub.accept(cursors={"store": (known := secrets.token_hex(16))})
            return str(known)

    async def check(self) -> str:
        settings = self._hub.settings.email
        for server, part in ((settings.imap, self._reader), (settings.smtp, self._writer)):
            if server and part and not server.oauth:  # only a router has the tokens
                await part.check()
        return self._address
