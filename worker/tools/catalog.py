"""The Worker's tools, as its model sees them."""

from typing import Literal

from pydantic import Field

from nightdesk.shared.model.tools import Schedule, Share, Text, Tool, Toolbox, Unschedule
from nightdesk.worker.tools import forge, mcp_tools, memory
from nightdesk.worker.tools.act import Act
from nightdesk.worker.tools.fetch import Fetch
from nightdesk.worker.tools.fork import Fork
from nightdesk.worker.tools.propose import Propose
from nightdesk.worker.tools.skill import Skill

_FILES = "Paths of files to attach, 20 MB in all."


class Shell(Tool):
    command: Text
    timeout_seconds: float | None = Field(None, gt=0, le=30 * 86400, description="Default: no limit.")


class Bash(Shell):
    """Run a shell command and get its exit code and output. If it is still running after 5 seconds, or a
    message arrives, you get `Started` and a job id, and the result comes later as an event."""


class Start(Shell):
    """Start a slow shell command and get its job id at once. The result comes later as an event."""


class Stop(Tool):
    """End a job and every process that it started."""

    job: str


class Output(Tool):
    """Read a page of the output of a job that is still running, or whose result was `truncated`. Any other result
    already holds all of its output."""

    job: str
    offset: int | None = Field(None, ge=0, lt=2**53, description="In bytes. Default: the last page.")


class Read(Tool):
    """Read a text file, a page at a time."""

    path: Text
    line: int = Field(1, ge=1, lt=2**53, description="The first line to show.")


class Write(Tool):
    """Create or replace a text file. One that exists keeps its encoding and line endings."""

    path: Text
    content: str


class Edit(Tool):
    """Replace text in a file. `old` must occur exactly once."""

    path: Text
    old: str = Field(min_length=1)
    new: str


class Report(Tool):
    """Tell the requester something before you are finished, or ask them a question."""

    text: Text
    wait: bool | None = Field(False, description="True for a question: you rest until someone answers.")
    files: list[str] | None = Field(None, max_length=20, description=_FILES)


class Finish(Tool):
    """End the task with your final report. Jobs that are still running are stopped."""

    outcome: Literal["done", "failed"]
    text: Text
    files: list[str] | None = Field(None, max_length=20, description=_FILES)


class HandBack(Tool):
    """Return triggers that are not about your task to the Router."""

    triggers: list[str] = Field(min_length=1)


Core = Bash | Start | Stop | Output | Read | Write | Edit | Report | Finish | HandBack | Share | Schedule | Unschedule
WorkerTool = Core | Act
TOOLS: Toolbox[WorkerTool] = Toolbox(
    Core  # the order is part of every request
    | forge.TOOLS
    | mcp_tools.TOOLS
    | Skill
    | Fetch
    | Propose
    | memory.TOOLS
    | Fork
)
