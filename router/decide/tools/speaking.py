"""`reply`: says something in a trigger's own thread."""

from pydantic import Field

from nightdesk.router.decide.decision import Decision
from nightdesk.router.decide.tools.base import OnTriggers
from nightdesk.router.decide.tools.work import Ignore
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Pull, Thread, Trigger
from nightdesk.shared.domain.work import budgets, posts, pulls
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.settings.main import Settings


class Reply(OnTriggers):
    """Pass on a Worker's report, or answer something that needs no files and no commands."""

    failure_holds_replies = False

    thread: str
    text: str | None = Field(None, description="Leave out to pass on the thread's report as written.")
    triggers: list[str] | None = Field(None, description="The ids that it answers. Default: the thread's.")

    def order(self) -> int:
        return 2 if self.triggers or not (self.text or "").strip() else 4

    def act(self, tx: Tx, decision: Decision, named: list[Trigger], settings: Settings) -> str:
        thread = self._find_thread(tx, decision, named)
        here = [trigger for trigger in decision.batch if trigger.thread is thread]
        about = named if self.triggers else [t for t in here if t.state == "pending" or t is decision.implied]
        text = "" if any(map(pulls.answers_comments, here)) else (self.text or "").strip()
        if not text:
            about = [trigger for trigger in about if trigger.is_report]
        elif not self.triggers:  # a report that could not be ignored is not what this text is about
            ignored = {ref for tool in decision.tools.values() if isinstance(tool, Ignore) for ref in tool.refs}
            about = [trigger for trigger in about if trigger.ref not in ignored]
        if not (about and all(trigger.is_report for trigger in about)):
            if thread in decision.held:
                raise ToolError("not sent, because another call about this thread failed or waits for approval.")
            if decision.recalling:
                raise ToolError("not sent. Read what `recall` found, and then reply.")
            if len(pulls.places(thread, [trigger for trigger in about if trigger.addressed])) > 1:
                raise ToolError("not sent: these are different review threads. Reply to each, named in `triggers`.")
        if not any(trigger.urgent or trigger.follows for trigger in here):
            _speak_unasked(tx, thread, decision.space, settings)
        if text and (due := [t for t in about if t.state == "pending" and posts.place_of(tx, t)]):
            return _post_as_scheduled(tx, due[0], about, text)
        if text:
            decision.say(thread, text, about)
        elif about:
            for report in about:
                decision.say(thread, report.text, [report])
        else:
            raise ToolError("there is no report to pass on in this thread, so `text` is needed.")
        return "Sent."

    def _find_thread(self, tx: Tx, decision: Decision, named: list[Trigger]) -> Thread:
        if stray := next((trigger for trigger in named if trigger.thread.name != self.thread), None):
            raise ToolError(f"{stray.ref} is in the thread {stray.thread.name}; answer it there.")
        in_batch = (trigger.thread for trigger in (*named, *decision.batch) if trigger.thread.name == self.thread)
        thread = next(in_batch, None) or tx.first(Thread, space=decision.space, name=self.thread, newest=True)
        if thread is None:
            raise ToolError(f"there is no thread {headline(self.thread, 80)}. Use a trigger's `thread`.")
        return thread


def _post_as_scheduled(tx: Tx, reminder: Trigger, about: list[Trigger], text: str) -> str:
    place = posts.place_of(tx, reminder)
    if place is None or len(about) > 1:
        raise ToolError(f"not sent: the answer to {reminder.ref} goes elsewhere. Name it alone in `triggers`.")
    approval = posts.now(tx, reminder, place, text)
    reminder.state, reminder.reason = "answered", f"waits for {approval.ref}" if approval else None
    return f"It is posted in {place.label}{' if they approve' if approval else ''}."


def _speak_unasked(tx: Tx, thread: Thread, space: str, settings: Settings) -> None:
    """Count a message that nobody waits for, or refuse it."""
    if thread.live_session and thread.live_session.silent:
        raise ToolError("not sent: speculative work on this thread stays silent until it succeeds.")
    if thread.mode != "proactive" or tx.count(Pull, Pull.thread_id == thread.id):
        raise ToolError("not sent: nothing unasked is said in this thread.")
    if not budgets.may_speak_unasked(tx, settings.budget):
        raise ToolError("not sent: today's limit on unasked messages is reached.")
    budgets.spoke_unasked(tx)
    # An outsider whose answers are drafts could otherwise have one posted next door.
    thread.drafts |= bool(tx.count(Thread, Thread.space == space, Thread.drafts.is_(True)))
