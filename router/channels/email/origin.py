"""Tells mail that a person wrote from bounces, automatic replies, bulk mail and our own."""

import re

from nightdesk.router.channels.email.mime import Mail

_OWN_ID = re.compile(r"<nightdesk\.[0-9a-f]{32}@")
_DAEMON = re.compile(r"(mailer-daemon|postmaster)(@|$)")
_NOBODY = re.compile(r"(no|do[-_.]?not)[-_.]?reply([-+][^@]*)?@")
_ABSENCE = re.compile(
    r"(auto(matic|mated)?[ -]?(reply|response)|out of (the )?office( auto ?reply| reply)?|automatische antwort"
    r"|réponse automatique|respuesta automática) ?:",
    re.IGNORECASE,
)
_RESPONDER_HEADERS = ("x-autoreply", "x-autorespond", "x-autoresponder")
_LIST_HEADERS = ("list-id", "list-post", "list-unsubscribe")


def is_ours(message_id: str) -> bool:
    return bool(_OWN_ID.match(message_id))


def automatic(mail: Mail, address: str) -> str | None:
    """Return `bounce`, `auto_reply` or `bulk`, or None if a person wrote the mail. Many lack `Auto-Submitted`."""
    precedence = mail.header("precedence").lower()
    if (
        _DAEMON.match(address)
        or mail.header("content-type").lower().startswith("multipart/report")
        or "x-failed-recipients" in mail.headers
    ):
        return "bounce"
    if (
        not re.match(r"no\b|$", mail.header("auto-submitted").lower())
        or re.search(r"\b(all|oof|autoreply)\b", mail.header("x-auto-response-suppress").lower())
        or any(name in mail.headers for name in _RESPONDER_HEADERS)
        or "vacation" in map(str.lower, mail.headers.get("x-apple-action", ()))  # iCloud files all mail by this header
        or precedence == "auto_reply"
        or _ABSENCE.match(mail.subject)
    ):
        return "auto_reply"
    if mail.header("return-path").replace(" ", "") == "<>":
        return "bounce"
    if precedence in ("bulk", "list", "junk") or any(name in mail.headers for name in _LIST_HEADERS):
        return "bulk"
    return "bulk" if _NOBODY.match(address) else None
