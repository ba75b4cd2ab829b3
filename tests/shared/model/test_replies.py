"""What is made of a model's text and arguments, in the forms that models really write."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nightdesk.router.decide.tools.catalog import TOOLS as ROUTER
from nightdesk.shared.model import replies
from nightdesk.shared.model.tools import ToolError
from nightdesk.worker.tools.catalog import TOOLS as WORKER

NAMES = [tool["function"]["name"] for tool in (*ROUTER.definitions, *WORKER.definitions)]
LS = '{"name": "bash", "arguments": {"command": "ls"}}'


def reply_of(**message):
    return replies.parse({"choices": [{"message": message}]}, "m", NAMES, set())


def parsed(toolbox, name, arguments):
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    (call,) = reply_of(tool_calls=[{"id": "c", "function": {"name": name, "arguments": written}}]).calls
    json.loads(call.arguments)  # as a provider does when it gets the call back
    return toolbox.parse(call).model_dump(exclude_defaults=True)


@pytest.mark.parametrize(
    "given", ['["t1", "t2"]', "['t1', 't2']", "t1, t2", "[t1, t2]", "t1 t2", ["t1, t2"], ['["t1"]', '"t2"']]
)
def test_a_list_sent_as_a_string_is_a_list(given):
    assert parsed(ROUTER, "ignore", {"triggers": given}) == {"triggers": ["t1", "t2"]}


@pytest.mark.parametrize(
    ("name", "arguments", "meant"),
    [
        ("finish", {"outcome": "Done", "text": "x", "files": "a, b.txt"}, {"outcome": "done", "files": ["a, b.txt"]}),
        ("report", {"text": "x", "wait": "true", "files": "null"}, {"wait": True}),
        ("report", '{"text": "x", "files": ["a\nb"]}', {"files": ["a\nb"]}),
        ("report", "```json\n{'text': 'x',}\n```", {}),
        ("report", {"text": 42}, {"text": "42"}),
        ("report", {"arguments": {"text": "x"}}, {}),
        ("default_api.report", json.dumps('{"text": "x"}'), {}),
        ("Report<|channel|>commentary", {"text": "x", "wait": None}, {}),
    ],
)
def test_other_loose_forms(name, arguments, meant):
    assert parsed(WORKER, name, arguments) == {"text": "x"} | meant


def test_a_word_that_means_nothing_is_still_a_text():
    assert parsed(ROUTER, "reply", {"thread": "a", "text": "None", "triggers": "None"}) == {
        "thread": "a",
        "text": "None",
    }


@pytest.mark.parametrize("content", ["", "null", '["a"]', "<think>kept</think>"])
def test_a_files_content_is_never_read_as_anything_else(content):
    assert parsed(WORKER, "write", {"path": "a", "content": content})["content"] == content


@pytest.mark.parametrize(
    "text",
    [
        f"I will look.\n<tool_call>\n{LS}\n</tool_call>",
        "<function=bash><parameter=command>ls</parameter></function>",
        '[TOOL_CALLS]bash[ARGS]{"command": "ls"}',
        "<\uff5ctool\u2581calls\u2581begin\uff5c>bash",
        '<\uff5cDSML\uff5cinvoke name="bash">',
        '<invoke name="bash">',
        "<|python_tag|>bash.call(command='ls')",
        "```tool_code\nprint(bash(command='ls'))\n```",
        f"```json\n{LS}\n```",
        f"```xml\n<tool_call>{LS}</tool_call>\n```",
        f"Let me look.\n{LS}",
        f"[{LS}]",
        f"I will look.\n```json\n{LS}\n```",
        "I will look.\n" + json.dumps(json.loads(LS), indent=2),
        '[bash(command="ls")]',
        f"I think so.</think><tool_call>{LS}",
    ],
)
def test_a_call_written_as_text_is_no_answer(text):
    reply = reply_of(content=text)
    assert (reply.text, reply.wrote_a_call) == ("", True)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Inner.</think>\n\nOuter.", "Outer."),
        ("Inner ``` with an open fence.</think>Outer.", "Outer."),
        ("Use a ``` block.\n</think>\nHere:\n```\nok\n```", "Here:\n```\nok\n```"),
        ("<thinking>Inner.</thinking>Outer.<|im_end|>", "Outer."),
        ("[THINK]Inner.[/THINK]Outer.", "Outer."),
        ("<|channel|>analysis<|message|>Inner.<|end|><|start|>assistant<|channel|>final<|message|>Outer.", "Outer."),
        ("<think>Inner, and never closed", ""),
    ],
)
def test_reasoning_is_kept_out_of_the_text(text, shown):
    assert reply_of(content=text).text == shown


@pytest.mark.parametrize(
    "text",
    [
        "The parser drops `</think>` and `<tool_call>`.",
        f"The log shows:\n```\n<tool_call>{LS}</tool_call>\n```\nSo the parser is off.",
        "It never strips the <think> and </think> tags. Do not deploy yet.",
        "The log shows <function total at 0x7f3a>, so it was never called.",
        '{"name": "shop", "arguments": 3}',
        "I think a < b, and read(path) returns text.",
    ],
)
def test_an_answer_about_such_things_is_an_answer(text):
    assert reply_of(content=text).text == text


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("[]{}'\"t1, <>/think`", max_size=12),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["text", "arguments"]), inner),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(["thread", "text", "triggers", "arguments"]), values))
def test_any_arguments_give_a_tool_or_an_error_for_the_model(arguments):
    try:
        assert isinstance(parsed(ROUTER, "reply", arguments)["thread"], str)
    except ToolError as error:
        assert error.result.startswith("Error: ")  # noqa: PT017
