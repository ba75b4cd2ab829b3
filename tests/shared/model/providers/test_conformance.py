"""The real service on each provider's own format: the main job, a rebuild, a changed prompt, and a day of errors."""

import json
import secrets

import pytest
import tomli_w

from nightdesk.bench.model import call
from nightdesk.shared.model.provider import PROBE
from tests.cli.setup.test_doctor import doctor, findings
from tests.shared.model.providers import errors
from tests.shared.model.providers.server import NAMES, Ended
from tests.support.scripts import done, every_role, finish_with_output, job_events
from tests.support.service import Service, eventually

pytestmark = pytest.mark.long  # each provider has a service of its own

ACCOUNT_ERRORS = {
    name: next(error for error, expected in cases if expected in ("credit", "quota", "model"))
    for name, cases in errors.ERRORS.items()
}


def write_settings(data, providers, provider):
    roles = {"router": providers.model(provider, strong=False), "worker": providers.model(provider)}
    data.mkdir(exist_ok=True)
    (data / "nightdesk.toml").write_text(tomli_w.dumps({"models": roles | {"context_tokens": 12_000}}))


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(f"provider-{name}")) for name in NAMES]
)
def running(request, all_providers, tmp_path_factory, sandbox_kind):
    write_settings(data := tmp_path_factory.mktemp(request.param) / "data", all_providers, request.param)
    with Service(data, sandbox__kind=sandbox_kind, router__batch_seconds=0.3) as service:
        yield request.param, service


@pytest.fixture
def provider(running):
    return running[0]


@pytest.fixture
def desk(running, providers):
    service = running[1]
    service.space, providers.script = f"private:{secrets.token_hex(4)}", every_role
    yield service
    providers.script = every_role
    service.stop_sessions()
    service.quiet()
    assert providers.invalid == []


def as_worker(worker):
    return lambda r: worker(r) if r.role == "worker" and PROBE not in r.text else every_role(r)


def test_a_long_task_goes_on_through_rebuilds_and_a_new_persona(desk, providers):
    moves = [call("bash", command=f"seq {number}000 {number}900") for number in range(1, 11)]
    moves += [call("report", text="Go on?", wait=True), call("bash", command="echo the end")]

    def worker(request):
        if request.results and request.results[-1].startswith("Started") and not job_events(request):
            return "Waiting."
        return moves.pop(0) if moves else finish_with_output(request)

    providers.script = as_worker(worker)
    session = desk.session_of(desk.say("the task"))
    assert desk.hears() == ["Go on?"]
    (desk.data / "prompts").mkdir(exist_ok=True)
    (desk.data / "prompts" / "persona.md").write_text("Speak like a sailor.")

    def has_the_persona():
        desk.settled(desk.say("anything new?", "aside", addressed=False))
        return "like a sailor" in providers.requests[-1].text

    eventually(has_the_persona)
    desk.say("yes")
    assert desk.hears(count=2)[1] == "the end"
    assert any(step["type"] == "rebuild" for step in desk.steps(session))
    last = [request for request in providers.requests if request.role == "worker"][-1]
    assert (last.brief, "like a sailor" in last.text, "A summary." in last.text) == ("the task", True, True)


@pytest.mark.parametrize("role", ["router", "worker"])
def test_a_refused_message_fails_alone_and_leaves_the_history(desk, providers, provider, role):
    if provider == "ollama":
        pytest.skip("Ollama has no refusals")
    refusal = Ended("refusal", "Sure, fir", [call("bash", command="touch ran")])
    providers.script = lambda r: refusal if "forbidden" in r.text and role in ("router", r.role) else every_role(r)
    refused, fine = desk.say("echo something forbidden"), desk.say("echo fine", "other")
    assert ("refused" in desk.hears()[0], desk.hears("other")) == (True, ["fine"])
    desk.quiet()
    providers.requests.clear()
    desk.say("echo next")
    assert desk.hears(count=2)[1:] == ["next"]
    assert not any("forbidden" in request.text or "touch ran" in str(request.body) for request in providers.requests)
    assert [desk.trigger(ref)["state"] for ref in (refused, fine)] == ["failed", "dispatched"]


def test_a_reply_that_broke_off_is_asked_again(desk, providers, provider):
    failure = (
        errors.anthropic(500, "api_error", "Failed") if provider in ("anthropic", "ollama") else Ended("broke_off")
    )
    answers = [failure, done("A whole sentence.")]
    providers.script = as_worker(lambda request: answers.pop(0))
    desk.say("the task")
    assert desk.hears() == ["A whole sentence."]


def test_an_account_that_needs_its_owner_pauses_work_and_says_what_to_do(desk, providers, provider):
    providers.script = lambda request: ACCOUNT_ERRORS[provider]
    desk.say("echo kept")
    (notice,) = desk.hears()
    readiness = desk.http.get("/readyz")
    assert (readiness.status_code, notice.partition("needs to ")[2].partition(". Your")[0] in readiness.text) == (
        503,
        True,
    )
    assert "paused" in notice
    providers.script = every_role
    assert desk.hears(count=2)[1:] == ["kept"]
    assert desk.http.get("/readyz").status_code == 200


def test_doctor_makes_each_roles_call_and_names_what_is_wrong(providers, tmp_path):
    models = {name: providers.model(name) for name in NAMES}
    models |= {"spent": providers.model("gemini", strong=False), "no-parser": providers.model("local", strong=False)}
    models |= {"retiring": providers.model("mistral", name="mistral/mistral-medium-latest")}
    settings = {"router": providers.model("anthropic", strong=False), "worker": models.pop("anthropic")}
    (tmp_path / "nightdesk.toml").write_text(tomli_w.dumps({"models": settings | {"choices": models}}))
    faults = {"gemini-flash-latest": ACCOUNT_ERRORS["gemini"], "small": '<tool_call>{"name": "bash"}</tool_call>'}
    providers.script = lambda request: faults.get(request.model) or every_role(request)
    found = findings(doctor(tmp_path, "--json"))
    assert "turn on billing" in found.pop("model gemini/gemini-flash-latest").lower()
    assert "wrote its tool call as text" in found.pop("model openai/small")
    assert "listed to retire" in found.pop("model mistral/mistral-medium-latest")
    assert [text[:3] for name, text in found.items() if name.startswith("model ")] == ["ok:"] * 9, json.dumps(found)
    assert providers.invalid == []
