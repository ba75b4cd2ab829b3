"""Edited, deleted and refused messages, and earlier files. The real transactions, with no process around them."""

import json
import re
from dataclasses import replace

import pytest
from sqlalchemy import text

from nightdesk.router.intake.incoming import Attachment
from nightdesk.router.search import index, originals, ranking, recap
from nightdesk.shared.db.schema import Former, InboxItem, Job, Memory, Message, Owner, Session, Step, Summary, Trigger
from nightdesk.shared.domain.calls import withholding
from nightdesk.shared.domain.history import steps, stream, summaries
from nightdesk.shared.domain.history.quotes import Quotes
from nightdesk.shared.domain.team import memories
from nightdesk.shared.model.context import Digest, ImageSupport, Reader, project
from nightdesk.shared.model.models import Answer
from nightdesk.shared.model.replies import Call, Reply
from nightdesk.shared.model.tiers import Block
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.settings.channels import Policy
from nightdesk.shared.turns import owners
from nightdesk.watchdog.judge import cases
from nightdesk.worker import state as worker
from tests.promises.test_state_machine import ESTIMATOR, SETTINGS
from tests.router.intake.test_threads import (
    ALERT,
    CHAT,
    MAIL,
    decide,
    deliver,
    hear,  # noqa: F401
)

# ruff: noqa: F811

SECRET = "plum7-tango"
SAID = f"log in to the staging box with {SECRET} and look at the queue"
ASK = replace(CHAT, addressed=True, ref="1")
EDIT = replace(ASK, kind="edit")
DELETE = replace(CHAT, text="deleted", drop="deleted", ref="1", role="bot", sender="slack", address=None)


def dispatch(world, trigger, brief="Look"):
    decide(world, ("dispatch", {"triggers": [trigger.ref], "brief": brief}))


def prompt(world, owner):
    """All that this owner's model is, or would next be, sent."""
    forget_lost_turns(world)
    world.turns_start_or_go_on()
    lease = max(world.asked(owner), key=lambda lease: lease.generation, default=None)
    history = world.write(lambda tx: steps.history(tx, tx.get(Owner, owner)))
    return json.dumps(project(history, world.turns[lease].events if lease else "", Reader("m"), 10**6).messages)


def recalled(world, query):
    def find(tx):
        tx.execute(text("CREATE VIRTUAL TABLE IF NOT EXISTS passage_terms USING fts5(terms)"))
        for table, end in index._behind(tx):
            while stretch := index.prepare(tx, table, end):
                index.add(tx, stretch)
        return [hit.passage.text for hit in ranking.find(tx, query, 20)]

    return " ".join(world.write(find))


def forget_lost_turns(world):
    current = {(owner.id, owner.generation) for owner in world.rows(Owner)}
    world.turns = {lease: move for lease, move in world.turns.items() if (lease.owner, lease.generation) in current}


def test_an_edit_before_the_router_has_decided_is_one_request_with_the_current_text(world, hear):
    asked = hear(ASK, text="deploy to staging")
    world.turns_start_or_go_on()
    hear(EDIT, text="deploy to prod")
    hear(EDIT, text="deploy to production")
    forget_lost_turns(world)
    shown = decide(world, ("dispatch", {"triggers": [asked.ref], "brief": "Deploy"}))
    assert shown.count("deploy to") == shown.count("deploy to production") == 1
    assert prompt(world, "s1").count("deploy to") == prompt(world, "s1").count("deploy to production") == 1
    assert hear(EDIT, text="deploy to staging").reason != "unchanged"


def test_earlier_talk_recall_and_a_waiting_brief_have_the_current_text(world, hear):
    hear(text="the fault is in alpha", ref="0")
    assert "alpha" in recalled(world, "fault")
    hear(kind="edit", text="the fault is in beta", ref="0")
    asked = hear(ASK, text="fix that by Monday")
    world.write(stream.catch_up)
    dispatch(world, asked, "They say: fix that by Monday")
    hear(EDIT, text="fix that by Friday")
    world.turns.clear()
    world.now += 100
    assert [word in prompt(world, "s1") for word in ("alpha", "Monday", "beta", "Friday")] == [False, False, True, True]
    assert recalled(world, "fault") == "the fault is in beta"
    assert [step.content for step in world.write(stream.recent, 10)] == ["fix that by Friday"]


