"""Retention: old bookkeeping goes, and nothing that is said or still needed."""

import asyncio
import time

import pytest
import sqlalchemy as sa
from alembic import command as alembic

from nightdesk.cli.client.http import Client
from nightdesk.cli.setup.checks import notes
from nightdesk.daemon.protocol.frames import Hello
from nightdesk.router.machines import strays
from nightdesk.shared.base.broker import LocalBroker
from nightdesk.shared.db import migrate, operations
from nightdesk.shared.db import schema as s
from nightdesk.shared.db.database import Store, create_engine
from nightdesk.shared.domain.history import retention
from nightdesk.shared.domain.work import jobs, sessions
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners
from nightdesk.watchdog.sweep import old_jobs, old_rows
from tests.cli.upkeep.conftest import command, story  # noqa: F401
from tests.support.service import Service, eventually

DAY = 86400
SAID = ("triggers", "messages", "steps", "sessions", "threads", "memories", "files", "approvals")


@pytest.fixture(params=["sqlite", "postgresql"])
def past(request, story, monkeypatch):  # noqa: F811
    """A story that is 100 days ago, and is swept in batches of three."""
    if request.param == "postgresql":
        story.move_to(request.getfixturevalue("postgres").new_database())
        story.machine_connects("journal")
    story.now = time.time() - 100 * DAY
    for module in (old_rows, old_jobs):
        monkeypatch.setattr(module, "_AT_ONCE", 3)
    monkeypatch.setattr(old_rows, "_PAUSE_SECONDS", 0)
    return story


def sweep(story, **settings):  # noqa: F811
    """Returns the number of its writes."""
    engine, commits = create_engine(story.engine.url.render_as_string(False), 15), []
    sa.event.listen(engine, "commit", commits.append)
    store = Store(engine, LocalBroker())
    try:
        asyncio.run(old_rows.sweep(store, Settings.model_validate({"retention": settings})))
    finally:
        store.close()
    return len(commits)


def work(story, thread, commands=2):  # noqa: F811
    session = story.starts("member-1", "Look around", thread)
    for _ in range(commands):
        story.write(lambda tx: owners.park(tx, tx.get_one(s.Owner, session), tx.now))  # a lease lasts only 3 steps
        story.turns.clear()
        story.works(session, ("start", {"command": "ls"}))
        story.job_ends(story.open_jobs(session)[-1], "a b")
    story.hears("member-1", "And the rest", thread)
    story.finishes(session, "Looked")
    story.jobs_end(99)
    story.now += DAY
    story.write(old_rows._mark_feed)
    return story.write(lambda tx: tx.find(s.Session, session))


def add_job(story, session, operation, **columns):  # noqa: F811
    def add(tx):
        own = tx.get_one(s.Session, session.id)
        job = (jobs.create_service_job if columns.pop("by_service", False) else jobs.add)(tx, own, operation)
        for name, value in ({"state": "exited", "exit_code": 0} | columns).items():
            setattr(job, name, value)
        if job.by_service:
            owners.park(tx, owners.of_service_job(tx, job))
        return job.id

    return story.write(add)


def remove_workspace(story, session):  # noqa: F811
    saved = add_job(story, session, operations.Diff())
    change = sa.update(s.Session).filter_by(id=session.id).values(workspace="removed", saved_job_id=saved)
    story.write(lambda tx: tx.execute(change))
    add_job(story, session, operations.Operation(type="remove", jobs=[]))
    return saved


def job_ids(story, session):  # noqa: F811
    return [job.id for job in story.rows(s.Job, s.Job.session_id == session.id)]


def spending(story):  # noqa: F811
    keys = s.Usage.day, s.Usage.space, s.Usage.role, s.Usage.person, s.Usage.session_id, s.Usage.priced
    sums = map(sa.func.sum, (s.Usage.calls, s.Usage.tokens, s.Usage.cached_tokens, s.Usage.usd))
    return story.write(lambda tx: {tuple(row) for row in tx.execute(sa.select(*keys, *sums).group_by(*keys))})


def test_old_bookkeeping_goes_and_the_rest_stays(past):
    removed, present, lately = work(past, "a", commands=8), work(past, "b"), work(past, "c")
    checkout = add_job(past, removed, operations.Checkout(source="g", repository="r", ref=None), by_service=True)
    cloned = add_job(past, removed, operations.Command(command="clone", checks_out="r"), step_of=checkout)
    page = add_job(past, removed, operations.Page(url="http://example.com", offset=0), by_service=True)
    add_job(past, removed, operations.Command(command="a step"), step_of=page)
    unanswered = add_job(past, removed, operations.Operation(type="release"))
    saved = remove_workspace(past, removed)
    past.write(lambda tx: tx.execute(sa.update(s.Usage).values(usd=0.25, cached_tokens=7, priced=s.Usage.id > 4)))
    past.now = time.time() - 10 * DAY
    remove_workspace(past, lately)
    first_new = past.rows(s.Change)[-1].id + 1
    work(past, "d")
    past.write(lambda tx: tx.execute(sa.update(s.Job).filter_by(id=unanswered).values(state="open")))
    before, spent, calls = past.dump(), spending(past), len(past.rows(s.Usage))
    kept = {each.id: job_ids(past, each) for each in (present, lately)}
    asked = [item.id for item in past.rows(s.InboxItem, s.InboxItem.kind != "job")]

    sweep(past)
    after = past.dump()
    assert [name for name in SAID if after[name] != before[name]] == []
    assert job_ids(past, removed) == [checkout, cloned, unanswered, saved]
    assert {each.id: job_ids(past, each) for each in (present, lately)} == kept
    assert past.write(lambda tx: [bool(tx.get(s.Owner, f"j{job}")) for job in (checkout, page)]) == [True, False]
    assert past.rows(s.Change)[0].id == first_new
    assert [item.id for item in past.rows(s.InboxItem, s.InboxItem.kind != "job")] == asked
    results = [(item.session_id, item.unread) for item in past.rows(s.InboxItem, s.InboxItem.kind == "job")]
    assert results == [(1, True), (2, True), (3, True), (4, False), (4, True)]  # each finished before reading its last
    assert spending(past) == spent
    old = past.rows(s.Usage, s.Usage.day == min(row[0] for row in spent))
    assert len(old) == len({old_rows._likeness(row) for row in old}) < calls / 2
    days = past.write(lambda tx: set(tx.scalars(sa.select(s.Tally.day))))
    assert "" in days
    assert min(days - {""}) > old[0].day
    assert (sweep(past), past.dump()) == (0, after)

    sweep(past, jobs_days=5)
    assert len(job_ids(past, lately)) == 1


