"""Peers, their tasks, and sessions that another agent carries out."""

import sqlalchemy as sa
from alembic import op

revision = "18"
down_revision = "17"

NUMBER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column("sessions", sa.Column("agent", sa.Text()))
    op.create_table(
        "peers",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("token_hash", sa.Text(), nullable=False),
        sa.Column("daily_usd", sa.Double(), nullable=False),
        sa.Column("daily_tokens", NUMBER, nullable=False),
        sa.Column("suspended", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("peers_pk")),
        sa.UniqueConstraint("token_hash", name=op.f("peers_token_hash_uq")),
    )
    op.create_table(
        "peer_tasks",
        sa.Column("thread_id", NUMBER, nullable=False),
        sa.Column("hops", NUMBER, nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("last_message", NUMBER, nullable=False),
        sa.Column("changed_at", sa.Double(), nullable=False),
        sa.Column("space", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["thread_id"], ["threads.id"], name=op.f("peer_tasks_thread_id_fk")),
        sa.PrimaryKeyConstraint("thread_id", name=op.f("peer_tasks_pk")),
    )
    op.create_index(op.f("peer_tasks_space_state_ix"), "peer_tasks", ["space", "state"])
    op.create_index(op.f("peer_tasks_changed_at_ix"), "peer_tasks", ["changed_at"])
    op.create_table(
        "delegations",
        sa.Column("session_id", NUMBER, nullable=False),
        sa.Column("task", sa.Text()),
        sa.Column("context", sa.Text()),
        sa.Column("sending", NUMBER),
        sa.Column("deferred", NUMBER),
        sa.Column("heard", sa.Text()),
        sa.Column("notes", NUMBER, nullable=False),
        sa.Column("since", sa.Double(), nullable=False),
        sa.Column("unreached_since", sa.Double()),
        sa.Column("space", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], name=op.f("delegations_session_id_fk")),
        sa.PrimaryKeyConstraint("session_id", name=op.f("delegations_pk")),
    )
