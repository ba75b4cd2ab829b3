"""A seeded half hour of a team's messages, each with the model-labelled right decision. Times are simulated."""

import random
from dataclasses import dataclass
from typing import Literal

from nightdesk.bench.exchange import Json

Kind = Literal["task", "follow-up", "question", "aside", "direct", "problem", "chatter", "noise"]
Decision = Literal["dispatch", "speculate", "forward", "reply", "ignore", "drop"]

RIGHT: dict[Kind, Decision] = {
    "task": "dispatch",
    "follow-up": "forward",
    "question": "forward",
    "aside": "forward",
    "direct": "reply",
    "problem": "speculate",
    "chatter": "ignore",
    "noise": "drop",
}
QUICK: tuple[Kind, ...] = ("follow-up", "question", "direct")
ARRIVAL_SECONDS = 24 * 60
QUICK_SECONDS, SLOW_SECONDS = (0.5, 3.0), (20.0, 90.0)
OUTPUT_CHARACTERS = 2400
ROOMS, _PEOPLE, _ASKING_SECONDS = 50, 1000, 4  # of a flood

_SUBJECTS = [
    f"{product} {part}"
    for product in ("invoice", "payroll", "order", "refund", "customer")
    for part in ("export", "search", "importer", "report")
]
_TASKS = (
    "Nightdesk, the {} times out on large accounts. Find out why and fix it.",
    "Nightdesk, add a date filter to the {}, with tests.",
    "Nightdesk, move the {} to the new database driver and run its test suite.",
    "Nightdesk, profile the {} and tell me where the time goes.",
)
_PROBLEMS = (
    "Ugh, test_due_dates fails on main with a ValueError whenever the month is December.",
    "test_rounding is red on main again: it expects 10.05 and gets 10.04.",
    "The CSV writer crashes with a KeyError when a row has no currency. No time for it today.",
    "test_login has failed with a TypeError on every run since this morning's merge.",
)
_DIRECT = [
    f"Nightdesk, what does HTTP status {code} mean?" for code in (204, 301, 304, 401, 403, 409, 410, 422, 429, 503)
]
_CHATTER = (
    "Noodles at half past twelve, anyone?",
    "Count me in.",
    "I'll be ten minutes late for the stand-up.",
    "member-2, could you look at my slides when you have a moment?",
    "The customer call went well. They want to renew for two years.",
    "Who has the key to the small meeting room?",
    "I'm off on Friday, so member-4 has the pager.",
    "Thanks, that explains it.",
    "Shall we move the planning meeting to Thursday?",
    "Good talk on database indexes at yesterday's meetup. I'll share my notes.",
    "member-5, do you prefer the blue logo or the green one?",
    "Back from lunch.",
)
# The Router ignores these too, but they state facts that may matter later, so the sift leaves them to it.
WORTH_KNOWING = (_CHATTER[4], _CHATTER[6])
_NOISE: tuple[Json, ...] = (
    {"role": "bot", "sender": "deploy-bot", "text": "Deployed to staging."},
    {"role": "bot", "sender": "ci", "kind": "ci", "status": "success", "text": "All checks passed."},
    {"role": "bot", "sender": "ci", "kind": "ci", "status": "running", "text": "Checks have started."},
    {"role": "bot", "sender": "chat", "kind": "link_preview", "text": "Release notes: what is new this month"},
    {"kind": "reaction", "text": "Reacted with a thumbs-up."},
    {"kind": "join", "text": "Joined the channel."},
)


@dataclass(frozen=True)
class Step:
    """A command. Its `proof` is a sum that the shell works out, so a right answer shows that it ran."""

    name: str
    seconds: float
    number: int

    @property
    def slow(self) -> bool:
        return self.seconds > QUICK_SECONDS[1]

    @property
    def proof(self) -> str:
        return f"{self.name}={self.number * 7}"

    def command(self, speed: float) -> str:
        output = f"printf '%0{OUTPUT_CHARACTERS}d\\n' 0"
        return f"sleep {self.seconds / speed:.3f} && {output} && echo {self.name}=$(({self.number} * 7))"


@dataclass(frozen=True)
class Line:
    id: str
    at: float
    kind: Kind
    trigger: Json  # as it is posted
    steps: tuple[Step, ...] = ()
    fails: bool = False  # a problem that the Worker can't fix

    @property
    def text(self) -> str:
        return str(self.trigger["text"])

    @property
    def thread(self) -> str:
        return str(self.trigger["thread"])

    @property
    def right(self) -> Decision:
        return RIGHT[self.kind]

    @property
    def asks(self) -> bool:
        return self.kind in ("task", *QUICK)

    @property
    def gets_answer(self) -> bool:
        return self.asks or (self.kind == "problem" and not self.fails)

    @property
    def job_seconds(self) -> float:
        return sum(step.seconds for step in self.steps)


