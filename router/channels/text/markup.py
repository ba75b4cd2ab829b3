"""Parses Markdown into a flat list of styled spans, which each chat writes in its own markup.

A long answer is cut once it is spans, so code stays code and bold stays bold on both sides of a cut.
"""

import bisect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, takewhile
from urllib.parse import unquote

from markdown_it import MarkdownIt
from markdown_it.token import Token

from nightdesk.router.channels.text import emphasis
from nightdesk.router.channels.text.emphasis import ATOM
from nightdesk.router.channels.text.splitting import longest_fit

# A line like `[error]: text` is no link's definition here, and emphasis is found by our own rule.
_OFF = ["reference", "emphasis", "strikethrough", "text_join"]
_PARSER = MarkdownIt("js-default").disable(_OFF)
# Looking for links takes minutes in a text that is mostly brackets, so there they stay as they were written.
_LINKLESS = MarkdownIt("js-default").disable([*_OFF, "link", "image"])
_MAX_BRACKETS = 200  # that are not closed at once
_WHOLE_LINK = re.compile(r"\[[^][]*\](?!\()|\[[^][]*\]\([^][()\s]*\)")
_MAX_ADDRESS = 1500  # a longer one might not fit a message, so it is text
_STRIDE = 32  # characters. A part may be this much shorter than it could be, which saves measuring
_BAR = re.compile(r"(?<!\\)\|")
_WORD = re.compile(r"\S+")
_KEEPS_BACKSLASHES = re.compile(r"\\[A-Za-z0-9]|\\\.\S|\b[A-Za-z]:\\")  # a Windows path, or a regular expression


@dataclass(frozen=True)
class Span:
    text: str
    styles: tuple[str, ...] = ()  # of strong, em and s, the outermost first
    code: bool = False
    block: str | None = None  # for a block of code: its language, or ""
    link: str = ""
    quoted: bool = False


@dataclass(frozen=True)
class Chat:
    """The ways in which chats' markup differs."""

    link: re.Pattern[str]  # the addresses that may be links
    indent: str  # of a list within a list
    links_images: bool


def has_too_many_brackets(markdown: str) -> bool:
    return _WHOLE_LINK.sub("", markdown).count("[") >= _MAX_BRACKETS


def read(markdown: str, chat: Chat) -> list[Span]:
    """Return the text's spans. Only a blank text has none, since chats refuse an empty message."""
    parser = _LINKLESS if has_too_many_brackets(markdown) else _PARSER
    spans = _trimmed(list(_blocks(iter(parser.parse(markdown)), re.split(r"\r\n?|\n", markdown), chat)))
    return spans or _trimmed([Span(markdown)])


def cut(spans: Sequence[Span], fits: Callable[[list[Span]], bool]) -> Iterator[list[Span]]:
    """Split spans into parts that fit, at the widest gap in each part's second half. A repeat gives the same parts."""
    text, starts = "".join(span.text for span in spans), [0, *accumulate(len(span.text) for span in spans)]

    def between(start: int, end: int) -> list[Span]:
        first = bisect.bisect_right(starts, start) - 1
        within = list(spans[first : bisect.bisect_left(starts, end)])
        within[-1] = replace(within[-1], text=within[-1].text[: end - starts[first + len(within) - 1]])
        within[0] = replace(within[0], text=within[0].text[start - starts[first] :])
        return _trimmed(within)

    def end_from(start: int) -> int:
        end = start + longest_fit(len(text) - start, lambda size: fits(between(start, start + size)), _STRIDE)
        if end == len(text):
            return end
        half = (start + end) // 2
        end = next((at + len(gap) for gap in ("\n\n", "\n", " ") if (at := text.rfind(gap, half, end)) > start), end)
        last = bisect.bisect_right(starts, end) - 1
        whole = last < len(spans) and (spans[last].code or spans[last].link) and starts[last] > half
        return starts[last] if whole else end

    start = 0
    while start < len(text):
        if part := between(start, end := end_from(start)):
            yield part
        start = end


def _trimmed(spans: list[Span]) -> list[Span]:
    """Return the spans without white space at either end, except a code block's indentation."""
    filled = [at for at, span in enumerate(spans) if span.text.strip()]
    if not filled:
        return []
    spans = spans[filled[0] : filled[-1] + 1]
    spans[0] = replace(spans[0], text=spans[0].text.lstrip(None if spans[0].block is None else "\n"))
    spans[-1] = replace(spans[-1], text=spans[-1].text.rstrip())
    return [span for span in spans if span.text]


