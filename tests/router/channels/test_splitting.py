"""Long answers, judged by a real Markdown parser."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from nightdesk.router.channels.text.splitting import split

PARSER = MarkdownIt("js-default")

words = st.sampled_from(["one", "two.", "żółw", "😀", "👩‍💻", "漢字" * 9, "x" * 70, "a```b", "a~~~"])
lines = st.lists(words, min_size=1, max_size=12).map(" ".join)
paragraphs = st.lists(lines, min_size=1, max_size=3).map("\n".join)


@st.composite
def code_blocks(draw):
    fence = draw(st.sampled_from(["```", "````", "~~~"]))
    other_fence = st.just("~~~" if fence == "```" else "```")
    body = draw(st.lists(lines | lines.map("  ".__add__) | st.just("") | other_fence, max_size=8))
    block = [fence + draw(st.sampled_from(["", "python"])), draw(lines), *body, fence]
    item, indent = draw(st.sampled_from([("", ""), ("1. item\n", "   "), ("- item\n  - inner\n", "    ")]))
    return item + "\n".join(indent + line for line in block)


documents = st.lists(paragraphs | code_blocks(), min_size=1, max_size=5).map("\n\n".join)
sizes = st.integers(40, 300)
measures = st.sampled_from([len, lambda text: len(text.encode()), lambda text: len(text.encode("utf-16-le")) // 2])


def read(*texts):
    """What a reader takes for prose, and what for code, white space aside."""
    tokens = [token for text in texts for token in PARSER.parse(text)]
    return ["".join("".join(t.content for t in tokens if t.type == kind).split()) for kind in ("inline", "fence")]


@settings(max_examples=300)
@given(documents, sizes, measures, st.sampled_from(["\n", "\r\n"]))
def test_parts_fit_and_lose_nothing_and_code_stays_code(document, size, measure, line_end):
    parts = list(split(document.replace("\n", line_end), lambda part: measure(part) <= size))
    assert all(part.strip() and measure(part) <= size for part in parts)
    assert read(*parts) == read(document)
    assert all(token.content.strip() for part in parts for token in PARSER.parse(part) if token.type == "fence")
    if measure(document) <= size:
        assert parts == [document]


@settings(max_examples=200)
@given(st.text("`~ \nab😀", max_size=300), sizes)
def test_any_text_ends_in_parts_that_fit_with_every_letter(text, size):
    parts = list(split(text, lambda part: len(part) <= size))
    assert all(part.strip() and len(part) <= size for part in parts)
    rest = iter("".join(parts))
    assert all(letter in rest for letter in text if letter in "ab😀")


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("one two three\n\nfour five\nsix", ["one two three", "four five\nsix"]),
        ("```py\na = 1\nb = 2\nc = 3\n```", ["```py\na = 1\nb = 2\n```", "```py\nc = 3\n```"]),
        (" \n\n", []),
    ],
)
def test_cuts_fall_at_the_widest_gap(text, parts):
    assert list(split(text, lambda part: len(part) <= 24)) == parts
