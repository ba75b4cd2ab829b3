"""Backups: every row comes back, nothing is done twice afterwards, and a refusal leaves nothing behind."""

import json
import os
import shutil
import sqlite3
import tracemalloc
import zipfile
from contextlib import closing
from pathlib import Path
from unittest.mock import ANY

import psycopg
import pytest
import sqlalchemy as sa

from nightdesk.cli import folder
from nightdesk.cli.upkeep.backups import backup
from nightdesk.router.agent_files.agent_folder import FOLDERS
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db import migrate, migrations, operations
from nightdesk.shared.db.database import create_engine
from nightdesk.shared.db.operations import Operation
from nightdesk.shared.db.schema import Base, File, Job, Message, Schedule, Session, Step, Thread, Trigger
from nightdesk.shared.domain.work import jobs, listeners
from tests.cli.command import git
from tests.promises.test_state_machine import VAULT

RENAME = """
from alembic import op
revision, down_revision = "next", {head!r}
def upgrade():
    op.execute("UPDATE triggers SET text = upper(text)")
    op.execute("ALTER TABLE halts ADD COLUMN why text")
"""


@pytest.fixture
def saved(story, command, tmp_path):
    def save(*flags):
        command("backup", tmp_path / "backup.zip", "--data", story.data, *flags)
        return tmp_path / "backup.zip"

    return save


@pytest.fixture
def next_release(tmp_path, monkeypatch):
    def install():
        scripts = shutil.copytree(migrations.__path__[0], tmp_path / "migrations")
        (scripts / "versions" / "next.py").write_text(RENAME.format(head=migrate.head()))
        monkeypatch.setattr(migrations, "__path__", [str(scripts)])

    return install


def fill_every_table(story):
    """Made-up rows with awkward values, from the metadata, so that a new table is covered too."""
    samples = {str: "é 🙂 \\N\t\"'\r\n\u2028%s", bytes: bytes(range(256)), float: 0.1 + 0.2, bool: True, int: 2**40}
    for table in Base.metadata.sorted_tables:
        row = {}
        for column in table.c:
            kind = getattr(column.type, "impl", column.type)
            value = {"type": "a", "a": ["\0\ud800", 1e-9]} if isinstance(kind, sa.JSON) else samples[kind.python_type]
            row[column.key] = operations.load(value) if isinstance(column.type, operations.Column) else value
        story.connection.execute(table.insert(), row)


def edited(path, change):
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    change(members)
    with zipfile.ZipFile(copy := path.with_name("edited.zip"), "w") as file:
        for name, content in members.items():
            file.writestr(name, content)
    return copy


def test_every_row_comes_back_through_postgresql_and_ids_go_on(story, command, saved, postgres, tmp_path):
    story.finishes(story.starts("member-1", "Count the zebras", "zoo"), "Twelve")
    story.catches_up()
    fill_every_table(story)
    deleted = story.write(lambda tx: tx.insert(File(space="team", name="gone", size=0, content=b"")).id)
    story.write(lambda tx: tx.execute(sa.delete(File).where(File.id == deleted)))
    before, found, file = story.dump(), story.finds("zebra"), saved()
    assert all(before.values())
    assert found

    for name, url in (("second", postgres.new_database()), ("third", None)):
        data, env = tmp_path / name, {"NIGHTDESK_DATABASE_URL": url}
        command("restore", file, "--latest", "--data", data, env=env)
        command("backup", file := tmp_path / f"{name}.zip", "--data", data, env=env)
        story.move_to(url or data / "nightdesk.db")
        assert story.dump() == before | {"audit": ANY}
        assert set(before["audit"]) < set(story.dump()["audit"])  # and the restore's own entry
        assert story.finds("zebra") == found
        assert story.write(lambda tx: tx.insert(File(space="team", name="new", size=0, content=b"")).id) == deleted + 1
        with pytest.raises(sa.exc.IntegrityError):
            story.write(lambda tx: tx.insert(File(space="team", name="new", size=0, content=b"", session_id=404)))


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_it_is_one_snapshot_while_the_service_writes(story, command, postgres, tmp_path, monkeypatch, kind):
    env = {"NIGHTDESK_DATABASE_URL": postgres.new_database()} if kind == "postgresql" else {}
    if env:
        story.move_to(*env.values())
    story.hears("member-1", "first", "first")
    before, write_table = story.dump(), backup._write_table

    def meanwhile(connection, table, *rest):
        story.hears("member-1", "later", f"during-{table.name}")
        return write_table(connection, table, *rest)

    monkeypatch.setattr(backup, "_write_table", meanwhile)
    command("backup", tmp_path / "backup.zip", "--data", story.data, env=env)
    assert len(story.rows(Thread)) > 20
    command("restore", tmp_path / "backup.zip", "--latest", "--data", tmp_path / "new")
    story.move_to(tmp_path / "new" / "nightdesk.db")
    assert story.dump() == before | {"audit": ANY}


def test_memory_does_not_grow_with_the_store(story, command, saved, tmp_path):
    for _ in range(48):
        story.write(lambda tx: tx.add(File(space="team", name="large", size=2**19, content=bytes(2**19))))
    tracemalloc.start()
    try:
        command("restore", saved(), "--data", tmp_path / "new")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "new" / "nightdesk.db").stat().st_size / 2


