"""Pairs of writes that go wrong if they overlap, each with the remedy that keeps them apart.

A case sets the scene, yields the two writes, and is sent what each gave. `world.first` is the one that began first.
"""

from types import SimpleNamespace
from unittest import mock

from nightdesk.daemon.protocol.frames import Hello
from nightdesk.router.access import sign_in
from nightdesk.router.agent_files.thinkers import calls as thinker_calls
from nightdesk.router.agent_files.thinkers import state as thinkers
from nightdesk.router.decide import state as router
from nightdesk.router.intake import idle_clock, reminders
from nightdesk.router.machines import pairing, registry
from nightdesk.router.outbox import sender
from nightdesk.router.search import index
from nightdesk.shared.db import operations
from nightdesk.shared.db import schema as s
from nightdesk.shared.domain.calls import model_retries
from nightdesk.shared.domain.history import stream
from nightdesk.shared.domain.team import agent_files, memories, placement, schedules
from nightdesk.shared.domain.work import approvals, budgets, halt, jobs, listeners, messages, sessions
from nightdesk.shared.model import tools
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners
from nightdesk.watchdog.sweep import absence, cleanup, sweeper
from nightdesk.worker.state import Ask
from nightdesk.worker.tools.fork import Fork
from tests.promises.races.harness import Write, alone, heard, said
from tests.promises.test_state_machine import SETTINGS, VAULT

CASES = {}
BASH, FINISH = ("bash", {"command": "true"}), ("finish", {"outcome": "done", "text": "Done."})


def kept_apart_by(remedy):
    return lambda case: CASES.setdefault(case.__name__, (case, remedy))


def twice(write):
    return write, write


def one(world, table, *where):
    (row,) = world.rows(table, *where)
    return row


def is_awake(world, name):
    owner = one(world, s.Owner, s.Owner.id == name)
    return owner.lease_until is not None or (owner.due_at is not None and owner.due_at <= world.now)


def awaiting(world, thread="a", **arguments):
    """Return the lease of a session that waits for a command, and that command's job."""
    world.run(world.reply(lease := world.task(thread), ("bash", {"command": "true", **arguments})))
    return lease, world.rows(s.Job)[-1]


def has_read(world, words):
    return any(words in step.content for step in world.rows(s.Step))


def unread(world, kind):
    return world.rows(s.InboxItem, s.InboxItem.unread, s.InboxItem.kind == kind)


# Leases


@kept_apart_by("gate")
def two_claims(world):
    world.run(heard(said()))
    claimed = yield twice(alone(owners.claim, "router:team", "test", 15))
    assert sum(map(bool, claimed)) == 1


@kept_apart_by("gate")
def a_stale_turn_and_its_successor(world):
    lease = world.task()
    world.database.ahead += 20
    taking_over = alone(owners.claim, lease.owner, "other", 15)
    yield world.reply(lease, BASH), taking_over
    assert len(world.rows(s.Job)) == (0 if world.first is taking_over else 1)


@kept_apart_by("gate")
def a_renewal_and_a_park(world):
    lease = world.task()
    yield world.reply(lease, ("bash", {"command": "make", "wait_seconds": 600})), alone(owners.renew, {lease}, 15)
    assert one(world, s.Owner, s.Owner.id == lease.owner).lease_until is None


@kept_apart_by("gate")
def a_follow_up_and_a_park(world):
    lease = world.task()
    yield world.reply(lease, ("bash", {"command": "make", "wait_seconds": 600})), heard(said("And this."))
    assert unread(world, "trigger")
    assert is_awake(world, lease.owner)


@kept_apart_by("gate")
def a_halt_and_a_step(world):
    lease = world.task()
    yield world.reply(lease, BASH), alone(halt.halt, "operator")
    assert all(job.stopping for job in world.rows(s.Job) if job.operation.type == "command")