WARM_UP = Line(
    "warm-up",
    0,
    "task",
    {"thread": "warm-up", "sender": "member-1", "text": "Nightdesk, check that your shell works."},
    (Step("warm-up.0", 0.5, 1),),
)


def day(seed: int, scale: float = 1) -> list[Line]:
    """Return a day's 300 messages. A smaller scale has fewer in less time, and shorter tasks, but some of each kind."""
    draw = _Draw(seed, scale, ARRIVAL_SECONDS * scale)
    for subject in draw.random.sample(_SUBJECTS, draw.count(len(_SUBJECTS))):
        draw.task(subject)
    for index, text in enumerate(_PROBLEMS[: max(2, draw.count(len(_PROBLEMS)))]):
        draw.add("problem", {"thread": f"problem-{index}", "text": text}, draw.work(), fails=index % 2 == 1)
    for index, text in enumerate(_DIRECT[: draw.count(len(_DIRECT))]):
        draw.add("direct", {"thread": f"direct-{index}", "text": text})
    for _ in range(draw.count(116)):
        draw.chatter()
    for index in range(draw.count(90)):
        draw.add("noise", {"thread": f"feed-{index % 10}"} | draw.random.choice(_NOISE))
    return sorted(draw.lines, key=lambda line: line.at)


def flood(seed: int, count: int, seconds: float, one_in: int = 6) -> list[Line]:
    """Return `count` lines of a company's chatter, and direct questions, which are the same whatever the count.

    Half of the chatter begins a thread, and the rest goes on in the first of its room. `one_in` so many lines of it is
    worth knowing.
    """
    draw, idle = _Draw(seed, 1, seconds), [text for text in _CHATTER if text not in WORTH_KNOWING]

    def somebody() -> Json:
        return {"room": f"room-{draw.random.randrange(ROOMS)}", "sender": f"member-{draw.random.randint(1, _PEOPLE)}"}

    asked = max(1, round(seconds / _ASKING_SECONDS))
    for index in range(asked):
        question = somebody() | {"thread": f"direct-{index}", "text": draw.random.choice(_DIRECT)}
        draw.add("direct", question, at=(index + draw.random.uniform(0.25, 0.75)) * seconds / asked)
    for index in range(count):
        said = somebody() | {"text": draw.random.choice(idle if draw.random.randrange(one_in) else WORTH_KNOWING)}
        draw.add("chatter", said | {"thread": f"talk-{index}" if index % 2 else said["room"]})
    return sorted(draw.lines, key=lambda line: line.at)


class _Draw:
    def __init__(self, seed: int, scale: float, seconds: float) -> None:
        self.random = random.Random(seed)
        self.lines: list[Line] = []
        self._scale, self._seconds = scale, seconds

    def count(self, full: int) -> int:
        return max(1, round(full * self._scale))

    def add(
        self, kind: Kind, trigger: Json, jobs: tuple[float, ...] = (), *, at: float | None = None, fails: bool = False
    ) -> Line:
        name = f"line-{len(self.lines)}"
        steps = (Step(f"{name}.{n}", seconds, self.random.randint(1000, 9999)) for n, seconds in enumerate(jobs))
        usual = {"sender": f"member-{self.random.randint(1, 8)}", "addressed": kind in ("task", *QUICK)}
        at = self.random.uniform(0, self._seconds) if at is None else at
        self.lines.append(line := Line(name, at, kind, usual | trigger, tuple(steps), fails))
        return line

    def work(self) -> tuple[float, ...]:
        jobs = [self.random.uniform(*QUICK_SECONDS) for _ in range(self.count(self.random.randint(3, 8)))]
        jobs += [self.random.uniform(*SLOW_SECONDS) for _ in range(self.count(self.random.randint(1, 3)))]
        return tuple(self.random.sample(jobs, len(jobs)))

    def chatter(self) -> None:
        self.add("chatter", {"thread": f"talk-{self.random.randint(1, 12)}", "text": self.random.choice(_CHATTER)})

    def task(self, subject: str) -> None:
        """Add a task and its follow-ups. They come before its jobs could have ended, so it is running in any arm."""
        thread, text = {"thread": subject.replace(" ", "-")}, self.random.choice(_TASKS).format(subject)
        task = self.add("task", thread | {"text": text}, self.work())
        asker = thread | {"sender": task.trigger["sender"]}
        look = (self.random.uniform(*QUICK_SECONDS),)
        later: list[tuple[Kind, Json, tuple[float, ...]]] = [
            ("follow-up", asker | {"text": f"While you're there: which file holds the {subject}'s settings?"}, look),
            ("question", asker | {"text": f"How far have you got with the {subject}?"}, ()),
            ("aside", thread | {"text": f"Good that someone is looking at the {subject}."}, ()),
        ]
        for kind, trigger, jobs in later:
            self.add(kind, trigger, jobs, at=task.at + self.random.uniform(15, task.job_seconds))
