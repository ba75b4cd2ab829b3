"""Works out which issues and pull requests a session's task was about."""

import re

from sqlalchemy import select

from nightdesk.router.channels.forge import closing_keywords
from nightdesk.router.channels.forge.tracker import Item
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Pull, Trigger


def is_made_on(request: Trigger, source: str, item: Item) -> bool:
    return (request.thread.via, request.thread.name) == (source, item.place.thread(source))


def names(request: Trigger, item: Item) -> bool:
    """Return whether the request gives the item's link or number. One of another repository's does not count."""
    place, (sign, number) = item.place, (item.name[0], item.place.number)
    owner, _, name = map(re.escape, place.repository.rpartition("/"))
    folder, noun = "(?:issues|work_items)", "issue"
    if place.pull:
        folder, noun = "(?:pulls?|merge_requests)", "(?:pr|mr|(?:pull|merge) request)"
    forms = [re.escape(item.url), rf"https?://\S{{1,200}}/{owner}/{name}(?:/-)?/{folder}/{number}"]
    forms.append(f"(?:{owner}/)?{name}{sign}{number}")
    if request.thread.address.get("repository", place.repository) == place.repository:
        forms.append(rf"(?:{sign}|{noun} ?[#!]?){number}")
    return bool(re.search(rf"(?i)(?<![\w/.-])(?:{'|'.join(forms)})(?!\w)", request.text))


def issues_of(tx: Tx, pull: Pull) -> set[str]:
    """Return the issues in which the work was asked for, or else the one that its request names. Briefs don't count."""
    own = select(Trigger).where(Trigger.session_id == pull.session_id, Trigger.kind != "report")
    given = tx.scalars(own.where(Trigger.addressed | (Trigger.state == "dispatched"))).all()
    places, named = set[str](), set[str]()
    for trigger in given:
        if (trigger.key or "").startswith("release/"):  # its words are an outsider's, and name nothing
            trigger = tx.find(Trigger, (trigger.key or "").split("/")[1]) or trigger
        elif trigger.role == "member" and trigger.state == "dispatched":
            named |= closing_keywords.named_in(trigger.text, pull.repository)
        address = trigger.thread.address
        if trigger.thread.via == pull.source and address.get("pull") is False:
            places.add(f"{address['repository']}#{address['number']}".lower())
    return places or (named if len(named) == 1 else set())
