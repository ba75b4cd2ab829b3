"""The tools of idle thinking, and their daily limits."""

from pydantic import Field

from nightdesk.router.decide import dispatch, remembering
from nightdesk.router.decide.tools import Dispatch
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import StreamStep, Thread, Trigger
from nightdesk.shared.domain.history import stream
from nightdesk.shared.domain.team import memories
from nightdesk.shared.domain.work import budgets, messages
from nightdesk.shared.model.tools import Text, Tool, Toolbox, ToolError
from nightdesk.shared.settings.main import Settings

SOURCE = "idle"


class Think(Tool):
    """Leave yourself a note."""

    text: Text = Field(max_length=1000)


class Remember(Tool):
    """Keep a fact that a member has stated."""

    text: Text
    step: str = Field(description="The id of the member's message.")


class Work(Tool):
    """Start a Worker. The team hears of it only if it succeeds."""

    brief: Text = Field(description="The goal, what you know, and what counts as done.")


class Say(Tool):
    """Tell the team something."""

    text: Text = Field(max_length=2000)


IdleTool = Think | Remember | Work | Say
TOOLS: Toolbox[IdleTool] = Toolbox(IdleTool)


def carry_out(tx: Tx, tool: IdleTool, settings: Settings) -> str:
    match tool:
        case Think():
            stream.append(tx, "thought", SOURCE, tool.text)
            return "Noted."
        case Remember():
            return _remember(tx, tool)
        case Work():
            _allow(tx, "sessions", settings.idle.daily_sessions, settings)
            return _work(tx, tool, settings)
        case Say():
            _allow(tx, "messages", settings.idle.daily_messages, settings)
            budgets.spoke_unasked(tx)
            messages.say(tx, messages.home(tx), tool.text)
            return "Sent."


def use_allowance(tx: Tx, what: str, most: int) -> bool:
    """Use one of today's allowance for `what`. Return False if none is left."""
    taken = budgets.tally(tx, budgets.today(tx), f"{SOURCE}:{what}")
    if taken.messages >= most:
        return False
    taken.messages += 1
    return True


def _allow(tx: Tx, what: str, most: int, settings: Settings) -> None:
    if not (budgets.may_speak_unasked(tx, settings.budget) and use_allowance(tx, what, most)):
        raise ToolError(f"today's limit on unasked {what} is reached.")


def _remember(tx: Tx, tool: Remember) -> str:
    """Store a fact that a member stated. Only a member's words count, so a bot or a web page can't plant a memory."""
    step = tx.find(StreamStep, tool.step)
    said = step and step.source == "chat" and tx.find(Trigger, str(step.fields.get("trigger")))
    if not said or not said.is_members_own:
        raise ToolError("that step is not a member's message.")
    if said.thread.mode == "observe" and not said.addressed:
        raise ToolError("that room is only observed.")
    remembering.check_overheard(said, tool.text)
    try:
        memories.add(tx, spaces.TEAM, "fact", tool.text, source=said.ref, person=said.sender)
    except UserError as error:
        raise ToolError(str(error)) from None
    return "Remembered."


def _work(tx: Tx, tool: Work, settings: Settings) -> str:
    """Dispatch the idea as speculative work, on a thread of its own whose report goes to the home channel."""
    name = f"Idea {tx.count(Thread, Thread.space == spaces.TEAM, Thread.source == SOURCE) + 1}"
    idea = Trigger(source=SOURCE, kind="idea", space=spaces.TEAM, sender=stream.AGENT, role="bot", text=tool.brief)
    idea.thread = tx.insert(Thread(space=spaces.TEAM, source=SOURCE, name=name))
    idea.addressed, idea.state, idea.created_at = False, "pending", tx.now
    order = Dispatch(triggers=[tx.insert(idea).ref], brief=tool.brief, speculative=True, machine=None)
    return f"Started {dispatch.dispatch(tx, order, [idea], [], settings).ref}."
