"""Other agents: the peers that give us tasks, and the tasks that we hand on."""

from typing import Literal

from sqlalchemy import ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column, relationship

from nightdesk.shared.db.schema.base import Base, Grant, InSpace
from nightdesk.shared.db.schema.policy import Keep, Policy
from nightdesk.shared.db.schema.work import Thread

TaskState = Literal["submitted", "working", "input_required", "completed", "failed", "canceled", "rejected"]
OPEN_TASK = ("submitted", "working", "input_required")


class Peer(Grant, Base):
    __tablename__ = "peers"
    __table_args__ = (UniqueConstraint("token_hash"),)
    policy = Policy(Keep("`peer remove` ends a token"), unfiltered="it is read to find out who is calling")

    name: Mapped[str] = mapped_column(primary_key=True)
    token_hash: Mapped[str]
    daily_usd: Mapped[float]
    daily_tokens: Mapped[int]


class PeerTask(InSpace, Base):
    """A thread as its peer sees it. The thread's name is the task's id, and its room the task's context."""

    __tablename__ = "peer_tasks"
    __table_args__ = (Index(None, "space", "state"), Index(None, "changed_at"))
    policy = Policy(Keep("it holds no words"))

    thread_id: Mapped[int] = mapped_column(ForeignKey("threads.id"), primary_key=True)
    hops: Mapped[int]  # how many agents have passed this work on
    state: Mapped[TaskState]  # as last seen. Once it has ended, it stays so
    last_message: Mapped[int]  # what is said in the thread after this is not part of the task
    changed_at: Mapped[float]

    thread: Mapped[Thread] = relationship(lazy="joined", innerjoin=True)


class Delegation(InSpace, Base):
    """How a session's task stands at the agent that does it."""

    __tablename__ = "delegations"
    policy = Policy(Keep("it holds only ids"))

    session_id: Mapped[int] = mapped_column(ForeignKey("sessions.id"), primary_key=True)
    task: Mapped[str | None]  # the agent's id for it, while it is open there
    context: Mapped[str | None]  # the agent's id for the conversation, in which a follow-up is a new task
    sending: Mapped[int | None]  # the inbox item that may have reached the agent, and so is never sent again
    deferred: Mapped[int | None]  # the inbox item that the agent refused while it was at work
    heard: Mapped[str | None]  # a digest of the last status that was acted on
    notes: Mapped[int] = mapped_column(default=0)  # how many of its words of progress have been recorded
    since: Mapped[float]  # when the agent last had all that it needed from us
    unreached_since: Mapped[float | None]  # when its calls began to fail
