"""Converts a downloaded page to readable text."""

import re
from contextlib import suppress
from email.message import Message
from urllib.parse import urljoin

import webencodings
from lxml import etree

from nightdesk.router.channels.text import html_text

_BINARY = re.compile(r"(image/(?!svg)|audio/|video/|font/|application/(pdf|zip|gzip))", re.IGNORECASE)
_META_CHARSET = re.compile(rb"<meta[^<>]*charset=[\"']?([\w-]+)", re.IGNORECASE)


def is_binary(content_type: str) -> bool:
    return bool(_BINARY.match(content_type))


def convert(body: bytes, content_type: str, url: str) -> str | None:
    """Return the page as readable text, or None if it is not text."""
    header = Message()
    header["Content-Type"] = content_type
    is_html = header.get_content_subtype() in ("html", "xhtml+xml")
    meta = _META_CHARSET.search(body[:2048]) if is_html else None
    label = header.get_content_charset() or (meta[1].decode() if meta else "")
    text: str = webencodings.decode(body, webencodings.lookup(label) or webencodings.UTF8)[0]
    if "\0" in text[:8000]:
        return None
    return _from_html(text, url) if is_html else text


def _from_html(html: str, url: str) -> str:
    *kept, rest = f"{html}<".split("<", html_text.MAX_TAGS)
    page = html_text.parse("<".join(kept))
    title = " ".join(page.findtext("head/title", "").split())
    etree.strip_elements(page, "script", "style", "template", "svg", with_tail=False)
    base = page.xpath("string(/html/head/base/@href)")
    for link in page.xpath("//a[@href]"):
        target = link.attrib.pop("href")
        with suppress(ValueError):
            if not target.startswith(("#", "javascript:", "data:")):
                link.set("href", urljoin(urljoin(url, base), target))
    try:
        text = html_text.page_to_text(page)
    except RecursionError:
        text = page.text_content()
    cut = f"[The rest is left out: the page has more than {html_text.MAX_TAGS:,} tags.]" if rest else ""
    return "\n\n".join(filter(None, (title, text, cut)))
