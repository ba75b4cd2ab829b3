"""The trace that a trigger or a session belongs to."""

import sqlalchemy as sa
from alembic import op

revision = "16"
down_revision = "15"


def upgrade() -> None:
    for table in ("triggers", "sessions"):
        op.add_column(table, sa.Column("trace", sa.Text()))
