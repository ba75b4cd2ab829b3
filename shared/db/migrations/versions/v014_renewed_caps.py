"""How often a daily cap has been given."""

import sqlalchemy as sa
from alembic import op

revision = "14"
down_revision = "13"


def upgrade() -> None:
    op.add_column("tallies", sa.Column("allowances", sa.BigInteger(), nullable=False, server_default="1"))
