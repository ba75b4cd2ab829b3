"""When an MCP call may be sent. The real transactions, with no process around them."""

import pytest

from nightdesk.router.service_jobs.mcp.loop import McpLoop
from nightdesk.shared.db import operations
from nightdesk.shared.db.schema import Approval, Job, Message, Session
from nightdesk.shared.domain.work import jobs
from nightdesk.shared.turns import owners
from tests.promises.test_state_machine import SETTINGS, VAULT
from tests.router.service_jobs.test_following import ASK, begin, hear

NOTES = SETTINGS.model_validate({"mcp": {"notes": {"description": "d", "command": "true", "allow": ["find"]}}})


def call(world, tool="add"):
    operation = operations.Mcp(server="notes", call=tool, arguments="{}")
    return world.write(lambda tx: jobs.create_service_job(tx, tx.get(Session, 1), operation).id)


def may_go(world, job):
    calls = McpLoop(NOTES, VAULT, logins=None)
    return bool(world.write(lambda tx: calls._next(tx, owners.of_service_job(tx, tx.get(Job, job)))))


def end(world, job):
    world.write(lambda tx: jobs.end_service_job(tx, tx.get(Job, job), "exited", "", 0))


def suspend(world, number):
    world.write(lambda tx: setattr(tx.get(Approval, number), "suspended", True))


@pytest.fixture
def asked(world):
    """A call that waits for a1."""
    begin(world)
    job = call(world)
    assert not may_go(world, job)
    yield job
    world.write(lambda tx: jobs.stop_all(tx, tx.get(Session, 1)))


def test_a_request_from_before_a_restore_is_not_approved_by_itself_or_with_another(world, asked):
    assert not may_go(world, other := call(world))
    suspend(world, 1)
    hear(world, ASK, text="/approve a1")
    assert "nightdesk reinstate" in world.rows(Message)[-1].text
    hear(world, ASK, text="/approve a2 always")
    assert [may_go(world, job) for job in (asked, other)] == [False, True]


def test_an_approval_from_before_a_restore_sends_neither_its_own_call_nor_a_later_one(world, asked):
    hear(world, ASK, text="/approve a1 always")
    suspend(world, 1)
    assert [may_go(world, job) for job in (asked, call(world))] == [False, False]
    assert "before a restore" in world.rows(Job)[0].output
    assert [approval.state for approval in world.rows(Approval)] == ["approved", "pending"]


def test_an_approved_call_waits_for_the_one_that_passed_it_on_a_stdio_server(world, asked):
    passing, last = call(world, "find"), call(world, "find")
    assert may_go(world, passing)
    hear(world, ASK, text="/approve a1")
    assert [may_go(world, job) for job in (asked, passing, last)] == [False, True, False]
    end(world, passing)
    assert [may_go(world, job) for job in (last, asked)] == [False, True]
