"""The forms in which a secret may be printed. The service looks for them in results, and the daemon in its logs."""

import base64
import json
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus, unquote

SHORTEST = 8
PIECE = 12  # any run of this many characters of a secret is hidden, wherever it stands
URL = re.compile(
    r"(?:[a-z][a-z0-9+.:-]{0,30}://|(?<!\S)//(?=[\w-]+\.))"  # .npmrc leaves the scheme out
    r"""(?P<user>[^\s"]*@)?(?:[\w.-]+|\[[0-9a-f:.]+\])(?::\d+)?"""
    r"""(?P<path>/[^\s"?#;:]*)?(?P<rest>[?#;:][^\s"]*)?(?![^\s"])""",
    re.IGNORECASE,
)
# A host with no scheme, where the text before or after it shows that it is one: in a login, a .netrc or a DSN.
_NAME = r"(?:[a-z0-9-]{1,63}\.){1,8}[a-z]{2,24}"
_HOST = re.compile(
    rf"""(?:@|@tcp\(|(?i:\b(?:host|server)=|\bmachine )){_NAME}(?![^\s"/:;,)])|(?:^|"){_NAME}(?:/(?=:_)|(?=": ?\{{))"""
)
_TOKEN = re.compile(r"(?=[^/]*[A-Z\d])[^/]{16,}")  # a step of a path that is no mere word


def spellings(value: str) -> set[str]:
    raw = value.encode()
    plain = {value, quote(value, safe=""), quote(value), quote_plus(value), json.dumps(value)[1:-1], raw.hex()}
    encoded = set(in_base64(raw))
    return plain | encoded | {each.replace("+", "-").replace("/", "_") for each in encoded}


def in_base64(raw: bytes) -> Iterator[str]:
    """Yield the certain part of the base64 of `raw`, for each of three places where it can start in a longer text."""
    for shift in range(3):
        encoded = base64.b64encode(b"\0" * shift + raw).decode()
        yield encoded[(shift * 4 + 2) // 3 : (shift + len(raw)) * 4 // 3]


def private_parts(value: str) -> list[str]:
    """Return the parts of a secret that are masked even in pieces: all but addresses, which logs are full of."""
    keys: list[str] = []
    others: list[str] = []  # a short one, such as the password "postgres", may well be an ordinary word
    end = 0
    for url in URL.finditer(value):
        user, path, rest = (url[name] or "" for name in ("user", "path", "rest"))
        password = user.partition(":")[2].removesuffix("@")
        # With no key before or after it, the path is the key, as in a webhook's address.
        has_key = password or rest or len(user) > SHORTEST or url[0] != value
        in_path = _TOKEN.findall(path) if has_key and "/" not in user else [path[1:]]
        keys += [user] if password else []
        keys += [part for part in (user, *in_path, rest[1:]) if len(part) >= SHORTEST]
        others += [value[end : url.start()], password, unquote(password)]
        end = url.end()
    if not (end or _HOST.search(value)):
        return [value]
    parts = [part for other in (*others, value[end:]) for part in _HOST.split(other)]
    return [*keys, *(part for part in parts if len(part) >= (PIECE if end else SHORTEST))]