@kept_apart_by("gate")
def a_start_and_a_pause(world):
    lease = world.task()
    failing = Write(lambda tx: owners.back_off(tx, owner := owners.check(tx, lease), 600) or _pause(tx, owner.queue))
    yield failing, (starting := alone(sweeper.take_over, "other"))
    assert bool(world.rows(s.Pause)) is (world.first is starting) is not is_awake(world, lease.owner)


def _pause(tx, role="worker"):
    tx.insert(s.Pause(role=role, reason="Down.", since=tx.now))


# One family


@kept_apart_by("family")
def a_result_and_a_park(world):
    lease, job = awaiting(world, wait_seconds=600)
    world.write(lambda tx: owners.wake(tx, tx.get(s.Owner, lease.owner)))
    yield world.next_move(world.claim(lease.owner)), world.result(job)
    assert is_awake(world, lease.owner)


@kept_apart_by("family")
def a_result_and_the_end_of_its_wait(world):
    lease, job = awaiting(world)
    world.database.ahead += 6
    yield world.next_move(lease), world.result(job)
    assert has_read(world, "the output") != bool(unread(world, "job"))


@kept_apart_by("family")
def a_result_that_is_sent_twice(world):
    world.run(world.reply(world.task(), ("start", {"command": "true"})))
    yield twice(world.result(one(world, s.Job)))
    assert len(unread(world, "job")) == 1


@kept_apart_by("family")
def two_steps_for_one_position(world):
    lease, job = awaiting(world)
    world.run(world.result(job))
    yield twice(world.next_move(lease))
    assert [step.position for step in world.rows(s.Step, s.Step.owner_id == lease.owner)] == [0, 1, 2]


# Families that reach further


@kept_apart_by("widening")
def two_families_at_a_row_of_neither(world):
    def count(tx):
        tx.get(s.Owner, "router:team").rests += 1

    first, second = (Write(count, world.next_move(world.task(thread)).plan) for thread in "ab")
    yield first, second
    assert one(world, s.Owner, s.Owner.id == "router:team").rests == 2


@kept_apart_by("widening")
def two_families_that_remember_one_thing(world):
    fact = "remember", {"text": "Do it on Tuesdays.", "kind": "fact"}
    first, second = world.task("a"), world.task("b")
    yield world.reply(first, fact), world.reply(second, fact)
    assert len(world.rows(s.Memory)) == 1


@kept_apart_by("gate")
def two_forks_for_the_last_place(world):
    lease, settings = world.task(), Settings.model_validate({"worker": {"fork_count": 1}})
    yield twice(Write(lambda tx: Fork(brief="Part.").carry_out(tx, tx.find(s.Session, lease.owner), settings)))
    assert len(world.rows(s.Session)) == 2


# Budgets


def _about_to_ask(world):
    (first, job), (second, other) = awaiting(world, "a"), awaiting(world, "b")
    world.run(world.result(job)), world.run(world.result(other))
    return first, second


@kept_apart_by("additions")
def two_reservations(world):
    yield tuple(map(world.next_move, _about_to_ask(world)))
    assert one(world, s.Tally, s.Tally.scope == "").tokens == sum(usage.tokens for usage in world.rows(s.Usage))


@kept_apart_by("bounds")
def two_reservations_for_the_last_of_a_cap(world):
    leases = _about_to_ask(world)
    settings = Settings.model_validate(
        {"budget": {"daily_tokens": one(world, s.Tally, s.Tally.scope == "").tokens + 1}}
    )
    moves = yield tuple(world.next_move(lease, settings) for lease in leases)
    assert sum(isinstance(move, Ask) for move in moves) == 1


@kept_apart_by("gate")
def two_first_tallies(world):
    yield twice(alone(budgets.tally, "2031-05-06", ""))
    assert len(world.rows(s.Tally, s.Tally.day == "2031-05-06")) == 1


@kept_apart_by("gate")
def two_unasked_messages(world):
    world.write(budgets.spoke_unasked)
    yield twice(alone(budgets.spoke_unasked))
    assert one(world, s.Tally).messages == 3


# Intake


