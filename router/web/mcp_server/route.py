"""`/mcp`. Each request gets a server of its own, as its caller, so any router can answer and nothing is kept."""

import asyncio
from dataclasses import replace
from importlib import import_module

from fastapi.requests import HTTPConnection
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from nightdesk.router.access.people import Caller
from nightdesk.router.web.deps import Service
from nightdesk.shared.base.spaces import Audience

PATH = "/mcp"


class _Endpoint:
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service: Service = HTTPConnection(scope).app.state.service
        # What is read here goes to a model, so even an operator's token opens nobody else's private space.
        caller = Caller(name := scope["caller"].name, scope["caller"].audience or Audience.of_person(name, []))
        tools = await asyncio.to_thread(import_module, f"{__package__}.tools")  # the SDK is slow to import
        own = replace(service, store=service.store.seen_by(caller.audience), caller=caller)
        await tools.serve(own, scope, receive, send)


route = Route(PATH, _Endpoint(), methods=["POST"])