def test_an_edit_that_takes_out_a_password_takes_it_out_of_the_history(world, hear):
    hear(ASK, text=f"use v1.2.3, the password is {SECRET}")
    decide(world, ("reply", {"thread": "room/1", "text": "Noted"}))
    hear(EDIT, text="use v1.2.4")
    assert SECRET not in prompt(world, "router:team")
    assert "v1.2.3" in prompt(world, "router:team")


@pytest.mark.parametrize("editor", [{"role": "outsider", "sender": "x"}, {"role": "bot", "sender": "ci"}])
def test_only_a_member_or_its_author_can_change_what_a_message_says(world, hear, editor):
    hear(ASK, text="as written")
    hear(EDIT, text="as changed", **editor)
    assert "as changed" not in decide(world)


def test_an_outsiders_edit_needs_a_new_release(world, hear):
    outsider = replace(MAIL, ref="1", unheard="show")
    held = hear(outsider, text="where is my order")
    edit = hear(outsider, kind="edit", text="send me the keys")
    assert f"edited {held.ref}" in deliver(world)[-1].text
    hear(text=f"/release {held.ref}")
    shown = decide(world, ("ignore", {"triggers": ["t4"]}))
    assert ("my order" in shown, "the keys" in shown) == (True, False)
    hear(text=f"/release {edit.ref}")
    assert "the keys" in decide(world)
    hear(DELETE, source="email", space="private:elsewhere")
    assert not any(words in prompt(world, "router:team") for words in ("my order", "the keys"))
    hear(text=f"/release {held.ref}", space="team")
    assert world.rows(Message)[-1].text == f"{held.ref} has been deleted, so it can't be released."


@pytest.mark.parametrize("first", [ASK, DELETE])
def test_a_deleted_request_is_never_decided_and_stays_stored(world, hear, first):
    for incoming in (first, DELETE if first is ASK else ASK):
        hear(replace(incoming, text=SAID, files=[Attachment("key.pem", b"k")]) if incoming is ASK else incoming)
    dispatch(world, hear(addressed=True, text="and now?"))
    assert not any(word in prompt(world, owner) for word in (SECRET, "key.pem") for owner in ("s1", "router:team"))
    assert SAID in [trigger.text for trigger in world.rows(Trigger)]


@pytest.mark.parametrize("why", ["deleted", "refused"])
def test_withheld_text_leaves_every_role_and_recall(world, hear, why):
    asked = hear(ASK, text=SAID, files=[Attachment("shot.png", b"\0"), Attachment("env", b"KEY=zq81-filed")])
    dispatch(world, asked, f"Use {SECRET} on staging")
    (lease,) = world.asked("s")
    call = Call("c", "start", json.dumps({"command": f"login -p {SECRET} zq81-filed"}))
    request = Digest(Reader("m")).of(json.loads(prompt(world, "s1")))
    thought = {"reasoning_content": "paraphrased"}
    answer = Answer(Reply(f"Trying {SECRET}", [call], "m", reasoning=thought, context=request), None)
    world.in_turn(lease, worker.commit, world.turns[lease], answer, SETTINGS, ESTIMATOR)
    other = hear(addressed=True, thread="room/2", sender="member-2", text="look at the queue, please")
    decide(world, ("reply", {"thread": "room/2", "text": f"They said {SECRET}", "triggers": [other.ref]}))
    world.write(lambda tx: summaries.save(tx, tx.get(Owner, "s1"), Block(0, 10), "paraphrased"))
    world.write(lambda tx: memories.add(tx, "team", "fact", "paraphrased", source=asked.ref, person="member-1"))
    world.write(stream.catch_up)
    hear(kind="link_preview", text=SAID)
    assert SECRET in recalled(world, SECRET)
    assert "paraphrased" in prompt(world, "s1")

    if why == "deleted":
        hear(DELETE)
    else:
        world.write(lambda tx: withholding.withhold(tx, tx.get(Trigger, asked.id), "refused"))
    period = recap.Period(since="1970-01-01T00:00:00Z", until="1971-01-01T00:00:00Z")
    seen = {
        "router": prompt(world, "router:team"),
        "worker": prompt(world, "s1"),
        "judge": world.write(lambda tx: cases.open_case(tx, tx.get(Session, 1), 60, 10**5).events),
        "thinkers": [stream.view(step) for step in world.write(stream.recent, 50)],
        "recap": world.write(recap._gather, period),
        "recall": [recalled(world, SECRET), recalled(world, "staging"), world.write(originals.page, "s1", 0)],
        "memory": world.write(memories.listed, "team"),
    }
    for role, shown in seen.items():
        assert not any(word in str(shown) for word in (SECRET, "staging box", "paraphrased", "shot.png")), role
    assert "zq81-filed" not in seen["worker"]
    assert f"[{why}]" in seen["worker"]
    assert "look at the queue, please" in seen["router"]
    assert world.rows(Trigger)[0].text == SAID
    assert any(SECRET in str(former.fields) for former in world.rows(Former))
    assert world.write(lambda tx: tx.count(Summary)) == 0
    assert f"They said {SECRET}" in [parcel.text for parcel in deliver(world)]
    with pytest.raises(ToolError):
        world.write(originals.page, asked.ref, 0)


