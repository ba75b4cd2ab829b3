"""The audit log: what is recorded, who may read it, and that nothing changes it."""

import asyncio
import csv
import io
import json
import re
import secrets
import sqlite3
from contextlib import closing
from typing import get_args

import pytest
import sqlalchemy as sa

from nightdesk.bench.model import call
from nightdesk.router.access import sign_in
from nightdesk.router.web.dashboard.app import PAGES
from nightdesk.router.web.dashboard.pages.audit import WORDS
from nightdesk.shared.base.broker import LocalBroker
from nightdesk.shared.db.database import Store, create_engine
from nightdesk.shared.db.migrate import migrate
from nightdesk.shared.db.schema import AuditEntry, Memory
from nightdesk.shared.domain.history import audit
from nightdesk.shared.domain.team import memories
from tests.support.paths import ROOT
from tests.support.scripts import done, play, team
from tests.support.service import client, eventually


def entries(desk, **wanted):
    lines = desk.http.get("/v1/audit/export", params=wanted).raise_for_status().text.splitlines()
    return list(map(json.loads, lines))


def operators_browser(desk, name):
    browser = client(desk.url)
    browser.get(desk.http.post("/v1/links", params={"sender": name}).json()["path"])
    return browser


@pytest.mark.both_ways
def test_each_act_is_recorded_once_with_who_did_it_and_none_of_its_words(desk, model, people):
    me, other = people
    model.script = team(play(call("share", thread="news", text="some-private-words"), done("Shared.")))
    me.say("Tell the team")
    (approval,) = eventually(lambda: me.items("/v1/approvals", state="pending"))
    held = desk.say("an outsider's words", role="outsider", sender="stranger", space=other.space)
    secret, host, before = f"S{secrets.token_hex(4).upper()}", f"{me.name}.example.com", len(entries(desk))

    assert other.http.post(f"/v1/approvals/{approval['id']}/approve").status_code == 404
    me.say(f"/approve {approval['id']}")
    for _ in range(2):
        other.http.post(f"/v1/triggers/{held}/release").raise_for_status()
        me.http.post("/v1/halt").raise_for_status()
    desk.http.post("/v1/resume")
    desk.http.put(f"/v1/secrets/{secret}", json={"value": "a-secret-value", "spaces": [me.space]})
    desk.http.delete(f"/v1/secrets/{secret}")
    me.http.post("/v1/network/hosts", json={"host": host, "space": me.space})
    me.http.delete("/v1/network/hosts", params={"host": host, "space": me.space})
    me.http.post("/v1/machines", json={"name": me.name, "owner": me.name})
    me.http.post(f"/v1/machines/{me.name}/revoke")
    for _ in range(2):
        memory = me.http.post("/v1/memories", json={"text": "some words", "space": me.space}).json()["id"]
    me.run("mem", "edit", memory, "other words")
    me.run("mem", "delete", memory)
    browser = client(desk.url)
    page = browser.post("/signin", data={"token": me.token}, follow_redirects=True).text
    browser.post("/v1/signout", headers={"X-CSRF-Token": re.search(r'name="csrf" content="(\w+)"', page)[1]})
    operators_browser(desk, "a-user")
    desk.person(other.name)
    desk.http.post(f"/v1/people/{other.name}/revoke")

    found = entries(desk)[before:]
    assert [(each["actor"], each["via"], each["action"], each["subject"]) for each in found] == [
        (me.name, "api", "approved", approval["id"]),
        (other.name, "api", "released", held),
        (me.name, "api", "halted", None),
        ("operator", "api", "resumed", None),
        ("operator", "api", "secret-set", secret),
        ("operator", "api", "secret-removed", secret),
        (me.name, "api", "host-allowed", host),
        (me.name, "api", "host-removed", host),
        (me.name, "api", "machine-invited", me.name),
        (me.name, "api", "machine-revoked", me.name),
        (me.name, "api", "memory-added", memory),
        (me.name, "api", "memory-changed", memory),
        (me.name, "api", "memory-forgotten", memory),
        (me.name, "dashboard", "signed-in", me.name),
        (me.name, "dashboard", "signed-out", me.name),
        ("operator", "dashboard", "signed-in", "a-user"),
        ("operator", "api", "token-issued", other.name),
        ("operator", "api", "person-revoked", other.name),
    ]
    assert not re.search(f"words|a-secret-value|{me.token}", json.dumps(found))
    for route in ("/v1/audit", "/v1/audit/export"):
        assert (me.http.get(route).status_code, client(desk.url).get(route).status_code) == (403, 401)


