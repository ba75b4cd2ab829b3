"""The settings of another agent that the Router may hand tasks to: `[agents.NAME]`."""

from typing import Annotated

from pydantic import Field, HttpUrl, field_validator

from nightdesk.shared.base.spaces import person_of
from nightdesk.shared.settings.mcp import EVERY_PRIVATE, HeaderValue
from nightdesk.shared.settings.section import Seconds, Section, shaped

Asking = Annotated[
    str, shaped(r"team|(private:|public:a2a/)\S{1,200}", "team, private:ID, private:* or a peer's public:a2a/NAME")
]


class Agent(Section):
    url: HttpUrl  # Its address, under which `.well-known/agent-card.json` is found.
    description: str = Field(min_length=1, max_length=300)  # What it is for. It is all that the Router knows of it.
    token: HeaderValue | None = None  # A bearer token for it.
    spaces: list[Asking] = ["team"]  # Who may hand it tasks. `private:*` and a peer's `public:a2a/NAME` work too.
    trusted: bool = False  # It may read what those spaces know: nothing is approved first, and Workers use its answers.
    timeout_seconds: Seconds = 3600  # The longest that it may work on a task.
    offline_seconds: Seconds = 120  # How long it may be out of reach before its task fails.

    def serves(self, space: str) -> bool:
        return space in self.spaces or (EVERY_PRIVATE in self.spaces and person_of(space) is not None)

    @field_validator("url")
    @classmethod
    def _is_bare(cls, url: HttpUrl) -> HttpUrl:
        if url.username or url.password or url.query or url.fragment:
            raise ValueError("must have no user, password or query. Give a credential as `token`")
        return url
