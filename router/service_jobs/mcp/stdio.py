"""A connection to a stdio server in the session's own sandbox. Its bytes travel as jobs, so any router will do.

The server is itself a job, on two FIFOs, and lasts from call to call. During a call it counts as one of the service
job's steps, so whatever cuts the call short (a stop, a time-out, junk, a crash) also ends the server.
"""

import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp import ClientSession, types
from mcp.shared.exceptions import MCPError
from mcp.shared.message import SessionMessage
from pydantic import ValidationError

from nightdesk.daemon.protocol.frames import MAX_OUTPUT_CHARS
from nightdesk.router.service_jobs.base import SPOOL, start_step
from nightdesk.router.service_jobs.mcp.http import Connection
from nightdesk.router.service_jobs.mcp.outcome import MAX_BYTES, TOO_LARGE, ServerError
from nightdesk.shared.base.text import clip, headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.operations import Command, Fetch, Mcp, Operation
from nightdesk.shared.db.schema import File, Job, Owner
from nightdesk.shared.domain.work import jobs
from nightdesk.shared.settings.mcp import McpServer
from nightdesk.shared.turns import owners
from nightdesk.shared.turns.runner import Turn

_MOST_JOBS = 100  # of one call
_IDS_PER_CALL = 100
_LOOK_SECONDS = 5  # in case a wake-up was lost
_CLOSED, _LONG, _TOO_LONG = 3, 4, 5

# The jobs start at nearly the same time, so whichever is first makes the FIFOs.
_PREPARE = 'd={folder}; mkdir -p "$d" && mkfifo "$d/in" "$d/out" 2>/dev/null\n'
_SERVE = 'exec <>"$d/in" 1<>"$d/out"; unset d\n'
# Reads whole lines until one may be an answer or a request. Banners and notifications alone cost no job.
_READ = f"""exec <"$d/out"; : >"$d/got"; size=0
until [ $(tail -c 1 "$d/got" | wc -l) = 1 ] && grep -q '"id"' "$d/got"; do
    dd bs=65536 count=1 >>"$d/got" 2>/dev/null
    before=$size size=$(($(wc -c <"$d/got")))
    [ $size != $before ] || exit {_CLOSED}
    [ $size -le {MAX_BYTES} ] || exit {_TOO_LONG}
done
[ $size -le {MAX_OUTPUT_CHARS - 1000} ] || exit {_LONG}
cat "$d/got"
"""


@asynccontextmanager
async def connect(turn: Turn, job: Job, server: McpServer) -> AsyncIterator[Connection]:
    process = await turn.write(_find_or_start, server)
    pipes = _Pipes(turn, process, job.id * _IDS_PER_CALL)
    to_client, from_server = anyio.create_memory_object_stream[SessionMessage | Exception]()
    to_server, from_client = anyio.create_memory_object_stream[SessionMessage]()
    async with to_client, from_server, to_server, from_client, anyio.create_task_group() as tasks:
        tasks.start_soon(pipes.collect, from_client)
        tasks.start_soon(pipes.carry, to_client)
        async with ClientSession(from_server, to_server, validate_tool_results=False) as session:
            greeting = await _greet(session, Command.of(process).greeting)
            yield session, session.call_tool
        tasks.cancel_scope.cancel()
    await turn.write(_keep, process.id, greeting)


async def _greet(session: ClientSession, saved: dict[str, str] | None) -> dict[str, str]:
    """Do the handshake, or reuse the `saved` one. `initialize` goes first: `discover` can kill older servers."""
    if saved:
        kind = types.InitializeResult if saved["by"] == "initialize" else types.DiscoverResult
        session.adopt(kind.model_validate_json(saved["result"]))
        return saved
    try:
        return {"by": "initialize", "result": (await session.initialize()).model_dump_json(by_alias=True)}
    except MCPError as error:
        if error.code not in (types.UNSUPPORTED_PROTOCOL_VERSION, types.METHOD_NOT_FOUND):
            raise
    return {"by": "discover", "result": (await session.discover()).model_dump_json(by_alias=True)}


def _find_or_start(tx: Tx, owner: Owner, server: McpServer) -> Job:
    service_job = owners.SERVICE_JOB.subject(tx, owner)
    name, session = Mcp.of(service_job).server, service_job.session
    for step in jobs.steps_of(tx, service_job):  # of an interrupted turn
        if step.state == "open":
            jobs.stop(tx, step)
    # Speculation has no secrets, so its server is replaced once someone asks for the work.
    started_as = [server.command, session.speculative]
    running = tx.rows(Job, session_id=session.id, state="open", stopping=False)
    for process in [job for job in running if getattr(job.operation, "serves", None) == name]:
        if Command.of(process).started_as == started_as and not _is_released(tx, process):
            process.step_of = service_job.id
            return process
        jobs.stop(tx, process)
    folder = f"{SPOOL}/mcp/{owner.id}-{owner.generation}"
    command = f"{_PREPARE.format(folder=folder)}{_SERVE}{server.command}"
    return start_step(tx, owner, Command(command=command, serves=name).changed(**{"as": started_as}, folder=folder))


