"""Rules decide, before any model and at no cost, which triggers are noise."""

import re
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase

from nightdesk.router.intake.commands import COMMAND
from nightdesk.router.intake.filtering import slow_rules
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base import spaces
from nightdesk.shared.db.schema import Trigger
from nightdesk.shared.db.schema.work import Standing
from nightdesk.shared.settings.rules import Rule

_NOISE = ("join", "reaction", "link_preview", "auto_reply", "bounce")
_CI_NOISE = ("success", "skipped", "cancelled", "queued", "running")
_KEEP_ALL = Rule(name="all", action="keep", source="*")


def drop_reason(trigger: Incoming, rules: Sequence[Rule], *, owned: bool) -> str | None:
    """Return the name of the rule that drops this trigger, or None. `owned` means a live session has its thread."""
    # No operator's rule overrides what guards confidences or prevents a loop, nor what a channel could not read.
    unheard = trigger.role == "outsider" and not (spaces.is_public(trigger.space) and trigger.policy.public)
    if trigger.kind == "echo":
        return "echo"
    if trigger.drop not in (None, "history", "outsider"):
        return trigger.drop
    rule = first_match(rules, trigger)
    if rule and rule.action == "drop":
        return rule.name
    if trigger.drop:
        return "outsider_history" if trigger.drop == "history" and unheard else trigger.drop
    if unheard:
        return trigger.kind if trigger.kind in _NOISE else "outsider"
    return None if rule else _built_in(trigger, owned=owned)


def standing(trigger: Incoming, *, owned: bool) -> Standing:
    """Return how the trigger fares without the team's rules, which is all that a replay needs of its context."""
    if drop_reason(trigger, [_KEEP_ALL], owned=owned):
        return "barred"
    return "noise" if drop_reason(trigger, [], owned=owned) else "heard"


def in_force(trigger: Incoming | Trigger, own: Sequence[Rule], from_files: Sequence[Rule]) -> list[Rule]:
    """Return the settings' rules, then the agent files'. The agent may have written those, so they drop no command."""
    if trigger.role != "bot" and COMMAND.fullmatch(trigger.text):
        from_files = [rule for rule in from_files if rule.action == "keep"]
    return [*own, *from_files]


def first_match(rules: Sequence[Rule], trigger: Incoming | Trigger) -> Rule | None:
    deadline = time.monotonic() + slow_rules.SECONDS
    return next((rule for rule in rules if _matches(rule, trigger, deadline)), None)


def _built_in(trigger: Incoming, *, owned: bool) -> str | None:
    if trigger.kind in _NOISE:
        return trigger.kind
    if trigger.kind in ("message", "edit") and trigger.role == "bot":
        return "bot_chatter"
    if trigger.kind == "ci" and trigger.status in _CI_NOISE and not owned:
        return "ci_not_failed"
    if owned or trigger.follows or (trigger.addressed and trigger.role != "bot"):
        return None
    if trigger.kind in ("edit", "closed", "conflict"):
        return trigger.kind
    if re.match(r"(?i)\s*/(approve|deny|release) [at][0-9]+( once| always)?\s*$", trigger.text):
        return None  # as our own notices spell them
    return "not_mentioned" if trigger.policy.mode == "mention" else None


def _matches(rule: Rule, trigger: Incoming | Trigger, deadline: float) -> bool:
    globs = [(getattr(trigger, key), getattr(rule, key)) for key in ("source", "kind", "space", "sender")]
    globs.append((trigger.thread.name if isinstance(trigger, Trigger) else trigger.thread, rule.thread))
    return (
        all(glob is None or fnmatchcase(value, glob) for value, glob in globs)
        and rule.addressed in (None, trigger.addressed)
        and slow_rules.matches(rule, trigger.text, deadline)
    )
