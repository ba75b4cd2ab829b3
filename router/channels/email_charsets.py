"""Bytes as text, in the charset that a mail names. Mail programs name one, and then use Windows' superset of it."""

import base64
import codecs
import re
from contextlib import suppress
from email.errors import HeaderParseError
from email.header import decode_header
from email.headerregistry import HeaderRegistry
from unicodedata import normalize

import webencodings

from nightdesk.shared.text import clean

_UNSTRUCTURED = HeaderRegistry(use_default_map=False)
_WORD = r"=\?[!->@-~]+\?[BbQq]\?[ ->@-~]*\?="
_ENCODED_WORDS = re.compile(rf"{_WORD}(?:[ \t]*{_WORD})*")
# Where browsers refuse a charset or read it otherwise than mail means it.
_NOT_AS_ON_THE_WEB = ("replacement", "x-user-defined", "utf-16le", "utf-16be", "iso-2022-kr", "hz-gb-2312")
# By Python's name for a codec: those to try in its place. `idna` and `punycode` are no charsets.
_WIDER = {
    "iso8859-1": ["cp1252"],
    "gb2312": ["gb18030"],
    "gbk": ["gb18030"],
    "euc_kr": ["cp949"],
    "shift_jis": ["cp932"],
    "big5": ["cp950", "big5hkscs"],
    "big5hkscs": ["big5hkscs", "cp950"],
    "euc_jp": ["euc_jp", "euc_jis_2004"],
    "iso2022_jp": ["iso2022_jp_ext", "iso2022_jp_2004"],
    **{name: ["utf-8-sig"] for name in ("ascii", "utf-8", "idna", "punycode")},
}


def codecs_for(label: str) -> list[str]:
    """The likeliest first. An unknown label, such as `unknown-8bit`, says as much as none."""
    label = re.split("[(*]", label)[0].strip()
    names = []
    with suppress(LookupError, ValueError):
        names.append(codecs.lookup(label).name)
    web = webencodings.lookup(clean(label))
    if web and web.name not in _NOT_AS_ON_THE_WEB and not set(names) & set(_WIDER):
        names.insert(0, web.codec_info.name)
    return [wider for name in names or ["utf-8"] for wider in _WIDER.get(name, [name])]


def decode(content: bytes, label: str) -> str:
    names = codecs_for(label)
    for name in names:
        with suppress(UnicodeDecodeError):
            return _respelled(content, name).decode(name)
    return content.decode(names[0], errors="replace")


def _respelled(content: bytes, codec: str) -> bytes:
    """Windows' characters that Python knows only by other bytes: the euro sign in Chinese, and ① in Japanese."""
    if codec == "gb18030" and b"\x80" in content:
        return re.sub(rb"(?s)((?:[\x81-\xfe].)++)|\x80", lambda found: found[1] or b"\xa2\xe3", content)
    return content.replace(b"\x1b$B", b"\x1b$(Q") if codec == "iso2022_jp_2004" else content


def words(value: str) -> str:
    """A header's text on one line. The library takes labels narrowly, so it is given UTF-8."""
    text = str(_UNSTRUCTURED("text", _ENCODED_WORDS.sub(_in_utf8, value)))
    return " ".join(normalize("NFC", clean(text)).split())


def _in_utf8(run: re.Match[str]) -> str:
    """Neighbours in one charset are decoded together, since a character may be split between them."""
    try:
        text = "".join(decode(content, label or "") for content, label in decode_header(run[0]))
    except (HeaderParseError, LookupError, ValueError):
        return run[0]
    content = clean(text).replace("\ufeff", "").encode()
    return f"=?utf-8?b?{base64.b64encode(content).decode()}?="
