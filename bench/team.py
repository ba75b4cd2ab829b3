"""The demo's workload: a team's conversation about its project, and the scripted Router and Worker for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from nightdesk.bench import plans
from nightdesk.bench.exchange import Answer, Call, Failure, Json, Request, call, pass_over
from nightdesk.bench.project import create_project
from nightdesk.bench.replay import Conclusion, Plan, Waiting, replay

__all__ = ["CONVERSATION", "Line", "create_project", "script"]


@dataclass(frozen=True)
class Task:
    brief: str
    plan: Callable[[], Plan]


@dataclass(frozen=True, kw_only=True)
class Line:
    """One message in the team's chat. The script is not shown what is expected of the service."""

    seconds: float
    thread: str
    sender: str
    text: str
    addressed: bool = False
    when_waiting: bool = False  # Hold the line until its thread's session is waiting on a job.
    task: Task | None = None
    note: str  # What to watch for.
    expected_state: Literal["ignored", "dispatched", "forwarded"]  # Of the line's trigger.
    expected_outcome: Literal["done", "failed"] | None = None  # Of the session that it starts.
    expected_answer: bool = False


CONVERSATION = [
    Line(
        seconds=0,
        thread="lunch",
        sender="member-3",
        text="Noodles at half past twelve, anyone?",
        note="Chatter: Nightdesk stays silent.",
        expected_state="ignored",
    ),
    Line(
        seconds=1,
        thread="month-end",
        sender="member-1",
        text="Nightdesk, run the reconciliation and tell me whether the books balance.",
        addressed=True,
        task=Task("Run python3 -m tally.reconcile and report any mismatch.", plans.reconcile),
        note="A request: a session starts a slow job in its own copy of the project.",
        expected_state="dispatched",
        expected_outcome="done",
        expected_answer=True,
    ),
    Line(
        seconds=2,
        thread="csv-export",
        sender="member-2",
        text="Nightdesk, the CSV export breaks when a customer's name has a comma. Please fix it.",
        addressed=True,
        task=Task("Fix the CSV export for names with commas; test and commit.", plans.fix_export),
        note="Another request: a second session works on it in parallel.",
        expected_state="dispatched",
        expected_outcome="done",
        expected_answer=True,
    ),
    Line(
        seconds=3,
        thread="month-end",
        sender="member-1",
        text="While that runs: what VAT do we charge on books?",
        addressed=True,
        when_waiting=True,
        task=Task("Look up the VAT rate for books.", plans.look_up_vat),
        note="A follow-up: it goes straight to the thread's session, which answers while its job runs.",
        expected_state="forwarded",
        expected_answer=True,
    ),
    Line(
        seconds=5,
        thread="red-build",
        sender="member-3",
        text="Ugh, test_dates is red on main. Something about December.",
        task=Task("Reproduce the failure in tests.test_dates; fix, test and commit.", plans.fix_due_date),
        note="Overheard: Nightdesk tries a fix unasked, and speaks only once the tests pass.",
        expected_state="dispatched",
        expected_outcome="done",
        expected_answer=True,
    ),
    Line(
        seconds=7,
        thread="flaky-test",
        sender="member-4",
        text="I think the VAT rounding test failed once on my laptop last week.",
        task=Task("Try to reproduce a flaky failure in tests.test_vat.", plans.chase_flaky_test),
        note="Overheard too, but it can't be reproduced: the session fails and nobody is told.",
        expected_state="dispatched",
        expected_outcome="failed",
    ),
    Line(
        seconds=9,
        thread="lunch",
        sender="member-2",
        text="Count me in.",
        note="More chatter, more silence.",
        expected_state="ignored",
    ),
]

TASK_BY_TEXT = {line.text: line.task for line in CONVERSATION if line.task}
TASK_BY_BRIEF = {task.brief: task for task in TASK_BY_TEXT.values()}


def script(request: Request) -> Answer:
    if request.role == "router":
        return [_route(trigger) for trigger in request.triggers] or "Nothing to decide."
    if request.role == "sift":
        return pass_over(request, lambda text: any(text == line.text and not line.task for line in CONVERSATION))
    if request.role == "worker":
        return _work(request)
    return Failure(400, f"The team's script has no part for the {request.role}.")


def _route(trigger: Json) -> Call:
    ids = [trigger["trigger"]]
    if trigger["kind"] == "report":
        return call("reply", thread=trigger["thread"], text=trigger["text"], triggers=ids)
    if task := TASK_BY_TEXT.get(trigger["text"]):
        return call("dispatch", triggers=ids, brief=task.brief, speculative=not trigger["addressed"])
    return call("ignore", triggers=ids)


def _work(request: Request) -> Answer:
    task = TASK_BY_BRIEF[request.brief]
    step = replay(task.plan(), request)
    for follow_up in _follow_ups(request, task):
        aside = replay(follow_up.plan(), request)
        if not isinstance(aside, Conclusion):
            return _act(aside)
        report = call("report", text=aside.text)
        if aside.text not in request.text and all(c.arguments != report.arguments for c in request.calls):
            # With no job open, plain text would be the session's final report.
            return aside.text if isinstance(step, Waiting) else report
    return _act(step)


def _follow_ups(request: Request, task: Task) -> list[Task]:
    asked = (TASK_BY_TEXT.get(event["text"]) for event in request.events if "trigger" in event)
    return [other for other in asked if other and other is not task]


def _act(step: Call | Waiting | Conclusion) -> Answer:
    if isinstance(step, Conclusion):
        return call("finish", outcome=step.outcome, text=step.text)
    if isinstance(step, Waiting):
        return f"Job {step.job} is running; I will report when it ends."
    return step
