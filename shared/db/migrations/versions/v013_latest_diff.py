"""The diff that a session's page shows."""

import sqlalchemy as sa
from alembic import op

revision = "13"
down_revision = "12"


def upgrade() -> None:
    op.add_column("sessions", sa.Column("diff_job_id", sa.BigInteger().with_variant(sa.Integer(), "sqlite")))
