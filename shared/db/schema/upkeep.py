"""How far retention has come, and the purges that have yet to finish."""

from typing import Any, Literal

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from nightdesk.shared.db.schema.base import Base, Numbered
from nightdesk.shared.db.schema.policy import Keep, Policy

ERASING = ("rows", "index")  # a purge's stages before only the database's files are left to clear


class Retention(Base):
    """At most one row: the last id of each table that retention has dealt with."""

    __tablename__ = "retention"
    policy = Policy(Keep("it holds no words"), unfiltered="it is only a set of cursors")

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    upgraded: Mapped[bool] = mapped_column(default=False)  # the store is older than retention, which is then off
    changes: Mapped[int] = mapped_column(default=0)
    inbox: Mapped[int] = mapped_column(default=0)
    jobs: Mapped[int] = mapped_column(default=0)
    usage: Mapped[int] = mapped_column(default=0)


class FeedMark(Base):
    """Where the change feed ended at some time of a day. Its own rows have no time."""

    __tablename__ = "feed_marks"
    policy = Policy(Keep("it holds no words"), unfiltered="it is only a cursor")

    day: Mapped[str] = mapped_column(primary_key=True)
    last: Mapped[int]


class Purge(Numbered):
    """A purge that has yet to finish. Whoever holds it is at work on it, and anyone may take it over."""

    __tablename__ = "purges"
    prefix = "pu"
    policy = Policy(Keep("a purge deletes its own"), unfiltered="a purge reaches every space")

    terms: Mapped[dict[str, Any]]  # what is to go. Emptied once the rows are erased
    # What it is to be erased from next. "later" is the file too, but put off until the service's next start.
    stage: Mapped[Literal["rows", "index", "file", "later", "log"]]
    done: Mapped[int] = mapped_column(default=0)  # of the changes that its notes list
    holder: Mapped[str]
    lease_until: Mapped[float]


class PurgeNotes(Base):
    """What a purge has found, which the rows that it has erased can no longer tell. It is large, and so apart."""

    __tablename__ = "purge_notes"
    policy = Policy(Keep("a purge deletes its own"), unfiltered="a purge reaches every space")

    purge_id: Mapped[int] = mapped_column(ForeignKey("purges.id"), primary_key=True, autoincrement=False)
    content: Mapped[bytes]
