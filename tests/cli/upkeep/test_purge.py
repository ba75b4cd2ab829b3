"""Purging: their words are nowhere afterwards, and everything else goes on."""

import base64
import gc
import re
import time

import pytest
import sqlalchemy as sa

from nightdesk.cli.upkeep.purging import find
from nightdesk.cli.upkeep.purging.marks import Marks
from nightdesk.cli.upkeep.purging.notes import Notes
from nightdesk.cli.upkeep.purging.quotes import Quotes
from nightdesk.cli.upkeep.purging.scope import Scope, Terms
from nightdesk.router.intake.incoming import Attachment
from nightdesk.router.web.api import events
from nightdesk.shared.db import operations
from nightdesk.shared.db.schema import Base, Memory, Message, Owner, Session, Step, Summary, Trigger
from nightdesk.shared.db.schema.policy import Keep
from nightdesk.shared.domain.history import steps, stream, summaries
from nightdesk.shared.domain.team import memories
from nightdesk.shared.domain.work import jobs
from nightdesk.shared.model.context import Reader, project
from nightdesk.shared.model.tiers import Block
from nightdesk.shared.turns import owners
from tests.cli.command import on_terminal
from tests.support.paths import ROOT

MARKER = "quokka"  # an ordinary word, which only its origin can give away
CODE = "xk7-41b9-zz"
SENTENCE = "my landlord lives above the old bakery"
SHORT_LEASE = {"NIGHTDESK_WATCHDOG__LEASE_SECONDS": "1"}  # a purge waits for half of one after it has ended a turn


def summarise(story, owner, text):
    def both(tx):
        summaries.save(tx, row := tx.get_one(Owner, owner), Block(0, 10), text)
        window = {"start": 0, "clip": None, "omits": True, "summaries": text}
        row.rebuild_id = steps.append(tx, row, "rebuild", "nightdesk", "Rebuilt.", **window).id

    story.write(both)


def remember(story, text, source, person):
    story.write(lambda tx: memories.add(tx, "team", "fact", text, source=source, person=person))


def prompt_of(request):
    return str(project(request.history, request.events, Reader("m"), 10_000).messages)


def in_bytes(story, text):
    return [path.name for path in story.data.glob("nightdesk.db*") if text.encode() in path.read_bytes().lower()]


def test_every_table_is_purged_unless_its_policy_keeps_it():
    files = [*(ROOT / "cli/upkeep/purging").glob("*.py"), ROOT / "shared/domain/calls/withholding.py"]  # for vectors
    code = "".join(path.read_text() for path in files)
    tables = [mapper.class_ for mapper in Base.registry.mappers if not isinstance(mapper.class_.policy.purge, Keep)]
    missed = [table.__name__ for table in tables if not re.search(rf"\((s\.)?{table.__name__}[,)]", code)]
    assert not missed, "choose their rows in cli/upkeep/purging/find.py, or give their policy `Keep` and a reason"


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_a_deleted_message_stays_stored_until_it_is_purged(story, command, postgres, kind):
    env = {"NIGHTDESK_DATABASE_URL": postgres.new_database()} if kind == "postgresql" else {}
    if env:
        story.move_to(*env.values())
        story.machine_connects("journal")
    story.hears("member-1", "a file", addressed=False, drop="history", unfetched={"name": MARKER})
    story.hears("member-1", f"Use {CODE}", addressed=False, ref="1")
    story.hears("member-1", f"Use {CODE} today", addressed=False, ref="1", kind="edit")
    story.routes()
    session = story.starts("member-2", "Log in", "main")
    story.works(session, ("start", {"command": "true", "note": CODE}))
    story.catches_up()
    story.hears("chat", "deleted", addressed=False, drop="deleted", ref="1")
    assert story.holding(CODE) == {"triggers", "formers"}
    command("purge", "--data", story.data, "--person", "member-1", "--yes", env=env)
    assert not story.holding(CODE) | story.holding(MARKER)


