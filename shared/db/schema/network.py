"""The hosts that jobs may reach, and those that they tried to."""

from typing import Literal

from sqlalchemy import ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from nightdesk.shared.db.schema.base import Grant, InSpace, Numbered, table
from nightdesk.shared.db.schema.policy import Policy


class Host(Grant, InSpace, Numbered):
    """A host that is allowed in a space: for all its work, or only for one task or one project."""

    __tablename__ = "hosts"
    __table_args__ = table(Index(None, "space"))
    prefix = "h"
    policy = Policy("delete")

    pattern: Mapped[str]
    access: Mapped[Literal["open", "downloads"]]
    session_id: Mapped[int | None] = mapped_column(ForeignKey("sessions.id"))  # the task that it was allowed once for
    project: Mapped[str | None]  # the workspace or repository whose setup used it
    allowed_by: Mapped[str | None]  # None if no person said so
    created_at: Mapped[float]


class Connection(InSpace, Numbered):
    """A session's connections to one host."""

    __tablename__ = "connections"
    __table_args__ = table(UniqueConstraint("session_id", "host"))
    prefix = "c"
    policy = Policy("delete")

    session_id: Mapped[int] = mapped_column(ForeignKey("sessions.id"))
    host: Mapped[str]
    allowed: Mapped[int] = mapped_column(default=0)
    refused: Mapped[int] = mapped_column(default=0)
    approval_id: Mapped[int | None] = mapped_column(ForeignKey("approvals.id"))  # the last question about it
    last_at: Mapped[float]
