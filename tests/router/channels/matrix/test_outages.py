"""Downtime, kills, a failing homeserver and wrong settings. Each test has a service of its own."""

import pytest

from nightdesk.router.channels.matrix.sending import READERS_CHANGED
from tests.cli.setup.test_doctor import doctor, findings
from tests.router.channels.matrix.conftest import Office
from tests.router.channels.slack.test_slack import repeats
from tests.router.outbox.conftest import plans, post
from tests.support.scripts import Gate
from tests.support.service import eventually
from tests.support.services.synapse_server import SERVER, Gateway

pytestmark = pytest.mark.xdist_group("synapse")


@pytest.fixture
def office(synapse, new_service, own_model):
    office, own_model.script = Office(synapse), repeats
    office.desk, office.model = new_service(), own_model
    with Gateway(synapse) as office.gateway:
        (office.desk.data / "nightdesk.toml").write_text(office.settings(url=office.gateway.url))
        yield office


def test_what_was_said_while_it_was_down_is_answered_once_and_to_the_readers_of_that_time(office):
    one, room = office.one, office.room(joined=False)
    office.agent.join(room)
    office.ask(room, "before the first start")
    with office.desk as desk:
        dm = office.dm()
        office.hears(room, office.ask(room, "live"))
        desk.kill()
        office.ask(room, "first of many")
        for number in range(120):  # more than one answer of the server's holds
            one.say(room, f"talk {number}")
        one.redact(room, office.ask(room, "taken back"))
        last = office.ask(room, "last of many")
        one.say(dm, "just between us")
        one.invite(dm, office.guest)
        new = office.room(joined=False)
        early = office.ask(new, "in a new room")
        desk.start()
        office.hears(room, last)
        assert (office.hears(new, early), office.hears(dm)) == (["re: in a new room"], [READERS_CHANGED])
        assert [text for text in office.said(room) if "talk" not in text] == [
            "re: live",
            "re: first of many",
            "re: last of many",
        ]
        assert office.trigger("just between us")["space"] == "private:member-1"
        assert sum(each["text"].startswith("talk") for each in office.everything("triggers")) == 120


def test_a_failing_room_or_invitation_holds_up_no_other_and_a_refused_token_is_waited_out(office):
    gateway = office.gateway
    with office.desk as desk:
        broken, sound = office.room(), office.room()
        gateway.before = lambda method, path: (502, {}) if f"{broken}/" in path or path.endswith("/join") else None
        held, later = office.ask(broken, "held up"), office.room(joined=False)
        eventually(lambda: "HTTP 502" in str(office.problem) and "could not be answered" in desk.log)
        assert office.hears(sound, office.ask(sound, "goes on")) == ["re: goes on"]
        desk.kill()
        gateway.before = lambda method, path: None
        desk.start()
        assert office.hears(broken, held) == ["re: held up"]
        office.one.sees(later, office.agent)
        eventually(lambda: not office.problem)

        office.model.script = (gate := Gate()).holding(repeats)
        asked = office.ask(sound, "patience")
        gate.wait()
        office.agent.api("POST", "logout")
        gate.open()
        eventually(lambda: "Answers are waiting" in str(office.problem))
        assert "matrix.token" in office.problem
        desk.kill()
        desk.settings["matrix__token"] = office.agent.sign_in()
        desk.start()
        assert office.hears(sound, asked) == ["re: patience"]


def test_the_servers_rate_limit_loses_and_repeats_nothing(office):
    (office.desk.data / "nightdesk.toml").write_text(office.settings())
    with office.desk as desk:
        room = office.room()
        office.synapse.slow_down(office.agent)
        for number in range(6):
            office.ask(room, f"number {number}")
        eventually(lambda: len(office.said(room)) >= 6)
        assert sorted(office.said(room)) == [f"re: number {number}" for number in range(6)]
        assert "rate limit was reached" in desk.log


