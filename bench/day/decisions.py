"""`--model`: a real model is the Router, and its decisions are scored against the workload's labels."""

import json
from collections import Counter
from collections.abc import Mapping

from nightdesk.bench import service
from nightdesk.bench.day import stage, workload
from nightdesk.bench.day.workload import Line
from nightdesk.bench.exchange import Answer, Json, Request, call
from nightdesk.bench.model import ScriptedModel
from nightdesk.bench.results import Figure, Row, Run, Table
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings import endpoints, roles
from nightdesk.shared.settings.main import Models

_SCORED = ("dispatch", "speculate", "reply", "ignore")  # code decides the rest
_BY_STATE = {"answered": "reply", "ignored": "ignore", "forwarded": "steer"}
_LINE_SECONDS = 3600  # a model's own time-out ends a call long before this


def endpoint(name: str, models: Models, environ: Mapping[str, str]) -> Json:
    """Return the Router's settings if it were this model, with its key, since a scratch service inherits none."""
    provider, _, rest = name.partition("/")
    if not (provider and rest):
        raise UserError(f"Name the model with its provider, such as openai/{provider or rest or 'small'}")
    is_set = models.router and models.router.name == name
    model = roles.choose(models, environ)["router"][0] if is_set else roles.unlisted_model(name, models, environ)
    exported = None if endpoints.is_keyless(model, environ) else environ.get(f"{provider.upper()}_API_KEY")
    key = model.api_key.get_secret_value() if model.api_key else exported
    return model.model_dump(exclude={"fallbacks"}) | {"api_key": key}


def measure(run: Run, router: Json) -> list[Table]:
    repeats = run.repeated(lambda seed: _decide_day(run, router, seed))
    rows = [_row(right, [[pair for pair in day if pair[0] == right] for day in repeats]) for right in _SCORED]
    columns = ["Right decision", "Messages", "Decided rightly", "Instead, in all repeats"]
    note = "The right decisions are model-labelled."
    return [Table(f"{router['name']} as the Router", columns, [*rows, _row("all", repeats)], note)]


def _row(name: str, repeats: list[list[tuple[str, str]]]) -> Row:
    wrong = Counter(made for day in repeats for right, made in day if made != right)
    shares = [100 * sum(made == right for right, made in day) / len(day) for day in repeats]
    instead = ", ".join(f"{made}: {count}" for made, count in wrong.most_common())
    return [name, str(len(repeats[0])), Figure(shares, "%"), instead]


def _decide_day(run: Run, router: Json, seed: int) -> list[tuple[str, str]]:
    """Return each line's right decision and the one made. Lines go one at a time, so speed does not count."""
    lines = [line for line in workload.day(seed, run.scale) if line.right in _SCORED]
    found: list[tuple[str, str]] = []
    with ScriptedModel(_finish_at_once) as scripted:
        worker = {"name": "openai/strong", "api_base": scripted.url, "api_key": "scripted"}
        models = json.dumps({"router": router, "worker": worker, "attempts": 3})
        with stage.serving(run.folder / str(seed), {"models": models, "router__batch_seconds": 0}) as running:
            for line in lines:
                run.progress(f"Repeat {seed}: message {len(found) + 1} of {len(lines)}")
                found.append((line.right, _decide(running, line)))
    if all(made.startswith("failed") for _, made in found):
        raise UserError(f"{router['name']} decided nothing. Every message {found[0][1]}")
    return found


def _decide(running: service.Service, line: Line) -> str:
    def settled() -> bool:
        status = stage.status(running)
        if status["problems"] and not status["starting"]:
            raise UserError(" ".join(status["problems"]))
        return not (status["pending_triggers"] or status["working_sessions"])

    posted = stage.post(running, line.trigger)
    service.until(settled, "the Router's decision", _LINE_SECONDS)
    trigger = running.http.get(f"/v1/triggers/{posted}").raise_for_status().json()
    if "budget" in (trigger["reason"] or ""):
        raise UserError("The default budget was spent before every message was decided. Lower --scale")
    if trigger["state"] == "dispatched":
        session = running.http.get(f"/v1/sessions/{trigger['session']}").raise_for_status().json()
        return "speculate" if session["speculative"] else "dispatch"
    return _BY_STATE.get(trigger["state"], f"{trigger['state']} ({trigger['reason']})")


def _finish_at_once(request: Request) -> Answer:
    """Finish every session at once. Speculation fails, which is silent, and so costs the Router no call."""
    if any(event.get("speculative") for event in request.events):
        return call("finish", outcome="failed", text="I could not reproduce it.")
    return call("finish", outcome="done", text="That is done, and the tests pass.")
