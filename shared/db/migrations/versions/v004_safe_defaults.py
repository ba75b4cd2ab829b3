"""Allowed hosts, sessions' connections, secrets that name hosts, and standing approvals."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"

NUMBER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

# The table, the column, its type, and its value in the rows that are there already.
COLUMNS: list[tuple[str, str, Any, Any]] = [
    ("approvals", "always", sa.Boolean(), sa.false()),
    ("approvals", "decided_by", sa.Text(), None),
    ("machines", "indexes", sa.JSON(), "[]"),
    ("machines", "tools", sa.Text(), None),
    ("machines", "zone", sa.Text(), None),
    ("pulls", "footer", sa.Text(), ""),
    ("pulls", "wishes", sa.JSON(), "{}"),
    ("secrets", "hosts", sa.JSON(), "[]"),
]


def upgrade() -> None:
    for table, name, kind, value in COLUMNS:
        op.add_column(table, sa.Column(name, kind, nullable=value is None, server_default=value))
    for table in ("jobs", "inbox"):
        # SQLite adds such a column only with a default. No reader's spaces include this one.
        op.add_column(table, sa.Column("space", sa.Text(), nullable=False, server_default="unknown"))
        op.execute(f"UPDATE {table} SET space = (SELECT space FROM sessions WHERE sessions.id = {table}.session_id)")
    _create(
        "hosts",
        sa.Column("pattern", sa.Text(), nullable=False),
        sa.Column("access", sa.Text(), nullable=False),
        sa.Column("session_id", NUMBER, sa.ForeignKey("sessions.id", name=op.f("hosts_session_id_fk"))),
        sa.Column("project", sa.Text()),
        sa.Column("allowed_by", sa.Text()),
        sa.Column("created_at", sa.Double(), nullable=False),
    )
    op.create_index(op.f("hosts_space_ix"), "hosts", ["space"])
    for table in ("approvals", "hosts", "machines", "people", "secrets", "sign_ins"):
        op.add_column(table, sa.Column("suspended", sa.Boolean(), nullable=False, server_default=sa.false()))
    _create(
        "connections",
        sa.Column(
            "session_id", NUMBER, sa.ForeignKey("sessions.id", name=op.f("connections_session_id_fk")), nullable=False
        ),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("allowed", NUMBER, nullable=False),
        sa.Column("refused", NUMBER, nullable=False),
        sa.Column("approval_id", NUMBER, sa.ForeignKey("approvals.id", name=op.f("connections_approval_id_fk"))),
        sa.Column("last_at", sa.Double(), nullable=False),
        sa.UniqueConstraint("session_id", "host", name=op.f("connections_session_id_host_uq")),
    )
    _mark_running_calls()


def _mark_running_calls() -> None:
    """In sessions that are part-way through a reply, mark the results whose text alone said that a job still ran."""
    steps = sa.table("steps", sa.column("id"), sa.column("data", sa.JSON()))
    started = sa.text(
        "SELECT id, content FROM steps WHERE type = 'result' AND source IN ('bash', 'mcp_call') "
        "AND content LIKE 'Started j%' AND owner_id IN (SELECT 's' || id FROM sessions WHERE awaited_job_id > 0)"
    )
    for number, content in op.get_bind().execute(started).all():
        op.execute(steps.update().where(steps.c.id == number).values(data={"running": content.split()[1]}))


def _create(table: str, *parts: sa.schema.SchemaItem) -> None:
    """A table of numbered rows, each in a space."""
    op.create_table(
        table,
        sa.Column("id", NUMBER, nullable=False),
        *parts,
        sa.Column("space", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f(f"{table}_pk")),
        sqlite_autoincrement=True,
    )
