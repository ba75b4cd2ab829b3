"""Reads what the Router's calls do about a trigger, for a replay to compare and for `nightdesk eval` to score."""

from collections.abc import Sequence

from nightdesk.router.decide.tools.catalog import TOOLS
from nightdesk.router.decide.tools.speaking import Reply
from nightdesk.shared.db.schema import Trigger
from nightdesk.shared.model.replies import Call
from nightdesk.shared.model.tools import Tool

IGNORE, RECALL, UNHANDLED = "ignore", "recall", "unhandled"


def decision(trigger: Trigger, calls: Sequence[Call]) -> tuple[str, str | None]:
    """Return a label for what the calls do about a trigger, and apart from it their words, which always differ."""
    tools = [(call.name, tool) for call in calls if (tool := TOOLS.parse_or_none(call))]
    if looks_up := any(name == RECALL for name, _ in tools):  # so its replies are not sent, unless they are reports
        tools = [(name, tool) for name, tool in tools if trigger.is_report or not isinstance(tool, Reply)]
    about = [(name, tool) for name, tool in tools if trigger.ref in named(tool)]
    about = about or [(name, tool) for name, tool in tools if not named(tool) and _is_implied(tool, trigger)]
    about = [(name, tool) for name, tool in about if name != IGNORE] or about
    labels = {label(name, tool) + " speculatively" * bool(getattr(tool, "speculative", None)) for name, tool in about}
    otherwise = RECALL if looks_up else UNHANDLED if trigger.urgent else IGNORE
    return " and ".join(sorted(labels)) or otherwise, next(filter(None, (words(tool) for _, tool in about)), None)


def named(tool: Tool) -> list[str]:
    """Return the ids of the triggers that a call names."""
    return list(filter(None, getattr(tool, "triggers", None) or [getattr(tool, "trigger", None)]))


def label(name: str, tool: Tool) -> str:
    """Return what a call does, such as `reply` or `stop s7`."""
    return f"{name} {getattr(tool, 'session', '')}".strip()


def words(tool: Tool) -> str | None:
    return getattr(tool, "text", None) or getattr(tool, "brief", None)


def _is_implied(tool: Tool, trigger: Trigger) -> bool:
    return tool.thread == trigger.thread.name if isinstance(tool, Reply) else trigger.addressed
