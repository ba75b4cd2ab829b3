"""Run by Alembic, on the connection that `store.migrate` hands it."""

from alembic import context

from nightdesk.shared.db.schema import Base

context.configure(
    connection=context.config.attributes["connection"], target_metadata=Base.metadata, render_as_batch=True
)
with context.begin_transaction():
    context.run_migrations()
