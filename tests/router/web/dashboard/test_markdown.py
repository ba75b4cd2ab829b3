"""The `markdown` filter."""

import lxml.html
import pytest

from nightdesk.router.web.dashboard.markdown import plain, render
from tests.router.web.dashboard.browsing import HOSTILE


def shown(text):
    return lxml.html.fragment_fromstring(render(text), create_parent="div")


@pytest.mark.parametrize(
    "text",
    [
        HOSTILE,
        "[a](javascript:alert(1)) [b](JaVa&#x53;cript:alert(1)) <javascript:alert(1)> [c](data:text/html,x)",
        "![a](data:image/png;base64,AAAA) [b](/v1/halt) [c](//elsewhere.example) [d](file:///etc/passwd)",
        f"```{HOSTILE}\n{HOSTILE}\n```\n\n    {HOSTILE}\n\n```html\n{HOSTILE}\n```",
        "<!-- hidden --> <style>*{}</style> <form action=/v1/halt><button data-post=/v1/halt>",
    ],
)
def test_hostile_text_makes_no_link_image_or_tag_of_its_own(text):
    page = shown(text)
    assert {each.tag for each in page.iter()} <= {"div", "p", "pre", "code", "span"}
    assert {name for each in page.iter() for name in each.attrib} <= {"class", "tabindex"}
    assert "alert" in page.text_content() or "/v1/halt" in page.text_content()


def test_an_image_is_only_a_link_and_no_address_or_label_can_leave_its_place():
    page = shown('![<b>"x](https://far.example/a.png?"onload=1) [y](https://far.example/"><i>)')
    assert [each.tag for each in page.iter()] == ["div", "p", "a", "a"]
    assert [(link.text, link.get("href")) for link in page.iter("a")] == [
        ('Image: <b>"x', "https://far.example/a.png?%22onload=1"),
        ("y", "https://far.example/%22%3E%3Ci%3E"),
    ]


def test_a_bare_address_is_a_link_and_a_file_name_is_not():
    page = shown("See https://forge.example/pulls/7. It changes setup.py and README.md.")
    assert [link.get("href") for link in page.iter("a")] == ["https://forge.example/pulls/7"]


def test_code_is_coloured_and_tables_and_headings_fit_the_page():
    page = shown("# Title\n\n```python\ndef f(): pass\n```\n\n| a | b |\n|-|-:|\n| 1 | 2 |")
    assert [each.text for each in page.find_class("hl-k")] == ["def", "pass"]
    assert [each.text for each in page.find_class("right")] == ["b", "2"]
    assert (page[0].tag, page.xpath("//@style")) == ("h3", [])


@pytest.mark.parametrize(
    "text",
    [
        "[error]: marker",
        ">" * 500 + " marker",
        "- " * 500 + "marker",
        "[" * 50_000 + "marker",
        "| a |\n|-|\n| 1 | marker |",
        "```c\n" + "int a;\n" * 10_000 + "marker\n```",
    ],
    ids=["definition", "quotes", "lists", "brackets", "cell", "code"],
)
def test_no_text_is_lost(text):
    assert "marker" in shown(text).text_content()


def test_a_gist_has_no_marks_and_is_still_escaped_by_the_page():
    gist = plain("# It is **fixed**\n\n`a < b` <b>")
    assert (type(gist), gist) == (str, "It is fixed a < b <b>")


def test_marks_that_are_part_of_a_name_or_a_sum_are_kept():
    page = shown("In pkg/__init__.py, 2*3*4 and a**2 + b**2 are **wrong**, _twice_: 这是**粗体**字")
    assert page.text_content().strip() == "In pkg/__init__.py, 2*3*4 and a**2 + b**2 are wrong, twice: 这是粗体字"
    assert [each.text for each in page.iter("strong", "em")] == ["wrong", "twice", "粗体"]
