"""How often a daily cap has been given."""

import sqlalchemy as sa
from alembic import op

revision = "14"
down_revision = "13"


def upgrade() -> None:
    whole = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.add_column("tallies", sa.Column("allowances", whole, nullable=False, server_default="1"))