def _is_released(tx: Tx, process: Job) -> bool:
    """Return whether the server's sandbox has been told to end, and has not yet confirmed it."""
    later = tx.rows(Job, session_id=process.session_id, state="open", after=process.id)
    return any(job.operation.type == "release" for job in later)


def _keep(tx: Tx, _: Owner, number: int, greeting: dict[str, str]) -> None:
    process = tx.get_one(Job, number)
    process.step_of, process.operation = None, process.operation.changed(greeting=greeting)


def _look(tx: Tx, _: Owner, *watched: Job | None) -> list[Job | None]:
    """Return each watched job if it has ended, and None in its place if it has not."""
    found = [job and tx.get_one(Job, job.id) for job in watched]
    return [job if job and job.state != "open" else None for job in found]


def _take_file(tx: Tx, _: Owner, number: int) -> str:
    file = tx.get_one(File, number)
    content = file.content
    tx.delete(file)
    return content.decode(errors="replace")


class _Pipes:
    """Carries messages to and from the server, with at most one job writing and one reading at a time.

    Request ids are shifted, since the server outlives the client.
    """

    def __init__(self, turn: Turn, process: Job, shift: int) -> None:
        self._turn, self._process, self._shift = turn, process, shift
        self._lines: list[str] = []
        self._awaited: int | None = None
        self._jobs = 0

    async def collect(self, from_client: ObjectReceiveStream[SessionMessage]) -> None:
        async for each in from_client:
            message = each.message
            if isinstance(message, types.JSONRPCRequest):
                self._awaited = int(message.id) + self._shift
                message = message.model_copy(update={"id": self._awaited})
            self._lines.append(message.model_dump_json(by_alias=True, exclude_unset=True))
            self._turn.wakeup.set()

    async def carry(self, to_client: ObjectSendStream[SessionMessage | Exception]) -> None:
        writing: Job | None = None
        reading: Job | None = None
        while True:
            await self._turn.wakeup.next(_LOOK_SECONDS)
            ended, written, read = await self._turn.write(_look, self._process, writing, reading)
            if read and read.exit_code == _LONG and not ended:
                reading = await self._start(Fetch(paths=[f"{Command.of(self._process).folder}/got"]))
            elif read and read.exit_code != _CLOSED and (read.succeeded or not ended):
                reading = None
                for message in self._parse(await self._text(read)):
                    await to_client.send(SessionMessage(message))
                if ended:
                    self._turn.wakeup.set()
                    continue
            # A server that is gone leaves its reader waiting, if that came too late to hear it go.
            if ended and self._awaited is not None:
                status = ended.state if ended.exit_code is None else f"exit code {ended.exit_code}"
                raise ServerError(f"the server ended ({status}). {clip(ended.output.strip(), 1500)}".strip())
            if written and not written.succeeded and written.signal is None:
                raise ServerError(f"the server could not be written to. {written.output}".strip())
            if written:
                writing = None
            if self._lines and not writing:
                lines, self._lines = self._lines, []
                writing = await self._shell(f"printf '%s\\n' {shlex.join(lines)} >\"$d/in\"")
            if self._awaited is not None and not reading:
                reading = await self._shell(_READ)

    async def _shell(self, script: str) -> Job:
        command = _PREPARE.format(folder=Command.of(self._process).folder) + script
        return await self._start(Command(command=command))

    async def _start(self, operation: Operation) -> Job:
        self._jobs += 1
        if self._jobs > _MOST_JOBS:
            raise ServerError("the server kept talking without answering.")
        return await self._turn.write(start_step, operation)

    async def _text(self, read: Job) -> str:
        if read.exit_code == _TOO_LONG:
            raise ServerError(f"{TOO_LARGE}.")
        if not read.succeeded:
            raise ServerError(f"the server's answer could not be brought back ({read.state}). {read.output}".strip())
        return await self._turn.write(_take_file, read.files[0]) if read.files else read.output

    def _parse(self, text: str) -> list[types.JSONRPCMessage]:
        """Return the awaited answer and the server's own requests. Many servers print other things too."""
        messages: list[types.JSONRPCMessage] = []
        for line in text.split("\n"):
            if '"jsonrpc"' not in line or '"id"' not in line or not line.lstrip().startswith("{"):
                continue
            try:
                message = types.jsonrpc_message_adapter.validate_json(line, by_name=False)
            except ValidationError:
                raise ServerError(f"the server sent something that is not MCP: {headline(line[:400], 200)}") from None
            if isinstance(message, types.JSONRPCRequest):
                messages.append(message)
            elif not isinstance(message, types.JSONRPCNotification) and self._awaited and message.id == self._awaited:
                messages.append(message.model_copy(update={"id": self._awaited - self._shift}))
                self._awaited = None
            if len(messages) > _MOST_JOBS:
                raise ServerError("the server kept talking without answering.")
        return messages
