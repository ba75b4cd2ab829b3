"""The request, the progress and the report of a replay."""

from pydantic import BaseModel, ConfigDict, Field

from nightdesk.router.decide.replay.acts import IGNORE, UNHANDLED
from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.schema import Trigger

DROPPED = "dropped by"


class Trial(BaseModel):
    model_config = ConfigDict(extra="forbid")

    proposal: str | None = Field(None, max_length=40, description="The id of a proposal's approval")
    files: dict[str, str | None] = Field({}, description="Texts by path, such as rules/noise.toml. null deletes")
    model: str | None = Field(None, min_length=1, max_length=200, description="One of models.choices, or any name")
    space: str | None = Field(None, pattern=spaces.PATTERN)
    last: int = Field(1000, ge=1, le=100_000, description="How many of the latest triggers")
    calls: int = Field(25, ge=0, le=1000, description="How many of the Router's latest calls to make again")


class Difference(BaseModel):
    trigger: str
    space: str
    thread: str
    sender: str
    text: str
    before: str
    after: str
    words: str | None = Field(description="The reply or brief that the changed Router wrote")
    lost: bool = Field(description="Someone was waiting on it, and would now get nothing")
    already: bool = Field(description="Today's rules differ from the record in the same way")

    @classmethod
    def of(
        cls, trigger: Trigger, before: str, after: str, *, words: str | None = None, already: bool = False
    ) -> "Difference":
        return cls(
            trigger=trigger.ref,
            space=trigger.space,
            thread=trigger.thread.name,
            sender=trigger.sender,
            text=headline(trigger.text, 300),
            before=before,
            after=after,
            words=words,
            lost=trigger.urgent and _is_silence(after) and not _is_silence(before),
            already=already,
        )

    @property
    def rank(self) -> tuple[bool, bool, int]:
        """The sort key: lost requests, then whatever else would no longer be acted on, and the newest first."""
        silenced = _is_silence(self.after) and not _is_silence(self.before)
        return not self.lost, not silenced, -(Trigger.number_of(self.trigger) or 0)


def _is_silence(decision: str) -> bool:
    return decision.startswith((DROPPED, IGNORE, UNHANDLED))


class Progress(BaseModel):
    stage: str
    done: int
    total: int


class Report(BaseModel):
    triggers: int = 0
    asked: int = Field(0, description="The triggers that a model decided again")
    calls: int = 0
    tokens: int = 0
    usd: float = 0
    stopped: str | None = Field(None, description="Why it is incomplete")
    differences: list[Difference] = []
