"""Takes secrets out of a bug report: the known ones in any usual spelling, and others by their shape."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from nightdesk.router.access import masking
from nightdesk.shared.settings.channel_registry import CHANNELS

HIDDEN = "[secret]"
_NAME = re.compile("key|token|secret|passw|credential|auth|header", re.IGNORECASE)
_NOT_SECRET = re.compile("(_tokens|_file|_sock|_path|public_key)$", re.IGNORECASE)
_SHORTEST = 4
_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/]+)@")
_SHAPES = re.compile(
    "|".join(
        (
            r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)",
            r"(?<![A-Za-z0-9])(?:nd_|sk-|AIza|AKIA)[\w-]{16,}",
            *(spec.token_pattern for spec in CHANNELS.values() if spec.token_pattern),
            r"\b[0-9a-f]{4}(?:-[0-9a-f]{4}){5}\b",  # a machine's pairing code
            r"\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+",  # a JSON web token
            r"(?P<scheme>\b(?:Bearer|Basic) +)(?=[\w.~+/=-]*[0-9A-Z])[\w.~+/=-]{12,}",
            r"(?P<user>://[^\s/:@]*:)[^\s/]+(?=@)",
            # A sign-in link's code, a parameter, an option or a variable.
            r"(?P<name>(?i:[?&]code=|(?:key|token|secret|password|signature)=[\"']?))[^\s&\"'\\]+",
            r"(?P<option>--[\w-]{0,20}(?:key|token|secret|password) +)[^\s\"'\\]+",
        )
    )
)


class Redactor:
    def __init__(self) -> None:
        self._known: set[str] = set()

    def add(self, *secrets: str | None) -> None:
        for secret in filter(None, secrets):
            passwords = _PASSWORD.findall(secret)
            self._known |= {each for each in (secret, *passwords, *map(unquote, passwords)) if len(each) >= _SHORTEST}

    def add_named(self, values: Mapping[str, Any]) -> None:
        """Add the values, at any depth, whose names suggest a secret."""
        self.add(*_named(values, secret=False))

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self, value))
        if not isinstance(value, str):
            return value
        known = sorted(self._known, key=len, reverse=True)
        for address in (each for each in known if "://" in each):  # first: with a part hidden, it is not known
            value = value.replace(address, HIDDEN)
        text = _SHAPES.sub(lambda match: "".join(filter(None, match.groups())) + HIDDEN, value)
        for secret in known:
            text = text.replace(secret, HIDDEN)
        # Of an address, pieces such as "postgresql:/" are no secret.
        encodable = [("value", each) for each in self._known if len(each) >= masking.SHORTEST and "://" not in each]
        return masking.mask(text, encodable)


def _named(value: Any, *, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _named(item, secret=secret or bool(_NAME.search(name) and not _NOT_SECRET.search(name)))
    elif isinstance(value, list):
        for item in value:
            yield from _named(item, secret=secret)
    elif isinstance(value, str):
        yield from [value] if secret else _PASSWORD.findall(value)
