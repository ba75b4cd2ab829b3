"""The manual: its generated pages are current, and everything that points into it arrives."""

import re
import subprocess

import pytest
from markdown_it import MarkdownIt

from nightdesk.shared.settings.channel_registry import CHANNELS
from scripts import reference
from tests.support.paths import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def links(page):
    inline = [
        child
        for token in MarkdownIt("gfm-like", {"linkify": False}).parse(page.read_text())
        for child in token.children or []
    ]
    targets = [
        token.attrs.get("href") or token.attrs["src"] for token in inline if token.type in ("link_open", "image")
    ]
    return [target for target in targets if not re.match(r"\w+:", target)]


def anchors(page):
    """Return the ids that GitHub gives to the page's headings."""
    tokens = MarkdownIt().parse(page.read_text())
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def exists(folder, target, page=None):
    path, _, anchor = target.partition("#")
    file = folder / path if path else page
    return file.exists() and (not anchor or anchor in anchors(file))


def test_the_generated_pages_are_current():
    stale = [page.name for page, text in reference.pages().items() if page.read_text() != text]
    assert not stale, "These pages no longer match the code. Run `make docs`, and commit the result."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_anchor_exists(page):
    assert [target for target in links(page) if not exists(page.parent, target, page)] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    assert {index.parent / target for target in links(index)} == set(ROOT.glob("docs/**/*.md")) - {index}


def test_every_page_that_the_source_names_exists():
    command = ["git", "grep", "-hoE", r"docs/[^ ]+\.md(#[a-z-]+)?", "--", ":!*.md", ":!tests"]
    named = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split()
    # A name in braces is a channel's, filled in as the program runs.
    targets = {re.sub(r"\{.*\}", channel, target) for target in named for channel in CHANNELS}
    assert sorted(target for target in targets if not exists(ROOT, target)) == []