def test_the_agent_files_their_history_the_settings_and_the_keys_come_back(story, command, saved, tmp_path):
    data, new = story.data, tmp_path / "new"
    for name in FOLDERS:
        (data / name / "one").mkdir(parents=True)
        (data / name / "one" / "step").write_text(name)
    (data / "thinkers" / "one" / "step").chmod(0o755)
    (data / "skills" / "linked").symlink_to(data / "rules" / "one")
    (data / "skills" / "one" / "loop").symlink_to(data)
    (data / "machine").mkdir()
    git(data, "init", "--bare", "mind.git")
    history = "--git-dir=mind.git", "--work-tree=."
    git(data, *history, "add", "prompts")
    git(data, *history, "commit", "-m", "First prompts")
    (data / "nightdesk.toml").write_text('name = "Desk"\n')
    folder.write(data, "secret_key", "key")
    story.write(VAULT.put, "DEPLOY", "value", ["team"])

    file = saved()
    assert "Warning" not in command("restore", file, "--data", new)
    assert file.stat().st_mode & 0o777 == (new / "secret_key").stat().st_mode & 0o777 == 0o600
    assert [(new / name / "one" / "step").read_text() for name in FOLDERS] == list(FOLDERS)
    assert os.access(new / "thinkers" / "one" / "step", os.X_OK)
    assert (new / "skills" / "linked" / "step").read_text() == "rules"
    assert "First prompts" in git(new, *history, "log")
    assert (new / "nightdesk.toml").read_text() == 'name = "Desk"\n'
    assert not (new / "machine").exists()

    (used := tmp_path / "used" / "prompts").mkdir(parents=True)
    (used / "mine.md").write_text("mine")
    (used.parent / "nightdesk.toml").write_text("")
    command("restore", file, "--data", used.parent)
    assert (used.parent / "nightdesk.toml").read_text() == ""
    assert "Desk" in (used.parent / "nightdesk.from-backup.toml").read_text()
    assert [path.read_text() for path in used.parent.glob("before-restore-*/prompts/*")] == ["mine"]

    file.unlink()
    assert "won't start without the secret_key" in command("restore", saved("--no-keys"), "--data", tmp_path / "bare")
    assert not {"secret_key", "nightdesk.toml"} & {path.name for path in (tmp_path / "bare").iterdir()}


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_a_bad_file_is_refused_and_leaves_nothing(story, command, saved, postgres, tmp_path, kind):
    story.starts("member-1", "A task", "main")
    (story.data / "prompts").mkdir()
    file, new = saved(), tmp_path / "new"
    env = {"NIGHTDESK_DATABASE_URL": postgres.new_database()} if kind == "postgresql" else {}

    def manifest(**fields):
        return lambda all: all.update({"manifest.json": json.dumps(json.loads(all["manifest.json"]) | fields)})

    def refusal(path):
        said = command("restore", path, "--data", new, env=env, refused=True)
        assert not new.exists()
        assert "\n" not in said
        return said

    (cut := tmp_path / "cut.zip").write_bytes(file.read_bytes()[:-100])
    assert "cut short" in refusal(cut)
    assert "not a Nightdesk backup" in refusal(edited(file, lambda members: members.pop("manifest.json")))
    assert "newer Nightdesk" in refusal(edited(file, manifest(format=2)))
    assert "newer Nightdesk" in refusal(edited(file, manifest(revision="from-the-future")))
    assert "does not belong" in refusal(edited(file, lambda members: members.update({"folder/skills/../../x": ""})))
    assert "0 rows in place of 1" in refusal(
        edited(file, lambda members: members.update({"tables/triggers.jsonl": ""}))
    )
    assert "does not fit" in refusal(edited(file, lambda members: members.update({"tables/triggers.jsonl": "7"})))
    locked = bytearray(file.read_bytes())
    locked[locked.rindex(b"PK\1\2") + 8] |= 1
    cut.write_bytes(locked)
    assert "encrypted" in refusal(cut)
    cut.write_bytes(edited(file, lambda _: None).read_bytes().replace(b"A task", b"A tusk"))
    assert "CRC" in refusal(cut)
    assert "Restored" in command("restore", file, "--data", new, env=env)
    assert "not empty" in command("restore", file, "--data", new, env=env, refused=True)


def test_a_running_service_is_refused_and_an_empty_store_is_not(story, command, saved, postgres, tmp_path):
    file, env = saved(), {"NIGHTDESK_DATABASE_URL": (url := postgres.new_database())}
    assert "exists already" in command("backup", file, "--data", story.data, refused=True)
    assert "no store" in command("backup", tmp_path, "--data", tmp_path / "typo", refused=True)
    assert not list(tmp_path.glob("*nightdesk-backup*"))
    with folder.locked(tmp_path / "new"):
        assert "already running" in command("restore", file, "--data", tmp_path / "new", refused=True)
    migrate.migrate(engine := create_engine(url, 15))
    engine.dispose()
    with psycopg.connect(url):
        assert "Stop every router" in command("restore", file, "--data", tmp_path / "new", env=env, refused=True)
    assert "Restored" in command("restore", file, "--data", tmp_path / "new", env=env)


