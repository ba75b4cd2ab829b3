"""Incidents through the real service and a real Alertmanager, with stand-ins for Slack and GitHub."""

import subprocess
import sys
from contextlib import ExitStack
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from nightdesk.bench.model import Failure, call
from nightdesk.bench.strict import prompt_tokens
from tests.router.service_jobs.test_mcp import listens
from tests.support import mcp_server
from tests.support.programs import free_port
from tests.support.scripts import Gate, acts, done, requests_of, team
from tests.support.service import eventually
from tests.support.services.forge_desk import COMMIT
from tests.support.services.github_server import GitHubServer
from tests.support.services.notices import Alertmanager
from tests.support.services.slack_server import SlackServer

pytestmark = pytest.mark.long

TOKEN = "alerts-token-for-tests"
PAGE = {"alertname": "CheckoutErrors", "severity": "critical"}
SETTINGS = """
home = "slack:CHOME"
slack.rooms.CHOME.mode = "investigate"
slack.rooms.CSUPPORT.mode = "investigate"
"""
REPORT = "Found: the last commit. Evidence: its test fails. Ruled out: the database. I suggest a revert."


def dispatches_everything(request):
    return [call("dispatch", triggers=[each["trigger"]], brief="Look into it.") for each in request.triggers]


def keeps_to_its_prompt(request):
    """Dispatches the first sign, attaches later ones, and ignores talk of lunch."""
    signs = [each["trigger"] for each in request.triggers if each.get("mode") and "Lunch" not in each["text"]]
    session = next((event["session"] for event in request.fresh if event.get("investigating")), None)
    if not signs:
        return "Nothing to do."
    return (
        call("attach", session=session, triggers=signs) if session else call("dispatch", triggers=signs, brief="Why?")
    )


@pytest.fixture
def on_call(new_either, tmp_path):
    """Starts the service, and an Alertmanager with this route."""

    def start(settings="", **route):
        slack, github = stack.enter_context(SlackServer()), stack.enter_context(GitHubServer(tmp_path / "github"))
        slack.add_room("CHOME"), slack.add_room("CSUPPORT")
        service = new_either(alerts__token=TOKEN, **slack.settings())
        (service.data / "nightdesk.toml").write_text(SETTINGS + settings + github.settings(mode="investigate"))
        stack.enter_context(service)
        github.hook_url = f"{service.url}/hooks/github"
        manager = stack.enter_context(Alertmanager(tmp_path, f"{service.url}/hooks/alerts", TOKEN, **route))
        return SimpleNamespace(service=service, slack=slack, github=github, manager=manager)

    with ExitStack() as stack:
        yield start


def delivered(manager):
    return manager.count("notification_requests_total") - manager.count("notification_requests_failed_total")


def posts(slack):
    return [(post["channel"], post["text"]) for post in slack.posts]


@pytest.mark.parametrize("router", [keeps_to_its_prompt, dispatches_everything])
def test_a_page_a_failed_build_and_a_complaint_are_one_investigation(on_call, own_model, router):
    def worker(request):
        if not request.step:
            return call("bash", command='echo "logs:${LOGS_KEY:+yes} deploy:${DEPLOY_KEY:-no}"; sleep 600')
        heard = [event["kind"] for event in request.events if "trigger" in event]
        if sorted(heard) != ["alert", "ci", "message", "message", "message"]:
            return "Waiting."
        return done(REPORT) if "deploy:no" in request.text else call("output", job="j1")

    own_model.script, night = team(worker, router), on_call()
    for name, flags in {"LOGS_KEY": ["--investigate"], "DEPLOY_KEY": []}.items():
        assert night.service.run("secret", "set", name, *flags, input=f"made-up-{name}").returncode == 0
    assert "LOGS_KEY: team, also for investigations" in night.service.run("secret", "list").stdout
    night.manager.send(PAGE)
    (acknowledgement,) = night.slack.hears(room="CHOME")
    assert "I'm investigating" in acknowledgement
    assert "Firing: CheckoutErrors" in acknowledgement
    night.github.ci_failure("main")
    night.slack.say("Checkout is down!", "CHOME")
    first = night.slack.say("Customers can't pay.", "CSUPPORT")
    night.slack.say("Payments fail for me too.", "CSUPPORT")
    assert night.slack.hears(first, "CSUPPORT") == [REPORT]
    if router is keeps_to_its_prompt:
        night.slack.say("Lunch?", "CSUPPORT")
    night.service.quiet()
    assert sorted((room, REPORT in text) for room, text in posts(night.slack)) == [
        ("CHOME", False),
        ("CHOME", True),
        ("CSUPPORT", True),
    ]
    (session,) = night.service.items("/v1/sessions")
    assert (session["state"], session["investigating"], session["speculative"]) == ("done", True, False)
    assert "logs:yes deploy:no" in requests_of(own_model, "worker")[-1].text


@pytest.mark.both_ways
def test_with_the_router_down_an_alert_that_resolves_first_is_told_what_was_found(on_call, own_model):
    def worker(request):
        if any(event.get("status") == "resolved" for event in request.events):
            return done("It resolved by itself. I had found a slow query.")
        return "Waiting." if request.step else call("bash", command="sleep 600", wait_seconds=600)

    own_model.script, night = team(worker, lambda request: Failure(503)), on_call()
    night.manager.send(PAGE)
    eventually(lambda: requests_of(own_model, "worker"))
    night.manager.send(PAGE, endsAt=datetime.now(UTC).isoformat())
    _, report = night.slack.hears(room="CHOME", count=2)
    assert report.endswith("I had found a slow query.")
    night.service.quiet()
    assert (len(night.slack.posts), len(night.service.items("/v1/sessions"))) == (2, 1)