def spread_their_words(story):
    """Returns their private and running sessions, a job of that, another's session, and a turn that is under way."""
    (story.data / "nightdesk.toml").write_text('[people]\nmember-1 = ["slack:U1"]\n')

    # Their own work: done, private, and still running.
    note = Attachment(f"{MARKER}.txt", MARKER.encode())
    done = story.starts("member-1", f"Feed the {MARKER}", f"about-{MARKER}", key=f"key-{MARKER}", files=[note])
    story.works(done, ("schedule", {"text": f"Feed the {MARKER}", "cron": "0 9 * * *"}))
    story.finishes(done, f"The {MARKER} is fed")
    private = story.starts("member-1", f"My {MARKER}", "dm", "private:member-1")
    story.works(private, ("share", {"thread": "news", "text": f"A {MARKER}!"}))
    running = story.starts("member-1", f"Watch the {MARKER}", "watch")
    story.works(running, ("start", {"command": f"watch {MARKER}"}))
    (watch,) = story.open_jobs(running)
    story.hears("member-2", "Tell me too", "watch")
    story.works(running, ("bash", {"command": "look"}))
    story.job_ends(story.open_jobs(running)[-1], "")
    story.works(running, ("report", {"text": f"Still a {MARKER}"}))
    story.routes(("reply", {"thread": "watch"}))
    remember(story, f"They keep a {MARKER}", "t1", "member-1")

    # Their words in someone else's: as background, forwarded, quoted by a model, and printed by a command.
    story.hears("slack:U1", f"A {MARKER} aside: {SENTENCE}, {CODE}", "shared", addressed=False)
    story.routes()
    other = story.starts("member-2", "Tidy the changelog", "shared")
    story.works(other, ("bash", {"command": "cat notes"}))
    story.job_ends(story.open_jobs(other)[0], f"line one\n{CODE}\n", files={"a": base64.b64encode(CODE.encode())})
    story.works(other, ("report", {"text": f"I hear that {SENTENCE.upper()}. Go on?", "wait": True}))
    story.routes(("reply", {"thread": "shared"}))
    story.hears("member-1", f"Mind the {MARKER}", "shared")
    story.works(other, *[("bash", {"command": f"rm -r {place}/{CODE}"}) for place in ("build", "dist", "docs")])
    remember(story, "The changelog is in docs", other, "member-2")
    story.write(stream.append, "thought", "idle", f"So {SENTENCE}")
    for owner in ("router:team", other):
        summarise(story, owner, f"Talk of a {MARKER}")
    story.hears("member-1", f"Another {MARKER}", "late")
    overtaken, _ = story.next_request("router:team")
    story.catches_up()
    return private, running, watch, other, overtaken


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_a_person(story, command, postgres, kind):
    env = {"NIGHTDESK_DATABASE_URL": postgres.new_database()} if kind == "postgresql" else {}
    if env:
        story.move_to(*env.values())
        story.machine_connects("journal")
    private, running, watch, other, overtaken = spread_their_words(story)
    before = story.dump()
    assert len(story.holding(MARKER)) == 14, story.holding(MARKER)
    purge = "purge", "--person", "member-1", "--data", story.data
    assert "Pass --yes" in command(*purge, env=env, refused=True)
    planned = command(*purge, "--dry-run", env=env)
    assert f"which a purge stops: {private}, {running}." in planned
    assert story.dump() == before
    assert planned.removeprefix("Would erase") in command(*purge, "--yes", env=env)

    story.job_ends(watch, f"The {MARKER} moved")
    story.catches_up()
    for text in (MARKER, CODE, "landlord"):
        assert (story.holding(text), env or in_bytes(story, text)) == (set(), env or [])
    assert not story.finds(MARKER)
    assert story.finds("changelog")
    assert "Nothing matches" in command(*purge, "--dry-run", env=env)

    assert story.dump()["tallies"] == before["tallies"]
    assert story.hears("member-1", "Feed it again", "elsewhere", key=f"key-{MARKER}")[1]
    assert [memory.text for memory in story.rows(Memory)] == ["", "The changelog is in docs"]
    assert f"{running} was stopped by an operator's purge" in story.rows(Message)[-1].text
    assert [job.operation.type for job in story.open_jobs(running)] == ["release", "remove"]
    assert [job.stopping for job in story.open_jobs(other)] == [True, True]
    assert len(story.write(events._after, 0)[1]) > 20
    story.in_turn(overtaken, lambda tx, owner: pytest.fail("a turn that had read their words went on"))

    story.now = time.time() + 1
    ask = story.works(other, ("finish", {"outcome": "done", "text": "Tidied"}))
    assert all(kept in prompt_of(ask) for kept in ("Tidy the changelog", "line one", "I hear that [purged]", "Not run"))
    assert not [job for job in story.open_jobs(other) if job.operation.type == "command" and not job.stopping]
    assert "Tidy the changelog" in prompt_of(story.routes(("reply", {"thread": "shared"})))
    assert story.rows(Message)[-1].text == "Tidied"
    story.finishes(story.starts("member-1", "Hello again", "dm", "private:member-1"), "Hello", "private:member-1")


