"""What a chat message replies to, and which rows the dashboard's chat shows."""

import sqlalchemy as sa
from alembic import op

revision = "15"
down_revision = "14"


def upgrade() -> None:
    op.add_column("triggers", sa.Column("reply_to", sa.Text()))
    op.add_column("messages", sa.Column("in_chat", sa.Boolean(), nullable=False, server_default=sa.false()))
    no_channel = "SELECT id FROM threads WHERE via IS NULL OR via = 'api'"
    op.execute(f"UPDATE messages SET in_chat = TRUE WHERE thread_id IN ({no_channel})")
    for table, where in (("triggers", sa.text("source = 'api' AND addressed")), ("messages", sa.text("in_chat"))):
        op.create_index(f"{table}_space_id_ix", table, ["space", "id"], sqlite_where=where, postgresql_where=where)
