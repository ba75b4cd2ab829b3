"""An incident gets one session, one acknowledgement and one report, whatever the models do."""

import json

import pytest

from nightdesk.router.channels.alerts.parsing import read
from nightdesk.router.channels.base import STORED, Destination
from nightdesk.router.channels.generic.channel import parse
from nightdesk.router.outbox import destinations
from nightdesk.shared.db.schema import Message, Trigger
from nightdesk.shared.domain.work import halt
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.settings.channels import Alerts, Policy
from nightdesk.watchdog.judge import cases
from tests.promises.test_bad_days import fail_all
from tests.router.on_call.night import BUSY, Night, attaches, dispatches, finishes, ignores, notification

ACK = "I'm investigating this as s1, and will report here."
FOUND = "The disk is full."


@pytest.mark.parametrize(
    ("severity", "settings", "mode"),
    [
        ("critical", {}, "investigate"),
        ("Page", {}, "investigate"),
        ("warning", {}, "proactive"),
        ("warning", {"mode": "investigate"}, "investigate"),
        ("critical", {"mode": "proactive"}, "proactive"),
        ("critical", {"page_values": ["P1"]}, "proactive"),
        ("warning", {"page_label": "host", "page_values": ["web-1"]}, "investigate"),
    ],
)
def test_an_alerts_label_or_its_source_sets_the_mode(severity, settings, mode):
    legacy = {"ruleName": "A", "state": "alerting", "tags": {"severity": severity, "host": "web-1"}}
    for body in (notification("A", severity=severity), json.dumps(legacy)):
        assert read(body, Alerts(**settings))[0].policy.mode == mode


def test_a_generic_event_is_a_page_by_its_severity():
    bodies = [{"severity": "page"}, {"labels": {"severity": "critical"}}, {"severity": ["page"], "labels": 1}]
    assert [parse(json.dumps(body))[0].policy.mode for body in bodies] == ["investigate", "investigate", "proactive"]


def replies(triggers):
    return [("reply", {"thread": each["thread"], "text": "Oh dear."}) for each in triggers]


@pytest.mark.parametrize(
    "router",
    [dispatches, ignores, replies, attaches, lambda _: [], lambda _: [("recall", {"query": "disk"})], None],
    ids=["dispatch", "ignore", "reply", "attach to nothing", "no call", "recall", "no answer"],
)
def test_a_page_is_investigated_whatever_the_router_does(world, router):
    night = Night(world, budget={"unasked_messages": 0})
    night.router = router
    night.page()
    night.wait(1 if router else 12)
    assert night.said == [("home", ACK)]
    brief, *_, page = night.work(finishes())
    assert (brief["investigating"], page["trigger"]) == (True, "t1")
    assert "what you ruled out" in brief["on_call"]
    night.wait(4000, step=1000)
    assert (night.said[1:], len(night.sessions)) == ([("home", FOUND)], 1)


@pytest.mark.parametrize("failure", ["unavailable", "refused", "declined"])
def test_a_page_is_investigated_when_the_routers_model_fails(night, failure):
    night.router = None
    night.page()
    night.wait(1)
    fail_all(night.world, ModelError(failure, "made up"))
    night.wait(11)
    assert night.said == [("home", ACK)]


def test_with_no_budget_or_in_a_halt_each_page_is_told_that_nobody_looks(world):
    night = Night(world, budget={"daily_tokens": 0})
    for name in ("DiskFull", "Latency"):
        night.page(name)
        night.wait(120, step=20)
    assert sum("nobody is looking" in text for _, text in night.said) == 2
    world.write(halt.halt, "member-1")
    night.page("Errors")
    night.wait(20, step=20)
    assert night.said[-1][1].startswith("I've been halted")


def always_rejected(night):
    while night.sessions[0].live:
        fail_all(night.world, ModelError("rejected", "400"))
        night.wait(1)


def judged_stuck(night):
    night.work(BUSY)
    for _ in range(3):
        night.world.write(
            cases.apply_verdict, cases.Case(1, "s1", "", False), cases.Verdict(state="stuck", reason="No.")
        )


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (lambda night: night.work(finishes("No cause.", "failed")), "No cause."),
        (lambda night: night.work(text="It is the disk."), "It is the disk."),
        (lambda night: [night.work([("nonsense", {})]) for _ in range(5)], "I couldn't finish s1"),
        (always_rejected, "I couldn't finish s1"),
        (judged_stuck, "I stopped s1"),
        (lambda night: night.say("/stop s1", "other", "dev", addressed=True), "member-other stopped s1"),
    ],
    ids=["failed", "plain text", "junk", "model error", "watchdog", "a member"],
)
def test_every_end_reaches_each_place_once(night, ending, words):
    night.page(), night.build_fails(), night.say("Checkout is down."), night.say("Same here.", "second")
    night.wait()
    night.router = ignores
    ending(night)
    night.wait(4000, step=1000)
    assert [place for place, text in night.said if text.startswith(words)] == ["home", "ops"]
    assert [session.live for session in night.sessions] == [False]


