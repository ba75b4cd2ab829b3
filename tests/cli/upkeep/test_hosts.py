"""Allowed hosts and records of connections, in a purge and in a bug report."""

import json

import pytest

from nightdesk.shared.db.schema import Connection, Host, Session
from nightdesk.shared.domain.work import hosts
from tests.cli.upkeep.test_bugreport import contents


@pytest.fixture
def sessions(story):
    """One of each of two members. The first member has allowed every host."""
    found = [story.starts(name, "A task", name) for name in ("member-1", "member-2")]

    def fill(tx):
        for number in map(Session.number_of, found):
            tx.add(Connection(space="team", session_id=number, host=f"seen{number}.example.com", last_at=tx.now))
        for name, more in {"team": {}, "once": {"session_id": 1}, "own": {"space": "private:member-1"}}.items():
            values = {"space": "team", "pattern": f"{name}.example.com", "access": "open", "allowed_by": "member-1"}
            hosts.allow(tx, Host(**values | more))

    story.write(fill)
    return found


def test_a_purge_takes_their_own_hosts_and_leaves_the_teams(story, sessions, command):
    command("purge", "--person", "member-1", "--yes", "--data", story.data)
    assert [(host.pattern, host.allowed_by) for host in story.rows(Host)] == [("team.example.com", "purged")]
    assert [each.host for each in story.rows(Connection)] == ["seen2.example.com"]


def test_a_report_has_only_its_sessions_hosts(story, sessions, command, tmp_path):
    command("bugreport", sessions[1], "--to", tmp_path / "report.zip", "--data", story.data)
    parts = contents(tmp_path / "report.zip")
    assert [each["host"] for each in json.loads(parts["trajectory.json"])["connections"]] == ["seen2.example.com"]
    assert json.loads(parts["store.json"])["hosts"] == {"open": 3}
    assert "own.example.com" not in "".join(parts.values())
