"""The floor of storing a trigger: a bare FastAPI route that commits one row. It runs as a process of its own."""

import os
import threading
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from fastapi import FastAPI

from nightdesk.bench.overhead.floor import serve
from nightdesk.shared.db.database import create_engine


def add_route(app: FastAPI, data: Path) -> None:
    engine = create_engine(os.environ.get("NIGHTDESK_DATABASE_URL", data / "floor.db"), 15)
    rows = sa.Table("floor_rows", sa.MetaData(), sa.Column("thread", sa.Text), sa.Column("text", sa.Text))
    rows.create(engine, checkfirst=True)
    # Writers that met at SQLite's own lock would sleep, which would make the floor easy to match.
    writers = threading.Semaphore(1 if engine.dialect.name == "sqlite" else 100)

    @app.post("/v1/triggers", status_code=202)
    def row(body: dict[str, Any]) -> None:
        with writers, engine.begin() as connection:
            connection.execute(rows.insert(), {"thread": body["thread"], "text": body["text"]})


if __name__ == "__main__":
    serve(add_route)
