"""Renders an answer's Markdown in a terminal. Unlike rich's own renderer, it hides no tag, address or end of a cell."""

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Markdown, TableElement
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table

from nightdesk.cli.terminal import inert

_DEEPEST = 6  # lists and quotes within each other. Far deeper ones are left no width, or are dropped by the parser


class _Code(CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Render the code with no margin or background, so that it can be copied."""
        code = str(self.text).rstrip()
        text = Syntax(code, self.lexer_name, theme="ansi_dark", word_wrap=True).highlight(code)
        text.rstrip()
        yield text


class _Table(TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            for column in table.columns:
                column.overflow = "fold"
            yield table


class Answer(Markdown):
    elements = Markdown.elements | {"fence": _Code, "code_block": _Code, "table_open": _Table}

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False, justify="default")
        self.markup = inert(text)
        # An entity could spell a control character that `inert` never saw.
        parser = MarkdownIt("js-default").disable(["entity", "image", "reference"])
        self.parsed = parser.parse(self.markup)
        for token in self._flatten_tokens(self.parsed):
            if token.type == "softbreak":
                token.type = "hardbreak"  # as in chat, so that a command's output keeps its lines

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if any(token.level > 2 * _DEEPEST for token in self.parsed):
            yield Segment(self.markup + "\n")
            return
        for part in super().__rich_console__(console, options):
            for segment in console.render(part, options) if not isinstance(part, Segment) else [part]:
                yield Segment(inert(segment.text), segment.style)  # an address may be percent-decoded
