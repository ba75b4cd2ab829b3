"""The path of a request: threads, triggers, sessions, jobs and messages."""

import hashlib
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy import ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column, object_session, relationship

from nightdesk.shared.base.text import clean
from nightdesk.shared.db import operations
from nightdesk.shared.db.schema.base import Base, Grant, InSpace, Numbered, new_nonce, sparse, table
from nightdesk.shared.db.schema.policy import NOBODY, PURGED, Blank, Keep, Policy
from nightdesk.shared.settings.channel_registry import channel_names
from nightdesk.shared.settings.channels import Mode

SenderRole = Literal["member", "bot", "outsider"]
TriggerState = Literal["pending", "dropped", "forwarded", "ignored", "answered", "dispatched", "failed"]
Standing = Literal[
    "heard", "noise", "barred"
]  # without the operator's rules, which can keep noise but not what is barred
Withheld = Literal["deleted", "refused"]  # by its author, or by a model's provider
# The Router gets all but what is passed: talk that the sift flagged, failed on, or was not given.
Sifted = Literal["passed", "flagged", "failed", "spared"]
SessionState = Literal["queued", "running", "waiting", "done", "failed", "stopped"]
MessageState = Literal["pending", "sent", "failed"]

LIVE = ("queued", "running", "waiting")
TO_POST = "to_post"  # the `outcome` of a reminder whose answer is posted in its schedule's place
_OPEN_TASK = sa.text("ended_at IS NULL AND parent_id IS NULL")
_IS_STEP = sa.text("errand_id IS NOT NULL")
# The triggers and messages that the dashboard's chat shows. A query must have these very words to use their indexes.
ASKED_IN_CHAT = "source = 'api' AND addressed"
SAID_IN_CHAT = "in_chat"


class Thread(InSpace, Numbered):
    __tablename__ = "threads"
    __table_args__ = table(UniqueConstraint("space", "name", "source"), Index(None, "space", "room"))
    prefix = "th"
    policy = Policy(Blank(room=None, room_name=None, address={}, session=None))

    source: Mapped[str]
    name: Mapped[str] = mapped_column(index=True)
    room: Mapped[str | None]
    room_name: Mapped[str | None]  # as people say it, such as #releases
    mode: Mapped[Mode] = mapped_column(default="proactive")
    via: Mapped[str | None]  # the channel that carries answers. With none, they go to the home thread
    address: Mapped[dict[str, Any]] = mapped_column(default=dict)  # where in that channel, in its own terms
    drafts: Mapped[bool] = mapped_column(default=False)  # a member approves each answer
    over: Mapped[bool] = mapped_column(default=False)  # its CI is green again, so a new failure is a new thread
    session_id: Mapped[int | None] = mapped_column(ForeignKey("sessions.id"))  # its present or last owner

    session: Mapped["Session | None"] = relationship()

    @property
    def live_session(self) -> "Session | None":
        return self.session if self.session and self.session.live else None

    @property
    def place(self) -> tuple[object, ...]:
        """Equal for threads whose messages the same people see: those of one room, and all that go home."""
        if self.via is None:
            return ()
        return self.via, self.id if self.room is None or self.via in channel_names("forge") else self.room

    @classmethod
    def named(cls, name: str) -> sa.Select[int]:
        return sa.select(cls.id).where(cls.name == name)


