"""Both ends of a measured task: the scripted model, and the webhook that takes the answers."""

import itertools
import json
import queue
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from nightdesk.bench import service
from nightdesk.bench.exchange import Answer, Call, Request, call
from nightdesk.bench.model import ScriptedModel
from nightdesk.bench.wire import Response, Server
from nightdesk.shared.base.errors import UserError

_PATIENCE_SECONDS = 300


@dataclass
class Task:
    """A task whose Worker makes these calls in turn, and then answers. Times are those of `time.monotonic`."""

    name: str  # also its thread, its text and its answer
    calls: Sequence[Call]
    model_seconds: float
    routed: list[float] = field(default_factory=list)  # when each request came that showed it to the Router
    asked: list[float] = field(default_factory=list)  # when each of its Worker's requests came
    replied: list[float] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    said: queue.Queue[tuple[float, str]] = field(default_factory=queue.Queue)

    @property
    def outcomes(self) -> list[str]:
        """The results of the commands that have ended."""
        return [result for result in self.results if not result.startswith("Started")]

    def heard(self, seconds: float = _PATIENCE_SECONDS) -> float:
        """Waits for the next message on its thread, and returns when that came."""
        try:
            at, text = self.said.get(timeout=seconds)
        except queue.Empty:
            raise UserError(f"{self.name} got no answer in {seconds} s") from None
        if text != self.name:
            raise UserError(f"{self.name} was answered with: {text}")
        return at


class Stage:
    """Scripts the models and takes the answers. The Router's model takes no time, so all of its cost is overhead."""

    def __init__(self) -> None:
        self.settings: service.Settings = {}  # those that point a service at this model and webhook
        self.first: dict[str, Request] = {}  # by role
        self.calls = 0
        self._tasks: dict[str, Task] = {}
        self._numbers = itertools.count(1)

    def task(self, calls: Sequence[Call] = (), model_seconds: float = 0) -> Task:
        name = f"task-{next(self._numbers)}"
        self._tasks[name] = Task(name, calls, model_seconds)
        return self._tasks[name]

    def script(self, request: Request) -> Answer:
        self.calls += 1
        self.first.setdefault(request.role, request)
        if request.role == "router":
            return [self._route(request, trigger) for trigger in request.triggers]
        if request.role != "worker":
            return call("verdict", state="progressing", reason="It is.") if request.role == "watchdog" else "Tasks ran."
        task = self._tasks[request.brief]
        task.asked.append(request.at)
        task.results += [*request.results, *(json.dumps(event) for event in request.fresh if "job" in event)]
        time.sleep(task.model_seconds)
        task.replied.append(time.monotonic())
        if task.results and task.results[-1].startswith("Started"):
            return "Waiting."  # a command that is slow to start costs a further call
        step = len(request.calls)
        return task.calls[step] if step < len(task.calls) else task.name

    def receive(self, authorization: str, raw: bytes) -> Response:
        message = json.loads(raw)
        self._tasks[message["thread"]].said.put((time.monotonic(), message["text"]))
        return Response(200, {})

    def _route(self, request: Request, trigger: dict[str, str]) -> Call:
        if trigger["kind"] == "report":
            return call("reply", thread=trigger["thread"], text=trigger["text"])
        if not trigger["addressed"]:
            return call("ignore", triggers=[trigger["trigger"]])
        self._tasks[trigger["thread"]].routed.append(request.at)
        return call("dispatch", triggers=[trigger["trigger"]], brief=trigger["thread"])


@contextmanager
def opened() -> Iterator[Stage]:
    stage = Stage()
    with ScriptedModel(stage.script, context_tokens=10**6, keep=False) as model, Server(stage.receive, "/") as answers:
        # A day's tokens are used in minutes here. The budgets are still counted and checked.
        caps = {f"budget__{cap}_tokens": 10**12 for cap in ("daily", "person_daily")}
        stage.settings = {**service.on_model(model.url), **caps, "outbox__webhook_url": f"{answers.url}/"}
        yield stage
