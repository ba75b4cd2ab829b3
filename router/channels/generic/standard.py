"""Checks a signature that follows Standard Webhooks."""

import base64
from collections.abc import Mapping

from pydantic import SecretStr
from standardwebhooks.webhooks import Webhook, WebhookVerificationError

from nightdesk.router.channels.base import Hook, UnverifiedError
from nightdesk.shared.base.errors import UserError

_MIN_KEY_BYTES = 24  # the standard's
_HEADERS = ("webhook-id", "webhook-timestamp", "webhook-signature")


class StandardSignature:
    def __init__(self, secret: SecretStr, setting: str) -> None:
        # The library skips whatever is not base64, so a password would silently become some other, shorter key.
        encoded = secret.get_secret_value().removeprefix("whsec_").rstrip("=")
        try:
            key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
        except ValueError:
            key = b""
        if len(key) < _MIN_KEY_BYTES:
            raise UserError(
                f"{setting} must be {_MIN_KEY_BYTES} or more bytes in base64. "
                'Make one with: echo "whsec_$(openssl rand -base64 32)"'
            )
        self._verifier = Webhook(key)

    def screen(self, headers: Mapping[str, str]) -> None:
        if missing := [name for name in _HEADERS if not headers.get(name)]:
            raise UnverifiedError(f"the request lacks {', '.join(missing)}")

    def check(self, hook: Hook) -> None:
        try:
            self._verifier.verify(hook.body, dict(hook.headers), json_parse=False)
        except WebhookVerificationError as error:
            raise UnverifiedError(str(error).lower()) from None
