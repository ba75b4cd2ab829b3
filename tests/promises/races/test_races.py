"""Each race ends well in both orders, and ends badly in at least one once its remedy is removed."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from unittest import mock

import pytest
import sqlalchemy as sa

from nightdesk.router.intake import pipeline
from nightdesk.router.search import index
from nightdesk.shared.db import migrate
from nightdesk.shared.db.database import create_engine
from nightdesk.shared.db.driver import locks
from nightdesk.shared.db.family import Family
from nightdesk.shared.db.schema import Change, Message, Passage, Session, Step, Tally, Trigger, Usage
from nightdesk.shared.db.tx import Tx
from nightdesk.shared.turns import owners
from tests.promises.races.cases import BASH, CASES
from tests.promises.races.harness import World
from tests.promises.test_state_machine import COMMANDS, ROUTER_ACTS, WORKER_CALLS
from tests.support.service import eventually


def leave_to_orm_in_any_case(tx, *, changing=False, real=Tx._leave_to_orm):
    family, tx.family = tx.family, None
    real(tx, changing=changing)
    tx.family = family


def owning_every_tally(family, row, real=Family.owns):
    return isinstance(row, Tally) or real(family, row)


WITHOUT = {
    "gate": [(locks, "_GATE", locks._NOW)],
    "gate and key": [(locks, "_GATE", locks._NOW), (pipeline, "known", lambda *_: None)],
    "family": [(locks, "_FAMILY", locks._NOW)],
    "last": [(locks, "LAST", locks._NOW)],
    "widening": [
        *((Family, check, lambda *_: None) for check in ("check_query", "check_statement", "check_write")),
        (Tx, "_leave_to_orm", leave_to_orm_in_any_case),
    ],
    "additions": [(Family, "owns", owning_every_tally)],
    "bounds": [(Family, "room", property(lambda _: {}, lambda *_: None))],
}


def removed(remedy):
    patches = ExitStack()
    for each in WITHOUT.get(remedy, []):
        patches.enter_context(mock.patch.object(*each, create=each[1] == "room"))  # which only instances have
    return patches


def prepared(database, case, order):
    """Set the scene, and return a function that runs the race and checks its outcome."""
    story = case(world := World(database).begin())
    writes = next(story)

    def play(without=None):
        world.first = writes[::order][0]
        try:
            with removed(without):
                results = world.race(*writes[::order])[::order]
            with suppress(StopIteration):
                story.send(results)
        finally:
            story.close()

    return play


@pytest.mark.filterwarnings("ignore:DELETE statement on table")
@pytest.mark.parametrize("name", CASES)
def test_a_race_ends_well_only_with_its_remedy(database, name):
    (case, remedy), failures = CASES[name], 0
    for order in (1, -1):
        prepared(database, case, order)()
    for order in (1, -1):
        play = prepared(database, case, order)
        try:
            play(without=remedy)
        except (AssertionError, ValueError, sa.exc.IntegrityError):  # the second is for a row that is there twice
            failures += 1
            break
    assert failures, f"it ends well even without the {remedy}"


def overtaken(database, threads, look):
    """Hold one family's commit, let another's try to pass it, and `look` at the store meanwhile and afterwards."""
    world = World(database).begin()
    slow, quick = (world.reply(world.task(thread), BASH) for thread in "ab")
    with world.commits_held("steps", "NEW.owner_id = 's1'"):
        running = [threads.submit(world.run, slow, database.stores[1])]
        eventually(database.is_waiting)
        running.append(threads.submit(world.run, quick, database.stores[2]))
        eventually(lambda: running[1].done() or database.is_waiting(2))
        running.append(threads.submit(look, world))
        eventually(lambda: running[2].done() or database.is_waiting(3 - running[1].done()))
    for each in running:
        each.result()
    look(world)
    return world


@pytest.mark.parametrize("without", [None, "last"])
def test_a_follower_of_the_feed_misses_no_change_that_commits_late(database, without):
    seen = [0]

    def follow(world):
        seen.extend(change.id for change in asyncio.run(world.store.read(lambda tx: tx.rows(Change, after=seen[-1]))))

    with ThreadPoolExecutor(3) as threads, removed(without), mock.patch.object(Family, "addition", _no_tally):
        world = overtaken(database, threads, follow)
    assert (seen[1:] == [change.id for change in world.rows(Change)]) is (without is None)


def _no_tally(family, tally, dialect):
    """The day's tally is a row that all commits queue for too, which would hide the loss of the last lock."""
    return locks.compiled(locks._NOW, dialect).given({})


