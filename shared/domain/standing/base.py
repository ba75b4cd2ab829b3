"""What a standing is, and what holds up sessions and triggers alike."""

from dataclasses import dataclass
from typing import Literal

from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Pause
from nightdesk.shared.domain.calls import model_retries
from nightdesk.shared.turns import halt_state

# running: it goes on by itself. waiting: it is held up until someone acts, or something comes back.
Tone = Literal["running", "waiting", "done", "failed", "stopped"]


@dataclass(frozen=True)
class Standing:
    code: str  # for programs
    label: str  # a few words. They quote nothing, so they may be said where outsiders read
    tone: Tone
    detail: str = ""  # why, and what to do about it


@dataclass(frozen=True)
class Setup:
    """What only the process knows. Its store gives this to each transaction, in `tx.notes`."""

    has_model: bool = True
    worker_seconds: float | None = None  # if workers run apart, how long one may be silent

    @classmethod
    def of(cls, tx: Tx) -> "Setup":
        setup: Setup = tx.notes.get(cls) or cls()
        return setup


HALTED = Standing("halted", "halted", "waiting", "All work is halted. It goes on when the operator resumes it.")
NO_MODEL = Standing(
    "no_model",
    "waiting for a model",
    "waiting",
    "No model is set. It is kept until the operator sets one, which `nightdesk init` does, and restarts the service.",
)


def of_service(tx: Tx) -> Standing | None:
    """Return what keeps every model from being called, if anything does."""
    return HALTED if halt_state.current(tx) else None if Setup.of(tx).has_model else NO_MODEL


def at_cap(cap: str, person: str) -> Standing:
    lifted = "It goes on after midnight UTC, or when an operator renews it on the page Spend."
    detail = {
        "session": "It has spent its own budget. Any member can renew that, on its page or with /resume.",
        "person_daily": f"Today's budget for {person} is spent. {lifted}",
        "daily": f"Today's budget for the whole service is spent. {lifted}",
    }
    return Standing("budget", "waiting for budget", "waiting", detail[cap])


def after_failed_call(pause: Pause | None) -> Standing:
    if pause:
        return Standing("model", "waiting for its model", "waiting", model_retries.describe(pause, detailed=False))
    return Standing("model", "waiting for its model", "waiting", "A call to its model failed, and is tried again.")


def sentence(words: str) -> str:
    return words and f"{words[0].upper()}{words[1:].rstrip('.')}."
