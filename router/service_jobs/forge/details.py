"""Applies a pull request's `wishes`: its title, body, images, labels and reviewers, and whether it is a draft.

Each change can be repeated without harm. One that the forge refuses is told, and holds up nothing else.
"""

from collections.abc import Callable, Sequence

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.forge import markdown
from nightdesk.router.channels.forge.channel import HostedForge
from nightdesk.router.channels.forge.tracker import Item
from nightdesk.router.intake.incoming import Attachment
from nightdesk.router.service_jobs.forge.writing import noting, paragraphs
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.schema import Pull


def describe(pull: Pull) -> str:
    """Return the wishes as text, for the person who approves them."""
    wishes = pull.wishes
    lines = [f"New {name}: {wishes[name]}" for name in ("title", "body") if name in wishes]
    lines += [f"{name.capitalize()}: {', '.join(wishes[name])}" for name in ("reviewers", "labels") if name in wishes]
    lines += ["As a draft." if wishes["draft"] else "Ready for review."] if "draft" in wishes else []
    return "\n".join(lines)


async def apply(
    forge: HostedForge, item: Item, pull: Pull, footer: str, images: Sequence[Attachment], inert: Callable[[str], str]
) -> tuple[str, list[str]]:
    """Return the footer as it now stands, and a line on each thing that was refused."""
    wishes, notes, shown = pull.wishes, list[str](), ""
    with noting(notes, "The images were not added"):
        shown = await forge.show(item.place, images)
    with noting(notes, "Its title, body and state as a draft were not changed"):
        title = markdown.inert_title(inert(wishes["title"])) if "title" in wishes else None
        draft = wishes["draft"] if wishes.get("draft") not in (None, item.draft) else None
        body = None
        if "body" in wishes:
            body = paragraphs(await forge.inert(inert(wishes["body"])), footer)
        if shown and shown not in (body or item.body):  # below whatever people have made of it meanwhile
            body = paragraphs(body or item.body, shown)
        if (title, body, draft) != (None, None, None):
            await forge.tracker.edit(item, title, body, draft)
    with noting(notes, "Not all labels were added"):
        await _label(forge, item, wishes.get("labels", ()))
    for login in wishes.get("reviewers", ()):
        with noting(notes, f"{login} was not asked to review"):
            await forge.tracker.ask_to_review(item, login.removeprefix("@"))
    return footer if shown in footer else paragraphs(footer, shown), notes


async def _label(forge: HostedForge, item: Item, wanted: Sequence[str]) -> None:
    """Add those of the labels that exist. A forge would make the others, or drop them without a word."""
    known = {label.lower(): label for label in await forge.tracker.labels(item.place.repository)} if wanted else {}
    if found := [known[label.lower()] for label in wanted if label.lower() in known]:
        await forge.tracker.add_labels(item, found)
    if unknown := [label for label in wanted if label.lower() not in known]:
        there = headline(", ".join(known.values()), 1000) or "none"
        raise ChannelError(f"there is no {', '.join(unknown)}. The repository has: {there}", permanent=True)
