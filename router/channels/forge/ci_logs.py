"""Shortens a CI job's log for a model: first the step that failed, and then any page of the rest."""

import asyncio
import itertools
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.forge.client import tolerating
from nightdesk.router.channels.forge.events import Json
from nightdesk.shared.base.text import headline

MOST_CHARS = 12_000  # of one answer's lines, which leaves room for its notes within a job's result
_MOST_JOBS = 5
_MOST_STEPS = 2  # of one job
_LINE_CHARS = 1000  # a longer one is wrapped, so that it can be paged

_CONTROL = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|\([B0])")
_ACTIONS_STAMP = re.compile(r"\ufeff?(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)\.\d+Z ")
_ACTIONS_CLEAN_UP = (
    "Post job cleanup.",
    "Print service container logs: ",
    "Stop and remove container: ",
    "Cleaning up orphan processes",
)
_RUNNER_STAMP = re.compile(r"(?m)^\d{4}-\d\d-\d\dT[\d:.]+Z (?:[0-9a-f]{2}[OE] )?")
_RUNNER_GOES_ON = re.compile(r"\n\d{4}-\d\d-\d\dT[\d:.]+Z [0-9a-f]{2}[OE]\+")
_SECTION = re.compile(r"section_(start|end):\d+:([\w.-]+)(?:\[[^\]\r]*\])?\r")
_RUNNER_WORK = re.compile(
    r"resolve_secrets|prepare_(executor|script)|get_sources|restore_cache|download_artifacts|step_(script|release|run)"
    r"|build_script|upload_artifacts_on_success"
)
_RUNNER_CLEAN_UP = re.compile(r"after_script|archive_cache\w*|upload_artifacts_on_failure|cleanup_file_variables")
_TROUBLE = re.compile(r"(?i:\b(error|failed|failure|fatal|panic|traceback)\b)|\bFAIL\b|\w(Error|Exception)\b|^E  ")


@dataclass
class Log:
    lines: list[str] = field(default_factory=list)
    failed: list[range] = field(default_factory=list)  # the lines of each step that failed
    cause: str = ""  # in the runner's own words

    def add(self, raw: str) -> None:
        """Append a line without its colours, keeping only the last drawing of a progress bar."""
        line = _CONTROL.sub("", raw).rstrip("\r").rpartition("\r")[2]
        self.lines += [line[at : at + _LINE_CHARS] for at in range(0, len(line) or 1, _LINE_CHARS)]


def of_actions(text: str, job: Json) -> Log:
    """Parse a GitHub Actions log. Steps allowed to fail log errors too, so the failed steps' times decide."""
    failed = [step for step in job.get("steps") or () if step.get("conclusion") in ("failure", "timed_out")]
    times = [(step["started_at"][:19], step["completed_at"][:19]) for step in failed if step.get("completed_at")]
    log = Log(cause="; ".join(f"Failed step: {step['name']}" for step in failed))
    starts, erring, timely, work, stamp = [0], set[int](), set[int](), [0], ""
    for raw in text.removesuffix("\n").split("\n"):
        if found := _ACTIONS_STAMP.match(raw):
            stamp, raw = found[1], raw[found.end() :]
        if log.lines and raw.startswith(("##[group]Run ", *_ACTIONS_CLEAN_UP)):
            work += [len(starts)] if raw.startswith("##") and work[-1] == len(starts) - 1 else []
            starts.append(len(log.lines))
        if raw.startswith("##[error]"):
            erring.add(len(starts) - 1)
        if any(start <= stamp <= end for start, end in times) and (len(starts) - 1 in erring or not erring & timely):
            timely.add(len(starts) - 1)
        if not raw.startswith("##[endgroup]"):
            log.add(raw.removeprefix("##[group]"))
    chosen = sorted(erring & timely or erring or timely & set(work)) or work[-1:]
    ends = [*starts[1:], len(log.lines)]
    log.failed = [range(starts[step], ends[step]) for step in chosen]
    return log


