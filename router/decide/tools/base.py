"""What the tools that act on triggers have in common."""

from abc import abstractmethod
from typing import ClassVar

from nightdesk.router.decide.decision import Decision, RouterTool
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Trigger
from nightdesk.shared.settings.main import Settings


class OnTriggers(RouterTool):
    """A tool that acts on the triggers that it names. In a room that is only observed, it is recorded instead."""

    implies_trigger: ClassVar[bool] = False  # if it names none, it is about `Decision.implied`

    def carry_out(self, tx: Tx, decision: Decision, settings: Settings) -> str:
        named, _ = decision.resolve(self.refs)
        if self.implies_trigger and not self.refs and decision.implied:
            named = [decision.implied]
        about = named or [t for t in decision.batch if getattr(self, "thread", None) in (None, t.thread.name)]
        if not about or any(trigger.urgent or trigger.thread.mode != "observe" for trigger in about):
            return self.act(tx, decision, named, settings)
        arguments = self.model_dump_json(exclude={"triggers", "thread"}, exclude_none=True)
        for trigger in about:
            trigger.state, trigger.reason = "ignored", f"observed: would {type(self).__name__.lower()} {arguments}"
        return "Recorded, and not done: this room is only observed."

    @abstractmethod
    def act(self, tx: Tx, decision: Decision, named: list[Trigger], settings: Settings) -> str: ...