@pytest.mark.both_ways
def test_stopping_cancelling_and_applying_are_recorded_whichever_way_they_are_asked_for(desk, model, people):
    me, later = people[0], call("schedule", text="later", cron="0 9 1 1 *")
    model.script = team(play(later, later, call("report", text="Go on?", wait=True)))
    first, second = (me.session_of(me.say("Plan it", thread)) for thread in ("first", "second"))
    eventually(lambda: len(me.items("/v1/schedules")) == 4)
    one, other, *_ = (each["id"] for each in me.items("/v1/schedules"))
    before = len(entries(desk))
    for _ in range(2):
        me.run("stop", first)
        me.say(f"/stop {second}")
        me.http.delete(f"/v1/schedules/{one}")
        me.say(f"/cancel {other}")
    me.http.post(f"/v1/sessions/{first}/applied", json={"state": "a" * 40}).raise_for_status()
    assert [(each["actor"], each["action"], each["subject"]) for each in entries(desk)[before:]] == [
        (me.name, "session-stopped", first),
        (me.name, "session-stopped", second),
        (me.name, "schedule-cancelled", one),
        (me.name, "schedule-cancelled", other),
        (me.name, "changes-applied", first),
    ]


def test_refused_sign_ins_are_recorded_up_to_a_limit_that_one_means_cannot_take_from_another(world):
    def refused():
        return [each.detail for each in world.rows(AuditEntry) if each.action == "sign-in-refused"]

    for _ in range(sign_in.REFUSALS_AN_HOUR + 5):
        assert world.write(sign_in.with_token, "wrong", "right") is None
    assert world.write(sign_in.with_link, "wrong", "right") is None
    token = {"means": "token"}
    assert refused() == [*[token] * (sign_in.REFUSALS_AN_HOUR - 1), token | {"at_limit": True}, {"means": "link"}]
    world.now += 3601
    world.write(sign_in.with_token, "wrong", "right")
    assert refused()[sign_in.REFUSALS_AN_HOUR + 1 :] == [token]


@pytest.mark.both_ways
def test_any_page_or_route_that_shows_an_operator_private_words_records_that_once(desk, people):
    """It tries every page and every route that reads, so it covers new ones too."""
    me, bystander = people
    marker = f"marker{secrets.token_hex(4)}"
    bystander.say("echo unrelated")
    session = me.session_of(trigger := me.say(f"echo {marker}", thread := f"thread-{me.name}"))
    me.hears(thread)
    me.http.post("/v1/memories", json={"text": marker, "space": me.space}).raise_for_status()
    assert not entries(desk, action="private-space-opened", subject=me.space)

    browser, shown = operators_browser(desk, user := f"user-{me.name}"), set()
    routes = [path for path, methods in desk.get("/openapi.json")["paths"].items() if "get" in methods]
    readers = [path for path in routes if path.startswith("/v1") and path != "/v1/events"]
    for path in (re.sub(r"{\w+}", ref, path) for path in (*PAGES, *readers) for ref in (session, trigger)):
        asked = {"q": marker, "thread": thread, "space": me.space, "limit": 1000 if "search" not in path else 10}
        if marker in browser.get(path, params=asked if path.startswith("/v1") else {}).text:
            shown.add(path)
    if marker in desk.http.post(f"/v1/sessions/{session}/stop").text:
        shown.add(f"/v1/sessions/{session}/stop")
    with desk.http.stream("GET", "/v1/events", headers={"Last-Event-ID": "0"}) as stream:
        assert any(marker in line for line in stream.iter_lines())
    assert shown >= {f"/sessions/{session}", "/triggers", "/mind", "/v1/search", f"/v1/trajectories/{session}/steps"}

    found = entries(desk, action="private-space-opened", subject=me.space)
    paths = [each["detail"]["path"] for each in found]
    assert {*shown, "/v1/events"} <= set(paths)
    assert len(paths) == len(set(paths))
    assert not {"/v1/status", "/v1/people", "/v1/usage", "/audit"} & set(paths)
    assert {(each["actor"], each["acting_as"]) for each in found} == {("operator", user), ("operator", None)}
    theirs = entries(desk, action="private-space-opened", subject=bystander.space)
    assert not {"/v1/search", f"/sessions/{session}"} & {each["detail"]["path"] for each in theirs}


