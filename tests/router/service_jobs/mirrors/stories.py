"""Has a scripted Worker make some moves, and gives back what it was told."""

import itertools
import shutil

from nightdesk.bench.model import call
from tests.support.programs import missing
from tests.support.scripts import acts, done, route, team
from tests.support.service import eventually

_threads = itertools.count()


def need(program, package):
    if not (found := shutil.which(program) or shutil.which(program, path="/usr/sbin")):
        missing(f"{program} is not installed: apt install {package}")
    return found


def bash(command):
    return call("bash", command=command)


def checkout(repository, ref=None):
    return call("checkout", repository=repository.repository, **({"ref": ref} if ref else {}))


class Told(list):
    """The result of each move. `session` made them, in `thread`, and `opening` is the text of its first request."""


def work(service, model, *moves, again=None, **fields):
    """A move is a call, a command, or a function that the test runs at that point. `again` reopens that `Told`."""
    told = Told()
    told.thread = again.thread if again else f"story-{next(_threads)}"

    def story(first):
        told.opening = first.text
        for move in moves:
            if callable(move):
                move()
            else:
                told.append((yield bash(move) if isinstance(move, str) else move)[0].strip())
        yield done("Done.")

    def reopen(request):
        asked = [trigger["trigger"] for trigger in request.triggers if trigger["kind"] != "report"]
        return call("steer", session=again.session, text="Go on.", triggers=asked) if asked else route(request)

    model.script = team(_from_the_start(acts(story)), reopen if again else route)
    count = len(_answers(service, told.thread))
    trigger = service.say("Work.", told.thread, **fields)
    told.session = again.session if again else service.session_of(trigger)
    eventually(lambda: len(_answers(service, told.thread)) > count, 170)
    return told


def _answers(service, thread):
    return [each for each in service.get("/v1/messages", thread=thread)["items"] if "Done." in each["text"]]


def _from_the_start(worker):
    """A story starts at its session's next request, also if that session has worked before."""
    calls = itertools.count()
    return lambda request: worker(request if next(calls) else _First(request))


class _First:
    step = 0

    def __init__(self, request):
        self._request = request

    def __getattr__(self, name):
        return getattr(self._request, name)
