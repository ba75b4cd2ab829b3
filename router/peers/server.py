"""Answers one A2A request. The SDK speaks the protocol, and all state is in the store, so any router can answer."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Container
from contextlib import aclosing
from typing import Any, NoReturn, TypeVar

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers.request_handler import RequestHandler, validate_request_params
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.utils import errors
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE, INTERRUPTED_TASK_STATES, TERMINAL_TASK_STATES
from a2a.utils.task import (
    ListTasksCursor,
    apply_history_length,
    decode_list_tasks_cursor,
    encode_list_tasks_cursor,
    validate_history_length,
    validate_page_size,
)
from fastapi import HTTPException, Request, Response
from sqlalchemy import ColumnElement, select
from sqlalchemy.exc import DBAPIError

from nightdesk.router.intake.incoming import MAX_FILES_BYTES, MAX_TEXT_CHARS
from nightdesk.router.intake.pipeline import TooFastError
from nightdesk.router.peers import parts, registry, task_view, tasks
from nightdesk.shared.base import spaces
from nightdesk.shared.base.broker import Broker
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import clean
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import PeerTask, Thread
from nightdesk.shared.db.writer import CHANGES
from nightdesk.shared.domain.work.delegations import MAX_HOPS
from nightdesk.shared.settings.main import Settings

log = logging.getLogger(__name__)

T = TypeVar("T")

_AT_REST = TERMINAL_TASK_STATES | INTERRUPTED_TASK_STATES
_MAX_FILES = 20
_ID_CHARS = 200
_PAGE_BYTES = 8 * 2**20  # a page of tasks ends early once it is this large
_LOOK_SECONDS = 2
_PAUSE_SECONDS = 0.1  # between looks, since any change in the service wakes a stream


class Handler(RequestHandler):
    def __init__(self, store: Store, broker: Broker, settings: Settings, request: Request, token: str) -> None:
        self._peer: str = request.scope["peer"]
        self._store = store.seen_by(spaces.Audience.of_prompts(spaces.of_peer(self._peer)))
        self._broker, self._settings, self._request, self._token = broker, settings, request, token

    async def answer(self) -> Response:
        await self._request.body()  # here, a body past a limit is refused as on any other route
        return await JsonRpcDispatcher(self, enable_v0_3_compat=True).handle_requests(self._request)

    @validate_request_params
    async def on_message_send(self, params: types.SendMessageRequest, context: ServerCallContext) -> types.Task:
        name = await self._accept(params)
        async with aclosing(self._follow(name, set())) as looks:
            async for task in looks:
                if params.configuration.return_immediately or task.status.state in _AT_REST:
                    break
        return apply_history_length(task, params.configuration)

    @validate_request_params
    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        async with aclosing(self._events(await self._accept(params), _AT_REST, params.configuration)) as events:
            async for event in events:
                yield event

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        if (await self._look(params.id)).status.state in TERMINAL_TASK_STATES:
            raise errors.UnsupportedOperationError("This task has ended. GetTask returns its outcome")
        async with aclosing(self._events(params.id, TERMINAL_TASK_STATES, None)) as events:
            async for event in events:
                yield event

    @validate_request_params
    async def on_get_task(self, params: types.GetTaskRequest, context: ServerCallContext) -> types.Task:
        validate_history_length(params)
        return apply_history_length(await self._look(params.id), params)

    @validate_request_params
    async def on_cancel_task(self, params: types.CancelTaskRequest, context: ServerCallContext) -> types.Task:
        def cancel(tx: Tx) -> None:
            try:
                tasks.cancel(tx, tasks.find(tx, self._peer, clean(params.id)), spaces.peer_sender(self._peer))
            except tasks.EndedError as error:
                raise errors.TaskNotCancelableError(str(error)) from None

        await self._run(cancel, write=True)
        return await self._look(params.id)

    @validate_request_params
    async def on_list_tasks(self, params: types.ListTasksRequest, context: ServerCallContext) -> Any:
        validate_history_length(params)
        validate_page_size(size := params.page_size if params.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE)
        await self._run(lambda tx: tasks.still_open(tx, self._peer), write=True)
        return await self._run(lambda tx: _page(tx, params, size))

    async def _no_pushes(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_pushes
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_pushes

    async def on_get_extended_agent_card(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("There is only the public card")

    async def _accept(self, params: types.SendMessageRequest) -> str:
        validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        asked = _read(params.message)
        return await self._run(lambda tx: tasks.accept(tx, self._peer, asked, self._settings), write=True)

    async def _look(self, name: str, without: Container[str] = ()) -> types.Task:
        await self._version(name := clean(name))
        return await self._run(lambda tx: task_view.of(tx, tasks.find(tx, self._peer, name), without=without))

    async def _version(self, name: str) -> tuple[str, int]:
        """Bring the task's record up to date, and return what changes whenever there is news."""

        def read(tx: Tx) -> tuple[str, int] | None:
            task = tasks.find(tx, self._peer, name)
            return None if tasks.is_stale(tx, task) else (task.state, task.last_message)

        def write(tx: Tx) -> tuple[str, int]:
            task = tasks.update(tx, tasks.find(tx, self._peer, name))
            return task.state, task.last_message

        return await self._run(read) or await self._run(write, write=True)

    async def _follow(self, name: str, without: Container[str]) -> AsyncGenerator[types.Task]:
        """Yield the task now and at each change, until the caller leaves, its token ends or this router stops."""
        with self._broker.subscribe(CHANGES) as wakeup:
            shown = None
            while True:
                if (version := await self._version(name)) != shown:
                    shown = version
                    yield await self._look(name, without)
                await asyncio.sleep(_PAUSE_SECONDS)
                await wakeup.next(_LOOK_SECONDS)
                is_known = await self._run(lambda tx: registry.identify(tx, self._token))
                if self._broker.draining or not is_known or await self._request.is_disconnected():
                    return

    async def _events(self, name: str, until: Container[int], shown: Any) -> AsyncGenerator[Event]:
        """Yield the task, and then its news. Each message is told of, even if several came between two looks."""
        files, told, status = set[str](), set[str](), None
        async with aclosing(self._follow(clean(name), files)) as looks:
            async for task in looks:
                if status is None:
                    yield apply_history_length(task, shown)
                else:
                    for event in _news(task, status, told):
                        yield event
                files.update(artifact.artifact_id for artifact in task.artifacts)
                told, status = {message.message_id for message in task.history}, task.status
                if task.status.state in until:
                    return

    async def _run(self, work: Callable[[Tx], T], *, write: bool = False) -> T:
        """Run a transaction. The SDK would show the peer any error's text, so only those meant for it pass."""
        try:
            return await (self._store.write(work) if write else self._store.read(work))
        except errors.A2AError:
            raise
        except tasks.UnknownTaskError as error:
            raise errors.TaskNotFoundError(str(error)) from None
        except tasks.EndedError as error:
            raise errors.UnsupportedOperationError(str(error)) from None
        except UserError as error:
            raise errors.InvalidParamsError(str(error)) from None
        except TooFastError as error:
            raise HTTPException(429, str(error), {"Retry-After": "10"}) from None
        except DBAPIError:
            raise HTTPException(503, "The database failed; try again", {"Retry-After": "5"}) from None
        except Exception:
            log.exception("A request from the peer %s failed", self._peer)
            raise errors.InternalError("The operator's log has the cause") from None


