"""How a daemon follows the service's rulings, and what it does without them."""

import queue

import pytest

from nightdesk.daemon.network.access import OWN_GROUND_SECONDS
from nightdesk.daemon.protocol.frames import ForgetDecisions, HostDecision, Refused
from tests.daemon.machine import eventually
from tests.daemon.network.test_network import (
    HOST,
    kind,  # noqa: F401 (fixtures)
    serve,  # noqa: F401 (fixtures)
)


def decision(host_question, access, **more):
    return HostDecision(host_question.session, host_question.host, host_question.ground, access, **more)


def counts(machine):
    found = {}
    for frame in machine.connections:
        found[frame.host, frame.outcome] = found.get((frame.host, frame.outcome), 0) + frame.count
    return found


def test_a_command_asks_once_about_a_host_and_every_connection_is_counted(serve, idle):  # noqa: F811
    server = serve()
    idle.start("--allow-private", server.place)
    idle.ok(f"for n in 1 2 3; do curl -fsS {server.url}/hello; done; curl -s http://{HOST}:1/")
    assert [(host_question.host, host_question.ground) for host_question in idle.host_questions] == [(HOST, None)]
    assert counts(idle) == {(HOST, "allowed"): 3, (HOST, "refused"): 1}


def test_a_pending_connection_goes_ahead_when_the_service_rethinks(serve, idle):  # noqa: F811
    server = serve()
    idle.rule = lambda host_question: decision(host_question, "pending", wait_seconds=60)
    idle.start("--allow-private", server.place)
    job = idle.submit(f"curl -sS {server.url}/hello")
    eventually(lambda: idle.host_questions)
    assert server.connections == 0
    idle.rule = lambda host_question: decision(host_question, "open")
    idle.send(ForgetDecisions())
    assert idle.result(job).output == "hello\n"


def test_a_question_that_was_lost_with_the_link_is_repeated(serve, idle):  # noqa: F811
    server, answers = serve(), queue.SimpleQueue()
    for access in (None, "refused"):
        answers.put(access)
    idle.rule = lambda host_question: (
        (access := answers.get()) and decision(host_question, access, reason="it is not on the list")
    )
    idle.start("--allow-private", server.place)
    job = idle.submit(f"curl -sS --proxytunnel {server.url}/hello")
    eventually(lambda: idle.host_questions)
    idle.socket.close()
    assert idle.result(job).refusals == ["it is not on the list"]
    assert server.connections == 0


@pytest.mark.long
def test_a_machine_that_allows_the_internet_heeds_a_slow_service_and_needs_none(serve, idle):  # noqa: F811
    server, curl = serve(), "curl -sS {}/hello"
    idle.rule = lambda host_question: None
    idle.start("--network", "internet", "--allow-private", server.place)
    job = idle.submit(curl.format(server.url))
    [host_question] = eventually(lambda: idle.host_questions)
    idle.ok(f"sleep {OWN_GROUND_SECONDS + 1}", "s2")
    assert (host_question.ground, server.connections) == ("machine", 0)
    idle.send(decision(host_question, "open"))
    assert idle.result(job).output == "hello\n"

    idle.submit(curl.format(server.url), "s2")
    eventually(lambda: idle.host_questions[1:])
    idle.greeting = Refused("it is restarting", retry=True)
    idle.socket.close()
    eventually(lambda: server.connections == 2)


def test_a_flood_of_names_is_counted_together(idle):
    idle.rule = lambda host_question: decision(host_question, "refused", reason=f"{host_question.host} is not allowed")
    idle.start()
    result = idle.do("curl -s -o /dev/null 'http://name[1-230].invalid/' >/dev/null")
    assert (len(counts(idle)), counts(idle)["(others)", "refused"], len(result.refusals)) == (201, 30, 20)
