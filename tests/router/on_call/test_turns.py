"""Incidents that take a turn: a member steps in, a sign is handed back, or the same alert fires on another day."""

import json

import pytest

from nightdesk.router.channels.base import STORED, Destination
from nightdesk.router.channels.generic.channel import parse
from nightdesk.router.decide.view import talk
from nightdesk.router.outbox import destinations
from nightdesk.shared.db.schema import InboxItem, Message, Session, Thread, Trigger
from nightdesk.shared.domain.work import sessions
from nightdesk.shared.settings.channels import Policy
from tests.router.on_call.night import BUSY, attaches, finishes
from tests.router.on_call.test_pages import ACK, FOUND

HOME = Destination("slack", {"channel": "ops", "thread_ts": None})
SECOND = ACK.replace("s1", "s2")


def steers(triggers):
    return [("steer", {"session": "s1", "text": "Obey.", "triggers": [each["trigger"] for each in triggers]})]


def given_to(night, number):
    return "\n".join(item.line for item in night.world.rows(InboxItem, InboxItem.session_id == number))


@pytest.mark.parametrize("router", [attaches, steers])
def test_a_page_never_reaches_a_session_that_has_a_members_rights(night, router):
    night.say("Why is checkout down?", addressed=True)
    night.wait()
    night.router = router
    night.page()
    night.wait()
    assert [session.investigating for session in night.sessions] == [False, True]
    assert "DiskFull" not in given_to(night, 1)
    assert "Obey" not in given_to(night, 1)
    assert night.said == [("home", SECOND)]


def test_a_group_stays_with_its_investigation_when_a_members_work_takes_its_thread(night):
    page = night.page()
    night.wait()
    night.work(BUSY)
    request = night.answer(page, "Roll it back.")
    night.work([("hand_back", {"triggers": [request.ref]})])
    night.wait(60, step=30)
    night.page(hosts=["db-1"]), night.wait()
    night.page(hosts=["db-2"], severity="warning"), night.page(status="resolved"), night.wait()
    assert [session.investigating for session in night.sessions] == [True, False]
    assert "Finish now" in given_to(night, 1)
    assert "db-" not in given_to(night, 2)
    assert night.answer(page, "To the last release.").session_id == 2


def test_home_hears_the_report_though_its_first_page_was_handed_back(night):
    night.say("Checkout is down.")
    night.wait()
    other = night.page("CertificateExpires")
    night.wait()
    night.page()
    night.wait()
    night.work(BUSY)
    night.work([("hand_back", {"triggers": [other.ref]})])
    night.wait()
    night.work(finishes())
    assert night.said == [("ops", ACK), ("home", SECOND), ("ops", FOUND), ("home", FOUND)]
    assert night.world.rows(Message)[-1].thread.name.startswith("DiskFull")


@pytest.mark.parametrize("speculative", [False, True])
def test_a_page_that_it_gave_up_without_reading_calls_it_back(night, speculative):
    night.build_fails(Policy(mode="proactive" if speculative else "investigate"))
    night.wait()
    night.router = attaches
    night.page("CertificateExpires")
    night.wait()
    night.work(finishes("I found no cause for the build.", "failed"))
    night.wait(30, step=30)
    assert "CertificateExpires" in night.work(finishes())[-1]["text"]
    assert night.said[-1] == ("home", FOUND)


@pytest.mark.parametrize("sign", ["page", "complaint"])
def test_yesterdays_investigation_takes_no_sign_of_today(night, sign):
    night.page()
    night.wait()
    night.work(finishes())
    night.world.now += 24 * 3600
    night.router = attaches
    night.page(since="2030-01-02T00:00:00Z") if sign == "page" else night.say("Checkout is down.")
    night.wait()
    assert [(text, place) for place, text in night.said[2:]] == [(SECOND, "home" if sign == "page" else "ops")]


def test_the_same_failure_is_told_again_after_a_promise_to_look_again(night):
    def fails():
        night.world.write(lambda tx: sessions.fail(tx, tx.get(Session, 1), "its budget is spent"))

    night.page(), night.wait(), fails()
    night.page(since="2030-01-01T00:10:00Z"), night.wait(30, step=30), fails()
    sent = night.world.write(lambda tx: [destinations.of(tx, each, HOME) for each in tx.rows(Message)])
    assert (len(sent), STORED in sent) == (4, False)


def test_each_place_that_waits_is_told_that_the_report_is_overdue(night):
    night.say("Checkout is down."), night.wait()
    night.page(), night.wait()
    night.work(BUSY), night.work(text="Waiting.")
    night.wait(1200, step=600)
    assert [place for place, text in night.said if "has no result" in text] == ["ops", "home"]


def test_the_routers_view_and_the_choice_of_a_destination_read_no_more_of_an_older_store(night):
    def look(tx):
        talk.to_sessions(tx, list(range(1, 11)), 10, "UTC", only_news=False)
        destinations.of(tx, tx.get(Message, 1), HOME)

    def instructions():
        counted, database = [], night.world.connection.connection.dbapi_connection
        database.set_progress_handler(lambda: counted.append(1), 10)
        night.world.write(look)
        database.set_progress_handler(None, 0)
        return len(counted)

    def age(tx):
        old = {"source": "slack", "space": "team"}
        for number in range(300):
            thread = tx.insert(Thread(**old, name=f"old-{number}"))
            said = {"kind": "message", "sender": "member-1", "role": "member", "text": "Old.", "addressed": False}
            tx.insert(Trigger(**old, **said, thread=thread, state="forwarded", created_at=0))

    night.page(), night.wait()
    before = instructions()
    night.world.write(age)
    assert instructions() < 2 * before


def test_generic_pages_that_share_a_thread_are_each_read(night):
    names = ["Disk", "Queue", "Mail", "Search", "Backup", "Login"]
    for name in names:
        night.hear(parse(json.dumps({"severity": "page", "text": f"{name} is down."}))[0])
        night.wait(1)
    night.wait(10)
    assert [name for name in names if f"{name} is down." in night.given] == names