@kept_apart_by("gate")
def a_redelivery(world):
    world.run(heard(said()))
    first, second = yield twice(heard(said(key="k")))
    assert sorted([first[1], second[1]]) == [False, True]


@kept_apart_by("gate")
def two_first_messages_of_a_thread(world):
    yield heard(said("One.")), heard(said("Two."))
    assert [trigger.thread_id for trigger in world.rows(s.Trigger)] == [one(world, s.Thread).id] * 2


@kept_apart_by("gate")
def two_failures_after_a_green_build(world):
    def run(status):
        return heard(said(status, "build", False, kind="ci", room="build", status=status))

    world.run(run("failure")), world.run(run("success"))
    yield twice(run("failure"))
    assert len(world.rows(s.Thread)) == 2


@kept_apart_by("gate")
def two_messages_at_a_senders_limit(world):
    settings = Settings.model_validate({"router": {"sender_per_minute": 2}})
    world.run(heard(said()))
    yield twice(heard(said(), settings, "refuse"))
    assert len(world.rows(s.Trigger)) == 2


@kept_apart_by("gate")
def a_follow_up_and_its_sessions_end(world):
    lease = world.task()
    yield world.reply(lease, FINISH), heard(said("And this."))
    assert one(world, s.Trigger, s.Trigger.text == "And this.").state == "pending"


@kept_apart_by("gate")
def two_first_uses_of_an_owner(world):
    yield twice(alone(owners.WATCHDOG.of, "team"))
    assert len(world.rows(s.Owner)) == 1


@kept_apart_by("gate")
def two_first_uses_of_home(world):
    first, second = yield twice(alone(messages.home))
    assert first.id == second.id


@kept_apart_by("gate")
def a_notice_that_is_given_once(world):
    world.write(lambda tx: messages.say(tx, messages.home(tx), "Hello."))
    yield twice(Write(lambda tx: messages.say_once(tx, messages.home(tx), "Once.", key="once")))
    assert [message.text for message in world.rows(s.Message)] == ["Hello.", "Once."]


@kept_apart_by("gate")
def news_and_a_rest(world):
    idle = Settings.model_validate({"idle": {"enabled": True}}).idle
    trigger, _ = world.run(heard(said()))
    world.write(lambda tx: idle_clock.rest(tx, owners.IDLE.of(tx, "team"), idle))
    resting = Write(lambda tx: idle_clock.rest(tx, owners.IDLE.of(tx, "team"), idle))
    yield resting, alone(idle_clock.reset, trigger, idle)
    assert one(world, s.Owner, s.Owner.queue == "idle").rests == (0 if world.first is resting else 1)


@kept_apart_by("gate")
def two_cursors_of_a_channel(world):
    world.write(listeners.save, "slack", {"a": 1})
    yield alone(listeners.save, "slack", {"b": 2}), alone(listeners.save, "slack", {"c": 3})
    assert world.write(listeners.cursors, "slack") == {"a": 1, "b": 2, "c": 3}


# The Router


def _dispatching(world):
    world.someone_speaks("a", True, "Do it.", "team")
    (lease,) = world.asked("router")
    answer = world.answer([("dispatch", {"triggers": ["t1"], "brief": "Do it."})])
    return world.turn(lease, router.commit, world.turns[lease], answer, SETTINGS)


@kept_apart_by("gate")
def a_dispatch_and_a_follow_up(world):
    yield _dispatching(world), heard(said("And this."))
    assert [trigger.state for trigger in world.rows(s.Trigger)] == ["dispatched", "forwarded"]


@kept_apart_by("gate")
def a_dispatch_and_a_stop(world):
    yield _dispatching(world), heard(said("/stop"))
    assert not any(session.live for session in world.rows(s.Session))


@kept_apart_by("gate")
def two_placements(world):
    world.write(registry.connect, Hello(1, "second", "journal", "Linux", "bubblewrap"), None, 10**9)

    def place(tx):
        sessions.create(tx, "team", "member-1", "Do it.", speculative=False, machine=placement.least_loaded(tx))

    yield twice(Write(place))
    assert {session.machine_id for session in world.rows(s.Session)} == {"local", "second"}


