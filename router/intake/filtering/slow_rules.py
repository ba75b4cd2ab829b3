"""Limits the time that rules' patterns may take, and remembers which ones were too slow."""

import logging
import time
from collections.abc import Container

from nightdesk.shared.base import patterns
from nightdesk.shared.settings.rules import Rule

log = logging.getLogger(__name__)

SECONDS = 0.25  # for all the patterns that one trigger meets
_LEAST_SECONDS = 0.005  # which suffices for an ordinary message, so one long text does not turn a rule off
_REST_SECONDS = 600

_slow: dict[Rule, float] = {}  # until when each gets only the least time


def matches(rule: Rule, text: str, deadline: float) -> bool:
    """Return whether the pattern matches. Out of time, `keep` does and `drop` does not, so no request is lost."""
    if rule.text is None:
        return True
    now = time.monotonic()
    resting = now < _slow.get(rule, 0)
    try:
        return patterns.found(rule.text, text, _LEAST_SECONDS if resting else max(deadline - now, _LEAST_SECONDS))
    except TimeoutError:
        if not resting:
            _slow[rule] = now + _REST_SECONDS
            log.warning("%s", _problem(rule))
        return rule.action == "keep"


def problems(from_files: Container[Rule]) -> list[str]:
    """Describe the slow rules: those of the settings, and those that are still in the agent files unchanged."""
    return [_problem(rule) for rule in list(_slow) if rule in from_files or ".toml:" not in rule.name]


def _problem(rule: Rule) -> str:
    return (
        f"The pattern of the rule {rule.name} is too slow, and drops nothing where it runs out of time. "
        "Simplify it: look for a repeat inside a repeat, or at its start."
    )