@pytest.mark.parametrize("without", [None, "gate"])
def test_the_index_misses_no_step_that_commits_late(database, without):
    """Steps take their ids at the start of a write, so a later id can be committed first."""
    world = World(database).begin()
    slow, quick = (world.reply(world.task(thread), ("bash", {"command": f"echo {thread * 5}"})) for thread in "ab")
    worked, go_on = threading.Event(), threading.Event()
    with ThreadPoolExecutor(2) as threads, removed(without):
        held = threads.submit(world.run, slow, database.stores[1], lambda: (worked.set(), go_on.wait(60)))
        assert worked.wait(60)
        world.run(quick, database.stores[2])  # which shows too that it need not wait
        indexing = threads.submit(asyncio.run, index.catch_up(world.store, 600))
        eventually(lambda: indexing.done() or database.is_waiting())
        go_on.set()
        held.result(), indexing.result()
    asyncio.run(index.catch_up(world.store, 600))
    found = " ".join(passage.text for passage in world.rows(Passage))
    assert ("aaaaa" in found, "bbbbb" in found) == (without is None, True)


@pytest.mark.parametrize("without", [None, "gate"])
def test_a_purge_a_restore_or_a_migration_waits_for_a_step_under_way(database, without):
    world, worked, go_on = World(database).begin(), threading.Event(), threading.Event()
    step = world.reply(world.task(), BASH)

    def upkeep():
        with create_engine(database.url, 600).connect() as connection:
            migrate.begin_long(connection, write=True)
            return connection.scalar(sa.select(sa.func.count()).where(Step.owner_id == "s1"))

    with ThreadPoolExecutor(2) as threads, removed(without):
        threads.submit(world.run, step, database.stores[1], lambda: (worked.set(), go_on.wait(60)))
        assert worked.wait(60)
        counting = threads.submit(upkeep)
        eventually(lambda: counting.done() or database.is_waiting())
        go_on.set()
    assert counting.result() == (0 if without else 2)


def act(world, chance):
    """Take one of the state machine's actions."""
    routers, workers = world.asked("router"), world.asked("s")
    if workers and chance.random() < 0.6:
        names = chance.choices([*WORKER_CALLS, *["bash", "start"] * 6], k=chance.randint(0, 2))
        world.work(chance.choice(workers), names, chance.choice(["", "x"]))
    elif routers:
        world.decide(routers[-1], chance.choice(ROUTER_ACTS))
    elif (dice := chance.random()) < 0.3:
        text = chance.choice(["hi"] * 20 + [command for command in COMMANDS if command != "/halt"])
        world.someone_speaks(chance.choice("abcdef"), chance.random() < 0.8, text)
    elif dice < 0.65:
        world.jobs_end(3)
    else:
        world.time_passes(chance.choice([0, 0, 1, 6]))


@pytest.mark.parametrize("seed", [1, 2])
def test_the_promises_hold_while_three_stores_act_at_once(database, seed):
    worlds = [World(database).begin(), World(database, 1), World(database, 2)]
    chances, first = [random.Random(f"{seed} {number}") for number in range(3)], worlds[0]
    followed = [0]

    def play(world, chance):
        for _ in range(10):
            act(world, chance)  # a deadlock would raise here
            if world is first:
                followed.extend(
                    c.id for c in asyncio.run(world.store.read(lambda tx: tx.rows(Change, after=followed[-1])))
                )

    with ThreadPoolExecutor(3) as threads:
        for _ in range(10):
            list(threads.map(play, worlds, chances))
            first.no_session_sleeps_through_the_end_of_what_it_awaits()
            first.no_work_is_stranded()
            first.steps_are_only_added()
    first.settle()
    first.every_request_ended_visibly()

    changes, usage = first.rows(Change), first.rows(Usage)
    assert followed[1:] == [change.id for change in changes if change.id <= followed[-1]]
    for table in (Trigger, Message, Session, Step):
        assert {row.id for row in first.rows(table)} == {c.row_id for c in changes if c.kind == table.policy.feed}
    for tally in first.rows(Tally):
        scopes = [(u, ["", f"person:{u.person}"] if tally.day == u.day else [f"session:{u.session_id}"]) for u in usage]
        assert tally.tokens == sum(each.tokens for each, among in scopes if tally.scope in among)
    assert len(first.rows(Session)) > 3
    for session in first.rows(Session):
        shown = first.rows(Step, Step.owner_id == owners.SESSION.name(session), Step.position.is_not(None))
        assert [step.position for step in shown] == list(range(len(shown)))
