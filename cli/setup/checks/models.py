"""Checks of the models. Each gets the real prompt and tools of every role that it serves, and a small task."""

import asyncio
import os
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from nightdesk.cli.setup.checks.checking import Check, FaultError, check
from nightdesk.router.decide import loop as router
from nightdesk.router.decide.tools.catalog import TOOLS as ROUTER_TOOLS
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.imports import load_litellm
from nightdesk.shared.base.text import Event, json_lines, tokens
from nightdesk.shared.db.schema import Step
from nightdesk.shared.domain.calls import summarizer
from nightdesk.shared.model.context import History, Window
from nightdesk.shared.model.models import Models, Prompt
from nightdesk.shared.model.provider import ModelError, Provider
from nightdesk.shared.model.provider_errors import REMEDIES
from nightdesk.shared.model.replies import Reply
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.settings import endpoints, roles
from nightdesk.shared.settings.main import Model, Settings
from nightdesk.watchdog.judge import loop
from nightdesk.worker import loop as worker
from nightdesk.worker.tools.catalog import TOOLS as WORKER_TOOLS

UNPRICED = "Its price is unknown, so only budgets in tokens limit it."

_REQUEST = "Run the command `echo ready`, and tell me what it prints."
_TRIGGER = {"trigger": "t1", "kind": "message", "thread": "doctor", "sender": "member-1", "addressed": True}
_TASKS: dict[str, list[Event]] = {
    "router": [_TRIGGER | {"text": _REQUEST}],
    "worker": [{"kind": "brief", "text": _REQUEST, "requester": "member-1"}],
    "watchdog": [
        {"kind": "brief", "session": "s1", "text": _REQUEST},
        {"kind": "step", "type": "reply", "seconds_ago": 1, "text": 'bash({"command": "echo ready"})'},
    ],
    "summary": [{"id": "st1", "type": "result", "text": "The command `echo ready` printed: ready"}],
}
_PARSERS = {"router": ROUTER_TOOLS.parse, "worker": WORKER_TOOLS.parse, "watchdog": loop.TOOLS.parse}
_REMEDIES = {
    "unavailable": "Check api_base and the network. If the provider is busy, try again later.",
    "declined": "Choose another model: this one refuses a harmless request.",
    "rejected": "Check the model's name and options, and that its server takes tools.",
    "too_long": "Give the model's server a larger context window.",
}
_LEAST_ROOM = 1000
_OLLAMA_PORT = 11434


def checks(settings: Settings, config: Path) -> list[Check]:
    """Return one check for each model and fallback, however many roles share it."""
    try:
        chains = roles.choose(settings.models, os.environ)
    except UserError as error:
        return [_unusable(str(error), "See docs/how-to/choose-models.md.")]
    if not chains:
        return [_unusable("No model is set.", roles.missing(settings.models, config).removeprefix("No model is set. "))]
    prompts = {"router": router.prompt(settings), "watchdog": loop.prompt(), "summary": summarizer.prompt()}
    uses: list[tuple[Model, dict[str, Prompt]]] = []
    for role, chain in chains.items():
        if role == roles.choice_key(roles.LIGHT) and roles.LIGHT not in settings.models.choices:
            continue
        for place, model in enumerate(chain):
            model = model.model_copy(update={"fallbacks": []})
            if model not in (known for known, _ in uses):
                uses.append((model, {}))
            served = next(served for known, served in uses if known == model)
            served[f"{role} fallback" if place else role] = prompts.get(role) or worker.prompt(settings)
    litellm = load_litellm()
    return [
        Check(
            f"model {model.name}",
            partial(_check, Provider(litellm, model), served, _withheld(model, settings)),
            _REMEDIES["unavailable"],
        )
        for model, served in uses
    ]


@check("models")
def _unusable(detail: str, remedy: str) -> str:
    raise FaultError(detail, remedy)


def _withheld(model: Model, settings: Settings) -> str:
    """Return a note on any key or address that is set but not sent to this model, and how to send it."""
    variable, shared = f"{endpoints.provider_at(model.name).upper()}_API_KEY", settings.models
    if endpoints.is_keyless(model, os.environ) and (shared.api_key or os.environ.get(variable)):
        name = "models.api_key" if shared.api_key else variable
        return f" {name} is not sent to its api_base. If it should be, set api_key beside that."
    if not endpoints.address_of(model) and (shared.api_base or (shared.api_key and not model.api_key)):
        return " It takes no api_base or api_key from [models], which are another provider's. Give it its own."
    return ""


