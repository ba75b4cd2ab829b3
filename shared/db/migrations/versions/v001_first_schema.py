"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None

NUMBER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "changes",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("row_id", NUMBER, nullable=False),
        sa.Column("state", sa.Text(), nullable=True),
        sa.Column("space", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("changes_pk")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "halts",
        sa.Column("id", NUMBER, autoincrement=False, nullable=False),
        sa.Column("by", sa.Text(), nullable=False),
        sa.Column("since", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("halts_pk")),
    )
    op.create_table(
        "heartbeats",
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("kind", name=op.f("heartbeats_pk")),
    )
    op.create_table(
        "index_marks",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("last", NUMBER, nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("index_marks_pk")),
    )
    op.create_table(
        "listeners",
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("holder", sa.Text(), nullable=False),
        sa.Column("lease_until", sa.Double(), nullable=False),
        sa.Column("cursors", sa.JSON(), nullable=False),
        sa.Column("problem", sa.Text(), nullable=True),
        sa.Column("since", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("source", name=op.f("listeners_pk")),
    )
    op.create_table(
        "machines",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=True),
        sa.Column("token_hash", sa.Text(), nullable=True),
        sa.Column("code_hash", sa.Text(), nullable=True),
        sa.Column("code_until", sa.Double(), nullable=False),
        sa.Column("revoked", sa.Boolean(), nullable=False),
        sa.Column("connection", sa.Text(), nullable=True),
        sa.Column("online_until", sa.Double(), nullable=False),
        sa.Column("journal", sa.Text(), nullable=True),
        sa.Column("system", sa.Text(), nullable=True),
        sa.Column("sandbox", sa.Text(), nullable=True),
        sa.Column("problem", sa.Text(), nullable=True),
        sa.Column("workspace", sa.Text(), nullable=True),
        sa.Column("instructions", sa.Text(), nullable=True),
        sa.Column("trusts_server", sa.Boolean(), nullable=False),
        sa.Column("folders", sa.JSON(), nullable=False),
        sa.Column("commands", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("machines_pk")),
        sa.UniqueConstraint("code_hash", name=op.f("machines_code_hash_uq")),
        sa.UniqueConstraint("token_hash", name=op.f("machines_token_hash_uq")),
    )
    op.create_table(
        "memories",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("person", sa.Text(), nullable=False),
        sa.Column("forgotten", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("updated_at", sa.Double(), nullable=False),
        sa.Column("space", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("memories_pk")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("memories_space_forgotten_ix"), "memories", ["space", "forgotten"], unique=False)
    op.create_table(
        "owners",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("queue", sa.Text(), nullable=False),
        sa.Column("space", sa.Text(), nullable=False),
        sa.Column("lane", NUMBER, nullable=False),
        sa.Column("generation", NUMBER, nullable=False),
        sa.Column("holder", sa.Text(), nullable=True),
        sa.Column("lease_until", sa.Double(), nullable=True),
        sa.Column("due_at", sa.Double(), nullable=True),
        sa.Column("not_before", sa.Double(), nullable=False),
        sa.Column("failures", NUMBER, nullable=False),
        sa.Column("recoveries", NUMBER, nullable=False),
        sa.Column("held_by", sa.Text(), nullable=True),
        sa.Column("rests", NUMBER, nullable=False),
        sa.Column("shown_steps", NUMBER, nullable=False),
        sa.Column("rebuild_id", NUMBER, nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("owners_pk")),
    )
    op.create_index(op.f("owners_due_at_ix"), "owners", ["due_at"], unique=False)
    op.create_index(
        op.f("owners_held_by_ix"),
        "owners",
        ["held_by"],
        unique=False,
        sqlite_where=sa.text("held_by IS NOT NULL"),
        postgresql_where=sa.text("held_by IS NOT NULL"),
    )
    op.create_index(op.f("owners_lease_until_ix"), "owners", ["lease_until"], unique=False)
    op.create_table(
        "passages",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("place", sa.Text(), nullable=False),
        sa.Column("by", sa.Text(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("shape", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("space", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("passages_pk")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "pauses",
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("since", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("role", name=op.f("pauses_pk")),
    )
    op.create_table(
        "people",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("token_hash", sa.Text(), nullable=True),
        sa.Column("spaces", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("people_pk")),
        sa.UniqueConstraint("token_hash", name=op.f("people_token_hash_uq")),
    )
    op.create_table(
        "receipts",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("output", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("key", name=op.f("receipts_pk")),
    )
    op.create_index(op.f("receipts_created_at_ix"), "receipts", ["created_at"], unique=False)
    op.create_table(
        "secrets",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("sealed", sa.Text(), nullable=False),
        sa.Column("spaces", sa.JSON(), nullable=False),
        sa.Column("retired", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("secrets_pk")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "sign_ins",
        sa.Column("secret_hash", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("token_hash", sa.Text(), nullable=False),
        sa.Column("person", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("secret_hash", name=op.f("sign_ins_pk")),
    )
    op.create_table(
        "stream_marks",
        sa.Column("id", NUMBER, autoincrement=False, nullable=False),
        sa.Column("trigger", NUMBER, nullable=False),
        sa.Column("message", NUMBER, nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("stream_marks_pk")),
    )
    op.create_table(
        "tallies",
        sa.Column("day", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("usd", sa.Double(), nullable=False),
        sa.Column("tokens", NUMBER, nullable=False),
        sa.Column("unpriced_tokens", NUMBER, nullable=False),
        sa.Column("messages", NUMBER, nullable=False),
        sa.PrimaryKeyConstraint("day", "scope", name=op.f("tallies_pk")),
    )
    op.create_table(
        "sessions",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("nonce", sa.Text(), nullable=False),
        sa.Column("parent_id", NUMBER, nullable=True),
        sa.Column("model", sa.Text(), nullable=True),
        sa.Column("requester", sa.Text(), nullable=False),
        sa.Column("brief", sa.Text(), nullable=False),
        sa.Column("speculative", sa.Boolean(), nullable=False),
        sa.Column("began_speculative", sa.Boolean(), nullable=False),
        sa.Column("machine_id", sa.Text(), nullable=True),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("result", sa.Text(), nullable=True),
        sa.Column("following", sa.Boolean(), nullable=False),
        sa.Column("continues", sa.Boolean(), nullable=False),
        sa.Column("owed", sa.JSON(), nullable=False),
        sa.Column("question", sa.Text(), nullable=True),
        sa.Column("asked_at", sa.Double(), nullable=False),
        sa.Column("awaited_job_id", NUMBER, nullable=True),
        sa.Column("await_until", sa.Double(), nullable=False),
        sa.Column("remind_at", sa.Double(), nullable=True),
        sa.Column("reminded", sa.Boolean(), nullable=False),
        sa.Column("steps", NUMBER, nullable=False),
        sa.Column("strikes", NUMBER, nullable=False),
        sa.Column("rounds", NUMBER, nullable=False),
        sa.Column("acted_at", sa.Double(), nullable=False),
        sa.Column("judged_at", sa.Double(), nullable=False),
        sa.Column("allowances", NUMBER, nullable=False),
        sa.Column("warnings", NUMBER, nullable=False),
        sa.Column("workspace", sa.Text(), nullable=False),
        sa.Column("saved_job_id", NUMBER, nullable=True),
        sa.Column("told_offline", sa.Double(), nullable=True),
        sa.Column("applied", sa.Text(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("began_at", sa.Double(), nullable=False),
        sa.Column("ended_at", sa.Double(), nullable=True),
        sa.Column("space", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["machine_id"], ["machines.id"], name=op.f("sessions_machine_id_fk")),
        sa.ForeignKeyConstraint(["parent_id"], ["sessions.id"], name=op.f("sessions_parent_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("sessions_pk")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("sessions_ended_at_ix"), "sessions", ["ended_at"], unique=False)
    op.create_index(
        op.f("sessions_parent_id_ix"),
        "sessions",
        ["parent_id"],
        unique=False,
        sqlite_where=sa.text("parent_id IS NOT NULL"),
        postgresql_where=sa.text("parent_id IS NOT NULL"),
    )
    open_task = sa.text("ended_at IS NULL AND parent_id IS NULL")
    for columns in (["space", "id"], ["space", "requester", "id"]):
        name = op.f(f"sessions_{'_'.join(columns)}_ix")
        op.create_index(name, "sessions", columns, sqlite_where=open_task, postgresql_where=open_task)
    op.create_index(op.f("sessions_state_ended_at_ix"), "sessions", ["state", "ended_at"], unique=False)
    op.create_index(op.f("sessions_state_space_ix"), "sessions", ["state", "space"], unique=False)
    op.create_index(op.f("sessions_workspace_ended_at_ix"), "sessions", ["workspace", "ended_at"], unique=False)
    op.create_table(
        "steps",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("owner_id", sa.Text(), nullable=False),
        sa.Column("position", NUMBER, nullable=True),
        sa.Column("type", sa.Text(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("content", sa.Text(), nullable=False),
        sa.Column("data", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("space", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["owner_id"], ["owners.id"], name=op.f("steps_owner_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("steps_pk")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("steps_owner_id_id_ix"), "steps", ["owner_id", "id"], unique=False)
    op.create_index(op.f("steps_owner_id_position_ix"), "steps", ["owner_id", "position"], unique=False)
    op.create_table(
        "summaries",
        sa.Column("owner_id", sa.Text(), nullable=False),
        sa.Column("size", NUMBER, nullable=False),
        sa.Column("start", NUMBER, nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("space", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["owner_id"], ["owners.id"], name=op.f("summaries_owner_id_fk")),
        sa.PrimaryKeyConstraint("owner_id", "size", "start", name=op.f("summaries_pk")),
    )
    op.create_table(
        "files",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("session_id", NUMBER, nullable=True),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("size", NUMBER, nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.Column("space", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], name=op.f("files_session_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("files_pk")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "jobs",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("nonce", sa.Text(), nullable=False),
        sa.Column("session_id", NUMBER, nullable=False),
        sa.Column("machine_id", sa.Text(), nullable=True),
        sa.Column("errand", sa.Boolean(), nullable=False),
        sa.Column("errand_id", NUMBER, nullable=True),
        sa.Column("asked", sa.Boolean(), nullable=False),
        sa.Column("operation", sa.JSON(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("stopping", sa.Boolean(), nullable=False),
        sa.Column("announce", sa.Boolean(), nullable=False),
        sa.Column("exit_code", NUMBER, nullable=True),
        sa.Column("signal", NUMBER, nullable=True),
        sa.Column("output", sa.Text(), nullable=False),
        sa.Column("truncated", sa.Boolean(), nullable=False),
        sa.Column("files", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["errand_id"], ["jobs.id"], name=op.f("jobs_errand_id_fk")),
        sa.ForeignKeyConstraint(["machine_id"], ["machines.id"], name=op.f("jobs_machine_id_fk")),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], name=op.f("jobs_session_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("jobs_pk")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("jobs_session_id_state_ix"), "jobs", ["session_id", "state"], unique=False)
    op.create_index(op.f("jobs_state_machine_id_ix"), "jobs", ["state", "machine_id"], unique=False)
    op.create_table(
        "threads",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("room", sa.Text(), nullable=True),
        sa.Column("mode", sa.Text(), nullable=False),
        sa.Column("via", sa.Text(), nullable=True),
        sa.Column("address", sa.JSON(), nullable=False),
        sa.Column("drafts", sa.Boolean(), nullable=False),
        sa.Column("over", sa.Boolean(), nullable=False),
        sa.Column("session_id", NUMBER, nullable=True),
        sa.Column("space", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], name=op.f("threads_session_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("threads_pk")),
        sa.UniqueConstraint("space", "name", "source", name=op.f("threads_space_name_source_uq")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("threads_name_ix"), "threads", ["name"], unique=False)
    op.create_index(op.f("threads_space_room_ix"), "threads", ["space", "room"], unique=False)
    op.create_table(
        "usage",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("day", sa.Text(), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("person", sa.Text(), nullable=True),
        sa.Column("session_id", NUMBER, nullable=True),
        sa.Column("owner_id", sa.Text(), nullable=False),
        sa.Column("generation", NUMBER, nullable=False),
        sa.Column("settled", sa.Boolean(), nullable=False),
        sa.Column("priced", sa.Boolean(), nullable=False),
        sa.Column("usd", sa.Double(), nullable=False),
        sa.Column("tokens", NUMBER, nullable=False),
        sa.Column("cached_tokens", NUMBER, nullable=False),
        sa.Column("space", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], name=op.f("usage_session_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("usage_pk")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("usage_day_settled_ix"), "usage", ["day", "settled"], unique=False)
    op.create_table(
        "links",
        sa.Column("session_id", NUMBER, nullable=False),
        sa.Column("thread_id", NUMBER, nullable=False),
        sa.Column("asked", sa.Boolean(), nullable=False),
        sa.Column("attached", sa.Boolean(), nullable=False),
        sa.Column("pull", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], name=op.f("links_session_id_fk")),
        sa.ForeignKeyConstraint(["thread_id"], ["threads.id"], name=op.f("links_thread_id_fk")),
        sa.PrimaryKeyConstraint("session_id", "thread_id", name=op.f("links_pk")),
    )
    op.create_index(op.f("links_thread_id_ix"), "links", ["thread_id"], unique=False)
    op.create_table(
        "messages",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("key", sa.Text(), nullable=True),
        sa.Column("thread_id", NUMBER, nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("triggers", sa.JSON(), nullable=False),
        sa.Column("files", sa.JSON(), nullable=False),
        sa.Column("session_id", NUMBER, nullable=True),
        sa.Column("address", sa.JSON(), nullable=False),
        sa.Column("asks", sa.Text(), nullable=True),
        sa.Column("draft", sa.Text(), nullable=True),
        sa.Column("quotes_outsider", sa.Boolean(), nullable=False),
        sa.Column("parts_sent", NUMBER, nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("space", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], name=op.f("messages_session_id_fk")),
        sa.ForeignKeyConstraint(["thread_id"], ["threads.id"], name=op.f("messages_thread_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("messages_pk")),
        sa.UniqueConstraint("key", name=op.f("messages_key_uq")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("messages_state_ix"), "messages", ["state"], unique=False)
    op.create_index(op.f("messages_thread_id_state_ix"), "messages", ["thread_id", "state"], unique=False)
    op.create_table(
        "mind_files",
        sa.Column("path", sa.Text(), nullable=False),
        sa.Column("file_id", NUMBER, nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("executable", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["file_id"], ["files.id"], name=op.f("mind_files_file_id_fk")),
        sa.PrimaryKeyConstraint("path", name=op.f("mind_files_pk")),
    )
    op.create_table(
        "pulls",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("session_id", NUMBER, nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("repository", sa.Text(), nullable=False),
        sa.Column("branch", sa.Text(), nullable=False),
        sa.Column("base", sa.Text(), nullable=False),
        sa.Column("title", sa.Text(), nullable=False),
        sa.Column("body", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("bundle_id", NUMBER, nullable=True),
        sa.Column("head", sa.Text(), nullable=False),
        sa.Column("earlier_heads", sa.JSON(), nullable=False),
        sa.Column("number", NUMBER, nullable=True),
        sa.Column("url", sa.Text(), nullable=True),
        sa.Column("thread_id", NUMBER, nullable=True),
        sa.Column("space", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["bundle_id"], ["files.id"], name=op.f("pulls_bundle_id_fk")),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], name=op.f("pulls_session_id_fk")),
        sa.ForeignKeyConstraint(["thread_id"], ["threads.id"], name=op.f("pulls_thread_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("pulls_pk")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("pulls_session_id_ix"), "pulls", ["session_id"], unique=False)
    op.create_index(op.f("pulls_source_state_ix"), "pulls", ["source", "state"], unique=False)
    op.create_table(
        "schedules",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("thread_id", NUMBER, nullable=False),
        sa.Column("person", sa.Text(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("cron", sa.Text(), nullable=True),
        sa.Column("zone", sa.Text(), nullable=False),
        sa.Column("next_at", sa.Double(), nullable=True),
        sa.Column("space", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["thread_id"], ["threads.id"], name=op.f("schedules_thread_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("schedules_pk")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("schedules_next_at_ix"), "schedules", ["next_at"], unique=False)
    op.create_table(
        "stream",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("trajectory", sa.Text(), nullable=False),
        sa.Column("type", sa.Text(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("content", sa.Text(), nullable=False),
        sa.Column("fields", sa.JSON(), nullable=False),
        sa.Column("thread_id", NUMBER, nullable=True),
        sa.Column("thinker", sa.Text(), nullable=True),
        sa.Column("hops", NUMBER, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("space", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["thread_id"], ["threads.id"], name=op.f("stream_thread_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("stream_pk")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("stream_trajectory_id_ix"), "stream", ["trajectory", "id"], unique=False)
    op.create_index(op.f("stream_type_id_ix"), "stream", ["type", "id"], unique=False)
    op.create_table(
        "thinker_log",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("thinker", sa.Text(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("job_id", NUMBER, nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("space", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("thinker_log_job_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("thinker_log_pk")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("thinker_log_thinker_id_ix"), "thinker_log", ["thinker", "id"], unique=False)
    op.create_table(
        "thinkers",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("cursor", NUMBER, nullable=False),
        sa.Column("busy_through", NUMBER, nullable=False),
        sa.Column("stopped", sa.Boolean(), nullable=False),
        sa.Column("session_id", NUMBER, nullable=True),
        sa.Column("installed", sa.Text(), nullable=True),
        sa.Column("doing", sa.Text(), nullable=True),
        sa.Column("job_id", NUMBER, nullable=True),
        sa.Column("problem", sa.Text(), nullable=True),
        sa.Column("free_since", sa.Double(), nullable=False),
        sa.Column("hops", NUMBER, nullable=False),
        sa.Column("runs", NUMBER, nullable=False),
        sa.Column("failures", NUMBER, nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("thinkers_job_id_fk")),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], name=op.f("thinkers_session_id_fk")),
        sa.PrimaryKeyConstraint("name", name=op.f("thinkers_pk")),
    )
    op.create_table(
        "triggers",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=True),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("thread_id", NUMBER, nullable=False),
        sa.Column("sender", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=True),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("original", sa.Text(), nullable=True),
        sa.Column("addressed", sa.Boolean(), nullable=False),
        sa.Column("address", sa.JSON(), nullable=False),
        sa.Column("outcome", sa.Text(), nullable=True),
        sa.Column("files", sa.JSON(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=True),
        sa.Column("standing", sa.Text(), nullable=True),
        sa.Column("session_id", NUMBER, nullable=True),
        sa.Column("decided_in", NUMBER, nullable=True),
        sa.Column("corrected", sa.Boolean(), nullable=False),
        sa.Column("recalls", NUMBER, nullable=False),
        sa.Column("handed_back", sa.Boolean(), nullable=False),
        sa.Column("left_unread", sa.Boolean(), nullable=False),
        sa.Column("unnoted", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("space", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], name=op.f("triggers_session_id_fk")),
        sa.ForeignKeyConstraint(["thread_id"], ["threads.id"], name=op.f("triggers_thread_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("triggers_pk")),
        sa.UniqueConstraint("source", "key", name=op.f("triggers_source_key_uq")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("triggers_reason_id_ix"), "triggers", ["reason", "id"], unique=False)
    op.create_index(op.f("triggers_sender_created_at_ix"), "triggers", ["sender", "created_at"], unique=False)
    op.create_index(op.f("triggers_session_id_ix"), "triggers", ["session_id"], unique=False)
    op.create_index(op.f("triggers_state_id_ix"), "triggers", ["state", "id"], unique=False)
    op.create_index(op.f("triggers_state_space_ix"), "triggers", ["state", "space"], unique=False)
    op.create_index(op.f("triggers_thread_id_ix"), "triggers", ["thread_id"], unique=False)
    op.create_index(op.f("triggers_unnoted_space_ix"), "triggers", ["unnoted", "space"], unique=False)
    op.create_table(
        "aliases",
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("space", sa.Text(), nullable=False),
        sa.Column("ref", sa.Text(), nullable=False),
        sa.Column("thread_id", NUMBER, nullable=False),
        sa.Column("trigger_id", NUMBER, nullable=True),
        sa.ForeignKeyConstraint(["thread_id"], ["threads.id"], name=op.f("aliases_thread_id_fk")),
        sa.ForeignKeyConstraint(["trigger_id"], ["triggers.id"], name=op.f("aliases_trigger_id_fk")),
        sa.PrimaryKeyConstraint("source", "space", "ref", name=op.f("aliases_pk")),
    )
    op.create_table(
        "approvals",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("summary", sa.Text(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("target_space", sa.Text(), nullable=True),
        sa.Column("target_thread", sa.Text(), nullable=True),
        sa.Column("job_id", NUMBER, nullable=True),
        sa.Column("message_id", NUMBER, nullable=True),
        sa.Column("pull_id", NUMBER, nullable=True),
        sa.Column("proposal", sa.JSON(), nullable=False),
        sa.Column("approver", sa.Text(), nullable=False),
        sa.Column("thread_id", NUMBER, nullable=False),
        sa.Column("session_id", NUMBER, nullable=True),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.Column("space", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("approvals_job_id_fk")),
        sa.ForeignKeyConstraint(["message_id"], ["messages.id"], name=op.f("approvals_message_id_fk")),
        sa.ForeignKeyConstraint(["pull_id"], ["pulls.id"], name=op.f("approvals_pull_id_fk")),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], name=op.f("approvals_session_id_fk")),
        sa.ForeignKeyConstraint(["thread_id"], ["threads.id"], name=op.f("approvals_thread_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("approvals_pk")),
        sa.UniqueConstraint("job_id", name=op.f("approvals_job_id_uq")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("approvals_state_session_id_ix"), "approvals", ["state", "session_id"], unique=False)
    op.create_table(
        "inbox",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("session_id", NUMBER, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("line", sa.Text(), nullable=False),
        sa.Column("trigger_id", NUMBER, nullable=True),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.Column("unread", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], name=op.f("inbox_session_id_fk")),
        sa.ForeignKeyConstraint(["trigger_id"], ["triggers.id"], name=op.f("inbox_trigger_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("inbox_pk")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("inbox_session_id_unread_ix"), "inbox", ["session_id", "unread"], unique=False)
