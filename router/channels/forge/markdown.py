"""Markdown on a forge: finding mentions of us, and making text safe to post, so that it has no side effect."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import PurePosixPath

from markdown_it import MarkdownIt

from nightdesk.router.channels.forge.closing_keywords import BREAK
from nightdesk.router.channels.text.splitting import split
from nightdesk.router.intake.commands import WITH_ID
from nightdesk.router.intake.incoming import MAX_TEXT_CHARS, Attachment
from nightdesk.shared.base.text import clip, headline

MAX_INLINE_BYTES = 20_000

_MARKDOWN = MarkdownIt("commonmark").enable("table")
_AT = r"(?<![A-Za-z0-9])(?:@|&\#0*64;|&\#[xX]0*40;|&commat;)(?=[\w&\\.])"
_IMAGE = r"!(?=\[)"
_MEDIA = r"<(?=(?i:im(?:g|age)|picture|source|video|audio|svg|input|object|embed|iframe)\b)"
_LIVE = f"{_AT}|{_IMAGE}|{_MEDIA}"  # each does nothing once a break follows it
_URL = r"(?<![^\s(<])https?://[A-Za-z0-9][A-Za-z0-9.:-]*/[^\s<>!]*"
_LIVE_UNLESS_CODE = re.compile(rf"(?<!`)(`+)(?!`).{{1,500}}?(?<!`)\1(?!`)|{_URL}|(?P<live>{_LIVE})")
_OWN_SYNTAX = re.compile(r"(?m)^ *>>>+ *$|^ *\[\^.*\]:")  # GitLab's quotes and both forges' footnotes
_DIAGRAM = re.compile(r"(?i)(?=mermaid|(?:c4)?plantuml)")
_FETCHES = re.compile(r"(?i)//|https?:\S*/|<im|![a-z]|@\{")  # in a diagram
_PICTURE = re.compile(rb"(?s)(?P<png>\x89PNG\r\n)|(?P<jpg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF.{4}WEBP)")
_QUICK_ACTION = re.compile(r"/\w+(\s|$)")
_COMMAND = re.compile(rf"(?<![\w/.`-])(`?)/({WITH_ID})\b\1")


def mentions(markdown: str, handle: str) -> bool:
    """Return whether the pattern `handle` occurs in the prose, and not merely in a quotation or code."""
    pattern = re.compile(rf"(?i)(?<![\w/]){handle}")
    if not pattern.search(markdown):
        return False
    said = _prose(clip(markdown, MAX_TEXT_CHARS))
    return any(pattern.search(words) for words in said)


def _prose(markdown: str) -> Iterator[str]:
    """Yield the text that is not code, a quotation or HTML."""
    quoted = 0
    for block in _MARKDOWN.parse(markdown):
        if block.tag == "blockquote":
            quoted += block.nesting
        yield from (token.content for token in block.children or () if token.type == "text" and not quoted)


def _lines(markdown: str) -> list[tuple[bool, str]]:
    """Return a pair for each line: whether it is in a code block, and the line."""
    markdown = re.sub(r"\r\n?", "\n", markdown)
    blocks = [block.map for block in _MARKDOWN.parse(markdown) if block.type in ("fence", "code_block") and block.map]
    code = {number for start, end in blocks for number in range(start, end)}
    return [(number in code, line) for number, line in enumerate(markdown.split("\n"))]


def outside_code(markdown: str, change: Callable[[str], str]) -> str:
    runs = ((code, "\n".join(line for _, line in run)) for code, run in groupby(_lines(markdown), itemgetter(0)))
    return "\n".join(text if code else change(text) for code, text in runs)


def respelled(markdown: str, login: str) -> str:
    """Rewrite our commands as `@login command`, since GitLab takes a line that starts with a slash for its own."""
    return outside_code(markdown, lambda prose: _COMMAND.sub(lambda found: f"`@{login} {found[2]}`", prose))


def inert(markdown: str, *, quick_actions: bool) -> str:
    """Return the text changed so that it mentions nobody, shows no image and runs no quick action.

    Code stays fit to be copied. No mention is spared: on GitLab a group's looks like a person's, and a list of people
    is a mass mention too. An image is fetched as soon as it is shown, which would hand whatever is in its address to
    any server.
    """
    lines = []
    for code, line in _lines(_undrawn(markdown)):
        if quick_actions and _QUICK_ACTION.match(line):  # also in code, which GitLab's versions delimit differently
            line = (" " if code else BREAK) + line
        if not code:
            line = _LIVE_UNLESS_CODE.sub(lambda found: found[0] + BREAK if found["live"] else found[0], line)
        lines.append(line)
    result = "\n".join(lines)
    if quick_actions and _QUICK_ACTION.match(result.lstrip()):  # in case its start is trimmed
        result = result.replace("/", f"{BREAK}/", 1)
    # The pattern only guesses at code spans, so the parser has the last word, where it knows the syntax.
    return _broken(result) if _is_live(result) or _OWN_SYNTAX.search(result) else result


def _undrawn(markdown: str) -> str:
    """Keep a diagram that names an address as code, since a forge that drew it would fetch that address."""
    if not _DIAGRAM.search(markdown):
        return markdown
    lines = re.split(r"\r\n?|\n", markdown)
    for block in _MARKDOWN.parse(markdown):
        if block.type == "fence" and block.map and _FETCHES.search(block.content):
            lines[block.map[0]] = _DIAGRAM.sub(BREAK, lines[block.map[0]], count=1)
    return "\n".join(lines)


def _is_live(markdown: str) -> bool:
    tokens = [token for block in _MARKDOWN.parse(markdown) for token in block.children or [block]]
    return any(
        token.type == "image"
        or (token.type.startswith("html") and re.search(f"{_IMAGE}|{_MEDIA}", token.content))
        or (token.type.startswith(("text", "html")) and re.search(_AT, re.sub(_URL, "", token.content)))
        for token in tokens
    )


def _broken(text: str) -> str:
    return re.sub(_LIVE, rf"\g<0>{BREAK}", text)


def inert_title(title: str) -> str:
    line = _broken(headline(title, 240))
    return (BREAK + line if line.startswith("/") else line)[:255]


def inert_commit(message: str) -> str:
    """Disarm images in a commit message, which a forge may copy into a pull request's description."""
    return re.sub(rf"!(?=\[[^\]\n]{{0,500}}\]\()|{_MEDIA}(?=[^>]{{0,500}}=)", rf"\g<0>{BREAK}", message)


