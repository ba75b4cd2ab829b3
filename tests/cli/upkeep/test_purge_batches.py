"""A purge's batches: a crash after any of them, and a service that goes on between them."""

import random
import sqlite3
import subprocess
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from nightdesk.bench import filling
from nightdesk.cli.serve import purges
from nightdesk.cli.upkeep.purging import batches, passes, purge, scraps
from nightdesk.cli.upkeep.purging.batches import Batches
from nightdesk.router.intake.incoming import Attachment
from nightdesk.router.search import index
from nightdesk.shared.db import schema as s
from nightdesk.shared.domain.history import steps, summaries
from nightdesk.shared.model.tiers import Block
from tests.cli.upkeep.test_purge import (
    CODE,
    MARKER,
    SENTENCE,
    SHORT_LEASE,
    in_bytes,
    prompt_of,
    remember,
    spread_their_words,
)
from tests.support import launch
from tests.support.scripts import done, team
from tests.support.service import NIGHTDESK, Service, environment, eventually, on_model

WORDS = (MARKER, CODE, "landlord")


@pytest.fixture(params=["sqlite", "postgresql"])
def env(request, story):
    """Moves the story to that database, and gives the variables for it."""
    if request.param == "sqlite":
        return {}
    story.move_to(address := request.getfixturevalue("postgres").new_database())
    story.machine_connects("journal")
    return {"NIGHTDESK_DATABASE_URL": address}


@pytest.fixture
def between(monkeypatch):
    """Makes each change a batch of its own. The function that it is given is called after each commit."""
    monkeypatch.setattr(passes, "time", SimpleNamespace(monotonic=time.monotonic, sleep=lambda seconds: None))
    monkeypatch.setattr(batches, "SECONDS", 0)
    monkeypatch.setattr(batches, "_SHORTEST_PAUSE", 0)
    monkeypatch.setattr(batches, "_LONGEST_PAUSE", 0)
    write, calls = Batches.write, []

    @contextmanager
    def then_call(self, *arguments):
        with write(self, *arguments) as tx:
            yield tx
        for each in calls:
            each()

    monkeypatch.setattr(Batches, "write", then_call)
    return calls.append


def traces(story, env, words=WORDS):
    return [
        (word, *found) for word in words if (found := [*story.holding(word), *([] if env else in_bytes(story, word))])
    ]


@pytest.mark.long
def test_a_crash_after_any_batch_leaves_nothing_once_it_is_resumed(story, command, env, between):
    _, running, watch, other, _ = spread_their_words(story)
    states = set()

    def crash_in_each_new_state():
        state = story.write(
            lambda tx: (
                *tx.execute(sa.select(s.Purge.stage, s.Purge.done)),
                tx.scalar(sa.select(s.PurgeNotes.content)),
                tx.count(s.Passage),
            )
        )
        if story.rows(s.Purge) and state not in states:
            states.add(state)
            raise SystemError("a crash")

    between(crash_in_each_new_state)
    order = "--person", "member-1", "--yes"
    while story.rows(s.Purge) or not states:
        try:
            command("purge", *order, "--data", story.data, env=env)
        except SystemError:
            order = ("--resume",)
    assert len(states) > 60
    story.job_ends(watch, f"The {MARKER} moved")
    story.catches_up()
    assert (traces(story, env), story.finds(MARKER), story.finds("landlord")) == ([], [], [])
    assert story.finds("changelog")
    assert len(story.rows(s.Message, s.Message.text.contains(f"{running} was stopped"))) == 1
    story.now = time.time() + 1
    ask = story.works(other, ("finish", {"outcome": "done", "text": "Tidied"}))
    assert all(kept in prompt_of(ask) for kept in ("Tidy the changelog", "I hear that [purged]", "Not run"))
    assert "No purge is unfinished" in command("purge", "--resume", "--data", story.data, env=env)