async def _check(provider: Provider, served: dict[str, Prompt], withheld: str) -> str:
    by_role = {prompt.role: prompt for prompt in served.values()}
    tries = (_try(provider, prompt) for prompt in by_role.values())
    # On a small server of one's own, calls that run together slow each other until they time out.
    faults = [await each for each in tries] if provider.api_base else await asyncio.gather(*tries)
    if found := {role: fault for role, fault in zip(by_role, faults, strict=True) if fault}:
        first = next(iter(found.values()))
        alike = ", ".join(role for role, fault in found.items() if str(fault) == str(first))
        others = (f"\nAs {role}: {fault}" for role, fault in found.items() if str(fault) != str(first))
        raise FaultError(f"As {alike}: {first}{''.join(others)}\n{withheld}", first.remedy)
    did = "called their tools" if by_role.keys() - {"summary"} else "answered"
    seen = f"For {', '.join(served)}. It {did}. {'' if any(provider.prices) else UNPRICED}".strip() + withheld
    at_ollama = urlsplit(provider.api_base or "").port == _OLLAMA_PORT
    if provider.name.startswith("ollama/") or (at_ollama and provider.name.startswith("openai/")):
        remedy = "Name it ollama_chat/MODEL, with no /v1 in api_base."
        problem = "In this way Ollama can't be given both the tools and the window, and may cut the prompt."
        raise FaultError(f"{seen} {problem}", remedy, state="warning")
    if provider.retires:
        raise FaultError(f"{seen} It is listed to retire on {provider.retires}.", "Name a newer one.", state="warning")
    return seen


async def _try(provider: Provider, prompt: Prompt) -> FaultError | None:
    """Give the model a role's task, and return any fault. A reply is sent back too, as providers check that as well."""
    models = Models({prompt.role: [provider]})
    if models.estimator(prompt).room < _LEAST_ROOM:
        detail = f"The prompt and tools take {tokens(prompt.preamble):,} tokens, which leaves no room in its window."
        return FaultError(detail, "Give the model a larger window, and set context_tokens to it.")
    events, history = json_lines(_TASKS[prompt.role]), History([], prompt.role == "worker", Window(), 0)
    reply = await models.ask(prompt, events, history)
    if isinstance(reply, Reply):
        if fault := _fault(prompt, reply):
            return fault
        if prompt.role in ("router", "worker"):
            data = asdict(reply)
            steps = [Step(id=1, type="events", content=events), Step(id=2, type="reply", content=reply.text, data=data)]
            steps += [Step(id=3, type="result", content="ready") for _ in reply.calls]
            reply = await models.ask(prompt, "", replace(history, steps=steps))
    if isinstance(error := reply, ModelError):
        detail = str(error).removeprefix(f"{provider.name}: ")
        if error.cause:
            what, remedy = REMEDIES[error.cause]
            return FaultError(f"The provider {what}. {detail}", f"{remedy[0].upper()}{remedy[1:]}.")
        slow = " If the model is only slow, raise models.timeout_seconds." if error.timed_out else ""
        return FaultError(detail, _REMEDIES[error.failure] + slow)
    return None


def _fault(prompt: Prompt, reply: Reply) -> FaultError | None:
    if 0 < (read := reply.usage["input_tokens"]) < tokens(prompt.system) // 3:
        detail = f"The server read only {read} tokens of the prompt, so it cuts prompts short."
        return FaultError(detail, _REMEDIES["too_long"])
    if reply.wrote_a_call:
        return FaultError("It wrote its tool call as text.", "Turn on the server's parser for this model's tool calls.")
    if prompt.role == "summary":
        return None if reply.text else FaultError("Its reply held no text.", "Choose another model for summaries.")
    if not reply.calls:
        remedy = "Choose a model that calls tools. A server of your own may need tool calling turned on."
        return FaultError("It answered, but called no tool.", remedy)
    try:
        _PARSERS[prompt.role](reply.calls[0])
    except ToolError as error:
        return FaultError(f"Its call of {reply.calls[0].name} was not valid: {error}", "Choose a stronger model.")
    return None
