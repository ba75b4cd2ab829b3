"""Calls another agent. Each call stands alone, so any router can make the next."""

import asyncio
import hashlib
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import httpx
from a2a import types
from a2a.client import A2ACardResolver, Client, ClientConfig, ClientFactory
from a2a.client.errors import A2AClientError
from a2a.utils import errors

from nightdesk.router.intake.incoming import MAX_FILES_BYTES, MAX_TEXT_CHARS, Attachment
from nightdesk.router.peers import parts
from nightdesk.router.peers.exchange import AgentError, News, Outgoing
from nightdesk.shared.base.text import clean, clip
from nightdesk.shared.settings.agents import Agent

_CALL_SECONDS = 30
_MAX_BYTES = 32 * 2**20  # of an answer, whose files are in base64
_MAX_FILES = 20
_ID_CHARS = 1000
_SEARCHED = 50  # of its latest tasks
_NO_LIST = (NotImplementedError, errors.MethodNotFoundError, errors.UnsupportedOperationError)  # as in version 0.3
_NONSENSE = "gave an answer that is not A2A"
_FAILURES = {
    types.TaskState.TASK_STATE_FAILED: "It failed.",
    types.TaskState.TASK_STATE_CANCELED: "It canceled the task.",
    types.TaskState.TASK_STATE_REJECTED: "It rejected the task.",
    types.TaskState.TASK_STATE_AUTH_REQUIRED: "It wants a sign-in, which I can't give.",
}


class Remote:
    """A configured agent. Requests go only to the host in its settings, whatever its card says."""

    def __init__(self, agent: Agent) -> None:
        self._agent, self._token = agent, agent.token.get_secret_value() if agent.token else None
        headers = {"Accept-Encoding": "identity"}  # so that the limit on bytes is one on memory
        headers |= {"Authorization": f"Bearer {self._token}"} if self._token else {}
        self._http = httpx.AsyncClient(
            headers=headers,
            timeout=httpx.Timeout(None, connect=_CALL_SECONDS / 2),
            limits=httpx.Limits(max_keepalive_connections=0),  # a stale one would leave a message's fate in doubt
            event_hooks={"response": [_check]},
        )

    async def connect(self) -> "Connection":
        home = httpx.URL(str(self._agent.url))
        async with _explained(min(_CALL_SECONDS, self._agent.offline_seconds)):
            card = await A2ACardResolver(self._http, str(home)).get_agent_card()
            for interface in card.supported_interfaces:
                if interface.protocol_binding != "GRPC":
                    interface.url = str(home.copy_with(raw_path=httpx.URL(interface.url).raw_path))
            config = ClientConfig(
                streaming=False,
                polling=True,
                httpx_client=self._http,
                supported_protocol_bindings=["JSONRPC", "HTTP+JSON"],
            )
            return Connection(card.name, ClientFactory(config).create(card), self._agent, self._token)


