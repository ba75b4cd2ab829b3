"""Search by meaning on both databases, with a stand-in for a hosted embedding model and no service around it."""

import asyncio
import secrets
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from sqlalchemy import select

from nightdesk.bench.wire import error
from nightdesk.cli.upkeep.backups import backup, restore
from nightdesk.cli.upkeep.purging import purge
from nightdesk.router.intake import pipeline
from nightdesk.router.intake.incoming import Incoming
from nightdesk.router.search import index, recall, searching
from nightdesk.router.search.meaning import calls, finder
from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.db.schema import Embedder, Halt, Step, Trigger, Usage, Vector
from nightdesk.shared.domain.calls import withholding
from nightdesk.shared.domain.history import recalled, steps
from nightdesk.shared.domain.team import lists, memories
from nightdesk.shared.domain.work import budgets, sessions
from nightdesk.shared.model import nearest
from nightdesk.shared.model.tools import Recall
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners
from tests.shared.db.test_store import open_store
from tests.support import stores
from tests.support.service import eventually
from tests.support.services.embedding_server import KEY, LARGE, SMALL, EmbeddingServer

pytestmark = pytest.mark.long

SAID, ASKED = "release postponed", "launch delayed"  # no word in common


class Past:
    def __init__(self, data, address, server, runner):
        self.data, self.address, self.server, self.run = data, address, server, runner.run
        self.store = open_store(address)
        self.use(server.model())

    def use(self, model, **settings):
        """Go on as a newly started router would."""
        self.settings = Settings.model_validate({"models": {"embedding": model}} | settings)
        self.finder = finder.of(self.store, self.settings, self.data)

    def write(self, work, *args):
        return self.run(self.store.write(work, *args))

    def rows(self, table):
        return self.write(lambda tx: tx.scalars(select(table)).all())

    def hear(self, text, space="team", sender="member-1", **more):
        incoming = Incoming("api", space, secrets.token_hex(4), sender, "member", text, False)
        return self.write(pipeline.accept, replace(incoming, **more), self.settings)[0].ref

    def do(self, text, kind="result"):
        return self.write(lambda tx: steps.append(tx, owners.ROUTER.of(tx, "team"), kind, "bash", text).ref)

    def withhold(self, ref):
        return self.store.write(lambda tx: withholding.withhold(tx, tx.find(Trigger, ref), "deleted"))

    def search(self, query, space="team", **more):
        asked = searching.Search(query, 5, Audience.of_prompts(space), finder.payer(space), **more)
        return self.run(searching.run(self.store, self.finder, asked))

    def finds(self, query, space="team", **more):
        found = self.search(query, space, **more)
        assert (found.by_meaning, found.indexing) == (True, False)
        return [hit.passage.origin for hit in found.hits]

    def works_in_the_background(self):
        self.run(index.catch_up(self.store))
        while self.run(self.finder.keep_up()) is not None:
            pass


@pytest.fixture(params=["sqlite", "postgresql"])
def past(request, tmp_path, monkeypatch):
    monkeypatch.setattr(finder, "WAIT_SECONDS", 120)
    monkeypatch.setattr(calls, "backoff", lambda *_: 0)
    (data := tmp_path / "data").mkdir()
    if request.param == "postgresql":
        address = request.getfixturevalue("postgres").new_database()
        (data / "nightdesk.toml").write_text(f'database_url = "{address}"')
    else:
        (address := data / "nightdesk.db").write_bytes(stores.migrated())
    with EmbeddingServer() as server, asyncio.Runner() as runner:
        made = Past(data, address, server, runner)
        yield made
        made.store.close()


def test_a_paraphrase_is_found_only_by_those_who_may_read_it(past):
    past.works_in_the_background()
    own, _ = past.hear(SAID, "private:member-1"), past.hear("cat asleep")
    step = past.do("kiln cooling")
    assert past.finds(ASKED, "private:member-1") == [own]
    assert [past.finds(ASKED, space) for space in ("team", "private:member-2", "public:site")] == [[], [], []]
    assert [past.finds("oven", trajectory=name) for name in ("router:team", "s1")] == [[step], []]
    # The index in memory only shortlists. Were it wrong, the store would still show nothing.
    near, _ = past.run(past.finder.near(ASKED, finder.payer("team"), lambda space: True, None))
    assert len(near.shortlist) == 3
    assert (
        past.run(past.store.seen_by(Audience.of_prompts("team")).read(searching.ranking.find, ASKED, 5, near=near))
        == []
    )


def test_a_memory_with_none_of_the_querys_words_is_shown_as_a_loose_match(past):
    for text in (SAID, "launch party"):
        past.write(partial(memories.add, source="api", person="member-1"), "team", "fact", text)
    found = recalled.parts(past.run(recall.answer(past.store, "team", Recall(query=ASKED), past.finder)))[1:]
    assert {part["text"]: "a loose match" in part["about"] for part in found} == {SAID: True, "launch party": False}


