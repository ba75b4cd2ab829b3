"""The tools that say something in another place, or at another time."""

from abc import abstractmethod
from collections.abc import Sequence

from pydantic import Field

from nightdesk.router.decide.decision import Decision, RouterTool, is_request, requests
from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval, Session, Trigger
from nightdesk.shared.domain.team import schedules
from nightdesk.shared.domain.team.places import Place, PlaceError, UnknownError, Wish
from nightdesk.shared.domain.work import approvals, posts
from nightdesk.shared.model import tools
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.settings.main import Settings

_PUBLIC = "Outsiders can read this, so I post nowhere else from here. Ask me in a team room or a direct message."


class NamesPlace(RouterTool):
    """A tool whose room or person is looked up before the reply is carried out."""

    failure_holds_posts = False

    @abstractmethod
    def wish(self, batch: Sequence[Trigger]) -> Wish | None:
        """Return what to look up, or None if there is nothing, or nobody in the batch may ask for it."""

    def order(self) -> int:
        return 1  # after a dispatch that it may wait for, and before any reply that might claim it

    def found(self, tx: Tx, decision: Decision) -> tuple[Trigger, Place]:
        wish = self.wish(decision.batch)
        if wish is None and not self.refs and sum(map(posts.may_direct, decision.batch)) > 1:
            raise ToolError("name the request for it in `triggers`.")
        if spaces.is_public(decision.space):
            named = decision.resolve(self.refs)[0] or decision.batch
            decision.unplaced += [(trigger, _PUBLIC) for trigger in named if is_request(trigger)][:1]
        request = posts.check_request(tx.get(Trigger, wish.request) if wish else None)
        if request.state == "pending" and request.thread in decision.undone:
            raise ToolError("not done, because another call about this thread failed. Make both again.")
        if wish is None or (place := decision.places.get(wish)) is None:
            raise ToolError("this was not looked up. Name fewer places in one reply.")
        if isinstance(place, PlaceError):
            decision.unplaced.append((request, f"{place} So I will post nothing there. Where should it go?"))
            raise place
        return request, place


class Post(tools.Post, NamesPlace):
    session: str | None = Field(None, description="To wait for.")
    triggers: list[str] | None = None

    def wish(self, batch: Sequence[Trigger]) -> Wish | None:
        request = _request(batch, self.refs)
        return Wish(request.id, self.to, tuple(self.mention or ())) if request else None

    def carry_out(self, tx: Tx, decision: Decision, settings: Settings) -> str:
        _check_not_recalling(decision)
        request, place = self.found(tx, decision)
        try:
            return self._post(tx, decision, request, place)
        except ToolError:  # another call may yet settle the request
            decision.unplaced.append((request, f"I could not arrange the post in {place.label}. Please ask again."))
            raise

    def _post(self, tx: Tx, decision: Decision, request: Trigger, place: Place) -> str:
        text = (self.text or "").strip() or None
        if text and not self.session:
            return _post_now(tx, decision, request, place, text)
        session = self._awaited(tx, request)
        if posts.is_over(session, request, place):
            return _settled(decision, request, place, posts.outcome_now(tx, request, place, session, text))
        promise = posts.when_done(tx, request, place, session, text)
        if given := posts.given_to(request):
            posts.tell_worker(tx, given, place, of_outcome=given is session and not text)
        return promise if request.kind == "reminder" and request.session else decision.confirm(request, promise)

    def _awaited(self, tx: Tx, request: Trigger) -> Session:
        """Return the session to wait for. Beside a dispatch, an id may be only a guess at the new session's."""
        given = posts.given_to(request)
        named = tx.find(Session, self.session) if self.session else None
        if named and (not given or (named.live and named.created_at < tx.now)):
            return named.root
        if self.session and not given:
            raise ToolError(f"there is no session {headline(self.session, 40)}. A session's id is like s7.")
        if (session := request.session or request.thread.session) is None:
            raise ToolError("there is no work here whose outcome to post. Give `text` or `session`, or `dispatch` too.")
        return session.root


class Share(tools.Share, NamesPlace):
    def wish(self, batch: Sequence[Trigger]) -> Wish | None:
        request = _request(batch, [])
        return Wish(request.id, self.thread) if request and posts.as_post(self, request.thread) else None

    def carry_out(self, tx: Tx, decision: Decision, settings: Settings) -> str:
        """The request for approval also serves as the answer to the member who asked."""
        if (wish := self.wish(decision.batch)) and not isinstance(decision.places.get(wish), UnknownError):
            _check_not_recalling(decision)
            return _post_now(tx, decision, *self.found(tx, decision), self.text)
        asking = decision.sole_asker("sharing")
        approval = approvals.ask_to_share(tx, self, asking[0].thread, asking[0].sender, None)
        decision.held.add(asking[0].thread)
        for trigger in asking:
            trigger.state, trigger.reason = "answered", f"waits for {approval.ref}"
        return f"{approval.approver} has been asked, as {approval.ref}. It is posted if they approve."


class Schedule(tools.Schedule, NamesPlace):
    def wish(self, batch: Sequence[Trigger]) -> Wish | None:
        named = [trigger for trigger in batch if trigger.ref == self.trigger]
        request = _request(requests(named) or requests(batch), [])
        return Wish(request.id, self.to) if request and self.to else None

    def carry_out(self, tx: Tx, decision: Decision, settings: Settings) -> str:
        asker = _schedule_asker(decision, self.trigger)
        if not self.to:
            return decision.confirm(asker, schedules.add(tx, self, asker.thread, asker.sender, settings.zone))
        request, place = self.found(tx, decision)
        text = posts.schedule(tx, self, request, place, settings.zone)
        decision.say(request.thread, text, [] if decision.recalling else [request])  # whatever the model says of it
        return text


class Unschedule(tools.Unschedule, RouterTool):
    def carry_out(self, tx: Tx, decision: Decision, settings: Settings) -> str:
        asker = _schedule_asker(decision, self.trigger)
        return decision.confirm(asker, schedules.cancel(tx, self.schedule, decision.space, asker.sender))


def _request(batch: Sequence[Trigger], refs: Sequence[str]) -> Trigger | None:
    """Return the latest of the named requests, or of all in the batch, if they are one person's in one thread."""
    asking = [trigger for trigger in batch if posts.may_direct(trigger) and (not refs or trigger.ref in refs)]
    return asking[-1] if len({(trigger.sender, trigger.thread_id) for trigger in asking}) == 1 else None


def _check_not_recalling(decision: Decision) -> None:
    if decision.recalling:
        raise ToolError("not sent. Read what `recall` found, and then post.")


def _post_now(tx: Tx, decision: Decision, request: Trigger, place: Place, text: str) -> str:
    approval = posts.now(tx, request, place, text)
    if given := posts.given_to(request):
        posts.tell_worker(tx, given, place, of_outcome=False)
    return _settled(decision, request, place, approval)


def _settled(decision: Decision, request: Trigger, place: Place, approval: Approval | None) -> str:
    """Mark the request as answered: by the request for approval, or by the news of the delivery."""
    if request.state == "pending":
        request.state, request.reason = "answered", f"waits for {approval.ref}" if approval else None
    if approval is None:
        return f"It is on its way to {place.label}. They are told when it has arrived."
    decision.held.add(request.thread)
    return f"{approval.approver} has been asked, as {approval.ref}. It is posted if they approve."


def _schedule_asker(decision: Decision, ref: str | None) -> Trigger:
    named, _ = decision.resolve([ref] if ref else [])
    return (requests(named) or decision.sole_asker("a schedule"))[0]
