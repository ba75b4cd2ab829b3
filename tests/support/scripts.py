"""Scripts for the scripted model."""

import threading
import time

from nightdesk.bench.exchange import job_in
from nightdesk.bench.model import call


def route(request):
    """A plain Router: dispatch what is addressed with its text as the brief, and pass reports on."""
    calls = []
    for trigger in request.triggers:
        ids = [trigger["trigger"]]
        if trigger["kind"] == "report":
            calls.append(call("reply", thread=trigger["thread"], triggers=ids))
        elif trigger["addressed"]:
            calls.append(call("dispatch", triggers=ids, brief=trigger["text"]))
    return calls or "Nothing to do."


def team(worker=None, router=route):
    return lambda request: router(request) if request.role == "router" else worker(request)


def play(*moves):
    """One move for each step of a session. A move may be a function of the request."""

    def worker(request):
        move = moves[request.step]
        return move(request) if callable(move) else move

    return worker


def done(text, **more):
    return call("finish", outcome="done", text=text, **more)


def job_events(request):
    """The results of commands, whether they came as events or from a quick `bash`."""
    results = [job for result in request.results if (job := job_in(result))]
    return results + [event for event in request.fresh if event["kind"] == "job"]


def finish_with_output(request):
    jobs = job_events(request)
    return done(jobs[-1]["output"].strip() or "(no output)") if jobs else "Waiting."


def run_and_report(request):
    """A Worker whose brief is a command."""
    return finish_with_output(request) if request.step else call("bash", command=request.brief)


def every_role(request):
    if request.role == "watchdog":
        return call("verdict", state="progressing", reason="It is under way.")
    return "A summary." if request.role == "summary" else team(run_and_report)(request)


def until_file(name, then):
    """A command that holds until the test makes a file in the workspace."""
    return f"until [ -e {name} ]; do sleep 0.3; done; {then}"


class Gate:
    """Holds a model call until the test lets it go."""

    def __init__(self):
        self._reached, self._open = threading.Event(), threading.Event()

    def holding(self, script):
        def held(request):
            self._reached.set()
            assert self._open.wait(90), "the gate was never opened"
            return script(request) if callable(script) else script

        return held

    def wait(self):
        assert self._reached.wait(60), "no model call reached the gate"

    def open(self):
        self._open.set()


def requests_of(model, role):
    return [request for request in model.requests if request.role == role]


def acts(story):
    """A Worker written as a generator. It yields a move, and is sent that move's output and the request that held it.

    A job that is slow to end is waited for, so that a busy machine does not change the story.
    """
    state = {}

    def worker(request):
        if not request.step:
            state["moves"] = story(request)
            return next(state["moves"])
        result = "".join(request.results[-1:])
        job = state.pop("job", None) or (result.startswith("Started j") and result.split()[1])
        if job and not (ended := [event for event in request.fresh if event.get("job") == job]):
            time.sleep(0.3)
            state["job"] = job
            return call("output", job=job)
        if job or job_in(result):
            result = (ended[0] if job else job_in(result))["output"]
        try:
            return state["moves"].send((result, request))
        except StopIteration:
            return "Nothing more."

    return worker
