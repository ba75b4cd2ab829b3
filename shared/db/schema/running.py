"""Turns, their trajectories, and the state of the service."""

from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import InstrumentedAttribute, Mapped, mapped_column

from nightdesk.shared.base.broker import Lane, Queue
from nightdesk.shared.db.schema.base import Base, InSpace, Numbered, sparse, table
from nightdesk.shared.db.schema.policy import Keep, Policy

StepType = Literal["events", "reply", "result", "rebuild", "note"]


class Owner(Base):
    """Whatever takes turns under a lease: a session, a space's Router or Watchdog, or a thread's outbox."""

    __tablename__ = "owners"
    __table_args__ = (sparse("held_by"), sparse("next_at_cap"))
    policy = Policy(Keep("it holds no words"), unfiltered="a turn wakes owners in other spaces, such as home's outbox")

    id: Mapped[str] = mapped_column(primary_key=True)  # also names its trajectory
    queue: Mapped[Queue]
    space: Mapped[str]
    lane: Mapped[int] = mapped_column(default=Lane.ASKED.value)
    generation: Mapped[int] = mapped_column(default=0)
    holder: Mapped[str | None]
    lease_until: Mapped[float | None] = mapped_column(index=True)
    due_at: Mapped[float | None] = mapped_column(index=True)  # when it wants its next turn
    not_before: Mapped[float] = mapped_column(default=0.0)  # a back-off, which new events don't shorten
    failures: Mapped[int] = mapped_column(default=0)  # of outside calls, in a row
    faults: Mapped[int] = mapped_column(default=0)  # those of them in which the model still answered other requests
    timed_out: Mapped[bool] = mapped_column(default=False)  # one of them timed out, so the next call is streamed
    recoveries: Mapped[int] = mapped_column(default=0)  # turns that died, since the last progress
    held_by: Mapped[str | None]  # the budget cap that it is waiting at
    next_at_cap: Mapped[str | None]  # the scope of a cap that calls in flight fill. It is woken when one ends
    rests: Mapped[int] = mapped_column(default=0)  # wakes in a row with no news: idle ones, or for overheard talk
    shown_steps: Mapped[int] = mapped_column(default=0)  # of the types that its model is shown
    rebuild_id: Mapped[int | None]  # the step that says where its context starts
    marks: Mapped[list[Any] | None] = mapped_column(sa.JSON(none_as_null=True))  # a session's, since its last stretch

    @classmethod
    def has_work_for(cls, queue: InstrumentedAttribute[str]) -> sa.Exists:
        return sa.exists().where(cls.queue == queue, cls.due_at.is_not(None) | cls.lease_until.is_not(None))


class Step(InSpace, Numbered):
    """One entry of a trajectory. Steps are only ever added."""

    __tablename__ = "steps"
    __table_args__ = table(Index(None, "owner_id", "id"), Index(None, "owner_id", "position"))
    prefix = "st"
    policy = Policy("delete", feed="step")

    owner_id: Mapped[str] = mapped_column(ForeignKey("owners.id"))
    position: Mapped[int | None]  # among the steps that its model is shown, from 0
    type: Mapped[StepType]
    source: Mapped[str]
    content: Mapped[str]
    data: Mapped[dict[str, Any]]
    created_at: Mapped[float]


class Stretch(InSpace, Base):
    """How a part of a long session's time was spent: see `shared/turns/marks.py`."""

    __tablename__ = "stretches"
    policy = Policy(Keep("it holds only times"))

    session_id: Mapped[int] = mapped_column(ForeignKey("sessions.id"), primary_key=True)
    ended_at: Mapped[float] = mapped_column(primary_key=True, index=True)
    began_at: Mapped[float]  # the earliest time that its marks tell of
    marks: Mapped[list[Any]] = mapped_column(sa.JSON())


class Summary(InSpace, Base):
    """A summary of `size` steps of a trajectory, from the position `start`. It is made once, and never changed."""

    __tablename__ = "summaries"
    policy = Policy("delete")

    owner_id: Mapped[str] = mapped_column(ForeignKey("owners.id"), primary_key=True)
    size: Mapped[int] = mapped_column(primary_key=True)
    start: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str]


class AgentFile(Base):
    """A copy of a skill's, prompt's, rule's or thinker's file, for the processes that lack the data folder."""

    __tablename__ = "mind_files"
    policy = Policy(Keep("it copies the data folder"), unfiltered="the contents are in files, which are filtered")

    path: Mapped[str] = mapped_column(primary_key=True)  # such as skills/review/SKILL.md
    file_id: Mapped[int] = mapped_column(ForeignKey("files.id"))  # a change makes a new file
    digest: Mapped[str]
    executable: Mapped[bool]


class Pause(Base):
    """A role whose provider is down, or refuses the account. Its work waits until a call succeeds."""

    __tablename__ = "pauses"
    policy = Policy(Keep("it is about a provider"), unfiltered="it is the whole service's state")

    role: Mapped[str] = mapped_column(primary_key=True)
    cause: Mapped[str] = mapped_column(default="key")  # "outage", or what is wrong with the account
    reason: Mapped[str]  # in the provider's words
    since: Mapped[float]
    until: Mapped[float] = mapped_column(default=0.0)  # when the latest call that failed is tried again


class Halt(Base):
    """One row while all work is halted."""

    __tablename__ = "halts"
    policy = Policy(Keep("it holds no words"), unfiltered="it is the whole service's state")

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    by: Mapped[str]
    since: Mapped[float]


class Heartbeat(Base):
    __tablename__ = "heartbeats"
    policy = Policy(Keep("it holds no words"), unfiltered="it is the whole service's state")

    kind: Mapped[str] = mapped_column(primary_key=True)
    at: Mapped[float]


class Change(InSpace, Numbered):
    """The feed behind `/v1/events`: a row came to be, or entered a state."""

    __tablename__ = "changes"
    prefix = ""
    policy = Policy(Keep("it holds no words"))

    kind: Mapped[str]
    row_id: Mapped[int]
    state: Mapped[str | None]
