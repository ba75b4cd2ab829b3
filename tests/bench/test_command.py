import json
import subprocess

import pytest

from tests.support import launch
from tests.support.programs import Redis
from tests.support.service import NIGHTDESK, environment

pytestmark = pytest.mark.long


def bench(folder, *arguments):
    """What it prints, and its tables. Times are the benchmark's to show, so no test looks at them."""
    command = [NIGHTDESK, "bench", *arguments, "--json", folder / "found.json"]
    done = launch.run(command, env=environment() | {"COLUMNS": "200"}, timeout=None)
    assert done.returncode == 0, done.stderr
    return done.stdout, json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize("part", ["context", "pages"])
def test_a_part_prints_and_writes_each_repeats_ratio(tmp_path, part):
    printed, found = bench(tmp_path, part, "--scale", "0.01", "--repeats", "2")
    assert found[part]
    assert all(table["rows"] for table in found[part])
    for measure, base, other, ratio, _ in (row for table in found[part] for row in table["rows"]):
        assert measure in printed
        assert ratio["values"] == [other["values"][repeat] / base["values"][repeat] for repeat in range(2)]


def test_writes_are_timed_during_a_purge_and_without_one(tmp_path):
    (table,) = bench(tmp_path, "purge", "--scale", "0.005", "--repeats", "1")[1]["purge"]
    name, quiet, purging, ratio = table["rows"][0]
    assert (name, ratio["values"]) == ("Longest", [purging["values"][0] / quiet["values"][0]])


def test_overhead_is_measured_on_every_arm_and_a_first_request_is_small(tmp_path, postgres):
    redis = Redis()
    try:
        cluster = "--distributed", postgres.new_database(), redis.url
        _, found = bench(tmp_path, "overhead", "soak", "--scale", "0.005", "--repeats", "1", *cluster)
        again = subprocess.run([NIGHTDESK, "bench", *cluster], env=environment(), capture_output=True, text=True)
    finally:
        redis.stop()
    assert (again.returncode, "has to be empty" in again.stderr) == (1, True)
    tables = {table["title"].partition(",")[0]: table["rows"] for table in found["overhead"]}
    assert [len(tables[arm]) for arm in ("Embedded", "Distributed", "Two workers", "Grown")] == [7, 7, 1, 4]
    assert tables["Idle"][-1][1]["values"] == [0]
    assert [row[-1] for row in tables["Tokens in a first request"]] == ["≤ 2500: met", "≤ 3500: met"]
    assert found["soak"][0]["rows"][0][3]["values"][0] > 0


def test_steps_are_counted_through_a_relay_that_delays_the_database(tmp_path, postgres):
    redis = Redis()
    try:
        cluster = "--distributed", postgres.new_database(), redis.url
        both = launch.run([NIGHTDESK, "bench", "overhead", "workers", *cluster], env=environment())
        _, found = bench(tmp_path, "workers", "--scale", "0.01", "--repeats", "1", *cluster)
    finally:
        redis.stop()
    assert (both.returncode, "a database that overhead does not fill" in both.stderr) == (2, True)
    delay, *compared = (table["rows"][0] for table in found["workers"])
    assert delay[2]["values"][0] >= 2  # however busy the machine is, the relay is never quicker
    assert [row[-1].partition(":")[0] for row in compared] == ["≥ 1.8", "≥ 10"]


def test_sessions_step_among_many_open_ones(tmp_path):
    _, found = bench(tmp_path, "sessions", "--scale", "0.01", "--repeats", "1")
    (table,) = found["sessions"]
    rows = {title: figure["values"][0] for title, figure in table["rows"]}
    assert table["title"] == "100 open sessions, 10 of them stepping"
    assert rows["Model reply to next request, p95"] >= rows["The same, median"] > 0


def test_a_checkouts_memory_is_measured_in_each_kind_of_process(tmp_path):
    _, found = bench(tmp_path, "checkout", "--scale", "0.01", "--repeats", "1")
    memory, times = found["checkout"]
    assert (memory["title"], len(memory["rows"]), len(times["rows"])) == ("Checking out a repository of 10 MB", 4, 1)


def test_a_projects_sessions_are_timed_only_if_their_tests_pass(tmp_path):
    (project := tmp_path / "shop").mkdir()
    (project / ".nightdesk.toml").write_text("setup = 'touch made'")
    arguments = "environment", "--repeats", "1", "--project", project
    _, found = bench(tmp_path, *arguments, "rm made")
    ((sandbox, first, second, ratio, _),) = found["environment"][0]["rows"]
    assert (sandbox, ratio["values"]) == ("bubblewrap", [second["values"][0] / first["values"][0]])
    failed = launch.run([NIGHTDESK, "bench", *arguments, "rm absent"], env=environment(), timeout=None)
    assert (failed.returncode, "did not pass" in failed.stderr, "absent" in failed.stderr) == (1, True, True)
