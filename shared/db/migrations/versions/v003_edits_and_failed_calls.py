"""Edited and deleted messages, and what is remembered of failed calls."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"

NUMBER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

# The table, the column, its type, and its value in the rows that are there already.
COLUMNS: list[tuple[str, str, Any, Any]] = [
    ("listeners", "refusal", sa.Text(), None),
    ("messages", "quotes_withheld", sa.Boolean(), sa.false()),
    ("owners", "faults", NUMBER, "0"),
    ("owners", "next_at_cap", sa.Text(), None),
    ("owners", "timed_out", sa.Boolean(), sa.false()),
    ("pauses", "cause", sa.Text(), "key"),
    ("pauses", "until", sa.Double(), "0"),
    ("tallies", "awaited", sa.Boolean(), sa.false()),
    ("triggers", "edit_of", NUMBER, None),
    ("triggers", "failures", NUMBER, "0"),
    ("triggers", "not_before", sa.Double(), "0"),
    ("triggers", "replaced_by", NUMBER, None),
    ("triggers", "unfetched", sa.JSON(), None),
    ("triggers", "withheld", sa.Text(), None),
]


def upgrade() -> None:
    for table, name, kind, value in COLUMNS:
        op.add_column(table, sa.Column(name, kind, nullable=value is None, server_default=value))
    for table, name in (("owners", "next_at_cap"), ("triggers", "edit_of")):
        is_set = sa.text(f"{name} IS NOT NULL")
        op.create_index(op.f(f"{table}_{name}_ix"), table, [name], sqlite_where=is_set, postgresql_where=is_set)
    op.create_index(op.f("aliases_ref_ix"), "aliases", ["ref"])
    op.create_index(op.f("passages_origin_ix"), "passages", ["origin"])
    op.create_table(
        "formers",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("trigger", sa.Text(), nullable=False),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("fields", sa.JSON(), nullable=False),
        sa.Column("space", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("formers_pk")),
        sqlite_autoincrement=True,
    )
