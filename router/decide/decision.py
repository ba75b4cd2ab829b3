"""Carries out one reply of the Router's model, inside the transaction that records it."""

import re
from collections.abc import Iterable, Mapping, Sequence

from sqlalchemy import select

from nightdesk.router.decide import dispatch, remembering
from nightdesk.router.decide.tools import (
    TOOLS,
    Attach,
    Dispatch,
    Forget,
    Ignore,
    Remember,
    Reply,
    RouterTool,
    Steer,
    Stop,
)
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Pull, Session, Thread, Trigger
from nightdesk.shared.domain.team import lists, memories, schedules
from nightdesk.shared.domain.work import approvals, budgets, messages, pulls, sessions
from nightdesk.shared.model.replies import Call
from nightdesk.shared.model.tools import Recall, Schedule, Share, ToolError, Unschedule
from nightdesk.shared.settings.main import Settings

_ACTS = ("dispatch", "steer", "stop", "share", "attach", "schedule", "unschedule", "remember", "forget")
MAX_RECALLS = 3  # replies that may put a trigger off to look something up

Found = Mapping[Recall, str]


class Decision:
    def __init__(
        self, tx: Tx, space: str, batch: Sequence[int], settings: Settings, found: Found | None = None
    ) -> None:
        self._settings, self._caps = settings, settings.budget
        self._tx, self._space, self._ids = tx, space, batch
        shown = tx.rows(Trigger, id=list(batch))
        # A /stop may have withdrawn some while the model was thinking.
        self._batch = [trigger for trigger in shown if trigger.state == "pending"]
        self._held: set[Thread] = set()  # where an act failed, so a reply could be a false promise
        self._spoken: set[Thread] = set()
        self._implied: Trigger | None = None
        self._to_ignore: set[str] = set()
        self._stopped: list[tuple[Session, str, list[Trigger]]] = []
        self._confirmed: list[tuple[Trigger, str]] = []
        self._found = found or {}
        self._recalling = bool(found) and any(trigger.recalls < MAX_RECALLS for trigger in self._batch)

    def carry_out(self, calls: Sequence[Call], delay: float) -> list[str]:
        """Carry out the calls and return each one's result. Actions go first, so replies settle only what is left."""
        tools: dict[int, RouterTool] = {}
        results: dict[int, str] = {}
        for index, call in enumerate(calls):
            try:
                tools[index] = TOOLS.parse(call)
            except ToolError as error:
                results[index] = self._failed(call, error)
        self._to_ignore = {ref for tool in tools.values() if isinstance(tool, Ignore) for ref in tool.triggers}
        self._implied = self._sole_unnamed(tools.values()) if not results else None
        for index in sorted(range(len(calls)), key=lambda index: _rank(tools.get(index))):
            try:
                results[index] = results.get(index) or self._run(tools[index])
            except ToolError as error:
                results[index] = self._failed(calls[index], error)
        self._announce_stops()
        for asker in dict(self._confirmed):  # exactly what was done, unless the Router has answered
            if asker.state == "pending" or asker.thread not in self._spoken:
                text = "\n".join(t for a, t in self._confirmed if a is asker)
                self._say(asker.thread, text, [] if self._recalling else [asker])
        handed = {trigger.thread for trigger in self._batch if trigger.thread.live_session}
        if handed:
            dispatch.forward_pending(self._tx, handed, self._ids, delay)
        self._settle_the_rest()
        return [results[index] for index in range(len(calls))]

    def _sole_unnamed(self, tools: Iterable[RouterTool]) -> Trigger | None:
        """Return the one request that no call names, if any. A `steer` or `stop` without triggers is about it."""
        named = {ref for tool in tools for ref in getattr(tool, "triggers", None) or []}
        unnamed = [trigger for trigger in self._batch if trigger.ref not in named]
        return unnamed[0] if len(unnamed) == 1 and unnamed[0].addressed else None

    def _run(self, tool: RouterTool) -> str:
        if isinstance(tool, Share):
            return self._share(tool)
        if isinstance(tool, Schedule | Unschedule):
            return self._schedule(tool)
        if isinstance(tool, Recall):
            return self._recall(tool)
        if isinstance(tool, Remember | Forget):
            return self._change_memory(tool)
        tx, (named, older) = self._tx, self._resolve(tool.triggers or [])
        if isinstance(tool, Steer | Stop) and not tool.triggers and self._implied:
            named = [self._implied]
        if not isinstance(tool, Ignore) and self._only_observed(tool, named):
            return "Recorded, and not done: this room is only observed."
        if isinstance(tool, Dispatch | Steer) and (answer := next(filter(_answers_comments, named), None)):
            raise ToolError(f"{answer.ref} answers comments on a pull request. Pass it on with `reply`.")
        match tool:
            case Attach():
                if not named:
                    raise ToolError("none of these triggers is waiting for a decision.")
                dispatch.attach(tx, session := self._session(tool.session), named)
                return f"Attached to {session.ref}."
            case Dispatch():
                if not named:
                    raise ToolError("none of these triggers is waiting for a decision.")
                if not any(t.urgent for t in named) and not budgets.may_speak_unasked(tx, self._caps):
                    raise ToolError("today's limit on unasked messages is reached, so start no unasked work.")
                return f"Dispatched {dispatch.dispatch(tx, tool, named, older, self._settings).ref}."
            case Steer():
                session = self._session(tool.session)
                if older and not named:
                    raise ToolError("none of these triggers is waiting for a decision.")
                after_report = any(trigger.is_report for trigger in self._batch)
                dispatch.steer(tx, session, tool.text, named, after_report=after_report)
                return f"Steered {session.ref}."
            case Stop():
                return self._stop(self._session(tool.session), named)
            case Ignore():
                return _ignore([trigger for trigger in named if trigger.state == "pending"])
            case Reply():
                return self._reply(tool, named)

    def _only_observed(self, tool: Dispatch | Reply | Steer | Stop | Attach, named: list[Trigger]) -> bool:
        """Return whether the call is about observed rooms only. If so, record on the triggers what it would do."""
        about = named or [t for t in self._batch if not isinstance(tool, Reply) or t.thread.name == tool.thread]
        if not about or any(trigger.urgent or trigger.thread.mode != "observe" for trigger in about):
            return False
        arguments = tool.model_dump_json(exclude={"triggers", "thread"}, exclude_none=True)
        for trigger in about:
            trigger.state, trigger.reason = "ignored", f"observed: would {type(tool).__name__.lower()} {arguments}"
        return True

    def _reply(self, tool: Reply, named: list[Trigger]) -> str:
        thread = self._thread(tool.thread, named)
        here = [trigger for trigger in self._batch if trigger.thread is thread]
        about = named if tool.triggers else [t for t in here if t.state == "pending" or t is self._implied]
        text = "" if any(map(_answers_comments, here)) else _text(tool)
        if not text:
            about = [trigger for trigger in about if trigger.is_report]
        elif not tool.triggers:  # a report that could not be ignored is not what this text is about
            about = [trigger for trigger in about if trigger.ref not in self._to_ignore]
        if thread in self._held and not (about and all(trigger.is_report for trigger in about)):
            raise ToolError("not sent, because another call about this thread failed.")
        if self._recalling and not (about and all(trigger.is_report for trigger in about)):
            raise ToolError("not sent. Read what `recall` found, and then reply.")
        speculating = thread.live_session and thread.live_session.silent
        if speculating and not any(trigger.urgent for trigger in here):
            raise ToolError("not sent: speculative work on this thread stays silent until it succeeds.")
        if not any(trigger.urgent for trigger in here):
            if thread.mode != "proactive" or self._tx.count(Pull, Pull.thread_id == thread.id):
                raise ToolError("not sent: nothing unasked is said in this thread.")
            if not budgets.may_speak_unasked(self._tx, self._caps):
                raise ToolError("not sent: today's limit on unasked messages is reached.")
            budgets.spoke_unasked(self._tx)
            # An outsider whose answers are drafts could otherwise have one posted next door.
            thread.drafts |= bool(self._tx.count(Thread, Thread.space == self._space, Thread.drafts.is_(True)))
        if text:
            self._say(thread, text, about)
        elif about:
            for report in about:
                self._say(thread, report.text, [report])
        else:
            raise ToolError("there is no report to pass on in this thread, so `text` is needed.")
        return "Sent."

    def _share(self, tool: Share) -> str:
        """Ask for approval to share. That request also serves as the answer to the member who asked."""
        asking = self._sole_asker("sharing")
        approval = approvals.ask_to_share(self._tx, tool, asking[0].thread, asking[0].sender, None)
        for trigger in asking:
            trigger.state, trigger.reason = "answered", f"waits for {approval.ref}"
        return f"{approval.approver} has been asked, as {approval.ref}. It is posted if they approve."

    def _schedule(self, tool: Schedule | Unschedule) -> str:
        named, _ = self._resolve([tool.trigger] if tool.trigger else [])
        asker = next((t for t in named if _is_request(t)), None) or self._sole_asker("a schedule")[0]
        if isinstance(tool, Schedule):
            result = schedules.add(self._tx, tool, asker.thread, asker.sender, self._settings.zone)
        else:
            result = schedules.cancel(self._tx, tool.schedule, self._space)
        self._confirmed.append((asker, result))
        return result

    def _recall(self, tool: Recall) -> str:
        if not self._recalling or tool not in self._found:
            raise ToolError("you have looked up enough. Decide with what you have.")
        return lists.page(self._tx, self._space, tool, self._settings) or self._found[tool]

    def _change_memory(self, tool: Remember | Forget) -> str:
        """Remember or forget, on a member's own words in this batch. Overheard talk can add, but not remove."""
        named, _ = self._resolve([tool.trigger] if tool.trigger else [])
        said = next(iter(named if tool.trigger else self._sole_asker("a change to memory")), None)
        if said is None or not said.is_members_own or said.kind == "reminder":
            raise ToolError("only a member's own words, named in `trigger`, can change memory.")
        if not said.addressed and (isinstance(tool, Forget) or said.thread.mode == "observe"):
            raise ToolError("not done: nobody asked for that.")
        if isinstance(tool, Forget):
            memory = memories.own(self._tx, tool.memory, self._space)
            notice = f"Forgot {memory.ref}."
            memories.forget(self._tx, memory)
        else:
            if not said.addressed:
                remembering.check_overheard(said, tool.text)
            memory = memories.remember(self._tx, tool, self._space, source=said.ref, person=said.sender)
            notice = f"Remembered as {memory.ref}: {memory.text}"
        if said.addressed:
            self._confirmed.append((said, notice))
        return memories.line(memory)

    def _sole_asker(self, what: str) -> list[Trigger]:
        asking = [trigger for trigger in self._batch if _is_request(trigger) and trigger.state == "pending"]
        if len({(trigger.sender, trigger.thread) for trigger in asking}) != 1:
            raise ToolError(f"{what} needs a member's request. Handle the other triggers in the same reply.")
        return asking

    def _say(self, thread: Thread, text: str, about: Sequence[Trigger]) -> None:
        for trigger in about:
            if trigger.state == "pending" or trigger is self._implied:
                trigger.state, trigger.reason = "answered", None
        messages.say(self._tx, thread, text, about)
        self._spoken.add(thread)

    def _stop(self, session: Session, named: list[Trigger]) -> str:
        if not session.live:
            return f"{session.ref} had already ended ({session.state})."
        asking = [trigger for trigger in named if trigger.addressed]
        by = asking[0].sender if asking else self._settings.name
        sessions.stop(self._tx, session, by)
        self._stopped.append((session, by, asking))
        return f"Stopped {session.ref}."

    def _announce_stops(self) -> None:
        """Tell whoever asked for the stop, or for the work, unless the Router has just spoken to them."""
        for session, by, asking in self._stopped:
            told = set(self._spoken)
            for trigger in asking:
                if trigger.state == "pending":
                    self._say(trigger.thread, f"Stopped {sessions.title(session)}.", [trigger])
                    told.add(trigger.thread)
            sessions.notify(self._tx, session, sessions.stop_notice(session, by), skip=told)

    def _settle_the_rest(self) -> None:
        for trigger in self._batch:
            if trigger.state != "pending":
                continue
            if self._recalling and trigger.recalls < MAX_RECALLS:
                trigger.recalls += 1
            elif not trigger.urgent:
                trigger.state, trigger.reason = "ignored", "overheard"
            elif trigger.corrected:
                end_without_model(self._tx, trigger, "my model gave no usable decision")
            else:
                trigger.corrected = True

    def _failed(self, call: Call, error: ToolError) -> str:
        if call.name in _ACTS:
            refs = set(re.findall(r"t[0-9]+", call.arguments))
            named = [trigger for trigger in self._batch if trigger.ref in refs]
            self._held |= {trigger.thread for trigger in named or self._batch}
        return error.result

    def _resolve(self, refs: list[str]) -> tuple[list[Trigger], list[Trigger]]:
        """Return the named triggers in two lists: those of this batch, and the space's older ones."""
        older = []
        for ref in sorted(set(refs) - {trigger.ref for trigger in self._batch}):
            trigger = self._tx.find(Trigger, ref)
            if trigger is None or trigger.space != self._space or trigger.state == "dropped":
                raise ToolError(f"there is no trigger {headline(ref, 40)}. Waiting: {self._waiting()}.")
            older.append(trigger)
        return [trigger for trigger in self._batch if trigger.ref in refs], older

    def _waiting(self) -> str:
        return ", ".join(trigger.ref for trigger in self._batch if trigger.state == "pending") or "none"

    def _session(self, ref: str) -> Session:
        session = self._tx.find(Session, ref)
        if session is None or session.space != self._space:
            raise ToolError(f"there is no session {headline(ref, 40)}. A session's id is like s7.")
        return session.root

    def _thread(self, name: str, named: list[Trigger]) -> Thread:
        if stray := next((trigger for trigger in named if trigger.thread.name != name), None):
            raise ToolError(f"{stray.ref} is in the thread {stray.thread.name}; answer it there.")
        in_batch = (trigger.thread for trigger in (*named, *self._batch) if trigger.thread.name == name)
        known = select(Thread).where(Thread.space == self._space, Thread.name == name).order_by(Thread.id.desc())
        thread = next(in_batch, None) or self._tx.scalars(known).first()
        if thread is None:
            raise ToolError(f"there is no thread {headline(name, 80)}. Use a trigger's `thread`.")
        return thread


