"""What goes to each provider and what is made of its answers, through litellm and the provider's own format."""

import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from nightdesk.bench.model import call
from nightdesk.shared.base.imports import load_litellm
from nightdesk.shared.base.retries import retry_after
from nightdesk.shared.model.context import NO_HISTORY
from nightdesk.shared.model.models import Question
from nightdesk.shared.model.provider import PROBE, TOKENS_A_SECOND, ModelError
from nightdesk.shared.settings import roles
from tests.shared.model.providers import errors, formats
from tests.shared.model.providers.server import NAMES, Ended

pytestmark = pytest.mark.xdist_group("litellm")  # so that only one test process imports it

each_provider = pytest.mark.parametrize("provider", NAMES)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
LS = call("bash", command="ls")
REASONING = {
    "anthropic": '"signature"',
    "openai": "gAAA",
    "gemini": formats.Gemini.signature,
    "deepseek": formats.THOUGHT,
    "openrouter": "reasoning.encrypted",
    "local": formats.THOUGHT,
    "ollama": formats.THOUGHT,
}


def failure_of(ask, *arguments, **more):
    with pytest.raises(ModelError) as raised:
        ask(*arguments, **more)
    return raised.value


def reasonings(providers, provider):
    return str(providers.bodies[-1]).replace("'", '"').count(REASONING[provider])


@each_provider
@streamed_or_not
def test_reasoning_comes_back_and_optional_arguments_stay_optional(providers, conversation, provider, stream):
    providers.script, talk = lambda request: [LS, LS], conversation(providers.model(provider))
    replies = [talk.ask(text, stream=stream) for text in ("The task.", "", "And more.")]
    assert [call.arguments for reply in replies for call in reply.calls] == ['{"command": "ls"}'] * 6
    assert (providers.invalid, [bool(body.get("stream")) for body in providers.bodies]) == ([], [stream] * 3)
    assert provider not in REASONING or reasonings(providers, provider) == 2
    assert all(reply.usage["output_tokens"] == 20 for reply in replies)


@each_provider
def test_a_session_survives_a_changed_prompt_and_changed_tools(providers, conversation, provider):
    providers.script, talk = lambda request: LS, conversation(providers.model(provider))
    first = talk.prompt
    for prompt in (first, replace(first, system="A new persona."), replace(first, tools=first.tools[:-1]), first):
        talk.prompt = prompt
        talk.ask()
        talk.ask("")
    assert (providers.invalid, len(providers.requests[-1].calls)) == ([], 7)


@each_provider
@pytest.mark.parametrize("other", ["anthropic", "deepseek", "gemini"])
def test_a_session_goes_to_a_fallback_and_back(providers, conversation, provider, other):
    down = set()
    strong = NAMES[provider][1].partition("/")[2]
    providers.script = lambda r: errors.openai(503, None, "Down.") if r.model == strong and len(r.calls) in down else LS
    talk = conversation(providers.model(provider), providers.model(other, strong=False))
    down |= {1, 2, 4}
    served = [talk.ask(text).model for text in ("The task.", "", "More.", "", "", "")]
    first, spare = NAMES[provider][1], NAMES[other][0]
    assert (providers.invalid, served) == ([], [first, spare, spare, first, spare, first])


def test_reasoning_that_is_refused_is_dropped_for_good_and_no_step_with_it(providers, conversation, monkeypatch):
    providers.script, talk = lambda request: LS, conversation(providers.model("anthropic"))
    talk.ask()
    monkeypatch.setattr(providers.formats["anthropic"], "account", "second")
    for _ in range(3):
        talk.ask("")
    assert (len(providers.invalid), providers.requests[-1].step, reasonings(providers, "anthropic")) == (1, 3, 2)


def test_reasoning_that_an_earlier_release_stored_is_not_sent_under_todays_prompt(providers, conversation):
    providers.script, talk = lambda request: LS, conversation(providers.model("anthropic"))
    talk.ask()
    del talk.history.steps[1].data["context"]
    talk.prompt = replace(talk.prompt, system="The next release's text.")
    talk.ask("")
    assert providers.invalid == []