class Trigger(InSpace, Numbered):
    __tablename__ = "triggers"
    __table_args__ = table(
        UniqueConstraint("source", "key"),
        Index(None, "state", "space"),
        Index(None, "state", "id"),
        Index(None, "reason", "id"),
        Index(None, "router_unaware", "space"),
        Index(None, "sender", "created_at"),
        sparse("edit_of"),
        sparse("release_of"),
        sparse("due_at"),
        Index(None, "space", "id", sqlite_where=sa.text(ASKED_IN_CHAT), postgresql_where=sa.text(ASKED_IN_CHAT)),
    )
    prefix = "t"
    policy = Policy(
        Blank(
            text=PURGED,
            original=None,
            sender=NOBODY,
            name=None,
            reason=NOBODY,
            address={},
            files=[],
            unfetched=None,
            mentions={},
        ),
        quotes=dict.fromkeys(("text", "original", "reason"), "created_at"),
        feed="trigger",
    )

    source: Mapped[str]
    key: Mapped[str | None]
    kind: Mapped[str]
    thread_id: Mapped[int] = mapped_column(ForeignKey("threads.id"), index=True)
    sender: Mapped[str]
    name: Mapped[str | None]  # what the sender calls themself, which nobody has verified
    role: Mapped[SenderRole]
    text: Mapped[str]
    original: Mapped[str | None] = mapped_column(deferred=True)  # the whole text, where `text` is trimmed
    addressed: Mapped[bool]
    address: Mapped[dict[str, Any]] = mapped_column(default=dict)  # where in its thread an answer belongs
    mentions: Mapped[dict[str, Any]] = mapped_column(default=dict)  # the names of those it mentions, by sender
    outcome: Mapped[str | None]  # a report's, or a CI run's
    files: Mapped[list[int]] = mapped_column(default=list)
    unfetched: Mapped[dict[str, Any] | None]  # its channel's note of files, which are fetched if they are needed
    state: Mapped[TriggerState]
    reason: Mapped[str | None]
    standing: Mapped[Standing | None]  # for replays. None for what no rule is asked about, such as a report
    session_id: Mapped[int | None] = mapped_column(ForeignKey("sessions.id"), index=True)
    sifted: Mapped[Sifted | None]
    decided_in: Mapped[int | None]  # the step in which the Router last answered with it in view
    corrected: Mapped[bool] = mapped_column(default=False)  # the Router has left it unhandled once
    recalls: Mapped[int] = mapped_column(default=0)  # times that the Router put it off to look something up
    failures: Mapped[int] = mapped_column(default=0)  # of the Router's calls that held it, while others went through
    not_before: Mapped[float] = mapped_column(default=0.0)  # when the Router may try it again
    page: Mapped[bool] = mapped_column(default=False)  # a firing alert in the mode `investigate`
    # When code acts on it: a page that no session has gets one, and an alert that was gathered is given to its session.
    due_at: Mapped[float | None]
    handed_back: Mapped[bool] = mapped_column(default=False)
    left_unread: Mapped[bool] = mapped_column(default=False)  # by a session that ended
    # Forwarded, and the Router is yet to hear of it.
    router_unaware: Mapped[bool] = mapped_column("unnoted", key="router_unaware", default=False)
    edit_of: Mapped[int | None]  # the trigger that first brought the message which this one edits
    release_of: Mapped[int | None]  # the outsider's message that a member passes on with this one
    dismissed: Mapped[bool] = mapped_column(default=False)  # it failed or is held, and no longer needs anyone
    replaced_by: Mapped[int | None]  # the edit that models read in its place
    withheld: Mapped[Withheld | None]  # why no model may be shown its text or files
    reply_to: Mapped[str | None]  # in a flat chat, the id of the message, trigger or session that it replies to
    follows: Mapped[int | None]  # its sender's request just before, in another thread of its room
    related: Mapped[list[int] | None]  # the memories that are close to it in meaning, closest first
    trace: Mapped[str | None]  # the span that its work goes under: see `shared/tracing/spans.py`
    written_at: Mapped[float | None]  # by its channel's clock. After an outage, that is long before it was stored
    created_at: Mapped[float]

    thread: Mapped[Thread] = relationship(lazy="joined", innerjoin=True)
    session: Mapped["Session | None"] = relationship()

    @staticmethod
    def purged_key(key: str) -> str:
        """Return the digest that a purge leaves in place of a key, which is enough to recognise a redelivery."""
        return f"purged/{hashlib.sha256(clean(key).encode()).hexdigest()}"

    @property
    def current(self) -> "Trigger":
        """The version whose text and files count now."""
        tx = object_session(self) if self.replaced_by else None
        return tx.get_one(Trigger, self.replaced_by) if tx else self

    @property
    def wording(self) -> str:
        """Its text as a model may read it."""
        return f"[{self.withheld}]" if self.withheld else self.current.text

    @property
    def said_at(self) -> float:
        return self.written_at or self.created_at

    @property
    def is_report(self) -> bool:
        return self.kind == "report"

    @property
    def agent(self) -> str | None:
        """The other agent whose report this is. Once a report is handed on, its `session` is not its sender."""
        number = Session.number_of(self.sender) if self.is_report else None
        sender = tx.get(Session, number) if number and (tx := object_session(self)) else None
        return sender.agent if sender else None

    @property
    def is_members_own(self) -> bool:
        """Whether a member wrote the text. A release is a member's trigger that holds an outsider's words."""
        return self.role == "member" and not (self.key or "").startswith("release/")

    @property
    def urgent(self) -> bool:
        """Whether someone is waiting on this trigger. If so, it wakes its reader at once and must end visibly."""
        return self.addressed or self.is_report


