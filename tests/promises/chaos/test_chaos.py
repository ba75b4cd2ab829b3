"""A short chaos run, and proof that its checks can fail."""

import dataclasses
import subprocess
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from tests.promises.chaos import __main__ as command
from tests.promises.chaos import plan, series
from tests.promises.chaos.run import Run
from tests.promises.chaos.tally import UNKNOWN, Evidence, tally
from tests.support.paths import ROOT

NAMES = [f"task-{number}" for number in range(10)]
OFFLINE = "The machine local is offline, so s1 (echo) waits until it is back."
GAVE_UP = (
    "I couldn't finish s1 (echo): it was interrupted again and again. Its work so far is kept; ask me to carry on."
)


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.usefixtures("postgres")  # which skips if it is not installed
def test_a_short_run_keeps_every_promise():
    options = ["--seeds", "0-0", "--tasks", "12", "--faults", str(len(plan.WEIGHTS)), "--small"]
    with subprocess.Popen(
        [sys.executable, "-m", "tests.promises.chaos", *options],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
    ) as run:
        try:
            output, _ = run.communicate()
        finally:
            run.terminate()  # not a kill, so that it ends its cluster
    assert run.returncode == 0, output
    for words in (
        "Seed 0: held",
        "12 tasks",
        f"{len(plan.WEIGHTS)} faults",
        "freeze postgres 1",
        "cut daemon from router 1",
    ):
        assert words in output


def test_a_series_reports_every_seed_and_fails_if_one_breaks_a_promise_or_leaves_no_result(monkeypatch, tmp_path):
    counts = tally(CLEAN)[0] | dict.fromkeys(tally(CLEAN)[1], 0)
    good = {"faults": {"kill router": 2}, "amid_work": 2, "counts": counts, "held": True}
    results = {"1": good, "2": good | {"counts": counts | {"commands started twice": 1}, "held": False}}
    script = (
        f"import json, sys; a = sys.argv; r = {results}[a[2]]; json.dump(r, open(a[4], 'w')); sys.exit(not r['held'])"
    )
    monkeypatch.setattr(series, "ONE_SEED", [sys.executable, "-c", script])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert CliRunner().invoke(command.main, ["--seeds", "1-1"]).exit_code == 0
    assert CliRunner().invoke(command.main, ["--seeds", "3-3"]).exit_code == 1
    result = CliRunner().invoke(command.main, ["--seeds", "1-3", "--at-once", "1"])
    assert result.exit_code == 1
    for words in (
        "Seed 1: held",
        "Seed 2: BROKEN",
        "1 run twice",
        "Seed 3: NO RESULT",
        "1 of 3 seeds held",
        "kill router 4",
    ):
        assert words in result.output


def test_the_seed_decides_the_plan_and_a_full_one_has_every_sort_of_fault():
    rounds = plan.rounds(1, 500, 220)
    assert rounds == plan.rounds(1, 500, 220) != plan.rounds(2, 500, 220)
    assert (len(rounds), len({task.name for this in rounds for task in this.tasks})) == (220, 500)
    assert {(this.fault.action, this.fault.kind) for this in rounds} == set(plan.WEIGHTS)


def reply(task, text, ref="again"):
    return {"id": f"{ref}-{task}", "thread": task, "text": text}


CLEAN = Evidence(
    expected={name: f"{name} gives 3" for name in NAMES},
    acknowledged={name: f"t-{name}" for name in NAMES},
    stored=[(name, f"t-{name}") for name in NAMES],
    ledger=NAMES,
    deliveries=[reply(name, f"{name} gives 3", "m") for name in NAMES],
    daemon_kills=0,
    exits=[],
    complete=True,
)
OTHERS = CLEAN.deliveries[1:]


def offences_in(**changes):
    return {name: found for name, found in tally(dataclasses.replace(CLEAN, **changes))[1].items() if found}


@pytest.mark.parametrize(
    ("offence", "doctored"),
    [
        ("triggers never acknowledged", {"acknowledged": dict(CLEAN.stored[1:])}),
        ("acknowledged triggers lost", {"stored": CLEAN.stored[1:]}),
        ("acknowledged triggers lost", {"stored": [("task-0", "another"), *CLEAN.stored[1:]]}),
        ("triggers stored twice", {"stored": [("task-0", "another"), *CLEAN.stored]}),
        ("commands started twice", {"ledger": [*NAMES, "task-0"]}),
        ("real answers with no start in the ledger", {"ledger": NAMES[1:]}),
        ("tasks unanswered", {"deliveries": OTHERS}),
        ("tasks unanswered", {"deliveries": [*OTHERS, reply("task-0", OFFLINE)]}),
        ("tasks answered twice", {"deliveries": [*CLEAN.deliveries, reply("task-0", "task-0 gives 3")]}),
        ("wrong answers", {"deliveries": [*OTHERS, reply("task-0", "task-1 gives 3")]}),
        ("unknown outcomes with no daemon killed", {"deliveries": [*OTHERS, reply("task-0", UNKNOWN)]}),
        ("processes that ended by themselves", {"exits": ["task-0"]}),
    ],
)
def test_doctored_evidence_is_caught(offence, doctored):
    assert offences_in(**doctored) == {offence: ["task-0"]}


def test_a_run_that_stalls_is_an_offence():
    assert list(offences_in(complete=False)) == ["stalls"]


def test_repeats_and_a_few_notices_are_counted_but_giving_up_on_many_is_an_offence():
    deliveries = [*OTHERS, OTHERS[0], reply("task-0", OFFLINE, "first"), reply("task-0", GAVE_UP)]
    counts, offences = tally(dataclasses.replace(CLEAN, deliveries=deliveries))
    assert not any(offences.values())
    assert list(counts.values())[3:] == [9, 0, 1, 1, 1]
    assert offences_in(deliveries=[reply(name, GAVE_UP) for name in NAMES]) == {
        "tasks given up, if over a tenth": NAMES
    }


def test_a_broken_promise_fails_the_command_and_keeps_the_evidence(monkeypatch, tmp_path):
    class Doctored(Run):
        def perform(self, deadline):
            self.client = SimpleNamespace(retried=[], duplicates=[])
            return dataclasses.replace(CLEAN, ledger=[*NAMES, "task-3"])

    monkeypatch.setattr(command, "Run", Doctored)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    result = CliRunner().invoke(command.main, ["--seed", "7"])
    assert result.exit_code == 1
    assert "BROKEN: commands started twice: task-3" in result.output
    assert 'make chaos ARGS="--seed 7 ' in result.output.splitlines()[-1]
    assert list(tmp_path.glob("*/evidence.json"))
