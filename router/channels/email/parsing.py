"""Turns a mail into a trigger."""

import hashlib
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nightdesk.router.channels.base import UnreadableError
from nightdesk.router.channels.email import mime, origin, quotes, sender_proof
from nightdesk.router.channels.email.mime import ADDRESS, Mail
from nightdesk.router.intake.commands import COMMAND
from nightdesk.router.intake.incoming import MAX_FILES_BYTES, Attachment, Incoming
from nightdesk.shared.base.spaces import private_space, public_space
from nightdesk.shared.base.text import headline
from nightdesk.shared.settings.channels import OPEN, Email, Policy

log = logging.getLogger(__name__)

SOURCE = "email"
WHOLE_TEXT = "whole-mail.txt"
_REFERENCES = 20


@dataclass(frozen=True)
class Mailbox:
    """The agent's mailbox, which identifies senders. Without one, as in `nightdesk parse`, every sender is a member."""

    settings: Email
    person: Callable[[str], str | None]
    sendgrid_dkim: str | None = None  # what SendGrid says of the one mail that it is handing over

    def is_own(self, address: str) -> bool:
        own = {each.lower() for each in (self.settings.address, *self.settings.aliases) if each}
        return bool(own & {address.lower(), untagged(address.lower())})

    def identify(self, mail: Mail, address: str) -> tuple[str, bool]:
        """Return the sender's name in Nightdesk, and whether they are a member."""
        # A signature stays valid when whoever got the mail sends it on, so the signed headers must name us.
        meant = any(self.is_own(recipient) for _, recipient in mail.addresses("to", "cc"))
        if not (meant and sender_proof.is_proven(mail, address, self.settings.authserv_id, self.sendgrid_dkim)):
            return f"unverified:{address}", False
        person = self.person(address)
        return person or f"{SOURCE}:{address}", person is not None

    def claimed(self, mail: Mail) -> str | None:
        """Return the member's address that the mail's `From` names, proven or not, or None."""
        written = [address.lower() for _, address in mail.addresses("from")]
        return next(filter(self.person, [*written, *map(untagged, written)]), None)


def trigger(raw: bytes, mailbox: Mailbox | None, *, transcoded: bool = False) -> Incoming:
    """Return the mail's trigger. This never raises: an unreadable mail becomes a dropped trigger that says why."""
    try:
        return _trigger(mime.read(raw, transcoded=transcoded), mailbox)
    except UnreadableError as error:
        cause = str(error)
    except Exception as error:  # the parsers raise all kinds for broken input, and one mail must block no other
        cause = f"its MIME is broken ({type(error).__name__})"
    return unreadable(hashlib.sha256(raw).hexdigest()[:32], cause, raw)


def unreadable(key: str, cause: str, raw: bytes = b"") -> Incoming:
    """Return a dropped trigger for an unreadable mail. The mail may be a member's, so only the operator sees it."""
    log.warning("email: a mail could not be read: %s", cause)
    return Incoming(
        source=SOURCE,
        space=private_space(SOURCE, "unreadable"),
        thread="unreadable",
        sender="unverified:unknown",
        role="bot",
        text=f"A mail could not be read: {cause}.",
        original=raw[:MAX_FILES_BYTES].decode(errors="replace") or None,
        addressed=False,
        key=f"unreadable/{key}",
        drop="unreadable",
    )


