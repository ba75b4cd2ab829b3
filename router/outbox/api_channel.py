"""Delivery to threads that were made through the API."""

import asyncio

import httpx

from nightdesk.router.channels.base import ChannelError, CredentialsError
from nightdesk.router.outbox import views
from nightdesk.shared.base import spaces
from nightdesk.shared.base.retries import retry_after
from nightdesk.shared.settings.main import Outbox

_TIMEOUT_SECONDS = 15


class ApiChannel:
    """Delivers a message to the outbox webhook, if there is one. API clients read stored messages themselves."""

    def __init__(self, settings: Outbox, client: httpx.AsyncClient) -> None:
        self._settings, self._client = settings, client

    def skips_space(self, space: str) -> bool:
        """Return whether a webhook is set but was not given this space."""
        return self._settings.webhook_url is not None and not spaces.is_among(space, self._settings.webhook_spaces)

    async def deliver(self, message: views.Message) -> None:
        url, token = self._settings.webhook_url, self._settings.webhook_token
        if url is None or self.skips_space(message.space):
            return
        headers = {"Idempotency-Key": message.id}
        if token:
            headers["Authorization"] = f"Bearer {token.get_secret_value()}"
        body = message.model_dump(mode="json", exclude={"state", "error", "standing", "dismissed"})
        try:
            async with (
                asyncio.timeout(_TIMEOUT_SECONDS),
                self._client.stream("POST", str(url), json=body, headers=headers, timeout=None) as response,
            ):
                status = response.status_code
        except (httpx.HTTPError, TimeoutError) as error:
            raise ChannelError(f"the webhook did not answer ({type(error).__name__})") from None
        if status == 401:
            raise CredentialsError("the webhook answered 401. Check outbox.webhook_token")
        if not response.is_success:
            permanent = status < 500 and status not in (408, 429)
            raise ChannelError(
                f"the webhook answered {status}", permanent=permanent, retry_after=retry_after(response.headers)
            )
