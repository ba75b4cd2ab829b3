"""Carries out one reply of the Router's model, inside the transaction that records it."""

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from nightdesk.router.decide import dispatch, on_call
from nightdesk.router.intake import earlier
from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.plan import Need, Plan, Rows
from nightdesk.shared.db.schema import InboxItem, Link, Machine, Message, Owner, Secret, Session, Step, Thread, Trigger
from nightdesk.shared.domain.team import agent_files, memories, skills
from nightdesk.shared.domain.team.places import Place, PlaceError, Wish
from nightdesk.shared.domain.work import hosts, messages, posts, sessions
from nightdesk.shared.model import tools
from nightdesk.shared.model.replies import Call
from nightdesk.shared.model.tools import Action, Toolbox, ToolError
from nightdesk.shared.settings.main import Settings

MAX_RECALLS = 3  # replies that may put a trigger off to look something up
_EVENTS_IN_A_TASK = 30  # a guess, for taking their ids beforehand

Found = Mapping[tools.Recall, str]
Places = Mapping[Wish, Place | PlaceError]


class Decision:
    """The batch that a reply is about, and what its calls have done so far. The Router's tools act on this."""

    def __init__(self, tx: Tx, space: str, batch: Sequence[int], found: Found, places: Places) -> None:
        self._tx, self._ids, self.space, self.found = tx, batch, space, found
        # A /stop may have withdrawn some while the model was thinking.
        self.batch = [trigger for trigger in _read(tx, batch) if trigger.state == "pending"]
        self.recalling = bool(found) and any(trigger.recalls < MAX_RECALLS for trigger in self.batch)
        self.tools: dict[int, RouterTool] = {}  # the well-formed calls, by their place in the reply
        self.implied: Trigger | None = None  # the one request that no call names, if there is just one
        self.held: set[Thread] = set()  # where an action failed, so a reply could be a false promise
        self.undone: set[Thread] = set()  # where a call other than a post failed, so the request must come back
        self.stopped: list[tuple[Session, str, list[Trigger]]] = []  # by whom, and who asked for it
        self.places = places
        self.unplaced: list[tuple[Trigger, str]] = []  # requests that got no place, and what to tell them
        self._confirmed: list[tuple[Trigger, str]] = []
        self._spoken: set[Thread] = set()
        self._talk: dict[tuple[Trigger, ...], earlier.Talk] = {}

    def carry_out(self, toolbox: Toolbox["RouterTool"], calls: Sequence[Call], settings: Settings) -> list[str]:
        """Carry out the calls and return each one's result. Actions go first, so replies settle only what is left."""
        results: dict[int, str] = {}
        for index, call in enumerate(calls):
            try:
                self.tools[index] = toolbox.parse(call)
            except ToolError as error:
                results[index] = self._failed(toolbox.classes.get(call.name), call, error)
        named = {ref for tool in self.tools.values() for ref in tool.refs}
        unnamed = [trigger for trigger in self.batch if trigger.ref not in named]
        if len(unnamed) == 1 and unnamed[0].addressed and not results:
            self.implied = unnamed[0]
        for index, tool in sorted(self.tools.items(), key=lambda each: each[1].order()):
            try:
                results[index] = tool.carry_out(self._tx, self, settings)
            except ToolError as error:
                results[index] = self._failed(type(tool), calls[index], error)
        self._announce_stops()
        on_call.take_pages(self._tx, [t for t in self.batch if not self.recalling or t.state != "pending"], settings)
        for asker in dict(self._confirmed):
            if asker.state == "pending" or asker.thread not in self._spoken:
                text = "\n".join(t for a, t in self._confirmed if a is asker)
                self.say(asker.thread, text, [] if self.recalling else [asker])
        self._tell_of_unplaced()
        for trigger in self.batch:
            posts.follow_reminder(self._tx, trigger)
        if handed := {trigger.thread for trigger in self.batch if trigger.thread.live_session}:
            dispatch.forward_pending(self._tx, handed, self._ids, settings.router.batch_seconds)
        self._settle_the_rest()
        return [results[index] for index in range(len(calls))]

    def talk_before(self, triggers: Sequence[Trigger]) -> earlier.Talk | None:
        """Return the talk before a dispatch's triggers. It is read for all of the reply's dispatches at once."""
        if not self._talk:
            named = (
                tuple(t for t in self.batch if t.ref in tool.refs) for tool in self.tools.values() if tool.starts_work
            )
            requests = list(filter(None, named))
            self._talk = dict(zip(requests, earlier.before_each(self._tx, requests), strict=True))
        return self._talk.get(tuple(triggers))

    def confirm(self, asker: Trigger, text: str) -> str:
        """Have the asker told exactly what was done, unless the Router answers them. Return the text."""
        self._confirmed.append((asker, text))
        return text

    def sole_asker(self, what: str) -> list[Trigger]:
        asking = requests([trigger for trigger in self.batch if trigger.state == "pending"])
        if len({(trigger.sender, trigger.thread) for trigger in asking}) != 1:
            raise ToolError(f"{what} needs a member's request. Handle the other triggers in the same reply.")
        return asking

    def say(self, thread: Thread, text: str, about: Sequence[Trigger]) -> None:
        for trigger in about:
            if trigger.state == "pending" or trigger is self.implied:
                trigger.state, trigger.reason = "answered", None
        messages.say(self._tx, thread, text, about)
        self._spoken.add(thread)

    def _announce_stops(self) -> None:
        """Tell whoever asked for the stop, or for the work, unless the Router has just spoken to them."""
        for session, by, asking in self.stopped:
            told = set(self._spoken)
            for trigger in asking:
                if trigger.state == "pending":
                    self.say(trigger.thread, f"Stopped {sessions.title(session)}.", [trigger])
                    told.add(trigger.thread)
            sessions.notify(self._tx, session, sessions.stop_notice(self._tx, session, by), skip=told)

    def _tell_of_unplaced(self) -> None:
        """Say what was not found, to an asker whose request will not come back to the Router."""
        for asker, text in dict.fromkeys(self.unplaced):
            if asker.state != "pending" or asker.corrected or not asker.urgent:
                self.say(asker.thread, text, [asker])

    def _settle_the_rest(self) -> None:
        for trigger in self.batch:
            if trigger.state != "pending":
                continue
            if self.recalling and trigger.recalls < MAX_RECALLS:
                trigger.recalls += 1
            elif not trigger.urgent:
                trigger.state, trigger.reason = "ignored", "overheard"
            elif trigger.corrected:
                end_without_model(self._tx, trigger, "my model gave no usable decision")
            else:
                trigger.corrected = True

    def _failed(self, tool: type["RouterTool"] | None, call: Call, error: ToolError) -> str:
        if tool and tool.failure_holds_replies:
            refs = set(re.findall(r"t[0-9]+", call.arguments))
            named = [trigger for trigger in self.batch if trigger.ref in refs]
            self.held |= (threads := {trigger.thread for trigger in named or self.batch})
            self.undone |= threads if tool.failure_holds_posts else set()
        return error.result

    def resolve(self, refs: list[str]) -> tuple[list[Trigger], list[Trigger]]:
        """Return the named triggers in two lists: those of this batch, and the space's older ones."""
        older = []
        for ref in sorted(set(refs) - {trigger.ref for trigger in self.batch}):
            trigger = self._tx.find(Trigger, ref)
            if trigger is None or trigger.space != self.space or trigger.state == "dropped":
                waiting = ", ".join(each.ref for each in self.batch if each.state == "pending") or "none"
                raise ToolError(f"there is no trigger {headline(ref, 40)}. Waiting: {waiting}.")
            older.append(trigger)
        return [trigger for trigger in self.batch if trigger.ref in refs], older

    def session(self, ref: str, stopped_by: str | None = None) -> Session:
        """Return one of this space's sessions. A stop carries no words, so a requester may stop theirs from a DM."""
        session = self._tx.find(Session, ref)
        if session is None or not spaces.Audience.of_prompts(self.space).sees(session.space):
            raise ToolError(f"there is no session {headline(ref, 40)}. A session's id is like s7.")
        if session.space != self.space and session.root.requester != stopped_by:
            raise ToolError(
                f"{session.ref} is the team's, and nothing said here may reach it. Only its requester can stop it from "
                "here. For anything else, they can write in its thread."
            )
        return session.root