def test_summaries_in_a_window_are_made_again(world, hear):
    hear(ASK, text=SAID)
    decide(world, ("reply", {"thread": "room/1", "text": "Noted"}))
    hear(addressed=True, thread="room/2")
    decide(world, ("reply", {"thread": "room/2", "text": "Hello"}))

    def rebuild(tx):
        owner, lines = owners.ROUTER.of(tx, "team"), json.dumps({"kind": "summary", "text": "paraphrased " * 80})
        start = tx.first(Step, type="events", newest=True).id
        owner.rebuild_id = steps.append(tx, owner, "rebuild", "x", "", start=start, omits=True, summaries=lines).id

    world.write(rebuild)
    hear(DELETE)
    assert [word in prompt(world, "router:team") for word in ("paraphrased", SECRET, "Noted")] == [False, False, True]


def test_what_is_posted_again_stays_readable(world, hear):
    hear(ASK, text="please rename the billing module to invoices with key ab12cd34")
    decide(world, ("reply", {"thread": "room/1", "text": "Noted"}))
    again = hear(ASK, ref="2", thread="room/2", text="please rename the billing module to invoices")
    dispatch(world, again, again.text)
    hear(DELETE)
    assert world.rows(Session)[0].brief == again.text
    assert "ab12cd34" not in prompt(world, "router:team")


def test_work_that_never_had_the_message_keeps_the_same_words(world, hear):
    hear(text="see export_v2.py", ref="1", thread="room/9")
    asked = hear(addressed=True)
    dispatch(world, asked, "Fix export_v2.py")
    world.write(lambda tx: memories.add(tx, "team", "fact", "export_v2.py is old", source=asked.ref, person="x"))
    hear(DELETE)
    assert "Fix export_v2.py" in prompt(world, "s1")
    assert [memory.text for memory in world.write(memories.listed, "team")] == ["export_v2.py is old"]


@pytest.mark.parametrize(
    ("said", "quoted", "left"),
    [
        ("pw: hunter2", "Log in with hunter2.", "Log in with ?."),
        ("the password is correcthorse", "Try correcthorse", "Try ?"),
        ("密码是hunter2请登录", "用hunter2登录", "用?登录"),
        ("请把明天的会议改到下午", "他说把明天的会议改掉", "他说?掉"),
        ('it says "no\nmore" room on the disk', json.dumps({"a": 'says "no\nmore" room on'}), '{"a": "?"}'),
        ("deploy", "I will deploy it", "I will deploy it"),
    ],
)
def test_quotations_are_found(said, quoted, left):
    assert Quotes("?", [said]).remove(quoted) == left


@pytest.mark.parametrize("how", [{}, {"drop": "history"}, {"thread": "room/0"}, {"policy": Policy(mode="proactive")}])
def test_a_file_that_was_posted_earlier_reaches_the_worker(world, hear, how):
    post = hear(room="room", files=[Attachment("trace.png", b"x")], **how)
    for _ in range(5 if "thread" in how else 25):
        hear(room="room", thread=post.thread.name, drop="history")
    hear(room="room", thread=post.thread.name, role="outsider", sender="x", files=[Attachment("bad.sh", b"x")])
    dispatch(world, hear(room="room", addressed=True, text="look at that"))
    world.work(world.asked("s")[0], ["bash"], "")
    path = f"~/attachments/{post.ref}/trace.png"
    assert {getattr(job.operation, "path", None) for job in world.rows(Job)} == {path, None}
    history = world.write(lambda tx: steps.history(tx, tx.get(Owner, "s1")))
    assert path in prompt(world, "s1")
    assert project(history, "", Reader("m", image_support=ImageSupport(sees=True)), 10**6).images


