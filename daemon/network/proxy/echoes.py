"""Finds secrets in what a host sends back, and covers each byte with a star, so that lengths and offsets hold.

Only a whole value counts. Pieces would spoil honest downloads, and would tell a job which of its guesses was right.
"""

import functools
import re
from collections.abc import AsyncIterator, Iterable
from html.entities import codepoint2name

from nightdesk.daemon.protocol.secret_forms import in_base64


class SecretMasker:
    def __init__(self, values: Iterable[str]) -> None:
        forms = [_pattern(form) for value in values for form in _forms(value)]
        self._patterns = [pattern for pattern, _ in forms]
        self.reach = max((size for _, size in forms), default=0)  # no echo is longer

    def covered(self, data: bytes) -> bytes:
        return self._covered(data, data)

    async def stream(self, body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Yield the body with secrets covered, holding back what could be the start of one.

        No secret spans lines, so whole lines of events and logs pass with no delay.
        """
        raw = shown = b""
        async for data in body:
            raw += data
            shown = self._covered(raw, shown + data)
            safe = max(len(raw) - self.reach, raw.rfind(b"\n") + 1, raw.rfind(b"\r") + 1)
            yield shown[:safe]
            raw, shown = raw[safe:], shown[safe:]
        yield shown

    def _covered(self, raw: bytes, shown: bytes) -> bytes:
        lowered, covered = raw.lower(), bytearray(shown)
        for pattern in self._patterns:
            found = pattern.search(lowered)
            while found:
                covered[found.start() : found.end()] = b"*" * len(found[0])
                found = pattern.search(lowered, found.start() + 1)
        return bytes(covered)


def _forms(value: str) -> list[str]:
    raw = value.encode()
    return [*{value, raw.decode("latin-1"), raw.hex()}, *in_base64(raw)]  # many servers read headers as Latin-1


@functools.lru_cache(256)
def _pattern(form: str) -> tuple[re.Pattern[bytes], int]:
    """Return a pattern that finds `form` in lower-case text under any common escaping, and its longest match's size."""
    parts = [(char.lower().encode(), 1) if char.isascii() and char.isalnum() else _escapes(char) for char in form]
    return re.compile(b"".join(part for part, _ in parts)), sum(size for _, size in parts)


def _escapes(char: str) -> tuple[bytes, int]:
    code, raw, units = ord(char), char.encode(), char.encode("utf-16-be").hex()
    ways = {char, f"&#{code};", f"&#{code:03};", f"&#x{code:x};", f"&{codepoint2name.get(code, 'apos')};"}
    ways |= {"".join(f"{mark}{byte:02x}" for byte in raw) for mark in ("%", "%25", "\\x")}
    for slashes in ("\\", "\\\\", "\\\\\\"):  # JSON, also inside JSON
        ways |= {slashes + char, "".join(f"{slashes}u{units[at : at + 4]}" for at in range(0, len(units), 4))}
    ways |= {{" ": "+", "+": "-", "/": "_"}.get(char, char), {"+": " "}.get(char, char)}  # forms, and base64 for URLs
    spelled = sorted({way.encode().lower() for way in ways}, key=len, reverse=True)
    return b"(?:%s)" % b"|".join(map(re.escape, spelled)), len(spelled[0])
