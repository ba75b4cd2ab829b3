"""What all tables share."""

import re
import secrets
from typing import Any, ClassVar, Literal

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from nightdesk.shared.base.text import clean
from nightdesk.shared.db.schema.policy import Policy


class CleanText(sa.TypeDecorator[str]):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and clean(value)


class Base(DeclarativeBase):
    policy: ClassVar[Policy]
    metadata = sa.MetaData(
        naming_convention={
            "pk": "%(table_name)s_pk",
            "fk": "%(table_name)s_%(column_0_name)s_fk",
            "uq": "%(table_name)s_%(column_0_N_name)s_uq",
            "ix": "%(table_name)s_%(column_0_N_name)s_ix",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        int: sa.BigInteger().with_variant(sa.Integer(), "sqlite"),
        float: sa.Double(),
        str: CleanText(),
        Literal: CleanText(),
        dict[str, Any]: sa.JSON(),
        list[int]: sa.JSON(),
        list[str]: sa.JSON(),
    }


def table(*constraints: object) -> tuple[object, ...]:
    return (*constraints, {"sqlite_autoincrement": True})


class Numbered(Base):
    """A row whose public id is a prefix and its number. Numbers may skip, and are never reused.

    They follow commit order, except between the rows that different families add: see `shared/db/family.py`.
    """

    __abstract__ = True
    __table_args__: Any = table()
    prefix: ClassVar[str]

    id: Mapped[int] = mapped_column(primary_key=True, sort_order=-1)

    @property
    def ref(self) -> str:
        return self.ref_of(self.id)

    @classmethod
    def ref_of(cls, number: int) -> str:
        return f"{cls.prefix}{number}"

    @classmethod
    def number_of(cls, ref: str) -> int | None:
        match = re.fullmatch(cls.prefix + "([0-9]{1,18})", ref)
        return int(match[1]) if match else None


class InSpace:
    """A row that only its space's audience may read. `Tx.audience` filters every query for these."""

    space: Mapped[str] = mapped_column()


class Grant:
    """A row that lets someone in, or allows something, and that a person can take back."""

    # A restore brought it back, and it may have been taken back since. It counts for nothing until it is reinstated.
    suspended: Mapped[bool] = mapped_column(default=False)


def new_nonce() -> str:
    return secrets.token_hex(6)


def sparse(column: str) -> sa.Index:
    """Return an index of the rows in which the column is set. SQLite would use a full one to look for the others."""
    is_set = sa.text(f"{column} IS NOT NULL")
    return sa.Index(None, column, sqlite_where=is_set, postgresql_where=is_set)
