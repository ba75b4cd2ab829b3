"""The team's trajectory, and the thinkers that watch it."""

from typing import Any, Literal

from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column, relationship

from nightdesk.shared.db.schema.base import Base, InSpace, Numbered, sparse, table
from nightdesk.shared.db.schema.policy import Blank, Keep, Policy
from nightdesk.shared.db.schema.work import Job, Session


class StreamStep(InSpace, Numbered):
    """One entry of the team's trajectory. Entries are only ever added."""

    __tablename__ = "stream"
    __table_args__ = table(Index(None, "trajectory", "id"), Index(None, "type", "id"))
    prefix = "ts"
    policy = Policy("delete", quotes={"content": "created_at", "fields": "created_at"})

    trajectory: Mapped[str] = mapped_column(default="team")  # thinkers may keep others beside it
    type: Mapped[str]
    source: Mapped[str]
    content: Mapped[str]
    fields: Mapped[dict[str, Any]]  # any others, such as a message's `from` and `to`
    thread_id: Mapped[int | None] = mapped_column(ForeignKey("threads.id"))  # where it was said
    thinker: Mapped[str | None]  # whose output it is, whatever `source` claims
    hops: Mapped[int] = mapped_column(default=0)  # how often one thinker woke another on the way to it
    created_at: Mapped[float]


class StreamMark(Base):
    """One row: the last trigger and message that the team's trajectory has looked at."""

    __tablename__ = "stream_marks"
    policy = Policy(Keep("it holds no words"), unfiltered="it is only a cursor")

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    trigger: Mapped[int]
    message: Mapped[int]


class Thinker(Base):
    __tablename__ = "thinkers"
    policy = Policy(
        Keep("it holds no one's words"), unfiltered="thinkers belong to the team, and every member sees them"
    )

    name: Mapped[str] = mapped_column(primary_key=True)
    cursor: Mapped[int]  # the last step that it was given or has passed over
    busy_through: Mapped[int] = mapped_column(default=0)  # the last step that came while it was busy
    stopped: Mapped[bool] = mapped_column(default=False)  # by the command, not by a file
    session_id: Mapped[int | None] = mapped_column(ForeignKey("sessions.id"))  # carries its sandbox, and is no task
    installed: Mapped[str | None]  # which version of its files is in that sandbox; None while it is off
    doing: Mapped[Literal["install", "start", "step", "idle", "stop"] | None]
    job_id: Mapped[int | None] = mapped_column(ForeignKey("jobs.id"))
    problem: Mapped[str | None]  # why its files could not be installed
    free_since: Mapped[float] = mapped_column(default=0.0)
    hops: Mapped[int] = mapped_column(default=0)  # for what it appends, after the step that last woke it
    runs: Mapped[int] = mapped_column(default=0)
    failures: Mapped[int] = mapped_column(default=0)

    session: Mapped[Session | None] = relationship()
    job: Mapped[Job | None] = relationship()


class ThinkerLog(InSpace, Numbered):
    """A run of one of a thinker's scripts, or a note about it."""

    __tablename__ = "thinker_log"
    __table_args__ = table(Index(None, "thinker", "id"), sparse("job_id"))
    prefix = "l"
    policy = Policy("delete", quotes={"text": "created_at"})

    thinker: Mapped[str]
    text: Mapped[str]
    job_id: Mapped[int | None] = mapped_column(ForeignKey("jobs.id"))
    created_at: Mapped[float]

    job: Mapped[Job | None] = relationship()


class Receipt(Base):
    """What a thinker's command answered, so that a repeat of it changes nothing."""

    __tablename__ = "receipts"
    policy = Policy(Blank(output=""), unfiltered="it is about the team's space, and is read only by its call's key")

    key: Mapped[str] = mapped_column(primary_key=True)
    output: Mapped[str]
    created_at: Mapped[float] = mapped_column(index=True)
