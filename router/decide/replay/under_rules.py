"""Applies changed rules to recorded triggers."""

import time
from collections.abc import Sequence

from nightdesk.router.decide.replay.report import DROPPED, Difference
from nightdesk.router.intake.filtering import rules, slow_rules
from nightdesk.shared.base import patterns
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.schema import Trigger
from nightdesk.shared.settings.rules import Rule

_CPU_SECONDS = 2


def dropped_by(trigger: Trigger, own: Sequence[Rule], from_files: Sequence[Rule]) -> str | None:
    if trigger.standing in (None, "barred"):
        return trigger.reason if trigger.state == "dropped" else None
    if rule := rules.first_match(rules.in_force(trigger, own, from_files), trigger):
        return rule.name if rule.action == "drop" else None
    return "a built-in rule" if trigger.standing == "noise" else None


def difference(trigger: Trigger, changed: str | None, present: str | None) -> Difference | None:
    """Return how the trigger would fare otherwise, if so, given what drops it under the changed and present rules."""
    was_dropped = trigger.state == "dropped"
    if was_dropped == bool(changed):
        return None
    before = f"{DROPPED} {trigger.reason}" if was_dropped else trigger.state
    after = f"{DROPPED} {changed}" if changed else "heard"
    return Difference.of(trigger, before, after, already=bool(present) == bool(changed))


def check_speed(untried: Sequence[Rule], triggers: Sequence[Trigger]) -> None:
    """Refuse a pattern that would run out of time in real use, or that is slow over all the triggers."""
    deadline = time.thread_time() + _CPU_SECONDS
    for rule in untried:
        try:
            for trigger in triggers:
                if rule.text:
                    patterns.found(rule.text, trigger.text, slow_rules.SECONDS)
                if time.thread_time() > deadline:
                    raise TimeoutError
        except TimeoutError:
            raise UserError(f"The pattern of the rule {rule.name} is too slow. Simplify it") from None
