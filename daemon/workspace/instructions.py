"""The workspace's AGENTS.md. The service is sent it ahead of time, so that no session has to wait for it."""

import os
from pathlib import Path

from nightdesk.daemon.isolation import Exposure
from nightdesk.daemon.protocol.frames import AGENTS_FILE, MAX_INSTRUCTIONS_BYTES
from nightdesk.daemon.system import read_untrusted

CUT = f"\n[{AGENTS_FILE} goes on. Read the rest there.]"


def read(exposure: Exposure) -> str:
    """Return the workspace's instructions. A link is followed only within the workspace, and never to a hidden path."""
    if exposure.workspace is None:
        return ""
    file = Path(os.path.realpath(exposure.workspace / AGENTS_FILE))
    hidden = [path for path in exposure.hidden if exposure.workspace in path.parents]
    if not file.is_relative_to(exposure.workspace) or any(map(file.is_relative_to, hidden)):
        return ""
    content = read_untrusted(file, MAX_INSTRUCTIONS_BYTES + 1) or b""
    text = content[:MAX_INSTRUCTIONS_BYTES].decode("utf-8-sig", "replace").replace("\r\n", "\n").strip()
    return text + CUT if len(content) > MAX_INSTRUCTIONS_BYTES else text