@streamed_or_not
@pytest.mark.parametrize(
    ("provider", "ending"),
    [(name, "refusal") for name in NAMES if name != "ollama"] + [("openai", "filtered"), ("gemini", "filtered")],
)
def test_a_refusal_is_discarded_and_paid_for_and_the_fallback_is_asked(
    providers, conversation, provider, ending, stream
):
    refusal = Ended(ending, "Sure, first", [call("bash", command="touch ran")])
    providers.script = lambda request: refusal
    error = failure_of(conversation(providers.model(provider)).ask, stream=stream)
    assert (error.failure, error.usage["input_tokens"] > 0) == ("declined", True)
    assert provider != "anthropic" or stream or "cyber harm" in error.detail
    providers.script = lambda request: "Fine." if request.model == "spare" else refusal
    reply = conversation(providers.model(provider), providers.model("local", name="openai/spare")).ask(stream=stream)
    assert (reply.text, reply.calls) == ("Fine.", [])
    assert reply.usage["input_tokens"] > error.usage["input_tokens"]


@streamed_or_not
@pytest.mark.parametrize("provider", ["openai", "gemini", "deepseek", "mistral", "openrouter", "local"])
def test_a_reply_that_broke_off_is_no_answer(providers, conversation, provider, stream):
    providers.script = lambda request: "OK" if PROBE in request.text else Ended("broke_off")
    error = failure_of(conversation(providers.model(provider)).ask, stream=stream)
    assert (error.failure, error.isolated) == ("unavailable", True)


@pytest.mark.parametrize(("provider", "parts"), [("anthropic", 7), ("openai", 5), ("deepseek", 1), ("ollama", 1)])
def test_a_stream_that_just_ends_is_no_answer(providers, conversation, provider, parts):
    providers.script = lambda request: "OK" if PROBE in request.text else Ended(None, parts=parts)
    assert failure_of(conversation(providers.model(provider)).ask, stream=True).failure == "unavailable"


@pytest.mark.parametrize(
    ("provider", "answer", "expected"),
    [(provider, *case) for provider, cases in errors.ERRORS.items() for case in cases],
    ids=lambda value: str(getattr(value, "status", value)),
)
def test_each_error_is_understood(providers, conversation, provider, answer, expected):
    providers.script = lambda request: answer
    error = failure_of(conversation(providers.model(provider)).ask)
    assert (
        error.cause or error.retry_after or ("busy" if error.busy and expected != "too_long" else error.failure)
    ) == expected, error
    assert len([request for request in providers.requests if PROBE not in request.text]) == 1
    assert (error.isolated, error.timed_out, error.cost_usd) == (False, False, 0)


def test_an_error_that_quotes_the_request_pauses_nothing(providers, conversation):
    quoting = errors.openai(422, None, "Bad input: why do we get insufficient_quota?")
    providers.script = lambda request: "OK" if PROBE in request.text else quoting
    talk = conversation(providers.model("mistral"))
    assert failure_of(talk.ask, "why do we get insufficient_quota?").failure == "rejected"


def test_a_fault_of_one_request_is_not_hidden_by_a_fallback_that_is_down(providers, conversation):
    providers.script = lambda r: errors.openai(401 if r.model == "small" else 400, None, "No.")
    talk = conversation(providers.model("local"), providers.model("local", strong=False))
    assert failure_of(talk.ask).failure == "rejected"


@each_provider
@pytest.mark.parametrize("seconds", [None, 100])
def test_the_length_asked_for_fits_the_time_out(providers, conversation, provider, seconds):
    providers.script = lambda request: "Short."
    conversation(providers.model(provider, timeout_seconds=seconds)).ask()
    assert 3000 < providers.limits[0] <= (seconds or 300) * TOKENS_A_SECOND
    assert not providers.bodies[0].get("stream")


