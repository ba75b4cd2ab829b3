"""Keeps a trigger's words out of all later prompts, and out of recall.

The trigger stays as it is, with a flag. Its copies and quotations are rewritten, so that no reader of them has to
know, and what they held is kept as `Former` rows until a purge. Only a trajectory that was shown the words is
searched for quotations: anywhere else, the same words have another source.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, delete, or_, select, update

from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import EventKind, tokens
from nightdesk.shared.db import schema as s
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema.work import Withheld
from nightdesk.shared.domain.history import recalled, steps, summaries
from nightdesk.shared.domain.history.quotes import Quotes, like, objects
from nightdesk.shared.domain.team import memories
from nightdesk.shared.domain.work import sessions
from nightdesk.shared.model import tiers
from nightdesk.shared.turns import owners

Row = TypeVar("Row", bound=s.Numbered)

HIDDEN = "withheld"  # the kind of a passage that no search finds
_NEIGHBOURS = 100
_NEIGHBOURS_HEARD = 2000
_NEIGHBOUR_CHARS = 10_000
_FILE_BYTES = 100_000
_AT_ONCE = 200
_RECALLED = (recalled.START, '{"recall": ', r"{\"recall\": ")  # how a result of recall begins, or a list
_SETTING: tuple[EventKind, ...] = ("conventions", "skills", "workspace")  # lines that are made from files


def withhold(tx: Tx, trigger: s.Trigger, why: Withheld, *, by: s.Owner | None = None) -> None:
    """Withhold the trigger, with its edits and released copies. A repeat changes nothing.

    Turns that have read it begin again, except that of `by`, which is the caller's own.
    """
    with tx.everywhere():
        own = versions(tx, trigger)
        released = [s.Trigger.key.startswith(f"release/{each.ref}/") for each in own if each.role == "outsider"]
        copies = tx.scalars(select(s.Trigger).where(s.Trigger.id > own[0].id, or_(*released))).all() if released else []
        if not (gone := [each for each in (*own, *copies) if not each.withheld]):
            return
        scrub = Scrub(tx, own[0], _quotes(tx, own, f"[{why}]"), gone, by)
        for each in gone:
            scrub.rewrite(each, withheld=why)
            if each.state == "pending":
                each.state, each.reason = "ignored", why
                scrub.shown.add(owners.ROUTER.of(tx, each.space).id)
        scrub.run()


def versions(tx: Tx, trigger: s.Trigger) -> list[s.Trigger]:
    """Return the message as it first came, and then its edits."""
    first = tx.get_one(s.Trigger, trigger.edit_of) if trigger.edit_of else trigger
    return [first, *tx.rows(s.Trigger, edit_of=first.id)]


def quotes_in(tx: Tx, session: s.Session) -> Quotes:
    """Return a remover of the withheld words that this session was given, for commands, which can't be rewritten."""
    given = select(s.InboxItem.trigger_id).where(s.InboxItem.session_id == session.root.id)
    gone = select(s.Trigger.text).where(s.Trigger.id.in_(given), s.Trigger.withheld.is_not(None))
    return Quotes("[withheld]", tx.scalars(gone))


def hide_passages(tx: Tx, origins: Collection[str]) -> None:
    _hide(tx, s.Passage.origin.in_(origins))


def _hide(tx: Tx, which: ColumnElement[bool]) -> None:
    """Blank these passages and delete their vectors. They keep their ids, which the index's terms point to."""
    tx.execute(delete(s.Vector).where(s.Vector.passage.in_(select(s.Passage.id).where(which))))
    tx.execute(update(s.Passage).where(which).values(kind=HIDDEN, text=""))


def _quotes(tx: Tx, own: Sequence[s.Trigger], mark: str) -> Quotes:
    files = [tx.get_one(s.File, number) for each in own for number in each.files]
    readable = [file.content[:_FILE_BYTES] for file in files]
    texts = [each.original or each.text for each in own]
    texts += [content.decode(errors="replace") for content in readable if b"\0" not in content]
    return Quotes(mark, texts, said_by_others(tx, own))


