"""Skills and AGENTS.md: what a session is told, and what reaches its sandbox."""

import json
import shutil

import pytest
from sqlalchemy import select

from nightdesk.bench.model import call
from nightdesk.daemon.isolation import Exposure
from nightdesk.daemon.workspace import instructions
from nightdesk.shared.db.database import Tx, create_engine
from nightdesk.shared.db.schema import File, Machine
from nightdesk.shared.domain.team import agent_files, skill_format
from nightdesk.shared.domain.team import skills as stored
from tests.support.scripts import acts, done, requests_of, team
from tests.support.service import eventually

SHIPPED = "review-pull-request"


def skill_md(name, description="Writes release notes.", body="Run scripts/notes.sh."):
    return f"---\nname: {name}\ndescription: {description}\n---\n\n{body}\n".encode()


def parsed(content, name="notes"):
    return skill_format.read(name, "team", [skill_format.Member("SKILL.md", len(content), False, lambda: content)])


def in_store(service, work):
    engine = create_engine(service.settings.get("database_url") or service.data / "nightdesk.db", 15)
    with engine.connect() as connection, Tx(connection, 0) as tx:
        found = work(tx)
    engine.dispose()
    return found


def test_a_file_as_people_save_it_reads_like_a_clean_one():
    content = skill_md("notes", ">\n  Writes\n  notes.\nmetadata: {a: 1}", "One\n---\nTwo")
    skill = parsed(b"\xef\xbb\xbf\r\n" + content.replace(b"\n", b"\r\n"))
    assert (skill.description, skill.instructions, skill.faults) == ("Writes notes.", "One\n---\nTwo", [])
    assert parsed(skill_md("2048", "no"), "2048").description == "no"


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("Fixes issue #12, in C# too", None),
        ("Use when: asked", None),
        ("[Beta] Writes notes", None),
        ("`notes` writes *notes*: {all}", None),
        ("*Always* use it", None),
        ("!notes writes them", None),
        ("&more writes notes", None),
        ('"Notes" are its job', None),
        ("[" * 1000, None),
        ("Writes notes\nargument-hint: [from] [to]", "Writes notes"),
        ("Writes notes\n# a comment\nmetadata:\n  description: another", "Writes notes"),
        ("\n  Use when: asked\n  about #12", "Use when: asked about #12"),
        ("Writes\nnotes", "Writes notes"),
        ("\xa0Writes notes", "Writes notes"),
        ('"Says \\"hi\\": caf\\u00e9" # a comment\nargument-hint: [a] [b]', 'Says "hi": café'),
        ("'It''s #1'", "It's #1"),
        ('"Use on "notes" files"', 'Use on "notes" files'),
        (">-\n  Use when: asked\n\n  # or not\nargument-hint: [a] [b]", "Use when: asked # or not"),
    ],
    ids=range(18),
)
def test_a_description_reads_as_its_writer_meant(written, meant):
    skill = parsed(skill_md("notes", written))
    assert (skill.name, skill.description, skill.faults) == ("notes", meant or written, [])


def test_a_skill_as_long_as_published_ones_loads():
    assert len(parsed(skill_md("notes", body="x" * 170_000)).instructions) == 170_000


