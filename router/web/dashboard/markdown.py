"""Turns anyone's Markdown into HTML that runs nothing and loads nothing. What can not be shown as meant stays text."""

import re
import threading
from collections.abc import Sequence
from functools import cache
from html import escape
from itertools import pairwise
from typing import Any

import nh3
from cachetools import TTLCache, cached
from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from nightdesk.router.channels.text.markup import has_too_many_brackets

_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)
_BARE_ADDRESS = re.compile(r"""(\bhttps?://[^\s<>"]*[^\s<>"'.,;:!?)\]])""")
_BAR = re.compile(r"(?<!\\)\|")
_NO_EMPHASIS = re.compile(r"__+|(?<=[A-Za-z0-9])\*+(?=[A-Za-z0-9])")  # as in __init__.py and 2*3*4
_HEADINGS, _CELLS = {"h3", "h4", "h5", "h6"}, {"th", "td"}
_TAGS = _HEADINGS | _CELLS | {"p", "br", "hr", "a", "em", "strong", "s", "span", "code", "pre", "blockquote"}
_TAGS |= {"ul", "ol", "li", "table", "thead", "tbody", "tr"}
_ATTRIBUTES = {"a": {"href", "title", "target"}, "ol": {"start"}, "pre": {"tabindex"}, "table": {"tabindex"}}
_ATTRIBUTES |= {tag: {"class"} for tag in ("span", *_CELLS)}
_DEEPEST = 20  # tags within each other. Far deeper ones have no width left, or are dropped by the parser
# A lexer's time can grow much faster than its text, so only these run, and only on so much of one answer.
_LANGUAGES = re.compile(
    r"(ba|z)?sh|shell|console|c|cpp|c\+\+|csharp|css|diff|dockerfile|go|hcl|html|ini|java|javascript|jsx?|json|kotlin"
    r"|make(file)?|php|py(thon)?|ruby|rust|sql|swift|terraform|toml|tsx?|typescript|xml|yaml"
)
_COLOURED_CHARS = 20_000
_COLOURED_LINE = 300
_LEAST_LINE = 20  # that a shorter one counts as, since blank lines are the slowest of all
_PLAIN_CHARS = 600
_KEPT_CHARS, _KEPT_SECONDS = 2**23, 300


@cached(TTLCache(_KEPT_CHARS, _KEPT_SECONDS, getsizeof=len), lock=threading.Lock())
def render(text: str) -> Markup:
    """Return the HTML, for an element of the class `markdown`. It is kept, as a live page asks again at each event."""
    off = ("link", "image") if has_too_many_brackets(text) else ()
    tokens = (parser := _parser(*off)).parse(text)
    if _drops_cells(tokens, text):
        tokens = _parser(*off, "table").parse(text)
    if any(token.level > _DEEPEST for token in tokens):
        return Markup('<p class="text">{}</p>').format(text)
    for token in tokens:
        if token.type in ("heading_open", "heading_close"):  # below the page's own
            token.tag = f"h{min(int(token.tag[1]) + 2, 6)}"
        elif style := token.attrs.pop("style", None):  # a cell's alignment, which the content policy would refuse
            token.attrSet("class", str(style).removeprefix("text-align:"))
        elif token.type == "table_open":
            token.attrSet("tabindex", 0)  # so that keys scroll it
    html = parser.renderer.render(tokens, parser.options, {"room": _COLOURED_CHARS, "links": 0})
    # The renderer escapes all text. This holds even if it, or a lexer, has a fault.
    schemes, rel = {"http", "https", "mailto"}, "noopener noreferrer nofollow"
    return Markup(nh3.clean(html, tags=_TAGS, attributes=_ATTRIBUTES, url_schemes=schemes, link_rel=rel))


def plain(text: str) -> str:
    """Return the start of the text without its marks, for a line that only says what it is about."""
    return str(render(text[:_PLAIN_CHARS]).striptags()) or text[:_PLAIN_CHARS]


def _drops_cells(tokens: Sequence[Token], text: str) -> bool:
    """Return whether a table's row has more cells than its head, as when one holds a command with a pipe."""
    lines, columns = re.split(r"\r\n?|\n", text), 0
    for before, token in pairwise(tokens):
        if token.type == "tr_open" and token.map:
            cells = len(_BAR.findall(lines[token.map[0]].strip("> \t").removeprefix("|").removesuffix("|")))
            columns = cells if before.type == "thead_open" else columns
            if cells > columns:
                return True
    return False


class _Renderer(RendererHTML):
    def fence(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        code, language = tokens[idx].content, "".join(tokens[idx].info.lower().split()[:1])
        shown = escape(code)
        lengths = [max(len(line), _LEAST_LINE) for line in code.split("\n")]
        if sum(lengths) <= env["room"] and max(lengths) <= _COLOURED_LINE and _LANGUAGES.fullmatch(language):
            env["room"] -= sum(lengths)
            lexer = get_lexer_by_name(language, stripnl=False, startinline=True)
            shown = highlight(code, lexer, HtmlFormatter(nowrap=True, classprefix="hl-"))
        return f'<pre tabindex="0"><code>{shown}</code></pre>\n'

    def code_block(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        return self.fence(tokens, idx, options, env)

    def link_open(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        env["links"] += 1
        return _link(tokens[idx].attrs["href"])

    def link_close(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        env["links"] -= 1
        return "</a>"

    def text(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        parts = [tokens[idx].content] if env["links"] else _BARE_ADDRESS.split(tokens[idx].content)
        return "".join(f"{_link(part)}{escape(part)}</a>" if n % 2 else escape(part) for n, part in enumerate(parts))

    def image(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        """Link to the image. Loading it would tell its host who reads this, and whatever its address spells."""
        image = tokens[idx]
        label = escape(f"Image: {image.content or image.attrs['src']}")
        return label if env["links"] else f"{_link(image.attrs['src'])}{label}</a>"


def _link(address: object) -> str:
    quoted = escape(str(address))
    return f'<a href="{quoted}" title="{quoted}" target="_blank">'


def _keep_marks(state: StateInline, silent: bool) -> bool:
    if marks := _NO_EMPHASIS.match(state.src, state.pos, state.posMax):
        state.pending += "" if silent else marks[0]
        state.pos = marks.end()
    return bool(marks)


class _Parser(MarkdownIt):
    def __init__(self, *off: str) -> None:
        # Tags stay text, and a line ends where it was ended, as in chat.
        super().__init__("js-default", {"html": False, "breaks": True}, renderer_cls=_Renderer)
        self.disable(["reference", *off])  # a line like `[error]: text` would vanish
        self.inline.ruler.before("emphasis", "keep_marks", _keep_marks)

    def validateLink(self, url: str) -> bool:  # noqa: N802
        return bool(_ADDRESS.match(url))


_parser = cache(_Parser)
