"""A thinker's state machine. Each move is made in a transaction that has just chosen it, so any router may."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from sqlalchemy import delete, select

from nightdesk.daemon.protocol.frames import REFUSED
from nightdesk.router.agent_files.thinkers import folder as folders
from nightdesk.router.agent_files.thinkers import scripts, waking
from nightdesk.router.agent_files.thinkers.folder import Folder
from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import headline
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, File, Job, Machine, Session, StreamStep, Thinker, ThinkerLog
from nightdesk.shared.domain.history import stream
from nightdesk.shared.domain.team import placement
from nightdesk.shared.domain.work import files, jobs, sessions
from nightdesk.shared.settings.main import Thinkers
from nightdesk.shared.turns import halt_state

START_SECONDS = 10  # steps wait this long for `start`, which may then run on beside them
STOP_SECONDS = 30
RETRY_SECONDS = 30
OWN_STEP_SECONDS = 1  # the pause before a thinker gets a step of its own

Move = tuple[float, Callable[[], object]]  # when it is due, and what it does
Doing = Literal["install", "start", "step", "idle", "stop"]


def seconds_left(tx: Tx, settings: Thinkers) -> float | None:
    """Return the seconds until `advance` has something to do, or None if there is no thinker."""
    found, known = folders.load(tx), tx.rows(Thinker)
    if not (found or known):
        return None
    if _new(tx, found) or (known and stream.is_behind(tx)):
        return 0
    moves = [_next(tx, thinker, found.get(thinker.name), settings) for thinker in known]
    return min((move[0] - tx.now for move in moves if move), default=float("inf"))


def advance(tx: Tx, settings: Thinkers) -> None:
    found = folders.load(tx)
    stream.catch_up(tx)
    for name in _new(tx, found):
        enrol(tx, name)
    for thinker in tx.scalars(select(Thinker).order_by(Thinker.name)).all():
        for _ in range(2):  # a run's end, and the next one's start
            move = _next(tx, thinker, found.get(thinker.name), settings) if thinker in tx else None
            if move and move[0] <= tx.now:
                move[1]()
                tx.flush()


def enrol(tx: Tx, name: str) -> Thinker:
    """Add a thinker, which sees only the steps from now on."""
    stream.catch_up(tx)
    return tx.insert(Thinker(name=name, cursor=stream.last_id(tx)))


def is_off(tx: Tx, thinker: Thinker, folder: Folder | None) -> bool:
    return thinker.stopped or folder is None or folder.has("disabled") or halt_state.current(tx) is not None


def machine_of(tx: Tx, thinker: Thinker) -> Machine | None:
    """Return the machine on which the thinker runs, or will run."""
    machine = thinker.session.machine if thinker.session else None
    return machine if machine and not machine.revoked else placement.least_loaded(tx)


def note(tx: Tx, thinker: Thinker, text: str, job: Job | None = None) -> None:
    tx.add(ThinkerLog(space=spaces.TEAM, thinker=thinker.name, text=text, job=job, created_at=tx.now))


def _new(tx: Tx, found: dict[str, Folder]) -> list[str]:
    ready = {name for name, folder in found.items() if not (folder.problem or folder.has("disabled"))}
    return sorted(ready - set(tx.scalars(select(Thinker.name))))


def _next(tx: Tx, thinker: Thinker, folder: Folder | None, settings: Thinkers) -> Move | None:
    off = is_off(tx, thinker, folder)
    if thinker.job:
        return _while_busy(tx, thinker, thinker.job, off=off)
    machine = machine_of(tx, thinker)
    version = f"{machine.journal} {folder.version}" if machine and folder else None
    if thinker.installed and (off or thinker.installed != version):
        return 0, partial(_shut_down, tx, thinker)
    if folder is None:
        return 0, partial(_remove, tx, thinker)
    if off or folder.problem or not (machine and machine.online(tx.now) and machine.sandbox):
        return None
    if not thinker.installed:
        due = thinker.free_since + RETRY_SECONDS if thinker.problem else 0
        return due, partial(_install, tx, thinker, folder, machine, version)
    if step := waking.next_step(tx, thinker, folder):
        due = thinker.free_since + OWN_STEP_SECONDS if step.thinker == thinker.name else 0
        return due, partial(_give, tx, thinker, step, settings)
    if quiet := min(filter(None, (each.quiet_seconds for each in folder.subscriptions)), default=None):
        return thinker.free_since + quiet, partial(_nudge, tx, thinker, settings)
    return None


def _while_busy(tx: Tx, thinker: Thinker, job: Job, *, off: bool) -> Move | None:
    if job.state != "open":
        return 0, partial(_collect, tx, thinker, job)
    if off and not job.stopping and (thinker.doing != "stop" or halt_state.current(tx)):
        return 0, partial(jobs.stop, tx, job)
    if thinker.doing == "start" and not job.stopping:
        return job.created_at + START_SECONDS, partial(_free, tx, thinker)
    return None


def _install(tx: Tx, thinker: Thinker, folder: Folder, machine: Machine, version: str | None) -> None:
    if thinker.session is None or thinker.session.machine is not machine:
        # This session only holds the sandbox. It is never live, takes no turns and has no secrets.
        about = sessions.THINKER + thinker.name, f"The sandbox of the thinker {thinker.name}"
        thinker.session = sessions.create(
            tx, spaces.THINKERS, *about, speculative=True, state="stopped", machine=machine
        )
    file = files.store(tx, spaces.THINKERS, "thinker.tar", scripts.archive(tx, folder), thinker.session.id)
    jobs.create(tx, thinker.session, operations.Put(path=scripts.ARCHIVE, file=file.id))
    _begin(tx, thinker, "install", scripts.install(thinker.name), None, "loaded its files")
    thinker.installed = version


def _give(tx: Tx, thinker: Thinker, step: StreamStep, settings: Thinkers) -> None:
    thinker.cursor = step.id
    hops = step.hops + (step.thinker not in (None, thinker.name))
    if hops > settings.max_hops:
        why = f"thinkers have woken each other {settings.max_hops} times in a row, which is thinkers.max_hops"
        note(tx, thinker, f"passed over {step.ref} from {step.thinker}: {why}")
        return
    thinker.hops = hops
    script = scripts.run(thinker.name, "step", stream.view(step))
    _begin(tx, thinker, "step", script, settings.step_seconds, f"step {step.ref} ({step.type})")


def _nudge(tx: Tx, thinker: Thinker, settings: Thinkers) -> None:
    thinker.hops = 0
    step = {"type": "idle", "step_id": f"idle-{thinker.runs}", "ts": stream.timestamp(tx.now), "source": "watchdog"}
    script = scripts.run(thinker.name, "step", step | {"content": "Nothing has happened for a while."})
    _begin(tx, thinker, "idle", script, settings.step_seconds, "step (idle)")


def _shut_down(tx: Tx, thinker: Thinker) -> None:
    thinker.installed = None
    machine = thinker.session.machine if thinker.session else None
    if machine and not machine.revoked and not halt_state.current(tx):
        _begin(tx, thinker, "stop", scripts.run(thinker.name, "stop"), STOP_SECONDS, "turned off")
    else:
        note(tx, thinker, "ended without its `stop`, as all work was halted or its machine revoked")
        _release(tx, thinker)


def _release(tx: Tx, thinker: Thinker) -> None:
    """End whatever the thinker left running, and the Workers that it was waiting for."""
    if thinker.session:
        jobs.release(tx, thinker.session)
    for session in tx.rows(Session, state=LIVE, requester=sessions.THINKER + thinker.name, parent_id=None):
        if session.silent:
            sessions.stop(tx, session, "the end of its thinker")


def _remove(tx: Tx, thinker: Thinker) -> None:
    if thinker.session:
        thinker.session.ended_at = tx.now  # so that its workspace is cleaned up in time
    tx.delete(thinker)


def _begin(tx: Tx, thinker: Thinker, doing: Doing, script: str, seconds: float | None, title: str) -> None:
    operation = operations.Command(command=script, timeout_seconds=seconds)
    assert thinker.session is not None
    thinker.doing, thinker.job = doing, jobs.create(tx, thinker.session, operation)
    note(tx, thinker, title, thinker.job)


def _collect(tx: Tx, thinker: Thinker, job: Job) -> None:
    done = thinker.doing
    _free(tx, thinker)
    if done == "install":
        tx.execute(delete(File).where(File.session_id == job.session_id, File.name == "thinker.tar"))
    if done == "stop":
        _release(tx, thinker)
    elif job.exit_code == REFUSED or (done == "install" and not job.succeeded):
        if done == "step":  # it never began, so its step is still due
            thinker.cursor -= 1
        thinker.installed = None
        thinker.problem = None if job.stopping else f"its sandbox failed: {headline(job.output, 300)}"
        _release(tx, thinker)
    elif done == "install":
        thinker.problem = None
        if not halt_state.current(tx):
            _begin(tx, thinker, "start", scripts.run(thinker.name, "start"), None, "turned on")
    elif done != "start":
        thinker.runs += 1
        thinker.failures += not job.succeeded
        if job.state == "unknown":  # the sandbox was lost, and with it whatever `start` began
            thinker.installed = None


def _free(tx: Tx, thinker: Thinker) -> None:
    thinker.doing = thinker.job = None
    thinker.free_since, thinker.busy_through = tx.now, stream.last_id(tx)
