"""People whom the provider of single sign-on has turned away."""

import sqlalchemy as sa
from alembic import op

revision = "16"
down_revision = "15"


def upgrade() -> None:
    op.add_column("people", sa.Column("turned_away", sa.Boolean(), nullable=False, server_default=sa.false()))