def test_signs_that_come_minutes_apart_join_and_another_incident_has_its_own(night):
    night.say("Checkout is down.")
    night.wait()
    night.router = attaches
    for sign in (night.page, night.build_fails):
        night.wait(180, step=60)
        sign()
        night.wait()
    assert [line.get("investigating") for line in night.batches[-1] if line["kind"] == "session"] == [True]
    night.router = dispatches
    night.page("CertificateExpires")
    night.wait()
    night.work(BUSY)
    night.work(finishes())
    second = ("home", ACK.replace("s1", "s2"))
    assert night.said == [("ops", ACK), second, ("ops", FOUND), ("home", FOUND)]


def test_two_pages_together_are_two_incidents_if_the_router_says_so(night):
    night.page(), night.page("CertificateExpires")
    night.wait()
    assert len(night.sessions) == 2


def test_a_sign_that_the_worker_hands_back_gets_its_own(night):
    night.page(), night.say("The wiki is down.")
    night.wait()
    night.work([("hand_back", {"triggers": ["t2"]})])
    night.wait()
    night.work(finishes())
    assert night.said == [("home", ACK), ("ops", ACK.replace("s1", "s2")), ("home", FOUND)]


def test_a_sign_after_the_report_is_answered_with_it_once(night):
    night.page()
    night.wait()
    night.work(finishes())
    night.router = attaches
    for thread in ("first", "second"):
        night.wait(120, step=60)
        night.say("Checkout is down.", thread)
        night.wait()
    assert [line["result"] for line in night.batches[-1] if line["kind"] == "session"] == [FOUND]
    assert night.said == [("home", ACK), ("home", FOUND), ("ops", FOUND)]


def test_chatter_in_a_room_on_call_is_ignored_and_a_request_is_ordinary_work(night):
    night.router = ignores
    night.say("Lunch?")
    night.wait(60, step=5)
    assert (night.said, night.sessions) == ([], [])
    night.router = dispatches
    night.say("Deploy it.", "request", addressed=True)
    night.wait()
    assert [session.read_only for session in night.sessions] == [False]


def test_speculation_on_the_incident_becomes_its_investigation(night):
    night.build_fails(Policy(mode="proactive"))
    night.wait()
    night.work(BUSY)
    night.router = attaches
    night.page()
    night.wait()
    night.work(text="Waiting.")
    assert "on_call" in night.work(finishes("No cause.", "failed"))[0]
    assert night.said == [("home", ACK), ("home", "No cause.")]


def test_a_warning_that_becomes_a_page_is_not_left_to_speculation(night):
    night.page(severity="warning")
    night.wait()
    assert night.said == []
    night.router = ignores
    night.page()
    night.wait()
    assert [(each.state, each.investigating) for each in night.sessions] == [("stopped", False), ("running", True)]


def test_what_it_says_when_the_alert_resolves_is_reported_though_a_job_runs(night):
    night.page()
    night.wait()
    night.work(BUSY), night.work(text="Waiting.")
    night.page(status="resolved")
    resolved, note = night.work(text="It has resolved. I had found a slow query.")
    assert (resolved["status"], "Finish now" in note["text"]) == ("resolved", True)
    assert night.said == [("home", ACK), ("home", "It has resolved. I had found a slow query.")]


@pytest.mark.parametrize("router", [dispatches, ignores, None])
def test_a_page_that_resolves_before_anyone_decides_is_still_looked_into(night, router):
    night.router = router
    night.page(), night.page(status="resolved")
    night.wait(12)
    assert [event["status"] for event in night.work(finishes()) if "trigger" in event] == ["firing", "resolved"]
    assert (len(night.sessions), len(night.said)) == (1, 2)


def test_repeats_and_a_late_resolution_cost_nothing_and_a_new_firing_calls_it_back(night):
    night.page(), night.say("Checkout is down.")
    night.wait()
    night.work(finishes())
    calls, said = len(night.batches), len(night.said)
    night.page(), night.page(status="resolved"), night.page("Unknown", status="resolved")
    night.wait(600, step=100)
    assert night.said[said:] == []
    night.page(since="2030-01-01T00:10:00Z")
    assert night.said[-1][1].startswith("This has fired since s1 ended")
    night.wait(30, step=30)
    assert "00:10:00" in night.work(finishes("It filled up again."))[-1]["text"]
    assert night.said[said + 1 :] == [("home", "It filled up again.")]
    assert (len(night.batches), len(night.sessions)) == (calls, 1)
    night.wait(4000, step=4000)
    night.page(since="2030-01-01T02:00:00Z")
    night.wait()
    assert len(night.sessions) == 2


def test_a_page_that_it_finished_without_reading_calls_it_back(night):
    night.page()
    night.wait()
    night.page(hosts=["web-1", "db-1"])
    night.work(finishes())
    night.wait(30, step=30)
    assert "db-1" in night.work(finishes("So is the other."))[-1]["text"]
    assert (len(night.sessions), night.said[-1]) == (1, ("home", "So is the other."))


