"""Finds what runs on a machine without the store's knowledge, as it does after an older backup is restored."""

from sqlalchemy import select

from nightdesk.daemon.protocol.frames import Hello, Id, Strays, ref_in
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Session
from nightdesk.shared.domain.history import retention
from nightdesk.shared.turns import halt_state


def find(tx: Tx, name: str, hello: Hello) -> Strays | None:
    """Return the jobs and sandboxes that nothing else would ever end, or None if there are none."""
    stop: list[Id] = []
    release: list[Id] = []
    halted = halt_state.current(tx) is not None
    for wire_id, reported in hello.sessions.items():
        session = tx.find(Session, ref_in(wire_id))
        if session is None or session.wire_id != wire_id:
            stop += reported
            release.append(wire_id)
            continue
        rows = tx.execute(
            select(Job.id, Job.nonce, Job.state).where(Job.session_id == session.id, ~Job.by_service)
        ).all()
        known = {f"{Job.ref_of(row.id)}-{row.nonce}" for row in rows}
        stop += [job for job in reported if job not in known and not _is_forgotten(tx, job)]
        # With a job open, the sandbox is in use, and its release is queued or is yet to be decided.
        expected = session.ended_at is None and session.machine_id == name and session.workspace == "present"
        if (halted or not expected) and all(row.state != "open" for row in rows):
            release.append(wire_id)
    return Strays(stop, release) if stop or release else None


def _is_forgotten(tx: Tx, wire_id: str) -> bool:
    """Return whether the job is so old that retention may have deleted it. A thinker's sandbox lives that long."""
    number = Job.number_of(ref_in(wire_id))
    return number is not None and number <= retention.state(tx).jobs