def _read(message: types.Message) -> tasks.Asked:
    text, files = parts.read(message.parts)
    hops = message.metadata[parts.HOPS] if parts.HOPS in message.metadata else 1  # noqa: SIM401 (a Struct has no get)
    ids = [clean(each) for each in (message.message_id, message.task_id, message.context_id)]
    faults = {
        "The message has no text and no file": not (text or files),
        f"A message may have {MAX_TEXT_CHARS:,} characters": len(text) > MAX_TEXT_CHARS,
        f"A message may have {_MAX_FILES} files": len(files) > _MAX_FILES,
        f"Its files may have {MAX_FILES_BYTES // 2**20} MiB": sum(len(f.content) for f in files) > MAX_FILES_BYTES,
        f"An id may have {_ID_CHARS} characters": max(map(len, ids)) > _ID_CHARS,
        f"Work may be passed on {MAX_HOPS} times, which {parts.HOPS} counts": hops not in range(1, MAX_HOPS + 1),
    }
    if fault := next((fault for fault, applies in faults.items() if applies), None):
        raise errors.InvalidParamsError(fault)
    return tasks.Asked(ids[0], ids[1], ids[2], text or "(only files)", files, int(hops))


def _news(task: types.Task, before: types.TaskStatus, told: set[str]) -> list[Event]:
    def status_event(status: types.TaskStatus) -> Event:
        return types.TaskStatusUpdateEvent(task_id=task.id, context_id=task.context_id, status=status)

    shown = told | {task.status.message.message_id, *(f"{task.id}-{each.artifact_id}" for each in task.artifacts)}
    missed = [each for each in task.history if each.role == types.Role.ROLE_AGENT and each.message_id not in shown]
    events = [
        status_event(types.TaskStatus(state="TASK_STATE_WORKING", message=each, timestamp=task.status.timestamp))
        for each in missed
    ]
    events += [
        types.TaskArtifactUpdateEvent(task_id=task.id, context_id=task.context_id, artifact=each, last_chunk=True)
        for each in task.artifacts
    ]
    return events if task.status == before else [*events, status_event(task.status)]


