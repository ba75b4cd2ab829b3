"""What the commands that work on the store, and machines, leave in the audit log."""

from nightdesk.cli.terminal import local_user
from nightdesk.router.machines import pairing
from nightdesk.shared.db.schema import AuditEntry


def test_a_purge_a_backup_a_restore_and_a_reinstatement_are_recorded_and_keep_earlier_entries(story, command, tmp_path):
    story.write(lambda tx: pairing.identify(tx, "t" * 32, pairing.invite(tx, "laptop", "member-1")))
    story.hears("member-1", "Some words")
    purge = "purge", "--person", "member-1", "--text", "a named quotation", "--data", story.data
    command(*purge, "--dry-run")
    command(*purge, "--yes")
    command("backup", file := tmp_path / "desk.zip", "--data", story.data)
    last = story.rows(AuditEntry)[-1]
    assert (last.actor, last.via, last.action, last.detail) == (
        local_user(),
        "command",
        "backed-up",
        {"with_keys": True},
    )
    command("restore", file, "--data", new := tmp_path / "new")
    command("reinstate", "--yes", "--data", new)
    story.move_to(new / "nightdesk.db")
    assert [(each.actor, each.via, each.action, each.subject) for each in story.rows(AuditEntry)[-4:]] == [
        ("member-1", "service", "machine-paired", "laptop"),
        (local_user(), "command", "purged", "member-1"),
        (local_user(), "command", "restored", None),
        (local_user(), "command", "reinstated", None),
    ]
    assert not story.holding("a named quotation")


def test_a_store_that_cannot_be_written_to_is_still_backed_up(story, command, tmp_path):
    refuse = "CREATE TRIGGER full BEFORE INSERT ON audit BEGIN SELECT RAISE(ABORT, 'the disk is full'); END"
    story.write(lambda tx: tx.connection().exec_driver_sql(refuse))
    said = command("backup", file := tmp_path / "desk.zip", "--data", story.data)
    assert "is not in the audit log" in said
    command("restore", file, "--data", tmp_path / "new")