@kept_apart_by("gate")
def a_pause_that_ends_as_another_call_fails(world):
    lease = world.task()
    world.write(_pause)
    error = mock.Mock(cause="key", retry_after=0)
    failing = Write(lambda tx: model_retries.pause(tx, tx.get(s.Owner, lease.owner), error))
    yield failing, Write(lambda tx: model_retries.resume(tx, tx.get(s.Owner, lease.owner)))
    assert bool(world.rows(s.Pause)) is (world.first is not failing)


@kept_apart_by("gate")
def one_memory_twice(world):
    yield twice(alone(memories.add, "team", "fact", "It is on Tuesday.", source="t1", person="member-1"))
    assert len(world.rows(s.Memory)) == 1


def _schedule(tx):
    tool = tools.Schedule(text="Report.", cron="0 9 * * *")
    return schedules.create(tx, tool, messages.home(tx), "member-1", "UTC")


@kept_apart_by("gate")
def two_schedules_for_the_last_place(world):
    world.write(lambda tx: [_schedule(tx) for _ in range(schedules._MOST - 1)])
    yield twice(Write(_schedule))
    assert len(world.rows(s.Schedule)) == schedules._MOST


def _share(tx):
    here = messages.home(tx, "private:member-1")
    return approvals.ask_to_share(tx, tools.Share(thread="news", text="The news."), here, "member-1", None)


@kept_apart_by("gate")
def two_questions_for_the_last_place(world):
    world.write(lambda tx: [_share(tx) for _ in range(approvals.MOST_PENDING - 1)])
    yield twice(Write(_share))
    assert len(world.rows(s.Approval)) == approvals.MOST_PENDING


# Work with no lease


@kept_apart_by("gate")
def an_approval_and_its_expiry(world):
    def approve(tx):
        for approval in tx.rows(s.Approval, state="pending"):
            approvals.decide(tx, approval, "approved", by="member-1")

    world.write(_share)
    world.database.ahead += 10**7
    yield Write(approve), alone(approvals.expire)
    was_shared = bool(world.rows(s.Message, s.Message.text == "The news."))
    assert (one(world, s.Approval).state == "approved") is was_shared


def _fall_due(world):
    schedule = world.write(_schedule)
    world.database.ahead += schedule.next_at - world.now + 1
    return schedule


@kept_apart_by("gate and key")  # either is enough
def two_routers_fire_a_schedule(world):
    _fall_due(world)
    yield twice(alone(reminders.fire, SETTINGS))
    assert len(world.rows(s.Trigger)) == 1


@kept_apart_by("gate")
def a_schedule_fires_as_it_is_cancelled(world):
    ref = _fall_due(world).ref
    yield alone(reminders.fire, SETTINGS), Write(lambda tx: (schedules.cancel(tx, ref, "team"), tx.flush()))
    assert one(world, s.Schedule).next_at is None


@kept_apart_by("gate")
def two_marks_of_sent_messages(world):
    world.write(lambda tx: [messages.say(tx, messages.home(tx), text) for text in ("One.", "Two.")])
    lease = world.claim(one(world, s.Thread).ref)
    yield twice(world.turn(lease, sender._sent))
    assert [message.state for message in world.rows(s.Message)] == ["sent", "sent"]


@kept_apart_by("gate")
def two_routers_index_a_message(world):
    world.run(heard(said("Releases are on Tuesdays.")))
    yield twice(alone(index.add, world.write(index.prepare, s.Trigger, 1)))
    assert len(world.rows(s.Passage)) == 1


@kept_apart_by("gate")
def two_copies_into_the_teams_trajectory(world):
    world.write(stream.catch_up)
    world.run(heard(said()))
    yield twice(alone(stream.catch_up))
    assert len(world.rows(s.StreamStep)) == 1


