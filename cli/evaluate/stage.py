"""Plays a scene's past into a scratch store, and leaves its new triggers waiting.

Lines go through the real intake, and the Router's earlier decisions through its real tools. Only what Workers did is
written down directly, since no Worker runs.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count

from nightdesk.cli.evaluate import arrivals
from nightdesk.cli.evaluate.arrivals import FORGE, NOW, REPOSITORY, SETTINGS
from nightdesk.cli.evaluate.scene import Line, Scene, Step, Work
from nightdesk.cli.evaluate.scratch import Scratch
from nightdesk.router.decide import loop, state
from nightdesk.router.decide.decision import Decision
from nightdesk.router.decide.sift import state as sift
from nightdesk.router.decide.tools.catalog import TOOLS
from nightdesk.router.intake import handover, pipeline
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Machine, Pull, Session, Trigger
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.team import memories, schedules
from nightdesk.shared.domain.work import inbox, jobs, messages, pulls, sessions
from nightdesk.shared.model import tools
from nightdesk.shared.model.models import Answer, CostEstimator
from nightdesk.shared.model.replies import Call, Reply
from nightdesk.shared.turns import owners
from nightdesk.watchdog.judge import cases
from nightdesk.worker import results

_LONG_AGO = 9 * 24 * 60  # minutes
_GAP = 2  # minutes between lines that give no time
_JUST_NOW = 0.2  # minutes. Overheard talk has waited for its batch by then

Moment = tuple[float, Callable[[Tx], object]]  # how many minutes ago, and what happened


class Stage:
    def __init__(self, scene: Scene, passed: Mapping[int, str] | None = None) -> None:
        """`passed` has the sift's reasons for the `overheard` triggers that the Router never saw."""
        self.scene, self._passed = scene, passed or {}
        self.overheard: list[int] = []  # the earlier lines that a service would have sifted
        self.sessions: dict[str, str] = {}  # ids, by their names in the scene
        self.triggers: dict[str, Line] = {}  # the new lines, by id
        self.space = ""  # of the new lines
        self._numbers = count(1)
        self.store = Scratch(NOW)
        for ago, happen in sorted(self._moments(), key=lambda moment: -moment[0]):
            self.store.now = NOW - 60 * ago
            self.store.run(happen)
        self.store.now = NOW

    def _moments(self) -> Iterator[Moment]:
        scene = self.scene
        yield 10 * _LONG_AGO, self._begin
        for place, line in enumerate(reversed(scene.past)):
            yield line.ago or _LONG_AGO + _GAP * place, partial(self._decided, line=line, seen=False)
        for name, work in scene.sessions.items():
            yield from self._life(name, work)
        for place, line in enumerate(reversed(scene.earlier), 1):
            yield line.ago or _GAP * place, partial(self._decided, line=line, seen=True)
        for line in scene.new:
            yield _JUST_NOW, partial(self._new, line=line)

    def _life(self, name: str, work: Work) -> Iterator[Moment]:
        def of_session(happen: Callable[[Tx, Session], object]) -> Callable[[Tx], object]:
            return lambda tx: happen(tx, self._session(tx, name))

        yield work.ago, partial(self._dispatch, name=name, work=work)
        taken = [step for step in work.steps for _ in range(step.times)]
        total = len(taken) + bool(work.running or work.asks or work.done)
        for place, step in enumerate(taken, 1):
            ago = work.idle + (work.ago - work.idle) * (total - place) / total
            yield ago, of_session(partial(self._step, work=work, name=name, step=step))
        yield work.idle, of_session(partial(self._settle, work=work))
        for place, line in enumerate(reversed(work.talk), 1):
            there = line.model_copy(update={"place": work.place})
            yield line.ago or _GAP * place, partial(self._arrive, line=there, label=name)

    def _begin(self, tx: Tx) -> None:
        tx.insert(Machine(id="pool-1", online_until=NOW + 60, system="Linux", sandbox="docker", journal="1"))
        for each in self.scene.memories:
            space = arrivals.space_of(each.place, each.by)
            memories.add(tx, space, each.kind, each.text, source="api", person=each.by)

    def _arrive(self, tx: Tx, line: Line, label: str = "") -> Trigger:
        if line.report:
            return self._report(tx, self._session(tx, line.session or ""), line.outcome, line.report)
        label = label or line.place.partition("/")[2] or str(next(self._numbers))
        return pipeline.accept(tx, arrivals.incoming(self.scene, line, label, tx.now), SETTINGS)[0]

    def _new(self, tx: Tx, line: Line) -> None:
        trigger = self._arrive(tx, line)
        if trigger.state != "pending":
            raise ValueError(f"{self.scene.name}: a new line was {trigger.state}, so the Router would not see it")
        for cron, text in [] if self.triggers else self.scene.schedules:
            schedules.add(tx, tools.Schedule(text=text, cron=cron), trigger.thread, trigger.sender, SETTINGS.zone)
        self.triggers[trigger.ref], self.space = line, trigger.space

    def _decided(self, tx: Tx, line: Line, *, seen: bool) -> None:
        trigger = self._arrive(tx, line)
        if trigger.state != "pending":
            return
        call = self._call("ignore", triggers=[trigger.ref])
        if line.answer or line.report:
            call = self._call("reply", thread=trigger.thread.name, **({"text": line.answer} if line.answer else {}))
        if not seen:
            self._carry_out(tx, trigger, call)
            return
        tx.now += SETTINGS.router.batch_seconds
        router = owners.ROUTER.of(tx, trigger.space)
        parts = sift.take(tx, router, SETTINGS, CostEstimator(loop.CONTEXT_TOKENS))
        self.overheard += [number for part in parts for number in part.triggers]
        sift.commit(tx, router, [(part, Reply("", [], "earlier")) for part in parts])
        if reason := self._passed.get(trigger.id):
            sift.pass_over(trigger, reason)
        if batch := state.next_batch(tx, router, SETTINGS, CostEstimator(loop.CONTEXT_TOKENS)):
            state.commit(tx, router, batch, Answer(Reply("", [call], "earlier"), None), SETTINGS)

    def _carry_out(self, tx: Tx, trigger: Trigger, call: Call) -> None:
        """Carry out a decision that has since left the Router's context."""
        (result,) = Decision(tx, trigger.space, [trigger.id], {}, {}).carry_out(TOOLS, [call], SETTINGS)
        if trigger.state == "pending":
            raise ValueError(f"{self.scene.name}: {result}")

    def _dispatch(self, tx: Tx, name: str, work: Work) -> None:
        trigger = self._arrive(tx, work, name)
        self._carry_out(tx, trigger, self._call("dispatch", triggers=[trigger.ref], brief=work.brief or trigger.text))
        if trigger.state != "dispatched" or trigger.session is None:
            raise ValueError(f"{self.scene.name}: {name} got no session of its own")
        self.sessions[name] = trigger.session.ref

    def _step(self, tx: Tx, session: Session, work: Work, name: str, step: Step) -> None:
        if step.warned:
            case = cases.Case(session.id, session.ref, "", quiet=False)
            cases.apply_verdict(tx, case, cases.Verdict(state="stuck", reason=step.warned))
        elif step.hears:
            self._arrive(tx, Line.model_validate({"by": work.by, "in": work.place, "ask": step.hears}), name)
        elif step.call:
            self._act(tx, session, self._call(step.call[0], **step.call[1]), step.out, step.thinks)
        else:
            job = _job(tx, session, step.run or "")
            job.state, job.exit_code, job.output = "exited", step.code, step.out
            self._act(tx, session, self._call("bash", command=step.run), results.of_command(job), step.thinks)

    def _settle(self, tx: Tx, session: Session, work: Work) -> None:
        """Leave the session as the Router or the judge finds it."""
        session.state = "running"
        if work.running:
            job = _job(tx, session, work.running)
            self._act(tx, session, self._call("start", command=work.running), f"Started {job.ref}")
            job.announce, session.state = True, "waiting"
        if work.pull:
            pull = Pull(space=session.space, session=session, source=FORGE, repository=REPOSITORY, base="main")
            pull.branch, pull.title = f"nightdesk/{session.ref}", session.brief
            url, address = f"https://github.com/{REPOSITORY}/pull/{work.pull}", {"number": work.pull}
            there = pulls.Opened(work.pull, url, f"{REPOSITORY}#{work.pull}", address)
            handover.opened(tx, tx.insert(pull), there, session.space)
        if work.asks:
            self._act(tx, session, self._call("report", text=work.asks, wait=True), "Asked.")
            self._report(tx, session, "question", work.asks)
        elif work.done:
            self._act(tx, session, self._call("finish", outcome="done", text=work.done), "Finished.")
            self._report(tx, session, "done", work.done)
        for report in tx.rows(Trigger, session_id=session.id, kind="report", state="pending"):
            report.state = "answered"
            messages.say(tx, report.thread, report.text, [report])

    def _report(self, tx: Tx, session: Session, outcome: str, text: str) -> Trigger:
        _read_inbox(tx, session)
        if outcome in ("done", "failed"):
            sessions.finish(tx, session, "done" if outcome == "done" else "failed", text)
        else:
            sessions.tell_router(tx, session, outcome, text, source="watchdog" if outcome == "stuck" else "worker")
        if outcome == "question":
            session.question, session.asked_at = text, tx.now
        if session.question or session.following:
            session.state = "waiting"
        return tx.rows(Trigger, session_id=session.id, kind="report", newest=True, limit=1)[0]

    def _act(self, tx: Tx, session: Session, call: Call, result: str, thinks: str = "") -> None:
        owner, session.acted_at = owners.SESSION.of(tx, session), tx.now
        steps.record_reply(tx, owner, _read_inbox(tx, session), Reply(thinks, [call], "earlier"), None)
        steps.record_result(tx, owner, call, result)

    def _call(self, name: str, /, **arguments: object) -> Call:
        return Call(f"call{next(self._numbers):05}", name, json.dumps(arguments, ensure_ascii=False))

    def _session(self, tx: Tx, name: str) -> Session:
        return tx.get_one(Session, Session.number_of(self.sessions[name]))


def _job(tx: Tx, session: Session, command: str) -> Job:
    return jobs.create(tx, session, operations.Command(command=command))


def _read_inbox(tx: Tx, session: Session) -> str:
    unread = inbox.unread(tx, session)
    for item in unread:
        item.unread = False
    return "\n".join(item.line for item in unread)
