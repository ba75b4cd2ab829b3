"""What we post on a forge stays text, and what mentions us is told from what only shows our name."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from nightdesk.router.channels.forge import closing_keywords as closing
from nightdesk.router.channels.forge import markdown as forge_text
from nightdesk.router.intake.incoming import Attachment
from tests.support.services.github_server import GitHubServer
from tests.support.services.gitlab_server import GitLabServer


def inert(text):
    return forge_text.inert(text, quick_actions=True)


def live_mentions(markdown):
    html = MarkdownIt("commonmark").enable("table").render(markdown)
    return re.findall(r"(?<![A-Za-z0-9])@[a-z]+", re.sub(r"(?s)<code.*?</code>", " ", html))


@pytest.mark.parametrize(
    "text",
    [
        "@all",
        "cc @acme/everyone, (@all) and _@all_",
        "&#64;all &commat;all @&#97;ll \\@all",
        "\\`@all\\`",
        "`a\nb` @all `c`",
        "a | b\n-|-\n`x | @all`",
        "[link](https://example.com/a)@all",
        "<div>\n`@all`\n</div>",
        "- ```\n  code\n@all",
    ],
)
def test_nobody_is_mentioned(text):
    assert live_mentions(text)
    assert not live_mentions(inert(text))
    assert inert(text).replace("\u200b", "") == text


@given(st.lists(st.sampled_from(["@all", "`", "```", "\n", "\r", " ", "    ", "\\", "> ", "- ", "/close", "<b>", "a"])))
def test_no_mixture_of_markup_lets_a_mention_or_a_quick_action_through(pieces):
    result = inert("".join(pieces))
    assert not live_mentions(result)
    assert not re.search(r"(?m)^/close(\s|$)", result.replace("\r", "").strip())


@pytest.mark.parametrize(
    "text",
    [
        "Use `@property` here, and write to member-1@example.com.",
        "```python\n@pytest.fixture\ndef f(): ...\n```",
        "`vec![1]` and `<img>`:\n```\n![a](b)\n```",
        "See https://example.com/@scope/package",
        "/usr/bin/env is missing\n```\n/tmp/run.sh\n```",
    ],
)
def test_code_addresses_and_paths_are_left_alone(text):
    assert inert(text) == text


def test_a_quick_action_in_code_is_only_indented():
    assert inert("/merge\n```\n/close\n```") == "\u200b/merge\n```\n /close\n```"


def test_a_title_is_one_inert_line():
    assert forge_text.inert_title("/merge\n``` @all") == "\u200b/merge ``` @\u200ball"
    assert len(forge_text.inert_title("@a " * 500)) <= 255


def test_parts_fit_after_they_are_made_inert():
    text = "@all 😀 " * 600
    parts = forge_text.parts(text, 1000, quick_actions=False)
    assert all(len(part.encode()) <= 1000 for part in parts)
    assert "".join(parts).replace("\u200b", "").split() == text.split()


def test_small_text_files_are_shown_and_the_others_named():
    files = [Attachment("a.md", b"```\n@all\n```\n"), Attachment("b.png", b"\x89PNG"), Attachment("c", b"x" * 20_001)]
    assert inert(forge_text.with_files("Here.", files)).split("\n\n") == [
        "Here.",
        "`a.md`:",
        "````\n```\n@all\n```\n````",
        "`b.png` (4 bytes) can't be attached here.",
        "`c` (20,001 bytes) can't be attached here.",
    ]


def shows_media(markdown):
    return re.search(r"(?i)<(img|image|video|audio|source|input|svg)\b", MarkdownIt().enable("table").render(markdown))


@pytest.mark.parametrize(
    "text",
    [
        "![a](http://example.com/a)",
        "[![a][b]](http://example.com) ![b][] ![b]\n\n[b]: http://example.com/a",
        "![a\nb](<http://example.com/a b>)",
        'Look: <IMG\nsrc="http://example.com/a">',
        '<picture><source srcset="http://example.com/a"></picture>',
        '<video poster="http://example.com/a">',
        "<div>\n`<img/src=http://example.com/a>`\n</div>",
        "http://example.com/![a](http://example.com/a)",
        "a | b\n-|-\n`x | ![a](http://example.com/a)`",
    ],
)
def test_no_image_is_fetched(text):
    assert shows_media(text)
    assert not shows_media(inert(text))
    assert inert(text).replace("\u200b", "") == text


def test_a_footnotes_second_paragraph_is_not_taken_for_code():
    assert "![" not in inert("See[^1]\n\n[^1]: A note here\n\n    ![a](http://example.com/a)")


@given(st.lists(st.sampled_from(["!", "[a]", "(b)", "<", "img", ">", "`", "```", "\n", " ", "    ", "\\", "> ", "|"])))
def test_no_mixture_of_markup_lets_an_image_through(pieces):
    assert not shows_media(inert("".join(pieces)))


@pytest.mark.parametrize(
    "text",
    [
        "closes #12",
        "FIXED: #12",
        "Resolve other/place#7",
        "Implementing issues group/sub/place#12, #13 and #14",
        "fixes GH-12",
        f"Closes{' ' * 300}#12",
        "Fixing place#12",
        "Closes https://example.com/acme/other/-/work_items/7",
        "Closes https://example.com/acme/shop/issues/70",
        "Fix UTF-8, #12",
        "Closes SHOP-12",
        "```\nfixes #12\n```",
        "Closes #7, #12 and #13",
        "Closes #7 #12, fixes #13",
    ],
)
def test_only_the_tasks_issue_is_closed(text):
    def closed(words):
        found = {*GitHubServer.closed_by(None, words), *GitLabServer.closed_by(None, words)}
        return found - {"UTF-8"}

    result = closing.inert(text, "acme/shop", {"acme/shop#7"})
    assert closed(result) == closed(text) & {"#7"} != closed(text)
    assert result.replace("\u200b", "") == text


@pytest.mark.parametrize(
    "text", ["**Fixes** #12", "Fixes [the bug](https://example.com/a/b/issues/12)", "Fixes&nbsp;&#35;12", "fixes \\#12"]
)
def test_markup_hides_no_closing_keyword(text):
    assert "ixes" in closing.inert(text, "acme/shop", ()).split("\u200b")[1]


@pytest.mark.parametrize(
    "text",
    [
        "Fixes #7",
        "Closes Acme/Shop#7 and https://example.com/acme/shop/-/issues/7#note_1.",
        "Fix UTF-8 names, as in #12",
        "The prefixes #1 and #2 are closed. Fix issue templates",
    ],
)
def test_other_words_are_left_alone(text):
    assert closing.inert(text, "acme/shop", {"acme/shop#7"}) == text


def test_commands_are_respelled_and_quoted_words_are_not():
    text = "Reply /approve a3 or `/deny a3`.\n/release t41\nGET /status, or /v1/resume s7\n```\n/approve a3\n```"
    assert forge_text.respelled(text, "bot") == (
        "Reply `@bot approve a3` or `@bot deny a3`.\n`@bot release t41`\nGET /status, or /v1/resume s7\n"
        "```\n/approve a3\n```"
    )


@pytest.mark.parametrize(
    ("text", "drawn"),
    [
        ("```mermaid\ngraph TD\nA --> B\n```", True),
        ("```mermaid\ngraph TD\nA[\"<img src='https://example.com/a'>\"]\n```", False),
        ("> ~~~ mermaid\n> graph TD\n> A@{ img: 'https://example.com/a' }", False),
        ("```plantuml\n!include https://example.com/a\n```", False),
    ],
)
def test_a_diagram_that_would_fetch_an_address_stays_code(text, drawn):
    (fence,) = (token for token in MarkdownIt("commonmark").parse(inert(text)) if token.type == "fence")
    assert (fence.info.strip() in ("mermaid", "plantuml"), inert(text).replace("\u200b", "")) == (drawn, text)
