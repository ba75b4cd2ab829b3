"""A model call that is charged to the budgets. The Router and Workers do the two halves in their own transactions."""

from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Halt, Usage
from nightdesk.shared.domain.work import budgets
from nightdesk.shared.domain.work.budgets import Payer, Refusal
from nightdesk.shared.model.context import NO_HISTORY, ChatMessage, History
from nightdesk.shared.model.models import Models, Prompt
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.model.replies import Reply
from nightdesk.shared.settings.main import Budget
from nightdesk.shared.turns import halt_state
from nightdesk.shared.turns.runner import Turn

Outcome = Reply | ModelError | Refusal | Halt


async def ask(
    writer: Store | Turn,
    models: Models,
    caps: Budget,
    payer: Payer,
    prompt: Prompt,
    request: str | list[ChatMessage],
    history: History = NO_HISTORY,
) -> Outcome:
    """Reserve the likely cost, call the model once, and record the real cost. Return the reply, or why there is none.

    A call that is cancelled stays reserved, since it may have been billed.
    """
    text = request if isinstance(request, str) else "\n".join(message["content"] for message in request)
    estimate = models.estimator(prompt).estimate(history, text)

    def reserve(tx: Tx, *_: object) -> Usage | Refusal | Halt:
        return halt_state.current(tx) or budgets.reserve(tx, payer, caps, estimate)

    if not isinstance(usage := await writer.write(reserve), Usage):
        return usage
    outcome = await models.ask(prompt, request, history)
    await writer.write(lambda tx, *_: budgets.settle(tx, usage.id, outcome))
    return outcome
