"""The Router's tools."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from nightdesk.router.decide import dispatch, remembering
from nightdesk.router.decide.decision import Decision, Found, RouterTool, is_request
from nightdesk.router.search import recall
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Pull, Thread, Trigger
from nightdesk.shared.domain.team import lists, memories, schedules
from nightdesk.shared.domain.work import approvals, budgets, pulls, sessions
from nightdesk.shared.model import tools
from nightdesk.shared.model.replies import Call
from nightdesk.shared.model.tools import Text, Toolbox, ToolError
from nightdesk.shared.settings.main import Settings

_RECALLS_IN_ONE_REPLY = 4
_NONE_WAITS = "none of these triggers is waiting for a decision."


class OnTriggers(RouterTool):
    """A tool that acts on the triggers that it names. In a room that is only observed, it is recorded instead."""

    implies_trigger: ClassVar[bool] = False  # if it names none, it is about `Decision.implied`

    def carry_out(self, tx: Tx, decision: Decision, settings: Settings) -> str:
        named, _ = decision.resolve(self.refs)
        if self.implies_trigger and not self.refs and decision.implied:
            named = [decision.implied]
        about = named or [t for t in decision.batch if getattr(self, "thread", None) in (None, t.thread.name)]
        if not about or any(trigger.urgent or trigger.thread.mode != "observe" for trigger in about):
            return self.act(tx, decision, named, settings)
        arguments = self.model_dump_json(exclude={"triggers", "thread"}, exclude_none=True)
        for trigger in about:
            trigger.state, trigger.reason = "ignored", f"observed: would {type(self).__name__.lower()} {arguments}"
        return "Recorded, and not done: this room is only observed."

    @abstractmethod
    def act(self, tx: Tx, decision: Decision, named: list[Trigger], settings: Settings) -> str: ...


class Dispatch(OnTriggers):
    """Start a Worker on a request that needs files read or changed, or commands run. Later messages in these
    triggers' threads go straight to it."""

    triggers: list[str] = Field(min_length=1, description="The ids of the triggers that it is for.")
    brief: Text = Field(description="The goal, and what counts as done.")
    speculative: bool | None = Field(None, description="True if nobody asked: silent unless it succeeds.")
    machine: str | None = Field(None, description="Only if the requester wants it done on a particular one.")

    def act(self, tx: Tx, decision: Decision, named: list[Trigger], settings: Settings) -> str:
        _refuse_answers(named)
        if not named:
            raise ToolError(_NONE_WAITS)
        if not any(t.urgent for t in named) and not budgets.may_speak_unasked(tx, settings.budget):
            raise ToolError("today's limit on unasked messages is reached, so start no unasked work.")
        _, older = decision.resolve(self.refs)
        session = dispatch.dispatch(tx, self.brief, named, settings, older, self.speculative, self.machine)
        return f"Dispatched {session.ref}."


class Reply(OnTriggers):
    """Pass on a Worker's report, or answer something that needs no files and no commands."""

    failure_holds_replies = False

    thread: str
    text: str | None = Field(None, description="Leave out to pass on the thread's report as written.")
    triggers: list[str] | None = Field(None, description="The ids that it answers. Default: the thread's.")

    def order(self) -> int:
        return 1 if self.triggers or not (self.text or "").strip() else 4

    def act(self, tx: Tx, decision: Decision, named: list[Trigger], settings: Settings) -> str:
        thread = self._find_thread(tx, decision, named)
        here = [trigger for trigger in decision.batch if trigger.thread is thread]
        about = named if self.triggers else [t for t in here if t.state == "pending" or t is decision.implied]
        text = "" if any(map(_answers_comments, here)) else (self.text or "").strip()
        if not text:
            about = [trigger for trigger in about if trigger.is_report]
        elif not self.triggers:  # a report that could not be ignored is not what this text is about
            ignored = {ref for tool in decision.tools.values() if isinstance(tool, Ignore) for ref in tool.refs}
            about = [trigger for trigger in about if trigger.ref not in ignored]
        if not (about and all(trigger.is_report for trigger in about)):
            if thread in decision.held:
                raise ToolError("not sent, because another call about this thread failed.")
            if decision.recalling:
                raise ToolError("not sent. Read what `recall` found, and then reply.")
            if len(pulls.places(thread, [trigger for trigger in about if trigger.addressed])) > 1:
                raise ToolError("not sent: these are different review threads. Reply to each, named in `triggers`.")
        if not any(trigger.urgent for trigger in here):
            _speak_unasked(tx, thread, decision.space, settings)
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