def test_by_age(story, command):
    story.now = time.time() - 100 * 86400
    old = story.starts("member-1", f"Feed the {MARKER}", "old", key="once")
    story.finishes(old, f"The {MARKER} is fed")
    remember(story, f"A {MARKER} eats leaves", old, "member-1")
    remember(story, "Written by hand", "operator", "operator")
    waiting = story.starts("member-2", "Plan the offsite", "long")
    story.works(waiting, ("report", {"text": "Where?", "wait": True}))
    story.routes(("reply", {"thread": "long"}))
    story.delivers()
    story.catches_up()
    story.now = time.time() - 600
    summarise(story, "router:team", f"Talk of a {MARKER}")
    story.finishes(story.starts("member-1", "Water the ferns", "new"), "Watered")
    story.catches_up()
    own = [(step.content, step.data) for step in story.rows(Step, Step.owner_id == waiting)]

    assert "Nothing matches" in command("purge", "--older-than", "15w", "--yes", "--data", story.data)
    command("purge", "--older-than", "90d", "--yes", "--data", story.data)
    assert not story.rows(Step, Step.owner_id == old)
    assert not story.write(lambda tx: tx.count(Summary))
    assert [memory.text for memory in story.rows(Memory)] == ["", "Written by hand"]
    assert [(step.content, step.data) for step in story.rows(Step, Step.owner_id == waiting)] == own
    texts = [trigger.text for trigger in story.rows(Trigger)]
    assert texts == ["[purged]", "[purged]", "Plan the offsite", "Where?", "Water the ferns", "Watered"]
    # Later sessions were given the memory, and each is kept whole until it is old.
    assert story.holding(MARKER) == {"inbox", "steps"}
    assert not story.rows(Step, Step.owner_id == "router:team", Step.content.contains(MARKER))
    assert story.hears("member-1", "Feed it", "old", key="once")[1]

    story.now = time.time() + 1
    story.hears("member-2", "By the sea", "long")
    story.finishes(waiting, "Booked")
    story.jobs_end(99)
    story.write(lambda tx: tx.execute(sa.update(Session).values(ended_at=0)))
    command("purge", "--older-than", "0h", "--yes", "--data", story.data)
    assert (story.holding(MARKER), in_bytes(story, MARKER), story.finds("offsite")) == (set(), [], [])


def test_it_asks_first_at_a_terminal(story):
    story.hears("member-1", MARKER)
    with on_terminal("purge", "--person", "member-1", "--data", story.data) as terminal:
        terminal.shows("Erase these for good?")
        terminal.type("\n")
        assert terminal.process.wait(60) == 1
    assert story.holding(MARKER) == {"triggers"}


def test_named_text_goes_wherever_it_stands(story, command):
    story.starts("member-2", "Ask about the Blue\nHouse, please", "main")
    command("purge", "--person", "member-1", "--text", "blue house", "--yes", "--data", story.data)
    assert story.rows(Trigger)[0].text == "Ask about the [purged], please"
    assert not story.holding("house")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "either"),
        (("--person", "member-1", "--older-than", "9d"), "either"),
        (("--older-than", "90"), "such as 90d"),
        (("--person", "member-1", "--text", "a"), "at least 4"),
        (("--person", "member-1"), "no store"),
        (("--resume", "--older-than", "9d"), "goes with none"),
    ],
)
def test_bad_orders(command, tmp_path, flags, cause):
    assert cause in command("purge", *flags, "--yes", "--data", tmp_path, refused=True)