@pytest.mark.parametrize("provider", list(NAMES)[:5])
def test_a_long_answer_is_asked_again_with_more_room_and_streamed(providers, conversation, provider):
    providers.script = lambda request: Ended("length") if len(providers.bodies) == 1 else "The whole answer."
    reply = conversation(providers.model(provider)).ask()
    assert (reply.text, reply.cut_off, providers.limits) == ("The whole answer.", False, [10_500, 64_000])
    assert [bool(body.get("stream")) for body in providers.bodies] == [False, True]
    assert reply.usage["output_tokens"] == 10_520


def test_a_call_that_is_given_up_is_paid_for_and_a_stream_may_take_longer(providers, conversation):
    providers.script = lambda request: "OK" if PROBE in request.text else Ended(None, "Slow.", seconds=2.5)
    talk = conversation(providers.model("anthropic", timeout_seconds=2))
    error = failure_of(talk.ask)
    assert (error.timed_out, error.usage["output_tokens"] >= providers.limits[0]) == (True, True)
    assert error.cost_usd > providers.limits[0] * talk.models.first(talk.prompt).prices[1]
    reply = talk.ask(stream=True)
    assert (reply.text, reply.cost_usd > 0) == ("Slow.", True)


def test_a_stream_that_falls_silent_times_out(providers, conversation):
    providers.script = lambda request: "OK" if PROBE in request.text else time.sleep(3) or "Late."
    assert failure_of(conversation(providers.model("local", timeout_seconds=1)).ask, stream=True).timed_out


def test_a_server_with_a_smaller_window_than_we_think_is_given_no_limit(providers, conversation):
    too_much = errors.openai(400, 400, "'max_tokens' is too large: 8000. This model's maximum context length is 8192")
    providers.script = lambda request: too_much if providers.limits[-1] else "Fine."
    talk = conversation(providers.model("local"))
    assert ([talk.ask().text, talk.ask().text], providers.limits) == (["Fine."] * 2, [8000, None, None])


@pytest.mark.parametrize(("window", "asked"), [(None, 32_000), (16_000, 16_000)])
def test_ollama_is_asked_for_the_window_and_so_cuts_nothing(providers, conversation, window, asked):
    providers.script, talk = lambda request: LS, conversation(providers.model("ollama", context_tokens=window))
    talk.ask("The task.")
    talk.ask("Much more. " * 1500)
    assert (providers.requests[-1].brief, providers.bodies[-1]["options"]["num_ctx"]) == ("The task.", asked)


def test_anthropic_gets_cache_markers_and_an_image_as_a_block_of_its_own(providers, conversation):
    async def url(file):
        return "data:image/png;base64,AAAA"

    providers.script, talk = lambda request: "Red.", conversation(providers.model("anthropic"))
    question = Question(talk.prompt, NO_HISTORY, '{"trigger": "t1", "images": {"a": "f1"}}', images=url)
    talk.runner.run(talk.models.answer(question))
    text, image = providers.bodies[0]["messages"][0]["content"]
    assert text["text"].endswith('{"kind": "image", "file": "a"}')
    assert image["source"] == {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    assert "cache_control" in image
    assert "cache_control" in providers.bodies[0]["system"][-1]


def test_every_default_model_takes_tools_and_is_not_listed_to_retire():
    litellm = load_litellm()
    for name in (name for pair in roles.DEFAULTS.values() for name in pair):
        known = litellm.model_cost.get(name) or litellm.model_cost[name.partition("/")[2]]
        assert (known["supports_function_calling"], known.get("deprecation_date")) == (True, None), name


def test_retry_after_in_either_form():
    soon = format_datetime(datetime.now(UTC) + timedelta(seconds=100), usegmt=True)
    assert 50 < retry_after({"retry-after": soon}) <= 100
    assert [retry_after({"retry-after": value}) for value in ("1.5", "-3", "soon", "", "1e99")] == [1.5, 0, 0, 0, 3600]
