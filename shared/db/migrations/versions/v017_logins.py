"""The service's own OAuth logins."""

import sqlalchemy as sa
from alembic import op

revision = "17"
down_revision = "16"


def upgrade() -> None:
    op.create_table(
        "logins",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("target", sa.Text(), nullable=False),
        sa.Column("sealed", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.Double()),
        sa.Column("refresh_at", sa.Double()),
        sa.Column("busy_until", sa.Double(), nullable=False),
        sa.Column("problem", sa.Text()),
        sa.Column("suspended", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="logins_pk"),
    )
