"""Parses raw MIME into a `Mail`, with its headers and text decoded and its attachments set apart."""

import mimetypes
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from email import message_from_bytes
from email.message import EmailMessage
from email.policy import EmailPolicy
from email.utils import getaddresses
from functools import cached_property
from itertools import count, pairwise
from typing import Any, cast
from unicodedata import normalize

from nightdesk.router.channels.base import UnreadableError
from nightdesk.router.channels.email.charsets import codecs_for, decode, words
from nightdesk.router.intake.incoming import Attachment

MAX_MAIL_BYTES = 50 * 2**20
MAX_PARTS = 500
ADDRESS = re.compile(r'(?=.{3,254}\Z)(?!.*=\?)[^\x00-\x20\x7f-\xa0\s@<>()\[\],;:\\"\ufffd]+@[\w.-]+')

_MESSAGE_ID = re.compile(r"<[!-;=?-~]{1,900}>")
_TEXTS = ("text/plain", "text/html")
_SIGNATURES = ("application/pkcs7-signature", "application/x-pkcs7-signature", "application/pgp-signature")


@dataclass(frozen=True)
class Mail:
    lines: Sequence[tuple[str, str]]  # each header's lower-case name and value, topmost first; not decoded
    text: str = field(repr=False)
    files: Sequence[Attachment]
    notes: Sequence[str]  # what could not be read

    @cached_property
    def headers(self) -> Mapping[str, Sequence[str]]:
        headers: dict[str, list[str]] = {}
        for name, value in self.lines:
            headers.setdefault(name, []).append(value)
        return headers

    def header(self, name: str) -> str:
        return next(iter(self.headers.get(name, ())), "")

    def addresses(self, *names: str) -> list[tuple[str, str]]:
        """Return each display name and address in the named headers."""
        values = [value for name in names for value in self.headers.get(name, ())[:5]]
        return [(words(name), address) for value in values for name, address in getaddresses([value]) if address]

    def ids(self, name: str) -> list[str]:
        return _MESSAGE_ID.findall(self.header(name))

    @property
    def author(self) -> tuple[str, str]:
        """Return the From name and address. One in angle brackets wins, as a display name can look like one."""
        found = sorted(self.addresses("from"), key=lambda each: f"<{each[1]}>" not in self.header("from"))
        return next(iter(found), ("", ""))

    @cached_property
    def subject(self) -> str:
        return words(self.header("subject"))


class _PlainHeaders(EmailPolicy):
    """Reads headers as bounded lines of text. The library's structured ones take seconds, or raise, on odd input."""

    def header_fetch_parse(self, name: str, value: str) -> str:
        unfolded = re.sub("[\r\n]", "", value[: 2_000 if name.lower().startswith("content-") else 16_000])
        return unfolded.strip().encode(errors="surrogateescape").decode(errors="replace")


def read(raw: bytes, *, transcoded: bool = False) -> Mail:
    """Parse a mail. `transcoded` means that a provider turned its 8-bit text into UTF-8, whatever its headers say."""
    if len(raw) > MAX_MAIL_BYTES:
        raise too_large(len(raw))
    made = count()

    def new_part(policy: _PlainHeaders) -> EmailMessage:
        if next(made) > MAX_PARTS:
            raise UnreadableError(f"it has more than {MAX_PARTS} parts")
        return EmailMessage(policy)

    policy = _PlainHeaders().clone(message_factory=cast(Any, new_part))
    message = cast(EmailMessage, message_from_bytes(raw, policy=policy))
    lines = [(name.lower(), value) for name, value in message.items()]
    body = _Body(transcoded)
    text = body.text_of(message)
    if "\ufffd" in message.get("subject", ""):
        body.notes.append("Some characters of the subject could not be read: it is neither encoded nor UTF-8")
    return Mail(lines, text, body.files, list(dict.fromkeys(body.notes)))


def too_large(size: int) -> UnreadableError:
    return UnreadableError(f"it has {size} bytes, and the limit is {MAX_MAIL_BYTES // 2**20} MiB")


