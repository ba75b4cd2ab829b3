"""Puts secrets into one request's headers, and keeps them out of its response."""

import base64
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from nightdesk.daemon.network.proxy.echoes import SecretMasker
from nightdesk.daemon.network.proxy.messages import Body, Field, Request, Response, unpacked
from nightdesk.daemon.network.targets import ProxyError

# They shape the message or the form of the answer, and a secret in one could come back changed.
_NEVER_FILLED = ("host", "content-length", "transfer-encoding", "range")
_OTHER_FORMS = ("range", "request-range", "x-range", "x-ms-range", "accept-charset", "a-im")


def filled(request: Request, secrets: Mapping[str, str]) -> tuple[Request, list[str]]:
    """Return the request with secrets in place of their placeholders, and the Basic credentials made with them."""
    made = []

    def fill(text: str) -> str:
        for placeholder, value in secrets.items():
            text = text.replace(placeholder, value.encode().decode("latin-1"))
        return text

    def fill_basic(found: re.Match[str]) -> str:
        try:
            pair = base64.b64decode(found[2] + "==").decode("latin-1")
        except ValueError:
            return found[0]
        if fill(pair) == pair:
            return found[0]
        made.append(base64.b64encode(fill(pair).encode("latin-1")).decode())
        return found[1] + made[-1]

    def field(name: str, value: str) -> tuple[str, str]:
        if name.lower() in _NEVER_FILLED:
            return name, value
        return name, fill(re.sub(r"(?i)^(basic +)([a-z0-9+/]{1,2048})=*$", fill_basic, value))

    return replace(request, fields=tuple(field(*each) for each in request.fields)), made[:2]


def carrying(request: Request, secrets: Mapping[str, str]) -> tuple[Field, ...]:
    """Return the request's headers that hold a placeholder."""
    pairs = zip(request.fields, filled(request, secrets)[0].fields, strict=True)
    return tuple(before for before, after in pairs if before != after)


class ResponseMasker:
    """Masks these secret values in the response of a host that knows them."""

    def __init__(self, values: Iterable[str]) -> None:
        self._echoes = SecretMasker(values)
        self._wanted: tuple[int | None, int | None] | None = None

    def request(self, request: Request) -> Request:
        """Ask for a response that can be checked. A range is widened, or a job could fetch a secret bit by bit."""
        found = re.fullmatch(r"bytes=([0-9]{0,18})-([0-9]{0,18})", request.get("range"))
        request = request.without(*_OTHER_FORMS).having("Accept-Encoding", "identity")
        if not found or not any(found.groups()) or request.method != "GET":
            return request
        first, last = (int(digits) if digits else None for digits in found.groups())
        reach = self._echoes.reach
        if first is None:
            wider = f"-{(last or 0) + reach}"
        elif last is None or first <= last:
            wider = f"{max(first - reach, 0)}-{'' if last is None else last + reach}"
        else:
            return request
        self._wanted = first, last
        return request.having("Range", f"bytes={wider}")

    def head(self, response: Response) -> Response:
        def covered(text: str) -> str:
            return self._echoes.covered(text.encode("latin-1")).decode("latin-1")

        fields = tuple((covered(name), covered(value)) for name, value in response.fields)
        return replace(response, reason=covered(response.reason), fields=fields)

    def response(self, response: Response, body: Body, *, empty: bool) -> tuple[Response, Body]:
        """Return the response and its body with the secrets masked. Decompressing it drops its Content-Length."""
        coding = response.get("content-encoding").lower()
        if not empty and coding not in ("", "identity"):
            if coding not in ("gzip", "x-gzip", "deflate") or response.status == 206:
                raise ProxyError(502, "the answer is compressed in a way that can't be checked for secrets")
            response, body = response.without("content-encoding", "content-length"), unpacked(body)
        body = self._echoes.stream(body)
        if response.status == 206 and not empty:
            response, body = self._narrowed(response, body)
        return self.head(response), body

    def _narrowed(self, response: Response, body: Body) -> tuple[Response, Body]:
        unfit = ProxyError(502, "the answer is a part that was not asked for, and can't be checked for secrets")
        found = re.fullmatch(r"bytes ([0-9]{1,18})-([0-9]{1,18})/([0-9]{1,18})", response.get("content-range"))
        if not found or not self._wanted:
            raise unfit
        (start, end, total), (first, last), reach = map(int, found.groups()), self._wanted, self._echoes.reach
        if first is None:
            first, last = max(total - (last or 0), 0), None
        if first >= total:
            fields = ("Content-Range", f"bytes */{total}"), ("Content-Length", "0")
            return Response(response.version, fields, 416, "Range Not Satisfiable"), _part(body, 0, 0)
        last = min(total if last is None else last, end if end == total - 1 else end - reach)
        if start > max(first - reach, 0) or last < first:
            raise unfit
        response = response.having("Content-Range", f"bytes {first}-{last}/{total}").without("content-md5")
        return response.having("Content-Length", str(last + 1 - first)), _part(body, first - start, last + 1 - start)


async def _part(body: Body, start: int, end: int) -> Body:
    at = 0
    async for data in body:
        yield data[max(start - at, 0) : max(end - at, 0)]
        at += len(data)
    if at < end:
        raise EOFError
