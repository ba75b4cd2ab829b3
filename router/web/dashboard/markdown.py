"""Turns anyone's Markdown into HTML that runs nothing, loads nothing and hides none of its text."""

import re
import threading
from collections.abc import Sequence
from html import escape
from typing import Any

from cachetools import TTLCache, cached
from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from nightdesk.router.channels.text.markup import has_too_many_brackets

_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)
_DEEPEST = 20  # tags within each other. Far deeper ones have no width left, or are dropped by the parser
# A lexer's time can grow much faster than its text, so only these run, and only on so much of one answer.
_LANGUAGES = re.compile(
    r"(ba|z)?sh|shell|console|c|cpp|c\+\+|csharp|css|diff|dockerfile|go|hcl|html|ini|java|javascript|jsx?|json|kotlin"
    r"|make(file)?|php|py(thon)?|ruby|rust|sql|swift|terraform|toml|tsx?|typescript|xml|yaml"
)
_COLOURED_CHARS = 20_000
_COLOURED_LINE = 300
_KEPT_CHARS, _KEPT_SECONDS = 2**23, 300


@cached(TTLCache(_KEPT_CHARS, _KEPT_SECONDS, getsizeof=len), lock=threading.Lock())
def render(text: str) -> Markup:
    """Return the HTML, for an element of the class `markdown`. It is kept, as a live page asks again at each event."""
    parser = _LINKLESS if has_too_many_brackets(text) else _PARSER
    tokens = parser.parse(text)
    if any(token.level > _DEEPEST for token in tokens):
        return Markup('<p class="text">{}</p>').format(text)
    for token in tokens:
        if token.type in ("heading_open", "heading_close"):  # below the page's own
            token.tag = f"h{min(int(token.tag[1]) + 2, 6)}"
        elif style := token.attrs.pop("style", None):  # a cell's alignment, which the content policy would refuse
            token.attrSet("class", str(style).removeprefix("text-align:"))
        elif token.type == "table_open":
            token.attrSet("tabindex", 0)  # so that keys scroll it
    return Markup(parser.renderer.render(tokens, parser.options, {"room": _COLOURED_CHARS}))


class _Renderer(RendererHTML):
    def fence(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        code, language = tokens[idx].content, "".join(tokens[idx].info.lower().split()[:1])
        shown = escape(code)
        fits = len(code) <= env["room"] and all(len(line) <= _COLOURED_LINE for line in code.split("\n"))
        if fits and _LANGUAGES.fullmatch(language):
            env["room"] -= len(code)
            lexer = get_lexer_by_name(language, stripnl=False, startinline=True)
            shown = highlight(code, lexer, HtmlFormatter(nowrap=True, classprefix="hl-"))
        return f'<pre tabindex="0"><code>{shown}</code></pre>\n'

    def code_block(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        return self.fence(tokens, idx, options, env)

    def link_open(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        return _link(tokens[idx].attrs["href"])

    def image(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        """Link to the image. Loading it would tell its host who reads this, and whatever its address spells."""
        image = tokens[idx]
        label = escape(f"Image: {image.content or image.attrs['src']}")
        return f"{_link(image.attrs['src'])}{label}</a>"


def _link(address: object) -> str:
    quoted = escape(str(address))
    return f'<a href="{quoted}" title="{quoted}" target="_blank" rel="noopener noreferrer nofollow">'


class _Parser(MarkdownIt):
    def __init__(self, *off: str) -> None:
        # Tags stay text, and a line ends where it was ended, as in chat.
        super().__init__("js-default", {"html": False, "breaks": True}, renderer_cls=_Renderer)
        self.disable(["reference", *off])  # a line like `[error]: text` would vanish

    def validateLink(self, url: str) -> bool:  # noqa: N802
        return bool(_ADDRESS.match(url))


_PARSER, _LINKLESS = _Parser(), _Parser("link", "image")
