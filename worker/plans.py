"""What each of a turn's writes needs, so that it takes two round trips and runs beside other sessions' writes."""

from dataclasses import dataclass, replace

from nightdesk.shared.db.plan import Plan, Rows
from nightdesk.shared.db.schema import (
    AgentFile,
    Approval,
    InboxItem,
    Job,
    Link,
    Machine,
    Owner,
    Pause,
    Pull,
    Session,
    Step,
    Usage,
)
from nightdesk.shared.domain.team import corrections, persona
from nightdesk.shared.domain.work import budgets
from nightdesk.shared.model.replies import Reply
from nightdesk.shared.turns import owners
from nightdesk.worker.state import Ask, Wait


def for_start(family: tuple[int, ...]) -> Plan:
    needs = Rows(AgentFile, path=persona.FILES["worker"]), Rows(Session, id=family), _unread(family)
    return Plan(needs, {Step: 1, Usage: 1}, family)


@dataclass(frozen=True)
class Plans:
    """The plans for a session's later writes, from what its first one found."""

    family: tuple[int, ...]
    space: str
    requester: str
    machine: str | None

    @classmethod
    def of(cls, session: Session) -> "Plans":
        return cls(session.lineage, session.space, session.root.requester, session.machine_id)

    def for_reply(self, ask: Ask, reply: Reply) -> Plan:
        plan = self._usual(Rows(Usage, id=ask.usage), Rows(Pause, role=owners.SESSION.queue))
        if reply.calls and reply.calls[0].name not in ("finish", "report"):
            return replace(plan, adds={Step: 1 + bool(ask.events), Job: 1})
        # A report goes to the Router, so it runs alone.
        own = self.family[-1]
        ties = [Rows(table, session_id=own) for table in (Link, Pull)]
        ties += [Rows(Job, session_id=own, state="open"), Rows(Approval, session_id=own, state="pending")]
        ties += [Rows(Session, parent_id=own), Rows(Owner, id=owners.ROUTER.name(self.space))]
        return Plan([*plan.needs, *ties], {Step: 4})

    def for_wait(self, wait: Wait) -> Plan:
        plan = self._usual(Rows(Job, id=wait.job), *corrections.needs(wait.history.steps))
        return replace(plan, adds={Step: 1, Usage: 1})

    def _usual(self, *more: Rows) -> Plan:
        needs = [Rows(Session, id=self.family), Rows(Machine, id=self.machine), _unread(self.family)]
        return Plan([*needs, *budgets.needs(self.requester, self.family[0]), *more], family=self.family)


def _unread(family: tuple[int, ...]) -> Rows:
    return Rows(InboxItem, session_id=family[-1], unread=True)
