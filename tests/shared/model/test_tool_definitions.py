"""Tool definitions open every request, so a change by accident would spoil providers' caches and the models' habits.

To change one on purpose, change its line in tool_definitions.jsonl too. A new tool at the end of a list needs no line.
"""

import json
from pathlib import Path

import pytest

from nightdesk.router.decide.idle import acts as idle
from nightdesk.router.decide.tools import catalog as router
from nightdesk.watchdog.judge import loop as watchdog
from nightdesk.worker.tools import catalog as worker

ROLES = {"router": router.TOOLS, "worker": worker.TOOLS, "watchdog": watchdog.TOOLS, "idle": idle.TOOLS}


@pytest.mark.parametrize("role", ROLES)
def test_tools_keep_their_order_and_their_bytes(role):
    lines = map(json.loads, Path(__file__).with_name("tool_definitions.jsonl").read_text().splitlines())
    pinned = [json.dumps(line["tool"]) for line in lines if line["role"] == role]
    assert pinned
    assert [json.dumps(tool) for tool in ROLES[role].definitions[: len(pinned)]] == pinned
