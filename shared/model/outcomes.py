"""How this process's calls to each model went. It holds none of a provider's words, which may quote a request."""

import time

from nightdesk.shared.base import metrics
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.model.provider_errors import REMEDIES

_FAULTS = {
    "unavailable": "Its provider did not answer.",
    "refused": "Its provider refused the account.",
    "rejected": "Its provider rejected the request.",
    **{cause: f"Its provider {what}. To go on, {remedy}." for cause, (what, remedy) in REMEDIES.items()},
}

_untold: dict[tuple[str, str], float] = {}


def note(role: str, model: str, error: ModelError | None = None) -> None:
    metrics.CALLS.labels(role, error.failure if error else "ok").inc()
    _untold[model, error.cause or error.failure if error else "ok"] = time.monotonic()


def take() -> dict[tuple[str, str], float]:
    """Return how many seconds ago each model last had each outcome, for those that are new since the last call."""
    return {key: time.monotonic() - _untold.pop(key) for key in list(_untold)}


def fault(outcome: str) -> str | None:
    """Return in words what is wrong with a model. One that declines a request, or finds it too long, is well."""
    return _FAULTS.get(outcome)
