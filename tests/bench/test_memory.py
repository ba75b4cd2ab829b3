import json

import pytest

from tests.bench.test_command import bench
from tests.cli.command import complaint, nightdesk
from tests.router.search.test_local_model import folder  # noqa: F401

# ruff: noqa: F811

pytestmark = pytest.mark.long

SAID = ["We postponed our launch until spring", "The printer is jammed", "Lunch comes at noon"]


def test_recall_counts_a_question_only_if_its_evidence_is_found(tmp_path, folder):
    sessions = {
        f"session_{n}": [{"speaker": "member-1", "dia_id": f"D{n}:1", "text": text}] for n, text in enumerate(SAID)
    }
    asked = [
        ("printer", ["D1:1"]),
        ("release delayed", ["D0:1"]),
        ("printer", ["D2:1"]),
        ("printer", ["D2:1"]),
        ("x", []),
    ]
    questions = [{"question": text, "evidence": evidence, "category": 4} for text, evidence in asked]
    (file := tmp_path / "made-up.json").write_text(json.dumps([{"conversation": sessions, "qa": questions}]))
    _, found = bench(tmp_path, "recall", "--locomo", file, "--embedding", f"local/{folder}")
    _, count, words, both, verdict = found["recall"][0]["rows"][0]
    assert (count, words["values"], both["values"], verdict) == ("4", [25], [50], "≥ 70: MISSED")
    file.write_text('{"qa": 1}')
    assert "is not LoCoMo's" in complaint(nightdesk("bench", "recall", "--locomo", file))


def test_search_is_timed_in_two_stores_on_each_database(tmp_path, folder, postgres):
    small = "--scale", "0.001", "--repeats", "1", "--embedding", f"local/{folder}"
    databases = "--postgresql", postgres.new_database(), postgres.new_database()
    _, found = bench(tmp_path, "search", *small, *databases)
    *timed, kept = found["search"]
    for name, times in zip(("SQLite", "PostgreSQL"), timed, strict=True):
        assert name in times["title"]
        assert (times["columns"][1:3], len(times["rows"])) == (["300 steps", "1,000 steps"], 4)
    assert "has to be empty" in complaint(nightdesk("bench", "search", *databases))
    assert kept["rows"][0] == ["200, real", {"values": [100], "unit": "%"}]  # fewer than a shortlist
