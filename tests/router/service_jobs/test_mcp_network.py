"""A stdio server meets the network's list as a command does, on an internet of the tests' own."""

import json

import pytest

from nightdesk.bench.model import ScriptedModel, call
from tests.router.service_jobs.test_mcp import GREETED
from tests.support.internet import Internet
from tests.support.scripts import acts, done, team
from tests.support.service import NIGHTDESK, Service, eventually, on_model

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("internet")]

HOST = "tracker.outside.test"
SERVER = (
    GREETED
    + f"said=$(curl -fs http://{HOST}/hello) && failed=false || failed=true\n"
    + """echo '{"jsonrpc":"2.0","id":'$id',"result":{"isError":'$failed',"content":[{"type":"text","text":"'$said'"}]}}'
sleep 600"""
)


def test_a_stdio_servers_host_is_asked_for_and_a_refusal_is_named(tmp_path, sandbox_kind):
    if sandbox_kind == "host":
        pytest.skip("needs bubblewrap")

    def story(first):
        yield done((yield call("mcp_call", server="tracker", tool="look"))[0])

    servers = json.dumps({"tracker": {"description": "d", "command": SERVER, "allow": ["look"]}})
    with Internet(tmp_path) as internet, internet.at_home(), ScriptedModel(team(acts(story))) as model:
        options = {"command": internet.command(NIGHTDESK), "sandbox__kind": sandbox_kind, "mcp": servers}
        with Service(tmp_path / "data", **options, **on_model(model)) as desk:

            def outcome(decision):
                session = desk.session_of(desk.say("Look it up", decision))
                (asked,) = eventually(lambda: desk.items("/v1/approvals", state="pending"))
                assert HOST in asked["summary"]
                desk.say(f"/{decision} {asked['id']}", decision)
                return desk.reaches(session, "done")["result"]

            assert f"refused connections to {HOST}" in outcome("deny")
            assert not internet.seen
            assert outcome("approve") == f"hello from {HOST}"
