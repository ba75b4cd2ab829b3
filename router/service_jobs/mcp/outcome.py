"""The outcome of an MCP call, and the words for its failures."""

from dataclasses import dataclass, field
from typing import Literal

MAX_BYTES = 8 * 2**20  # of one answer
TOO_LARGE = f"the server sent more than the limit of {MAX_BYTES >> 20} MiB"
UNCERTAIN = "It may or may not have taken effect, and was not sent again."


class ServerError(Exception):
    """The server can't be talked to. The message says why, for the model."""


@dataclass(frozen=True)
class Outcome:
    state: Literal["exited", "timed_out", "unknown"]
    output: str
    exit_code: int | None = None
    tokens: frozenset[str] = field(default=frozenset(), repr=False)  # a login's, that were sent. They are to be masked

    @classmethod
    def failed(cls, cause: str, *, sent: bool, late: bool = False) -> "Outcome":
        text = f"{UNCERTAIN if sent else 'No tool was called.'} The cause: {cause}"
        if late:
            return cls("timed_out", text)
        return cls("unknown", text) if sent else cls("exited", text, 1)
