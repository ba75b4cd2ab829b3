"""Matrix's events. A server vouches for an event's envelope, and its sender may have put anything in its content."""

import re
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from nightdesk.router.intake.commands import COMMAND, WITH_ID

MESSAGE, REACTION, REDACTION, MEMBER = "m.room.message", "m.reaction", "m.room.redaction", "m.room.member"
ENCRYPTED, ENCRYPTION = "m.room.encrypted", "m.room.encryption"
# Our own field in a message. It holds the command that each reaction stands for, and shows that an agent wrote it.
OURS = "nightdesk.reactions"
REACTIONS = {"Approve": "✅", "Always": "🔁", "Deny": "❌"}

_FILES = ("m.file", "m.image", "m.audio", "m.video")
_QUOTE = re.compile(r"\A> (?:\* )?<@.*\n(?:>.*\n)*\n")  # older clients begin a reply with what it replies to
_PILL = re.compile(r"\[([^\[\]\n]{1,255})\]\(https://matrix\.to/#/(?:@|%40)[^\s()]{1,800}\)")  # as Element X writes one


class Event(BaseModel):
    type: str
    sender: str
    event_id: str = ""  # an invitation's events have none
    content: dict[str, Any] = {}
    state_key: str | None = None
    origin_server_ts: float = 0
    redacts: Any = None
    unsigned: dict[str, Any] = {}

    @property
    def time(self) -> float:
        return self.origin_server_ts / 1000

    @property
    def is_redacted(self) -> bool:
        return "redacted_because" in self.unsigned

    @property
    def redacted_id(self) -> str | None:
        """The event that this redaction removes. From room version 11 on, it is named in the content."""
        found = self.redacts or self.content.get("redacts")
        return found if isinstance(found, str) else None

    def membership_of(self, account: str) -> str | None:
        """Return the membership that this event gives the account, unless it had that already."""
        now, before = self.content.get("membership"), self.unsigned.get("prev_content") or {}
        is_theirs = (self.type, self.state_key) == (MEMBER, account)
        return str(now) if is_theirs and now != before.get("membership") else None

    def latest_content(self) -> "Content":
        """Return what the message says now, by the last edit, which the server bundles with it."""
        match self.unsigned.get("m.relations"):
            case {"m.replace": {"sender": self.sender, "content": {"m.new_content": dict(new)}}}:
                return Content.model_validate(new)
        return Content.model_validate(self.content)


class _Target(BaseModel):
    event_id: str | None = Field(None, pattern=r"^\$[!-~]{1,254}$")


class Relation(_Target):
    rel_type: str | None = None
    key: str = ""  # of a reaction
    in_reply_to: _Target = Field(_Target(), alias="m.in_reply_to")
    is_falling_back: bool = False  # `in_reply_to` is only there for clients that know no threads

    @classmethod
    def of(cls, event: Event) -> "Relation":
        try:
            return cls.model_validate(event.content.get("m.relates_to") or {})
        except ValidationError:
            return cls.model_validate({})

    @property
    def root(self) -> str | None:
        return self.event_id if self.rel_type == "m.thread" else None

    @property
    def replies_to(self) -> str | None:
        return None if self.root and self.is_falling_back else self.in_reply_to.event_id


class File(BaseModel):
    name: str
    url: str


class _Mentions(BaseModel):
    user_ids: list[str] = []


class Content(BaseModel):
    """What a message says."""

    msgtype: str
    body: str
    formatted_body: str | None = None
    filename: str | None = None
    url: str | None = None
    mentions: _Mentions | None = Field(None, alias="m.mentions")
    by_agent: Any = Field(None, alias=OURS)

    @property
    def files(self) -> list[File]:
        return [File(name=self.filename or self.body, url=self.url or "")] if self.msgtype in _FILES else []

    @property
    def is_automatic(self) -> bool:
        return self.msgtype == "m.notice" or self.by_agent is not None

    @property
    def words(self) -> str:
        """The text, or a file's caption, with mentions as names, and without the quotation that begins some replies."""
        if self.files and self.filename in (None, self.body):
            return ""
        return _PILL.sub(r"\1", _QUOTE.sub("", self.body))

    def mentioned(self, *, is_reply: bool) -> list[str]:
        """Return the accounts that it mentions. An older client says so only by links.

        A reply lists the author of what it replies to. Before Matrix 1.16, it was to list all whom that had mentioned
        too, so of several, only those count that its own words link to.
        """
        if self.mentions is None:
            return self._linked
        listed = self.mentions.user_ids
        return [each for each in self._linked if each in listed] if is_reply and len(listed) > 1 else listed

    @property
    def _linked(self) -> list[str]:
        own = (self.formatted_body or "").rpartition("</mx-reply>")[2].replace("%40", "@").replace("%3A", ":")
        return re.findall(r"""href=["']https://matrix\.to/#/(@[^"'?/]+)""", own)


def without_our_name(text: str, me: str, name: str | None, *, mentioned: bool) -> tuple[str, bool]:
    """Return the text without our name at its start, and whether it is addressed to us.

    A client writes a mention as our bare display name. Typed by hand, a name needs an @ before it or a colon after it.
    """
    names = "|".join(map(re.escape, sorted({me[1:], me[1:].partition(":")[0], name or me[1:]}, key=len, reverse=True)))
    found = re.match(rf"(?i)\s*(@)?(?:{names})(?:\s*(:)|,)?(?:\s+|\Z)", text)
    if found and (mentioned or found[1] or found[2]):
        return text[found.end() :] or text, True
    return text, mentioned


def as_command(text: str) -> str:
    """Return `!stop` or `approve a3` with a slash. Clients keep a leading slash for their own commands."""
    typed = text.strip()
    if typed.startswith("!") and COMMAND.fullmatch(f"/{typed[1:]}"):
        return f"/{typed[1:]}"
    return f"/{typed}" if re.fullmatch(WITH_ID, typed, re.IGNORECASE) else text
