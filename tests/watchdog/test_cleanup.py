"""Old workspaces are removed, and what their sessions changed is not."""

from nightdesk.bench.model import call
from tests.router.decide.test_routing import reopen_or_route
from tests.support.scripts import done, job_events, play, team
from tests.support.service import eventually


def test_a_cleaned_up_session_can_still_be_applied_and_reopened(new_service, own_model, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "notes.txt").write_text("one\n")
    change = call("bash", command=r"echo two >> notes.txt; printf '\0\377' > blob; mkdir -p ~/ro/x; chmod 500 ~/ro")
    look = call("bash", command="cat notes.txt; wc -c < blob")
    report = lambda request: done(" ".join(job["output"] for job in job_events(request)))  # noqa: E731
    own_model.script = team(play(change, done("Changed."), look, report), reopen_or_route)
    with new_service("--workspace", project, daemon__keep_seconds=0.1, watchdog__lease_seconds=1.5) as desk:
        session = desk.session_of(desk.say("task"))
        desk.hears()
        eventually(lambda: not list(desk.data.glob("machine/sessions/*")))
        assert "+two" in desk.run("apply", session, "--dry-run").stdout
        desk.say("look again")
        again = desk.hears(count=2)[1]
        assert (again.split()[:3], "have been put back" in again) == (["one", "two", "2"], True)
        eventually(lambda: not list(desk.data.glob("machine/sessions/*")))
        assert desk.run("apply", session, "--yes").returncode == 0
        assert ((project / "notes.txt").read_text(), (project / "blob").read_bytes()) == ("one\ntwo\n", b"\0\377")
        assert "no changes" in desk.run("apply", session, "--yes").stderr
