"""Markdown as Telegram's HTML, which has a few inline tags and no lists, headings or tables.

Telegram refuses a whole message for one bad tag. So each tag comes from a span's style, and all else is escaped.
"""

import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from nightdesk.router.channels.text import markup
from nightdesk.router.channels.text.markup import Span
from nightdesk.shared.domain.team.places import Mention

_MAX_UNITS = 4096  # of UTF-16, once the tags are gone
_MAX_BYTES = 32_768  # with them
_MAX_TAGS = 100  # any more are ignored

_TAGS = {"strong": "b", "em": "i", "s": "s"}
# Telegram forgets the target of a link that it doesn't take for a web address, and `tg:` links can mention people.
_WEB_ADDRESS = re.compile(r"https?://[\w-]+(\.[\w-]+)+(:\d+)?([/?#]|$)", re.IGNORECASE)
_USERNAME = re.compile(r"https?://\S+|(?<!\w)(@[A-Za-z0-9_]{2,32})(?!\w)")
_CHAT = markup.Chat(_WEB_ADDRESS, indent="   ", links_images=False)


def parts(markdown: str, mentions: Sequence[Mention] = ()) -> list[str]:
    spans = [quiet for span in markup.read(markdown, _CHAT) for quiet in _quiet(span)]
    called = [span for each in mentions for span in (Span(each.name, link=f"tg://user?id={each.account}"), Span(" "))]
    return [_written(part) for part in markup.cut([*called, *spans], _fits)]


def _quiet(span: Span) -> Iterator[Span]:
    """Yield the span with each @username as code. Anywhere else, Telegram would notify its owner."""
    done = 0
    for found in () if span.code or span.link or span.block is not None else _USERNAME.finditer(span.text):
        if found[1]:
            yield from [replace(span, text=span.text[done : found.start()])] if found.start() > done else []
            yield replace(span, text=found[1], code=True)
            done = found.end()
    if done < len(span.text):
        yield replace(span, text=span.text[done:])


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
