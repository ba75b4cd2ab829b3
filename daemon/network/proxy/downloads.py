"""What may be sent to a host that is for downloads only. An index or a forge takes uploads with anyone's token."""

import re
from dataclasses import replace
from urllib.parse import unquote

from nightdesk.daemon.network.proxy.messages import Body, Field, Request, unpacked

URL_CHARS = 4096  # the signed addresses that indexes redirect to are long
HEADER_CHARS = 512
HELD_BYTES = 2**20  # of git's fetch, before any is sent

_MEDIA = r"(\*|application|text|image|audio|video)/[\w.+*-]{1,64}( ?; ?(q|v|version|charset|api-version)=[\w.-]{1,12})*"
_CODING = r"(gzip|deflate|br|zstd|identity|\*)( ?; ?q=[0-9.]{1,5})?"
_CACHING = r"(no-cache|no-store|max-age=[0-9]{1,9})"
_DATE = r"[A-Z][a-z]{2}, [0-9]{2} [A-Z][a-z]{2} [0-9]{4} [0-9:]{8} GMT"
_TAG = r'(W/)?"[0-9a-fA-F-]{1,72}"'
# A header that is missing here, or has another form, is left out. A download works without it.
_HEADERS = {
    "accept": rf"{_MEDIA}( ?, ?{_MEDIA})*",
    "accept-encoding": rf"{_CODING}( ?, ?{_CODING}){{0,5}}",
    "cache-control": rf"{_CACHING}( ?, ?{_CACHING}){{0,2}}",
    "pragma": "no-cache",
    "range": "bytes=[0-9]{0,15}-[0-9]{0,15}",
    "if-range": f"{_TAG}|{_DATE}",
    "if-none-match": _TAG,
    "if-modified-since": _DATE,
    "git-protocol": "version=[012]",
}
_AGENT = re.compile(r"[A-Za-z][A-Za-z-]{0,15}/[0-9]{1,4}(\.[0-9]{1,4}){0,2}")
_CREDENTIAL = re.compile("auth|token|key|secret|cookie", re.IGNORECASE)  # no other header may shape the request
_FETCH_TYPE = "application/x-git-upload-pack-request"
_REF = r"[^\x00- ~^:?*\[\\]{1,255}"
_ID = "[0-9a-f]{40}([0-9a-f]{24})?"
_ABILITY = (
    "multi_ack(_detailed)?|no-done|side-band(-64k|-all)?|thin-pack|no-progress|include-tag|ofs-delta|shallow|filter|"
    r"deepen-(since|not|relative)|object-format=sha(1|256)|(agent|session-id)=[!-~]{1,80}"
)
_FETCH_LINE = re.compile(
    rf"command=(ls-refs|fetch|bundle-uri)|peel|symrefs|unborn|done|wait-for-done|{_ABILITY}|(have|shallow) {_ID}|"
    rf"want {_ID}( ({_ABILITY})){{0,20}} ?|(ref-prefix|want-ref|deepen-not) {_REF}|deepen(-since)? [0-9]{{1,12}}|"
    r"filter [\w:=+%]{1,80}|packfile-uris [a-z,]{1,20}"
)


class NoDownloadError(Exception):
    """The request is not a download. The message says what it is instead."""


async def narrowed(request: Request, body: Body, granted: tuple[Field, ...]) -> tuple[Request, Body]:
    """Return the request cut down to what a download needs, and its body. `granted` are headers that hold a secret."""
    if len(request.path) > URL_CHARS:
        raise NoDownloadError(f"an address of over {URL_CHARS} characters")
    query = unquote(request.path.partition("?")[2]).lower()
    if "service=git-receive-pack" in query:
        raise NoDownloadError("a push")
    if re.search("(^|[&;])(_method|[$_]?(x-)?(http-?)?method-?override|[$]httpmethod)=", query):
        raise NoDownloadError("a request that overrides its method")
    if "websocket" in request.get("upgrade").lower():
        raise NoDownloadError("a WebSocket")
    narrow = replace(request, fields=(*_needed(request), *(each for each in granted if _CREDENTIAL.search(each[0]))))
    if request.get("if-range") != narrow.get("if-range"):  # a part of another version would spoil the file
        narrow = narrow.without("range")
    if request.method in ("GET", "HEAD"):
        if request.length:
            raise NoDownloadError(f"a {request.method} with a body")
        return narrow, body
    if request.method != "POST" or not re.fullmatch("[^?#;]*/git-upload-pack", request.path):
        raise NoDownloadError(f"a {request.method[:20]} request")
    return await _git_fetch(narrow, unpacked(body) if request.get("content-encoding") == "gzip" else body)


def _needed(request: Request) -> tuple[tuple[str, str], ...]:
    agent = _AGENT.match(request.get("user-agent"))
    fields = [("Host", request.get("host")), ("User-Agent", agent[0] if agent else "nightdesk")]
    for name, form in _HEADERS.items():
        if len(value := request.get(name)) <= HEADER_CHARS and re.fullmatch(form, value, re.ASCII):
            fields.append((name.title(), value))
    return tuple(fields)


async def _git_fetch(request: Request, body: Body) -> tuple[Request, Body]:
    """Return a checked git fetch and its body. As git does, give a short one a length and send a long one in chunks."""
    lines, start = _fetch_lines(body), b""
    request = request.having("Content-Type", _FETCH_TYPE)
    try:
        async for piece in lines:
            if len(start := start + piece) > HELD_BYTES:
                return request.having("Transfer-Encoding", "chunked"), _joined(start, lines)
    except ValueError:
        raise NoDownloadError("a POST that is not git's fetch") from None
    return request.having("Content-Length", str(len(start))), _joined(start, lines)


async def _fetch_lines(body: Body) -> Body:
    """Yield only whole lines that ask for objects or refs. Otherwise any upload could pass by using git's path."""
    held = b""
    async for data in body:
        held, at = held + data, 0
        while len(digits := held[at : at + 4]) == 4:
            if not re.fullmatch(rb"0[0-3][0-9a-f]{2}", digits):  # a line starts with its length, and none is long
                raise ValueError("not a line of git's")
            if at + (size := int(digits, 16)) > len(held):
                break
            line = held[at + 4 : at + size].decode("latin-1").removesuffix("\n")
            if size > 1 and not _FETCH_LINE.fullmatch(line):  # 0 and 1 are marks between parts
                raise ValueError("not a line of a fetch")
            at += max(size, 4)
        yield held[:at]
        held = held[at:]
    if held:
        raise ValueError("a line is cut short")


async def _joined(start: bytes, rest: Body) -> Body:
    yield start
    async for data in rest:
        yield data
