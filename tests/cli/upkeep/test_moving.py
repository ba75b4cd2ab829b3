"""The real commands beside real services: from a running one on SQLite to another on PostgreSQL."""

import shutil

from nightdesk.bench.model import call
from tests.cli.command import complaint, nightdesk
from tests.cli.upkeep.test_bugreport import contents
from tests.support.scripts import done, run_and_report, team, until_file
from tests.support.service import eventually


def worker(request):
    if request.brief != "Ask me":
        return run_and_report(request)
    return done("Painted") if request.step else call("report", text="Which colour?", wait=True)


def test_parked_sessions_go_on_and_a_command_runs_once(new_service, own_model, postgres, tmp_path):
    own_model.script = team(worker)
    file, url = tmp_path / "backup.zip", postgres.new_database()
    with new_service() as first:
        asking = first.session_of(first.say("Ask me", "paint"))
        building = first.session_of(first.say(f"echo run >> runs; {until_file('go', 'cat runs')}", "build"))
        first.say("echo my quokka", "pets", sender="member-2")
        for session in (asking, building):
            first.reaches(session, "waiting")
        first.hears("paint")
        first.hears("pets")
        assert first.run("backup", file).returncode == 0
        assert "already running" in complaint(first.run("restore", file))

        # It goes on after the backup, and so the command has ended by the time of the restore.
        first.workspace_file(building, "go").touch()
        assert first.hears("build") == ["run"]
        pets = first.workspace_file(first.messages("pets")[0]["session"], "")
        assert "Erased" in first.run("purge", "--person", "member-2", "--yes").stdout
        assert not [path for path in first.data.glob("nightdesk.*") if b"quokka" in path.read_bytes()]
        eventually(lambda: not pets.exists())
        assert first.run("bugreport", "--to", tmp_path / "report.zip").returncode == 0
        report = contents(tmp_path / "report.zip")
        assert '"ready": true' in report["status.json"]
        assert f"{building} is done" in report["nightdesk.log"]
        assert "is done" not in first.log
        first.stop()
        (tmp_path / "second").mkdir()
        shutil.move(first.data / "machine", tmp_path / "second")

    restored = nightdesk("restore", file, "--data", tmp_path / "second", env={"NIGHTDESK_DATABASE_URL": url})
    assert "2 sessions will go on" in restored.stdout, restored.stderr
    with new_service(name="second", database_url=url) as second:
        assert second.token == first.token
        assert second.hears("build") == ["run"]
        assert second.workspace_file(building, "runs").read_text() == "run\n"
        second.say("Blue", "paint")
        assert second.hears("paint", 2) == ["Which colour?", "Painted"]
