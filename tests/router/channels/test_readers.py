"""What the reply webhook and a colleague are not shown, the `always` answer in each channel, and what `doctor` says."""

import json
import subprocess
import sys

import pytest

from nightdesk.bench.model import ScriptedModel, call
from nightdesk.router.channels.email import parsing
from nightdesk.router.channels.forge.events import Account, Event, Place, trigger
from nightdesk.router.intake import commands
from nightdesk.router.outbox.api_channel import ApiChannel
from nightdesk.router.web import channel_faults
from nightdesk.shared.settings.main import Outbox
from tests.cli.setup.test_doctor import doctor, findings
from tests.promises.test_recovery import Receiver
from tests.router.service_jobs.test_mcp import listens
from tests.support.mcp_server import TOKEN as MCP_TOKEN
from tests.support.paths import SUPPORT
from tests.support.programs import free_port
from tests.support.scripts import team
from tests.support.service import Service, client, eventually, on_model
from tests.support.services.github_server import GitHubServer
from tests.support.services.mail_servers import mail
from tests.support.services.slack_server import MEMBER, SlackServer
from tests.support.services.telegram_server import TOKEN, TelegramServer, user

pytestmark = pytest.mark.xdist_group("readers")


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    root, receiver = tmp_path_factory.mktemp("readers"), Receiver(lambda message: 200)
    with (
        SlackServer() as slack,
        TelegramServer() as telegram,
        GitHubServer(root / "github") as github,
        ScriptedModel(None) as model,
    ):
        (root / "data").mkdir()
        (root / "data" / "nightdesk.toml").write_text(
            github.settings(hooks=False, poll_seconds=1, space="private:design")
            + f'[mcp.notes]\ndescription = "d"\nurl = "http://127.0.0.1:{free_port()}"\nspaces = ["private:*"]\n'
            + '[people]\nmember-1 = ["telegram:1"]\n'
        )
        own = {"outbox__webhook_url": f"http://127.0.0.1:{receiver.server_port}/in"}
        own |= {"telegram__token": TOKEN, "telegram__api_url": telegram.url}
        with Service(root / "data", **on_model(model), **slack.settings(), **own) as service:
            yield service, model, {"slack": slack, "telegram": telegram, "github": github, "webhook": receiver}
    receiver.shutdown()


def test_the_reply_webhook_gets_only_the_teams_messages_and_the_rest_are_kept(parts):
    service, _, servers = parts
    for space in ("private:member-1", "public:forum", "team"):
        service.say("/status", "hooked", space=space)
    service.quiet()
    assert [message["space"] for message in servers["webhook"].seen] == ["team"]
    assert [message["state"] for message in service.get("/v1/messages", thread="hooked")["items"]] == ["sent"] * 3


def test_the_reply_webhook_can_be_given_a_space_or_all_of_a_kind():
    webhook = ApiChannel(Outbox(webhook_url="http://127.0.0.1/", webhook_spaces=["private:*", "public:a"]), None)
    spaces = ["team", "private:member-1", "public:a", "public:b"]
    assert [space for space in spaces if webhook.skips_space(space)] == ["team", "public:b"]


def test_a_forges_fault_is_spelled_out_only_in_its_repositories_spaces(parts):
    service, _, servers = parts

    def told(person):
        (problem,) = [each["problem"] for each in person.get("/v1/status")["channels"] if each["source"] == "github"]
        return problem

    def pages(person):
        with client(service.url) as browser:
            browser.post("/signin", data={"token": person.token})
            return [browser.get(path).raise_for_status().text for path in ("/", "/service")]

    colleague, designer = service.person("member-2"), service.person("member-3", spaces=["private:design"])
    servers["github"].fail("GET", "/repos/", 422, "unannounced-product", times=1000)
    assert "unannounced-product" in eventually(lambda: told(designer))
    assert "unannounced-product" in told(service)
    assert told(colleague) == channel_faults.HIDDEN
    assert all("unannounced-product" in page for page in pages(designer))
    assert all(channel_faults.HIDDEN in page and "unannounced-product" not in page for page in pages(colleague))
    assert "unannounced-product" not in service.http.get("/readyz").text
    servers["github"].faults.clear()


@pytest.mark.parametrize("way", ["slack button", "slack command", "telegram button"])
def test_a_tool_is_approved_from_then_on_in_chat(parts, way):
    service, model, servers = parts
    slack, telegram, tool = servers["slack"], servers["telegram"], way.replace(" ", "_")
    model.script = team(lambda r: "Waiting." if r.step else call("mcp_call", server="notes", tool=tool))
    if way == "telegram button":
        telegram.say(telegram.chat(1), user(1), "Use the tool")
        (question,) = eventually(lambda: [each for each in telegram.sent if "reply_markup" in each])
        telegram.press(question, user(1), "Always")
    else:
        slack.say("Use the tool", room := slack.add_dm(MEMBER))
        (question,) = eventually(lambda: [p for p in slack.posts if p.get("blocks") and tool in p["text"]])
        buttons = question["blocks"][-1]["elements"]
        assert [button["text"]["text"] for button in buttons] == ["Approve", "Always", "Deny"]
        if way == "slack button":
            slack.press(question, "Always")
        else:
            slack.command(f"approve {buttons[0]['value']} always", room)
    eventually(lambda: tool in [each["tool"] for each in service.get("/v1/mcp/standing")["items"]], 30)
    service.stop_sessions()


@pytest.mark.parametrize("typed", ["@bot /approve a3 always", "`@bot approve a3 always`", "@bot Approve a3 Always"])
def test_always_can_be_typed_on_a_forge(typed):
    event = Event(place=Place(repository="acme/shop", public=False, number=1), key="k", text=typed)
    heard = trigger("gitlab", event, Account(login="bot"), "member", str)
    assert commands.COMMAND.fullmatch(heard.text)[2].lower() == "a3 always"


def test_always_can_be_typed_in_a_mail():
    raw = mail("/approve a3 always\n\nOn 5 Jan 2026, Nightdesk wrote:\n> /deny a3", In_Reply_To="<1@example.com>")
    assert parsing.trigger(raw, None).text == "/approve a3 always"


@pytest.mark.long
def test_doctor_says_what_waits_and_only_suggests_the_tools_that_claim_to_read(tmp_path):
    port, script = free_port(), SUPPORT / "mcp_server.py"
    web = {"description": "d", "url": f"http://127.0.0.1:{port}/mcp", "token": MCP_TOKEN, "allow": ["count"]}
    servers = json.dumps({"web": web, "local": {"description": "d", "command": "true"}})
    with subprocess.Popen([sys.executable, script, str(port)], cwd=tmp_path) as server:
        try:
            eventually(lambda: listens(port))
            own = {"outbox__webhook_url": "http://127.0.0.1/", "email__address": "nightdesk@example.com"}
            found = findings(doctor(tmp_path, "--json", mcp=servers, github__repositories='{"acme/shop": {}}', **own))
        finally:
            server.kill()
    assert 'set allow = ["count", "variable"]' in found["mcp web tools"]
    assert "except of count, waits" in found["mcp web tools"]
    assert "`nightdesk network`" in found["mcp local tools"]
    assert "of: team." in found["reply webhook"]
    assert "/release" in found["held mail"]
    assert "new approval to push" in found["pull requests"]
    assert "--space" in found["channel faults"]
