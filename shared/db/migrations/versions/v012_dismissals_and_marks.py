"""Failures that were dismissed, which message a release is of, and what sessions did between their steps."""

import re

import sqlalchemy as sa
from alembic import op

revision = "12"
down_revision = "11"


def upgrade() -> None:
    for table in ("sessions", "triggers", "messages"):
        op.add_column(table, sa.Column("dismissed", sa.Boolean(), nullable=False, server_default=sa.false()))
    for table in ("owners", "steps"):
        op.add_column(table, sa.Column("marks", sa.JSON()))
    op.add_column("triggers", sa.Column("release_of", sa.BigInteger().with_variant(sa.Integer(), "sqlite")))
    is_set = sa.text("release_of IS NOT NULL")
    op.create_index("triggers_release_of_ix", "triggers", ["release_of"], sqlite_where=is_set, postgresql_where=is_set)
    triggers = sa.table("triggers", sa.column("id"), sa.column("key", sa.Text()), sa.column("release_of"))
    releases = sa.select(triggers.c.id, triggers.c.key).where(triggers.c.key.startswith("release/t"))
    for number, key in op.get_bind().execute(releases).all():
        if held := re.match("release/t([0-9]{1,18})/", key):
            op.execute(triggers.update().where(triggers.c.id == number).values(release_of=int(held[1])))
