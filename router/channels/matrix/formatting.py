"""Markdown as the content of Matrix messages: HTML, and plain text for clients that show none.

Each tag comes from a span's style, and all else is escaped.
"""

import html
import json
import re
from collections.abc import Sequence
from itertools import groupby
from urllib.parse import quote

from nightdesk.router.channels.matrix.api import Json
from nightdesk.router.channels.text import markup
from nightdesk.router.channels.text.markup import Span
from nightdesk.shared.domain.team.places import Mention

_MAX_BYTES = 40_000  # a whole event may have 65,536, with its relations and signatures
_TAGS = {"strong": "strong", "em": "em", "s": "del"}
_CHAT = markup.Chat(re.compile(r"https?://|mailto:", re.IGNORECASE), indent="\u00a0" * 4, links_images=True)


def parts(markdown: str, mentions: Sequence[Mention] = (), footer: str = "") -> list[Json]:
    """Return the contents of the messages that a text takes. No markup in the text can swallow the `footer`."""
    called = [span for each in mentions for span in (Span(each.name, link=link_to(each.account)), Span(" "))]
    spans = [*called, *markup.read(markdown, _CHAT), *([Span(f"\n\n{footer}")] if footer else [])]
    return [_content(part) for part in markup.cut(spans, _fits)]


def link_to(account: str) -> str:
    return f"https://matrix.to/#/{quote(account, safe='@:')}"


def _fits(spans: Sequence[Span]) -> bool:
    return len(json.dumps(_content(spans), ensure_ascii=False).encode()) <= _MAX_BYTES


def _content(spans: Sequence[Span]) -> Json:
    groups = ((quoted, "".join(map(_html, group))) for quoted, group in groupby(spans, lambda span: span.quoted))
    written = "".join(f"<blockquote>{text}</blockquote>" if quoted else text for quoted, text in groups)
    # Blocks bring their own margins.
    written = re.sub(r"(?:<br>){0,2}(</?(?:pre|blockquote)>)(?:<br>){0,2}", r"\1", written)
    plain = "".join(map(_plain, spans))
    return {"msgtype": "m.text", "body": plain, "format": "org.matrix.custom.html", "formatted_body": written}


def _plain(span: Span) -> str:
    if span.block is not None:
        return f"```{span.block}\n{span.text}\n```"
    if span.code:
        return f"`{span.text}`"
    is_shown = span.link in ("", span.text) or span.link.startswith(link_to("@"))
    return span.text if is_shown else f"{span.text} ({span.link})"


def _html(span: Span) -> str:
    text = html.escape(span.text, quote=False)
    if span.block is not None:
        language = f' class="language-{span.block}"' if span.block else ""
        return f"<pre><code{language}>{text}</code></pre>"
    text = f"<code>{text}</code>" if span.code else text.replace("\n", "<br>")
    for style in reversed(span.styles):
        text = f"<{_TAGS[style]}>{text}</{_TAGS[style]}>"
    return f'<a href="{html.escape(span.link)}">{text}</a>' if span.link else text