class _Body:
    def __init__(self, transcoded: bool) -> None:
        self._transcoded = transcoded
        self.files: list[Attachment] = []
        self.notes: list[str] = []

    def text_of(self, part: EmailMessage, *, wanted: bool = True) -> str:
        """Return a part's text and collect its files. An alternative that is not `wanted` gives only its files."""
        kind = part.get_content_type()
        if kind in ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime"):
            self.notes.append("The mail is encrypted or wrapped in a signature, and its text could not be read")
        if part.get_content_maintype() == "multipart":
            if part.is_multipart():
                return "\n\n".join(filter(None, self._texts_of(part, wanted=wanted)))
            self.notes.append("The mail's parts could not be told apart, since their boundary is missing")
        elif kind not in _TEXTS or part.get_content_disposition() == "attachment" or part.get_filename():
            if kind not in _SIGNATURES:
                self.files.append(Attachment(self._name(part), self._content(part)))
            return ""
        if not wanted:
            return ""
        text = re.sub("\r\n?", "\n", self._decoded(part))
        if kind == "text/html":
            from nightdesk.router.channels.text.html_text import html_to_text  # large, and many services read no mail

            text = html_to_text(text)
        elif str(part.get_param("format")).lower() == "flowed":
            text = _unflowed(text, delete_space=str(part.get_param("delsp")).lower() == "yes")
        return "\n".join(line.rstrip() for line in text.split("\n")).strip("\n")

    def _texts_of(self, part: EmailMessage, *, wanted: bool) -> Iterator[str]:
        children = cast(list[EmailMessage], part.get_payload())
        alternatives = part.get_content_subtype() == "alternative"
        if alternatives:
            children = sorted(children, key=lambda child: child.get_content_type() != "text/plain")
        for child in children:
            yield (text := self.text_of(child, wanted=wanted))
            wanted = wanted and not (alternatives and text)

    def _decoded(self, part: EmailMessage) -> str:
        content, label = self._content(part), part.get_content_charset("utf-8")
        encoded = part.get("content-transfer-encoding", "").lower() in ("base64", "quoted-printable")
        if self._transcoded and not encoded and not content.isascii():
            label = "utf-8"
        text = decode(content, label)
        if "\ufffd" in text:
            self.notes.append(f"Some characters could not be read as {label[:40]}")
        elif codecs_for(label)[0] == "cp1252" and not content.isascii() and "\ufffd" not in decode(content, "utf-8"):
            self.notes.append(f"Some characters may be garbled: the mail says {label[:40]}, but looks like UTF-8")
        return normalize("NFC", text).replace("\xa0", " ")

    def _content(self, part: EmailMessage) -> bytes:
        if part.is_multipart():  # a mail inside the mail
            inner = cast(list[EmailMessage], part.get_payload())
            return b"".join(each.as_bytes(policy=EmailPolicy(refold_source="none")) for each in inner)
        content = cast(bytes, part.get_payload(decode=True))
        damaged = any("Base64" in type(defect).__name__ for defect in part.defects)
        if damaged and not _is_base64(str(part.get_payload())):
            self.notes.append(f"The encoding of {_file_name(part) or 'a part'} is damaged")
        return content

    def _name(self, part: EmailMessage) -> str:
        given = re.split(r"[/\\]", _file_name(part))[-1].strip()
        return given or f"attachment-{len(self.files) + 1}{mimetypes.guess_extension(part.get_content_type()) or ''}"


def _is_base64(text: str) -> bool:
    """Return whether the text is base64 but for white space, which is harmless though the library reports it."""
    packed = "".join(text.split())
    return len(packed) % 4 == 0 and bool(re.fullmatch("[A-Za-z0-9+/]*={0,2}", packed))


def _file_name(part: EmailMessage) -> str:
    given = part.get_param("filename", header="content-disposition") or part.get_param("name")
    if isinstance(given, tuple) and given[0]:  # RFC 2231: its charset, its language, and a character for each byte
        with suppress(LookupError, ValueError):
            return words(decode(given[2].encode("latin-1"), given[0]))
    return words(part.get_filename() or "")


def _unflowed(text: str, *, delete_space: bool) -> str:
    """Join each line that ends in a space to the next, as RFC 3676 says. Quoted lines are left as they are."""
    pieces = []
    for line, following in pairwise([*text.split("\n"), ""]):
        flows = line.endswith(" ") and line != "-- " and not line.startswith(">") and following[:1] not in ("", ">")
        unstuffed = line.removeprefix(" ")
        pieces.append((unstuffed[:-1] if delete_space else unstuffed) if flows else f"{unstuffed}\n")
    return "".join(pieces)
