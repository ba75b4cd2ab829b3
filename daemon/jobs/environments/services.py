"""Starts a project's databases and caches on the sandbox's loopback. They live as long as the sandbox does."""

import asyncio
from collections.abc import Sequence

from nightdesk.daemon.jobs.environments.steps import Steps, call
from nightdesk.daemon.workspace.project import Service

READY_SECONDS = 60
_SHOWN_OF_FAILURE = 1000  # characters of output


def exports(services: Sequence[Service]) -> str:
    """Return shell text that points PostgreSQL's clients at the built-in server."""
    ports = [service.port for service in services if _is_postgres(service)]
    return "".join(f"export PGHOST=127.0.0.1 PGPORT={port} PGUSER=postgres; " for port in ports)


async def start(steps: Steps, services: Sequence[Service]) -> list[str]:
    """Start the services and wait until each is ready or has failed. Return what the Worker must know of them."""
    calls = (call("service", each.name, each.port, each.command, READY_SECONDS) for each in services)
    ready, notes = [], []
    for service, result in zip(services, await asyncio.gather(*map(steps.run, calls)), strict=True):
        if result.exit_code == 0:
            login = " (user postgres, no password)" if _is_postgres(service) else ""
            ready.append(f"{service.name} on 127.0.0.1:{service.port}{login}")
        else:
            output = result.output.strip()[-_SHOWN_OF_FAILURE:]
            notes.append(f"[The service {service.name} did not start. See ~/.services/{service.name}.log.]\n{output}")
    return [f"[Running: {', '.join(ready)}. Data and logs are in ~/.services.]", *notes] if ready else notes


def _is_postgres(service: Service) -> bool:
    return service.name == "postgres" and not service.command
