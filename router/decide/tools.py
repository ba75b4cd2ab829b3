"""The Router's tools, as its model sees them."""

from pydantic import Field

from nightdesk.shared.model import tools
from nightdesk.shared.model.tools import Recall, Schedule, Share, Text, Tool, Toolbox, Unschedule


class Dispatch(Tool):
    """Start a Worker on a request that needs files read or changed, or commands run. Later messages in these
    triggers' threads go straight to it."""

    triggers: list[str] = Field(min_length=1, description="The ids of the triggers that it is for.")
    brief: Text = Field(description="The goal, and what counts as done.")
    speculative: bool | None = Field(None, description="True if nobody asked: silent unless it succeeds.")
    machine: str | None = Field(None, description="Only if the requester wants it done on a particular one.")


class Reply(Tool):
    """Pass on a Worker's report, or answer something that needs no files and no commands."""

    thread: str
    text: str | None = Field(None, description="Leave out to pass on the thread's report as written.")
    triggers: list[str] | None = Field(None, description="The ids that it answers. Default: the thread's.")


class Steer(Tool):
    """Give a session new information or instructions. Reopens it if it has ended."""

    session: str
    text: Text
    triggers: list[str] | None = Field(None, description="The ids of triggers to hand to it.")


class Attach(Tool):
    """Give a live session other threads about the same incident. Each then gets its outcome."""

    session: str
    triggers: list[str] = Field(min_length=1)


class Stop(Tool):
    """Stop a session and its jobs. Those who asked for it are told."""

    session: str
    triggers: list[str] | None = Field(None, description="The ids of the triggers that ask for this.")


class Ignore(Tool):
    """Record that these triggers need nothing."""

    triggers: list[str]


class Remember(tools.Remember):
    """Keep something lasting that a member said, in one sentence."""

    trigger: str | None = None


class Forget(tools.Forget):
    __doc__ = tools.Forget.__doc__

    trigger: str | None = None


MemoryTool = Recall | Remember | Forget
RouterTool = Dispatch | Reply | Steer | Stop | Ignore | Share | Attach | Schedule | Unschedule | MemoryTool
TOOLS: Toolbox[RouterTool] = Toolbox(RouterTool)
