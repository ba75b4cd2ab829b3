"""Notices about triggers that no model will read, such as an outsider's message."""

from sqlalchemy import or_

from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import headline, quoted
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Message, Trigger
from nightdesk.shared.domain.calls import withholding
from nightdesk.shared.domain.work import messages

_SHOWN_AN_HOUR = 20


def tell(tx: Tx, trigger: Trigger, incoming: Incoming) -> None:
    hour = int(tx.now // 3600)
    if trigger.reason == "too_fast" and trigger.addressed and trigger.role == "member":
        text = "You are sending faster than I take messages, so I've passed over some. Please ask again in a minute."
        messages.say_once(tx, trigger.thread, text, key=f"too_fast:{hour}:{trigger.sender}")
    elif trigger.reason == "outsider" and incoming.unheard == "tell" and trigger.addressed:
        text = f"I don't know you yet. To join, ask whoever runs me to add `{trigger.sender}` under `[people]`."
        messages.say_once(tx, trigger.thread, text, key=f"join:{trigger.sender}")
    elif trigger.reason == "outsider" and incoming.unheard == "ended" and trigger.addressed:
        text = (
            "Your access has ended, so I haven't read that. If it should not have, sign on to the dashboard again, "
            "or ask an operator to admit you."
        )
        messages.say_once(tx, trigger.thread, text, key=f"ended:{hour}:{trigger.sender}")
    elif trigger.reason == "outsider" and _is_news(tx, trigger, incoming):
        _show(tx, trigger, hour)


def _is_news(tx: Tx, trigger: Trigger, incoming: Incoming) -> bool:
    """Return whether to show this to members. An edit of what they saw or released counts, as they may act on it."""
    if not trigger.edit_of:
        return incoming.unheard == "show" and incoming.kind in ("message", "review")
    copies = [Trigger.key.startswith(f"release/{each.ref}/") for each in withholding.versions(tx, trigger)]
    with tx.everywhere():
        return incoming.unheard == "show" or bool(tx.count(Trigger, Trigger.id > trigger.edit_of, or_(*copies)))


def _show(tx: Tx, trigger: Trigger, hour: int) -> None:
    home = messages.home(tx, spaces.TEAM if spaces.is_public(trigger.space) else trigger.space)
    if tx.count(Message, Message.thread_id == home.id, Message.created_at >= hour * 3600) >= _SHOWN_AN_HOUR:
        text = "More messages from outsiders are held than I show in an hour. `nightdesk held` lists them."
        messages.say_once(tx, home, text, key=f"held:{hour}:{home.space}")
        return
    act = f"edited {Trigger.ref_of(trigger.edit_of)}" if trigger.edit_of else "wrote"
    notice = f"An outsider {act}, and no model has read it. To pass it on to me: /release {trigger.ref}"
    if trigger.sender.startswith("unverified:") and not spaces.is_public(trigger.space):
        notice = (
            "A mail in your name failed the checks on its sender, so no model has read it, and no colleague can. "
            f"If you wrote it: /release {trigger.ref}"
        )
    words = f"From {headline(trigger.sender)}, in {headline(trigger.thread.name)}:\n{headline(trigger.text, 500)}"
    messages.say(tx, home, f"{notice}\n{quoted(words)}").quotes_outsider = True