class Connection:
    def __init__(self, name: str, client: Client, agent: Agent, token: str | None) -> None:
        self.name, self._client, self._agent, self._token = name, client, agent, token
        self._seconds = min(_CALL_SECONDS, agent.offline_seconds)

    async def send(self, outgoing: Outgoing, task: str | None, context: str | None) -> News:
        """Send a message. An agent that makes no task answers only when it is done, so this may take as long."""
        message = types.Message(message_id=outgoing.id, role=types.Role.ROLE_USER, task_id=task, context_id=context)
        message.parts.append(types.Part(text=outgoing.text))
        message.parts.extend(parts.of_file(file.name, file.content) for file in outgoing.files)
        message.metadata[parts.HOPS] = outgoing.hops
        async with _explained(self._agent.timeout_seconds):
            (answer,) = [each async for each in self._client.send_message(types.SendMessageRequest(message=message))]
            if answer.HasField("task"):
                return self._news(answer.task)
            text, files = parts.read(answer.message.parts)
            return self._checked(News(None, answer.message.context_id or None, "done", text, files))

    async def look(self, task: str) -> News:
        async with _explained(self._seconds):
            return self._news(await self._client.get_task(types.GetTaskRequest(id=task, history_length=1)))

    async def search(self, message_id: str, task: str | None) -> News | None:
        """Return the task that has this message of ours in its history, if the agent can show one."""
        async with _explained(self._seconds):
            if task:
                found = [await self._client.get_task(types.GetTaskRequest(id=task))]
            else:
                found = []
                with suppress(*_NO_LIST):
                    found += (await self._client.list_tasks(types.ListTasksRequest(page_size=_SEARCHED))).tasks
        ours = (each.id for each in found if any(message.message_id == message_id for message in each.history))
        return await self.look(name) if (name := next(ours, None)) else None

    async def cancel(self, task: str) -> None:
        async with _explained(self._seconds):
            await self._client.cancel_task(types.CancelTaskRequest(id=task))

    async def try_token(self) -> None:
        """Ask for a task that can't exist. The card is open to all, so only this shows that the token is taken."""
        async with _explained(self._seconds):
            with suppress(errors.TaskNotFoundError):
                await self._client.get_task(types.GetTaskRequest(id=str(uuid.uuid4())))

    def _news(self, task: types.Task) -> News:
        state, status = task.status.state, task.status
        if not task.id or state not in range(1, len(types.TaskState.keys())):
            raise AgentError(_NONSENSE)
        text, files = parts.read(status.message.parts)
        digest = hashlib.sha256(f"{state} {status.message.message_id or status.timestamp} {text}".encode()).hexdigest()
        ids = task.id, task.context_id or None
        if state in (types.TaskState.TASK_STATE_SUBMITTED, types.TaskState.TASK_STATE_WORKING):
            return self._checked(News(*ids, "working", text, (), digest))
        made = [parts.read(artifact.parts, between="") for artifact in task.artifacts]  # parts may be streamed pieces
        texts = list(dict.fromkeys(filter(None, [*(each for each, _ in made), text])))
        files = [*(file for _, some in made for file in some), *files]
        if state == types.TaskState.TASK_STATE_INPUT_REQUIRED:
            return self._checked(News(*ids, "question", "\n\n".join(texts), files, digest))
        if state in _FAILURES:
            return self._checked(News(*ids, "failed", "\n\n".join([_FAILURES[state], *texts]), files, digest))
        last = [parts.read(each.parts)[0] for each in task.history[-1:] if each.role == types.Role.ROLE_AGENT]
        return self._checked(News(*ids, "done", "\n\n".join(texts or last), files, digest))

    def _checked(self, news: News) -> News:
        if any(each and (len(each) > _ID_CHARS or clean(each) != each) for each in (news.task, news.context)):
            raise AgentError(_NONSENSE)
        if len(news.files) > _MAX_FILES or sum(len(file.content) for file in news.files) > MAX_FILES_BYTES:
            raise AgentError(f"sent more than {_MAX_FILES} files, or {MAX_FILES_BYTES // 2**20} MiB")
        text = news.text.replace(self._token, "[token]") if self._token else news.text
        whole = [Attachment("whole-answer.txt", text.encode())] if len(text) > MAX_TEXT_CHARS else []
        return replace(news, text=clip(text, MAX_TEXT_CHARS), files=[*news.files, *whole])


@asynccontextmanager
async def _explained(seconds: float) -> AsyncIterator[None]:
    """Bound a call, and turn its failure into an `AgentError`. On a strange answer, the SDK may raise anything."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except AgentError:
        raise
    except TimeoutError:
        raise AgentError(f"did not answer in {seconds:g} s", passing=True) from None
    except Exception as error:
        raise _explain(error) from None


def _explain(error: Exception) -> AgentError:
    cause = error.__cause__
    if isinstance(cause, AgentError):
        return cause
    if isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout):
        return AgentError("can't be reached", passing=True, refused=True, detail=str(cause))
    if isinstance(cause, httpx.TransportError):
        return AgentError("broke off the connection", passing=True)
    if isinstance(error, errors.TaskNotFoundError):
        return AgentError("no longer knows the task", refused=True)
    if isinstance(error, errors.InternalError):
        return AgentError("had an internal error", passing=True, detail=str(error))
    if isinstance(error, errors.A2AError) and not isinstance(error, A2AClientError | errors.InvalidAgentResponseError):
        return AgentError(f"refused the request ({type(error).__name__})", refused=True, detail=str(error))
    if isinstance(cause, httpx.HTTPStatusError):
        status = cause.response.status_code
        return AgentError(f"answered with HTTP {status}", passing=status >= 500, refused=status < 500)
    return AgentError(_NONSENSE, detail=str(error))


async def _check(response: httpx.Response) -> None:
    """Explain a refusal, and bound the answer's size, which the SDK does not."""
    if response.status_code in (401, 403):
        raise AgentError(f"refuses my token (HTTP {response.status_code})", refused=True)
    if response.status_code == 429:
        raise AgentError("is too busy (HTTP 429)", passing=True, refused=True)
    if response.headers.get("Content-Encoding", "identity") != "identity":
        raise AgentError("compressed its answer, though it was asked not to")
    assert isinstance(response.stream, httpx.AsyncByteStream)
    response.stream = _Bounded(response.stream)


class _Bounded(httpx.AsyncByteStream):
    def __init__(self, stream: httpx.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > _MAX_BYTES:
                raise AgentError(f"gave an answer of over {_MAX_BYTES // 2**20} MiB")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
