"""A session and its pull request, whose readers are not its own. The real transactions, with no process around them."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from sqlalchemy import select

from nightdesk.router.channels.base import ChannelError, CredentialsError, Remote
from nightdesk.router.intake import handover, pipeline, release
from nightdesk.router.service_jobs.forge import publish, task
from nightdesk.router.service_jobs.forge.credit import Credit
from nightdesk.router.service_jobs.loop import ServiceJobLoop
from nightdesk.shared.db import operations
from nightdesk.shared.db.schema import Approval, File, InboxItem, Job, Message, Pull, Session, Thread, Trigger
from nightdesk.shared.domain.work import approvals, jobs, pulls, sessions
from nightdesk.shared.domain.work.pulls import Opened
from nightdesk.shared.model.tools import Share, ToolError
from nightdesk.shared.settings.channels import OPEN
from nightdesk.shared.turns import owners
from nightdesk.worker import state as worker
from tests.promises.test_state_machine import ESTIMATOR, SETTINGS, VAULT
from tests.router.intake.test_threads import ALERT, CHAT, HOME, MAIL, decide, deliver

MARKER, NAME = "the secret plan", "acme/shop#1"
DM = replace(CHAT, space="private:member-1", thread="dm", addressed=True, address={"room": "dm"})
ASK = replace(DM, space="team")
ON_PULL = {"source": "github", "thread": NAME, "repository": "acme/shop", "number": 1, "address": {"number": 1}}
COMMENT = replace(CHAT, **ON_PULL, sender="member-2")
MERGED = replace(COMMENT, kind="closed", status="merged", role="bot", key="merged")
OPENED = Opened(1, "https://example.com/1", NAME, {"number": 1})
FAILED = replace(COMMENT, kind="ci", status="failure", role="bot")
PASSER_BY = replace(MAIL, thread="dm", source=CHAT.source, policy=OPEN)
LISTED = SETTINGS.model_validate({"github": {"repositories": {"acme/shop": {}}}})


@pytest.fixture(autouse=True)
def _no_session_is_left_following(world):
    yield
    world.write(lambda tx: [jobs.stop(tx, job) for job in tx.rows(Job, by_service=True, state="open")])
    world.write(lambda tx: [sessions.stop(tx, s, "test") for s in tx.scalars(select(Session)).all() if s.following])


def hear(world, incoming, **changes):
    world.now += 1
    return world.write(lambda tx: pipeline.accept(tx, replace(incoming, **changes), SETTINGS)[0])


def work(world, *calls):
    world.now += 10
    world.turns_start_or_go_on()
    lease = world.asked("s")[-1]
    world.in_turn(lease, worker.commit, world.turns[lease], world.answer(calls), SETTINGS, ESTIMATOR)


def finish(world, text="Done"):
    work(world, ("finish", {"outcome": "done", "text": text}))


def begin(world, asked=ASK):
    """s1, which has checked the repository out."""
    decide(world, ("dispatch", {"triggers": [hear(world, asked).ref], "brief": MARKER}))
    place = {"source": "github", "repository": "acme/shop", "branch": "own", "base": "main"}
    world.write(lambda tx: tx.add(Pull(space=asked.space, session_id=1, **place)))


def follow(world, asked=ASK):
    begin(world, asked)
    world.write(lambda tx: handover.opened(tx, tx.get(Pull, 1), OPENED, "team"))
    finish(world)
    decide(world, ("reply", {"thread": asked.thread}))
    deliver(world)


def check_out(world):
    """Ends the checkout that a follower waits for."""
    assert world.write(lambda tx: worker.next_move(tx, owners.claim(tx, "s2", "test", 15), SETTINGS, ESTIMATOR)) is None
    (job,) = world.rows(Job)
    world.write(lambda tx: jobs.end_service_job(tx, tx.get(Job, job.id), "exited", "Checked out", 0))


def posted(world):
    return [parcel.text for parcel in deliver(world) if parcel.to.source == "github"]


def sending(pull, public=False):
    service_job = SimpleNamespace(job=SimpleNamespace(operation=None))
    return publish.Sending(service_job, None, Remote("", "", "main", public), pull, set(), None, Credit())


def ask_to_open(world):
    world.write(lambda tx: approvals.ask_to_open(tx, tx.get(Pull, 1), "open it", "changes", public=True))


@pytest.mark.parametrize("command", ["/status", "/stop", "/stop s2", "/cancel r1", "/approve a1"])
def test_a_command_on_a_pull_request_reaches_its_session_alone_and_quotes_nothing(world, command):
    follow(world)
    other = hear(world, ASK, thread="other").ref
    plan = ("schedule", {"text": MARKER, "cron": "0 9 * * *", "trigger": other})
    decide(world, plan, ("dispatch", {"triggers": [other], "brief": MARKER}))
    world.write(lambda tx: approvals.ask(tx, Approval(kind="share", summary="post", text=MARKER), tx.get(Thread, 1)))
    hear(world, COMMENT, text=command)
    (answer,) = posted(world)
    assert MARKER not in answer
    assert [session.live for session in world.rows(Session)] == [command != "/stop", True]
    assert world.rows(Approval)[0].state == "pending"
    hear(world, ASK, text="/status")
    assert "Scheduled r1" in world.rows(Message)[-1].text


def test_a_comment_never_reaches_the_router_of_the_sessions_space(world):
    follow(world)
    comment = hear(world, COMMENT)
    work(world, ("hand_back", {"triggers": [comment.ref]}))
    hear(world, COMMENT, text="And this")
    hear(world, COMMENT, kind="ci", status="failure", role="bot")
    hear(world, ASK, text="/stop")
    assert not world.rows(Trigger, Trigger.state == "pending")
    (notice,) = posted(world)
    assert "no longer follow" in notice


@pytest.mark.parametrize("tool", ["reply", "dispatch", "steer"])
def test_the_router_can_only_pass_on_an_answer_to_comments(world, tool):
    follow(world)
    decide(world, ("dispatch", {"triggers": [hear(world, ASK, thread="other").ref], "brief": "More"}))
    hear(world, ASK, thread="other", text="/stop")
    hear(world, COMMENT)
    finish(world, "Renamed")
    own = {
        "reply": {"thread": NAME, "text": MARKER},
        "dispatch": {"brief": MARKER},
        "steer": {"session": "s2", "text": "Go"},
    }
    call = tool, own[tool] | {"triggers": [world.rows(Trigger)[-1].ref]}
    for _ in range(1 if tool == "reply" else 2):
        decide(world, call)
    assert posted(world) == ["Renamed"]
    assert world.rows(Thread, Thread.name == NAME)[0].session_id == 1


@pytest.mark.parametrize(
    ("asked", "issues"),
    [
        ({"text": "Fix #12"}, {"acme/shop#12"}),
        ({"text": "Fix https://example.com/Acme/Site/issues/3, in UTF-8"}, {"acme/site#3"}),
        ({"text": "Fix #12, which is like #13"}, set()),
        (
            {
                "source": "github",
                "text": "Like #13",
                "address": {"repository": "acme/shop", "number": 5, "pull": False},
            },
            {"acme/shop#5"},
        ),
    ],
)
def test_the_tasks_issue_comes_from_the_request_alone(world, asked, issues):
    follow(world, replace(ASK, **asked))
    hear(world, COMMENT, text="See #14")
    assert world.write(lambda tx: task.issues_of(tx, tx.get(Pull, 1))) == issues


def test_a_pull_request_is_not_shared_to_as_if_only_the_team_read_it(world):
    follow(world, ASK)
    here = hear(world, DM).thread_id
    with pytest.raises(ToolError, match="pull request"):
        world.write(
            lambda tx: approvals.ask_to_share(tx, Share(thread=NAME, text="x"), tx.get(Thread, here), "m", None)
        )


@pytest.mark.parametrize("asked", [ASK, COMMENT], ids=["in chat", "on the pull request"])
def test_a_follow_up_gets_its_result_after_a_word_of_progress(world, asked):
    follow(world)
    hear(world, asked)
    work(world, ("report", {"text": "On it"}))
    finish(world, "Changed")
    hear(world, COMMENT, kind="ci", status="failure", role="bot")
    finish(world, "Nobody waits for this")
    reports = world.rows(Trigger, Trigger.kind == "report")[1:]
    assert [(each.thread.name, each.text) for each in reports] == [(asked.thread, "On it"), (asked.thread, "Changed")]


def test_a_session_reopened_after_the_merge_does_not_wait_for_it(world):
    follow(world)
    hear(world, ASK, text="/stop")
    hear(world, MERGED)
    decide(world, ("steer", {"session": "s1", "text": "Go on", "triggers": [hear(world, ASK).ref]}))
    finish(world)
    assert world.rows(Session)[0].state == "done"


@pytest.mark.parametrize("cause", ["refused", "halted"])
def test_an_approved_pull_request_that_is_never_opened_is_not_waited_for(world, cause):
    begin(world)
    ask_to_open(world)
    finish(world)
    hear(world, ASK, text="/approve a1")
    (job,) = world.rows(Job, Job.by_service)
    if cause == "refused":
        world.write(
            lambda tx: ServiceJobLoop({}, VAULT, {})._end(
                tx, owners.of_service_job(tx, tx.get(Job, job.id)), "No room", 1
            )
        )
        assert "could not be opened: No room" in world.rows(Message)[-1].text
    else:
        hear(world, ASK, text="/halt")
        world.the_operator_resumes()
    finish(world)
    assert world.rows(Session)[0].state == "done"


def test_a_request_for_approval_never_shows_commits_that_have_been_replaced(world):
    begin(world)

    def propose(tx):
        bundle = tx.insert(File(space=ASK.space, name="bundle", size=0, content=b""))
        job = jobs.create_service_job(tx, tx.get(Session, 1), operations.Propose(pull=1, title="Fix", body=""))
        pull = publish._record_intent(tx, owners.of_service_job(tx, job), bundle.id)
        jobs.stop(tx, job)
        return pull

    first, second = world.write(propose), world.write(propose)
    for pull, changes in ((first, "harmless"), (second, "everything")):
        assert world.write(publish._hold, None, sending(pull, public=True), "it is public", changes)
    assert [approval.text.split()[-1] for approval in world.rows(Approval)] == ["everything"]


def test_what_is_asked_at_home_about_an_alert_can_be_approved_from_a_mailbox(world):
    begin(world, ALERT)
    ask_to_open(world)
    assert deliver(world)[0].to == HOME
    hear(world, DM, source="email", text="/deny a1")
    assert world.rows(Approval)[0].state == "denied"


def test_an_outsider_in_a_private_space_is_shown_there_and_not_at_home(world):
    hear(world, DM, text="/status")
    held = hear(world, COMMENT, space=DM.space, role="outsider", text=MARKER, unheard="show")
    assert [parcel.to.address for parcel in deliver(world) if MARKER in parcel.text] == [DM.address]
    hear(world, DM, text=f"/release {held.ref}")
    assert MARKER in decide(world)


def test_a_comment_released_after_the_end_is_not_answered_on_the_pull_request(world):
    follow(world)
    held = hear(world, COMMENT, role="outsider")
    hear(world, MERGED)
    released = hear(world, world.write(release.as_request, held.ref, "member-1", None))
    decide(world, ("reply", {"thread": released.thread.name, "text": MARKER}))
    assert [parcel.to.address for parcel in deliver(world) if parcel.text == MARKER] == [HOME.address]


def test_a_pull_request_that_a_private_session_still_follows_is_handed_over_at_the_next_comment(world, monkeypatch):
    with monkeypatch.context() as as_it_was:
        as_it_was.setattr(handover, "is_needed", lambda *_, public: False)
        follow(world, DM)
    comment = world.write(lambda tx: pipeline.accept(tx, COMMENT, LISTED)[0])
    assert (comment.space, comment.session_id) == ("team", 2)
    assert [session.state for session in world.rows(Session)] == ["done", "queued"]
    check_out(world)
    finish(world, "Renamed")
    decide(world, ("reply", {"thread": NAME}))
    assert posted(world) == ["Renamed"]


@pytest.mark.parametrize("read", [False, True], ids=["unread", "being answered"])
def test_at_a_start_a_follower_takes_over_the_comment_that_a_private_session_was_to_answer(world, monkeypatch, read):
    with monkeypatch.context() as as_it_was:
        as_it_was.setattr(handover, "is_needed", lambda *_, public: False)
        follow(world, DM)
        comment = hear(world, COMMENT, text="Rename it")
        if read:
            work(world, ("recall", {"query": "plan"}))
    world.write(handover.catch_up_all, LISTED)
    world.write(handover.catch_up_all, LISTED)
    first, fresh = world.rows(Session)
    assert (first.owed, fresh.space) == ([], "team")
    assert [
        item.session_id for item in world.rows(InboxItem, InboxItem.unread, InboxItem.trigger_id == comment.id)
    ] == [2]
    world.write(lambda tx: sessions.report(tx, tx.get(Session, 1), "progress", MARKER))
    world.write(lambda tx: sessions.stop(tx, tx.get(Session, 1), "test"))
    world.write(lambda tx: jobs.end_service_job(tx, tx.first(Job, session_id=2), "exited", "Checked out", 0))
    decide(world, ("reply", {"thread": DM.thread}))
    assert not posted(world)
    finish(world, "Renamed")
    decide(world, ("reply", {"thread": NAME}))
    assert posted(world) == ["Renamed"]


def test_a_follower_in_a_private_space_needs_an_approval_for_any_other_pull_request(world):
    begin(world, DM)
    world.write(lambda tx: handover.opened(tx, tx.get(Pull, 1), OPENED, DM.space))
    place = {"source": "github", "repository": "acme/site", "branch": "other", "base": "main"}
    world.write(lambda tx: tx.add(Pull(space=DM.space, session_id=2, **place)))
    readers = [world.write(publish._wider_readers, None, sending(pull)) for pull in world.rows(Pull, Pull.id > 1)]
    assert readers == [None, "it comes from a private conversation"]


def test_a_follower_is_given_the_words_that_were_posted_though_newer_ones_have_been_proposed(world):
    begin(world, DM)
    (sent,) = world.rows(Pull)
    sent.title = sent.body = "Approved"

    def open_late(tx):
        tx.get(Pull, 1).title = tx.get(Pull, 1).body = MARKER
        publish._sent(tx, None, sent, "", OPENED, "team")

    world.write(open_late)
    assert [(pull.title, pull.body) for pull in world.rows(Pull, Pull.space == "team")] == [("Approved", "Approved")]


def test_a_follower_in_the_private_space_that_has_the_repository_is_told_nothing_of_that_space(world):
    begin(world, DM)
    world.write(lambda tx: handover.opened(tx, tx.get(Pull, 1), OPENED, DM.space))
    finish(world)
    decide(world, ("reply", {"thread": DM.thread}))
    hear(world, COMMENT)
    check_out(world)
    work(world, ("recall", {"query": "plan"}))
    decide(world, ("steer", {"session": "s2", "text": MARKER, "triggers": [hear(world, DM, thread="other").ref]}))
    assert len(world.rows(Job)) == 1
    finish(world)
    assert MARKER not in str([item.line for item in world.rows(InboxItem, InboxItem.session_id == 2)])


@pytest.mark.parametrize(
    ("word", "invited"),
    [
        (FAILED, True),
        (replace(FAILED, kind="conflict", status=None), True),
        (COMMENT, True),
        (replace(COMMENT, key="release/t1/team"), False),
        (PASSER_BY, False),
        (replace(PASSER_BY, addressed=False), False),
    ],
    ids=["failed CI", "a conflict", "a member", "a release", "an outsider", "an outsider's talk"],
)
def test_only_failed_ci_or_a_member_lets_a_public_session_push_again(world, word, invited):
    def is_invited():
        return world.write(lambda tx: pulls.is_push_invited(tx, tx.get(Pull, 1)))

    follow(world, replace(DM, space=MAIL.space))
    assert not is_invited()
    hear(world, COMMENT, kind="ci", status="failure", role="bot")
    finish(world)
    hear(world, word)
    work(world, ("report", {"text": "On it"}))
    assert is_invited() == invited


@pytest.mark.parametrize(
    "word",
    [FAILED, COMMENT, replace(COMMENT, kind="review", status="approved")],
    ids=["failed CI", "a member", "an approving review"],
)
@pytest.mark.parametrize("together", [True, False], ids=["together", "during the work"])
def test_an_outsider_who_speaks_before_the_fix_is_finished_costs_no_approval(world, word, together):
    follow(world, replace(DM, space=MAIL.space))
    hear(world, word)
    if not together:
        work(world, ("report", {"text": "On it"}))
    hear(world, PASSER_BY)
    for _ in range(2):
        work(world, ("report", {"text": "Later"}))
    assert not world.rows(InboxItem, InboxItem.unread, InboxItem.kind == "trigger")
    assert world.write(lambda tx: pulls.is_push_invited(tx, tx.get(Pull, 1)))


@pytest.mark.parametrize("kind", ["checkout", "publish"])
@pytest.mark.parametrize("error", [ChannelError(MARKER, permanent=True), CredentialsError(MARKER)], ids=repr)
@pytest.mark.parametrize("space", ["team", MAIL.space])
def test_a_public_session_learns_of_a_forges_fault_only_what_was_wrong_with_its_request(world, space, error, kind):
    begin(world, replace(ASK, space=space))

    def fail(tx):
        job = jobs.create_service_job(tx, tx.get(Session, 1), operations.load({"type": kind}))
        for _ in range(2):
            ServiceJobLoop({}, VAULT, {})._failed(tx, owners.of_service_job(tx, job), error)
        return job.output

    told = world.write(fail) + "".join(message.text for message in world.rows(Message))
    its_own = kind == "checkout" and not isinstance(error, CredentialsError)
    assert ("forge" in told, MARKER in told) == (True, space == "team" or its_own)