def _blocks(tokens: Iterator[Token], source: Sequence[str], chat: Chat) -> Iterator[Span]:
    gap, lists, quotes = "", 0, 0  # `gap` is owed before the next text
    heading = was_quoted = False
    for token in tokens:
        spans: list[Span] = []
        match token.type:
            case "inline":
                spans = _inline(token.children or [], chat, ("strong",) if heading else ())
            case "fence" | "code_block" if token.content.strip():
                language = re.match(r"[\w+#-]{0,30}", token.info.strip())
                spans = [Span(token.content.rstrip("\n"), block=language[0] if language else "")]
            case "table_open":
                inner = list(takewhile(lambda each: each.type != "table_close", tokens))
                spans = [Span(_table(inner, source[slice(*token.map or (0,))], chat), block="")]
            case "hr":
                spans = [Span("———")]
            case "heading_open" | "heading_close":
                heading = token.nesting > 0
            case "bullet_list_open" | "ordered_list_open" | "bullet_list_close" | "ordered_list_close":
                lists += token.nesting
                gap = gap if lists else "\n\n"
            case "list_item_open":
                marker = f"{token.info}{token.markup} " if token.info else "• "
                spans = [Span((chat.indent * (lists - 1) if gap else "") + marker)]
            case "list_item_close":
                gap = "\n"
            case "blockquote_open" | "blockquote_close":
                quotes += token.nesting
                was_quoted &= quotes > 0
        if any(span.text.strip() for span in spans):
            yield Span(gap, quoted=was_quoted)
            yield from (replace(span, quoted=quotes > 0) for span in spans)
            gap, was_quoted = "" if token.type == "list_item_open" else "\n" if lists else "\n\n", quotes > 0


def _inline(tokens: Sequence[Token], chat: Chat, styles: tuple[str, ...]) -> list[Span]:
    text, atoms = _flattened(tokens, chat)
    spans, active, done = list[Span](), list(styles), 0
    for mark in (*emphasis.marks(text), emphasis.Mark(len(text), len(text))):
        now = tuple(dict.fromkeys(active))
        for piece in filter(None, re.split(f"({ATOM})", text[done : mark.start])):
            spans.append(replace(next(atoms), styles=now) if piece == ATOM else Span(piece, now))
        active += mark.opens
        for style in mark.closes:
            active.remove(style)
        done = mark.end
    joined: list[Span] = []
    for form, group in groupby(spans, lambda span: replace(span, text="")):
        alike = list(group)
        joined += alike if form.code or form.link else [replace(form, text="".join(span.text for span in alike))]
    return joined


def _flattened(children: Sequence[Token], chat: Chat) -> tuple[str, Iterator[Span]]:
    """Return the text in which to look for emphasis, and the span that each `ATOM` in it stands for."""
    source = [token.markup if token.type == "text_special" else token.content or " " for token in children]
    verbatim = [word.span() for word in _WORD.finditer("".join(source)) if _KEEPS_BACKSLASHES.search(word[0])]
    verbatim_at = {at for span in verbatim for at in range(*span)}
    text, atoms = [""], list[Span]()
    tokens = zip(children, accumulate(map(len, source), initial=0), strict=False)
    for token, at in tokens:
        if token.type == "text":
            text += [token.content] if token.content else []
            continue
        if token.tag == "br":
            text.append("\n")
            continue
        if token.type == "link_open":
            inner = [each for each, _ in takewhile(lambda each: each[0].type != "link_close", tokens)]
            label = "".join(each.content for each in inner) if token.info == "auto" else _plain(inner, chat)
            atoms.append(_link(label, str(token.attrs["href"]), chat, text[-1][-1:]))
        elif token.type == "image":
            label, address = token.content, str(token.attrs["src"])
            atoms.append(_link(label, address, chat, "") if chat.links_images else Span(f"{label} ({address})"))
        elif token.type == "code_inline":
            atoms.append(Span(token.content, code=True))
        else:
            atoms.append(Span(token.markup if at in verbatim_at else token.content))
        text.append(ATOM)
    return "".join(text), iter(atoms)


def _link(label: str, address: str, chat: Chat, before: str) -> Span:
    if chat.link.match(address) and len(address) <= _MAX_ADDRESS:
        return Span(label.replace("\n", " ").strip() or address, link=address)
    if re.match(r"[A-Za-z0-9_\])]", before):  # a call, as in handlers[name](event)
        return Span(f"[{label}]({unquote(address)})")
    same = label == unquote(address).removeprefix("mailto:")
    return Span(f"{label} ({address})" if label and address and not same else label or address)


def _plain(tokens: Sequence[Token], chat: Chat) -> str:
    spans = _inline(tokens, chat, ())
    return "".join(span.text + (f" ({span.link})" if span.link not in ("", span.text) else "") for span in spans)


def _table(tokens: Sequence[Token], lines: Sequence[str], chat: Chat) -> str:
    """Return a table as lined-up columns, to be shown as code, since chats have no tables."""
    rows: list[list[str]] = []
    for token in tokens:
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline":
            rows[-1].append(_plain(token.children or [], chat))
    if any(len(_BAR.findall(line.strip(" >").strip("|"))) >= len(rows[0]) for line in lines):
        return "\n".join(lines)  # a bar in a cell made one cell too many, and the parser has dropped the last
    widths = [min(30, max(map(len, column))) for column in zip(*rows, strict=True)]
    return "\n".join(" | ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
