"""Single sign-on, and the audit log."""

import sqlalchemy as sa
from alembic import op

revision = "11"
down_revision = "10"

NUMBER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
REFUSAL = "'The audit log is append-only'"


def upgrade() -> None:
    op.add_column("people", sa.Column("revoked", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.execute("UPDATE people SET revoked = (token_hash IS NULL)")
    op.add_column("people", sa.Column("turned_away", sa.Boolean(), nullable=False, server_default=sa.false()))
    for table in ("people", "sign_ins"):
        op.add_column(table, sa.Column("account", NUMBER))
    op.create_table(
        "accounts",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("issuer", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("person", sa.Text(), nullable=False),
        sa.Column("role", sa.Text()),
        sa.Column("sealed", sa.Text()),
        sa.Column("good_until", sa.Double(), nullable=False),
        sa.Column("check_at", sa.Double()),
        sa.PrimaryKeyConstraint("id", name=op.f("accounts_pk")),
        sa.UniqueConstraint("issuer", "subject", name=op.f("accounts_issuer_subject_uq")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "audit",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("acting_as", sa.Text()),
        sa.Column("via", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text()),
        sa.Column("space", sa.Text()),
        sa.Column("detail", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("audit_pk")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("audit_created_at_ix"), "audit", ["created_at"])
    op.create_index(op.f("audit_action_id_ix"), "audit", ["action", "id"])
    _refuse_changes()


def _refuse_changes() -> None:
    if op.get_bind().dialect.name == "sqlite":
        for change in ("update", "delete"):
            op.execute(
                f"CREATE TRIGGER audit_no_{change} BEFORE {change} ON audit BEGIN SELECT RAISE(ABORT, {REFUSAL}); END"
            )
        return
    op.execute(
        "CREATE OR REPLACE FUNCTION audit_refuse() RETURNS trigger LANGUAGE plpgsql "
        f"AS $$ BEGIN RAISE EXCEPTION {REFUSAL}; END $$"
    )
    for change, each in (("update", "ROW"), ("delete", "ROW"), ("truncate", "STATEMENT")):
        op.execute(
            f"CREATE TRIGGER audit_no_{change} BEFORE {change} ON audit FOR EACH {each} EXECUTE FUNCTION audit_refuse()"
        )