class Session(InSpace, Numbered):
    __tablename__ = "sessions"
    __table_args__ = table(
        Index(None, "state", "space"),
        Index(None, "workspace", "ended_at"),
        Index(None, "ended_at"),
        Index(None, "state", "ended_at"),
        sparse("parent_id"),
        Index(None, "space", "id", sqlite_where=_OPEN_TASK, postgresql_where=_OPEN_TASK),
        Index(None, "space", "requester", "id", sqlite_where=_OPEN_TASK, postgresql_where=_OPEN_TASK),
    )
    prefix = "s"
    policy = Policy(
        Blank(brief=PURGED, result=PURGED, question=None, requester=NOBODY, saved_job_id=None, diff_job_id=None),
        quotes={"brief": "created_at", "result": "ended_at", "question": "ended_at"},
        feed="session",
    )

    nonce: Mapped[str] = mapped_column(default=new_nonce)  # see Job.wire_id
    parent_id: Mapped[int | None] = mapped_column(ForeignKey("sessions.id"))  # which forked it
    model: Mapped[str | None]  # one of models.choices, in place of the Workers' own
    agent: Mapped[str | None]  # one of the settings' agents, which does the work in place of a Worker
    requester: Mapped[str]
    brief: Mapped[str]
    speculative: Mapped[bool]
    began_speculative: Mapped[bool]
    investigating: Mapped[bool] = mapped_column(default=False)  # it is on call: it only reads, and always reports
    updates: Mapped[int] = mapped_column(default=0)  # times that it was given more alerts
    machine_id: Mapped[str | None] = mapped_column(ForeignKey("machines.id"))
    state: Mapped[SessionState]
    result: Mapped[str | None]
    following: Mapped[bool] = mapped_column(default=False)  # it has finished, and stays for its pull requests
    continues: Mapped[bool] = mapped_column(default=False)  # the model is yet to see its calls' results
    owed: Mapped[list[int]] = mapped_column(default=list)  # addressed follow-ups since its last report
    question: Mapped[str | None]  # what it is waiting for a person to answer
    asked_at: Mapped[float] = mapped_column(default=0.0)
    awaited_job_id: Mapped[int | None]  # the job that its next unanswered call is waiting for
    await_until: Mapped[float] = mapped_column(default=0.0)
    remind_at: Mapped[float | None]
    reminded: Mapped[bool] = mapped_column(default=False)
    steps: Mapped[int] = mapped_column(default=0)  # model calls since a person last spoke to it
    strikes: Mapped[int] = mapped_column(default=0)  # unusable replies in a row
    rounds: Mapped[int] = mapped_column(default=0)  # times the Router sent it on with no word from a person
    acted_at: Mapped[float] = mapped_column(default=0.0)  # when its model last called a tool
    judged_at: Mapped[float]  # until it is first judged, when it began
    allowances: Mapped[int] = mapped_column(default=1)  # how many times over it may spend the session budget
    warnings: Mapped[int] = mapped_column(default=0)  # the judge's bad verdicts in a row
    workspace: Mapped[Literal["none", "present", "saving", "removed", "kept"]] = mapped_column(default="none")
    saved_job_id: Mapped[int | None]  # the diff that was made before its workspace was removed
    diff_job_id: Mapped[int | None]  # the latest diff that was made for people to look at
    told_offline: Mapped[float | None]  # which of its machine's absences its requester has heard of
    dismissed: Mapped[bool] = mapped_column(default=False)  # it failed, and no longer needs anyone
    trace: Mapped[str | None]  # its span, since it began or was last reopened
    applied: Mapped[str | None]  # the state of its workspace that was last brought back
    created_at: Mapped[float]
    began_at: Mapped[float]  # when it began or was last reopened
    ended_at: Mapped[float | None]

    parent: Mapped["Session | None"] = relationship(remote_side="Session.id")
    machine: Mapped["Machine | None"] = relationship()
    links: Mapped[list["Link"]] = relationship(order_by="Link.thread_id", cascade="all, delete-orphan")

    @property
    def live(self) -> bool:
        return self.state in LIVE

    @property
    def at_work(self) -> bool:
        """True until it has given its outcome."""
        return self.live and not self.following

    @property
    def wire_id(self) -> str:
        return f"{self.ref}-{self.nonce}"

    @property
    def root(self) -> "Session":
        """The session that the Router dispatched. Its forks share its budget and its audience."""
        return self.parent.root if self.parent else self

    @property
    def lineage(self) -> tuple[int, ...]:
        """The ids from its root's down to its own."""
        return (*(self.parent.lineage if self.parent else ()), self.id)

    @property
    def audience(self) -> list[Thread]:
        """The threads that asked; when nobody asked, those where the problem was overheard.

        An investigation's audience is all who wait for its outcome.
        """
        links = [link for link in self.root.links if not link.pull]
        if self.investigating:
            return _one_for_each_place([link for link in links if link.attached] or links[:1])
        return [link.thread for link in links if link.asked] or [link.thread for link in links]

    @property
    def silent(self) -> bool:
        """True for unrequested work that follows no pull request. Only its success is reported."""
        return self.speculative and not self.following

    @property
    def read_only(self) -> bool:
        """True for work that no member asked for, which may change nothing outside its sandbox by itself."""
        return self.speculative or self.investigating


