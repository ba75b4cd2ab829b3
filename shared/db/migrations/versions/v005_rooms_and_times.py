"""The names of rooms, the times at which messages were written, and the requests that they follow."""

import sqlalchemy as sa
from alembic import op

revision = "5"
down_revision = "4"


def upgrade() -> None:
    op.add_column("threads", sa.Column("room_name", sa.Text()))
    op.execute("UPDATE threads SET room_name = room WHERE source = 'api'")
    op.add_column("triggers", sa.Column("written_at", sa.Double()))
    op.add_column("triggers", sa.Column("follows", sa.BigInteger().with_variant(sa.Integer(), "sqlite")))
