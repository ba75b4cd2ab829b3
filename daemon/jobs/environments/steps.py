"""Runs the daemon's own scripts in a session's sandbox."""

import asyncio
import secrets
import shlex
import time
from dataclasses import dataclass

from nightdesk.daemon.jobs.session import Session
from nightdesk.daemon.protocol.frames import Result
from nightdesk.daemon.system import script

TIME_LIMIT_SECONDS = 900


def call(function: str, *arguments: object) -> str:
    """Return shell text that calls one function of environment.sh."""
    return f"{script('environment.sh')}\n{function} {shlex.join(map(str, arguments))}"


def outcome(result: Result) -> str:
    return {
        "exited": f"failed with exit code {result.exit_code}" if result.exit_code else "succeeded",
        "stopped": "was stopped",
        "timed_out": f"was ended after {TIME_LIMIT_SECONDS} seconds",
        "unknown": "was lost with its sandbox",
    }[result.state]


@dataclass(frozen=True)
class Steps:
    session: Session
    stop: asyncio.Event
    prelude: bytes = b""  # shell text that sets the variables

    async def run(self, text: str, *, once_as: str | None = None) -> Result:
        """Run a script. If one was started `once_as` this name, even by an earlier daemon, wait for that instead."""
        name = f"environment.{once_as or secrets.token_hex(4)}"  # no job's id has a dot
        deadline = time.time() + TIME_LIMIT_SECONDS
        if (self.session.folders.control / f"{name}.sh").exists():
            return await self.session.wait(await self.session.adopt(name, deadline), self.stop)
        self.session.stage(name, self.prelude + text.encode(errors="surrogateescape"))
        return await self.session.wait(await self.session.spawn(name, deadline), self.stop)
