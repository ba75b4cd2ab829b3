"""The arms, which differ only in settings, in what is sent and in the script; and one day played through them."""

import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nightdesk.bench import service
from nightdesk.bench.day import scripts, stage, workload
from nightdesk.bench.day.provider import Charge, Provider
from nightdesk.bench.day.workload import WARM_UP, Line
from nightdesk.bench.exchange import Json
from nightdesk.bench.model import ScriptedModel
from nightdesk.bench.results import Run
from nightdesk.shared.base.errors import UserError

SPEED = 10
_PATIENCE_SECONDS = 180  # of wall time, after the last message


def _as_it_is(line: Line) -> str:
    return line.thread


def _unowned(line: Line) -> str:
    return f"{line.thread}/{line.id}" if line.right == "forward" else line.thread


def _one_thread(line: Line) -> str:
    return line.thread if line.right == "drop" else "everything"


@dataclass(frozen=True)
class Arm:
    title: str
    thread: Callable[[Line], str] = _as_it_is
    settings: service.Settings = field(default_factory=dict)
    single: bool = False


ARMS = {
    "nightdesk": Arm("Nightdesk"),
    "no-forwarding": Arm("No forwarding", _unowned),
    "no-rules": Arm("No rules", settings={"rules": json.dumps([{"name": "all", "action": "keep", "source": "*"}])}),
    "single": Arm(
        "Single session", _one_thread, {"worker__fork_count": 1000, "watchdog__judge_seconds": 86400}, single=True
    ),
}


@dataclass(frozen=True)
class Played:
    lines: Sequence[Line]
    waits: dict[str, float]  # by line: simulated seconds from when it was due until its answer was received
    charges: list[Charge]
    states: Counter[str]  # of the lines' triggers
    unasked: int


def play(run: Run, arm: Arm, seed: int) -> Played:
    """Play one day through an arm, on a service of its own. Run one at a time: sped up, each would slow another."""
    lines, name = workload.day(seed, run.scale), f"Day {seed}, {arm.title}"
    run.progress(f"{name}: starting")
    longest = lines[-1].at / SPEED + _PATIENCE_SECONDS + service.START_SECONDS
    provider = Provider(
        scripts.SingleSession(lines, SPEED, longest) if arm.single else scripts.Team(lines, SPEED), SPEED
    )
    with ScriptedModel(provider, context_tokens=200_000, sift=provider) as model, stage.chat() as (webhook, messages):
        settings = {**stage.scaled(model.url, SPEED), "outbox__webhook_url": webhook, **arm.settings}
        with stage.serving(Path(tempfile.mkdtemp(dir=run.folder)), settings) as running:
            desk = _Desk(arm, lines, running, provider, messages)
            desk.warm_up()
            return desk.play(lambda sent: run.progress(f"{name}: {sent} of {len(lines)} messages sent"))


def faults(arm: Arm, lines: Sequence[Line], messages: Sequence[Json]) -> list[str]:
    """Return what went wrong. A line must get its one right answer in its own thread, or none if none is due."""
    found = []
    for line in lines:
        got = [message for message in messages if scripts.line_answered(message["text"]) == line.id]
        right = scripts.answer(line, [step.proof for step in line.steps])
        if len(got) != line.gets_answer:
            found.append(f"{line.id} ({line.kind}) got {len(got)} answers")
        elif got and got[0]["text"] != right:
            found.append(f"{line.id} ({line.kind}) got a wrong answer: {got[0]['text'][:200]}")
        elif got and got[0]["thread"] not in (line.thread, arm.thread(line)):
            found.append(f"{line.id} ({line.kind}) was answered in the thread {got[0]['thread']}")
    return found


@dataclass(frozen=True)
class _Desk:
    arm: Arm
    lines: Sequence[Line]
    running: service.Service
    provider: Provider
    messages: dict[str, Json]

    def warm_up(self) -> None:
        stage.post(self.running, self._trigger(WARM_UP))
        service.until(lambda: self.messages and self._at_rest(), f"the first task of the arm {self.arm.title}")
        self.messages.clear()
        self.provider.charges.clear()

    def play(self, progress: Callable[[int], None]) -> Played:
        start = time.monotonic()
        timed = [(start + line.at / SPEED, self._trigger(line)) for line in self.lines]
        ids = set(stage.post_on_time(self.running, timed, progress))
        deadline, due = time.monotonic() + _PATIENCE_SECONDS, {line.id for line in self.lines if line.gets_answer}
        while time.monotonic() < deadline and not (due <= self._received().keys() and self._at_rest()):
            time.sleep(0.5)
        if found := faults(self.arm, self.lines, list(self.messages.values())):
            raise UserError(f"The arm {self.arm.title} did not answer rightly: {'; '.join(found[:10])}")
        received = self._received()
        waits = {line.id: (received[line.id] - start) * SPEED - line.at for line in self.lines if line.asks}
        states = Counter(row["state"] for row in stage.listed(self.running, "triggers") if row["id"] in ids)
        return Played(self.lines, waits, list(self.provider.charges), states, len(self.messages) - len(waits))

    def _trigger(self, line: Line) -> Json:
        return line.trigger | {"thread": self.arm.thread(line)}

    def _received(self) -> dict[str, float]:
        return {scripts.line_answered(message["text"]): message["received"] for message in list(self.messages.values())}

    def _at_rest(self) -> bool:
        live = [session["state"] for session in stage.live_sessions(self.running)]
        status = stage.status(self.running)
        return live == ["waiting"] * self.arm.single and not (status["pending_triggers"] or status["pending_messages"])
