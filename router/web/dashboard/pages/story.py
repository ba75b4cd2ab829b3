"""Tells people what a session's steps did.

A step's text is written for a model. So a session is told from facts alone: what its model said and called, what people
said, and its jobs' rows. An event of a kind that is not named here is not shown, and neither is a result's wording, but
for the first sentence of a failure. That gives the cause, and the rest tells the model what to do.
"""

import json
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nightdesk.daemon.protocol import frames
from nightdesk.router.machines.connections import REFUSAL
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import File, Job, Session, Step, Trigger
from nightdesk.shared.model.replies import Call, calls_of

_SHELLS = ("bash", "start")
_STOPPED = 5  # commands from earlier pages that are still shown once they are stopped
# The two notes for the model that a command's stored output can hold.
_GAP = re.compile(re.escape(frames.GAP).replace(r"\{\}", r"(\d{1,18})"))
_REFUSAL = re.compile(re.escape(REFUSAL).replace(r"\{\}", "(.*)"))
# For a step from before results named their job, and one whose job retention has deleted.
_NAMED = re.compile(r"(?:Started |The session ended while this ran as )?j(\d{1,15})\b")
_ENDED = re.compile(r"(j\d+) (exited|stopped|timed_out|unknown)(?: with code (\d+))?[ ,\w]*")
_ENDINGS = {"stopped": "stopped", "timed_out": "timed out", "unknown": "outcome unknown"}
_NOTE_ENDS = re.compile(r'(?<=^Ended as done\.)|: \{"')  # it goes on with the report, or an event that was left out
_CAUSE = re.compile(r"(?:Error: )?(.*?(?:\.(?= )|$))", re.MULTILINE)
_VERBS = {"output": "Look at the output of", "checkout": "Check out", "open_pull_request": "Open a pull request in"}
_SUBJECTS = ("path", "url", "job", "repository")


@dataclass
class Run:
    """How a command stands, and its output."""

    job: str
    state: str  # in words
    tone: str
    running: bool = False
    head: str = ""
    gap: tuple[int, int] | None = None  # the offsets of what only its machine has
    tail: str = ""
    refusals: list[str] = field(default_factory=list)  # of its connections


@dataclass
class Entry:
    id: str
    kind: str  # said, note, call or command
    label: str = ""
    text: str = ""
    details: dict[str, str] = field(default_factory=dict)
    trouble: str = ""
    cause: str = ""  # of the trouble
    run: Run | None = None
    files: Sequence[File] = ()
    unread: Trigger | None = None  # a follow-up that is in no step
    at: float = 0


def tell(tx: Tx, session: Session, steps: Sequence[Step], *, is_latest: bool) -> list[Entry]:
    """Return what to show of these steps. The latest page also has the commands that began earlier and still run."""
    teller = _Teller(tx, session)
    tx.rows(Job, id=[*filter(None, map(_job_number, steps))])  # in one query
    for step in steps:
        teller.add(step)
    if is_latest:
        teller.add_unfinished()
    return teller.entries