class Steer(OnTriggers):
    """Give a session new information or instructions. Reopens it if it has ended."""

    implies_trigger = True

    session: str
    text: Text
    triggers: list[str] | None = Field(None, description="The ids of triggers to hand to it.")

    def act(self, tx: Tx, decision: Decision, named: list[Trigger], settings: Settings) -> str:
        _refuse_answers(named)
        session = decision.session(self.session)
        if self.triggers and not named:
            raise ToolError(_NONE_WAITS)
        dispatch.steer(tx, session, self.text, named, after_report=any(t.is_report for t in decision.batch))
        return f"Steered {session.ref}."


class Attach(OnTriggers):
    """Give a live session other threads about the same incident. Each then gets its outcome."""

    session: str
    triggers: list[str] = Field(min_length=1)

    def act(self, tx: Tx, decision: Decision, named: list[Trigger], settings: Settings) -> str:
        if not named:
            raise ToolError(_NONE_WAITS)
        dispatch.attach(tx, session := decision.session(self.session), named)
        return f"Attached to {session.ref}."


class Stop(OnTriggers):
    """Stop a session and its jobs. Those who asked for it are told."""

    implies_trigger = True

    session: str
    triggers: list[str] | None = Field(None, description="The ids of the triggers that ask for this.")

    def act(self, tx: Tx, decision: Decision, named: list[Trigger], settings: Settings) -> str:
        if not (session := decision.session(self.session)).live:
            return f"{session.ref} had already ended ({session.state})."
        asking = [trigger for trigger in named if trigger.addressed]
        by = asking[0].sender if asking else settings.name
        sessions.stop(tx, session, by)
        decision.stopped.append((session, by, asking))
        return f"Stopped {session.ref}."


class Ignore(RouterTool):
    """Record that these triggers need nothing."""

    failure_holds_replies = False

    triggers: list[str]

    def order(self) -> int:
        return 2

    def carry_out(self, tx: Tx, decision: Decision, settings: Settings) -> str:
        """A Worker's report on work that a person asked for is their answer, so it stays to be passed on."""
        awaited = []
        for t in (trigger for trigger in decision.resolve(self.refs)[0] if trigger.state == "pending"):
            if t.is_report and t.source == "worker" and t.session and not t.session.speculative:
                awaited.append(t.ref)
            else:
                t.state, t.reason = "ignored", "the Router chose to"
        if awaited:
            raise ToolError(f"someone is waiting for {', '.join(awaited)}. Pass it on with `reply`.")
        return "Ignored."


class Share(tools.Share, RouterTool):
    def order(self) -> int:
        return 3

    def carry_out(self, tx: Tx, decision: Decision, settings: Settings) -> str:
        """The request for approval also serves as the answer to the member who asked."""
        asking = decision.sole_asker("sharing")
        approval = approvals.ask_to_share(tx, self, asking[0].thread, asking[0].sender, None)
        for trigger in asking:
            trigger.state, trigger.reason = "answered", f"waits for {approval.ref}"
        return f"{approval.approver} has been asked, as {approval.ref}. It is posted if they approve."


