"""`nightdesk say` and `chat`, and how a client finds its service."""

import pytest

from nightdesk.bench.model import call
from tests.cli.command import complaint, nightdesk
from tests.support.scripts import done, play, team, until_file


def test_say_prints_only_the_answer_on_standard_output(desk):
    said = desk.run("say", "tail", "notes.txt")
    assert (said.returncode, said.stdout) == (0, "one\ntwo\n")
    assert "is working on it, in the thread cli-" in said.stderr


def test_say_exits_with_1_when_the_work_fails(desk, model):
    model.script = team(play(call("finish", outcome="failed", text="There is no such branch.")))
    said = desk.run("say", "merge it")
    assert (said.returncode, said.stdout) == (1, "There is no such branch.\n")


def test_say_exits_with_1_and_names_the_rule_that_dropped_it(desk, thread):
    said = desk.run("say", "hello", "--thread", f"standup-{thread}")
    assert (said.returncode, said.stdout) == (1, "")
    assert "was dropped. The team's rule “standup" in said.stderr


def test_a_question_ends_say_and_the_answer_in_its_thread_reaches_the_same_session(desk, model, thread):
    question = call("report", text="Which colour?", wait=True)
    model.script = team(play(question, lambda request: done(f"Painted it {request.triggers[0]['text']}.")))
    asked = desk.run("say", "paint the shed", "--thread", thread)
    assert (asked.returncode, asked.stdout) == (0, "Which colour?\n")
    assert f"say --thread {thread} --data {desk.data} TEXT" in asked.stderr
    assert f"asks in {thread}: Which colour?" in desk.run("status").stdout

    answered = desk.run("say", "green", "--thread", thread)
    assert (answered.returncode, answered.stdout) == (0, "Painted it green.\n")
    assert [session["state"] for session in desk.items("/v1/sessions", thread=thread)] == ["done"]


def test_no_wait_returns_while_work_runs_and_a_follow_up_gets_its_own_answer(desk, model, thread):
    model.script = team(play(call("start", command=until_file("go", "true")), "Waiting.", "About halfway."))
    sent = desk.run("say", "build it", "--thread", thread, "--no-wait")
    assert sent.returncode == 0
    session = desk.session_of(sent.stdout.strip())
    desk.reaches(session, "waiting")

    followed = desk.run("say", "how far is it?", "--thread", thread)
    assert (followed.returncode, followed.stdout) == (0, "About halfway.\n")
    assert desk.reaches(session, "waiting")


def test_a_dash_reads_the_request_from_standard_input(desk, model):
    model.script = team(lambda request: done(request.brief))
    said = desk.run("say", "-", input='\ufeffcafé "$HOME"\n--second line')
    assert (said.returncode, said.stdout) == (0, 'café "$HOME"\n--second line\n')


def test_an_empty_request_is_refused(desk):
    assert "empty" in complaint(desk.run("say", "-", input=" \n"))


def test_an_answer_cannot_drive_the_terminal(desk, model):
    model.script = team(play(done("a\x1b[2Jb\x1b]0;title\x07c\rd\x9be\u202ef\tg\nh")))
    assert desk.run("say", "show it").stdout == "a?[2Jb?]0;title?c?d?e?f\tg\nh\n".replace("?", "\ufffd")


def test_piped_chat_answers_each_line_in_turn_in_one_thread(desk, thread):
    chat = desk.run("chat", "--thread", thread, input="echo first\r\n\r\necho second\n")
    assert (chat.returncode, chat.stdout) == (0, "nightdesk: first\nnightdesk: second\n")
    assert desk.texts(thread) == ["first", "second"]


def test_a_url_and_a_token_reach_a_service_without_its_data_folder(desk, tmp_path):
    remote = {"NIGHTDESK_URL": desk.url + "/", "NIGHTDESK_API_TOKEN": desk.token}
    said = nightdesk("say", "echo from afar", "--data", tmp_path, env=remote)
    assert (said.returncode, said.stdout) == (0, "from afar\n")


@pytest.mark.parametrize(
    ("token", "cause"), [("wrong", "refused the token in NIGHTDESK_API_TOKEN"), ("", "NIGHTDESK_API_TOKEN must be")]
)
def test_a_wrong_or_missing_token_is_named(desk, token, cause):
    remote = {"NIGHTDESK_URL": desk.url, "NIGHTDESK_API_TOKEN": token}
    assert cause in complaint(nightdesk("say", "hello", "--data", desk.data, env=remote))


def test_with_no_service_say_tells_how_to_start_one(tmp_path):
    line = complaint(nightdesk("say", "hello", "--data", tmp_path))
    assert f"No service is running on {tmp_path}" in line
    assert "nightdesk up" in line


def test_in_chat_a_new_line_is_a_new_request_and_only_a_reply_answers_a_question(desk, model, thread):
    asks = play(call("report", text="Drop the table?", wait=True), lambda r: done(f"You said {r.triggers[0]['text']}."))
    model.script = team(lambda request: asks(request) if request.brief == "tidy up" else done("Noon."))
    chat = desk.run("chat", "--thread", thread, input="tidy up\nwhat time is it?\n/reply no\n")
    answers = "nightdesk: Drop the table?\nnightdesk: Noon.\nnightdesk: You said no.\n"
    assert (chat.returncode, chat.stdout) == (0, answers)
    (task,) = (session["id"] for session in desk.items("/v1/sessions", thread=thread))
    assert f"To answer: /reply {task} TEXT" in chat.stderr
    assert f'In answer to "tidy up" ({task}):' in chat.stderr
    assert len(desk.items("/v1/messages", room=thread)) == 3
    assert "Say which task" in desk.run("chat", "--thread", thread, input="/reply yes\n").stderr
