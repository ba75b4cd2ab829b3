"""A note for `doctor` on the limits at which a sandbox's jobs are stopped."""

from nightdesk.cli.setup.checks.checking import Check
from nightdesk.daemon.isolation import Container
from nightdesk.shared.settings.main import Sandbox


def check(sandbox: Sandbox) -> Check:
    async def run() -> str:
        if sandbox.kind == "host":
            return "Jobs have no limits, as they run with no sandbox."
        memory, disk = sandbox.memory_mb or Container.memory_mb, sandbox.disk_mb or Container.disk_mb
        return (
            f"A session's jobs are stopped above {memory} MB of memory, {sandbox.processes or Container.processes} "
            f"processes or {disk} MB of new files.\n"
            "To allow more: sandbox.memory_mb, sandbox.processes, sandbox.disk_mb."
        )

    return Check("limits", run, "See docs/reference/sandboxes.md.")
