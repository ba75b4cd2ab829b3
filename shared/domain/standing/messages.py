"""How a message stands on its way out."""

from nightdesk.shared.db.schema import Message
from nightdesk.shared.domain.standing.base import Standing, sentence

IS_UNDELIVERED = (Message.state == "failed") & Message.draft.is_distinct_from("asked") & ~Message.dismissed


def of(message: Message) -> Standing:
    cause = sentence(message.error or "")
    if message.state == "sent":
        return Standing("sent", "sent", "done")
    if message.state == "failed" and message.draft == "asked":  # nobody approved it
        return Standing("not_approved", "not sent", "stopped", cause)
    if message.state == "failed":
        label = "partly delivered" if message.parts_sent else "not delivered"
        return Standing("undelivered", label, "failed", f"{cause} It is not tried again.".lstrip())
    if message.draft == "asked":
        return Standing("draft", "waiting for an approval", "waiting", "Outsiders would read it, so a member decides.")
    if cause:
        return Standing("delayed", "not delivered yet", "waiting", f"{cause} It is tried again.")
    return Standing("sending", "not sent yet", "running")
