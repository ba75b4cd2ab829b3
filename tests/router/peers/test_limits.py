"""What a peer sends costs it none of its budget, so it has limits of its own."""

import uuid

import pytest

from nightdesk.router.intake.incoming import Attachment
from nightdesk.router.intake.pipeline import TooFastError
from nightdesk.router.peers import tasks
from nightdesk.shared.settings.main import Settings


def cancel_all(tx, peer):
    for task in tasks.still_open(tx, peer):
        tasks.cancel(tx, task, peer)


@pytest.mark.parametrize(("limit", "most", "size"), [("DAILY_MESSAGES", 2, 0), ("DAILY_BYTES", 250, 100)])
def test_a_peer_has_only_so_much_stored_in_a_day(world, monkeypatch, limit, most, size):
    monkeypatch.setattr(tasks, limit, most)
    world.settle = lambda: None

    def send(tx, peer, name=None, later=0):
        tx.now += later
        files = [Attachment("a", b"x" * size)] if size else []
        return tasks.accept(tx, peer, tasks.Asked(name or uuid.uuid4().hex, "", "", "Look.", files, 1), Settings())

    first = world.write(send, "partner", "first")
    world.write(send, "partner")
    with pytest.raises(TooFastError, match="in 24 hours; this one was not stored"):
        world.write(send, "partner")
    assert world.write(send, "partner", "first") == first
    assert world.write(send, "other")
    assert world.write(send, "partner", None, 24 * 3600 + 1)
    for peer in ("partner", "other"):
        world.write(cancel_all, peer)
