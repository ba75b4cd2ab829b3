"""The tools of idle thinking, and their daily limits."""

from pydantic import Field

from nightdesk.router.decide import dispatch, remembering
from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Owner, StreamStep, Thread, Trigger
from nightdesk.shared.domain.history import stream
from nightdesk.shared.domain.team import memories
from nightdesk.shared.domain.work import budgets, messages
from nightdesk.shared.model.tools import Action, Text, Toolbox, ToolError
from nightdesk.shared.settings.main import Settings

SOURCE = "idle"
IdleTool = Action[Owner, str]


class Think(IdleTool):
    """Leave yourself a note."""

    text: Text = Field(max_length=1000)

    def carry_out(self, tx: Tx, owner: Owner, settings: Settings) -> str:
        stream.append(tx, "thought", SOURCE, self.text)
        return "Noted."


class Remember(IdleTool):
    """Keep a fact that a member has stated."""

    text: Text
    step: str = Field(description="The id of the member's message.")

    def carry_out(self, tx: Tx, owner: Owner, settings: Settings) -> str:
        """Only a member's words count, so that a bot or a web page can't plant a memory."""
        step = tx.find(StreamStep, self.step)
        said = step and step.source == "chat" and tx.find(Trigger, str(step.fields.get("trigger")))
        if not said or not said.is_members_own:
            raise ToolError("that step is not a member's message.")
        if said.thread.mode == "observe" and not said.addressed:
            raise ToolError("that room is only observed.")
        remembering.check_overheard(said, self.text)
        memories.add(tx, spaces.TEAM, "fact", self.text, source=said.ref, person=said.sender)
        return "Remembered."


class Work(IdleTool):
    """Start a Worker. The team hears of it only if it succeeds."""

    brief: Text = Field(description="The goal, what you know, and what counts as done.")

    def carry_out(self, tx: Tx, owner: Owner, settings: Settings) -> str:
        """The idea is speculative work, on a thread of its own whose report goes to the home channel."""
        _allow(tx, "sessions", settings.idle.daily_sessions, settings)
        name = f"Idea {tx.count(Thread, Thread.space == spaces.TEAM, Thread.source == SOURCE) + 1}"
        idea = Trigger(source=SOURCE, kind="idea", space=spaces.TEAM, sender=stream.AGENT, role="bot", text=self.brief)
        idea.thread = tx.insert(Thread(space=spaces.TEAM, source=SOURCE, name=name))
        idea.addressed, idea.state, idea.created_at = False, "pending", tx.now
        return f"Started {dispatch.dispatch(tx, self.brief, [tx.insert(idea)], settings).ref}."


class Say(IdleTool):
    """Tell the team something."""

    text: Text = Field(max_length=2000)

    def carry_out(self, tx: Tx, owner: Owner, settings: Settings) -> str:
        _allow(tx, "messages", settings.idle.daily_messages, settings)
        budgets.spoke_unasked(tx)
        messages.say(tx, messages.home(tx), self.text)
        return "Sent."


TOOLS = Toolbox[IdleTool](Think, Remember, Work, Say)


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
