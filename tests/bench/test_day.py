import json
from collections import Counter

import pytest
from PIL import Image

from nightdesk.bench.day import arms, scripts, workload
from nightdesk.bench.day.provider import CACHE_SECONDS, Cache, Charge, Move, Tier, Tokens, ideal
from nightdesk.bench.results import Run
from nightdesk.shared.base.errors import UserError
from tests.support import launch
from tests.support.service import NIGHTDESK, environment

pytestmark = pytest.mark.long

SYSTEM = {"role": "system", "content": "x" * 8000}


def bench(folder, *arguments, **settings):
    command = [NIGHTDESK, "bench", *arguments, "--data", folder, "--json", folder / "found.json"]
    return launch.run(command, env=environment(**settings), cwd=folder, timeout=None)


def tables(folder, done, part):
    """Each one's first value, by row and column."""
    assert done.returncode == 0, done.stderr
    return [
        {
            row[0]: {
                c: v["values"][0] if isinstance(v, dict) else v for c, v in zip(table["columns"], row, strict=True)
            }
            for row in table["rows"]
        }
        for table in json.loads((folder / "found.json").read_text())[part]
    ]


def chat(*texts, model="light"):
    return {"model": model, "messages": [SYSTEM, *({"role": "user", "content": text} for text in texts)]}


def test_a_seed_gives_one_day_of_300_messages_and_20_tasks():
    lines = workload.day(1)
    assert lines == workload.day(1) != workload.day(2)
    rights = Counter(line.right for line in lines)
    assert rights == {"dispatch": 20, "forward": 60, "reply": 10, "speculate": 4, "ignore": 116, "drop": 90}
    assert [line.at for line in lines] == sorted(line.at for line in lines)
    known_by_text = [line.text for line in lines if line.asks or line.steps]
    assert len(set(known_by_text)) == len(known_by_text)
    assert {line.kind for line in workload.day(1, 0.001)} == set(workload.RIGHT)


@pytest.mark.parametrize("seed", range(1, 6))
def test_what_is_labelled_forward_comes_while_its_task_must_still_be_running(seed):
    lines = workload.day(seed)
    tasks = {line.thread: line for line in lines if line.kind == "task"}
    for line in lines:
        if line.right == "forward":
            assert 0 < line.at - tasks[line.thread].at < tasks[line.thread].job_seconds
        else:
            assert line.kind == "task" or line.thread not in tasks


def test_a_flood_covers_fifty_rooms_and_has_the_requests_of_the_quiet():
    quiet, flood = workload.flood(1, 0, 60), workload.flood(1, 4000, 60)
    assert quiet == [line for line in flood if line.asks]
    assert len({line.trigger["room"] for line in flood if not line.asks}) == 50
    assert len(flood) == 4000 + len(quiet)


def test_the_cache_holds_prefixes_of_one_model_while_they_are_used():
    cache = Cache()
    first, cached = cache.read(chat("a"), 0)
    assert cached == 0
    assert cache.read(chat("a", "b"), CACHE_SECONDS)[1] == first
    assert 2000 <= cache.read(chat("changed", "b"), CACHE_SECONDS)[1] < first
    assert cache.read(chat("a", model="strong"), CACHE_SECONDS) == (first, 0)
    assert cache.read(chat("a"), 2 * CACHE_SECONDS) == (0, first)
    assert cache.read(chat("a"), 3 * CACHE_SECONDS + 1) == (first, 0)


def test_a_short_prompt_is_not_cached():
    cache, short = Cache(), {"model": "light", "messages": [{"role": "user", "content": "hello"}]}
    assert [cache.read(short, now)[1] for now in (0, 1)] == [0, 0]


def test_the_ideal_is_a_lines_jobs_and_its_own_share_of_the_calls_that_moved_it():
    tier = Tier(2, per_second=Tokens(100, 1000, 10), usd_per_million=Tokens(1e6, 1e5, 5e6))
    line = workload.Line("mine", 0, "task", {}, (workload.Step("mine.0", 30, 1),))
    mine, other = Move("x" * 38, "mine", thought=40), Move("x" * 398, "other")
    shared = Charge("router", tier, 0, uncached=300, cached=1000, moves=[mine, other])
    assert (shared.seconds, shared.usd) == (2 + 3 + 1 + 15, 300 + 100 + 750)
    assert ideal(line, [shared, Charge("worker", tier, 0, 300, 0, [other])]) == 30 + 2 + 3 + 1 + 5