def of_runner(text: str, job: Json) -> Log:
    """Parse a GitLab runner's log. The runner stops at the section that fails, and then only cleans up."""
    log, start, end = Log(), 0, None
    for raw in _RUNNER_STAMP.sub("", _RUNNER_GOES_ON.sub("", text)).removesuffix("\n").split("\n"):
        for edge, name in _SECTION.findall(raw):
            if edge == "start" and _RUNNER_WORK.fullmatch(name):
                start, end = len(log.lines), None
            elif edge == "start" and end is None and _RUNNER_CLEAN_UP.fullmatch(name):
                end = len(log.lines)
        if (rest := _SECTION.sub("", raw)) == raw or _CONTROL.sub("", rest).strip():
            log.add(rest)
    log.failed = [range(start, len(log.lines) if end is None else end)]
    log.cause = next((line for line in log.lines[:-10:-1] if line.startswith("ERROR: Job failed")), "")
    return log


@dataclass(frozen=True)
class Logs:
    """The logs of one run's failed jobs."""

    jobs: Sequence[Json]
    download: Callable[[Json], Awaitable[bytes]]
    parse: Callable[[str, Json], Log]

    async def read(self, wanted: str | None, line: int | None) -> str:
        jobs = [job for job in self.jobs if wanted in (None, str(job["id"]), job["name"])]
        if not self.jobs:
            return "No job of this run has failed."
        if not jobs:
            raise ChannelError(f"there is no such failed job. These failed: {_names(self.jobs)}", permanent=True)
        shown = jobs[: 1 if line else _MOST_JOBS]
        sections = [f"== {headline(job['name'])} ==\n{await self._of(job, line, len(shown))}" for job in shown]
        if rest := jobs[len(shown) :]:
            sections.append(f"These failed too: {_names(rest)}")
        return "\n\n".join(sections)

    async def _of(self, job: Json, line: int | None, sharers: int) -> str:
        with tolerating(404, 410):
            content = await self.download(job)
            log = await asyncio.to_thread(self.parse, content.decode("utf-8-sig", "replace"), job)
            if line:
                return _page(log.lines, line)
            return await asyncio.to_thread(_failure, log, job["id"], MOST_CHARS // sharers)
        return "Its log is gone, or not there yet."


def _names(jobs: Sequence[Json]) -> str:
    return headline(", ".join(f"{job['name']} (job {job['id']})" for job in jobs), 1500)


def _fitting(lines: Iterable[str], room: int) -> list[str]:
    kept = []
    for line in lines:
        if (room := room - len(line) - 1) < 0:
            break
        kept.append(line)
    return kept


def _page(lines: list[str], first: int) -> str:
    if first > len(lines):
        return f"Its log has only {len(lines)} lines."
    shown = _fitting(itertools.islice(lines, first - 1, None), MOST_CHARS)
    after = first + len(shown)
    return "\n".join([*shown, f"[It goes on at line {after}, of {len(lines)}.]" if after <= len(lines) else "[End.]"])


def _failure(log: Log, job: object, room: int) -> str:
    steps = log.failed[:_MOST_STEPS]
    shown = [line for step in steps for line in _excerpt(log.lines, step, room // len(steps))]
    if shown == log.lines:
        return "\n".join(shown)
    where = headline(", ".join(f"{step.start + 1}-{step.stop}" for step in log.failed), 100)
    note = f"[What failed is in lines {where}, of {len(log.lines)}. For more, ask for job {job} and a `line`.]"
    return "\n".join([*filter(None, [headline(log.cause, 200)]), *shown, note])


def _excerpt(lines: list[str], step: range, room: int) -> list[str]:
    """Return a whole step if it fits, else its command, its end, and the first error lines between them."""
    own = lines[step.start : step.stop]
    if len(_fitting(own, room)) == len(own):
        return own
    head, tail = _fitting(own, room // 6), _fitting(reversed(own), room * 7 // 12)[::-1]
    between = step[len(head) : len(step) - len(tail)]
    trouble = _fitting((f"{at + 1}: {lines[at][:300]}" for at in between if _TROUBLE.search(lines[at])), room // 4)
    gap = f"[Lines {between.start + 1}-{between.stop} are left out"
    return [*head, *([f"{gap}, but for these:", *trouble, "]"] if trouble else [f"{gap}.]"]), *tail]
