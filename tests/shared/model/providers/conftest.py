import asyncio
import json
from dataclasses import asdict, replace

import pytest

from nightdesk.shared.base.text import json_line
from nightdesk.shared.db.schema import Step
from nightdesk.shared.model.context import History, Window
from nightdesk.shared.model.models import Models, Prompt, Question
from nightdesk.shared.settings.main import Model
from nightdesk.worker.tools.catalog import TOOLS
from tests.shared.model.providers.server import Providers


@pytest.fixture(scope="session")
def all_providers():
    with Providers() as server:
        yield server
        server.shutdown()


@pytest.fixture
def providers(all_providers):
    all_providers.reset()
    return all_providers


@pytest.fixture(scope="session")
def runner():
    """litellm keeps its clients, so they stay on one event loop."""
    with asyncio.Runner() as runner:
        yield runner


class Conversation:
    """A Worker's calls with no service around them. Replies pass through JSON, as they do when they are stored."""

    def __init__(self, runner, chain):
        self.runner, self.history = runner, History([], True, Window(), 0)
        self.prompt = Prompt("worker", "The system text.", TOOLS.definitions, 100_000)
        self.models = runner.run(Models.load({"worker": [Model(**model) for model in chain]}))

    def ask(self, text="Go on.", **more):
        events = json_line({"kind": "steer" if self.history.steps else "brief", "text": text}) if text else ""
        answer = self.runner.run(self.models.answer(Question(self.prompt, self.history, events, **more)))
        if events:
            self.add("events", events)
        if answer.rebuilt:
            self.history = replace(self.history, window=answer.rebuilt, rebuilt_at=self.next_id())
        data = json.loads(json.dumps(asdict(answer.reply)))
        self.add("reply", data.pop("text"), **data)
        for _ in answer.reply.calls:
            self.add("result", "the result")
        return answer.reply

    def next_id(self):
        return max([self.history.rebuilt_at, *(step.id for step in self.history.steps)]) + 1

    def add(self, kind, content, **data):
        self.history.steps.append(Step(id=self.next_id(), type=kind, content=content, data=data))


@pytest.fixture
def conversation(runner):
    return lambda *chain: Conversation(runner, chain)
