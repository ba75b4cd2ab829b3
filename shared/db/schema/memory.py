"""What the agent has been asked to remember, and the index by which it recalls the rest."""

from typing import Any, Literal

from sqlalchemy import Index
from sqlalchemy.orm import Mapped, mapped_column

from nightdesk.shared.db.schema.base import Base, InSpace, Numbered, table
from nightdesk.shared.db.schema.policy import NOBODY, Blank, Keep, Policy

MemoryKind = Literal["fact", "preference", "goal"]


class Memory(InSpace, Numbered):
    __tablename__ = "memories"
    __table_args__ = table(Index(None, "space", "forgotten"))
    prefix = "mem"
    policy = Policy(Blank(person=NOBODY), quotes={"text": "updated_at"})

    kind: Mapped[MemoryKind]
    text: Mapped[str]
    source: Mapped[str]  # the trigger or session that gave rise to it, or what wrote it by hand
    person: Mapped[str]  # whose words, or whose work, that was
    forgotten: Mapped[bool] = mapped_column(default=False)  # its text is gone; the row stays to tell the Router so
    replaced_by: Mapped[int | None]  # the memory that contradicts it. People still see it, and models don't
    created_at: Mapped[float]
    updated_at: Mapped[float]


class Passage(InSpace, Numbered):
    """A searchable piece of a step, trigger or message. Its terms are in `passage_terms`, under the same id."""

    __tablename__ = "passages"
    __table_args__ = table(Index(None, "place", "created_at", "id"))
    prefix = "p"
    policy = Policy("delete")

    origin: Mapped[str] = mapped_column(index=True)  # such as st41, t7 or m3
    kind: Mapped[str]  # "trigger", "message", or the step's type
    place: Mapped[str]  # its trajectory or thread
    by: Mapped[str]
    text: Mapped[str]
    shape: Mapped[str]  # the same for passages that differ only in numbers
    created_at: Mapped[float]


class Embedder(Numbered):
    """An embedding model, and how far it has come. Passages above `older` and up to `newer` have their vectors."""

    __tablename__ = "embedders"
    prefix = "em"
    policy = Policy(Keep("it holds no words"), unfiltered="it is only a pair of cursors")

    name: Mapped[str] = mapped_column(unique=True)
    size: Mapped[int | None]  # of its vectors
    newer: Mapped[int]
    older: Mapped[int]
    claimed_until: Mapped[float]  # a router is at its next batch


class Vector(InSpace, Numbered):
    """A passage's meaning, as one model has it. Words can be guessed from it, so it goes when they do."""

    __tablename__ = "vectors"
    prefix = "v"
    policy = Policy("delete")

    embedder: Mapped[int]
    passage: Mapped[int] = mapped_column(index=True)
    likeness: Mapped[str] = mapped_column(index=True)  # a passage with the same one needs no vector of its own
    numbers: Mapped[bytes]  # a signed byte each


class Former(InSpace, Numbered):
    """What a row held before a trigger's words were taken out of it. No model is shown this."""

    __tablename__ = "formers"
    prefix = "fo"
    policy = Policy("delete")

    trigger: Mapped[str]  # such as t7
    origin: Mapped[str]  # such as st41 or s2
    fields: Mapped[dict[str, Any]]


class IndexMark(Base):
    """The last row of a table that the index has looked at."""

    __tablename__ = "index_marks"
    policy = Policy(Keep("it holds no words"), unfiltered="it is only a cursor")

    name: Mapped[str] = mapped_column(primary_key=True)
    last: Mapped[int]