def test_what_was_said_before_they_said_it_is_not_theirs():
    quotes = Quotes()
    quotes.learn("Please run the tests on python3.11 by 2026-01-05, and call 5550100123", when=10)
    assert quotes.remove("Using python3.11", 5) == "Using python3.11"
    assert quotes.remove("Run the tests, python3.11, 5550100123", 20) == "Run the tests, python3.11, [purged]"
    assert quotes.remove("Due 2026-01-05", 20) == "Due 2026-01-05"
    assert (
        quotes.remove('{"text": "She said\\nplease run the tests on it"}', 20) == '{"text": "She said\\n[purged] it"}'
    )


def test_a_quotation_is_found_in_a_script_with_no_spaces():
    quotes, said = Quotes(), "私の大家さんは駅前の古いパン屋の二階に住んでいます"
    quotes.learn(said, when=10)
    assert quotes.remove(f"彼によると{said}とのことです", 20) == "彼によると[purged]とのことです"
    assert quotes.remove("駅前の古いパン屋は閉店しました", 20) == "駅前の古いパン屋は閉店しました"


@pytest.mark.parametrize("kind", ["recall", "mind_branch"])
def test_a_service_job_that_has_read_their_words_begins_again(story, command, kind):
    story.hears("member-1", MARKER, "talk", addressed=False)
    session = Session.number_of(story.starts("member-2", "Look around", "main"))
    service_job = story.write(
        lambda tx: jobs.create_service_job(tx, tx.get_one(Session, session), operations.load({"type": kind}))
    ).ref
    story.now = time.time()
    lease = owners.Lease(service_job, story.write(owners.claim, service_job, "test", 600).generation)
    command("purge", "--person", "member-1", "--yes", "--data", story.data, env=SHORT_LEASE)
    with pytest.raises(owners.LeaseLostError):
        story.write(owners.check, lease)
    story.now = time.time() + 1
    assert story.write(owners.claim, service_job, "test", 15)


def test_a_purged_session_that_is_reopened_can_fork(story, command):
    session = story.starts("member-1", f"Feed the {MARKER}", "main")
    story.finishes(session, "Fed")
    command("purge", "--person", "member-1", "--yes", "--data", story.data)
    story.now = time.time() + 1
    trigger, _ = story.hears("member-2", "Go on", "main")
    story.routes(("steer", {"session": session, "text": "Water the ferns", "triggers": [trigger.ref]}))
    story.works(session, ("fork", {"brief": "Find the can"}))
    assert "Find the can" in prompt_of(story.next_request(story.rows(Session)[-1].ref)[1])


def test_steps_that_lose_a_quotation_are_not_all_held_in_memory(story):
    story.hears("member-1", CODE)
    story.write(lambda tx: [steps.append(tx, owners.ROUTER.of(tx, "team"), "result", "bash", CODE) for _ in range(50)])

    def look(tx):
        find.run(scope := Scope(Terms(["member-1"], [], 0), Notes(), lambda: tx, lambda at: None), Marks.of(tx))
        gc.collect()
        return len(scope.notes.edited), sum(isinstance(row, Step) for row in tx)

    assert story.write(look) == (50, 0)


def test_a_trigger_that_was_only_a_quotation_is_still_found_when_its_own_sender_is_purged(story, command):
    story.hears("member-1", SENTENCE, addressed=False)
    story.hears("member-2", SENTENCE, addressed=False)
    command("purge", "--person", "member-1", "--yes", "--data", story.data)
    assert [(row.sender, row.text) for row in story.rows(Trigger)][1] == ("member-2", "[purged]")
    assert "1  triggers" in command("purge", "--person", "member-2", "--dry-run", "--data", story.data)
