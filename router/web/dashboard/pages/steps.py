"""Splits a Router's steps into labelled pieces for a person to read."""

from dataclasses import dataclass

from nightdesk.router.web.dashboard.pages.story import arguments_of
from nightdesk.shared.db.schema import Step
from nightdesk.shared.model.replies import calls_of


@dataclass(frozen=True)
class Piece:
    label: str
    text: str
    style: str = "prose"  # or code, quiet, or bad for code that failed


def pieces(step: Step) -> list[Piece]:
    """Return a reply, with a piece for each call, or the result of one."""
    if step.type != "reply":
        return [Piece("result", step.content, "bad" if step.content.startswith("Error: ") else "quiet")]
    found = [Piece("model", step.content)] if step.content else []
    for call in calls_of(step.data):
        lines = (f"{key}: {value}" for key, value in arguments_of(call).items())
        found.append(Piece(call.name, "\n".join(lines), "code"))
    return found