def _trigger(mail: Mail, mailbox: Mailbox | None) -> Incoming:
    name, written = mail.author
    address = written.lower()
    automatic = origin.automatic(mail, address)
    if not automatic and not ADDRESS.fullmatch(address):
        raise UnreadableError("its From header holds no address" if "from" in mail.headers else "it has no From header")
    sender, member = mailbox.identify(mail, address) if mailbox else (f"{SOURCE}:{address}", True)
    sender = sender if len(sender) <= 150 and ADDRESS.fullmatch(address) else f"unverified:{_digest(sender)}"
    ref = next(iter(mail.ids("message-id")), None)
    chain = list(dict.fromkeys([*mail.ids("references"), *mail.ids("in-reply-to")[:1]]))
    chain = [*chain[:1], *chain[1:][-_REFERENCES:]]
    whole = "\n\n".join(filter(None, [mail.subject and f"Subject: {mail.subject}", mail.text]))
    # A sender chooses the Message-ID, and some repeat it or give none. Headers added on the way don't count.
    attached = (hashlib.sha256(each.content.replace(b"\r", b"")).hexdigest() for each in mail.files)
    key = _digest(sender, ref or "", mail.header("date"), whole, *attached)
    text, files = _contents(mail, chain)
    found = Incoming(
        source=SOURCE,
        space=f"private:{sender}" if member else public_space(SOURCE, sender.removeprefix(f"{SOURCE}:")),
        thread=_thread(mail.subject, chain[0] if chain else ref or key),
        sender=sender,
        role="member" if member else "outsider",
        name=headline(name) if name and member else None,  # anyone can write a member's name there
        text=text,
        original=None if text.startswith(whole) else whole,
        files=files,
        addressed=True,
        key=key,
        policy=Policy(**mailbox.settings.model_dump(include=set(Policy.model_fields))) if mailbox else OPEN,
        address={"to": written, "subject": headline(mail.subject, 500), "references": [*chain, *filter(None, [ref])]},
        ref=ref,
        parents=chain[::-1],
        unheard=None if member else "show",
    )
    if mailbox and not member and (claimed := mailbox.claimed(mail)):
        # It may be theirs, so only they see it. It may be forged, so it joins none of their threads, and names none.
        # Their space's notices may be mailed to its thread, which must therefore have their own address.
        space, reply = f"private:{mailbox.person(claimed)}", {**(found.address or {}), "to": claimed}
        found = replace(found, space=space, thread=f"unverified-{key[:8]}", address=reply, ref=None, parents=())
        found = replace(found, drop=automatic)  # so that no operator's rule keeps it as a bot's
    if origin.is_ours(ref or "") or (mailbox and mailbox.is_own(address)):
        automatic = "echo"
    if not automatic:
        return found if text else replace(found, drop="empty", unheard=None)
    # With no address, it is not answered even if an operator's rule keeps it.
    noise = replace(found, role="bot", addressed=False, address=None, unheard=None)
    return replace(noise, drop="bulk") if automatic == "bulk" else replace(noise, kind=automatic)


def _contents(mail: Mail, chain: Sequence[str]) -> tuple[str, list[Attachment]]:
    """Return the text for the prompt, and the files for the Worker."""
    body = quotes.trimmed(mail.text, mail.subject, has_parent=bool(chain))
    if command := COMMAND.fullmatch(quotes.own_words(body) or ("" if body else mail.subject)):
        return command[0].strip(), []
    offered, files, notes, room = list(mail.files), [], list(mail.notes), MAX_FILES_BYTES
    # History may hold what we never saw, or answers that nothing marks. A plain quote of our own mail holds neither.
    if body != mail.text and not (chain and origin.is_ours(chain[-1]) and "\n>" in mail.text[len(body) :]):
        offered.insert(0, Attachment(WHOLE_TEXT, f"{mail.text}\n".encode()))
    for each in offered:
        if len(each.content) <= room:
            files.append(each)
            room -= len(each.content)
        else:
            notes.append(f"{each.name} was left out: a mail's files may have {MAX_FILES_BYTES // 2**20} MiB in all")
    text = "\n\n".join(filter(None, [mail.subject and f"Subject: {mail.subject}", body, *map("[{}]".format, notes)]))
    return text or ("[No text]" if files else ""), files


def _thread(subject: str, root: str) -> str:
    words = "-".join(re.findall(r"\w+", quotes.topic(subject).lower()))[:40].rstrip("-")
    return f"{words or 'mail'}-{_digest(root)[:8]}"


def untagged(address: str) -> str:
    return re.sub(r"\+[^@]*", "", address)


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]
