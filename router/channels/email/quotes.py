"""Finds the history that a mail program appends to a reply. In doubt, nothing is history.

The library knows how mail programs introduce a quote in many languages. Its patterns see only a few short lines at a
time, since they backtrack, and the cut is made here, since it would also cut forwards and answers between quotes.
"""

import re
from collections.abc import Sequence

from mailparser_reply.constants import MAIL_LANGUAGES
from mailparser_reply.parser import EmailMessage

_KNOWN = EmailMessage("", languages=list(MAIL_LANGUAGES), keep_hyphen_lists=True)
_LINE = 300  # no introduction is longer
_SEARCHED = 500  # lines, for the start of unmarked history

REPLY_PREFIX = re.compile(r"(re|aw|sv|antw|odp|res|r|回复|答复)(\[\d+\])? ?[:\uff1a] *", re.IGNORECASE)
_FORWARD_PREFIX = re.compile(r"(\[[^]]*\] *)?(fwd?|wg|tr|rv|enc|vb|vs|pd|doorst|i|转发|転送) ?[:\uff1a]", re.IGNORECASE)
_FORWARD_LINE = re.compile(
    r"^\W*(begin )?(forwarded message|weitergeleitete nachricht|message transféré|mensaje reenviado)\W*$", re.IGNORECASE
)
_POINTS_DOWN = re.compile(r"\b(below|in-?line|in (red|blue|green|bold))\b", re.IGNORECASE)
_YEAR = re.compile(r"(?<!\d)(19|20)\d\d(?!\d)")
_DATED_OR_ADDRESSED = re.compile(rf"{_YEAR.pattern}|<[^<>\s]+@[^<>\s]+>")
_FIELD = re.compile(r"[* ]*\w[\w -]{0,20}[:\uff1a]")
_GOES_ON = re.compile(r"\A[^\n,]*, *\w+ \w|\nP\.?S\b")  # "Thanks, but not yet" is no signature
_RULE = re.compile(r"\s*([-_]{5,}|-{3,}[\w ]+-{3,})?\s*")


def topic(subject: str) -> str:
    while prefix := REPLY_PREFIX.match(subject):
        subject = subject[prefix.end() :]
    return subject


def trimmed(text: str, subject: str, *, has_parent: bool) -> str:
    """Return the text without the quoted history at its end, or the whole text if in doubt."""
    if _FORWARD_PREFIX.match(subject):
        return text
    lines, reply = text.split("\n"), has_parent or bool(REPLY_PREFIX.match(subject))
    cuts = (_marked_history(lines, reply=reply), _unmarked_history(lines, topic(subject)) if reply else None)
    cut = min((each for each in cuts if each is not None), default=None)
    if cut is None or any(_FORWARD_LINE.match(line[:_LINE]) for line in lines[: cut + 1]):
        return text
    while cut and _RULE.fullmatch(lines[cut - 1][:_LINE]):
        cut -= 1
    own = "\n".join(lines[:cut])
    return text if not _unsigned(own) or _POINTS_DOWN.search(own) else own


def own_words(text: str) -> str:
    """Return a short text without any quote, the quote's introduction or a signature."""
    lines = text.split("\n")
    if (start := next((at for at, line in enumerate(lines) if line.startswith(">")), None)) is not None:
        introduction = _introduction(lines, start, reply=True)
        lines = lines[: start if introduction is None else introduction] + lines[start:]
    return _unsigned("\n".join(line for line in lines if not line.startswith(">")))


def _unsigned(text: str) -> str:
    head = text.strip()[: 4 * _LINE]
    signature = _KNOWN.SIGNATURE_REGEX.search(head)
    if not signature or _GOES_ON.search(signature[0].strip()):
        return text.strip()
    return head[: signature.start()].strip()


def _marked_history(lines: Sequence[str], *, reply: bool) -> int | None:
    """Return where the last `>` quote starts, if a mail program introduced it and at most a signature follows."""
    end = max((at for at, line in enumerate(lines) if line.startswith(">")), default=None)
    if end is None or not _is_signature(lines[end + 1 :]):
        return None
    start = end
    for at in range(end, -1, -1):
        if lines[at].startswith(">"):
            start = at
        elif lines[at]:
            break
    opening = [line.lstrip("> ") for line in lines[start : start + 6]]
    if (before := _introduction(lines, start, reply=reply)) is not None:
        return before
    return start if _introduces(opening[0], reply=reply) or (reply and _is_header_block(opening)) else None


def _is_signature(lines: Sequence[str]) -> bool:
    words = [line for line in lines if line]
    return not words or (words[0] == "--" and len(words) <= 8) or (len(words) == 1 and words[0].startswith("Sent from"))


def _introduction(lines: Sequence[str], quote: int, *, reply: bool) -> int | None:
    """Return the line where "On ..., someone wrote:" starts before a quote. It may wrap over three lines."""
    end = quote
    while end and not lines[end - 1]:
        end -= 1
    for start in range(end - 1, max(end - 4, -1), -1):
        joined = " ".join(lines[start:end]).replace("< ", "<")
        if start < end - 1 and (not re.search(r"\d", lines[start]) or lines[start].endswith((".", "?", "!"))):
            continue
        if not joined.startswith("<") and _introduces(joined, reply=reply):
            return start
    return None


def _introduces(line: str, *, reply: bool) -> bool:
    if len(line) > _LINE or not line.endswith((":", "\uff1a")):
        return False
    return bool(_KNOWN.HEADER_REGEX.match(line) or (reply and _DATED_OR_ADDRESSED.search(line)))


def _unmarked_history(lines: Sequence[str], topic: str) -> int | None:
    """Return the line where Outlook and its like repeat the earlier mail's headers, before its unquoted text."""
    for at, line in enumerate(lines[:_SEARCHED]):
        if _FIELD.match(line) and _is_header_block(lines[at : at + 7], topic):
            fenced = sum(each.startswith("```") for each in lines[:at]) % 2
            announced = "".join(lines[:at]).endswith(":")  # as in "these are its headers:"
            return None if fenced or announced else at
    return None


def _is_header_block(lines: Sequence[str], topic: str = "") -> bool:
    """Return whether the lines are a mail's headers. A person's own list rarely has the subject or an address too."""
    block = [line[:_LINE].strip() for line in lines if not line.startswith("Reply-To:")]
    fields = block[: block.index("")] if "" in block else block
    text = "\n".join(fields)
    of_a_mail = (topic and any(line.endswith(f" {topic}") for line in fields)) or ("@" in text and _YEAR.search(text))
    return bool(of_a_mail and sum(bool(_FIELD.match(line)) for line in fields) >= 3 and _KNOWN.HEADER_REGEX.match(text))
