"""What a reader sees of a model's Markdown, in Slack and in Telegram."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightdesk.router.channels.slack import mrkdwn
from nightdesk.router.channels.telegram import formatting
from nightdesk.router.channels.text import markup
from tests.support.services.telegram_server import shown

AS_WRITTEN = [
    "shop/__init__.py",
    "__init__.py calls __main__ and self.__dict__",
    "请看__init__.py和shop/__pycache__/a.pyc",
    "snake_case_name, _private and _other",
    "src/_internal/_vendor_/a.py",
    "**/*.py and **/*.js",
    "src/**/test_*.py or lib/**/*_test.go",
    "*.py in src/*",
    "**/node_modules/**",
    "rm *.tmp build/* and test_*",
    "(*.py, *.js) or *.*",
    "2*3*4 = x**2 + y**2, a*b + c*d, a * b * c",
    "f(*args, **kwargs) and g(*a, **k)",
    "SELECT count(*), max(*) FROM t",
    "char **argv, int *p, *q",
    "^a.*b.*$",
    "*/5 * * * *",
    "~/a and ~/b, about ~5 or ~6",
    r"C:\Users\_me\.ssh\*.pub and \\server\share",
    r"\d+\.\d+",
    "handlers[name](event)",
    "[error]: disk",
    "https://example.com/_a_/b__c__d?e=*f*",
    "(https://example.com/wiki/Rust_(language))",
    "имя_файла_тут",
    "__FILE__ and __VA_ARGS__",
    r"s/\./_/g",
]


def in_telegram(markdown):
    (part,) = formatting.parts(markdown)
    return part


def in_slack(markdown):
    (part,) = mrkdwn.parts(markdown)
    return part


@pytest.mark.parametrize("text", AS_WRITTEN)
def test_code_and_paths_arrive_as_written(text):
    assert in_telegram(text) == text
    assert re.sub("[`<>\u200b]", "", in_slack(text)) == text


@pytest.mark.parametrize(
    ("markdown", "telegram", "slack"),
    [
        ("这是**重点。**然后", "这是<b>重点。</b>然后", "这是|*重点。*|然后"),
        ("含**「重点」**内容", "含<b>「重点」</b>内容", "含|*「重点」*|内容"),
        (
            "これは*斜体*と~~取消~~と`x`です",
            "これは<i>斜体</i>と<s>取消</s>と<code>x</code>です",
            "これは|_斜体_|と|~取消~|と|`x`|です",
        ),
        ("**마크다운(Markdown)**의", "<b>마크다운(Markdown)</b>의", "*마크다운(Markdown)*|의"),
        ("**甲**和**乙**", "<b>甲</b>和<b>乙</b>", "*甲*|和|*乙*"),
        ("用API**重点**和**API**吧", "用API<b>重点</b>和<b>API</b>吧", "用API|*重点*|和|*API*|吧"),
        ("**Note:**text, **a**/**b**", "<b>Note:</b>text, <b>a</b>/<b>b</b>", "*Note:*|text, *a*|/|*b*"),
        ("**shop/__init__.py**", "<b>shop/__init__.py</b>", "*shop/__init__.py*"),
        ("**/etc/hosts** and **src/**", "<b>/etc/hosts</b> and <b>src/</b>", "*/etc/hosts* and *src/*"),
        ("**src/*.py** or *Done.*", "<b>src/*.py</b> or <i>Done.</i>", "*`src/*.py`* or _Done._"),
        ("__very bold__ _so_", "<b>very bold</b> <i>so</i>", "*very bold* _so_"),
        ("***a*** ***b** c*", "<i><b>a</b></i> <b><i>b</i></b><i> c</i>", "*_a_* *_b_* _c_"),
        ("**_a_**", "<i><b>a</b></i>", "*_a_*"),
        ("**a *b***", "<b>a </b><i><b>b</b></i>", "*a _b_*"),
        ("**one\ntwo**", "<b>one\ntwo</b>", "*one*\n*two*"),
        ("**Never closed", "Never closed", "Never closed"),
        ("see __init__.py", "see __init__.py", "see `__init__.py`"),
        (r"snake\_case \*a\*", "snake_case *a*", "snake_case `*a*`"),
        ("**https://example.com/a_b**", "<b>https://example.com/a_b</b>", "*<https://example.com/a_b>*"),
        ("> ```\n> **a**\n> ```", "<blockquote><pre>**a**</pre></blockquote>", "```\n**a**\n```"),
    ],
)
def test_no_stray_marker_shows(markdown, telegram, slack):
    """`|` stands for a zero-width space. Slack heeds a marker only at the edge of a word:
    https://github.com/seratch/ChatGPT-in-Slack/issues/61"""
    assert in_telegram(markdown) == telegram
    assert in_slack(markdown) == slack.replace("|", "\u200b")


def test_a_table_loses_no_cell_to_a_bar_in_code():
    table = "| Type | Note |\n|-|-|\n| `str | None` | optional |"
    assert in_telegram(f"Types:\r\n\r\n{table}") == f"Types:\n\n<pre>{table}</pre>"


def test_a_links_address_keeps_its_brackets_and_underscores():
    link = "[a_b](https://example.com/a_(b)_c)"
    assert in_telegram(link) == '<a href="https://example.com/a_(b)_c">a_b</a>'
    assert in_slack(link) == "<https://example.com/a_(b)_c|a_b>"


@pytest.mark.parametrize(
    ("markdown", "tag", "marker"),
    [
        ("`" + "a **b** " * 900 + "`", "code", "`"),
        ("**" + "word " * 1500 + "end**", "b", "*"),
        ("> ```\n" + "> a **b**\n" * 900 + "> ```", "pre", "```"),
        ("- ```\n" + "  a **b**\n" * 900 + "  ```", "pre", "```"),
        ("|a|b|\n|-|-|\n" + "|one|two|\n" * 900, "pre", "```"),
    ],
    ids=["inline code", "bold", "quoted code", "listed code", "table"],
)
def test_what_is_cut_keeps_its_form_on_both_sides(markdown, tag, marker):
    telegram, slack = formatting.parts(markdown), mrkdwn.parts(markdown)
    assert len(telegram) > 1
    assert all(part.count(f"<{tag}>") == 1 for part in telegram)
    assert all(part.removeprefix("• ").startswith(marker) and part.endswith(marker) for part in slack)
    assert "".join("".join(map(shown, telegram)).split()) == "".join(
        "".join(span.text for span in markup.read(markdown, formatting._CHAT)).split()
    )


PIECES = [*"*_~`\\/.[]()> \n漢。a", "**", "__", "~~", "\n\n", "\n- ", "\n> ", "https://example.com/", "word " * 400]


@settings(max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_any_text_keeps_its_words_in_parts_that_fit(markdown):
    slack, telegram = mrkdwn.parts(markdown), list(map(shown, formatting.parts(markdown)))
    assert all(part.strip() and len(part) <= mrkdwn.MAX_PART and "\0" not in part for part in slack)
    assert "".join(slack).count("word") == "".join(telegram).count("word")
    if "```" not in markdown and "~~~" not in markdown and "](" not in markdown:
        assert "".join(telegram).count("word") == markdown.count("word")