@pytest.mark.parametrize(
    ("content", "state", "fault"),
    [
        (b"# Notes\n", "broken", "between two lines of ---"),
        (b"---\nname: notes\n---\n", "broken", "needs a `description`"),
        (b"---\n- a list\n---\n", "broken", "needs a `description`"),
        (skill_md("notes", "caf?").replace(b"?", b"\xe9"), "broken", "line 3: this is not UTF-8"),
        (skill_md("notes", body="x" * 300_000), "broken", "limit of 256 KiB"),
        (skill_md("other"), "ready", "should be notes, like its folder"),
        (skill_md("notes", "x" * 2000), "ready", "limit of 1024"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named(content, state, fault):
    skill = parsed(content)
    assert skill.state == state
    assert fault in skill.faults[0]


def test_a_team_skill_overrides_a_shipped_one_only_if_it_works_and_never_in_public(world):
    def told(content, space):
        world.write(agent_files.replace, {f"skills/{SHIPPED}/SKILL.md": (content, False)})
        return world.write(stored.events, space)[0]["text"]

    shipped = next(skill for skill in skill_format.shipped() if skill.name == SHIPPED).description
    assert not any(skill.faults for skill in skill_format.shipped())
    ours = told(skill_md(SHIPPED, "Our way."), "private:member-1")
    assert f"{SHIPPED}: Our way." in ours
    assert shipped not in ours
    assert shipped in told(skill_md(SHIPPED, "Our way."), "public:forum")
    assert shipped in told(b"junk", "team")


@pytest.mark.parametrize(("count", "last"), [(30, "skill-029: Long"), (300, "skill-299"), (700, " more")])
def test_the_list_is_bounded_and_loses_descriptions_before_names(world, count, last):
    names = [f"skill-{number:03}" for number in range(count)]
    world.write(
        agent_files.replace, {f"skills/{name}/SKILL.md": (skill_md(name, "Long. " * 150), False) for name in names}
    )
    (event,) = world.write(stored.events, "team")
    assert len(event["text"]) <= stored.MAX_LIST_CHARS
    assert last in event["text"]


@pytest.fixture
def folder(desk):
    top = desk.data / "skills"
    contents = {
        "notes/SKILL.md": skill_md("notes"),
        "notes/scripts/notes.sh": b'#!/bin/sh\ncat "$(dirname "$0")/../a b\'s.txt"\n',
        "notes/a b's.txt": "Ghi chú".encode(),
        "plain/SKILL.md": skill_md("plain", "Has no files.", "Be brief."),
        "broken/SKILL.md": b"No front matter",
        "README.md": b"Our skills",
    }
    for path, content in contents.items():
        (top / path).parent.mkdir(parents=True, exist_ok=True)
        (top / path).write_bytes(content)
    (top / "notes/scripts/notes.sh").chmod(0o755)
    eventually(lambda: "broken" in [skill["name"] for skill in desk.get("/v1/skills")["items"]])
    yield top
    shutil.rmtree(top)
    eventually(lambda: all(skill["source"] == "shipped" for skill in desk.get("/v1/skills")["items"]))


@pytest.mark.both_ways
def test_a_worker_is_told_of_skills_and_runs_the_script_of_one(desk, model, folder):
    seen = {}

    def story(request):
        seen["list"] = next(event["text"] for event in request.events if event["kind"] == "skills")
        for name in ("plain", "broken", "../notes", "notes"):
            seen[name], _ = yield call("skill", name=name)
        said, _ = yield call("bash", command="cd ~/skills/notes && scripts/notes.sh && test ! -x SKILL.md && echo !")
        yield done(said)

    model.script = team(acts(story))
    desk.say("Write the notes")
    assert desk.hears(seconds=120)[0].strip() == "Ghi chú!"
    assert "notes: Writes release notes.\nplain: Has no files." in seen["list"]
    assert "broken" not in seen["list"]
    assert "Run scripts" not in requests_of(model, "worker")[0].text
    assert seen["plain"] == "Be brief."
    assert seen["broken"].startswith("Error: that skill is broken: SKILL.md must start")
    assert "These are here: notes, plain" in seen["../notes"]
    assert seen["notes"].startswith("Run scripts/notes.sh.")
    assert not in_store(desk, lambda tx: tx.count(File, File.name == "skill.tar"))
    assert "The skill broken is broken" in desk.log

    listed = desk.run("skills", "--json")
    states = {skill["name"]: skill["state"] for skill in map(json.loads, listed.stdout.splitlines())}
    assert {"broken": "broken", "notes": "ready", SHIPPED: "ready"}.items() <= states.items()
    assert listed.returncode == 1
    checked = desk.run("skills", folder / "notes")
    assert (checked.returncode, checked.stdout) == (0, "notes  team     ready       Writes release notes.\n")


def test_the_workspaces_agents_md_is_in_the_first_request_but_not_in_public(desk, model):
    def stored_is(text):
        eventually(lambda: in_store(desk, lambda tx: tx.scalar(select(Machine.instructions).limit(1))) == text)

    model.script = team(lambda request: done(str([e["text"] for e in request.events if e["kind"] == "conventions"])))
    file = desk.data.with_name("project") / "AGENTS.md"
    file.write_bytes(b"\xef\xbb\xbfUse tabs.\r\nRun make.\r\n")
    try:
        stored_is("Use tabs.\nRun make.")
        desk.say("Tidy up")
        assert desk.hears() == [str(["Use tabs.\nRun make."])]
        desk.space = desk.space.replace("private", "public")
        desk.say("Tidy up")
        assert desk.hears() == ["[]"]
        assert len(requests_of(model, "worker")) == 2
    finally:
        file.unlink()
    stored_is(None)


def test_agents_md_is_bounded_and_its_link_is_followed_only_within_the_workspace(tmp_path):
    workspace = tmp_path.resolve() / "project"
    (workspace / "data").mkdir(parents=True)

    def through(target, text):
        (workspace / target).write_text(text)
        (workspace / "AGENTS.md").unlink(missing_ok=True)
        (workspace / "AGENTS.md").symlink_to(target)
        return instructions.read(Exposure(workspace, hidden=(workspace / "data",)))

    assert through("CONTRIBUTING.md", "x" * 50_000) == "x" * 12_000 + instructions.CUT
    assert through("../outside.md", "private") == ""
    assert through("data/api_token", "private") == ""
