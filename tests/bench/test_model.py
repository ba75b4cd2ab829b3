import json
import threading

import httpx
import pytest

from nightdesk.bench.model import Call, Failure, Reply, Request, ScriptedModel, call
from nightdesk.shared.base.imports import load_litellm

USER = {"role": "user", "content": "hello"}


def calling(*ids, name="bash", arguments="{}"):
    calls = [{"id": i, "type": "function", "function": {"name": name, "arguments": arguments}} for i in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(call_id, content="ok"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def tools(*names):
    return [{"type": "function", "function": {"name": name}} for name in names]


def post(model, messages=(USER,), timeout=30, **fields):
    body = json.dumps({"model": "m", "messages": list(messages), **fields})
    return httpx.post(f"{model.url}/chat/completions", content=body, timeout=timeout, trust_env=False, verify=False)


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([USER, calling("a", "b"), result("a")], "have no results"),
        ([USER, calling("a", "a"), result("a"), result("a")], "duplicate"),
        ([USER, calling("a"), result("a"), calling("a"), result("a")], "duplicate"),
        ([USER, result("a")], "no open tool call"),
        ([USER, calling("a"), result("a"), result("a")], "no open tool call"),
        ([USER, calling("a"), USER, result("a")], "comes between"),
        ([USER, calling("a", arguments='{"cut'), result("a")], "not a JSON object"),
        ([USER, calling("a", arguments="[]"), result("a")], "not a JSON object"),
        ([USER, calling("a", name="run it"), result("a")], "invalid function name"),
        ([USER, calling(""), result("")], "no id"),
        ([USER, calling(), USER], "empty list"),
        ([{"role": "user", "content": " "}], "user messages must not be empty"),
        ([USER, {"role": "assistant", "content": None}, USER], "assistant messages must not be empty"),
        ([USER, {"role": "assistant", "content": "hi"}], "must not end with"),
        ([{"role": "user", "content": "\ud83d"}], "lone surrogate"),
        ([], "'messages' must not be empty"),
        (["hello"], "mistyped"),
    ],
)
def test_a_bad_history_is_rejected(messages, reason):
    with ScriptedModel(lambda request: pytest.fail("the script was asked")) as model:
        response = post(model, messages)
    assert response.status_code == 400
    assert reason in response.json()["error"]["message"]
    assert model.rejected == [response.json()["error"]["message"]]
    assert (len(model.requests), model.oversize) == (1, 0)


def test_a_good_history_is_answered():
    history = [USER, calling("a", "b"), result("b", ""), result("a"), {"role": "user", "content": "🌙"}]
    reply = Reply("hm", [call("x", name="n"), Call("y", "{junk", "mine")], "length", {"thought": "t"})
    with ScriptedModel(lambda request: reply) as model:
        [choice] = post(model, history).json()["choices"]
    first, second = choice["message"]["tool_calls"]
    assert first["function"] == {"name": "x", "arguments": '{"name": "n"}'}
    assert (second["id"], second["function"]["arguments"]) == ("mine", "{junk")
    assert (choice["finish_reason"], choice["message"]["thought"]) == ("length", "t")


def test_a_request_is_read_as_events():
    old, new = {"trigger": "t1", "text": "a\u2028b"}, {"trigger": "t2"}
    first = '{"kind": "brief", "text": "do it"}\nprose\n' + json.dumps(old, ensure_ascii=False)
    last = [{"type": "text", "text": '{"kind": "session"}\n' + json.dumps(new)}]
    messages = [
        {"role": "user", "content": first},
        calling("a"),
        result("a", "earlier"),
        calling("b", arguments='{"command": "ls"}'),
        result("b", "later"),
        {"role": "user", "content": last},
    ]
    request = Request({"messages": messages, "tools": tools("stop", "bash")})
    assert (request.role, request.brief, request.step, request.results) == ("worker", "do it", 2, ["later"])
    assert request.events[1:] == [old, *request.fresh]
    assert (request.fresh, request.triggers) == ([{"kind": "session"}, new], [new])
    assert request.calls == [Call("bash", {}, "a"), Call("bash", {"command": "ls"}, "b")]
    roles = [Request({"tools": tools(name)}).role for name in ("dispatch", "verdict", "other")]
    assert roles == ["router", "watchdog", "summary"]


def test_tools_count_towards_the_size():
    with ScriptedModel(lambda request: "ok", context_tokens=50) as model:
        assert post(model).status_code == 200
        assert post(model, tools=tools(*"abcdef")).json()["error"]["code"] == "context_length_exceeded"
    assert (model.oversize, model.rejected) == (1, [])


@pytest.mark.xdist_group("litellm")
def test_litellm_reads_the_replies_and_errors():
    litellm = load_litellm()

    def ask(text="hello"):
        messages = [{"role": "user", "content": text}]
        return litellm.completion("openai/m", messages, api_base=model.url, api_key="k", max_retries=0)

    with ScriptedModel(lambda request: call("bash", command="ls"), 1000, "k") as model:
        response = ask("x" * 2000)
        assert response.choices[0].message.tool_calls[0].function.name == "bash"
        assert 500 <= response.usage.prompt_tokens < 520
        with pytest.raises(litellm.ContextWindowExceededError):
            ask("x" * 4000)
        model.script = lambda request: Failure(429, retry_after=7)
        with pytest.raises(litellm.RateLimitError) as limited:
            ask()
        assert limited.value.litellm_response_headers["retry-after"] == "7"
        model.api_key = "another"
        with pytest.raises(litellm.AuthenticationError):
            ask()
    assert len(model.requests) == 4


@pytest.mark.parametrize(("script", "raised"), [(lambda r: 1 / 0, ZeroDivisionError), (lambda r: 1, TypeError)])
def test_a_broken_script_gives_a_500_and_fails_the_block(script, raised):
    with pytest.raises(raised), ScriptedModel(script) as model:
        status = post(model).status_code
    assert status == 500


def test_a_blocked_script_holds_up_neither_other_requests_nor_the_exit(capfd):
    entered, release, threads = threading.Event(), threading.Event(), []

    def block(request):
        threads.append(threading.current_thread())
        entered.set()
        release.wait()
        return "late"

    with ScriptedModel(block) as model:
        with pytest.raises(httpx.ReadTimeout):
            post(model, timeout=httpx.Timeout(30, read=0.1))
        assert entered.wait(30)
        model.script = lambda request: "prompt"
        assert post(model).json()["choices"][0]["message"]["content"] == "prompt"
    release.set()
    threads[0].join()
    assert capfd.readouterr().err == ""
