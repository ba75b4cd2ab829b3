"""Sends a thread's messages, one at a time and in order.

A message is marked as sent only after its channel has taken it. So it is sent at least once, and twice only
if we die, or time out, in mid-send.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from nightdesk.router.channels import base
from nightdesk.router.channels.base import ChannelError, CredentialsError, Destination, NeedsApprovalError
from nightdesk.router.intake.incoming import Attachment
from nightdesk.router.outbox import destinations, views
from nightdesk.router.outbox.api_channel import ApiChannel
from nightdesk.router.outbox.recheck import Posting, read_posting, recheck
from nightdesk.shared.base import spaces
from nightdesk.shared.base.broker import Queue
from nightdesk.shared.base.retries import backoff
from nightdesk.shared.base.text import short
from nightdesk.shared.db import traces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Alias, Approval, File, Message, Owner, Thread
from nightdesk.shared.domain.work import approvals, listeners, messages, pulls
from nightdesk.shared.domain.work.messages import API, HOME
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners
from nightdesk.shared.turns.runner import GAVE_UP, Turn

log = logging.getLogger(__name__)

SLOTS = 20
_RETRY_SECONDS = 24 * 3600
_LONGEST_WAIT = 300
_QUIET_TRIES = 4  # after which whoever asked for a post hears that it is late
_LEAST_TRIES = 10  # for a message that spent its day waiting for new credentials


@dataclass(frozen=True)
class Delivery:
    view: views.Message
    to: Destination
    text: str
    files: list[Attachment]
    approval: str | None
    parts_sent: int
    approved: bool
    standing: bool
    posting: Posting | None


class OutboxLoop:
    queue: Queue = "outbox"

    def __init__(
        self, api: ApiChannel, channels: Mapping[str, base.Channel], home: Destination, settings: Settings
    ) -> None:
        self._api, self._channels, self._home, self._settings = api, channels, home, settings

    async def run(self, turn: Turn) -> None:
        while delivery := await turn.write(_next, self._home):
            try:
                await self._deliver(turn, delivery)
            except NeedsApprovalError as readers:
                await turn.write(_hold, str(readers))
            except CredentialsError as error:
                await turn.write(_refused, delivery.to.source, error)
                return
            except ChannelError as error:
                if await turn.write(_not_sent, error):
                    return
            else:
                untried = delivery.to.source == API and self._api.skips_space(delivery.view.space)
                await turn.write(_sent, None if untried else delivery.to.source)

    async def _deliver(self, turn: Turn, delivery: Delivery) -> None:
        async def posted(ref: str | None) -> None:
            await turn.write(_part_sent, delivery.to.source, ref)

        if delivery.posting:
            await recheck(delivery.posting, self._channels, self._settings)
        if delivery.to.source == API:
            await self._api.deliver(delivery.view)
        elif delivery.to.source == spaces.A2A:
            return  # a peer reads its task's messages from the store
        elif channel := self._channels.get(delivery.to.source):
            details = delivery.text, delivery.files, delivery.approval, delivery.parts_sent
            flags = delivery.approved, delivery.standing, delivery.posting.place.mentions if delivery.posting else ()
            await channel.deliver(base.Outgoing(delivery.view.id, delivery.to.address, *details, posted, *flags))
        else:
            raise ChannelError(f"{delivery.to.source} is not set up")

    def give_up(self, tx: Tx, owner: Owner) -> None:
        if message := _oldest(tx, owner):
            _fail(tx, message, GAVE_UP)
        owners.park(tx, owner, tx.now)


def _oldest(tx: Tx, owner: Owner) -> Message | None:
    return tx.first(Message, thread_id=Thread.number_of(owner.id), state="pending")


def _next(tx: Tx, owner: Owner, home: Destination) -> Delivery | None:
    while (message := _oldest(tx, owner)) and message.thread.source == pulls.RELAY:
        _relay(tx, message)
    if message and message.thread.drafts and message.draft is None:
        approvals.ask_to_send(tx, message)
    if message is None or message.draft == "asked":
        owners.park(tx, owner)
        return None
    to = destinations.of(tx, message, home)
    with tx.everywhere():  # what is relayed may have files of a public space
        files = [tx.get_one(File, number) for number in message.files if to.source not in (API, spaces.A2A)]
        attached, view = [Attachment(file.name, file.content) for file in files], views.message(tx, message)
    asked = tx.find(Approval, message.asks) if message.asks else None
    standing = asked is not None and asked.kind in approvals.STANDING
    details = (
        attached,
        message.asks,
        message.parts_sent,
        message.draft == "approved",
        standing,
        read_posting(tx, message),
    )
    return Delivery(view, to, destinations.text_of(message), *details)


def _relay(tx: Tx, message: Message) -> None:
    """Copy a follower's message to those who asked for the work. No model of theirs reads a public follower's words."""
    message.state = "sent"
    with tx.everywhere():
        for thread in tx.rows(Thread, id=message.thread.address.get("threads", [])):
            copy = messages.say(tx, thread, message.text)
            copy.asks, copy.files, copy.session_id = message.asks, list(message.files), message.session_id
            copy.quotes_outsider = message.quotes_outsider or spaces.is_public(message.space)
            copy.quotes_withheld = message.quotes_withheld
        tx.flush()


def _hold(tx: Tx, owner: Owner, readers: str) -> None:
    if message := _oldest(tx, owner):
        approvals.hold(tx, message, readers)
    owners.reset_failures(owner)


def _part_sent(tx: Tx, owner: Owner, source: str, ref: str | None) -> None:
    """Count a sent part, and remember its id so that replies find its thread. Replies at home start new threads."""
    if message := _oldest(tx, owner):
        message.parts_sent += 1
        owners.reset_failures(owner)
        if ref and message.thread.source != HOME:
            tx.merge(Alias(source=source, space=message.space, ref=short(ref, 400), thread_id=message.thread_id))


def _refused(tx: Tx, owner: Owner, source: str, error: CredentialsError) -> None:
    """Back off after refused credentials, more as the message ages: a service may lock out one who keeps failing."""
    age = 0.0
    if message := _oldest(tx, owner):
        log.warning("%s waits: %s", message.ref, error)
        message.error, age = str(error), tx.now - message.created_at
        listeners.refuse(tx, source, str(error))
        _tell_of_delay(tx, message)
    owners.reset_failures(owner)
    owners.back_off(tx, owner, max(error.retry_after, min(1 + age / 2, _LONGEST_WAIT)))


def _sent(tx: Tx, owner: Owner, source: str | None = None) -> None:
    listeners.try_again(tx, [source] if source else [])
    if message := _oldest(tx, owner):
        message.state, message.error = "sent", None
        traces.delivered(tx, message)
        messages.tell_asker(tx, message.post_id, "Posted in {place}.")
    owners.reset_failures(owner)


def _not_sent(tx: Tx, owner: Owner, error: ChannelError) -> bool:
    """Record a failed delivery, and return whether the outbox is parked to try again later."""
    if message := _oldest(tx, owner):
        log.warning("%s was not delivered: %s", message.ref, error)
        message.error = str(error)
        in_time = tx.now < message.created_at + _RETRY_SECONDS or owner.failures < _LEAST_TRIES
        if in_time and not error.permanent:
            owner.failures, owner.recoveries = owner.failures + 1, 0
            owners.back_off(tx, owner, max(error.retry_after, backoff(owner.failures, _LONGEST_WAIT)))
            if owner.failures >= _QUIET_TRIES:
                _tell_of_delay(tx, message)
            return True
        _fail(tx, message, str(error))
    owners.reset_failures(owner)
    return False


def _fail(tx: Tx, message: Message, cause: str) -> None:
    message.state, message.error = "failed", cause
    traces.delivered(tx, message)
    what = "all of it " if message.parts_sent else ""
    messages.tell_asker(tx, message.post_id, f"I couldn't post {what}in {{place}}: {cause}.")


def _tell_of_delay(tx: Tx, message: Message) -> None:
    news = f"I can't post in {{place}} yet, and keep trying: {message.error}."
    messages.tell_asker(tx, message.post_id, news, once="late")
