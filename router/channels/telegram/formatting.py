"""Markdown as Telegram's HTML, which has a few inline tags and no lists, headings or tables.

Telegram refuses a whole message for one bad tag. So each tag comes from a span's style, and all else is escaped.
"""

import html
import re
from collections.abc import Sequence
from itertools import groupby

from nightdesk.router.channels.text import markup
from nightdesk.router.channels.text.markup import Span

_MAX_UNITS = 4096  # of UTF-16, once the tags are gone
_MAX_BYTES = 32_768  # with them
_MAX_TAGS = 100  # any more are ignored

_TAGS = {"strong": "b", "em": "i", "s": "s"}
# Telegram forgets the target of a link that it doesn't take for a web address, and `tg:` links can mention people.
_WEB_ADDRESS = re.compile(r"https?://[\w-]+(\.[\w-]+)+(:\d+)?([/?#]|$)", re.IGNORECASE)
_CHAT = markup.Chat(_WEB_ADDRESS, indent="   ", links_images=False)


def parts(markdown: str) -> list[str]:
    return [_written(part) for part in markup.cut(markup.read(markdown, _CHAT), _fits)]


def escape(text: str) -> str:
    return html.escape(text, quote=False).replace('"', "&quot;")


def _fits(spans: Sequence[Span]) -> bool:
    written = _written(spans)
    return (
        sum(len(span.text.encode("utf-16-le")) for span in spans) <= 2 * _MAX_UNITS
        and len(written.encode()) <= _MAX_BYTES
        and written.count("</") <= _MAX_TAGS
    )


def _written(spans: Sequence[Span]) -> str:
    groups = ((quoted, "".join(map(_span, group))) for quoted, group in groupby(spans, lambda span: span.quoted))
    return "".join(f"<blockquote>{text}</blockquote>" if quoted else text for quoted, text in groups)


def _span(span: Span) -> str:
    """Write one span as HTML. Each gets its own tags, because code may not stand inside any other tag."""
    text = escape(span.text)
    if span.block is not None:
        return f'<pre><code class="language-{span.block}">{text}</code></pre>' if span.block else f"<pre>{text}</pre>"
    if span.code:
        return f"<code>{text}</code>"
    for style in span.styles:
        text = f"<{_TAGS[style]}>{text}</{_TAGS[style]}>"
    return f'<a href="{escape(span.link)}">{text}</a>' if span.link else text
