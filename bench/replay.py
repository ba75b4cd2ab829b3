"""Plans: a scripted Worker written as straight-line code.

A plan is a generator that yields tool calls and is sent their results. Like a real model it keeps nothing
between requests: each time it is replayed from its start against the history in the request.
"""

import re
from collections.abc import Generator
from dataclasses import dataclass

from nightdesk.bench.exchange import Call, Json, Request, job_in, text_of


@dataclass(frozen=True)
class Result:
    ok: bool
    text: str


@dataclass(frozen=True)
class Conclusion:
    outcome: str
    text: str


@dataclass(frozen=True)
class Waiting:
    job: str


Plan = Generator[Call, Result, Conclusion]


def replay(plan: Plan, request: Request) -> Call | Waiting | Conclusion:
    """Return the plan's first call that the history lacks, or else the job it waits for, or else its end."""
    answers = {m["tool_call_id"]: text_of(m) for m in request.messages if m["role"] == "tool"}
    # One iterator for the whole plan, so that a repeated command is matched with its later result.
    history = iter(request.calls)
    try:
        wanted = next(plan)
        while made := next((c for c in history if Call(c.name, c.arguments) == wanted), None):
            result = _result(made, answers[made.id], request.events)
            if isinstance(result, Waiting):
                return result
            wanted = plan.send(result)
    except StopIteration as end:
        conclusion: Conclusion = end.value
        return conclusion
    return wanted


def _result(made: Call, answer: str, events: list[Json]) -> Result | Waiting:
    if made.name not in ("bash", "start"):
        return Result(not answer.startswith("Error:"), answer)
    if started := re.match(r"Started (\w+)", answer):
        job = next((e for e in events if e.get("kind") == "job" and e["job"] == started[1]), None)
        if job is None:
            return Waiting(started[1])
    elif (job := job_in(answer)) is None:
        return Result(False, answer)
    return Result(job["state"] == "exited" and job["exit_code"] == 0, job.get("output") or "")
