"""Counts what the receiving ends saw, and names each promise that it breaks."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from nightdesk.shared.turns.runner import GAVE_UP

UNKNOWN = "The outcome is unknown."
_WAITING = re.compile(r"(The machine \S+ is offline|No machine is online), so ")
_FAILURE = re.compile(rf"I couldn't (finish|handle) .*: {GAVE_UP}\.")


@dataclass
class Evidence:
    expected: dict[str, str]  # each task's right answer
    acknowledged: dict[str, str]  # the trigger's id that the client was given for each task
    stored: list[tuple[str, str]]  # the task and id of each trigger that the service has at the end
    ledger: list[str]  # a task's name for each start of its command
    deliveries: list[dict]  # what the webhook was sent
    daemon_kills: int
    exits: list[str]  # processes that ended by themselves
    complete: bool  # the service recovered before each round, and came to rest after the last


def sort_of(text, expected):
    if text == expected:
        return "real"
    if text == UNKNOWN:
        return "unknown"
    return "waiting" if _WAITING.match(text) else "failure" if _FAILURE.match(text) else "wrong"


def replies(deliveries, expected):
    """The sorts of each task's messages. One that came again, unchanged and under the same id, counts once."""
    found = defaultdict(list)
    for _, task, text in dict.fromkeys((sent["id"], sent["thread"], sent["text"]) for sent in deliveries):
        found[task].append(sort_of(text, expected.get(task)))
    return found


def unanswered(deliveries, expected):
    heard = replies(deliveries, expected)
    return [task for task in expected if set(heard[task]) <= {"waiting"}]


def tally(seen):
    """Returns the counts, and the offenders under each thing that must not happen."""
    heard, starts = replies(seen.deliveries, seen.expected), Counter(seen.ledger)
    sorts = Counter(sort for task in heard.values() for sort in task)
    stored = Counter(task for task, _ in seen.stored)
    counts = {
        "tasks": len(seen.expected),
        "triggers acknowledged": len(seen.acknowledged),
        "commands started": len(seen.ledger),
        "real answers": sorts["real"],
        "answers of 'outcome unknown'": sorts["unknown"],
        "failure notices": sorts["failure"],
        "notices that a machine is offline": sorts["waiting"],
        "repeats of a reply, under the same id": len(seen.deliveries) - sorts.total(),
    }

    def with_a(sort):
        return [task for task in heard if sort in heard[task]]

    offences = {
        "triggers never acknowledged": [task for task in seen.expected if task not in seen.acknowledged],
        "acknowledged triggers lost": [
            task for task, ref in seen.acknowledged.items() if (task, ref) not in seen.stored
        ],
        "triggers stored twice": [task for task in stored if stored[task] > 1],
        "commands started twice": [task for task in starts if starts[task] > 1],
        "tasks unanswered": unanswered(seen.deliveries, seen.expected),
        "tasks answered twice": [task for task in heard if len(heard[task]) - heard[task].count("waiting") > 1],
        "wrong answers": with_a("wrong"),
        "real answers with no start in the ledger": [task for task in with_a("real") if not starts[task]],
        "unknown outcomes with no daemon killed": [] if seen.daemon_kills else with_a("unknown"),
        # A service that gave up on everything would keep every other promise.
        "tasks given up, if over a tenth": with_a("unknown") + with_a("failure")
        if (sorts["unknown"] + sorts["failure"]) * 10 > len(seen.expected)
        else [],
        "processes that ended by themselves": seen.exits,
        "stalls": [] if seen.complete else ["the service did not come to rest"],
    }
    return counts, offences
