"""A thinker's `llm` command: one model call, under the budget for unasked work."""

from typing import Literal

from pydantic import BaseModel, TypeAdapter, ValidationError

from nightdesk.router.agent_files.thinkers.words import Arguments
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import clean, tokens
from nightdesk.shared.db.database import Store
from nightdesk.shared.db.schema import Halt
from nightdesk.shared.domain.calls import metered
from nightdesk.shared.domain.work import sessions
from nightdesk.shared.domain.work.budgets import Payer
from nightdesk.shared.model.context import ChatMessage
from nightdesk.shared.model.models import Models, Prompt
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.model.replies import Reply
from nightdesk.shared.settings import roles
from nightdesk.shared.settings.main import Budget

STRONG = "strong"
CONTEXT_TOKENS = 160_000


class _Said(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str


def prompt_of(words: Arguments, chains: roles.Chains) -> tuple[Prompt, str]:
    """Return the prompt, and a warning if the script names a model that this service does not have."""
    named = {chain[0].name.rpartition("/")[2]: key for key, chain in reversed(list(chains.items()))}
    key = "worker" if words.model == STRONG else roles.choice_key(words.model)
    key = key if key in chains else named.get(words.model.rpartition("/")[2], "")
    choice = key.partition(":")[2] or (None if key == "worker" else roles.LIGHT)
    warning = "" if key else f"there is no model {words.model} here, so the light one answered"
    return Prompt("router" if choice else "worker", clean(words.system), [], CONTEXT_TOKENS, choice), warning


def messages_of(words: Arguments) -> list[ChatMessage]:
    try:
        earlier = TypeAdapter(list[_Said]).validate_json(words.messages or "[]")
    except ValidationError:
        raise UserError('-M takes a JSON list such as [{"role": "user", "content": "text"}]') from None
    last = [_Said(role="user", content=words.text_or_input())] if words.text or not earlier else []
    return [{"role": said.role, "content": clean(said.content)} for said in (*earlier, *last)]


async def ask(store: Store, models: Models, caps: Budget, name: str, prompt: Prompt, said: list[ChatMessage]) -> str:
    estimator, text = models.estimator(prompt), "\n".join(message["content"] for message in said)
    if tokens(text) > estimator.room:
        raise UserError(f"the prompt is about {tokens(text):,} tokens, and the model has room for {estimator.room:,}")
    payer = Payer(sessions.THINKER + name, "thinker", spaces.TEAM, unasked=True)
    reply = await metered.ask(store, models, caps, payer, prompt, said)
    if isinstance(reply, ModelError):
        raise UserError(f"the model failed: {reply}")
    if not isinstance(reply, Reply):
        raise UserError("all work is halted" if isinstance(reply, Halt) else "today's budget for unasked work is spent")
    return reply.text