@pytest.mark.long
def test_a_private_space_is_not_shown_while_its_opening_cannot_be_recorded(new_service):
    with new_service() as desk:
        private, open_to_all = (desk.say("Hello", space=space, kind="join") for space in ("private:member-1", "team"))
        with closing(sqlite3.connect(desk.data / "nightdesk.db", timeout=60)) as other:
            other.execute("BEGIN IMMEDIATE")
            assert desk.http.get(f"/v1/triggers/{open_to_all}").status_code == 200
            assert desk.http.get(f"/v1/triggers/{private}").status_code == 503
        eventually(lambda: desk.http.get(f"/v1/triggers/{private}").is_success)
        assert len(entries(desk, action="private-space-opened")) == 1


def test_the_export_and_the_command_give_what_the_list_does(desk):
    operators_browser(desk, hostile := f'=SUM(1,"{secrets.token_hex(4)}")\x1b[2J\nmore')
    (entry,) = desk.get("/v1/audit", actor=hostile)["items"]
    assert entries(desk, actor=hostile, since=entry["ts"][:19] + "Z") == [entry]
    assert entries(desk, actor=hostile, until=entry["ts"][:19] + "Z") == []
    (row,) = csv.DictReader(
        io.StringIO(desk.http.get("/v1/audit/export", params={"actor": hostile, "format": "csv"}).text)
    )
    assert row == entry | {"subject": f"'{hostile}", "acting_as": f"'{hostile}", "space": "", "detail": row["detail"]}
    assert json.loads(row["detail"]) == {"means": "link"}

    def printed(*flags):
        return desk.run("audit", "--actor", hostile, "--since", "1h", *flags).stdout

    assert json.loads(printed("--json")) == entry
    assert re.fullmatch(rf"{entry['id']} [-\d: ]+ operator as =SUM.*: signed-in .*, means link\)\n", printed())
    assert printed("--csv").startswith("id,ts,actor,action,subject,")
    assert "\x1b" not in printed() + printed("--csv")
    assert "signed-in" in desk.run("audit", "--action", "sign-in").stderr
    assert desk.http.get("/v1/audit", params={"since": "yesterday"}).status_code == 422


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_the_database_refuses_to_change_an_entry_and_every_way_of_reading_is_watched(kind, request, tmp_path):
    address = tmp_path / "db" if kind == "sqlite" else request.getfixturevalue("postgres").new_database()
    migrate(engine := create_engine(address, 15))
    store, told = Store(engine, LocalBroker()), []

    async def witness(spaces):
        told.append(spaces)

    def for_bookkeeping(tx):
        with tx.everywhere():
            tx.rows(Memory)

    async def use():
        await store.write(audit.record, "halted")
        await store.write(lambda tx: memories.add(tx, "private:a", "fact", "a", source="a", person="a"))
        for read in (
            *(lambda tx, way=way: getattr(tx, way)(Memory) for way in ("rows", "copies", "peek", "first")),
            lambda tx: tx.get(Memory, 1),
            lambda tx: tx.scalars(sa.select(Memory)).all(),
            for_bookkeeping,
        ):
            await store.watched_by(witness).read(read)

    asyncio.run(use())
    assert told == [{"private:a"}] * 6 + [set()]
    for change in ("UPDATE audit SET actor = 'a'", "DELETE FROM audit", *["TRUNCATE audit"] * (kind != "sqlite")):
        with engine.connect() as connection, pytest.raises(sa.exc.DBAPIError, match="append-only"):
            connection.exec_driver_sql(change)
    store.close()


def test_every_action_has_words_on_the_page_and_a_place_in_the_manual():
    manual = (ROOT / "docs/reference/audit-log.md").read_text()
    assert {action for action in WORDS if f"`{action}`" in manual} == set(get_args(audit.Action))