@kept_apart_by("gate")
def two_routers_start_a_thinker(world):
    world.write(stream.catch_up)
    files = {"thinkers/one/step": (b"#!/bin/sh\n", True), "thinkers/one/subscriptions.jsonl": (b"{}\n", False)}
    world.write(agent_files.replace, files)
    yield twice(alone(thinkers.advance, SETTINGS.thinkers))
    assert len(world.write(lambda tx: tx.rows(s.Thinker))) == 1


@kept_apart_by("gate")
def a_thinkers_repeated_call(world):
    def command(tx, thinker, words):
        return stream.append(tx, "thought", "one", "Hm.").ref

    world.write(stream.catch_up)
    with mock.patch.object(thinker_calls, "_caller"):
        outputs = yield twice(alone(thinker_calls._once, "local", SimpleNamespace(session="s1", call="1"), command, []))
    assert set(outputs) == {one(world, s.StreamStep).ref}


@kept_apart_by("gate")
def a_sign_in_link_used_twice(world):
    code = world.write(sign_in.issue, "link", sign_in.digest("token"), "member-1")
    cookies = yield twice(alone(sign_in.with_link, code, "token"))
    assert sum(map(bool, cookies)) == 1


@kept_apart_by("gate")
def a_pairing_code_used_twice(world):
    code = world.write(pairing.invite, "laptop", "member-1")
    names = yield tuple(alone(pairing.identify, letter * 32, code) for letter in "ab")
    assert names.count("laptop") == 1


@kept_apart_by("gate")
def two_listeners(world):
    world.write(listeners.hold, "slack", "old", -1)
    held = yield tuple(alone(listeners.hold, "slack", holder, 15) for holder in "ab")
    assert held.count(True) == 1


@kept_apart_by("gate")
def two_copies_of_the_agent_files(world):
    yield tuple(alone(agent_files.replace, {f"rules/{name}.toml": (b"", False)}) for name in "ab")
    assert len(world.write(agent_files.files)) == 1


@kept_apart_by("gate")
def two_values_of_a_secret(world):
    yield tuple(alone(VAULT.put, "KEY", f"made-up-{letter}", ["team"]) for letter in "ab")
    assert len(world.rows(s.Secret, ~s.Secret.retired)) == 1


# Machines


@kept_apart_by("gate")
def a_first_job_and_the_first_machine(world):
    world.write(lambda tx: tx.delete(tx.get(s.Machine, "local")))
    hello = Hello(1, "local", "journal", "Linux", "bubblewrap")
    yield world.reply(world.task(), BASH), alone(registry.connect, hello, None, 15)
    assert one(world, s.Job).machine_id == "local"


@kept_apart_by("gate")
def a_result_and_a_lost_journal(world):
    world.run(world.reply(world.task(), ("start", {"command": "true"})))
    yield world.result(one(world, s.Job)), alone(jobs.end_as_unknown, "local", "The machine lost its job journal")
    assert len(unread(world, "job")) == 1


@kept_apart_by("gate")
def two_sweeps_tell_of_an_absence(world):
    awaiting(world)
    world.write(registry.keep_online, "local", None, 0)
    world.write(lambda tx: owners.OUTBOX.of(tx, tx.get(s.Thread, 1)))
    world.database.ahead += SETTINGS.daemon.offline_seconds + 1
    yield twice(alone(absence.act, SETTINGS.daemon, 10**6))
    assert len(world.rows(s.Message)) == 1


@kept_apart_by("gate")
def two_sweeps_save_a_workspace(world):
    lease, _ = awaiting(world)
    world.write(lambda tx: sessions.stop(tx, tx.find(s.Session, lease.owner), "member-1"))
    world.jobs_end(99)
    world.database.ahead += SETTINGS.daemon.keep_seconds + 1
    yield twice(alone(cleanup.act, SETTINGS.daemon))
    assert sum(isinstance(job.operation, operations.Diff) for job in world.rows(s.Job)) == 1