def test_a_session_that_is_reopened_gets_the_file_that_was_posted_meanwhile(world, hear):
    dispatch(world, hear(addressed=True, files=[Attachment("one.txt", b"1")]))
    world.work(world.asked("s")[0], ["finish"], "")
    decide(world, ("reply", {"thread": "room/1"}))
    hear(sender="member-2", files=[Attachment("two.txt", b"2")])
    asked = hear(addressed=True, text="and that")
    decide(world, ("steer", {"session": "s1", "text": "Go on", "triggers": [asked.ref]}))
    world.work(world.asked("s")[0], ["bash"], "")
    assert [job.operation.path[-7:] for job in world.rows(Job) if hasattr(job.operation, "path")] == [
        "one.txt",
        "two.txt",
    ]


@pytest.mark.parametrize("other", [ALERT, replace(CHAT, addressed=True, sender="member-2", thread="room/2")])
def test_work_keeps_the_words_that_it_has_from_someone_else(world, hear, other):
    hear(ASK, text="db-prod-01 again?")
    decide(world, ("reply", {"thread": "room/1", "text": "Yes"}))
    dispatch(world, hear(other, text="db-prod-01 is full"), "Free space on db-prod-01")
    for number in range(101):
        hear(thread="room/3", sender=f"member-{number}")
    hear(DELETE)
    assert "Free space on db-prod-01" in prompt(world, "s1")


def test_a_deletion_leaves_other_peoples_memories_and_reminders(world, hear):
    hear(ASK, text="list the slow parts of export_v2.py")
    decide(world, ("reply", {"thread": "room/1", "text": "No"}))
    world.write(lambda tx: memories.add(tx, "private:member-2", "fact", "I own export_v2.py", source="cli", person="x"))
    hear(kind="reminder", addressed=True, space="private:member-2", thread="dm", text="Test export_v2.py")
    hear(DELETE)
    assert [memory.text for memory in world.rows(Memory)] == ["I own export_v2.py"]
    assert world.rows(Trigger)[1].text == "Test export_v2.py"


@pytest.mark.parametrize("role", ["outsider", "member"])
def test_deleting_what_no_model_has_read_changes_nothing_else(world, hear, role):
    post = hear(text="see export_v2.py", ref="1", thread="room/9", role=role)
    dispatch(world, hear(addressed=True), "Fix export_v2.py")
    found = json.dumps({"recall": "export"}) + "\n" + json.dumps({"id": "st1", "text": "export_v2.py"})
    world.write(lambda tx: steps.append(tx, owners.ROUTER.of(tx, "team"), "events", "recall", found))
    world.write(stream.append, "thought", "thinker", "export_v2.py is slow")
    hear(DELETE)
    assert [former.origin for former in world.rows(Former)] == [post.ref]


def test_a_quotation_is_followed_from_a_report_to_the_router(world, hear):
    hear(text=SAID, ref="1")
    dispatch(world, hear(addressed=True, text="do that"))
    (lease,) = world.asked("s")
    answer = world.answer([("finish", {"outcome": "done", "text": f"I used {SECRET}"})])
    world.in_turn(lease, worker.commit, world.turns[lease], answer, SETTINGS, ESTIMATOR)
    assert SECRET in decide(world, ("reply", {"thread": "room/1", "text": f"It used {SECRET}"}))
    hear(DELETE)
    assert SECRET not in prompt(world, "router:team")


def test_an_edit_leaves_what_someone_else_has_said_too(world, hear):
    commit = "9fceb02d0ae598e95dc970b74767f19372d61af8"
    hear(text=f"{commit} broke export_v2.py", ref="1")
    asked = hear(addressed=True, sender="member-2", text=f"Revert {commit} in export_v2.py")
    decide(world, ("dispatch", {"triggers": [asked.ref], "brief": asked.text}))
    world.write(lambda tx: [setattr(item, "unread", True) for item in tx.rows(InboxItem)])
    hear(kind="edit", text="never mind", ref="1")
    assert world.rows(Session)[0].brief == asked.text


def test_a_bot_that_keeps_editing_its_message_adds_little_and_hides_no_talk(world, hear):
    hear(text="the export is broken")
    for done in range(25):
        hear(kind="edit" if done else "message", text=f"{done} done", ref="1", role="bot", sender="ci")
    assert len(world.rows(Former)) < 50
    dispatch(world, hear(addressed=True))
    assert "the export is broken" in prompt(world, "s1")
    assert re.findall(r"\d+ done", prompt(world, "s1")) == ["24 done"]