def test_the_model_is_sent_only_what_models_may_read_and_repeats_once(past):
    past.run(past.withhold(past.hear("taken back")))
    past.hear("from outside", role="outsider")
    past.do("for people alone", "note")
    for number in range(100):
        past.do(f"attempt {number} failed")
    past.hear(SAID)
    past.works_in_the_background()
    assert sorted(text.split()[0] for text in past.server.texts) == ["attempt", "member-1:"]
    assert sum(usage.tokens for usage in past.rows(Usage) if usage.role == "embedding") == past.server.tokens
    assert sum(usage.usd for usage in past.rows(Usage)) == pytest.approx(past.server.tokens * 0.02e-6)


def test_words_work_while_the_model_is_away_and_nothing_is_lost(past, caplog):
    past.server.before = lambda texts: error(503, "Down for repairs")
    said = past.hear(SAID)
    past.works_in_the_background()
    found = past.search("postponed")
    assert ([hit.passage.origin for hit in found.hits], found.by_meaning, found.indexing) == ([said], False, True)
    assert "Only the query's own words" in past.run(recall.answer(past.store, "team", Recall(query=ASKED), past.finder))
    assert (caplog.text.count("Down for repairs"), past.rows(Usage)) == (1, [])
    past.server.before = lambda texts: None
    past.works_in_the_background()
    assert past.finds(ASKED) == [said]


def test_once_the_model_has_been_late_nobody_waits_for_it_until_it_answers(past, monkeypatch, caplog):
    def closest():
        return past.run(past.finder.closest([ASKED], [SAID, "cat asleep"], finder.payer("team")))

    said, answering = past.hear(SAID), threading.Event()
    past.server.before = lambda texts: None if answering.wait(20) else error(503, "Too late")
    monkeypatch.setattr(finder, "WAIT_SECONDS", 0.1)
    assert closest() is None
    monkeypatch.setattr(finder, "WAIT_SECONDS", 120)
    assert (closest(), past.search(ASKED).by_meaning) == (None, False)
    assert "words alone" not in caplog.text  # so neither of them waited until the call failed
    answering.set()
    eventually(lambda: past.run(asyncio.sleep(0.1)) or closest() == [[0]])
    past.works_in_the_background()
    assert past.finds(ASKED) == [said]


def test_an_exported_key_is_not_sent_to_another_address(past, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)  # which the stand-in would take
    past.use(past.server.model(api_key=None))
    assert (past.search(ASKED).by_meaning, past.server.texts) == (False, [])
    assert "No key was sent" in caplog.text


def test_a_text_that_the_provider_refuses_holds_up_no_other(past):
    past.server.before = lambda texts: error(400, "No") if "poison" in str(texts) or len(texts) > 2 else None
    bad, *_, said = map(past.hear, ("poison ivy", "cat asleep", "kiln cooling", SAID))
    past.works_in_the_background()
    assert (past.finds(ASKED), past.finds("ivy"), len(past.rows(Vector))) == ([said], [bad], 3)


def test_a_model_that_refuses_everything_skips_nothing(past):
    past.server.before = lambda texts: error(400, "Unknown option")
    said = past.hear(SAID)
    past.works_in_the_background()
    past.server.before = lambda texts: None
    past.works_in_the_background()
    assert past.finds(ASKED) == [said]


def test_no_call_is_made_in_a_halt_and_a_backlog_leaves_budget_for_the_day(past):
    past.use(past.server.model(), budget={"daily_tokens": 1000})
    past.hear("kiln cooling")
    past.write(lambda tx: setattr(budgets.tally(tx, budgets.today(tx), ""), "tokens", 400))
    past.works_in_the_background()
    said = past.hear(SAID)
    past.works_in_the_background()
    assert past.server.texts == [f"member-1: {SAID}"]
    assert [hit.passage.origin for hit in past.search(ASKED).hits] == [said]
    past.write(lambda tx: tx.add(Halt(id=1, by="member-1", since=tx.now)))
    assert not past.search("oven").by_meaning
    assert "oven" not in past.server.texts


@pytest.mark.parametrize("change", ["name", "server"])
def test_another_model_embeds_all_again_and_no_vectors_are_mixed(past, change):
    said, _ = past.hear(SAID), past.hear("cat asleep")
    past.works_in_the_background()
    assert past.finds(ASKED) == [said]
    if change == "name":
        past.use(past.server.model(LARGE, options={"dimensions": 1536}))  # as long as the others
    else:
        past.server.sizes[SMALL] = 256
    assert past.search("ship later").hits == []
    past.works_in_the_background()
    assert past.finds(ASKED) == [said]
    (embedder,) = past.rows(Embedder)
    assert [vector.embedder for vector in past.rows(Vector)] == [embedder.id] * 2


def test_two_routers_pay_for_each_passage_once(past):
    for number in range(150):
        past.hear(f"shelf {number}")
    past.run(index.catch_up(past.store))

    async def work(router):
        while await router.keep_up() is not None:
            pass

    async def both():
        await asyncio.gather(work(past.finder), work(finder.of(past.store, past.settings, past.data)))

    past.run(both())
    assert (len(past.server.texts), len(past.rows(Vector))) == (150, 150)