def test_an_older_backup_goes_through_the_migrations(story, command, saved, next_release, postgres, tmp_path):
    story.hears("member-1", "quiet words")
    file, url = saved(), postgres.new_database()
    next_release()
    command("restore", file, "--data", tmp_path / "new", env={"NIGHTDESK_DATABASE_URL": url})
    with psycopg.connect(url) as connection:
        assert connection.execute("SELECT text FROM triggers").fetchall() == [("QUIET WORDS",)]


def test_format_1_as_documented_is_read(command, tmp_path):
    """Written by hand, so that a change to the writer and the reader alike can't pass unseen."""
    files = {"columns": ["id", "space", "name", "size", "content"], "binary": ["content"], "rows": 1, "last_id": 7}
    manifest = {"format": 1, "nightdesk": "0.1.0", "revision": "1", "created_at": "2026-01-01T00:00:00Z"}
    with zipfile.ZipFile(tmp_path / "old.zip", "w") as file:
        file.writestr("manifest.json", json.dumps(manifest | {"tables": {"files": files}}))
        file.writestr("tables/files.jsonl", '[3, "team", "a.txt", 2, "aGk="]\n')
        file.writestr("folder/prompts/worker.md", "Be brief.")
    command("restore", tmp_path / "old.zip", "--latest", "--data", tmp_path / "new")
    with closing(sqlite3.connect(tmp_path / "new" / "nightdesk.db")) as store:
        assert store.execute("SELECT id, content FROM files").fetchall() == [(3, b"hi")]
    assert (tmp_path / "new" / "prompts" / "worker.md").read_text() == "Be brief."


def test_a_sqlite_store_is_copied_before_it_is_migrated(story, next_release):
    story.hears("member-1", "quiet words")
    copy = Path(f"{story.data}/nightdesk.db.schema-{migrate.head()}")
    assert not list(story.data.glob("*.schema-*"))
    next_release()
    Path(f"{copy}.partial").mkdir()
    with pytest.raises(UserError, match="not migrated, because it could not be copied"):
        migrate.migrate(story.engine)
    assert story.rows(Trigger)[0].text == "quiet words"
    Path(f"{copy}.partial").rmdir()
    migrate.migrate(story.engine)
    assert story.rows(Trigger)[0].text == "QUIET WORDS"
    with closing(sqlite3.connect(copy)) as before:
        assert before.execute("SELECT text FROM triggers").fetchall() == [("quiet words",)]


def test_what_may_have_been_done_since_is_not_done_again(story, command, saved, tmp_path):
    parked = story.starts("member-1", "Ask me", "asks")
    story.works(parked, ("report", {"text": "Which one?", "wait": True}))
    story.routes(("reply", {"thread": "asks"}))
    busy = story.starts("member-1", "Build, then deploy", "deploys")
    story.works(busy, ("bash", {"command": "build"}), ("bash", {"command": "deploy"}))
    (build,) = story.open_jobs(busy)
    call = story.write(
        lambda tx: jobs.create_service_job(tx, tx.find(Session, busy), Operation(type="mcp", server="billing"))
    )
    unplaced = Job(session_id=Session.number_of(busy), operation=Operation(type="command"), state="open", created_at=0)
    unplaced.space = "team"
    story.write(lambda tx: tx.add(unplaced))
    request, _ = story.hears("member-2", "Refund order 7", "refunds")
    reminder = Schedule(space="team", thread_id=request.thread_id, person="member-2", text="Pay", zone="UTC", next_at=1)
    story.write(lambda tx: tx.add(reminder))
    story.write(listeners.save, "email", {"imap": {"uid": 4}, "store": "kept"})

    said = command("restore", saved(), "--data", tmp_path / "new")
    assert all(each in said for each in ("2 sessions will", "2 jobs may", "2 requests may", "1 message will"))
    story.move_to(tmp_path / "new" / "nightdesk.db")
    assert {job.id: job.state for job in story.rows(Job)} == {
        build.id: "open",
        call.id: "unknown",
        unplaced.id: "unknown",
    }
    assert not story.rows(Trigger, Trigger.state == "pending")
    assert story.write(listeners.cursors, "email") == {"store": "kept"}
    question, *notices = story.rows(Message, Message.state == "pending")
    assert question.text == "Which one?"
    assert ["may have done this already" in notice.text for notice in notices] == [True, True]
    assert notices[0].id > 1000

    story.now += 700
    story.machine_connects("another journal")
    _, ask = story.next_request(busy)
    assert not story.asked(parked)
    assert "not known whether this ran" in story.rows(Step, Step.owner_id == busy)[-1].content
    assert "restored from a backup" in ask.events
    assert f'"job": "{build.ref}", "state": "unknown"' in ask.events
    assert len(story.rows(Job)) == 3
    story.hears("member-1", "The blue one", "asks")
    assert "restored from a backup" in story.works(parked, ("finish", {"outcome": "done", "text": "Blue"})).events
