"""A session's turn: read the inbox, call the model, commit, wait for quick jobs, repeat or park."""

from dataclasses import replace
from functools import cache, partial
from importlib.resources import files

from nightdesk.shared.base.broker import Queue
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import File, Owner, Session
from nightdesk.shared.domain.calls.summarizer import Summarizer
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.team.persona import PromptBuilder
from nightdesk.shared.domain.work import budgets, sessions
from nightdesk.shared.model.images import Images
from nightdesk.shared.model.models import CostEstimator, Models, Prompt, Question
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.settings import roles
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.tracing import spans
from nightdesk.shared.turns import owners
from nightdesk.shared.turns.runner import GAVE_UP, Turn
from nightdesk.worker import plans, state
from nightdesk.worker.tools.catalog import TOOLS

CONTEXT_TOKENS = 160_000


def prompt(settings: Settings, session: Session | None = None) -> Prompt:
    """Return the prompt for this session. With none, it has every tool that some session could have."""
    tools = TOOLS.offered(settings)
    if session:
        tools = [tool for tool in tools if not TOOLS.classes[tool["function"]["name"]].unusable(session, settings)]
    texts = ["prompt.md", *(["forge.md"] if any(tool["function"]["name"] == "checkout" for tool in tools) else [])]
    texts += ["speculation.md"] if session is None or session.began_speculative else []
    return Prompt("worker", "".join(map(_text, texts)), tools, CONTEXT_TOKENS)


@cache
def _text(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


class WorkerLoop:
    queue: Queue = "worker"

    def __init__(self, models: Models, settings: Settings) -> None:
        self._models, self._settings = models, settings
        self._builders: dict[tuple[str, ...], PromptBuilder] = {}  # by the system text and the names of the tools
        self._summarizer = Summarizer(models, settings.budget, settings.models.summary_seconds)
        self._images = Images()

    async def run(self, turn: Turn) -> None:
        settings, summaries = self._settings, partial(self._summarizer.lines, turn)
        images = partial(self._images.url, lambda file: turn.write(_content, file))
        prompt, estimator, own, scope, move = await turn.planned(plans.for_start(turn.lease.family)).write(self._first)
        spans.scope.set(scope)
        while move:
            if isinstance(move, state.Wait):
                await turn.wakeup.next(min(move.seconds, settings.watchdog.lease_seconds / 3))
                move = await turn.planned(own.for_wait(move)).write(self._go_on, move, estimator, turn.crowded)
                continue
            try:
                prompt = replace(prompt, choice=move.model if move.model in estimator.choices else None)
                question = Question(prompt, move.history, move.events, summaries, images, move.stream, move.probe)
                answer = await self._models.answer(question)
            except ModelError as error:
                await turn.write(state.model_failed, move, error, settings)
                return
            turn.wakeup.clear()
            planned = turn.planned(own.for_reply(move, answer.reply))
            move = await planned.write(state.commit, move, answer, settings, estimator, turn.crowded)

    def _first(self, tx: Tx, owner: Owner) -> tuple[Prompt, CostEstimator, plans.Plans, spans.Scope, state.Move]:
        settings, session = self._settings, owners.SESSION.subject(tx, owner)
        built_in = prompt(settings, session)
        key = built_in.system, *(tool["function"]["name"] for tool in built_in.tools)
        if key not in self._builders:
            self._builders[key] = PromptBuilder(self._models, built_in, settings.name, roles.choices(settings.models))
        whole, estimator = self._builders[key].read(tx)
        tx.expect(*budgets.needs(session.root.requester, session.root.id))
        steps.carry_over(tx, owner, None)
        scope = spans.Scope([session.trace], session.space, session.ref)
        return whole, estimator, plans.Plans.of(session), scope, state.next_move(tx, owner, settings, estimator)

    def _go_on(
        self, tx: Tx, owner: Owner, wait: state.Wait, estimator: CostEstimator, crowded: state.Crowded
    ) -> state.Move:
        steps.carry_over(tx, owner, wait.history)
        return state.next_move(tx, owner, self._settings, estimator, crowded)

    def give_up(self, tx: Tx, owner: Owner) -> None:
        sessions.fail(tx, owners.SESSION.subject(tx, owner), GAVE_UP)


def _content(tx: Tx, owner: Owner, ref: str) -> bytes:
    return file.content if (file := tx.find(File, ref)) else b""