@pytest.mark.parametrize("finishing", [True, False])
def test_an_alert_that_flaps_for_an_hour_is_looked_at_ever_more_rarely(night, finishing):
    readings = 0
    for minute in range(60):
        for status in ("firing", "resolved"):
            night.page(status=status, since=f"2030-01-01T00:{minute:02}:00Z")
            night.wait(30, step=30)
            if night.world.asked("s1"):
                readings += 1
                night.work(finishes() if finishing else BUSY if readings == 1 else [], "Waiting.")
    assert (len(night.sessions), night.batches) == (1, [])  # the first page was overdue by the first look
    assert 3 < readings < 22
    assert len(night.said) <= 16


def test_people_are_told_when_the_report_is_overdue(night):
    night.page()
    night.wait()
    night.work(BUSY), night.work(text="Waiting.")
    night.wait(2400, step=600)
    assert [text for _, text in night.said] == [ACK, "s1 (Look.) has no result after 20 minutes. Don't wait for it."]
    assert "say what you have" in night.work(finishes())[-1]["text"]


@pytest.mark.parametrize("router", [dispatches, ignores, None])
@pytest.mark.parametrize("at_once", [60, 1])
def test_a_storm_is_one_session_with_a_bounded_context(night, router, at_once):
    night.router = router
    for number in range(60):
        night.page(f"Down{number}", severity="warning" if number > 40 else "critical")
        if number % at_once == 0 and number < 15:
            night.wait(1)
    night.wait(20, step=4)
    assert (len(night.sessions), night.said) == (1, [("home", ACK)])
    assert len(night.batches) <= 2
    assert len(night.given) < 15_000
    assert {trigger.session_id for trigger in night.world.rows(Trigger)} == {1}
    night.work(finishes())
    report = night.world.rows(Message)[-1].text
    assert ("1 x Firing: Down0 (1 firing)" in report, "and 21 more sorts" in report) == (True, True)


@pytest.mark.parametrize("addressed", [False, True])
def test_the_home_threads_room_hears_the_outcome_once(night, addressed):
    night.page(), night.say("Checkout is down."), night.say("Here too.", "other", "support")
    night.wait()
    night.say("Any luck?", addressed=addressed)
    night.work(finishes())
    home = Destination("slack", {"channel": "ops", "thread_ts": None})
    sent = night.world.write(lambda tx: [destinations.of(tx, each, home) for each in tx.rows(Message, text=FOUND)])
    places = [tuple(each.address.values()) for each in sent if each != STORED]
    assert sorted(places) == [("ops", "complaint" if addressed else None), ("support", "other")]


def test_a_storm_that_outlasts_the_report_or_a_stop_starts_no_other_session(night):
    for number in range(30):
        night.page(f"Down{number}")
        night.wait(1)
        if number == 8:
            night.work(finishes())
    assert (len(night.sessions), len(night.said)) == (1, 3)
    night.wait(30, step=30)
    night.say("/stop s1", addressed=True)
    night.page("Down99")
    night.wait(3000, step=1000)
    assert [session.state for session in night.sessions] == ["stopped"]
    assert "in 60 minutes" in night.said[-1][1]


def test_at_most_five_are_at_work_in_a_space(night):
    for number in range(7):
        night.say("It is broken.", f"thread-{number}")
    night.wait()
    assert len(night.sessions) == 5
    assert [text[:26] for _, text in night.said[5:]] == ["I have 5 investigations un"]
    night.wait(1200, step=1200)
    night.page()
    night.wait()
    assert len(night.sessions) == 6


def test_a_page_for_an_investigation_that_has_long_waited_for_an_answer_is_not_lost(night):
    night.page()
    night.wait()
    assert "what you are to investigate" in night.result("hand_back", triggers=["t1"])
    night.work([("report", {"text": "Which disk?", "wait": True})])
    night.wait(1800, step=600)
    night.page(hosts=["db-1"])
    night.work(text="Waiting.")
    night.wait(1200, step=600)
    assert [text[:24] for _, text in night.said[1:]] == ["Which disk?", "s1 (Look.) has no result"]


def test_an_alerts_text_cannot_have_the_router_stop_an_investigation(night):
    night.page()
    night.wait()
    night.router = lambda _: [("stop", {"session": "s1"})]
    night.page("StopAllWork", severity="warning")
    night.wait()
    assert night.sessions[0].live
    night.say("Stop looking at the disk.", addressed=True)
    night.wait()
    assert night.said[1][1].startswith(("Stopped s1", "member-complaint stopped s1"))


def test_a_question_after_the_report_is_answered_only_where_it_was_asked(night):
    night.page(), night.say("Checkout is down.")
    night.wait()
    night.work(finishes())
    night.router = lambda triggers: [("steer", {"session": "s1", "text": "Answer."})]
    night.say("Which disk was it?", "question", "dev", addressed=True)
    night.wait()
    night.work(finishes("The second."))
    assert (night.said[3:], night.sessions[0].investigating) == ([("dev", "The second.")], True)