class Schedule(tools.Schedule, RouterTool):
    def carry_out(self, tx: Tx, decision: Decision, settings: Settings) -> str:
        asker = _schedule_asker(decision, self.trigger)
        return decision.confirm(asker, schedules.add(tx, self, asker.thread, asker.sender, settings.zone))


class Unschedule(tools.Unschedule, RouterTool):
    def carry_out(self, tx: Tx, decision: Decision, settings: Settings) -> str:
        asker = _schedule_asker(decision, self.trigger)
        return decision.confirm(asker, schedules.cancel(tx, self.schedule, decision.space))


class Recall(tools.Recall, RouterTool):
    failure_holds_replies = False

    def carry_out(self, tx: Tx, decision: Decision, settings: Settings) -> str:
        if not decision.recalling or self not in decision.found:
            raise ToolError("you have looked up enough. Decide with what you have.")
        return lists.page(tx, decision.space, self, settings) or decision.found[self]


class Remember(tools.Remember, RouterTool):
    """Keep something lasting that a member said, in one sentence."""

    trigger: str | None = None

    def carry_out(self, tx: Tx, decision: Decision, settings: Settings) -> str:
        if not (said := _members_words(decision, self.trigger)).addressed:
            if said.thread.mode == "observe":
                raise ToolError("not done: nobody asked for that.")
            remembering.check_overheard(said, self.text)
        memory = memories.add(tx, decision.space, self.kind, self.text, source=said.ref, person=said.sender)
        if said.addressed:
            decision.confirm(said, f"Remembered as {memory.ref}: {memory.text}")
        return memories.line(memory)


class Forget(tools.Forget, RouterTool):
    trigger: str | None = None

    def carry_out(self, tx: Tx, decision: Decision, settings: Settings) -> str:
        if not (said := _members_words(decision, self.trigger)).addressed:
            raise ToolError("not done: nobody asked for that.")
        memories.forget(tx, memory := memories.own(tx, self.memory, decision.space))
        decision.confirm(said, f"Forgot {memory.ref}.")
        return memories.line(memory)


# Their order is part of every request, so a new one goes at the end.
TOOLS = Toolbox[RouterTool](
    Dispatch, Reply, Steer, Stop, Ignore, Share, Attach, Schedule, Unschedule, Recall, Remember, Forget
)


async def look_up(store: Store, space: str, calls: Sequence[Call]) -> Found:
    """Answer a reply's `recall` calls before it is committed, so that no search holds the write lock."""
    found: dict[tools.Recall, str] = {}
    for call in [call for call in calls if call.name == "recall"][:_RECALLS_IN_ONE_REPLY]:
        if isinstance(tool := TOOLS.parse_or_none(call), Recall):  # the decision tells of a malformed call
            try:
                found[tool] = await recall.answer(store, space, tool)
            except ToolError as error:
                found[tool] = error.result
    return found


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


def _answers_comments(trigger: Trigger) -> bool:
    """Return whether this report answers pull request comments. It goes out as written: outsiders may read it."""
    own = trigger.session is not None and pulls.on_thread(trigger.session, trigger.thread)
    return trigger.is_report and (own or pulls.is_inline(trigger))


def _refuse_answers(named: list[Trigger]) -> None:
    if answer := next(filter(_answers_comments, named), None):
        raise ToolError(f"{answer.ref} answers comments on a pull request. Pass it on with `reply`.")


def _schedule_asker(decision: Decision, ref: str | None) -> Trigger:
    named, _ = decision.resolve([ref] if ref else [])
    return next(filter(is_request, named), None) or decision.sole_asker("a schedule")[0]


def _members_words(decision: Decision, ref: str | None) -> Trigger:
    """Return the trigger that a change to memory rests on, which must be a member's own words in this batch."""
    said = next(iter(decision.resolve([ref])[0] if ref else decision.sole_asker("a change to memory")), None)
    if said is None or not said.is_members_own or said.kind == "reminder":
        raise ToolError("only a member's own words, named in `trigger`, can change memory.")
    return said
