"""What the sift made of overheard talk."""

import sqlalchemy as sa
from alembic import op

revision = "10"
down_revision = "9"


def upgrade() -> None:
    op.add_column("triggers", sa.Column("sifted", sa.Text()))
