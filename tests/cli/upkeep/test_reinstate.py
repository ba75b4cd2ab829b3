"""What may have been revoked after a backup stays off after a restore, until the operator turns it on."""

import subprocess
import zipfile

import pytest

from nightdesk.bench.model import call
from nightdesk.cli.upkeep.backups import suspension
from nightdesk.router.access import people, sign_in
from nightdesk.router.machines import pairing
from nightdesk.router.peers import registry
from nightdesk.shared.db.schema import Approval, Base, Grant, Host, Login, Machine, Session
from nightdesk.shared.domain.work import approvals, hosts
from tests.promises.test_state_machine import VAULT
from tests.support.scripts import run_and_report, team
from tests.support.service import NIGHTDESK, client, environment, eventually


def worker(request):
    if request.brief != "share":
        return run_and_report(request)
    return "Waiting." if request.step else call("share", thread="news", text="For everyone.")


@pytest.mark.long
def test_nothing_that_was_revoked_works_again_until_it_is_reinstated(new_service, own_model, tmp_path):
    own_model.script = team(worker)
    with new_service() as old:
        kept, gone = old.person("member-1"), old.person("member-2")
        old.http.put("/v1/secrets/DEPLOY", json={"value": "a-long-secret-value", "spaces": ["team"]}).raise_for_status()
        code = old.http.post("/v1/machines", json={"name": "laptop", "owner": "member-1"}).json()["code"]
        kept.say("share")
        (asked,) = eventually(lambda: kept.items("/v1/approvals"))
        old.run("backup", file := tmp_path / "desk.zip", check=True)

    new = new_service(name="new")
    said = new.run("restore", file).stdout
    for each in ("token:member-1", "token:member-2", "sign-in:", "secret:DEPLOY", "machine:laptop", asked["id"]):
        assert f"\n  {each}" in said
    assert "nightdesk reinstate --data" in said

    def works(person):
        with client(new.url, person.token) as http:
            return http.get("/v1/status").is_success

    def secret(thread):
        new.say("echo is-${DEPLOY:+set}", thread)
        return new.hears(thread)[-1]

    def approve():
        return new.http.post(f"/v1/approvals/{asked['id']}/approve", params={"sender": "member-1"})

    with new, (tmp_path / "laptop.log").open("w") as log:
        flags = [f"--url={new.url}", f"--code={code}", f"--data={tmp_path}/laptop"]
        laptop = subprocess.Popen([NIGHTDESK, "daemon", *flags], env=environment(), stdout=log, stderr=log)
        try:
            eventually(lambda: "nightdesk reinstate" in (tmp_path / "laptop.log").read_text())
            assert (works(kept), works(gone), secret("before")) == (False, False, "is-")
            assert "nightdesk reinstate" in approve().text
            advice = new.run("doctor", "--timeout=20").stdout
            for words in ("Off since a restore: token:member-1", "set metrics_token", "sandbox.disk_mb"):
                assert words in advice
            assert "--yes" in new.run("reinstate").stderr
            assert "not on the list" in new.run("reinstate", "--yes", "--except", "token:member-3").stderr
            assert not works(kept)

            assert "secret:DEPLOY" in new.run("reinstate", "--yes", "--except", "token:member-2").stdout
            assert (works(kept), works(gone), secret("after")) == (True, False, "is-set")
            assert approve().is_success
            eventually(lambda: new.get("/v1/machines")["items"][0]["online"])
        finally:
            laptop.kill()
            laptop.wait()
        assert works(new.person("member-2"))
        assert "nothing to turn on" in new.run("reinstate").stdout


def test_every_kind_of_grant_is_suspended_and_latest_suspends_none(story, command, tmp_path):
    session = story.starts("member-1", "A task", "main")

    def grant(tx):
        people.issue(tx, "member-1", None)
        pairing.identify(tx, "t" * 32, pairing.invite(tx, "laptop", "member-1"))
        VAULT.put(tx, "DEPLOY", "value", ["team"])
        tx.add(Login(name="email", target="mailto:nightdesk@example.com", sealed=VAULT.seal("{}"), busy_until=0))
        hosts.allow(tx, Host(space="team", pattern="example.com", access="open"))
        task, tool = tx.find(Session, session), {"server": "notes", "tool": "add"}
        asked = approvals.ask(tx, Approval(kind="tool", summary="add", text="", proposal=tool), task.audience[0])
        asked.state, asked.always = "approved", True

    def in_force(tx):
        found = [
            hosts.of_session(tx, tx.find(Session, session)),
            approvals.standing(tx, suspended=False),
            sign_in.identify(tx, cookie, "operator"),
        ]
        return [*map(bool, found), not tx.get(Machine, "laptop").suspended]

    story.write(grant)
    story.write(registry.add, "partner", None, None)
    cookie = story.write(sign_in.with_token, "operator", "operator")
    command("backup", file := tmp_path / "desk.zip", "--data", story.data)
    for flags, expected in ((["--latest"], True), ([], False)):
        command("restore", file, *flags, "--data", new := tmp_path / str(expected))
        story.move_to(new / "nightdesk.db")
        assert story.write(in_force) == [expected] * 4
    kinds = {mapper.class_ for mapper in Base.registry.mappers if issubclass(mapper.class_, Grant)}
    assert {type(entry.row) for entry in story.write(suspension.listed)} == kinds
    story.write(lambda tx: pairing.revoke(tx, tx.get(Machine, "laptop")))
    assert "laptop" not in command("reinstate", "--yes", "--data", new)
    assert story.write(in_force) == [True, True, True, False]


def test_a_backup_whose_settings_are_now_refused_says_how_to_restore_it(story, command, tmp_path):
    story.starts("member-1", "A task", "main")
    command("backup", file := tmp_path / "desk.zip", "--data", story.data)
    with zipfile.ZipFile(file, "a") as opened:
        opened.writestr("folder/nightdesk.toml", '[sandbox]\nallow_hosts = ["*.co.uk"]')
    refusal = command("restore", file, "--data", new := tmp_path / "new", refused=True)
    assert "the backup's nightdesk.toml: sandbox.allow_hosts" in refusal
    assert f"Write a {new}/nightdesk.toml" in refusal
    new.mkdir()
    (new / "nightdesk.toml").touch()
    assert "nightdesk.from-backup.toml" in command("restore", file, "--data", new)


def test_a_request_that_is_off_can_be_denied_again(story, command, tmp_path):
    session = story.starts("member-1", "A task", "main")

    def ask(tx):
        task = tx.find(Session, session)
        return approvals.ask(tx, Approval(kind="share", summary="post", text=""), task.audience[0], "member-1").ref

    asked = story.write(ask)
    command("backup", file := tmp_path / "desk.zip", "--data", story.data)
    command("restore", file, "--data", new := tmp_path / "new")
    story.move_to(new / "nightdesk.db")
    for word, state in (("approve", "pending"), ("deny", "denied")):
        story.hears("member-1", f"/{word} {asked}")
        assert story.write(lambda tx: tx.find(Approval, asked).state) == state
    assert "nothing to turn on" in command("reinstate", "--data", new)
