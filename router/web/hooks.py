"""`/hooks`: where outside services send their events."""

from typing import Any

from fastapi import APIRouter, HTTPException, Request

from nightdesk.router.channels.base import Channel, ChannelError, Hook, UnreadableError, UnverifiedError
from nightdesk.router.web.deps import Served
from nightdesk.shared.base.text import clean, headline

PREFIX = "/hooks/"

routes = APIRouter(tags=["hooks"])


@routes.post(PREFIX + "{source}")
async def receive(source: str, request: Request, service: Served) -> Any:
    """Take an event for the channel named `source`, with that service's own authentication.

    Answers 2xx only once the event is stored, and 404 until the channel is set up.
    """
    return await _receive(service.channels.get(source), source, request)


@routes.post(PREFIX + "webhook/{name}")
async def receive_named(name: str, request: Request, service: Served) -> Any:
    """Take an event for the webhook that `[webhooks.NAME]` describes."""
    webhooks = service.channels.get("webhook")
    return await _receive(webhooks and webhooks.named(name), name, request)


async def _receive(channel: Channel | None, name: str, request: Request) -> Any:
    if channel is None or not channel.takes_hooks:
        raise HTTPException(404, f"No webhook is set up for {headline(clean(name), 40)}")
    try:
        channel.screen(request.headers)
        return await channel.receive(Hook(request.headers, await _body(request))) or {}
    except UnverifiedError as error:
        # Some senders give their password only when they are asked for it.
        raise HTTPException(401, clean(str(error)), {"WWW-Authenticate": 'Basic realm="Nightdesk"'}) from None
    except UnreadableError as error:
        raise HTTPException(400, clean(str(error))) from None
    except ChannelError as error:
        raise HTTPException(503, clean(str(error)), {"Retry-After": str(round(error.retry_after) or 10)}) from None


async def _body(request: Request) -> bytes:
    """Past its sender's share, answer 503 in place of 429. Alertmanager tries again only after a 5xx."""
    try:
        return await request.body()
    except HTTPException as refusal:
        if refusal.status_code == 429:
            refusal.status_code = 503
        raise


@routes.post(PREFIX + "email/mime")
async def receive_mime(request: Request, service: Served) -> Any:
    """The same as /hooks/email. Mailgun sends raw MIME only to a URL that ends like this."""
    return await receive("email", request, service)
