"""Checks that a webhook comes from whoever holds its secret."""

import base64
import hmac
import re
import time
from collections.abc import Mapping

from pydantic import SecretStr

from nightdesk.router.channels.base import Hook, UnverifiedError
from nightdesk.router.channels.generic.standard import StandardSignature
from nightdesk.router.channels.payloads import has_secret
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings.channels import Webhook

_FRESH_SECONDS = 300


def signature_of(name: str, hook: Webhook) -> "Token | Hmac | StandardSignature":
    section = f"webhooks.{name}"
    if not (hook.secret and hook.signed):
        raise UserError(f"[{section}] needs a `secret`, and a `preset` or `signed`")
    if hook.signed == "standard":
        return StandardSignature(hook.secret, f"{section}.secret")
    if hook.signed == "token":
        return Token(hook, hook.secret)
    if not hook.header:
        raise UserError(f"[{section}] needs the `header` that holds the signature")
    if ("{time}" in hook.content) != bool(hook.time_header):
        raise UserError(f"[{section}] needs both `time_header` and {{time}} in `content`, or neither")
    return Hmac(hook, hook.secret, hook.header)


class Token:
    def __init__(self, hook: Webhook, secret: SecretStr) -> None:
        self._hook, self._secret = hook, secret

    def screen(self, headers: Mapping[str, str]) -> None:
        if name := self._hook.header:
            expected = self._hook.prefix + self._secret.get_secret_value()
            is_right = hmac.compare_digest(headers.get(name.lower(), "").encode(), expected.encode())
        else:
            is_right = has_secret(headers, self._secret)
        if not is_right:
            raise UnverifiedError("the token is wrong or missing")

    def check(self, hook: Hook) -> None:
        self.screen(hook.headers)


class Hmac:
    def __init__(self, hook: Webhook, secret: SecretStr, header: str) -> None:
        self._hook, self._key, self._header = hook, secret.get_secret_value().encode(), header

    def screen(self, headers: Mapping[str, str]) -> None:
        if not _values(headers, self._header, self._hook.prefix):
            raise UnverifiedError(f"the request has no signature in {self._header}")

    def check(self, hook: Hook) -> None:
        before, _, after = self._hook.content.replace("{time}", self._time(hook.headers)).partition("{body}")
        signature = hmac.digest(self._key, before.encode() + hook.body + after.encode(), self._hook.algorithm)
        given = _values(hook.headers, self._header, self._hook.prefix)
        if self._hook.encoding == "hex":
            expected, given = signature.hex().encode(), [each.lower() for each in given]
        else:
            expected = base64.b64encode(signature)
        if not any(hmac.compare_digest(each.encode(), expected) for each in given):
            raise UnverifiedError("the signature is wrong")

    def _time(self, headers: Mapping[str, str]) -> str:
        if not self._hook.time_header:
            return ""
        for stamp in _values(headers, self._hook.time_header, self._hook.time_prefix):
            if re.fullmatch("[0-9]{10}([0-9]{3})?", stamp) and abs(time.time() - int(stamp[:10])) <= _FRESH_SECONDS:
                return stamp
        raise UnverifiedError("the timestamp is missing, or more than five minutes off")


def _values(headers: Mapping[str, str], name: str, prefix: str) -> list[str]:
    """A header may list several, as while a secret is being replaced."""
    listed = (each.strip() for each in re.split("[,;]", headers.get(name.lower(), "")))
    return [each.removeprefix(prefix) for each in listed if each.startswith(prefix) and each != prefix]
