"""Markdown to Slack's mrkdwn.

Every mention in mrkdwn starts with `<`. All text is escaped, and the only `<` in a part opens a web or mail link.
mrkdwn has no way to escape its markers, and heeds them only at the edge of a word and within one line.
"""

import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from nightdesk.router.channels.text import markup
from nightdesk.router.channels.text.markup import Span

MAX_PART = 3000  # what a section block holds, so that any part can carry buttons

_CHAT = markup.Chat(re.compile(r"(https?://|mailto:)[^\s<>|]+$", re.IGNORECASE), indent="    ", links_images=True)
_MARKS = {"strong": "*", "em": "_", "s": "~"}
_EDGE = "\0"  # stands outside each marker, until its neighbour is known
_WORD = re.compile(r"https?://[^\s<>|]+|[!-~]+")
_OPENS = re.compile(r"(?<![A-Za-z0-9/\\*_~])[*_~](?=\S)")
_CLOSES = re.compile(r"(?<=\S)[*_~](?![A-Za-z0-9])")


def parts(markdown: str) -> list[str]:
    """Return the text as Slack messages. Slack doesn't name its unit of length, so this counts in the strictest."""
    pieces = markup.cut(markup.read(markdown, _CHAT), lambda p: len(_written(p).encode("utf-16-le")) <= 2 * MAX_PART)
    return list(map(_written, pieces))


def mentioning(accounts: Sequence[str], part: str) -> str:
    """Return the part with mentions before it. A quotation or a block of code has to begin its own line."""
    mentions = " ".join(f"<@{escape(account.upper())}>" for account in accounts)
    return mentions + ("\n" if part.startswith((">", "```")) else " ") + part if mentions else part


def escape(text: str) -> str:
    return html.escape(text, quote=False)


def _written(spans: Sequence[Span]) -> str:
    written = []
    for (quoted, is_block), group in groupby(spans, lambda span: (span.quoted, span.block is not None)):
        if is_block:
            written.append(_block("".join(span.text for span in group)))
            continue
        lines = [_line(line) for line in _lines(group)]
        if quoted:
            begun = bool(written) and not written[-1].endswith("\n")
            lines = [line if (at == 0 and begun) else f"> {line}" for at, line in enumerate(lines)]
        written.append("\n".join(lines))
    return "".join(written)


def _lines(spans: Iterator[Span]) -> list[list[Span]]:
    lines: list[list[Span]] = [[]]
    for span in spans:
        first, *rest = span.text.split("\n")
        lines[-1].append(replace(span, text=first) if rest else span)
        lines += [[replace(span, text=text)] for text in rest]
    return lines


def _line(spans: list[Span]) -> str:
    """Write one line. A marker inside a word, or in a script without spaces, needs a zero-width space beside it."""
    plain = "".join(span.text for span in spans)
    if {*"*_~()"}.isdisjoint(plain) and not any(span.styles or span.code or span.link for span in spans):
        return escape(plain)
    text = _styled(list(_guarded(spans)), list(_MARKS))

    def edge(found: re.Match[str]) -> str:
        around = text[found.start() - 1 : found.start()] + text[found.end() : found.end() + 1]
        touches = any(each.isalnum() or each == "/" or not (each.isascii() or each.isspace()) for each in around)
        return "\u200b" if touches or len(found[0]) > 1 else ""

    return re.sub(f"{_EDGE}+", edge, text)


def _styled(spans: list[Span], styles: list[str]) -> str:
    if not (styles and any(span.styles for span in spans)):
        return "".join(map(_span, spans))
    written, mark = [], _MARKS[styles[0]]
    for has_it, group in groupby(spans, lambda span: styles[0] in span.styles):
        text = _styled(list(group), styles[1:])
        inner = text.strip()
        written.append(text.replace(inner, f"{_EDGE}{mark}{inner}{mark}{_EDGE}", 1) if has_it and inner else text)
    return "".join(written)


def _guarded(spans: list[Span]) -> Iterator[Span]:
    """Yield the spans, making code of any word whose own markers Slack would pair, or a link if it is an address."""
    line = "".join(" " * len(span.text) if span.code or span.link else span.text for span in spans)
    last = {found[0]: found.start() for found in _CLOSES.finditer(line)}
    last |= {_MARKS[style]: len(line) for span in spans for style in span.styles}
    offset = 0
    for span in spans:
        done, own = 0, {_MARKS[style] for style in span.styles}
        for word in () if span.code or span.link else _WORD.finditer(span.text):
            start, end = _core(word)
            text = span.text[start:end]
            opens = any(last.get(found[0], 0) > offset + start + found.end() for found in _OPENS.finditer(text))
            if _CHAT.link.match(text):
                guard = Span(text, span.styles, link=text) if text.isascii() and (own or {*"*_~()"} & {*text}) else None
            else:
                guard = Span(text, span.styles, code=True) if opens or own & {*_CLOSES.findall(text)} else None
            if guard:
                yield from (replace(span, text=span.text[done:start]), guard)
                done = end
        yield replace(span, text=span.text[done:]) if done else span
        offset += len(span.text)


def _core(word: re.Match[str]) -> tuple[int, int]:
    """Return a word's start and end, without the sentence's punctuation."""
    text = word[0].lstrip("(\"'")
    start, text = word.end() - len(text), text.rstrip(".,:;!?\"'")
    surplus = min(text.count(")") - text.count("("), len(text) - len(text.rstrip(")")))
    return start, start + len(text) - max(0, surplus)


def _span(span: Span) -> str:
    if span.link and span.text:
        return f"<{escape(span.link)}>" if span.text == span.link else f"<{escape(span.link)}|{escape(span.text)}>"
    if span.code and "`" in span.text:
        return _block(span.text)
    return f"{_EDGE}`{escape(span.text)}`{_EDGE}" if span.code and span.text.strip() else escape(span.text)


def _block(text: str) -> str:
    # mrkdwn has one length of fence, so one inside the code is broken up with a zero-width space.
    return "```\n" + re.sub(r"``(?=`)", "``\u200b", escape(text)) + "\n```"
