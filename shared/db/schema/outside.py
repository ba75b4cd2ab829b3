"""What ties the service to channels, forges and the clock."""

from typing import Any, Literal

from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column, relationship

from nightdesk.shared.db.schema.base import Base, InSpace, Numbered, sparse, table
from nightdesk.shared.db.schema.policy import Blank, Keep, Policy
from nightdesk.shared.db.schema.work import Session, Thread, Trigger


class Alias(InSpace, Base):
    """A channel's own id for something that was said, by them or by us. Replies find their thread by it."""

    __tablename__ = "aliases"
    policy = Policy(Keep("these ids stop a purged message from being fetched again as history"))

    source: Mapped[str] = mapped_column(primary_key=True)
    space: Mapped[str] = mapped_column(primary_key=True)
    ref: Mapped[str] = mapped_column(primary_key=True, index=True)
    thread_id: Mapped[int] = mapped_column(ForeignKey("threads.id"))
    trigger_id: Mapped[int | None] = mapped_column(ForeignKey("triggers.id"))  # None for our own words

    thread: Mapped[Thread] = relationship()


class Listener(Base):
    """A channel's connection or polling, which one router at a time holds."""

    __tablename__ = "listeners"
    policy = Policy(Keep("it holds an event only until that is a trigger"), unfiltered="a channel serves many spaces")

    source: Mapped[str] = mapped_column(primary_key=True)
    holder: Mapped[str] = mapped_column(default="")
    lease_until: Mapped[float] = mapped_column(default=0.0)
    cursors: Mapped[dict[str, Any]] = mapped_column(default=dict)
    problem: Mapped[str | None]
    since: Mapped[float] = mapped_column(default=0.0)  # when the problem began or ended
    refusal: Mapped[str | None]  # why answers wait: the service refuses our credentials


class Pull(InSpace, Numbered):
    """A session's branch and pull request in one repository. It is recorded before anything is pushed."""

    __tablename__ = "pulls"
    __table_args__ = table(Index(None, "session_id"), Index(None, "source", "state"))
    prefix = "p"
    policy = Policy(
        Blank(title="", body="", bundle_id=None, wishes={}, footer=""),
        quotes=dict.fromkeys(("title", "body", "wishes", "footer")),
    )

    session_id: Mapped[int] = mapped_column(ForeignKey("sessions.id"))
    source: Mapped[str]
    repository: Mapped[str]
    branch: Mapped[str]
    base: Mapped[str]
    title: Mapped[str] = mapped_column(default="")
    body: Mapped[str] = mapped_column(default="")
    state: Mapped[Literal["new", "held", "asked", "approved", "open", "merged", "closed"]] = mapped_column(
        default="new"
    )
    bundle_id: Mapped[int | None] = mapped_column(ForeignKey("files.id"))  # commits that are yet to be pushed
    wishes: Mapped[dict[str, Any]] = mapped_column(default=dict)  # what is to change with them, such as its labels
    footer: Mapped[str] = mapped_column(default="")  # what code has put under its body: images, and who asked
    head: Mapped[str] = mapped_column(default="")  # the branch's commit, as last pushed or checked out
    earlier_heads: Mapped[list[str]] = mapped_column(default=list)  # whose CI no longer matters
    number: Mapped[int | None]
    url: Mapped[str | None]
    thread_id: Mapped[int | None] = mapped_column(ForeignKey("threads.id"))

    session: Mapped[Session] = relationship()
    thread: Mapped[Thread | None] = relationship()


class Schedule(InSpace, Numbered):
    __tablename__ = "schedules"
    prefix = "r"
    policy = Policy("delete", quotes={"text": None})

    thread_id: Mapped[int] = mapped_column(ForeignKey("threads.id"))
    person: Mapped[str]
    text: Mapped[str]
    cron: Mapped[str | None]
    zone: Mapped[str]
    next_at: Mapped[float | None] = mapped_column(index=True)  # None once it is over
    place: Mapped[dict[str, Any]] = mapped_column(default=dict)  # where its answers are posted, if not in its thread
    approved: Mapped[bool] = mapped_column(default=False)  # its own text may be posted there, whoever reads it

    thread: Mapped[Thread] = relationship(lazy="joined", innerjoin=True)


class Post(InSpace, Numbered):
    """A member's wish to have something said in another place. It is in the space where they asked."""

    __tablename__ = "posts"
    __table_args__ = table(sparse("session_id"))
    prefix = "po"
    policy = Policy("delete", quotes={"text": None})

    trigger_id: Mapped[int] = mapped_column(ForeignKey("triggers.id"))
    person: Mapped[str]
    place: Mapped[dict[str, Any]]
    session_id: Mapped[int | None] = mapped_column(ForeignKey("sessions.id"))  # while it waits for that to be done
    text: Mapped[str | None]  # to post then, in place of the outcome

    trigger: Mapped[Trigger] = relationship()