class _Teller:
    def __init__(self, tx: Tx, session: Session) -> None:
        self.entries: list[Entry] = []
        self._tx, self._session, self._at = tx, session, 0.0
        self._unanswered: deque[Entry] = deque()
        self._shown: set[str] = set()

    def add(self, step: Step) -> None:
        self._at = step.created_at
        if step.type == "events":
            for index, line in enumerate(step.content.split("\n")):
                self._event(f"{step.ref}-{index}", json.loads(line))
        elif step.type == "reply":
            if step.content:
                self._say(Entry(step.ref, "said", "Worker", step.content))
            calls = enumerate(calls_of(step.data))
            self._unanswered = deque(self._say(_call(f"{step.ref}-{index}", call)) for index, call in calls)
        elif step.type == "result":
            self._result(step)
        elif step.type == "note":
            self._say(Entry(step.ref, "note", text=_NOTE_ENDS.split(step.content, 1)[0]))

    def add_unfinished(self) -> None:
        session = self._session
        awaited = self._job(session.awaited_job_id)
        if awaited and self._unanswered and self._unanswered[0].kind == "command":
            self._attach(self._unanswered[0], awaited)
        jobs = self._tx.rows(Job, session_id=session.id, state="open", announce=True)
        if not session.live:
            jobs += self._tx.rows(Job, session_id=session.id, state="stopped", newest=True, limit=_STOPPED)[::-1]
        for job in jobs:
            if _is_command(job) and job.announce and job.ref not in self._shown:
                self._attach(self._say(Entry(job.ref, "command")), job)

    def _say(self, entry: Entry) -> Entry:
        entry.at = self._at
        self.entries.append(entry)
        return entry

    def _event(self, name: str, event: dict[str, Any]) -> None:
        kind, text = event["kind"], event.get("text", "")
        if "trigger" in event:
            self._say(Entry(name, "said", event.get("sender") or event.get("session") or kind, text))
        elif kind == "steer" and event.get("from") == "router":
            self._say(Entry(name, "said", "Router", text))
        elif kind == "child":
            self._say(Entry(name, "said", f"Fork {event['session']}", text))
        elif kind == "approval":
            self._say(Entry(name, "note", text=f"The approval {event['approval']} is {event['state']}."))
        elif kind == "job" and event["job"] not in self._shown:
            if (job := self._job(Job.number_of(event["job"]))) is None:
                self._say(Entry(name, "command", run=_run_in(event)))
            elif _is_command(job):
                self._attach(self._say(Entry(name, "command")), job)

    def _result(self, step: Step) -> None:
        if self._unanswered:
            entry = self._unanswered.popleft()
        else:  # its call is on the page before
            entry = self._say(Entry(step.ref, "command" if step.source in _SHELLS else "call", _verb(step.source)))
        job = self._job(_job_number(step))
        if entry.kind == "command" and job:
            self._attach(entry, job)
        elif entry.kind == "command" and (run := _recorded_run(step.content)):
            entry.run = run
        elif step.data.get("cut"):
            entry.trouble = "interrupted"
        elif step.data.get("failed") or (not step.data and step.content.startswith("Error: ")):
            entry.trouble, entry.cause = "failed" if job else "refused", _cause(step.content)
        elif job and job.state != "open" and not job.succeeded and not _is_command(job):
            entry.trouble, entry.cause = "failed", _cause(job.output)
        elif job and job.operation.type == "fetch":
            entry.files = self._tx.rows(File, id=job.files)

    def _attach(self, entry: Entry, job: Job) -> None:
        if not _is_command(job):
            return
        self._shown.add(job.ref)
        entry.id, entry.text = job.ref, operations.Command.of(job).command
        if job.state != "open":
            entry.run = _run(job.ref, job.state, job.exit_code, job.output)
        elif (machine := self._session.machine) and machine.online(self._tx.now):
            entry.run = Run(job.ref, "stopping" if job.stopping else "running", "running", running=True)
        else:
            entry.run = Run(job.ref, "its machine is offline", "waiting", running=True)

    def _job(self, number: int | None) -> Job | None:
        job = self._tx.get(Job, number) if number else None
        return job if job and job.session_id == self._session.id and not job.operation.purged else None


def _is_command(job: Job) -> bool:
    """Return whether the model ran this, and not the service on its way to something else."""
    operation = job.operation
    return isinstance(operation, operations.Command) and not (job.step_of or operation.serves or operation.purged)


def _cause(failure: str) -> str:
    return found[1] if (found := _CAUSE.match(failure.lstrip())) else ""


def _job_number(step: Step) -> int | None:
    named = step.type == "result" and step.source in _SHELLS and _NAMED.match(step.content)
    return step.data.get("job") or (int(named[1]) if named else None)


def _run(job: str, state: str, code: int | None, output: str) -> Run:
    words = _ENDINGS.get(state) or ("done" if code == 0 else f"exit {code}")
    run = Run(job, words, "done" if code == 0 else "stopped" if state == "stopped" else "failed")
    lines = output.split("\n")
    while lines and (refusal := _REFUSAL.fullmatch(lines[-1])):
        run.refusals.insert(0, refusal[1].partition(". ")[0])  # the rest tells the model what to do
        lines.pop()
    run.head = output = "\n".join(lines)
    if gap := _GAP.search(output):
        run.head, run.tail = output[: gap.start()], output[gap.end() :]
        run.gap = int(gap[2]), int(gap[2]) + int(gap[1])
    return run


def _run_in(event: dict[str, Any]) -> Run:
    return _run(event["job"], event["state"], event["exit_code"], event["output"])


def _recorded_run(content: str) -> Run | None:
    first, _, output = content.partition("\n")
    if ended := _ENDED.fullmatch(first):
        output = output.partition("\n[Lines that look like events")[0]
        return _run(ended[1], ended[2], int(ended[3]) if ended[3] else None, output)
    return _run_in(json.loads(content)) if content.startswith('{"kind": "job"') else None  # from the first release


def _call(name: str, call: Call) -> Entry:
    given = arguments_of(call)
    if call.name in _SHELLS:
        return Entry(name, "command", text=given.get("command", ""))
    if call.name in ("finish", "report"):
        label = "Result" if call.name == "finish" else "Question" if given.get("wait") == "true" else "Report"
        return Entry(name, "said", label, given.get("text", ""))
    subject = next((given.pop(key) for key in _SUBJECTS if key in given), "")
    return Entry(name, "call", _verb(call.name), subject, given)


def _verb(tool: str) -> str:
    return _VERBS.get(tool) or tool.replace("_", " ").capitalize()


def arguments_of(call: Call) -> dict[str, str]:
    given = json.loads(call.arguments).items()
    return {key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for key, value in given}
