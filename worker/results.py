"""Words a job's result for the model: as plain text, in which no line can pass for an event."""

import re

from nightdesk.shared.db.schema import Job

_ENDS = r"\n\r\v\f\x85\u2028\u2029"  # a model reads more characters as line ends than `^` does
_LIKE_AN_EVENT = re.compile(rf"(?<![^{_ENDS}])(?=[^\S{_ENDS}]*\{{[^{_ENDS}]*?[\"'](?:kind|trigger)[\"']\s*:)")
_MARKED = "[Lines that look like events are marked with |, which is not part of them.]"
_NOTES_OF_READ = re.compile(r"(?m)(?:^\[(?:Line \d+ is cut short|This file is not|To go on, read).*\]\n?)+\Z")


def of_command(job: Job) -> str:
    """Return a line that says how the job ended, and then its output."""
    code = f" with code {job.exit_code}" if job.exit_code is not None else ""
    unusual = (f", signal {job.signal}" if job.signal else "") + (", truncated" if job.truncated else "")
    return f"{job.ref} {job.state}{code}{unusual}\n{plain(job.output)}".removesuffix("\n")


def plain(output: str) -> str:
    marked, count = _LIKE_AN_EVENT.subn("| ", output)
    return f"{marked.rstrip()}\n{_MARKED}" if count else output


def numbered(page: str, first: int) -> str:
    """Number a page of a file. The machine does not, since a number would split a secret before it is masked."""
    notes = found[0] if (found := _NOTES_OF_READ.search(page)) else ""
    lines = page.removesuffix(notes).removesuffix("\n").split("\n") if page != notes else []
    shown = [f"{number}\t{line}".removesuffix("\r") for number, line in enumerate(lines, first)]
    return plain("\n".join([*shown, notes]).removesuffix("\n")) or "[The file is empty.]"
