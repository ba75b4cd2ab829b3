"""Takes raw secrets out of a data folder whose daemon did not yet mask them."""

import contextlib
import re
from pathlib import Path

from nightdesk.daemon.isolation import Folders
from nightdesk.daemon.jobs.journal import Journal
from nightdesk.daemon.jobs.logs import secret_logs

_GIVEN = re.compile(rb"/j[\w-]+\.env'?; ")  # as a command's script reads its secrets


def run(sessions: Path, journal: Journal) -> None:
    """Mask old secrets once, as the daemon starts. A session that still has a sandbox is masked at its next command."""
    with contextlib.suppress(OSError):  # on a full disk, the next start tries again
        if not (done := sessions.with_name("secrets-masked")).exists():
            given = [root for root in sessions.glob("*") if _had_secrets(root)]
            for root in given:
                secret_logs.note_given(root)
                if not (root / "sandbox.json").exists():
                    secret_logs.mask_all(root, set())
            if given:
                journal.drop_output()
            done.touch()


def _had_secrets(root: Path) -> bool:
    return any(_GIVEN.search(script.read_bytes()) for script in Folders.under(root).control.glob("j*.sh"))