class Link(Base):
    """A session's tie to a thread. It outlasts another session taking the thread over."""

    __tablename__ = "links"
    policy = Policy(Keep("it holds no words"), unfiltered="its session and its thread are each filtered")

    session_id: Mapped[int] = mapped_column(ForeignKey("sessions.id"), primary_key=True)
    thread_id: Mapped[int] = mapped_column(ForeignKey("threads.id"), primary_key=True, index=True)
    asked: Mapped[bool]
    attached: Mapped[bool] = mapped_column(default=False)  # it gets the outcome, though it did not ask
    pull: Mapped[bool] = mapped_column(default=False)  # it gets answers to its own comments, and nothing else

    thread: Mapped[Thread] = relationship(lazy="joined", innerjoin=True)


def _one_for_each_place(links: list[Link]) -> list[Thread]:
    """Return each thread that asked, and of the others the first in each place that has none of those."""
    chosen = [link.thread for link in links if link.asked]
    for link in links:
        if all(link.thread.place != thread.place for thread in chosen):
            chosen.append(link.thread)
    return chosen


class InboxItem(InSpace, Numbered):
    __tablename__ = "inbox"
    __table_args__ = table(Index(None, "session_id", "unread"))
    prefix = "i"
    policy = Policy("delete")

    session_id: Mapped[int] = mapped_column(ForeignKey("sessions.id"))
    kind: Mapped[Literal["task", "trigger", "steer", "job", "note"]]
    line: Mapped[str]
    trigger_id: Mapped[int | None] = mapped_column(ForeignKey("triggers.id"))
    due_at: Mapped[float]
    unread: Mapped[bool] = mapped_column(default=True)

    trigger: Mapped[Trigger | None] = relationship()


class Machine(Grant, Base):
    __tablename__ = "machines"
    __table_args__ = (UniqueConstraint("token_hash"), UniqueConstraint("code_hash"))
    policy = Policy(Keep("a machine says this of itself"), unfiltered="a machine serves many spaces")

    id: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str | None]  # None for a machine of the shared pool
    token_hash: Mapped[str | None]
    code_hash: Mapped[str | None]
    code_until: Mapped[float] = mapped_column(default=0.0)
    revoked: Mapped[bool] = mapped_column(default=False)
    connection: Mapped[str | None]  # names its latest socket, after the daemon process behind it
    online_until: Mapped[float] = mapped_column(default=0.0)  # renewed by the process that holds that socket
    # The rest is what it said of itself when it last connected.
    journal: Mapped[str | None]
    system: Mapped[str | None]
    sandbox: Mapped[str | None]
    problem: Mapped[str | None]
    workspace: Mapped[str | None]
    instructions: Mapped[str | None] = mapped_column(deferred=True)  # its workspace's AGENTS.md
    trusts_server: Mapped[bool] = mapped_column(default=False)
    folders: Mapped[list[str]] = mapped_column(default=list)
    commands: Mapped[list[str]] = mapped_column(default=list)
    indexes: Mapped[list[str]] = mapped_column(default=list)  # the hosts of its package indexes
    tools: Mapped[str | None]  # the main programs in its sandbox, with their versions
    zone: Mapped[str | None]  # the time zone there, unless a variable sets another

    def online(self, now: float) -> bool:
        return self.online_until > now


