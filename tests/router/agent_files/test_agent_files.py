"""The mind's rules and prompts take effect with no restart."""

import shutil

import pytest

from nightdesk.router.agent_files import agent_folder
from nightdesk.router.intake import pipeline
from nightdesk.router.intake.filtering import rule_files
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.db.schema import Job, Session
from nightdesk.shared.domain.team import agent_files, persona
from nightdesk.shared.domain.work import approvals, halt, jobs
from nightdesk.shared.settings.main import Settings
from tests.support.scripts import requests_of
from tests.support.service import eventually

DROP_ALL = '[[rules]]\nname = "all"\nsource = "*"\n'


def put(world, **files):
    world.write(agent_files.replace, {f"rules/{name}.toml": (text.encode(), False) for name, text in files.items()})


def hear(world, text, space="team", role="member", **settings):
    incoming = Incoming("api", space, "main", "member-1", role, text, True)
    return world.write(pipeline.accept, incoming, Settings.model_validate(settings))[0]


def test_the_settings_rules_come_first_and_then_files_by_name(world):
    put(world, b=DROP_ALL, a='\ufeff[[rules]]\r\nname = "urgent"\r\naction = "keep"\r\ntext = "urgent"\r\n')
    assert hear(world, "hello").reason == "b.toml:all"
    assert hear(world, "urgent").state == "pending"
    assert hear(world, "hello", rules=[{"name": "mine", "action": "keep", "text": "hello"}]).state == "pending"
    put(world)
    assert hear(world, "hello").state == "pending"


def test_rules_hold_for_a_reader_who_cannot_see_the_team(world):
    put(world, a=DROP_ALL)

    def seen_from_outside(tx):
        tx.audience = Audience.of_prompts("public:forum")
        return [rule.name for rule in rule_files.current(tx)]

    assert world.write(seen_from_outside) == ["a.toml:all"]


@pytest.mark.parametrize("command", ["/approve a1", "/deny a1", " /STOP ", "/halt", "/status", "/resume"])
def test_no_rule_file_drops_a_command(world, command):
    put(world, a=DROP_ALL)
    assert hear(world, command).reason == "command"


def test_a_rule_file_may_be_a_link(world, tmp_path, caplog):
    (tmp_path / "rules").mkdir()
    (tmp_path / "kept.toml").write_text(DROP_ALL)
    (tmp_path / "rules/a.toml").symlink_to("../kept.toml")
    (tmp_path / "rules/b.toml").symlink_to("../gone.toml")
    world.write(agent_files.replace, agent_folder.contents(tmp_path))
    assert hear(world, "hello").reason == "a.toml:all"
    assert "Left out rules/b.toml: No such file" in caplog.text


def test_a_rule_cannot_pose_as_a_built_in_reason(world):
    put(world, a=DROP_ALL.replace('"all"', '"outsider"'))
    assert hear(world, "hello").reason == "a.toml:outsider"


@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        ("[[rules", "line 4|end of document"),
        ('[[rules]]\nname = "x"\ntext = "("', "rules.1.text"),
        ('[[rules]]\nname = "x"\ntext = "a{99999999999999}"', "too large"),
        ('[[rules]]\nname = "x"', "at least one condition"),
        ("[budget]\ndaily_usd = 0", "budget: no such key"),
    ],
)
def test_a_broken_file_is_reported_and_drops_nothing(world, tail, cause):
    put(world, broken=DROP_ALL + tail, sound='[[rules]]\nname = "lunch"\ntext = "lunch"')
    assert hear(world, "hello").state == "pending"
    assert hear(world, "lunch").state == "dropped"
    (problem,) = world.write(rule_files.problems)
    assert problem.startswith("rules/broken.toml")
    assert any(words in problem for words in cause.split("|"))


def test_a_file_is_parsed_once_for_each_change(world, monkeypatch):
    parsed, parse = [], rule_files.parse
    monkeypatch.setattr(rule_files, "parse", lambda path, text: parsed.append(text) or parse(path, text))
    for version in ("# one\n", "# two\n"):
        put(world, counted=version)
        for _ in range(3):
            hear(world, "hello")
    assert parsed == ["# one\n", "# two\n"]


def test_a_halt_puts_off_an_approved_merge_and_does_not_lose_it(world):
    world.someone_speaks("main", True, "hi", "team")
    world.decide(world.asked("router")[0], "dispatch")

    def approve(tx):
        approval = approvals.ask_to_merge(tx, tx.get_one(Session, 1), "a diff", {"commit": "0" * 40})
        approvals.decide(tx, approval, "approved")

    world.write(approve)
    world.write(halt.halt, "member-1")
    (merge,) = world.rows(Job, Job.by_service)
    assert merge.state == "open"
    world.write(
        lambda tx: jobs.end_service_job(tx, tx.get_one(Job, merge.id), "exited", "", 0)
    )  # `world` runs no errand


@pytest.fixture
def prompts(desk):
    (folder := desk.data / "prompts").mkdir()
    yield folder
    shutil.rmtree(folder)
    eventually(lambda: not desk.get("/v1/status")["mind_problems"])


def test_prompts_are_added_within_a_bound_and_kept_from_public_spaces(desk, model, prompts):
    (prompts / "persona.md").write_text("Be dry.")
    (prompts / "router.md").write_text("Mind the pager.")
    (prompts / "worker.md").write_text("Use tabs." + " " * persona.MAX_CHARS + "Never read.")
    assert "prompts/worker.md has 4,020" in eventually(lambda: desk.get("/v1/status")["mind_problems"])[0]
    assert desk.get("/v1/status")["ready"]

    def systems():
        model.requests.clear()
        desk.say("echo hello")
        desk.hears()
        return [requests_of(model, role)[0].messages[0]["content"] for role in ("router", "worker")]

    router, worker = systems()
    assert router.endswith("Be dry.\n\n# The team's instructions\n\nMind the pager.\n")
    assert "Be dry." in worker
    assert "Use tabs." in worker
    assert "Never read." not in worker
    desk.space = desk.space.replace("private", "public")
    outside = systems()
    assert router.startswith(outside[0])
    assert "Be dry." not in "".join(outside)


def test_a_slow_rule_leaves_the_service_answering_and_shows_in_its_status(desk):
    (folder := desk.data / "rules").mkdir(exist_ok=True)
    (file := folder / "slow.toml").write_text(
        '[[rules]]\nname = "x"\ntext = "(a|aa)+$"\n[[rules]]\nname = "y"\nkind = "z"'
    )
    try:
        eventually(lambda: "rules.1.kind" in desk.run("status").stdout)
        desk.say("echo " + "a" * 80 + "-")
        desk.hears()
        assert "slow.toml:x is too slow" in desk.run("status").stdout
    finally:
        file.unlink()
        eventually(lambda: not desk.get("/v1/status")["mind_problems"])