def test_a_thinkers_runs_go_and_are_not_then_taken_for_strays(past):
    def start(tx):
        machine = tx.get(s.Machine, "local")
        session = sessions.create(tx, "thinkers", "thinker:a", "", speculative=True, state="stopped", machine=machine)
        tx.add(s.Thinker(name="a", cursor=0, session=session))
        return session

    def run(tx):
        job = jobs.create(tx, tx.get_one(s.Session, session.id), operations.Command(command="step"))
        tx.add(s.ThinkerLog(space="team", thinker="a", text="step", job=job, created_at=tx.now))
        job.state = "exited"
        return job.wire_id

    session = past.write(start)
    ran = [past.write(run) for _ in range(5)]
    past.now = time.time()
    ran.append(past.write(run))
    sweep(past)
    assert ([job.wire_id for job in past.rows(s.Job)], len(past.rows(s.ThinkerLog))) == (ran[-1:], 1)
    hello = Hello(1, "local", "journal", "Linux", "bubblewrap", sessions={session.wire_id: [*ran, "j99-later"]})
    assert past.write(strays.find, "local", hello).jobs == ["j99-later"]


def test_nothing_goes_while_it_is_off_or_a_purge_is_under_way(past):
    remove_workspace(past, work(past, "a"))
    sweep(past, enabled=False)
    before = past.dump()
    assert len(past.rows(s.Job)) > 3
    past.write(lambda tx: tx.add(s.Purge(terms={}, stage="rows", holder="", lease_until=0)))
    sweep(past)
    assert past.dump() | {"purges": []} == before


@pytest.mark.parametrize("restored", [False, True])
def test_an_upgraded_store_keeps_all_until_its_operator_says(story, command, tmp_path, restored):  # noqa: F811
    (data := tmp_path / "old").mkdir()
    with (engine := create_engine(data / "nightdesk.db", 15)).connect() as connection:
        migrate.begin_long(connection, write=True)
        alembic.upgrade(migrate.alembic_config(connection), "2")
        connection.exec_driver_sql("INSERT INTO heartbeats VALUES ('worker', 1)")
        connection.exec_driver_sql("INSERT INTO tallies VALUES ('2001-01-01', '', 1, 1, 0, 0)")
        connection.commit()
    engine.dispose()
    assert "set retention.enabled = true" in asyncio.run(doctor_says(data))
    if restored:
        command("backup", tmp_path / "old.zip", "--data", data)
        command("restore", tmp_path / "old.zip", "--data", data := tmp_path / "restored")
    assert story.write(retention.results_days, Settings()) == 30
    assert "30 days" in asyncio.run(doctor_says(story.data))
    story.move_to(data / "nightdesk.db")
    assert "set retention.enabled = true" in asyncio.run(doctor_says(data))
    sweep(story)
    assert (len(story.dump()["tallies"]), story.write(retention.results_days, Settings())) == (1, None)
    sweep(story, enabled=True)
    assert not story.dump()["tallies"]


async def doctor_says(data):
    return await notes.old_rows(Settings(), data).run()


@pytest.mark.long
def test_a_service_sweeps_by_itself_and_its_totals_and_clients_hold(past):
    work(past, "a")
    old = past.rows(s.Change)[-1].id
    past.now = time.time() - 600
    past.hears("member-1", "Hello", "b", addressed=False)
    url = past.engine.url.render_as_string(False)

    def totals(desk):
        return [desk.run("usage", "--days", "200", "--by", by, "--json", check=True).stdout for by in kinds]

    kinds, rows = ("day", "person", "role", "session"), len(past.rows(s.Usage))
    with Service(past.data, database_url=url, sandbox__kind="host", retention__enabled=False) as desk:
        before = totals(desk)
        assert '"key": "s1", "calls": 4' in before[-1]
    with Service(past.data, database_url=url, sandbox__kind="host") as desk:
        eventually(lambda: len(past.rows(s.Usage)) < rows)
        assert totals(desk) == before
        refusal = desk.http.get("/v1/events", headers={"Last-Event-ID": str(old - 1)})
        assert (refusal.status_code, "Send 0" in refusal.json()["detail"]) == (410, True)
        for after, warnings in ((old - 1, 1), (old, 0), (0, 0)):
            told = []
            number, _, item = next(Client(past.data).follow(after, told.append))
            assert (number, item["text"], len(told)) == (old + 1, "Hello", warnings)
