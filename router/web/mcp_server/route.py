"""`/mcp`. Each request gets a server of its own, as its caller, so any router can answer and nothing is kept."""

import asyncio
from dataclasses import replace
from importlib import import_module

from fastapi.requests import HTTPConnection
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from nightdesk.router.access.people import Caller
from nightdesk.router.web.deps import Service
from nightdesk.shared.base.spaces import Audience, is_public

PATH = "/mcp"


def _for_a_model(caller: Caller) -> Caller:
    """Narrow the caller's spaces to those that a model with the run of their computer may read, and write in.

    Even an operator's token opens nobody else's private space. In a public one, outsiders could talk to that model.
    """
    own = (caller.audience or Audience.of_person(caller.name, [])).spaces
    return Caller(caller.name, Audience(frozenset(space for space in own if not is_public(space))))


class _Endpoint:
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service: Service = HTTPConnection(scope).app.state.service
        caller = _for_a_model(scope["caller"])
        tools = await asyncio.to_thread(import_module, f"{__package__}.tools")  # the SDK is slow to import
        own = replace(service, store=service.store.seen_by(caller.audience), caller=caller)
        await tools.serve(own, scope, receive, send)


route = Route(PATH, _Endpoint(), methods=["POST"])