def _page(tx: Tx, asked: types.ListTasksRequest, size: int) -> types.ListTasksResponse:
    """Return a page of the peer's tasks, the last changed first."""
    where: list[ColumnElement[bool]] = []
    if asked.context_id:
        where.append(PeerTask.thread_id.in_(select(Thread.id).where(Thread.room == clean(asked.context_id))))
    if asked.status:
        where.append(PeerTask.state == types.TaskState.Name(asked.status).removeprefix("TASK_STATE_").lower())
    if asked.HasField("status_timestamp_after"):
        where.append(PeerTask.changed_at >= asked.status_timestamp_after.ToMicroseconds() / 1e6)
    page = types.ListTasksResponse(page_size=size, total_size=tx.count(PeerTask, *where))
    query = select(PeerTask).where(*where, *_after(asked.page_token))
    found = tx.scalars(query.order_by(PeerTask.changed_at.desc(), PeerTask.thread_id.desc()).limit(size + 1)).all()
    room = _PAGE_BYTES
    for index, task in enumerate(found):
        if index == size or room < 0:
            last = found[index - 1]
            cursor = ListTasksCursor(round(last.changed_at * 2**30), last.thread.ref)
            page.next_page_token = encode_list_tasks_cursor(cursor)
            break
        page.tasks.append(apply_history_length(task_view.of(tx, task, artifacts=asked.include_artifacts), asked))
        room -= page.tasks[-1].ByteSize()
    return page


def _after(token: str) -> list[ColumnElement[bool]]:
    """Return the condition for the tasks after a page. Its time is scaled by a power of two, which loses nothing."""
    if not token:
        return []
    cursor = decode_list_tasks_cursor(token)
    if not cursor or not 0 < (cursor.timestamp_ns or 0) < 2**63 or not (thread := Thread.number_of(cursor.task_id)):
        raise errors.InvalidParamsError("pageToken must be a nextPageToken that you were given")
    moment = (cursor.timestamp_ns or 0) / 2**30
    return [(PeerTask.changed_at < moment) | ((PeerTask.changed_at == moment) & (PeerTask.thread_id < thread))]
