"""Pages, investigations, and the secrets that are granted to them."""

import sqlalchemy as sa
from alembic import op

revision = "6"
down_revision = "5"


def upgrade() -> None:
    for table, name in (("triggers", "page"), ("sessions", "investigating"), ("secrets", "investigate")):
        op.add_column(table, sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false()))
    number = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.add_column("sessions", sa.Column("updates", number, nullable=False, server_default="0"))
    op.add_column("triggers", sa.Column("due_at", sa.Double()))
    is_set = sa.text("due_at IS NOT NULL")
    op.create_index(op.f("triggers_due_at_ix"), "triggers", ["due_at"], sqlite_where=is_set, postgresql_where=is_set)
