"""An error in a background loop ends neither the process nor the loop, and one bad row holds up no other."""

import sqlite3
import time
from contextlib import closing
from functools import partial

import pytest

from tests.support.service import Service, eventually


def test_rows_that_cannot_be_read_cost_only_their_own_work(tmp_path, sandbox_kind):
    def store(statement, *values):
        with closing(sqlite3.connect(service.data / "nightdesk.db", timeout=30)) as connection, connection:
            connection.execute(statement, values)

    def reminders():
        return [each["text"].split()[-1] for each in service.items("/v1/triggers") if each["kind"] == "reminder"]

    service = Service(tmp_path / "data", sandbox__kind=sandbox_kind, watchdog__lease_seconds=1).start()
    try:
        service.say("Remind me")
        store("UPDATE owners SET lane = 99")  # which fails the whole sweep
        eventually(lambda: "99 is not a valid Lane" in service.log)
        store("UPDATE owners SET lane = 1")
        schedule = (
            "INSERT INTO schedules (space, thread_id, person, text, zone, next_at) VALUES ('team', 1, 'a', ?, ?, ?)"
        )
        store(schedule, "lost", "Nowhere/Land", time.time() - 2)
        store(schedule, "tea", "UTC", time.time() - 1)
        assert eventually(reminders) == ["tea"]
        store(schedule, "cake", "UTC", time.time())
        eventually(lambda: reminders() == ["tea", "cake"])
        assert service.log.count("The schedule r1 failed") == 1
        store("UPDATE schedules SET zone = 'UTC'")
        eventually(lambda: reminders() == ["tea", "cake", "lost"])
        assert service.stop() == 0
    finally:
        service.kill()
        service.close()


@pytest.mark.long
def test_an_idle_service_wakes_to_index_a_message_that_nobody_searches_for(new_service):
    def indexed(word):
        with closing(sqlite3.connect(service.data / "nightdesk.db", timeout=30)) as connection:
            return connection.execute("SELECT 1 FROM passages WHERE text LIKE ?", [f"%{word}%"]).fetchone()

    with new_service(watchdog__lease_seconds=3600) as service:  # so that no look in case of a lost signal comes
        for word in ("quince", "medlar"):
            service.say(f"echo {word}")
            eventually(partial(indexed, word))
