"""Runs the service's async code on the `world` fixture's transactions and clock, with a model that needs no server."""

from dataclasses import replace

from nightdesk.shared.turns import owners


class WorldStore:
    def __init__(self, world):
        self._world = world

    async def write(self, work, *args):
        return self._world.write(work, *args)

    read = write

    def planned(self, plan):
        return self


class WorldTurn(WorldStore):
    """The turn of an owner that is due."""

    def __init__(self, world, name):
        super().__init__(world)
        self._lease = owners.Lease(name, world.write(owners.claim, name, "test", 15).generation)

    async def write(self, work, *args):
        return self._world.write(lambda tx: work(tx, owners.check(tx, self._lease), *args))


class PricedModels:
    """Answers with `calls` or a word. Each answer costs `tokens` and a cent."""

    def __init__(self, world, estimator, tokens, calls=()):
        self._world, self._estimator, self._tokens, self._calls = world, estimator, tokens, calls
        self.asked = []  # the time and the request of each call

    def estimator(self, prompt):
        return self._estimator

    async def ask(self, prompt, request, history):
        self.asked.append((self._world.now, request))
        reply = self._world.answer(self._calls, "Well.").reply
        return replace(reply, usage={"input_tokens": self._tokens}, cost_usd=0.01)
