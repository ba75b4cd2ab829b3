"""The full-text index. Its terms arrive already cut (see `base.terms`), so neither database parses any text."""

from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    if op.get_bind().dialect.name == "sqlite":
        op.execute("CREATE VIRTUAL TABLE passage_terms USING fts5(terms, content='', detail=none, tokenize=ascii)")
    else:
        op.execute("CREATE TABLE passage_terms (id bigint PRIMARY KEY, terms tsvector NOT NULL)")
        op.execute("CREATE INDEX passage_terms_ix ON passage_terms USING gin (terms)")
