"""Retention, and purges that outlast a crash."""

import sqlalchemy as sa
from alembic import op

revision = "9"
down_revision = "8"

NUMBER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
CURSORS = ("changes", "inbox", "jobs", "usage")


def upgrade() -> None:
    op.add_column("usage", sa.Column("calls", NUMBER, nullable=False, server_default="1"))
    for table, column in (("jobs", "errand_id"), ("thinker_log", "job_id")):  # or deleting a job would read them whole
        is_set = sa.text(f"{column} IS NOT NULL")
        op.create_index(op.f(f"{table}_{column}_ix"), table, [column], sqlite_where=is_set, postgresql_where=is_set)
    retention = op.create_table(
        "retention",
        sa.Column("id", NUMBER, nullable=False, autoincrement=False),
        sa.Column("upgraded", sa.Boolean(), nullable=False),
        *(sa.Column(name, NUMBER, nullable=False) for name in CURSORS),
        sa.PrimaryKeyConstraint("id", name=op.f("retention_pk")),
    )
    if _was_used():
        op.execute(retention.insert().values(id=1, upgraded=True, **dict.fromkeys(CURSORS, 0)))
    op.create_table(
        "feed_marks",
        sa.Column("day", sa.Text(), nullable=False),
        sa.Column("last", NUMBER, nullable=False),
        sa.PrimaryKeyConstraint("day", name=op.f("feed_marks_pk")),
    )
    op.create_table(
        "purges",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("terms", sa.JSON(), nullable=False),
        sa.Column("stage", sa.Text(), nullable=False),
        sa.Column("done", NUMBER, nullable=False),
        sa.Column("holder", sa.Text(), nullable=False),
        sa.Column("lease_until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("purges_pk")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "purge_notes",
        sa.Column(
            "purge_id",
            NUMBER,
            sa.ForeignKey("purges.id", name=op.f("purge_notes_purge_id_fk")),
            nullable=False,
            autoincrement=False,
        ),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("purge_id", name=op.f("purge_notes_pk")),
    )


def _was_used() -> bool:
    """A store that any service has run on has a row in one of these. A new one comes this way too."""
    tables = ("machines", "heartbeats", "sign_ins", "people", "threads", "owners")
    return any(op.get_bind().scalar(sa.text(f"SELECT 1 FROM {table} LIMIT 1")) for table in tables)
