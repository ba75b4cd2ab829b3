"""Works out which issues a session's task was about, and so which ones its pull request may close."""

from sqlalchemy import select

from nightdesk.router.channels.forge import closing_keywords
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Pull, Trigger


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
