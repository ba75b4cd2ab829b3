"""Failures that were dismissed, which message a release is of, and how sessions spend their time."""

import re

import sqlalchemy as sa
from alembic import op

revision = "12"
down_revision = "11"

NUMBER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    for table in ("sessions", "triggers", "messages"):
        op.add_column(table, sa.Column("dismissed", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("owners", sa.Column("marks", sa.JSON()))
    op.create_table(
        "stretches",
        sa.Column("session_id", NUMBER, nullable=False),
        sa.Column("ended_at", sa.Double(), nullable=False),
        sa.Column("began_at", sa.Double(), nullable=False),
        sa.Column("marks", sa.JSON(), nullable=False),
        sa.Column("space", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], name=op.f("stretches_session_id_fk")),
        sa.PrimaryKeyConstraint("session_id", "ended_at", name=op.f("stretches_pk")),
    )
    op.create_index(op.f("stretches_ended_at_ix"), "stretches", ["ended_at"])
    op.add_column("triggers", sa.Column("release_of", NUMBER))
    is_set = sa.text("release_of IS NOT NULL")
    op.create_index("triggers_release_of_ix", "triggers", ["release_of"], sqlite_where=is_set, postgresql_where=is_set)
    triggers = sa.table("triggers", sa.column("id"), sa.column("key", sa.Text()), sa.column("release_of"))
    releases = sa.select(triggers.c.id, triggers.c.key).where(triggers.c.key.startswith("release/t"))
    for number, key in op.get_bind().execute(releases).all():
        if held := re.match("release/t([0-9]{1,18})/", key):
            op.execute(triggers.update().where(triggers.c.id == number).values(release_of=int(held[1])))