def _ignore(triggers: list[Trigger]) -> str:
    """Mark the triggers as ignored, except a Worker's report that a person waits for, which must be passed on."""
    awaited = [t for t in triggers if t.is_report and t.source == "worker" and t.session and not t.session.speculative]
    for trigger in triggers:
        if trigger not in awaited:
            trigger.state, trigger.reason = "ignored", "the Router chose to"
    if awaited:
        raise ToolError(f"someone is waiting for {', '.join(t.ref for t in awaited)}. Pass it on with `reply`.")
    return "Ignored."


def _is_request(trigger: Trigger) -> bool:
    return trigger.addressed and trigger.role == "member" and trigger.kind != "reminder"


def _answers_comments(trigger: Trigger) -> bool:
    """Return whether this report answers pull request comments. It goes out as written: outsiders may read it."""
    return trigger.is_report and trigger.session is not None and pulls.on_thread(trigger.session, trigger.thread)


def _rank(tool: RouterTool | None) -> float:
    if isinstance(tool, Reply):
        return 1 if tool.triggers or not _text(tool) else 3
    return 2 if isinstance(tool, Ignore) else 2.5 if isinstance(tool, Share) else 0


def _text(tool: Reply) -> str:
    return (tool.text or "").strip()


def end_without_model(tx: Tx, trigger: Trigger, cause: str, *, quote: bool = True) -> None:
    """End a trigger with no model: a report is passed on as written, and a request gets a failure notice."""
    if trigger.is_report:
        trigger.state, trigger.reason = "answered", f"passed on as written: {cause}"
        messages.say(tx, trigger.thread, trigger.text, [trigger])
        return
    trigger.state, trigger.reason = "failed", cause
    if trigger.addressed:
        what = f'"{headline(trigger.text, 60)}"' if quote else "your message"
        messages.say(tx, trigger.thread, f"I couldn't handle {what}: {cause}.{' Please ask again.' * quote}", [trigger])
