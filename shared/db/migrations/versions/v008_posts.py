"""Posts in other places, schedules' places, and the people whom a message mentions."""

import sqlalchemy as sa
from alembic import op

revision = "8"
down_revision = "7"

NUMBER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column("triggers", sa.Column("mentions", sa.JSON(), nullable=False, server_default="{}"))
    op.add_column("messages", sa.Column("post_id", NUMBER))
    op.add_column("schedules", sa.Column("place", sa.JSON(), nullable=False, server_default="{}"))
    op.add_column("schedules", sa.Column("approved", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.create_table(
        "posts",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("trigger_id", NUMBER, sa.ForeignKey("triggers.id", name=op.f("posts_trigger_id_fk")), nullable=False),
        sa.Column("person", sa.Text(), nullable=False),
        sa.Column("place", sa.JSON(), nullable=False),
        sa.Column("session_id", NUMBER, sa.ForeignKey("sessions.id", name=op.f("posts_session_id_fk"))),
        sa.Column("text", sa.Text()),
        sa.Column("space", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("posts_pk")),
        sqlite_autoincrement=True,
    )
    waits = sa.text("session_id IS NOT NULL")
    op.create_index(op.f("posts_session_id_ix"), "posts", ["session_id"], sqlite_where=waits, postgresql_where=waits)
