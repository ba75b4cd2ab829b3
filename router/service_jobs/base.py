"""The context that a service job's code is given, and helpers for running steps on the session's machine."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nightdesk.router.access.vault import Vault
from nightdesk.router.channels.base import Forge
from nightdesk.shared.base.errors import ServiceJobError
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Owner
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

    def check_steps(self) -> None:
        if failed := next((step for step in self.steps if not step.succeeded), None):
            raise ServiceJobError(failed.output.strip() or f"A step ended as {failed.state}. Try again.")


def take_steps(tx: Tx, owner: Owner, *operations: dict[str, Any]) -> None:
    """Start these operations on the session's machine, and park the service job until they have ended."""
    service_job = owners.SERVICE_JOB.subject(tx, owner)
    for operation in operations:
        jobs.create(tx, service_job.session, operation).step_of = service_job.id
    owners.park(tx, owner)


def script(body: str, **variables: str) -> dict[str, Any]:
    assignments = "".join(f"{name}={shlex.quote(value)}\n" for name, value in variables.items())
    return {"type": "command", "command": f"set -e\n{assignments}{body}", "timeout_seconds": 600}


def folder(repository: str) -> str:
    """Return where the repository is checked out, relative to the sandbox's home."""
    return f"repos/{repository}"
