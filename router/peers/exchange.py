"""What goes to another agent and what comes back, without the SDK's types."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from nightdesk.router.intake.incoming import Attachment


@dataclass(frozen=True)
class Outgoing:
    id: str  # unique, and the same after a restart
    text: str
    files: Sequence[Attachment]
    hops: int


@dataclass(frozen=True)
class News:
    """How a task stands at the agent."""

    task: str | None  # None if it answered without making one
    context: str | None
    state: Literal["working", "question", "done", "failed"]
    text: str
    files: Sequence[Attachment] = ()
    digest: str = ""  # of its status, which is acted on only once


class AgentError(Exception):
    """A call failed. The text follows the agent's name in a notice, so it holds nothing that the agent wrote."""

    def __init__(self, cause: str, *, passing: bool = False, refused: bool = False, detail: str = "") -> None:
        super().__init__(cause)
        self.passing = passing  # the same call may work later
        self.refused = refused  # the agent did not take the message, for certain
        self.detail = detail  # in the agent's own words, for people who open the session
