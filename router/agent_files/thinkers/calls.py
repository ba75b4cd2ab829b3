"""Answers the commands that thinkers send through their machines. They see the team's space and no other."""

import asyncio
import base64
import logging
from collections.abc import Callable
from functools import partial

from sqlalchemy import delete
from sqlalchemy.exc import DBAPIError

from nightdesk.daemon.protocol.frames import MAX_CALL_BYTES, Call, Return, ref_in
from nightdesk.router.agent_files.thinkers import acts, llm, traj
from nightdesk.router.agent_files.thinkers.words import Arguments, WantsInputError, parse
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Receipt, Session, Thinker
from nightdesk.shared.domain.history import stream
from nightdesk.shared.model.models import Models
from nightdesk.shared.settings import roles
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import halt_state

log = logging.getLogger(__name__)

WANTS_INPUT = 99  # as client.sh has it
_RECEIPT_SECONDS = 7 * 86400
_LOOK_SECONDS = 0.5

Command = Callable[[Tx, Thinker, Arguments], str]

_READS: dict[str, Command] = {
    "traj tail": traj.tail,
    "traj cat": traj.cat,
    "traj last": traj.last,
    "traj show": traj.show,
    "traj search": traj.search,
    "traj count": traj.count,
    "traj exists": traj.exists,
    "mem search": acts.search,
    "mem list": acts.listed,
    "mem show": acts.show,
}


class Calls:
    def __init__(self, store: Store, settings: Settings, chains: roles.Chains) -> None:
        self._store = store.seen_by(spaces.Audience.of_prompts(spaces.TEAM))
        self._caps, self._chains = settings.budget, chains
        self._models, self._loaded = Models({}), asyncio.Event()
        self._writes: dict[str, Command] = {
            "traj append": traj.append,
            "chat reply": partial(acts.reply, settings.budget),
            "mem add": acts.remember,
            "mem forget": acts.forget,
            "shellm": acts.start_worker,
        }

    def use(self, models: Models) -> None:
        self._models = models
        self._loaded.set()

    async def answer(self, machine: str, call: Call) -> Return:
        """Run a thinker's command and return its output. A repeat changes nothing, except that `llm` is asked again."""
        prefix = ""
        try:
            if len(request := base64.b64decode(call.request)) > MAX_CALL_BYTES:
                raise UserError(f"a command and its input are limited to {MAX_CALL_BYTES // 2**20} MiB")
            words = parse(request)
            prefix = f"{words.command}: "
            status, output, error = await self._run(machine, call, words)
        except WantsInputError:
            status, output, error = WANTS_INPUT, "", ""
        except UserError as refusal:
            status, output, error = 1, "", str(refusal)
        except DBAPIError:  # the machine's connection is dropped, and the call comes again
            raise
        except Exception:
            log.exception("A thinker's command failed")
            status, output, error = 1, "", "the service failed; its log has the cause"
        return Return(call.session, call.call, status, output and f"{output}\n", error and f"{prefix}{error}\n")

    async def _run(self, machine: str, call: Call, words: Arguments) -> tuple[int, str, str]:
        store = self._store
        if words.command in _READS:
            if await store.read(stream.is_behind):
                await store.write(stream.catch_up)
            return 0, await store.read(lambda tx: _READS[words.command](tx, _caller(tx, machine, call), words)), ""
        if words.command in ("llm", "shellm") and not self._chains:
            raise UserError(roles.NO_MODEL)
        if words.command == "llm":
            (prompt, warning), said = llm.prompt_of(words, self._chains), llm.messages_of(words)
            await self._loaded.wait()
            thinker = await store.read(_caller, machine, call)
            return 0, await llm.ask(store, self._models, self._caps, thinker.name, prompt, said), warning
        output = await store.write(_once, machine, call, self._writes[words.command], words)
        return await self._outcome(output) if words.command == "shellm" else (0, output, "")

    async def _outcome(self, ref: str) -> tuple[int, str, str]:
        while True:
            session = await self._store.read(lambda tx: tx.get_one(Session, Session.number_of(ref)))
            if session.result is not None:
                done = session.state == "done" or session.following
                return (0, session.result, "") if done else (1, session.result, f"{ref} ended as {session.state}")
            await asyncio.sleep(_LOOK_SECONDS)


def _caller(tx: Tx, machine: str, call: Call) -> Thinker:
    with tx.everywhere():
        thinker = tx.first(Thinker, session_id=Session.number_of(ref_in(call.session)) or 0)
        session = thinker.session if thinker else None
    if not (thinker and session and (session.wire_id, session.machine_id) == (call.session, machine)):
        raise UserError("this is no thinker's sandbox")
    if halt_state.current(tx) or not (thinker.doing == "stop" or (thinker.installed and not thinker.stopped)):
        raise UserError("this thinker is off")
    return thinker


def _once(tx: Tx, machine: str, call: Call, command: Command, words: Arguments) -> str:
    thinker, key = _caller(tx, machine, call), f"{call.session}/{call.call}"
    if (receipt := tx.get(Receipt, key)) is None:
        tx.execute(delete(Receipt).where(Receipt.created_at < tx.now - _RECEIPT_SECONDS))
        tx.add(receipt := Receipt(key=key, output=command(tx, thinker, words), created_at=tx.now))
    return receipt.output
