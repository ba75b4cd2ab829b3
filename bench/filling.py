"""Fills a store directly, as months of work would."""

import random
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sqlalchemy import func, insert, select

from nightdesk.shared.base.text import json_line, new_event
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx, create_engine
from nightdesk.shared.db.migrate import migrate
from nightdesk.shared.db.schema import IndexMark, Job, Link, Machine, Message, Owner, Session, Step, Thread, Trigger
from nightdesk.shared.db.tx import begin
from nightdesk.shared.domain.work import files
from nightdesk.shared.model.replies import Call, Reply

_WORDS = ("the", "export", "build", "fails", "invoice", "deploy", "since", "test", "review", "please", "date", "fix")
_DAYS = 90
_FATES = [("dropped", "not_mentioned")] * 6 + [("ignored", "overheard")] * 2 + [("forwarded", None)]


@contextmanager
def opened(file: Path) -> Iterator[Tx]:
    engine = create_engine(file, 15)
    migrate(engine)
    with engine.connect() as connection, Tx(connection, begin(connection, write=True)) as tx:
        yield tx
        tx.flush()
        connection.commit()
    engine.dispose()


def words(chance: random.Random, count: int) -> str:
    return " ".join(chance.choices(_WORDS, k=count))


def add_trajectory(tx: Tx, name: str, count: int, chance: random.Random) -> Owner:
    """Add a brief, and then commands and their results in turn. `count` is odd, so that the last has its result."""
    owner = tx.merge(Owner(id=name, queue="worker", space="team", shown_steps=count))
    tx.flush()

    def step(position: int) -> dict[str, Any]:
        if position == 0:
            return {"type": "events", "content": json_line(new_event("brief", text=words(chance, 30))), "data": {}}
        if position % 2 == 0:
            return {"type": "result", "content": words(chance, 80), "data": {}}
        data = asdict(Reply("", [Call(f"c{position}", "bash", json_line({"command": words(chance, 8)}))], "m"))
        return {"type": "reply", "content": data.pop("text"), "data": data}

    same = {"owner_id": name, "space": "team", "source": "worker", "created_at": tx.now}
    tx.execute(insert(Step), [same | step(position) | {"position": position} for position in range(count)])
    return owner


def add_work(tx: Tx, sessions: int, triggers: int, chance: random.Random, parked: int = 20) -> None:
    """Add sessions, each with a thread, a request and an answer. The other triggers are talk.

    The last sessions are parked, by turns for an answer and for a review.
    """
    start, rows = time.time() - _DAYS * 86400, defaultdict[type, list[dict[str, Any]]](list)
    for number in range(1, sessions + 1):
        at, live = start + _DAYS * 86400 * number / sessions - 600, number > max(1, sessions - parked)
        here = {"space": "team", "created_at": at}
        session = {"id": number, "requester": f"member-{number % 20}", "brief": words(chance, 15), "began_at": at}
        session |= {"speculative": False, "began_speculative": False, "judged_at": at, "reminded": True}
        session |= {
            "following": live and number % 2 == 0,
            "question": words(chance, 10) if live and number % 2 else None,
        }
        session |= {"state": "waiting" if live else "failed" if number % 25 == 0 else "done"}
        session |= {"result": None if live else words(chance, 40), "ended_at": None if live else at + 300}
        rows[Session].append(here | session)
        rows[Owner].append({"id": Session.ref_of(number), "queue": "worker", "space": "team"})
        thread = {"id": number, "space": "team", "source": "api", "name": f"thread-{number}", "session_id": number}
        rows[Thread].append(thread)
        rows[Link].append({"session_id": number, "thread_id": number, "asked": True})
        here |= {"thread_id": number, "session_id": number}
        for index in range(triggers // sessions):
            state, reason = chance.choice(_FATES) if index else ("dispatched", None)
            trigger = {"source": "api", "kind": "message", "sender": session["requester"], "role": "member"}
            trigger |= {"text": words(chance, 15), "addressed": not index, "state": state, "reason": reason}
            rows[Trigger].append(here | trigger | ({"session_id": None} if reason else {}))
        answer = {"text": words(chance, 40), "triggers": [], "files": [], "state": "sent", "in_chat": True}
        rows[Message].append(here | answer)
    for table, values in rows.items():
        tx.execute(insert(table).execution_options(render_nulls=True), values)


def add_diff(tx: Tx, number: int, lines: int, chance: random.Random) -> None:
    """Give a session a current diff, of files with 100 lines each."""
    patch = ""
    for index in range(lines // 100):
        patch += f"diff --git a/src/{index}.py b/src/{index}.py\n--- a/src/{index}.py\n+++ b/src/{index}.py\n"
        patch += "@@ -1,75 +1,75 @@\n" + "".join(f"{sign}{words(chance, 8)}\n" for sign in " -+ " * 25)
    session, last = tx.get_one(Session, number), tx.first(Step, owner_id=Session.ref_of(number), newest=True)
    session.machine, session.workspace = tx.get(Machine, "away") or tx.insert(Machine(id="away")), "present"
    job = Job(session=session, space="team", state="exited", exit_code=0, output="0" * 40, created_at=tx.now)
    job.operation = operations.Diff(seen=[last.id if last else 0])
    job.files = [files.store(tx, "team", "changes.patch", patch.encode(), number).id]
    session.diff_job_id = tx.insert(job).id


def skip_indexing(tx: Tx) -> None:
    """Mark every row as indexed, or a service would spend its first hour adding them to its search index."""
    for table in (Trigger, Message, Step):
        tx.add(IndexMark(name=table.__tablename__, last=tx.scalar(select(func.max(table.id)))))
