"""Every job on a personal machine passes here: allowed by the policy, put to the owner, or refused."""

import asyncio
import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from nightdesk.daemon.isolation import RefusedError
from nightdesk.daemon.personal.asking import Questions
from nightdesk.daemon.personal.policy import Policy, Request
from nightdesk.daemon.protocol import frames

_AUDITED_CHARS = 20_000
_NOT_DONE = {
    "denied": "The machine's owner refused this, so it was not done.",
    "expired": "The machine's owner did not answer, so this was not done.",
    "withdrawn": "This was stopped while it waited for the machine's owner.",
}


class Gate:
    def __init__(self, policy: Policy, questions: Questions, audit: Path) -> None:
        self.waiting: dict[frames.Id, str] = {}  # the jobs that the owner is being asked about, and their questions
        self.on_asking: Callable[[frames.Id], None] = lambda job: None
        self.on_allowed: Callable[[frames.Id], None] = lambda job: None
        self._policy, self._questions, self._audit = policy, questions, audit

    async def admit(self, frame: frames.Run, stop: asyncio.Event) -> frames.Run:
        """Return the job as it may run, or raise `RefusedError`. A job that can't be written to the audit log fails."""
        request = frame.operation
        if not re.match("j[0-9]", frame.job):  # a job's files share a folder with the supervisor's own
            raise RefusedError("A job's id must start with j and a digit.")
        if isinstance(request, frames.Output | frames.Release | frames.Remove):
            return frame
        if isinstance(request, frames.Prepare):
            raise RefusedError("A personal machine runs no project's setup.")
        if frame.public or isinstance(request, frames.Diff | frames.Restore):
            raise RefusedError("A personal machine does no public work, and keeps no copy to diff.")
        if frame.secrets or frame.variables:  # a variable can change what an allowed command does
            raise RefusedError("A personal machine takes no variables from the service.")
        try:
            allowed, spelled_out = self._policy.without_asking(request), self._policy.as_approved(request)
        except ValueError as error:
            raise RefusedError(f"This machine can't use that path: {error}") from None
        action, detail = _describe(spelled_out)

        def record(decision: str) -> None:
            self._record(frame.job, session=frame.session, decision=decision, action=action, detail=detail)

        record("allowed" if allowed else "asked" if self._policy.asks else "refused")
        if allowed:
            return replace(frame, operation=allowed)
        if not self._policy.asks:
            raise RefusedError("This machine's policy does not allow this, and its owner takes no questions.")
        question = self._questions.pose(action, detail)
        self.waiting[frame.job] = question
        self.on_asking(frame.job)
        try:
            record(answer := await self._questions.wait(question, stop))
        finally:
            del self.waiting[frame.job]
        if answer != "approved":
            raise RefusedError(_NOT_DONE[answer])
        if self._policy.as_approved(spelled_out) != spelled_out and not isinstance(request, frames.Command):
            raise RefusedError("The path became a link while the machine's owner was being asked.")
        self.on_allowed(frame.job)
        return replace(frame, operation=spelled_out)

    def hear(self, answer: frames.Answer) -> None:
        if self._policy.trusts_server and answer.job in self.waiting:
            with contextlib.suppress(OSError):  # on a full disk the question stays open
                self._record(answer.job, answered_on="the service")
                self._questions.answer(self.waiting[answer.job], allow=answer.allow)

    def ended(self, result: frames.Result) -> None:
        with contextlib.suppress(OSError):  # it has run, so its result must go out even from a full disk
            self._record(result.job, state=result.state, exit_code=result.exit_code)

    def _record(self, job: frames.Id, **facts: object) -> None:
        bounded = {key: fact[:_AUDITED_CHARS] if isinstance(fact, str) else fact for key, fact in facts.items()}
        with self._audit.open("a", encoding="ascii") as log:
            print(json.dumps({"ts": datetime.now(UTC).isoformat(timespec="seconds"), "job": job} | bounded), file=log)


def _describe(request: Request) -> tuple[str, str]:
    match request:
        case frames.Command():
            return "run:", request.command
        case frames.Read():
            return "read:", request.path
        case frames.Search():
            return "list and search all the files in:", request.path
        case frames.Fetch():
            return "send out these files:", "\n".join(request.paths)
        case frames.Write(base64=True):
            return "write this file, whose bytes are not shown:", repr(request.path)
        case frames.Write():
            return "write this file, with the lines below it:", f"{request.path!r}\n{request.content}"
        case frames.Edit():
            return "edit:", f"{request.path!r}\nreplacing {'every ' * request.all}{request.old!r}\nwith {request.new!r}"