def parts(markdown: str, limit: int, *, quick_actions: bool) -> list[str]:
    """Split the text into inert comments of at most `limit` bytes, which fit however a forge counts characters."""

    def fits(part: str) -> bool:
        return len(part.encode()) + len(BREAK.encode()) * sum(map(part.count, "@&/!<")) <= limit

    return [inert(part, quick_actions=quick_actions) for part in split(markdown, fits)]


def image_type(content: bytes) -> str | None:
    """Return the usual ending of an image that a forge can show, or None. SVG is left out, as it can hold scripts."""
    found = _PICTURE.match(content)
    return found and found.lastgroup


def image_name(image: Attachment) -> str:
    stem = re.sub(r"[^A-Za-z0-9_]+", "-", PurePosixPath(image.name).stem).strip("-")[:60]
    return f"{stem or 'image'}.{image_type(image.content)}"


def with_files(markdown: str, files: Sequence[Attachment]) -> str:
    """Append small text files to the comment, and name the others, since a comment can't have attachments."""
    return "\n\n".join([markdown, *map(_shown, files)])


def _shown(file: Attachment) -> str:
    name = "`" + headline(file.name).replace("`", "'") + "`"
    text = file.content[: MAX_INLINE_BYTES + 1].decode("utf-8-sig", "replace")
    if len(file.content) > MAX_INLINE_BYTES or "\ufffd" in text or "\0" in text:
        return f"{name} ({len(file.content):,} bytes) can't be attached here."
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{name}:\n\n{fence}\n{text.rstrip()}\n{fence}"
