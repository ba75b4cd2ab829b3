"""The settings of an MCP server: `[mcp.NAME]`."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field, HttpUrl, SecretStr, model_validator

from nightdesk.shared.base import spaces
from nightdesk.shared.settings.oauth import Client
from nightdesk.shared.settings.section import Seconds, Section, shaped

EVERY_PRIVATE = "private:*"


def _fits_a_header(value: SecretStr) -> SecretStr:
    if not re.fullmatch("[!-~]([ -~]*[!-~])?", value.get_secret_value()):
        raise ValueError("must be printable ASCII, with no space at either end")
    return value


def _may_be_granted(space: str) -> str:
    if spaces.is_public(space):
        raise ValueError("a public space can't be given a server, since outsiders could direct it")
    if not re.fullmatch(spaces.PATTERN, space):
        raise ValueError(f"must be team, private:ID or {EVERY_PRIVATE}")
    return space


Name = Annotated[str, shaped("[a-z0-9][a-z0-9_-]{0,39}", "a name of up to 40 lower-case letters, digits, - and _")]
Command = Annotated[str, shaped(r"[^\x00]+", "a command, and not empty")]
HeaderName = Annotated[str, shaped("[A-Za-z0-9_-]+", "a name of letters, digits, - and _")]
HeaderValue = Annotated[SecretStr, AfterValidator(_fits_a_header)]


class McpServer(Section):
    description: str = Field(min_length=1, max_length=200)  # All that a Worker knows of the server at first.
    spaces: list[Annotated[str, AfterValidator(_may_be_granted)]] = ["team"]  # Who may use it. `private:*` works too.
    allow: list[str] = []  # The tools that need no approval, or `["*"]` for all.
    read_only: list[str] = []  # More such tools, and the only ones that speculation may call.
    investigate: list[str] = []  # More read-only tools. An investigation may call only these and `read_only`.
    timeout_seconds: Seconds = 300  # The longest listing or call, including the server's start.
    command: Command | None = None  # Starts a stdio server. Sessions can read it, so write secrets as `$NAME`.
    url: HttpUrl | None = None  # A streamable HTTP endpoint, in place of `command`.
    token: HeaderValue | None = None  # A bearer token for `url`.
    oauth: Client | None = None  # Turns on OAuth in place of `token`, even if empty: `oauth = {}`.
    headers: dict[HeaderName, HeaderValue] = {}  # More headers for `url`.

    def lists(self, tool: str) -> bool:
        """Return whether `tool` may be called without an approval."""
        return tool in (*self.allow, *self.read_only, *self.investigate) or "*" in self.allow

    @model_validator(mode="after")
    def _has_one_transport(self) -> "McpServer":
        if bool(self.command) == bool(self.url):
            raise ValueError("needs either a `command` (stdio) or a `url` (HTTP)")
        if self.token and self.oauth:
            raise ValueError("takes a `token` or `oauth`, and not both")
        if self.command and (self.token or self.headers or self.oauth):
            raise ValueError(
                "`token`, `oauth` and `headers` go with a `url`. A `command` gets its space's named secrets"
            )
        return self
