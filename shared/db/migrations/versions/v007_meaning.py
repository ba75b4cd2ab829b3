"""Vectors of passages, a passage's neighbours, and memories that have been replaced."""

import sqlalchemy as sa
from alembic import op

revision = "7"
down_revision = "6"

NUMBER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column("memories", sa.Column("replaced_by", NUMBER))
    op.add_column("triggers", sa.Column("related", sa.JSON()))
    op.create_index(op.f("passages_place_created_at_id_ix"), "passages", ["place", "created_at", "id"])
    op.create_table(
        "embedders",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("size", NUMBER),
        sa.Column("newer", NUMBER, nullable=False),
        sa.Column("older", NUMBER, nullable=False),
        sa.Column("claimed_until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("embedders_pk")),
        sa.UniqueConstraint("name", name=op.f("embedders_name_uq")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "vectors",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("embedder", NUMBER, nullable=False),
        sa.Column("passage", NUMBER, nullable=False),
        sa.Column("likeness", sa.Text(), nullable=False),
        sa.Column("numbers", sa.LargeBinary(), nullable=False),
        sa.Column("space", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("vectors_pk")),
        sqlite_autoincrement=True,
    )
    for column in ("passage", "likeness"):
        op.create_index(op.f(f"vectors_{column}_ix"), "vectors", [column])