@pytest.mark.parametrize("when", ["afterwards", "during the call"])
def test_a_deleted_message_leaves_no_vector(past, when):
    gone, kept = past.hear(SAID), past.hear("cat asleep")
    if when == "during the call":
        loop = past.run(_loop())
        past.server.before = lambda _: asyncio.run_coroutine_threadsafe(past.withhold(gone), loop).result()
    past.works_in_the_background()
    assert past.finds(ASKED) == [gone] * (when == "afterwards")
    past.run(past.withhold(gone))
    assert (past.finds(ASKED), past.finds("kitten"), len(past.rows(Vector))) == ([], [kept], 1)


async def _loop():
    return asyncio.get_running_loop()


@pytest.mark.parametrize("how", ["deleted", "purged"])
def test_a_result_of_recall_loses_a_message_that_goes_and_keeps_the_others(past, how):
    gone = past.hear("kiln\nis off", sender="member-2", drop="not_mentioned")
    past.hear("kiln needs bricks")
    result = past.run(recall.answer(past.store, "team", Recall(query="kiln")))
    assert "> is off" in result
    past.write(lambda tx: steps.append(tx, owners.ROUTER.of(tx, "team"), "result", "recall", result))
    if how == "deleted":
        past.run(past.withhold(gone))
    else:
        purge.run(past.data, None, purge.Order("member-2", (), None), dry_run=False, yes=True)
    left = past.rows(Step)[0].content
    assert ("is off" in left, f"[{how}]" in left, "\n> kiln needs bricks" in left) == (False, True, True)


def test_a_list_that_was_opened_loses_the_entries_of_a_purged_person(past):
    def opened(tx):
        for person, text in (("member-1", "kiln cooling"), ("member-2", "cat asleep")):
            memories.add(tx, "team", "fact", text, source="api", person=person)
            sessions.create(tx, "team", person, text, speculative=False)
        for name in ("memories", "sessions"):
            page = lists.page(tx, "team", Recall(open=name), past.settings)
            steps.append(tx, owners.ROUTER.of(tx, "team"), "result", "recall", page)

    past.hear("hello", sender="member-2", drop="not_mentioned")
    past.write(opened)
    purge.run(past.data, None, purge.Order("member-2", (), None), dry_run=False, yes=True)
    left = [step.content for step in past.rows(Step) if step.source == "recall"]
    assert [("member-2" in text, "asleep" in text, "> kiln cooling" in text) for text in left] == [
        (False, False, True)
    ] * 2


def test_a_purge_erases_vectors_and_the_next_passage_gets_its_own(past):
    past.hear("cat asleep")
    past.hear(SAID, sender="member-2")
    past.works_in_the_background()
    assert past.finds(ASKED)
    numbers = past.rows(Vector)[1].numbers
    purge.run(past.data, None, purge.Order("member-2", (), None), dry_run=False, yes=True)
    assert len(past.rows(Vector)) == 1
    assert not any(numbers[:64] in file.read_bytes() for file in past.data.iterdir())
    later = past.hear("kiln cooling")  # its passage has the purged one's id
    assert (past.finds(ASKED), past.finds("oven")) == ([], [later])


def test_a_restored_store_searches_by_meaning_without_paying_again(past, tmp_path):
    said = past.hear(SAID)
    past.works_in_the_background()
    backup.run(past.data, None, tmp_path / "backup.zip", keys=False, named=True)
    restore.run(tmp_path / "new", None, tmp_path / "backup.zip", None, latest=False)
    past.store.close()
    past.store = open_store(tmp_path / "new/nightdesk.db")
    past.use(past.server.model())
    past.server.texts.clear()
    assert (past.finds(ASKED), past.server.texts) == ([said], [ASKED])
    later = past.hear("kiln cooling")
    assert past.finds("oven") == [later]


def test_the_index_finds_a_vector_behind_repeats_and_other_spaces_and_keeps_to_its_size(monkeypatch):
    monkeypatch.setattr(nearest, "_CHUNK", 4000)
    monkeypatch.setattr(nearest, "MOST", 24_000)
    noise = np.random.default_rng(1).normal(size=(30_000, 96))
    query = noise[0].copy()
    noise[10_000:16_000] = query + 0.1 * noise[10_000:16_000]  # nearer, and in a space that the reader can't see
    noise[17_000:19_000] = query  # nearer, and all the same
    noise[9000] = query + 0.5 * noise[9000]
    rows = [
        (
            at,
            "private:x" if 10_000 <= at < 16_000 else "team",
            "s1",
            "same" if 17_000 <= at < 19_000 else str(at),
            vector,
        )
        for at, vector in enumerate(map(nearest.pack, noise))
    ]
    found = nearest.Index(rows[:2000])
    for start in range(2000, len(rows), 2000):
        found.add(rows[start : start + 2000])
    listed = found.shortlist(nearest.pack(query), lambda space: space == "team")
    assert [at for at in listed if at in (0, 9000) or 10_000 <= at < 16_000 or 17_000 <= at < 19_000] == [
        9000,
        17_000,
        18_999,
    ]