def test_one_whose_access_has_ended_can_neither_ask_nor_invite_and_is_sent_no_post(office):
    with office.desk as desk:
        dm = office.dm(office.two)
        desk.person("member-2")
        assert desk.run("person", "revoke", "member-2").returncode == 0
        office.two.say(dm, "one more thing")
        assert office.trigger("one more thing")["reason"] == "outsider"
        declined = office.two.sees(office.two.make_room(office.agent), office.agent, "leave")
        assert declined["reason"] == "Your access has ended."
        office.model.script = plans(post("member-2", "The new plan."))
        office.one.say(own := office.dm(), "tell member-2: The new plan.")
        office.hears(own)
        office.one.say(own, "approve a1")
        failed = lambda: [each["error"] for each in office.everything("messages") if each["state"] == "failed"]  # noqa: E731
        assert "member-2's access has ended" in eventually(failed)[0]
        assert not [text for text in office.hears(dm, by=office.two) if "new plan" in text]


def test_a_restored_backup_takes_no_request_again(office, new_service, tmp_path):
    with office.desk as desk:
        room = office.room()
        office.hears(room, office.ask(room, "before"))
        desk.quiet()
        assert desk.run("backup", tmp_path / "desk.zip").returncode == 0
        office.hears(room, office.ask(room, "since"))
    office.desk = new_service(name="restored")
    restored = office.desk.run("restore", tmp_path / "desk.zip")
    assert restored.returncode == 0, restored.stderr
    paths = []
    office.gateway.before = lambda method, path: paths.append(path)
    with office.desk:
        eventually(lambda: [path for path in paths if "since=" in path])
        office.hears(room, office.ask(room, "after"))
        assert office.said(room) == ["re: before", "re: since", "re: after"]
        assert [each["text"] for each in office.everything("triggers")] == ["before", "after"]


def test_a_whole_server_can_be_the_team(office):
    shut = office.room(joined=False, preset="public_chat", creation_content={"m.federate": False})
    wide = office.room(joined=False, preset="public_chat")
    settings = office.settings(servers=[SERVER])
    (office.desk.data / "nightdesk.toml").write_text(f'home = "matrix:{shut}"\n{settings}')
    with office.desk as desk:
        for room in (shut, wide):
            office.guest.join(room)
            assert office.hears(room, office.ask(room, f"in {room}", office.guest)) == [f"re: in {room}"]
        assert [office.trigger(f"in {room}")["space"] for room in (shut, wide)] == ["team", f"public:matrix/{wide}"]
        assert office.trigger(f"in {shut}")["sender"] == f"matrix:{office.guest.id}"
        desk.quiet()


def test_doctor_names_each_fault_and_posts_nothing(synapse, tmp_path):
    office = Office(synapse)
    sound, shared, absent = office.room(joined=False), office.room(office.guest, joined=False), office.one.make_room()
    locked = office.room(joined=False, state={"m.room.encryption": {"algorithm": "m.megolm.v1.aes-sha2"}})
    for room in (sound, shared, locked):
        office.agent.join(room)

    def finding(text, **settings):
        (tmp_path / "nightdesk.toml").write_text(text)
        result = doctor(tmp_path, "--json", **settings)
        assert office.agent.token not in result.stdout
        return findings(result)["matrix"]

    usual = office.settings({sound: {"space": "team"}, shared: {}})
    assert finding(usual, home=f"matrix:{sound}").startswith(f"ok: Set up as {office.agent.id}.")
    assert f"{office.guest.id} is not a member" in finding(usual, home=f"matrix:{shared}")
    assert f"I am not in {absent}" in finding(office.settings({absent: {}}))
    assert f"{locked} is encrypted" in finding(office.settings({locked: {}}))
    assert "does not take the token" in finding(usual, matrix__token="syt_wrong")
    assert "its own account" in finding(usual, matrix__token=office.one.token)
    assert "check matrix.url" in finding(usual, matrix__url=f"{synapse.url}/elsewhere")
    assert "Nobody is a member" in finding("", matrix__url=synapse.url, matrix__token=office.agent.token)
    assert office.one.events(sound, office.agent) == []
