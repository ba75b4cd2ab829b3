"""`say`, `chat` and `status` on a terminal, read through a terminal emulator."""

import re
import signal

from nightdesk.bench.model import call
from tests.cli.command import on_terminal
from tests.support.scripts import Gate, done, play, team, until_file
from tests.support.service import eventually

HOSTILE = "[red]a[/red] [/] :smile: <b>c</b> \x1b[2J\x1b]0;title\x07 &#27;[2J &#x202e;"
HARMLESS = "[red]a[/red] [/] :smile: <b>c</b> ?[2J?]0;title? &#27;[2J &#x202e;".replace("?", "\ufffd")
WORD = "0123456789" * 12


def obeys_nothing(terminal):
    return not re.search("\x1b\\[2J|\x1b\\]|\x07|\u202e", terminal.screen)


def test_say_shows_progress_and_then_only_the_answer_as_markdown(desk, model, thread):
    answer = "It is **fixed**.\none\ntwo\n\n- see [the log](http://logs.example/7)\n\n"
    answer += f"```sh\n\tls *.py *.md\n```\n\n{HOSTILE}"
    answer += f"\n\n<http://logs.example/%E2%80%AE>\n\n| a | b |\n|-|-|\n| {WORD} | x |"
    gate = Gate()
    model.script = team(play(call("read", path="notes.txt"), gate.holding(done(answer))))
    with on_terminal("say", "fix it", "--thread", thread, "--data", desk.data) as terminal:
        eventually(lambda: re.search(r"\d:\d\d s\d+: read\(.*notes.txt", "".join(terminal.lines[-1:])), 90)
        gate.open()
        assert terminal.ends() == 0
        lines = terminal.lines
        assert "\x1b[1mfixed" in terminal.screen
        assert obeys_nothing(terminal)
    assert lines[1:4] == ["It is fixed.", "one", "two"]
    assert {" • see the log (http://logs.example/7)", "    ls *.py *.md", HARMLESS} <= set(lines)
    assert WORD in re.sub(r"[\sx]", "", "".join(lines))
    assert "notes.txt" not in "".join(lines)


def test_a_pipe_gets_the_answer_as_written_whatever_the_variables_ask(desk, model, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    model.script = team(play(done(f"**fixed** {WORD}")))
    said = desk.run("say", "fix it")
    assert said.stdout == f"**fixed** {WORD}\n"
    assert "\x1b" not in said.stderr


def test_ctrl_c_leaves_say_with_the_cursor_back_and_the_work_going_on(desk, model, thread):
    model.script = team(play(call("start", command=until_file("go", "true")), "Waiting."))
    with on_terminal("say", "build it", "--thread", thread, "--data", desk.data) as terminal:
        terminal.shows("Waiting.")
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.ends() == 130
        assert terminal.screen.rindex("\x1b[?25h") > terminal.screen.rindex("\x1b[?25l")
    assert desk.items("/v1/sessions", thread=thread)[0]["state"] in ("running", "waiting")


def test_an_answer_in_chat_leaves_a_long_half_typed_line_and_its_cursor_alone(desk, model, thread):
    gate = Gate()
    model.script = team(lambda request: (gate.holding(done(HOSTILE)) if request.brief == "first" else thanks)(request))

    def thanks(request):
        return done("Thanks.")

    with on_terminal("chat", "--thread", thread, "--data", desk.data) as terminal:
        eventually(lambda: terminal.lines[-1:] == [">"], 90)
        terminal.type("first\r")
        eventually(lambda: re.search(r"\d:\d\d s\d+ is working", terminal.lines[-2]))
        terminal.type(f"{WORD} end" + "\x1b[D" * 3)
        eventually(lambda: terminal.lines[-1].endswith(" end"))
        gate.open()
        draft = f"> {WORD} end"
        eventually(lambda: terminal.lines[-5:] == ["nightdesk", HARMLESS, "", draft[:80], draft[80:]])
        terminal.type("the \r")
        terminal.shows("Thanks.")
        eventually(lambda: terminal.lines[-1] == ">")
        terminal.type("\x04")
        assert terminal.ends() == 0
        assert obeys_nothing(terminal)
        assert "".join(terminal.lines).count(WORD) == 1
        assert not re.search(r"\d:\d\d s\d+", "".join(terminal.lines))
    asked = [
        each["text"] for each in desk.items("/v1/triggers") if each["thread"] == thread and each["kind"] != "report"
    ]
    assert asked == ["first", f"{WORD} the end"]


def test_status_puts_what_needs_a_person_first(desk, model, thread):
    post = call("share", thread=f"news-{thread}", text="Hello")
    model.script = team(lambda request: post if request.brief == "tell" else call("report", text=HOSTILE, wait=True))
    asking = desk.session_of(desk.say("[/] [bold]ask", thread))
    desk.reaches(asking, "waiting")
    desk.say("tell", f"other-{thread}", space=f"private:{thread}")
    (approval,) = eventually(lambda: [a for a in desk.get("/v1/approvals")["items"] if thread in a["thread"]])
    with on_terminal("status", "--data", desk.data) as terminal:
        assert terminal.ends() == 0
        assert obeys_nothing(terminal)
        needs, sessions = " ".join(" ".join(terminal.lines).split()).split("Needs you")[1].split("Sessions")
    assert f"{approval['id']} for member-1 to approve or deny" in needs
    assert f"{asking} asks in {thread}: {HARMLESS}" in needs
    assert f"{asking} waiting for an answer member-1 [/] [bold]ask" in sessions
    assert f"{approval['id']:<6}for member-1 to approve or deny" in desk.run("status").stdout
