"""Converts HTML mail to the text that its plain alternative would have held."""

import re

import lxml.html
from inscriptis.css_profiles import CSS_PROFILES
from inscriptis.html_engine import Inscriptis
from inscriptis.model.config import ParserConfig

from nightdesk.router.channels.base import UnreadableError

MAX_TAGS = 100_000
_MEANINGFUL_STYLE = re.compile(r"(?<![\w-])(?:display\s*:\s*none|white-space\s*:\s*pre)", re.IGNORECASE)


def html_to_text(html: str) -> str:
    if html.count("<") > MAX_TAGS:
        raise UnreadableError(f"its HTML has more than {MAX_TAGS} tags")
    return page_to_text(parse(html))


def parse(html: str) -> lxml.html.HtmlElement:
    parser = lxml.html.HTMLParser(encoding="utf-8", huge_tree=True)
    # The library ignores what follows the end of the document, where gateways and some mail programs put text.
    return lxml.html.document_fromstring(b"<html>" + re.sub(r"(?i)</(html|body)>", "", html).encode(), parser)


def page_to_text(page: lxml.html.HtmlElement) -> str:
    # Mail uses tables and margins for layout. Drawn with spaces, they would fill the prompt.
    for element in list(page.iter("*")):
        if style := element.get("style"):
            element.set("style", ";".join(_MEANINGFUL_STYLE.findall(style)))
        if element.tag in ("table", "tr"):
            element.tag = "div"
        elif element.tag in ("td", "th"):
            element.tag = "span"
            if element.getnext() is not None:
                element.append(lxml.html.fragment_fromstring("<span> | </span>"))
    for quote in page.xpath("//blockquote[not(ancestor::blockquote)]"):
        quoted = "\n".join(f"> {line}" for line in _text(quote).split("\n"))
        quote.clear(keep_tail=True)
        quote.tag, quote.text = "pre", re.sub(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]", "", quoted)
    return _text(page)


def _text(element: lxml.html.HtmlElement) -> str:
    text: str = Inscriptis(element, ParserConfig(css=CSS_PROFILES["strict"], display_links=True)).get_text()
    lines = (line.rstrip() for line in text.replace("\xa0", " ").split("\n"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip("\n")
