"""The team's script, with its tool calls carried out on the real project by a stand-in for the service."""

import json
import os
import subprocess

import pytest

from nightdesk.bench.model import Call, Request, call
from nightdesk.bench.team import CONVERSATION, create_project, script

FIRST = {line.thread: line for line in reversed(CONVERSATION)}
[FOLLOW_UP] = [line for line in CONVERSATION if line.when_waiting]


@pytest.fixture
def project(tmp_path):
    create_project(tmp_path)
    return tmp_path


def run(project, command):
    environment = os.environ | {"TALLY_BANK_PAUSE": "0"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, shell=True, cwd=project, env=environment, **options)


def replace(path, old, new):
    text = path.read_text()
    path.write_text(text.replace(old, new))
    return "Edited." if old in text else "Error: no match."


def user(*events):
    return {"role": "user", "content": "\n".join(map(json.dumps, events))}


def trigger(line):
    fields = {"kind": "message", "thread": line.thread, "addressed": line.addressed, "text": line.text}
    return {"trigger": f"t{CONVERSATION.index(line)}", **fields}


def ask(tool, messages):
    return script(Request({"messages": messages, "tools": [{"function": {"name": tool}}]}))


class Session:
    def __init__(self, project, thread, slow=False):
        self.project, self.slow, self.jobs = project, slow, []
        self.messages = [user({"kind": "brief", "text": FIRST[thread].task.brief}, trigger(FIRST[thread]))]

    def advance(self):
        """Carry out calls until the Worker says something."""
        while isinstance(answer := ask("bash", self.messages), Call):
            name = f"j{len(self.messages)}"
            function = {"name": answer.name, "arguments": json.dumps(answer.arguments)}
            self.messages.append({"role": "assistant", "tool_calls": [{"id": name, "function": function}]})
            self.messages.append({"role": "tool", "tool_call_id": name, "content": self.do(name, answer)})
            if answer.name in ("finish", "report"):
                return answer.arguments
        self.messages.append({"role": "assistant", "content": answer})
        return answer

    def do(self, job, made):
        given = made.arguments
        if made.name == "read":
            return (self.project / given["path"]).read_text()
        if made.name == "edit":
            return replace(self.project / given["path"], given["old"], given["new"])
        if made.name in ("finish", "report"):
            return "ok"
        ran = run(self.project, given["command"])
        event = {"kind": "job", "job": job, "state": "exited", "exit_code": ran.returncode}
        event["output"] = ran.stdout
        if made.name == "bash" and not self.slow:
            return f"{job} exited with code {ran.returncode}\n{ran.stdout}"
        self.jobs.append(event)
        return f"Started {job}"

    def finish(self):
        while isinstance(said := self.advance(), str):
            self.messages.append(user(self.jobs.pop()))
        return said


def test_the_router_dispatches_ignores_and_passes_reports_on():
    report = {"trigger": "t9", "kind": "report", "thread": "a", "outcome": "progress", "text": "Halfway."}
    context = {"kind": "session", "session": "s1", "state": "running", "brief": "b"}
    lines = [trigger(FIRST[thread]) for thread in ("lunch", "month-end", "red-build")]
    assert ask("dispatch", [user(context, *lines, report)]) == [
        call("ignore", triggers=["t0"]),
        call("dispatch", triggers=["t1"], brief=FIRST["month-end"].task.brief, speculative=False),
        call("dispatch", triggers=["t4"], brief=FIRST["red-build"].task.brief, speculative=True),
        call("reply", thread="a", text="Halfway.", triggers=["t9"]),
    ]


@pytest.mark.parametrize("slow", [False, True])
def test_the_two_fixes_are_committed_and_turn_the_project_green(project, slow):
    for thread, test in (("csv-export", "test_comma_in_a_name"), ("red-build", "test_december")):
        assert test in run(project, "python3 -m unittest").stdout
        said = Session(project, thread, slow).finish()
        assert said["outcome"] == "done"
        assert test in said["text"]
        assert run(project, "git log -1 --format=%h").stdout.strip() in said["text"]
    assert run(project, "python3 -m unittest").returncode == 0
    assert run(project, "git status --porcelain").stdout == ""


@pytest.mark.parametrize(
    ("path", "old", "new", "reason"),
    [
        ("tally/dates.py", ", 15)", ", 14)", "still fail"),
        ("tally/dates.py", "month + 1", "month+1", "could not edit"),
        ("tests/test_dates.py", "def test_december", "def skip_december", "no test fail"),
    ],
)
def test_a_fix_that_is_not_proven_fails_without_a_commit(project, path, old, new, reason):
    replace(project / path, old, new)
    said = Session(project, "red-build").finish()
    assert said["outcome"] == "failed"
    assert reason in said["text"]
    assert run(project, "git rev-list --count HEAD").stdout == "1\n"


def test_the_flaky_test_is_not_reproduced(project):
    said = Session(project, "flaky-test").finish()
    assert said["outcome"] == "failed"
    assert "passed 5 times" in said["text"]


def test_the_follow_up_is_answered_while_the_job_runs(project):
    session = Session(project, "month-end")
    assert "is running" in session.advance()
    session.messages.append(user(trigger(FOLLOW_UP)))
    assert "5% VAT" in session.advance()
    session.messages.append(user(session.jobs.pop()))
    text = "3 of 4 invoices match the bank. INV-103: billed 492.00, received 410.00."
    assert session.advance() == {"outcome": "done", "text": text}


def test_answers_follow_the_files_and_a_late_follow_up_displaces_none(project):
    replace(project / "tally/vat.py", '"books": 5', '"books": 7')
    session = Session(project, "month-end")
    session.advance()
    session.messages.append(user(trigger(FOLLOW_UP), session.jobs.pop()))
    assert session.advance() == {"text": "Books carry 7% VAT (tally/vat.py)."}
    assert "2 of 4 invoices match the bank. INV-102: billed 85.60" in session.advance()["text"]


def test_the_project_overwrites_nothing(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(FileExistsError, match="not empty"):
        create_project(tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"
