"""The settings of a rule, and warnings for rules that are valid but can never match."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Literal

from pydantic import Field, field_validator, model_validator

from nightdesk.shared.base import patterns, spaces, written_files
from nightdesk.shared.settings.channel_registry import CHANNELS
from nightdesk.shared.settings.section import Section

SOURCES = ("api", *CHANNELS, spaces.A2A, "home", "idle")
KINDS = ("message", "edit", "review", "ci", "closed", "alert", "reminder")
KINDS_OF_NOISE = ("join", "reaction", "link_preview", "auto_reply", "bounce", "echo", "other")
GLOBS = ("source", "kind", "space", "thread", "sender")


class Rule(Section):
    """A rule matches a trigger when all of its conditions hold."""

    name: str = Field(min_length=1)  # Recorded as the reason for each drop.
    action: Literal["drop", "keep"] = "drop"  # What happens to a trigger that matches.
    source: str | None = None  # A glob for `api` or a channel's name, in any case.
    kind: str | None = None  # A glob for the [trigger's kind](channels.md#threads-and-kinds), in any case.
    space: str | None = None  # A case-sensitive glob for the space.
    thread: str | None = None  # The same, for the thread's name.
    sender: str | None = None  # The same, for the sender.
    text: re.Pattern[str] | None = None  # A Python regular expression, found anywhere in the text.
    addressed: bool | None = None  # Whether the trigger is addressed to the agent.

    @field_validator("action", "source", "kind", mode="before")
    @classmethod
    def _in_any_case(cls, word: object) -> object:
        return word.strip().lower() if isinstance(word, str) else word

    @field_validator("space", "sender")
    @classmethod
    def _prefix_in_any_case(cls, glob: str | None) -> str | None:
        """Lower the case of a prefix such as `Slack:`. The name after the colon keeps its case."""
        prefix = rf"(?i)^(private|public|unverified|{'|'.join(SOURCES)}):"
        return glob and re.sub(prefix, lambda found: found[0].lower(), glob.strip())

    @field_validator("space")
    @classmethod
    def _space_in_any_case(cls, glob: str | None) -> str | None:
        return glob and re.sub(r"(?i)^(team|private|public)\*?$", lambda found: found[0].lower(), glob)

    @field_validator("text", mode="before")
    @classmethod
    def _is_a_pattern(cls, text: object) -> object:
        return patterns.parse(text) if isinstance(text, str) else text

    @model_validator(mode="after")
    def _has_a_condition(self) -> "Rule":
        if not self.model_fields_set - {"name", "action"}:
            raise ValueError("a rule needs at least one condition")
        if self.name in ("history", "not_mentioned", "bot_chatter"):  # talk dropped under these names reaches prompts
            raise ValueError(f"{self.name} is the name of a built-in rule; choose another")
        return self

    def doubts(self) -> Iterator[tuple[str, str]]:
        """Yield each condition that will not match as its writer meant, and why."""
        for key in GLOBS:
            if (glob := getattr(self, key)) is not None and (cause := _doubt(key, glob)):
                yield key, f"this can't match: {cause}"
        if self.text and (cause := written_files.odd_value(self.text.pattern)):
            yield "text", f"this won't match as it reads: {cause}"


def _doubt(key: str, glob: str) -> str | None:
    if cause := written_files.odd_value(glob):
        return cause
    if re.search("[\t\n\r]", glob):
        return "it has a tab or a line break; to keep a backslash, use 'single quotes'"
    if not glob:
        return "it is empty; leave it out to match all"
    known = {"source": SOURCES, "kind": (*KINDS, *KINDS_OF_NOISE)}.get(key)
    if known and not any(fnmatchcase(name, glob) for name in known):
        return f"a {key} is one of {', '.join(known)}"
    if key == "space" and not _fits_a_space(glob):
        return "a space is team, private:NAME or public:NAME"
    if glob.startswith(("^", ".*", ".+")) or glob.endswith("$"):
        return "it is a glob, such as deploy-*, and not a regular expression"
    if key == "sender" and glob.startswith("@"):
        return "a sender is a name in [people], or an account such as slack:U0123ABCD"
    return None


def _fits_a_space(glob: str) -> bool:
    fixed = re.split(r"[*?\[]", glob)[0]
    if fixed == glob:
        return bool(re.fullmatch(spaces.PATTERN, glob))
    return fnmatchcase(spaces.TEAM, glob) or any(
        start.startswith(fixed) or fixed.startswith(start) for start in ("private:", "public:")
    )
