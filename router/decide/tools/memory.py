"""The tools that look into the past, and keep or forget memories."""

from nightdesk.router.decide import remembering
from nightdesk.router.decide.decision import Decision, RouterTool
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Trigger
from nightdesk.shared.domain.team import lists, memories
from nightdesk.shared.model import tools
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.settings.main import Settings


class Recall(tools.Recall, RouterTool):
    failure_holds_replies = False

    def carry_out(self, tx: Tx, decision: Decision, settings: Settings) -> str:
        if not decision.recalling or self not in decision.found:
            raise ToolError("you have looked up enough. Decide with what you have.")
        return lists.page(tx, decision.space, self, settings) or decision.found[self]


class Remember(tools.Remember, RouterTool):
    """Keep something lasting that a member said, in one sentence."""

    trigger: str | None = None

    def carry_out(self, tx: Tx, decision: Decision, settings: Settings) -> str:
        if not (said := _members_words(decision, self.trigger)).addressed:
            if said.thread.mode == "observe":
                raise ToolError("not done: nobody asked for that.")
            remembering.check_overheard(said, self.text)
        old = memories.contradicted(tx, self.replaces, decision.space, self.text, said)
        memory = memories.add(
            tx, decision.space, self.kind, self.text, source=said.ref, person=said.sender, replaces=old
        )
        if said.addressed:
            instead = f", in place of {old.ref}" if old and old is not memory else ""
            decision.confirm(said, f"Remembered as {memory.ref}{instead}: {memory.text}")
        return memories.line(memory)


class Forget(tools.Forget, RouterTool):
    trigger: str | None = None

    def carry_out(self, tx: Tx, decision: Decision, settings: Settings) -> str:
        if not (said := _members_words(decision, self.trigger)).addressed:
            raise ToolError("not done: nobody asked for that.")
        memories.forget(tx, memory := memories.own(tx, self.memory, decision.space))
        decision.confirm(said, f"Forgot {memory.ref}.")
        return memories.line(memory)


def _members_words(decision: Decision, ref: str | None) -> Trigger:
    """Return the trigger that a change to memory rests on, which must be a member's own words in this batch."""
    said = next(iter(decision.resolve([ref])[0] if ref else decision.sole_asker("a change to memory")), None)
    if said is None or not said.is_members_own or said.kind == "reminder":
        raise ToolError("only a member's own words, named in `trigger`, can change memory.")
    return said
