"""Decodes a mail's bytes in the charset that it names, or in Windows' superset, which mail programs really use."""

import base64
import codecs
import re
from contextlib import suppress
from email.errors import HeaderParseError
from email.header import decode_header
from email.headerregistry import HeaderRegistry
from unicodedata import normalize

import webencodings

from nightdesk.shared.base.text import clean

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
    "iso2022_jp": ["iso2022_jp_ext"],
    **{name: ["utf-8-sig"] for name in ("ascii", "utf-8", "idna", "punycode")},
}


def codecs_for(label: str) -> list[str]:
    """Return the codecs to try for a charset, likeliest first. An unknown one, such as `unknown-8bit`, is UTF-8."""
    label = re.split("[(*]", label)[0].strip()
    names = []
    with suppress(LookupError, ValueError):
        names.append(codecs.lookup(label).name)
    web = webencodings.lookup(clean(label)) or webencodings.lookup(clean(label).lower().removeprefix("x-"))
    if web and web.name not in _NOT_AS_ON_THE_WEB and not set(names) & set(_WIDER):
        names.insert(0, web.codec_info.name)
    return [wider for name in names or ["utf-8"] for wider in _WIDER.get(name, [name])]


def decode(content: bytes, label: str) -> str:
    names = codecs_for(label)
    if names[0] in ("euc_jp", "iso2022_jp_ext"):
        codecs.register_error("windows-jis", _windows_jis)
        return content.decode(names[0], errors="windows-jis")
    for name in names:
        with suppress(UnicodeDecodeError):
            return _respelled(content, name).decode(name)
    return content.decode(names[0], errors="replace")


def _respelled(content: bytes, codec: str) -> bytes:
    """Replace Windows' one-byte euro sign in Chinese text with the two bytes that Python's codec knows."""
    if codec == "gb18030" and b"\x80" in content:
        return re.sub(rb"(?s)((?:[\x81-\xfe].)++)|\x80", lambda found: found[1] or b"\xa2\xe3", content)
    return content


def _windows_jis(error: UnicodeError) -> tuple[str, int]:
    """Decode one of Windows' Japanese characters, such as ① or 髙, which Python knows only in Shift JIS."""
    assert isinstance(error, UnicodeDecodeError)
    pair = error.object[error.start : error.start + 2]
    if re.fullmatch(rb"[\xa1-\xfe]{2}" if error.encoding == "euc_jp" else rb"[!-~]{2}", pair):
        row, cell = (byte & 0x7F for byte in pair)
        lead = (row + 1) // 2 + (0x70 if row < 0x5F else 0xB0)
        trail = cell + (0x1F + (cell >= 0x60) if row % 2 else 0x7E)
        return bytes([lead, trail]).decode("cp932", errors="replace")[0], error.start + 2
    return "\ufffd", error.end


def words(value: str) -> str:
    """Return a header's decoded text on one line. The library knows few charsets, so it is given UTF-8."""
    text = str(_UNSTRUCTURED("text", _ENCODED_WORDS.sub(_in_utf8, value)))
    return " ".join(normalize("NFC", clean(text)).split())


def _in_utf8(run: re.Match[str]) -> str:
    """Re-encode adjacent encoded words as one in UTF-8. They are decoded together, as a character may span two."""
    try:
        text = "".join(decode(content, label or "") for content, label in decode_header(run[0]))
    except (HeaderParseError, LookupError, ValueError):
        return run[0]
    content = clean(text).replace("\ufeff", "").encode()
    return f"=?utf-8?b?{base64.b64encode(content).decode()}?="
