"""What may be sent to a host that is for downloads only. An index or a forge takes uploads with anyone's token."""

import re
import zlib
from dataclasses import replace
from urllib.parse import unquote

from .proxy_http import Body, Request

URL_CHARS = 4096  # the signed addresses that indexes redirect to are long
HEADER_CHARS = 512
FETCH_BYTES = 8 * 2**20  # git asks for each commit or file in 50 bytes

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
    """Says what the request is instead."""


async def narrowed(request: Request, body: Body) -> tuple[Request, bytes]:
    """The request with only what a download needs, and its body."""
    if len(request.path) > URL_CHARS:
        raise NoDownloadError(f"an address of over {URL_CHARS} characters")
    query = unquote(request.path.partition("?")[2]).lower()
    if "service=git-receive-pack" in query:
        raise NoDownloadError("a push")
    if re.search("(^|[&;])(_method|[$_]?(x-)?(http-?)?method-?override|[$]httpmethod)=", query):
        raise NoDownloadError("a request that overrides its method")
    if "websocket" in request.get("upgrade").lower():
        raise NoDownloadError("a WebSocket")
    narrow = replace(request, fields=_needed(request))
    if request.get("if-range") != narrow.get("if-range"):  # a part of another version would spoil the file
        narrow = narrow.without("range")
    if request.method in ("GET", "HEAD"):
        if request.length:
            raise NoDownloadError(f"a {request.method} with a body")
        return narrow, b""
    if request.method != "POST" or not re.fullmatch("[^?#;]*/git-upload-pack", request.path):
        raise NoDownloadError(f"a {request.method[:20]} request")
    wishes = await _git_fetch(body, packed=request.get("content-encoding") == "gzip")
    return narrow.having("Content-Type", _FETCH_TYPE).having("Content-Length", str(len(wishes))), wishes


def _needed(request: Request) -> tuple[tuple[str, str], ...]:
    agent = _AGENT.match(request.get("user-agent"))
    fields = [("Host", request.get("host")), ("User-Agent", agent[0] if agent else "nightdesk")]
    for name, form in _HEADERS.items():
        if len(value := request.get(name)) <= HEADER_CHARS and re.fullmatch(form, value, re.ASCII):
            fields.append((name.title(), value))
    return tuple(fields)


async def _git_fetch(body: Body, *, packed: bool) -> bytes:
    """Read whole before any is sent, or a path that merely ends like git's would take any upload."""
    content = bytearray()
    async for data in body:
        content += data
        if len(content) > FETCH_BYTES:
            raise NoDownloadError(f"a request of over {FETCH_BYTES} bytes")
    try:
        wishes = zlib.decompressobj(31).decompress(content, FETCH_BYTES) if packed else bytes(content)
    except zlib.error:
        wishes = b""
    if not (wishes and is_git_fetch(wishes)):
        raise NoDownloadError("a POST that is not git's fetch")
    return wishes


def is_git_fetch(wishes: bytes) -> bool:
    """Whether it is all lines of git's protocol, each led by its length, that ask for objects or refs."""
    at = 0
    while at < len(wishes):
        if not re.fullmatch(rb"[0-9a-f]{4}", digits := wishes[at : at + 4]):
            return False
        size = int(digits, 16)
        line = wishes[at + 4 : at + size].decode("latin-1").removesuffix("\n")
        if size > 1 and not _FETCH_LINE.fullmatch(line):  # 0 and 1 are marks between parts
            return False
        at += max(size, 4)
    return at == len(wishes)