@pytest.mark.both_ways
@pytest.mark.parametrize("group_by", ["alertname", "host"])
def test_a_storm_of_500_alerts_is_one_session_and_two_messages(on_call, own_model, group_by):
    def worker(request):
        if "have resolved" in request.text:
            return done(REPORT)
        return "Waiting." if request.step else call("start", command="sleep 600")

    def stored():
        return [each["text"] for each in night.service.items("/v1/triggers") if each["kind"] == "alert"]

    own_model.script = team(worker, dispatches_everything)
    night = on_call(group_by=[group_by], group_interval="2s", repeat_interval="1h")
    storm = [PAGE | {"host": f"web-{number}"} for number in range(500)]
    night.manager.send_all(storm)
    eventually(lambda: len(texts := stored()) == 500 or any("(500 firing)" in text for text in texts))
    eventually(lambda: requests_of(own_model, "worker"))
    # It sends no resolution for a notification whose answer it did not wait for.
    eventually(lambda: delivered(night.manager) >= len({each[group_by] for each in storm}))
    night.manager.send_all(storm, endsAt=datetime.now(UTC).isoformat())
    assert REPORT in night.slack.hears(room="CHOME", count=2)[1]
    night.service.quiet()
    assert (len(night.service.items("/v1/sessions")), len(night.service.messages())) == (1, 2)
    assert len(requests_of(own_model, "router")) <= 2
    assert len(asked := requests_of(own_model, "worker")) <= 12
    assert prompt_tokens(asked[-1].body) < 16_000


def test_alertmanager_gives_up_on_no_page_of_a_burst(on_call, own_model):
    """What it gives up on waits for the group's next interval."""
    own_model.script = team(lambda request: done(REPORT), dispatches_everything)
    manager = on_call(group_by=["host"], group_interval="1h", repeat_interval="2h").manager
    manager.send_all([PAGE | {"host": f"web-{number}"} for number in range(500)])
    eventually(lambda: delivered(manager) == 500 or manager.count("notifications_failed_total"))
    assert manager.count("notifications_failed_total") == 0


@pytest.fixture
def logs(tmp_path):
    """The settings of a real MCP server."""
    port = free_port()
    with subprocess.Popen([sys.executable, mcp_server.__file__, str(port)], cwd=tmp_path) as server:
        try:
            eventually(lambda: listens(port))
            own = f'url = "http://127.0.0.1:{port}/mcp", token = "{mcp_server.TOKEN}"'
            yield f'mcp.logs = {{description = "Logs", {own}, allow = ["*"], investigate = ["repeat"]}}\n'
        finally:
            server.kill()


def test_it_reads_a_real_mcp_server_and_reports_once_though_the_service_is_killed(on_call, own_model, logs):
    calls = [
        call("mcp_tools", server="logs"),
        call("mcp_call", server="logs", tool="add_note", arguments={"text": "Changed."}),
        call("mcp_call", server="logs", tool="repeat", arguments={"text": "slow ", "times": 2}),
    ]

    def worker(request):
        return calls[request.step] if request.step < len(calls) else gate.holding(done(REPORT))(request)

    gate = Gate()
    own_model.script, night = team(worker, dispatches_everything), on_call(logs)
    night.manager.send(PAGE)
    gate.wait()
    night.slack.hears(room="CHOME")
    night.service.kill()
    gate.open()
    night.service.start()
    assert REPORT in night.slack.hears(room="CHOME", count=2)[1]
    night.service.quiet()
    listed, refused, read = {each.step: each.results[0] for each in requests_of(own_model, "worker")[1:]}.values()
    assert ("repeat" in listed, "add_note" in listed) == (True, False)
    assert ("may call only: repeat" in refused, "slow slow" in read) == (True, True)
    assert (len(night.service.items("/v1/sessions")), len(night.service.messages())) == (1, 2)


def test_its_pull_request_and_its_issue_wait_for_a_member(on_call, own_model):
    def story(request):
        yield call("checkout", repository=repository)
        yield call("bash", command=COMMIT.format(repository, "Revert"))
        yield call("comment", repository=repository, title="Checkout fails", text="Since noon.")
        yield call("open_pull_request", repository=repository, title="Revert")
        yield done(REPORT)

    def approve(number):
        eventually(lambda: any(f"/approve a{number}" in text for _, text in posts(night.slack)))
        assert (night.github.branches(), night.github.pulls(), len(night.github.issues)) == (["main"], [], number - 1)
        night.slack.say(f"/approve a{number}", "CHOME")

    own_model.script, night = team(acts(story), dispatches_everything), on_call()
    repository = night.github.repository
    night.manager.send(PAGE)
    approve(1)
    eventually(lambda: any(REPORT in text for _, text in posts(night.slack)))
    approve(2)
    (pull,) = eventually(night.github.pulls)
    eventually(lambda: any(pull["html_url"] in text for _, text in posts(night.slack)))
