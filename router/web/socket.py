"""The WebSocket that machines dial."""

import asyncio
import logging
import re
from contextlib import suppress
from functools import partial

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from fastapi.websockets import WebSocketState
from sqlalchemy.exc import DBAPIError

from nightdesk.daemon.protocol import frames
from nightdesk.router.machines import connections, pairing, registry, strays
from nightdesk.router.machines.host_questions import HostQuestions
from nightdesk.router.machines.registry import RefusalError
from nightdesk.router.web.deps import Service, bearer, has_token
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import clean, headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.outage import OutageError
from nightdesk.shared.db.schema import Machine
from nightdesk.shared.domain.history import retention
from nightdesk.shared.domain.work import jobs

log = logging.getLogger(__name__)

_HELLO_SECONDS = 10
_RESULTS_AT_ONCE = 32
_UPDATE = f"download it again from {frames.ZIPAPP_PATH} on the service, or install the service's version"

routes = APIRouter()


@routes.websocket(frames.SOCKET_PATH)
async def machine_socket(socket: WebSocket) -> None:
    service: Service = socket.app.state.service
    try:
        await _serve(socket, service)
    except* (frames.ProtocolError, RefusalError) as errors:
        error = errors.exceptions[0]
        log.warning("Refused a machine: %s", error)
        with suppress(WebSocketDisconnect, RuntimeError):
            how = (error.revoked, error.retry) if isinstance(error, RefusalError) else ()
            await _send(socket, frames.Refused(str(error), *how))
    except* UserError as errors:
        log.error("Dropped a machine's connection: %s", errors.exceptions[0])
    except* OutageError:
        pass  # the store has logged it, and the machine dials again
    except* DBAPIError as errors:
        log.warning("Dropped a machine's connection, as the database failed: %s", errors.exceptions[0])
    except* (WebSocketDisconnect, TimeoutError):
        pass
    with suppress(WebSocketDisconnect, RuntimeError):  # it may be closed already
        await socket.close()


async def _serve(socket: WebSocket, service: Service) -> None:
    store, lease_seconds = service.store, service.settings.watchdog.lease_seconds
    await socket.accept()  # a refusal is a frame, so that it can give its reason through any proxy
    personal = None
    if not has_token(socket, service.pool_token):
        personal = await store.write(pairing.identify, bearer(socket), socket.headers.get(frames.CODE_HEADER))
    hello = await _hello(socket)
    name, connection = await store.write(registry.connect, hello, personal, lease_seconds)
    try:
        await _send(socket, frames.Welcome(name, await store.read(retention.results_days, service.settings)))
        if hello.sessions and (found := await store.read(strays.find, name, hello)):
            await _send(socket, found)
        sent: registry.Sent = {}
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_send_jobs(socket, service, name, connection, sent, looked := asyncio.Event()))
            await looked.wait()  # so that `sent` has each job that a result may be for
            tasks.create_task(_take_results(socket, service, name, sent, tasks))
            while True:
                await asyncio.sleep(lease_seconds / 3)
                await store.write(registry.keep_online, name, connection, lease_seconds)
    finally:
        await store.write(registry.keep_online, name, connection, 0)


async def _hello(socket: WebSocket) -> frames.Hello:
    try:
        async with asyncio.timeout(_HELLO_SECONDS):
            hello = await _receive(socket)
    except frames.ProtocolError as error:
        raise frames.ProtocolError(f"{error}. If the daemon is of another version, {_UPDATE}") from None
    if not isinstance(hello, frames.Hello):
        raise frames.ProtocolError("the first frame must be hello")
    if hello.version != frames.VERSION:
        raise frames.ProtocolError(f"the service speaks version {frames.VERSION} and this daemon does not; {_UPDATE}")
    if not re.fullmatch(pairing.NAME, hello.name):
        raise frames.ProtocolError("a machine's name is up to 64 letters, digits, dots, hyphens and underscores")
    return hello


async def _send_jobs(
    socket: WebSocket, service: Service, name: str, connection: str, sent: registry.Sent, looked: asyncio.Event
) -> None:
    store = service.store.planned(registry.plan_for_due(name))
    with service.broker.subscribe(jobs.machine_topic(name)) as wakeup:
        while True:
            due, now_sent = await store.read(registry.due, name, connection, sent, service.vault, service.settings)
            sent.clear()
            sent.update(now_sent)
            looked.set()
            for frame in due:
                await _send(socket, frame)
            await wakeup.next(service.settings.watchdog.lease_seconds / 3)


async def _take_results(
    socket: WebSocket, service: Service, name: str, sent: registry.Sent, tasks: asyncio.TaskGroup
) -> None:
    async def answer(call: frames.Call) -> None:
        await _send(socket, await service.thinkers.answer(name, call))

    def store(tx: Tx, result: frames.Result) -> None:
        registry.record(tx, name, connections.with_refusals(tx, result), service.vault)

    async def record(result: frames.Result) -> None:
        await service.store.planned(registry.plan_for_result(name, result, sent)).write(store, result)
        await _send(socket, frames.Ack(result.job))
        room.release()

    async def count(frame: frames.Connections) -> None:
        await service.store.planned(registry.plan_for_count(frame, sent)).write(
            connections.record, name, frame, service.vault
        )
        room.release()

    host_questions = HostQuestions(service.store, service.settings, service.vault, name, partial(_send, socket))
    tasks.create_task(host_questions.watch(service.broker))
    # One at a time, each result would wait behind every session's write. The store keeps a session's in order.
    room = asyncio.Semaphore(_RESULTS_AT_ONCE)
    while True:
        match frame := await _receive(socket):
            case frames.Result():
                await room.acquire()
                tasks.create_task(record(frame))
            case frames.Connections():
                await room.acquire()
                tasks.create_task(count(frame))
            case frames.HostQuestion() if host_questions.take(frame):
                tasks.create_task(host_questions.answer(frame))
            case frames.Asking():
                await service.store.write(registry.asking, name, frame)
            case frames.Allowed():
                await service.store.write(registry.allowed, name, frame)
            case frames.Indexes():
                await service.store.write(connections.note_indexes, name, frame)
            case frames.Programs():
                await service.store.write(_note_programs, name, frame)
            case frames.Instructions():
                await service.store.write(registry.save_instructions, name, frame.text)
            case frames.Call():
                tasks.create_task(answer(frame))
            case frames.Hello():
                raise frames.ProtocolError("hello may be sent only once")


def _note_programs(tx: Tx, name: str, frame: frames.Programs) -> None:
    machine = tx.get_one(Machine, name)
    machine.tools, machine.zone = headline(clean(frame.tools), 500), headline(clean(frame.zone), 20)


async def _receive(socket: WebSocket) -> frames.FromMachine:
    message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    return frames.from_machine(message.get("text") or message.get("bytes") or "")


async def _send(socket: WebSocket, frame: frames.FromService) -> None:
    if socket.application_state is WebSocketState.DISCONNECTED:  # another task has just found it closed
        raise WebSocketDisconnect
    await socket.send_text(frames.encode(frame))