def plan(space: str, batch: Sequence[int], calls: Sequence[Call], *more: Need) -> Plan:
    """Return the plan for the transaction that carries out these calls."""
    needs: list[Need] = [*more, Rows(Trigger, id=list(batch)), Rows(Machine)]
    if dispatches := sum(call.name == "dispatch" for call in calls):
        needs += [Rows(Secret), *hosts.needs(space), memories.need(space), agent_files.need(skills.FOLDER)]
    replies = sum(call.name == "reply" for call in calls)
    items = _EVENTS_IN_A_TASK * (len(calls) - replies)
    return Plan(needs, {Step: len(calls) + 2, Session: dispatches, InboxItem: items, Message: replies})


def _read(tx: Tx, batch: Sequence[int]) -> list[Trigger]:
    """Return the triggers, and read with them what replies to them will need."""
    found = tx.peek(Trigger, id=list(batch))
    threads, reporters = [t.thread_id for t in found], [t.session_id for t in found if t.session_id]
    outboxes = Rows(Owner, id=[Thread.ref_of(thread) for thread in threads])
    tx.expect(Rows(Thread, id=threads), outboxes, Rows(Session, id=reporters), Rows(Link, session_id=reporters))
    return tx.rows(Trigger, id=list(batch))


def is_request(trigger: Trigger) -> bool:
    return trigger.addressed and trigger.role == "member" and trigger.kind != "reminder"


def requests(triggers: Sequence[Trigger]) -> list[Trigger]:
    """Return the members' requests. If there is none, a message that follows one may be what the Router acts on."""
    return list(filter(is_request, triggers)) or [trigger for trigger in triggers if trigger.follows]


class RouterTool(Action[Decision, str]):
    failure_holds_replies: ClassVar[bool] = True
    failure_holds_posts: ClassVar[bool] = True
    starts_work: ClassVar[bool] = False

    @property
    def refs(self) -> list[str]:
        """The ids in the call's `triggers`, if it has that argument."""
        return getattr(self, "triggers", None) or []

    def order(self) -> int:
        """Return the call's rank in its reply. Lower ones are carried out first."""
        return 0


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
