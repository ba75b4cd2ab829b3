"""An agent made of the SDK's own server classes. The first word of a task says what it does."""

import asyncio
import json
import threading

import uvicorn
from a2a import helpers, types
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from tests.support.programs import free_port
from tests.support.service import eventually

TOKEN = "sample-Zq81xv7Kp2Lw"


class Executor(AgentExecutor):
    def __init__(self):
        self.heard, self.canceled, self.go = [], [], threading.Event()

    async def execute(self, context, event_queue):
        self.heard.append(context.message)
        text = context.get_user_input()
        if text.startswith("chat"):
            return await event_queue.enqueue_event(helpers.new_text_message("Just a message."))
        if not context.current_task:
            await event_queue.enqueue_event(helpers.new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)

        def words(text):
            return task.new_agent_message([types.Part(text=text)])

        if text.startswith("ask"):
            return await task.requires_input(words("Which colour?"))
        if text.startswith("fail"):
            return await task.failed(words(f"Out of paint, {TOKEN}."))
        await task.start_work(words("Mixing."))
        while text.startswith("wait") and not self.go.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        files = [
            types.Part(raw=raw[::-1], filename="../back.bin") for raw in helpers.get_raw_parts(context.message.parts)
        ]
        await task.add_artifact([types.Part(text=text.upper()), *files])
        return await task.complete()

    async def cancel(self, context, event_queue):
        self.canceled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


class Sample:
    """`fault` stands between the agent and its caller: given a method's name, it may return an answer of its own."""

    def __init__(self, binding="JSONRPC", version="1.0"):
        self.port, self.executor, self.methods = free_port(), Executor(), []
        self.url = f"http://127.0.0.1:{self.port}"
        self.fault, self.answers = lambda method: None, threading.Event()
        self.answers.set()
        # Like many behind a proxy, its card names a host that is not the one at which it is reached.
        address = "http://127.0.0.1:1" + ("/rpc" if binding == "JSONRPC" else "")
        card = types.AgentCard(
            name="Painter",
            description="Paints.",
            version="1",
            supported_interfaces=[
                types.AgentInterface(url=address, protocol_binding=binding, protocol_version=version)
            ],
            capabilities=types.AgentCapabilities(streaming=True),
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            skills=[types.AgentSkill(id="paint", name="Paint", description="Paints.", tags=["paint"])],
        )
        handler = DefaultRequestHandler(agent_executor=self.executor, task_store=InMemoryTaskStore(), agent_card=card)
        routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/rpc", enable_v0_3_compat=True)]
        self._app = Starlette(routes=[*routes, *create_rest_routes(handler)])

    def settings(self, **more):
        return {"url": self.url, "description": "Paints things.", "token": TOKEN, "trusted": True} | more

    @property
    def texts(self):
        return [helpers.get_message_text(message) for message in self.executor.heard]

    async def _serve(self, scope, receive, send):
        request = Request(scope, receive)
        body = await request.body()
        if "well-known" not in scope["path"] and request.headers.get("authorization") != f"Bearer {TOKEN}":
            return await Response(status_code=401)(scope, receive, send)
        self.methods.append(method := json.loads(body or "{}").get("method", "other"))
        if response := self.fault(method):
            return await response(scope, receive, send)
        unread = [{"type": "http.request", "body": body}]

        async def again():
            return unread.pop() if unread else await receive()

        async def held(message):
            while method == "SendMessage" and not self.answers.is_set():  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            await send(message)

        return await self._app(scope, again, held)

    def __enter__(self):
        options = {"lifespan": "off", "interface": "asgi3", "log_config": None, "timeout_graceful_shutdown": 1}
        self._server = uvicorn.Server(uvicorn.Config(self._serve, port=self.port, **options))
        self._thread = threading.Thread(target=self._server.run, daemon=True)
        self._thread.start()
        eventually(lambda: self._server.started)
        return self

    def __exit__(self, *_):
        self.answers.set()
        self.executor.go.set()
        self._server.should_exit = True
        self._thread.join()
