"""From a complaint in a room to a merge, on a real Synapse and a real Gitea. Only the models are scripted."""

import re
import socket
import subprocess
import threading
from urllib.parse import quote, urlsplit

import pytest

from nightdesk.bench.model import call
from nightdesk.bench.replay import Conclusion, Waiting, replay
from tests.showcase.stack import COMPLAINT, ROOM, Stack
from tests.support.launch import environment
from tests.support.paths import ROOT
from tests.support.scripts import done, route, team, until_file
from tests.support.service import client, eventually, on_model
from tests.support.services import synapse_server

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("showcase")]

TALLY, TEST = f"acme/{ROOM}", "python3 -m unittest tests.test_dates"
FIX = "sed -i 's|issued.year, issued.month + 1|issued.year + issued.month // 12, issued.month % 12 + 1|' tally/dates.py"
EXPLAIN = "sed -i 's|next month.|next month, which may be in the next year.|' tally/dates.py"


def router(request):
    """Takes up a complaint about a crash unasked, and ignores other talk."""
    unasked = [each for each in request.triggers if each["kind"] == "message" and "crash" in each["text"]]
    brief = "Find out why due dates crash in December."
    return [call("dispatch", triggers=[each["trigger"]], brief=brief, speculative=True) for each in unasked] or route(
        request
    )


def worker(first_command=TEST):
    """It keeps nothing between requests, so a call that a kill cut off gets the same answer again."""

    def fix():
        yield call("checkout", repository=TALLY)
        before = yield call("bash", command=f"cd ~/repos/{TALLY} && {first_command}")
        after = yield call("bash", command=f"{FIX} && {TEST} && git commit -qam 'Roll December into the next year'")
        assert ("month must be in 1..12" in before.text, after.ok) == (True, True), (before, after)
        yield call("open_pull_request", repository=TALLY, title="Fix due dates in December", body="It crashed.")
        return Conclusion("done", "I looked into the crash in December's due dates, and fixed it.")

    def revise():
        yield call("bash", command=f"{EXPLAIN} && git commit -qam 'Say that the year may change'")
        yield call("open_pull_request", repository=TALLY)
        return Conclusion("done", "The docstring says so now.")

    def script(request):
        reviewed = any("docstring" in event.get("text", "") for event in request.events if "trigger" in event)
        move = replay(revise() if reviewed else fix(), request)
        return "Waiting." if isinstance(move, Waiting) else done(move.text) if isinstance(move, Conclusion) else move

    return script


def test_a_complaint_a_silent_fix_a_review_and_the_merge_make_one_message_through_two_kills(
    synapse, gitea, new_service, own_model
):
    stack, service = Stack(synapse, gitea), new_service()
    tally, member, room = stack.repository, stack.member, stack.room
    own_model.script = team(worker("echo ran >> ~/runs; " + until_file("~/go", TEST)), router)
    taken, killed, sends = threading.Event(), threading.Event(), []

    def lose_the_first_receipt(method, path):
        if "/send/m.room.message/" in path:
            sends.append(path)
            taken.set()
            killed.wait(120)

    def said():
        return member.events(room, stack.agent)

    with synapse_server.Gateway(synapse) as gateway:
        (service.data / "nightdesk.toml").write_text(stack.settings(gateway.url))
        gateway.after = lose_the_first_receipt
        with service:
            stack.connect(service)
            member.say(room, "Noodles, anyone?")
            complaint = member.say(room, COMPLAINT)

            # The first kill comes while a command runs.
            (runs,) = eventually(lambda: list(service.data.glob("machine*/sessions/s1-*/**/runs")))
            service.kill()
            stack.connect(service.start())
            assert (said(), tally.pulls(), member.events(room, stack.agent, "m.reaction")) == ([], [], [])
            runs.with_name("go").touch()

            # The second comes when Synapse has the message, and the service does not know that.
            assert taken.wait(180)
            assert runs.read_text() == "ran\n"
            service.kill()
            killed.set()
            (pull,) = tally.pulls()
            number, first_head = pull["number"], pull["head"]["sha"]
            tally.review(number, ("tally/dates.py", 6, "Please say in the docstring that the year may change."))
            stack.connect(service.start())

            (answer,) = eventually(lambda: tally.review_comments(number))
            assert answer["body"] == "The docstring says so now."
            eventually(lambda: service.get("/v1/sessions/s1")["waiting_for"] == "review")
            tally.review(number, state="APPROVED")
            tally.merge(number)
            session = service.reaches("s1", "done")
            service.quiet()

            assert "was merged" in session["result"]
            assert (len(service.items("/v1/sessions")), service.get("/v1/status")["failed_messages"]) == (1, 0)

    (message,) = said()
    assert (len(sends), len(set(sends))) == (2, 1)
    assert synapse_server.thread_of(message) == complaint
    assert message["content"]["body"].startswith("I looked into the crash")
    assert pull["html_url"] in message["content"]["body"]
    assert (len(tally.pulls()), len(tally.review_comments(number)), tally.comments(number)) == (1, 1, [])
    assert quote(complaint, safe="") not in pull["body"]  # nobody asked, so nobody is credited
    assert first_head in tally.git("rev-list", tally.head("main"))
    tally.git("checkout", "--force", "--detach", "origin/main")
    assert "in the next year" in (tally.clone / "tally/dates.py").read_text()
    subprocess.run(TEST.split(), cwd=tally.clone, check=True, capture_output=True)


def test_make_showcase_says_what_to_do_and_that_works(own_model, sandbox_kind, tmp_path):
    own_model.script, output = team(worker(), router), tmp_path / "output"
    own = environment(**on_model(own_model), sandbox__kind=sandbox_kind, slack__bot_token="not passed on")
    with (
        output.open("w") as log,
        subprocess.Popen(
            ["make", "showcase"], cwd=ROOT, env=own, text=True, stdin=subprocess.PIPE, stdout=log, stderr=log
        ) as make,
    ):

        def shown(pattern):
            found = eventually(lambda: re.search(pattern, output.read_text()) or make.poll() is not None, 300)
            assert make.poll() is None, output.read_text()
            return found

        shown("Ctrl-C")
        print(shown(r"press Enter:\s+(.*)")[1], file=make.stdin, flush=True)
        pull = shown(r"http\S+/pulls/1")[0]
        login, password = shown(r"Open (\S+) and sign in as member-1, with the password (\S+)").groups()
        with client() as browser:
            browser.post(login, data={"user_name": "member-1", "password": password})
            assert "Fix due dates in December" in browser.get(pull).text
            assert browser.get(shown(r"signs you in once: (\S+)")[1], follow_redirects=True).is_success
        print("> @nightdesk !status", file=make.stdin, flush=True)
        shown(r"s1 is .*: Find out why")
        print("@nightdesk please fix the due dates", file=make.stdin, flush=True)
        shown("s2: waiting for review")
        with client() as browser:
            browser.post(login, data={"user_name": "member-1", "password": password})
            asked_for = browser.get(pull.removesuffix("1") + "2").text
        assert re.search(r'Requested by Member-1 in <a href="https://matrix.to/#/%21[^/]+/%24', asked_for)
    assert make.returncode == 0, output.read_text()
    for address in re.findall(r"http://[\d.:]+", output.read_text()):
        with socket.socket() as probe:
            assert probe.connect_ex(("127.0.0.1", urlsplit(address).port)), f"{address} is still served"


def test_make_showcase_with_no_model_says_what_to_export():
    ended = subprocess.run(["make", "showcase"], cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert (ended.returncode, "Export one of ANTHROPIC_API_KEY" in ended.stderr) == (2, True)