def said_by_others(tx: Tx, own: Sequence[s.Trigger]) -> list[str]:
    """Return nearby messages, whose words stay when `own` goes: work may rest on them, or they may correct it."""
    first = own[0]
    ours = s.Trigger.kind.in_(("report", "idea")) | (
        (s.Trigger.kind == "reminder") & (s.Trigger.thread_id == first.thread_id)
    )
    near = select(s.Trigger).where(s.Trigger.space == first.space, ~ours, s.Trigger.withheld.is_(None))
    near, heard = near.order_by(s.Trigger.id.desc()), s.Trigger.state != "dropped"
    found = {
        *tx.scalars(near.where(heard | (s.Trigger.reason == "not_mentioned")).limit(_NEIGHBOURS)),
        *tx.scalars(near.where(heard, s.Trigger.id > first.id).limit(_NEIGHBOURS_HEARD)),
    }
    return [other.wording[:_NEIGHBOUR_CHARS] for other in found.difference(own) if not _is_release(other)]


def _is_release(trigger: s.Trigger) -> bool:
    return trigger.role == "member" and not trigger.is_members_own


def _holds(column: Any, texts: Sequence[str]) -> ColumnElement[bool]:
    return or_(*(column.contains(text, autoescape=True) for text in texts))


class Scrub:
    """Takes `quotes`, and the copies of the triggers that are `gone`, out of what was made since `first`."""

    def __init__(
        self, tx: Tx, first: s.Trigger, quotes: Quotes, gone: Sequence[s.Trigger] = (), by: s.Owner | None = None
    ) -> None:
        self._tx, self._first, self._quotes, self._by = tx, first, quotes, by
        self._gone = {trigger.ref for trigger in gone}
        own = versions(tx, first)
        self._own = {trigger.ref for trigger in own}
        self._heard = any(trigger.state != "dropped" for trigger in (*own, *gone))
        # As an event names them, and as one does in the output of another.
        self._names = [f'"{ref}{end}"' for ref in self._gone | self._own for end in ("", "\\")]
        self._names += [f"[{ref}] " for ref in self._gone | self._own]  # and as a result of recall does
        self._spaces = {first.space, *(trigger.space for trigger in gone)}
        self._changed: list[str] = []
        self.shown: set[str] = set()  # the owners that have had the words

    def run(self) -> None:
        if self._was_read():
            recent = self._sees(s.Step), s.Step.id > self._last_before(s.Step, s.Step.created_at)
            hinted = _holds(s.Step.content, [*self._names, *_RECALLED])
            self._follow(set(self._tx.scalars(select(s.Step.owner_id).where(*recent, hinted).distinct())))
            self._talk()
        self._passages()
        # These calls are shown talk that no step has yet: a Router's has what was said around its triggers.
        readers = {owners.IDLE.name(spaces.TEAM)} if spaces.TEAM in self._spaces else set()
        readers |= {owners.ROUTER.name(self._first.space)} if self._first.role == "member" else set()
        for name in self.shown | readers:
            owner = self._tx.get(s.Owner, name)
            if owner and owner.lease_until is not None and owner is not self._by:
                owners.park(self._tx, owner, self._tx.now)  # or it would store what it makes of the old rows

    def _was_read(self) -> bool:
        """Return whether a model may have read the words. If none did, they must not change what others wrote."""
        places = (s.Step, s.Step.created_at, s.Step.content), (s.InboxItem, s.InboxItem.due_at, s.InboxItem.line)
        return self._heard or any(
            self._tx.scalar(
                select(table.id).where(table.id > self._last_before(table, time), _holds(text, self._names)).limit(1)
            )
            for table, time, text in places
        )

    def _follow(self, suspects: set[str]) -> None:
        """Scrub the Routers, then their sessions, then the Routers that those reported to, until none is left."""
        while True:
            self._trajectories({name for name in suspects if not s.Session.number_of(name)})
            self._inboxes()
            self._trajectories({name for name in suspects | self.shown if s.Session.number_of(name)})
            self._sessions()
            if not (suspects := (self._reports() | self._onlookers()) - self.shown):
                return
            self.shown |= suspects

    def rewrite(self, row: Any, **values: object) -> bool:
        former = {name: getattr(row, name) for name, value in values.items() if getattr(row, name) != value}
        if former:
            space = row.session.space if isinstance(row, s.Job) else row.space
            self._tx.insert(s.Former(space=space, trigger=self._first.ref, origin=row.ref, fields=former))
            self._changed.append(row.ref)
            for name in former:
                setattr(row, name, values[name])
        return bool(former)

    def _unquote(self, row: Any, *columns: str) -> bool:
        return self.rewrite(row, **{name: self._quotes.remove(getattr(row, name)) for name in columns})

    def _events(self, text: str) -> str:
        if (events := objects(text)) is None:
            return str(self._quotes.remove(text))
        kept = []
        for event in events:
            if any(str(event.get(key)) in self._gone for key in ("trigger", "id")):
                event = {key: value for key, value in event.items() if key not in ("files", "images")}
                event |= {key: self._quotes.mark for key in ("text", "content") if key in event}
            elif self._may_quote(event):
                event = self._quotes.remove(event)
            kept.append(event)
        return text if kept == events else like(text, kept)

    def _may_quote(self, event: dict[str, Any]) -> bool:
        """Return whether the event may quote the words. What other people said is theirs, and stays."""
        if "sender" in event and (ref := event.get("trigger") or event.get("id")):
            return str(ref) in self._own
        return event.get("kind") not in _SETTING

    def _inboxes(self) -> None:
        """Scrub inbox lines, including those already read, since a fork is made from its root's lines."""
        ours = s.InboxItem.session_id.in_(select(s.Session.id).where(self._sees(s.Session)))
        for item in self.since(s.InboxItem, s.InboxItem.due_at, ours):
            session = self._tx.get_one(s.Session, item.session_id)
            teller = session.parent.ref if session.parent else owners.ROUTER.name(session.space)
            named = any(name in item.line for name in self._names)
            told = session.ref in self.shown or (item.kind != "job" and teller in self.shown)
            if (named or told) and (line := self._events(item.line)) != item.line:
                item.line = line
                self.shown.add(session.ref)
                if item.kind == "trigger" and item.trigger and item.trigger.withheld:
                    item.unread = False

    def _trajectories(self, names: set[str]) -> None:
        for name in sorted(names):
            owner = self._tx.get_one(s.Owner, name)
            changed = [
                step for step in self.since(s.Step, s.Step.created_at, s.Step.owner_id == name) if self._step(step)
            ]
            if changed:
                self._begin_afresh(owner, changed)

    def _step(self, step: s.Step) -> bool:
        shown, data = step.owner_id in self.shown, step.data
        hinted = step.type == "events" and any(hint in step.content for hint in (*self._names, *_RECALLED))
        if not (shown or hinted or step.source == "recall"):
            return False
        if step.type == "rebuild":
            return self.rewrite(step, data=data | {"summaries": self._quotes.remove(data.get("summaries", ""))})
        if step.type == "reply":
            calls = [call | self._quotes.remove({k: call[k] for k in ("arguments", "error")}) for call in data["calls"]]
            return self.rewrite(step, content=self._quotes.remove(step.content), data=data | {"calls": calls})
        changed = self.rewrite(step, content=self._events(step.content))
        if changed or f'"{self._first.ref}"' in step.content:
            self.shown.add(step.owner_id)
        return changed

    def _begin_afresh(self, owner: s.Owner, changed: list[s.Step]) -> None:
        """Rebuild the owner's context, so that earlier reasoning, which can't be scrubbed, is not sent again."""
        tx = self._tx
        for position in {step.position for step in changed if step.position is not None}:
            covers = s.Summary.start <= position, s.Summary.start + s.Summary.size > position
            tx.execute(delete(s.Summary).where(s.Summary.owner_id == owner.id, *covers))
        if owner.queue not in (owners.ROUTER.queue, owners.SESSION.queue):
            return
        session, last = tx.find(s.Session, owner.id), tx.first(s.Step, owner_id=owner.id, type="reply", newest=True)
        if session and session.live and last in changed and owner is not self._by:
            unbegun = "Not run: it quoted a message that has been withdrawn."
            sessions.close_calls(tx, session, "A message that it quoted was withdrawn", unbegun)
            owners.wake(tx, owner)
        history = steps.history(tx, owner)
        window = history.window
        if window.summaries and changed[0].id < window.start:
            room = tokens(window.summaries)
            blocks = tiers.cover(summaries.omitted(tx, owner, window.start), room)
            window = replace(window, summaries=tiers.render(summaries.lines(tx, owner, blocks), room))
        new = [step for step in history.steps if step.type == "events" and step.id >= history.rebuilt_at]
        images = [
            file for step in new for event in objects(step.content) or () for file in event.get("images", {}).values()
        ]
        window = replace(window, clip=None, images=[*window.images, *images])
        text = f"The context was rebuilt without words of {self._first.ref}."
        owner.rebuild_id = steps.append(tx, owner, "rebuild", steps.SERVICE, text, **asdict(window)).id

    def _sessions(self) -> None:
        for session in filter(None, (self._tx.find(s.Session, name) for name in self.shown)):
            self._unquote(session, "brief", "result", "question")
            for job in self.since(s.Job, s.Job.created_at, s.Job.session_id == session.id):
                self._unquote(job, "output")

    def _reports(self) -> set[str]:
        """Scrub reports and ideas, and return the Routers of those that had the words."""
        routers = set[str]()
        ours = s.Trigger.kind.in_(("report", "idea"))
        for report in self.since(s.Trigger, s.Trigger.created_at, ours, self._sees(s.Trigger)):
            if (report.sender in self.shown or not report.is_report) and self._unquote(report, "text"):
                routers.add(owners.ROUTER.of(self._tx, report.space).id)
        return routers

    def _onlookers(self) -> set[str]:
        """Return the Routers that were shown the words in a session's line, as its brief, last step or result."""
        lines = [f'"session": "{name}"' for name in self.shown if s.Session.number_of(name)]
        routers = s.Step.owner_id.in_(select(s.Owner.id).where(s.Owner.queue == owners.ROUTER.queue))
        seen = self.since(s.Step, s.Step.created_at, routers, _holds(s.Step.content, lines)) if lines else ()
        others = (step for step in seen if step.owner_id not in self.shown)
        return {step.owner_id for step in others if self._events(step.content) != step.content}

    def _talk(self) -> None:
        """Scrub the team's trajectory, memories and schedules. Our messages are only flagged: people get them whole."""
        reached = self._spaces | {owner.space for name in self.shown if (owner := self._tx.get(s.Owner, name))}
        for step in self.since(s.StreamStep, s.StreamStep.created_at, self._sees(s.StreamStep)):
            if str(step.fields.get("trigger")) in self._gone:
                self.rewrite(step, content=self._quotes.mark)
            elif step.source != "chat" or "trigger" not in step.fields:
                self._unquote(step, "content", "fields")
        for message in self.since(s.Message, s.Message.created_at, s.Message.space.in_(reached)):
            failure = self._gone & set(map(s.Trigger.ref_of, message.triggers)) and not message.session_id
            if failure or (self.shown and self._quotes.remove(message.text) != message.text):
                message.quotes_withheld = True
                hide_passages(self._tx, [message.ref])
        later = s.Memory.space.in_(reached), s.Memory.updated_at >= self._first.created_at, ~s.Memory.forgotten
        for memory in self._tx.scalars(select(s.Memory).where(*later)).all():
            if memory.source in self._gone:
                self.rewrite(memory, text="")
                memories.forget(self._tx, memory)
            elif self.shown:
                self._unquote(memory, "text")
        secrets = Quotes(self._quotes.mark, [self._first.text] if self._gone else [], secrets=True)
        for schedule in self._tx.scalars(select(s.Schedule).where(s.Schedule.thread_id == self._first.thread_id)).all():
            self.rewrite(schedule, text=secrets.remove(schedule.text))
        for reminder in self._tx.rows(s.Trigger, thread_id=self._first.thread_id, kind="reminder"):
            self.rewrite(reminder, text=secrets.remove(reminder.text))

    def _passages(self) -> None:
        hide_passages(self._tx, self._gone)
        for origin in self._changed:
            for passage in self._tx.scalars(select(s.Passage).where(s.Passage.origin == origin)).all():
                if self._quotes.remove(passage.text) != passage.text:
                    _hide(self._tx, s.Passage.id == passage.id)

    def _sees(self, table: Any) -> ColumnElement[bool]:
        """Return a condition for the rows of the spaces whose prompts could hold the words."""
        among: ColumnElement[bool] = table.space.in_(self._spaces)
        return among | table.space.like("private:%") if spaces.TEAM in self._spaces else among

    def _last_before(self, table: type[s.Numbered], time: Any) -> int:
        """Return the table's last id from before the message. Ids follow time, so no older row is looked at."""
        older = select(table.id).where(time < self._first.created_at).order_by(table.id.desc())
        return self._tx.scalar(older.limit(1)) or 0

    def since(self, table: type[Row], time: Any, *where: ColumnElement[bool]) -> Iterator[Row]:
        query, after = select(table).where(*where).order_by(table.id).limit(_AT_ONCE), self._last_before(table, time)
        while rows := self._tx.scalars(query.where(table.id > after)).all():
            after = rows[-1].id
            yield from rows