def test_a_new_purge_first_finishes_one_that_was_cut_short(story, command, between):
    story.starts("member-1", f"Feed the {MARKER}", "a")
    story.hears("member-2", CODE, "b")

    def crash_once():
        if not crashes and story.write(lambda tx: tx.scalar(sa.select(s.Purge.done))):
            crashes.append(1)
            raise KeyboardInterrupt

    crashes = []
    between(crash_once)
    assert "--resume" in command("purge", "--person", "member-1", "--yes", "--data", story.data, refused=True)
    assert "had been cut short" in command("purge", "--person", "member-2", "--yes", "--data", story.data)
    assert traces(story, {}) == []


def test_a_purge_that_is_taken_over_changes_nothing_more(story, command, between):
    story.starts("member-1", f"Feed the {MARKER}", "a")
    between(lambda: story.write(lambda tx: tx.execute(sa.update(s.Purge).values(holder="another"))))
    assert "taken this purge over" in command(
        "purge", "--person", "member-1", "--yes", "--data", story.data, refused=True
    )
    assert MARKER in story.rows(s.Trigger)[0].text


def test_what_the_service_copies_between_batches_goes_too(story, command, env, between):
    """A reader that is as quick as can be: whatever is left of the words anywhere, it repeats everywhere."""
    story.hears("member-1", f"Use {CODE}", "theirs", addressed=False)
    story.routes()
    session = story.starts("member-2", "Look around", "main")
    story.works(session, ("start", {"command": "tail -f log"}))
    (tail,), seen, prepared = story.open_jobs(session), {}, []
    remember(story, "Nothing yet", session, "member-2")

    def copy(tx):
        owner = tx.get_one(s.Owner, session)
        steps.append(tx, owner, "events", "inbox", f'{{"kind": "note", "text": "{CODE}"}}')
        if not summaries.known(tx, owner, [block := Block((owner.shown_steps - 1) // 10 * 10, 10)]):
            summaries.save(tx, owner, block, f"Talk of a {MARKER}")
        tx.find(s.Session, session).question = f"Is it {CODE}?"
        memory = tx.first(s.Memory)
        memory.text, memory.updated_at = f"It is {CODE}", tx.now

    def check_turn(tx):
        """A turn keeps the steps that it has read, so it must be over if any has changed."""
        owner, now = (
            tx.get_one(s.Owner, session),
            {step.id: step.content for step in tx.copies(s.Step, owner_id=session)},
        )
        if seen and owner.generation == seen["generation"]:
            assert seen["steps"].items() <= now.items()
        owner.lease_until = tx.now + 600
        seen.update(generation=owner.generation, steps=now)

    def go_on():
        story.now = time.time()
        story.write(check_turn)
        for each in prepared:
            story.write(index.add, each)
        prepared.clear()
        (record,) = story.rows(s.Purge)
        if record.stage == "rows" and record.done < 2:
            copies.append(story.write(copy))
            story.write(check_turn)
            if len(copies) == 3:
                story.job_ends(tail, CODE)
                story.hears("member-1", SENTENCE, "main")
                story.hears("member-2", f"They say {SENTENCE}", "other")
        if record.stage == "rows":
            prepared.extend(filter(None, (story.write(index.prepare, s.Step, story.rows(s.Step)[-1].id),)))
            seen["last"] = seen["generation"]

    copies = []
    between(go_on)
    command("purge", "--person", "member-1", "--yes", "--data", story.data, env=env)
    story.catches_up()
    assert len(copies) > 5
    assert (traces(story, env), story.finds("xk7")) == ([], [])
    assert seen["generation"] > seen["last"]


def test_a_session_that_is_reopened_or_becomes_theirs_meanwhile_goes_too(story, command, between):
    ended = story.starts("member-1", f"Feed the {MARKER}", "a")
    story.finishes(ended, "Fed")
    overheard, _ = story.hears("member-2", "The build is slow", "b", addressed=False)
    story.routes(("dispatch", {"triggers": [overheard.ref], "brief": f"Find the {MARKER}"}))
    story.works(story.rows(s.Session)[-1].ref, ("start", {"command": f"find {MARKER}"}))

    def go_on():
        if story.rows(s.Session)[0].requester == "purged" and not acted:
            story.now = time.time()
            acted.append(story.hears("member-1", "Go on", "b"))
            trigger, _ = story.hears("member-3", "Again, please", "a")
            story.routes(("steer", {"session": ended, "text": f"More {MARKER}", "triggers": [trigger.ref]}))
            story.works(ended, ("start", {"command": "true"}))

    acted = []
    between(go_on)
    command("purge", "--person", "member-1", "--yes", "--data", story.data)
    assert [(session.state, session.requester) for session in story.rows(s.Session)] == [("stopped", "purged")] * 2
    assert story.holding(MARKER) <= {"steps"}  # the Router's own words for others, which quote nobody
    assert not story.rows(s.Step, s.Step.owner_id.startswith("s"))
    assert story.rows(s.Message, s.Message.text.contains(f"{ended} was stopped"))


def test_passages_that_were_prepared_before_a_batch_are_not_indexed_after_it(story, command):
    trigger, _ = story.hears("member-1", MARKER, addressed=False)
    prepared = story.write(index.prepare, s.Trigger, trigger.id)
    assert prepared.passages
    command("purge", "--person", "member-1", "--yes", "--data", story.data)
    story.write(index.add, prepared)
    assert traces(story, {}) == []


def test_a_quotation_in_an_edit_leaves_the_search_index(story, command):
    story.hears("member-1", SENTENCE, addressed=False)
    story.hears("member-2", "I wonder", addressed=False, ref="1")
    story.hears("member-2", f"I wonder if {SENTENCE}", addressed=False, ref="1", kind="edit")
    story.catches_up()
    assert len(story.finds("landlord")) == 2
    command("purge", "--person", "member-1", "--yes", "--data", story.data)
    assert (traces(story, {}), len(story.finds("wonder"))) == ([], 1)


def test_terms_leave_an_index_of_many_segments_even_for_a_message_that_was_deleted(story, command, monkeypatch):
    monkeypatch.setattr(index, "_MERGED_PAGES", 1)
    chance = random.Random(1)
    for number in range(30):
        story.hears("member-1", f"{MARKER} {number}", addressed=False, ref=str(number))
        story.hears("member-2", " ".join(f"w{chance.getrandbits(60):x}" for _ in range(200)), addressed=False)
        story.catches_up()
    story.hears("chat", "deleted", addressed=False, drop="deleted", ref="1")
    command("purge", "--person", "member-1", "--yes", "--data", story.data)
    assert (in_bytes(story, MARKER[1:]), story.finds(MARKER)) == ([], [])
    assert story.finds(story.rows(s.Trigger)[1].text.split()[0].removesuffix("s"))
    story.connection.exec_driver_sql("INSERT INTO passage_terms (passage_terms) VALUES ('integrity-check')")


def many_words(story, count):
    rows = {"source": "api", "kind": "message", "space": "team", "thread_id": 1, "role": "member", "addressed": False}
    rows |= {"sender": "member-1", "state": "ignored", "created_at": story.now}
    texts = (f"{MARKER} {filling.words(random.Random(number), 15)}" for number in range(count))
    story.write(lambda tx: tx.execute(sa.insert(s.Trigger), [rows | {"text": text} for text in texts]))


def killed_midway(story, env):
    arguments = [NIGHTDESK, "purge", "--person", "member-1", "--yes", "--data", story.data]
    process = launch.start(arguments, env=environment(watchdog__lease_seconds=3) | env, stdin=subprocess.DEVNULL)
    try:
        while not any(record.done for record in story.rows(s.Purge)):  # `eventually` would look too seldom
            assert process.poll() is None
            time.sleep(0.02)
    finally:
        process.kill()
        process.wait()
    assert [record.stage for record in story.rows(s.Purge)] == ["rows"]
    assert story.holding(MARKER)


@pytest.mark.long
@pytest.mark.parametrize("started", ["before", "afterwards"])
def test_the_service_finishes_a_purge_that_was_killed(story, env, own_model, sandbox_kind, started):
    story.hears("member-1", f"Use {CODE}", "talk", addressed=False)
    story.routes()
    many_words(story, 2000)
    own_model.script = team(lambda request: done(CODE if CODE in str(request.body) else "Nothing"))
    settings = on_model(own_model) | {"sandbox__kind": sandbox_kind, "watchdog__lease_seconds": 6}
    desk = Service(story.data, env=env, **settings)
    if started == "afterwards":
        killed_midway(story, env)
    with desk:
        desk.name = "member-2"
        if started == "before":
            killed_midway(story, env)
        asked = 0
        while "The purge is finished" not in desk.log:
            desk.say("What was said?", "talk")
            desk.hears("talk", asked := asked + 1)
            assert asked < 300, "the purge is not finished"
            time.sleep(0.5)
        desk.quiet()
        own_model.requests.clear()
        desk.say("And now?", "talk")
        desk.hears("talk", asked + 1)
        assert not [word for word in WORDS if word in str([request.body for request in own_model.requests])]
        assert not desk.get("/v1/search", q=MARKER)["items"]
        assert (story.holding(MARKER) | story.holding(CODE), story.rows(s.Purge)) == (set(), [])


def scattered_in_a_large_file(story):
    """Rows that grow are moved between pages, and SQLite leaves old copies there in spite of `secure_delete`."""
    story.hears("member-2", "Hello", addressed=False, files=[Attachment("large", bytes(9 * 2**20))])
    many_words(story, 1200)

    def grow(tx):
        tx.execute(sa.update(s.Trigger).where(s.Trigger.id % 4 > 0).values(sender="member-2", text="plain " * 30))
        for number in random.Random(1).sample(range(1, 1200), 1000):
            tx.execute(sa.update(s.Trigger).where(s.Trigger.id == number).values(reason="x" * (number % 90)))

    story.write(grow)


@pytest.mark.long
def test_no_scrap_is_left_in_a_large_file_beside_a_running_service(story, command):
    scattered_in_a_large_file(story)
    with Service(story.data, sandbox__kind="host"):
        command("purge", "--person", "member-1", "--yes", "--data", story.data)
        assert not story.holding(MARKER)
        assert (in_bytes(story, MARKER), story.rows(s.Purge)) == ([], [])


@pytest.mark.long
def test_the_service_clears_the_file_of_a_purge_that_died_just_before_that(story, command, monkeypatch):
    story.hears("member-1", MARKER, addressed=False)
    monkeypatch.setattr(purge, "_clear_file", lambda *arguments, **flags: None)
    with Service(story.data, sandbox__kind="host", watchdog__lease_seconds=3) as desk:
        command("purge", "--person", "member-1", "--yes", "--data", story.data, env=SHORT_LEASE)
        eventually(lambda: "The purge is finished" in desk.log)
        assert (story.rows(s.Purge), in_bytes(story, MARKER)) == ([], [])


def test_a_reader_that_holds_the_log_does_not_have_the_file_rewritten_again(story, command, monkeypatch):
    story.hears("member-1", MARKER, addressed=False)
    monkeypatch.setattr(scraps, "_READER_SECONDS", 0)
    with closing(sqlite3.connect(story.data / "nightdesk.db")) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM triggers")
        assert "still reading" in command("purge", "--person", "member-1", "--yes", "--data", story.data, refused=True)
    monkeypatch.delattr(scraps, "rewrite")
    command("purge", "--resume", "--data", story.data)
    assert (story.rows(s.Purge), in_bytes(story, MARKER)) == ([], [])


@pytest.mark.long
def test_a_rewrite_that_is_put_off_is_done_at_the_next_start_or_when_asked(story, command):
    for person in ("member-1", "member-2", "member-3"):
        story.hears(person, MARKER, addressed=False)
    later = "--rewrite-later", "--yes", "--data", story.data
    with Service(story.data, sandbox__kind="host"):
        assert "next start" in command("purge", "--person", "member-1", *later)
        assert "next start" not in command("purge", "--resume", "--data", story.data)
        assert not story.rows(s.Purge)
        for person in ("member-2", "member-3"):
            command("purge", "--person", person, *later)
        assert [(record.stage, record.terms) for record in story.rows(s.Purge)] == [("later", {})] * 2
        assert story.write(purges._seconds_left) is None
    with Service(story.data, sandbox__kind="host"):
        assert (story.rows(s.Purge), in_bytes(story, MARKER)) == ([], [])
