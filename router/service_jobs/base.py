"""The context that a service job's code is given, and helpers for running steps on the session's machine."""

import shlex
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from nightdesk.router.access.vault import Vault
from nightdesk.router.channels.base import Forge
from nightdesk.shared.base.errors import ServiceJobError
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.operations import Command, Operation
from nightdesk.shared.db.schema import File, Job, Owner
from nightdesk.shared.domain.work import jobs
from nightdesk.shared.turns import owners
from nightdesk.shared.turns.runner import Turn

SPOOL = "~/.nightdesk"  # in the sandbox


@dataclass(frozen=True)
class ServiceJob:
    turn: Turn
    job: Job
    steps: list[Job]  # its jobs on the machine so far, all ended
    forges: Mapping[str, Forge]
    vault: Vault

    def forge(self, source: str) -> Forge:
        if source not in self.forges:
            raise ServiceJobError(f"{source} is not set up.")
        return self.forges[source]

    async def file_and_secrets(self, number: int | None) -> tuple[bytes, list[tuple[str, str]]]:
        """Return a stored file's content, and the secrets of the job's space, which must not be in it."""
        return await self.turn.write(
            lambda tx, owner: (tx.get_one(File, number).content, self.vault.to_mask(tx, owner.space))
        )

    def check_steps(self) -> None:
        if failed := next((step for step in self.steps if not step.succeeded), None):
            raise ServiceJobError(failed.output.strip() or f"A step ended as {failed.state}. Try again.")


# What runs each type of service job. It returns the result, or None if it has ended the job or waits for a step.
Runners = dict[str, Callable[[ServiceJob], Awaitable[str | None]]]


def take_steps(tx: Tx, owner: Owner, *steps: Operation) -> None:
    """Start these operations on the session's machine, and park the service job until they have ended."""
    for operation in steps:
        start_step(tx, owner, operation)
    owners.park(tx, owner)


def start_step(tx: Tx, owner: Owner, operation: Operation) -> Job:
    service_job = owners.SERVICE_JOB.subject(tx, owner)
    step = jobs.create(tx, service_job.session, operation)
    step.step_of = service_job.id
    return step


def script(body: str, **variables: str) -> Command:
    assignments = "".join(f"{name}={shlex.quote(value)}\n" for name, value in variables.items())
    return Command(command=f"set -e\n{assignments}{body}", timeout_seconds=600)


def folder(repository: str) -> str:
    """Return where the repository is checked out, relative to the sandbox's home."""
    return f"repos/{repository}"
