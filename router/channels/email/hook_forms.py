"""The forms in which a mail reaches the webhook, and the providers' signatures."""

import base64
import codecs
import hmac
import itertools
import json
import re
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from python_multipart import FormParser
from python_multipart.multipart import Field

from nightdesk.router.channels.base import Hook, UnreadableError, UnverifiedError
from nightdesk.shared.base.errors import UserError

MAX_BYTES = 100 * 2**20  # Postmark takes 35 MB of files, and may send them twice, in base64
FRESH_SECONDS = 15 * 60
SENDGRID_SIGNATURE = "x-twilio-email-event-webhook-signature"
SENDGRID_TIMESTAMP = "x-twilio-email-event-webhook-timestamp"

_NO_RETURN_PATH = b"Return-Path: <>\r\n"


@dataclass(frozen=True)
class Form:
    fields: Mapping[str, bytes] = field(repr=False)
    transcoded: bool = False  # JSON holds characters, so the mail's own 8-bit bytes are gone

    def mime(self) -> bytes:
        fields = self.fields
        raw = fields.get("body-mime") or fields.get("email") or fields.get("RawEmail")
        if raw:
            # Mailgun and SendGrid give the envelope's sender apart, and an empty one marks a bounce.
            bounce = fields.get("sender") == b"" or re.search(rb'"from":\s*""', fields.get("envelope", b""))
            return _NO_RETURN_PATH + raw if bounce else raw
        if "TextBody" in fields or "MessageID" in fields:
            remedy = 'in Postmark, turn on "Include raw email content in JSON payload"'
        elif "body-plain" in fields or "message-headers" in fields:
            remedy = "in Mailgun, let the route forward to /hooks/email/mime, since the URL must end in mime"
        elif "headers" in fields or "envelope" in fields:
            remedy = 'in SendGrid, turn on "POST the raw, full MIME message"'
        else:
            remedy = "send the mail itself, or Mailgun's body-mime, SendGrid's email or Postmark's RawEmail"
        raise UnreadableError(f"This form holds no raw MIME: {remedy}")


def read(payload: bytes) -> Form:
    """Parse a webhook's body. Its first bytes show its format, so that a saved payload needs no headers."""
    payload = payload.removeprefix(codecs.BOM_UTF8).lstrip()
    try:
        if payload.startswith(b"{"):
            strings = {name: value for name, value in json.loads(payload).items() if isinstance(value, str)}
            return Form({name: value.encode(errors="replace") for name, value in strings.items()}, transcoded=True)
        if payload.startswith(b"--"):
            return Form(_multipart(payload))
        if re.match(rb"[\w%.+-]{1,200}=", payload):
            if payload.count(b"&") >= 999:
                raise ValueError("it has too many fields")
            pairs = (pair.partition(b"=") for pair in payload.split(b"&") if pair)
            return Form({_unquoted(name).decode("latin-1"): _unquoted(value) for name, _, value in pairs})
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"This form can't be read: {error}") from error
    if not re.match(rb"From |[!-9;-~]{1,200}:", payload):
        raise UnreadableError("This is not a mail: raw MIME starts with a header, such as From:, in ASCII or UTF-8")
    return Form({"email": payload})


def _unquoted(text: bytes) -> bytes:
    """Percent-decode the text in pieces, since urllib takes some 200 bytes of memory for each escape."""
    pieces = re.finditer(rb"(?s).{1,65536}[^%]*", text.replace(b"+", b" "))
    return b"".join(unquote_to_bytes(piece[0]) for piece in pieces)


def _multipart(payload: bytes) -> dict[str, bytes]:
    # The parser takes only CRLF, and a saved form may have any line ends. They mean nothing in mail that came by SMTP.
    payload = payload.replace(b"\r\n", b"\n").replace(b"\r", b"\n").replace(b"\n", b"\r\n")
    first = payload[:200].partition(b"\n")[0]
    fields: dict[str, bytes] = {}
    ended, names = [], []

    def keep(found: Field) -> None:
        names.append((found.field_name or b"").decode("latin-1"))
        fields[names[-1]] = found.value or b""

    limits = {"MAX_FIELD_SIZE": MAX_BYTES, "MAX_MEMORY_FILE_SIZE": MAX_BYTES}
    FormParser("multipart/form-data", keep, None, lambda: ended.append(True), first[2:].strip(), config=limits).write(
        payload
    )
    if not ended:
        raise ValueError("it ends before its last boundary")
    # SendGrid's boundary is always the same, so a mail that holds it could add fields, or hide the true ones.
    added = len(names) > len(fields) or "body-mime" in fields
    if ("dkim" in fields and added) or payload.count(b"\n" + first.strip() + b"--") > 1:
        fields["dkim"] = b""
    return fields


def screen_mailgun(payload: bytes, key: str | None) -> None:
    """Raise `UnverifiedError` unless the raw form holds a good signature. Parsing first would take much memory."""

    def values(name: bytes) -> list[bytes]:
        """Return a few candidates for a field from each end, as the mail's own text may look like a field."""
        found = (
            match[1] for match in re.finditer(name + rb'(?:=|"\s+(?:Content-.{,99}\s+){,3})([\w-]{1,200})', payload)
        )
        return [*itertools.islice(found, 8), *deque(found, 8)]

    timestamps, tokens, signatures = map(values, (b"timestamp", b"token", b"signature"))
    for timestamp, token in itertools.product(timestamps, tokens) if key else ():
        right = hmac.new((key or "").encode(), timestamp + token, "sha256").hexdigest().encode()
        if any(hmac.compare_digest(right, signature) for signature in signatures):
            return _check_fresh(timestamp)
    raise UnverifiedError("the webhook's secret or signature is wrong or missing")


def verify_mailgun(form: Form, key: str) -> None:
    timestamp, token, signature = (form.fields.get(name, b"") for name in ("timestamp", "token", "signature"))
    if not hmac.compare_digest(hmac.new(key.encode(), timestamp + token, "sha256").hexdigest().encode(), signature):
        raise UnverifiedError("the Mailgun signature is wrong or missing")
    _check_fresh(timestamp)


def sendgrid_key(text: str) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_der_public_key(base64.b64decode(text))
    except ValueError:
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise UserError("email.sendgrid_public_key must be the public_key of SendGrid's security policy, in base64")
    return key


def verify_sendgrid(hook: Hook, key: ec.EllipticCurvePublicKey) -> None:
    timestamp = hook.headers.get(SENDGRID_TIMESTAMP, "").encode()
    try:
        key.verify(base64.b64decode(hook.headers[SENDGRID_SIGNATURE]), timestamp + hook.body, ec.ECDSA(hashes.SHA256()))
    except (InvalidSignature, ValueError):
        raise UnverifiedError("the SendGrid signature is wrong") from None
    _check_fresh(timestamp)


def _check_fresh(timestamp: bytes) -> None:
    if not re.fullmatch(rb"\d{1,12}", timestamp) or abs(time.time() - int(timestamp)) > FRESH_SECONDS:
        raise UnverifiedError("the signature's timestamp is stale")