class Job(InSpace, Numbered):
    __tablename__ = "jobs"
    __table_args__ = table(
        Index(None, "session_id", "state"),
        Index(None, "state", "machine_id"),
        Index("jobs_errand_id_ix", "step_of", sqlite_where=_IS_STEP, postgresql_where=_IS_STEP),
    )
    prefix = "j"
    policy = Policy(Blank(output=""), quotes={"output": None})

    nonce: Mapped[str] = mapped_column(default=new_nonce)
    session_id: Mapped[int] = mapped_column(ForeignKey("sessions.id"))
    machine_id: Mapped[str | None] = mapped_column(ForeignKey("machines.id"))  # None until a machine connects
    # A service job: the service runs it, and no machine.
    by_service: Mapped[bool] = mapped_column("errand", key="by_service", default=False)
    # The service job that it is a step of.
    step_of: Mapped[int | None] = mapped_column("errand_id", ForeignKey("jobs.id"), key="step_of")
    asked: Mapped[bool] = mapped_column(default=False)  # it waits for the machine's owner
    operation: Mapped[operations.Operation] = mapped_column(operations.Column)
    state: Mapped[Literal["open", "exited", "stopped", "timed_out", "unknown"]]
    stopping: Mapped[bool] = mapped_column(default=False)
    announce: Mapped[bool] = mapped_column(default=False)  # its result goes to the inbox as an event
    exit_code: Mapped[int | None]
    signal: Mapped[int | None]
    output: Mapped[str] = mapped_column(default="")
    truncated: Mapped[bool] = mapped_column(default=False)
    files: Mapped[list[int]] = mapped_column(default=list)
    created_at: Mapped[float]

    session: Mapped[Session] = relationship()

    @property
    def wire_id(self) -> str:
        """The job's id on a machine. The nonce keeps a new or restored store from reusing an old journal's ids."""
        return f"{self.ref}-{self.nonce}"

    @property
    def succeeded(self) -> bool:
        return self.state == "exited" and self.exit_code == 0


class File(InSpace, Numbered):
    __tablename__ = "files"
    prefix = "f"
    policy = Policy(Blank(name=NOBODY, size=0, content=b""))

    session_id: Mapped[int | None] = mapped_column(ForeignKey("sessions.id"))  # None for what a person attached
    name: Mapped[str]
    size: Mapped[int]
    content: Mapped[bytes] = mapped_column(deferred=True)


class Message(InSpace, Numbered):
    """Something the agent says. While `pending` it is in the outbox."""

    __tablename__ = "messages"
    __table_args__ = table(
        UniqueConstraint("key"),
        Index(None, "thread_id", "state"),
        Index(None, "state"),
        Index(None, "space", "id", sqlite_where=sa.text(SAID_IN_CHAT), postgresql_where=sa.text(SAID_IN_CHAT)),
    )
    prefix = "m"
    policy = Policy(Blank(text=PURGED, key=None, address={}, files=[]), quotes={"text": "created_at"}, feed="message")

    key: Mapped[str | None]  # for a notice that must be given once
    thread_id: Mapped[int] = mapped_column(ForeignKey("threads.id"))
    text: Mapped[str]
    triggers: Mapped[list[int]]
    files: Mapped[list[int]]
    session_id: Mapped[int | None] = mapped_column(ForeignKey("sessions.id"))
    address: Mapped[dict[str, Any]] = mapped_column(default=dict)  # if empty, its thread's
    post_id: Mapped[int | None]  # if a member asked for it somewhere else
    asks: Mapped[str | None]  # the approval that it asks for
    draft: Mapped[Literal["asked", "approved"] | None]
    quotes_outsider: Mapped[bool] = mapped_column(default=False)  # so no model may be shown it
    quotes_withheld: Mapped[bool] = mapped_column(default=False)  # the same, for a deleted or refused trigger
    in_chat: Mapped[bool] = mapped_column(default=False)  # its thread has no channel, so the dashboard's chat shows it
    parts_sent: Mapped[int] = mapped_column(default=0)
    state: Mapped[MessageState]
    error: Mapped[str | None]
    dismissed: Mapped[bool] = mapped_column(default=False)  # it failed, and no longer needs anyone
    created_at: Mapped[float]

    thread: Mapped[Thread] = relationship(lazy="joined", innerjoin=True)
