"""`nightdesk status`, `stop` and `download`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from nightdesk.bench.model import call
from nightdesk.cli.client.talk.activity import Activity
from tests.cli.command import complaint
from tests.support.scripts import done, play, team, until_file
from tests.support.service import eventually


def test_status_lists_a_live_session_until_stop_ends_it_and_the_say_that_waits(desk, model, thread):
    model.script = team(play(call("start", command=until_file("go", "true")), "Waiting."))
    with ThreadPoolExecutor() as background:
        saying = background.submit(desk.run, "say", "watch the build", "--thread", thread)
        session = eventually(lambda: desk.items("/v1/sessions", thread=thread))[0]["id"]
        desk.reaches(session, "waiting")
        headline, machine, *_, live = desk.run("status").stdout.splitlines()
        stopped = desk.run("stop", session)
    assert headline == f"Nightdesk at {desk.url} is ready."
    assert machine.startswith("Machine local")
    assert live.split()[:4] == [session, "running", "a", "command"]
    assert live.endswith("watch the build")
    assert (stopped.returncode, stopped.stdout) == (0, f"{session} is stopped.\n")
    assert saying.result().returncode == 1
    assert desk.run("status").stdout.endswith("No session is running.\n")


def test_status_of_a_session_shows_its_steps_and_stop_leaves_an_ended_one_alone(desk, thread):
    session = desk.session_of(desk.say("echo $((111 * 111))", thread))
    desk.reaches(session, "done")
    shown = desk.run("status", session).stdout
    assert shown.startswith(f"{session} is done, for member-1 in {thread}\n")
    assert shown.index("111 * 111") < shown.index("12321")
    assert desk.run("stop", session).stdout == f"{session} is done.\n"


@pytest.mark.parametrize(("command", "ref"), [("status", "s99999"), ("stop", "s1?x"), ("download", "f99999")])
def test_an_unknown_id_is_named(desk, tmp_path, command, ref):
    assert ref in complaint(desk.run(command, ref, cwd=tmp_path))


def test_download_saves_an_attachment_byte_for_byte_as_no_dotfile_and_never_overwrites(desk, model, thread, tmp_path):
    make = call("bash", command=r"printf '\000\377\r\n' > '.café 1.bin'")
    model.script = team(play(make, done("Here it is.", files=[".café 1.bin"])))
    said = desk.run("say", "make a file", "--thread", thread)
    (file,) = desk.messages(thread)[0]["files"]
    assert f"download {file['id']}" in said.stderr

    assert desk.run("download", file["id"], cwd=tmp_path).returncode == 0
    saved = tmp_path / "café 1.bin"
    assert saved.read_bytes() == b"\0\xff\r\n"

    saved.write_text("mine")
    assert "--to" in complaint(desk.run("download", file["id"], cwd=tmp_path))
    assert saved.read_text() == "mine"
    assert desk.run("download", file["id"], "--to", tmp_path / "other").returncode == 0
    assert (tmp_path / "other").read_bytes() == b"\0\xff\r\n"


def test_the_progress_line_says_what_holds_the_work_up(desk, model):
    def line(kind, ref):
        activity.see(kind, desk.get(f"/v1/{kind}s/{ref}"))
        return activity.describe().partition(" ")[2]

    model.script, activity = (
        team(lambda request: "Waiting." if request.step else call("start", command="sleep 99")),
        Activity(),
    )
    session = desk.reaches(desk.session_of(desk.say("watch the build")), "waiting")["id"]
    assert line("session", session) == f"{session} is working"
    desk.http.post("/v1/halt").raise_for_status()
    assert line("session", session) == f"{session} is halted"
    trigger = desk.say("more", "other")
    assert line("trigger", trigger) == f"{trigger} is halted (+1)"