def test_a_missing_wrong_stray_or_repeated_answer_is_a_fault():
    lines = workload.day(1, 0.01)
    task, failing = next(line for line in lines if line.kind == "task"), next(line for line in lines if line.fails)

    def said(line):
        return {"thread": line.thread, "text": scripts.answer(line, [step.proof for step in line.steps])}

    def faults(*messages):
        others = [said(line) for line in lines if line.gets_answer and line is not task]
        return " ".join(arms.faults(arms.ARMS["nightdesk"], lines, [*others, *messages]))

    assert faults(said(task)) == ""
    assert "got 0 answers" in faults()
    assert "got 2 answers" in faults(said(task), said(task))
    assert "wrong answer" in faults(said(task) | {"text": scripts.answer(task, [])})
    assert "in the thread lunch" in faults(said(task) | {"thread": "lunch"})
    assert "(problem) got 1 answers" in faults(said(task), said(failing))


def test_a_small_day_through_the_command(tmp_path):
    done = bench(tmp_path, "day", "--scale", "0.02", "--repeats", "1", "--plot", "day.png")
    _, over_ideal, counts, _, over_ours, target = tables(tmp_path, done, "day")
    titles = [arm.title for arm in arms.ARMS.values()]
    assert [counts["Dropped by rules"][title] for title in titles] == [2, 2, 0, 2]
    assert all(counts["Unasked messages"][title] >= 1 and counts["Cached tokens"][title] > 0 for title in titles)
    # Nothing can be faster than its ideal, however busy the machine is.
    assert all(row[title] >= 1 for row in over_ideal.values() for title in titles)
    cost, ours = counts["Cost, USD"], "Nightdesk"
    assert all(over_ours["Cost"][title] == pytest.approx(cost[title] / cost[ours]) for title in titles[1:])
    # Only the single session reads the talk with the strong model already, so one price favours it.
    assert over_ours["Cost, all at strong prices"]["Single session"] < over_ours["Cost"]["Single session"]
    assert len(target) == 3
    one_price = target["Cost over the single session's, with both models at one price"]["Ratio"]
    assert one_price == pytest.approx(1 / over_ours["Cost, all at strong prices"]["Single session"])
    with Image.open(tmp_path / "day.png") as picture:
        assert picture.format == "PNG"


def test_a_small_flood_through_the_command(tmp_path):
    done = bench(tmp_path, "stress", "--scale", "0.02", "--repeats", "1", "--plot", "stress.svg")
    stress, targets = tables(tmp_path, done, "stress")
    quiet, flood = stress["None"], stress["1 in 6 flagged"]
    assert (quiet["Sift calls"], quiet["Router decisions"], quiet["Stored a minute"]) == (0, 1, 0)
    assert flood["Stored a minute"] > 0
    slower = targets["1 in 6 flagged: p95 of each wait over its own in the quiet"]
    assert slower["Found"] == pytest.approx(flood["Wait p95"] / quiet["Wait p95"])
    assert "triggers left when it ends" in (tmp_path / "stress.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["pages", "--plot", "day.png"], "name one of them"),
        (["day", "--plot", "day.txt"], "must end in"),
        (["day", "--plot", "missing/day.png"], "Cannot write"),
        (["pages", "--arm", "single"], "for the part day"),
        (["pages", "--model", "openai/small"], "nightdesk eval"),
        (["pages", "--scale", "nan"], "needs a number"),
        (["overhead", "--distributed", "sqlite:///empty.db", "localhost-with-no-scheme"], "Cannot reach Redis"),
    ],
)
def test_a_bad_option_is_refused_before_anything_runs(tmp_path, arguments, said):
    (tmp_path / "found.json").write_text("earlier results")
    done = bench(tmp_path, *arguments)
    assert done.returncode
    assert said in done.stderr
    assert (tmp_path / "found.json").read_text() == "earlier results"


def test_a_repeat_that_fails_loses_none_before_it(tmp_path):
    def only_two(seed):
        if seed > 2:
            raise UserError("It broke")
        return seed

    run = Run(tmp_path, print, scale=1, repeats=5)
    assert (run.repeated(only_two), list(map(str, run.failures))) == ([1, 2], ["It broke"])
    with pytest.raises(UserError):
        run.repeated(lambda seed: only_two(seed + 2))
