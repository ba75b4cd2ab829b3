"""When the judge is paid for, and how far it may go, on a made-up clock."""

from sqlalchemy import update

from nightdesk.daemon.protocol.frames import Asking
from nightdesk.router.machines import registry
from nightdesk.shared.db.schema import Job, Message, Session, Trigger
from nightdesk.watchdog.judge import cases
from nightdesk.watchdog.judge.cases import Verdict

PERIOD = 300


def start(world, *, addressed=True):
    world.someone_speaks("a", addressed, "hi")
    world.time_passes(4)
    world.the_router_answers("dispatch")


def step(world, *calls):
    world.turns_start_or_go_on()
    world.work(world.asked("s")[-1], list(calls), "" if calls else "Waiting.")


def judge(world, state):
    def once(tx):
        opened = [cases.open_case(tx, session, PERIOD, 4000) for session in cases.due(tx, PERIOD)]
        return [cases.apply_verdict(tx, case, Verdict(state=state, reason="why")) for case in opened]

    return world.write(once)


def test_a_silent_job_is_not_judged_for_an_hour_and_is_never_stopped(world):
    start(world)
    step(world, "start")
    step(world)
    actions = []
    for minute in range(5, 6 * 60, 5):
        world.now += 5 * 60
        world.turns_start_or_go_on()
        if world.asked("s"):
            step(world)
        actions += [(minute, action) for action in judge(world, "stuck")]
    assert actions == [(60, "nudged"), (120, "reported"), (180, "nothing"), (240, "nothing"), (300, "nothing")]
    assert world.rows(Session)[0].state == "waiting"


def test_the_judge_sees_the_command_that_a_parked_session_awaits(world):
    start(world)
    step(world, "bash slowly")
    case = world.write(lambda tx: cases.open_case(tx, tx.rows(Session)[0], PERIOD, 4000))
    assert '{"kind": "running", "job": "j1"' in case.events


def loop(world, verdicts):
    actions = []
    for state in verdicts:
        world.now += PERIOD
        world.jobs_end(99)
        for _ in range(2):  # the first may have been asked before a nudge arrived
            step(world, "write")
            step(world, "start")
        actions += judge(world, state)
        assert judge(world, state) == []
    return actions


def test_progress_clears_the_warnings(world):
    start(world)
    verdicts = ["drifting", "drifting", "progressing", "stuck", "drifting", "stuck"]
    assert loop(world, verdicts) == ["nudged", "reported", "nothing", "nudged", "reported", "stopped"]


def test_speculation_is_stopped_in_silence(world):
    start(world, addressed=False)
    assert loop(world, ["stuck"] * 3)[-1] == "stopped"
    assert (world.rows(Message), world.rows(Trigger, Trigger.kind == "report")) == ([], [])


def test_a_wait_for_a_machine_or_its_owner_is_not_judged(world):
    start(world)
    step(world, "start")
    step(world)
    world.write(registry.asking, "local", Asking(world.rows(Job)[0].wire_id))
    world.now += 100 * PERIOD
    assert judge(world, "stuck") == []


def test_of_many_sessions_only_those_that_are_asked_for_are_read(world):
    for thread in "abc":
        world.someone_speaks(thread, True, "hi")
        world.the_router_answers("dispatch")
    world.write(lambda tx: tx.execute(update(Session).values(acted_at=tx.now + 1)))
    world.now += PERIOD + 2

    def look(tx):
        first, spaces = next(cases.due(tx, PERIOD)), cases.spaces_due(tx, PERIOD)
        read = [row for row in tx.identity_map.values() if isinstance(row, Session)]
        return spaces, read == [first], len(list(cases.due(tx, PERIOD))), list(cases.due(tx, PERIOD, "team"))

    assert world.write(look) == (["private:member-1"], True, 3, [])
