"""Files as people write them read as meant, or get a message with the file, the line and the cause."""

import json
import re
import warnings

import pytest
import tomli_w
from hypothesis import assume, given
from hypothesis import strategies as st

from nightdesk.daemon.isolation import RefusedError
from nightdesk.daemon.personal import policy
from nightdesk.daemon.workspace.project import Project
from nightdesk.router.agent_files.thinkers import folder
from nightdesk.router.decide.replay import run
from nightdesk.router.intake.filtering import rule_files, slow_rules
from nightdesk.shared.base import patterns, written_files
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.domain.team import agent_files, persona
from nightdesk.shared.settings import main as settings_file
from nightdesk.shared.settings import rules as rule_settings
from nightdesk.shared.settings.channel_registry import CHANNELS
from tests.cli.command import nightdesk
from tests.router.agent_files.test_agent_files import DROP_ALL, hear, put

RULE = '# noise\n[[rules]]\nname = "x"\n'
SENTENCE = "Could you please look at why the deploy of the shop failed this morning, thanks?"


def store(world, files):
    world.write(agent_files.replace, {path: (content, False) for path, content in files.items()})


@pytest.mark.parametrize(
    "condition",
    [r'text = "\bdeployed\b"', 'source = "API"', 'kind = "Message "', 'space = "Team"', "text = '/u/{id}|x{e}'"],
)
def test_a_rule_reads_as_meant(world, condition):
    put(world, a=RULE + condition)
    assert hear(world, "deployed /u/{id}").reason == "a.toml:x"
    assert not world.write(rule_files.problems)
    if "text" in condition:
        assert hear(world, "redeployed").state == "pending"


DOUBTS = [
    ('source = "slak"', "one of api, slack"),
    ('source = "slack|github"', "one of api, slack"),
    ('kind = "comment*"', "one of message"),
    ('space = "general"', "team, private:NAME"),
    ('space = "dm:*"', "team, private:NAME"),
    (r'sender = "CORP\bob"', "U+0008"),
    (r'sender = "CORP\tom"', "a tab"),
    ('thread = "^standup.*"', "glob"),
    ('sender = ".*-bot"', "glob"),
    ('sender = "deploy-bot$"', "glob"),
    ('sender = "@deploy-bot"', "slack:U0123ABCD"),
    ('thread = ""', "empty"),
    ('text = "“deployed”"', "curly quotes"),
    ('text = "build\xa0ok"', "no-break space"),
]


@pytest.mark.parametrize(("condition", "cause"), DOUBTS)
def test_a_rule_that_cannot_match_is_named_and_the_rest_goes_on(world, tmp_path, condition, cause):
    text = f"{RULE}{condition}\n{DROP_ALL}"
    put(world, a=text)
    assert hear(world, "hello").reason == "a.toml:all"
    (tmp_path / "nightdesk.toml").write_text(text)
    said = world.write(rule_files.problems)
    assert len(settings_file.load(tmp_path, warn=said.append).rules) == 2
    with pytest.raises(UserError) as refused:
        run.check({"rules/a.toml": text})
    for message, name in zip([*said, str(refused.value)], ["a.toml", "nightdesk.toml", "a.toml"], strict=True):
        assert all(part in message for part in (name, "line 4", cause))


def test_every_channel_is_a_source_that_rules_know():
    assert set(CHANNELS) <= set(rule_settings.SOURCES)


def test_files_in_other_encodings_or_under_other_names_are_named(world):
    files = {"rules/a.toml": f'{RULE}text = "déployé"\n{DROP_ALL}'.encode("cp1252"), "rules/b.toml.txt": b""}
    files |= {"prompts/persona.md": "Be\nblasé".encode("cp1252"), "prompts/router.md": "Be dry".encode("utf-16")}
    store(world, files | {"prompts/Worker.md.txt": b"Use tabs", "prompts/README.md": b"Ours"})
    assert hear(world, "hello").reason == "a.toml:all"
    assert sorted(
        each.partition(";")[0] for each in world.write(rule_files.problems) + world.write(persona.problems)
    ) == [
        "prompts/Worker.md.txt is not read: it must be named prompts/worker.md.",
        "prompts/persona.md, line 2: this is not UTF-8 text",
        "prompts/router.md, line 1: this is UTF-16, not UTF-8",
        "rules/a.toml, line 4: this is not UTF-8 text",
        "rules/b.toml.txt is not read: a file of rules must be named rules/NAME.toml.",
    ]
    assert "\0" not in world.write(persona.added, "router")


SYNTAX = [
    ("# ours\n\nKEY = “hush”".encode(), "curly quotes"),
    ('# ours\n\nKEY = "hush”\n'.encode(), "curly quotes"),
    ('# “ours”\n\nKEY\xa0= "hush"'.encode(), "no-break space"),
    ('# ours\r\n\r\n\u200bKEY = "hush"'.encode(), "zero width space"),
    (b'# ours\n\nKEY = "hush\\d"', "single quotes"),
    ('# ours\n\nKEY = "hushé"'.encode("cp1252"), "not UTF-8"),
]
VALUES = [
    (b'[people]\na = ["slack:U1"]\nb = ["hush@example.com"]', "as in slack:U0123ABCD"),
    (b'[people]\nb = ["slack:U1",\n  "Slack: hush",\n]', "as in slack:U0123ABCD"),
    (b'[people]\n\n"Member One" = ["slack:U1"]', "ASCII letters"),
    (b'[people]\n\nb = "slack:hush"', "square brackets"),
    ('[people]\n\nb = ["slack:hush\xa0"]'.encode(), "no-break space"),
    (b'[people]\n\n[people.b]\nslack = "hush"', "must be a list"),
    ('[people]\n\nRené = ["slack:hush"]'.encode(), "U+00E9"),
    ('\n\nname\u3000= "hush"'.encode(), "U+3000"),
    (b"\n\n[slack.rooms.#hush]", "needs quotes"),
    (b'\n\n[rules]\nname = "x"', "[[rules]]"),
    (b'[[rules]]\nname = """[\\""""\ntext = "*hush*"', "write .*"),
    (b'[[rules]]\nname = "x"\ntext = "((a{999}){999}){999}"', "too large"),
    (b'[email]\n\n[email.imap]\npassword = "a"', "host: is missing"),
    (b'\n\nzone = "Berlin"', "Europe/Berlin"),
]


@pytest.mark.parametrize(("content", "cause"), SYNTAX + VALUES)
def test_bad_settings_get_their_line_and_cause(tmp_path, content, cause):
    (tmp_path / "nightdesk.toml").write_bytes(content.replace(b"KEY", b"api_token"))
    with pytest.raises(UserError) as refused:
        settings_file.load(tmp_path)
    assert all(part in str(refused.value) for part in ("nightdesk.toml", "line 3", cause))
    assert "hush" not in str(refused.value).replace(str(tmp_path), "")


def test_no_setting_would_print_a_regular_expression():
    assert not re.search(r'"pattern(Properties)?"', json.dumps(settings_file.Settings.model_json_schema()))


def test_the_command_warns_of_settings_that_cannot_be_meant_and_goes_on(tmp_path):
    text = 'slack.bot_token = "hush\xa0"\nemail.authserv_id = "spf=pass"\npeople.a = ["github:@a", "matrix:@a:b"]\n'
    (tmp_path / "nightdesk.toml").write_text(text)
    shown = nightdesk("models", "--data", tmp_path, env={"ANTHROPIC_API_KEY": "made-up"})
    assert shown.returncode == 0
    for pattern in ("no-break space.*line 1", "outlook.*line 2", "matches nobody.*line 3"):
        assert re.search(pattern, shown.stderr)
    assert "hush" not in shown.stderr
    assert shown.stderr.count("matches nobody") == 1


@given(st.lists(st.text("a[]{}#\"'\\\n= "), min_size=1, max_size=5), st.booleans(), st.data())
def test_a_keys_line_is_found_whatever_the_strings_hold(texts, multiline, data):
    entries = [tomli_w.dumps({f"k{n}": text}, multiline_strings=multiline) for n, text in enumerate(texts)]
    number = data.draw(st.integers(0, len(texts) - 1))
    line = "".join(entries[:number]).count("\n") + 2
    assert (
        written_files.Toml("f", "[t] # it's [\n" + "".join(entries))
        .fault(["t", f"k{number}"], "")
        .endswith(f"line {line})")
    )


@pytest.mark.parametrize(("content", "cause"), SYNTAX)
def test_the_daemons_files_get_their_line_and_cause(tmp_path, content, cause):
    (file := tmp_path / ".nightdesk.toml").write_bytes(content.replace(b"KEY", b"setup"))
    with pytest.raises(RefusedError, match=rf"\.nightdesk.toml.*line 3.*{cause}"):
        Project.read(tmp_path, ())
    with pytest.raises(policy.PolicyError, match=rf"\.nightdesk.toml, line 3.*{cause}"):
        policy.load(file, [], [])


def test_the_daemons_values_get_their_line_and_cause(tmp_path):
    file = tmp_path / ".nightdesk.toml"
    for text, cause in [('\nsetup = "make\xa0all"', "no-break space"), ("\n" + r'''setup = "grep '\bx'"''', "control")]:
        file.write_text(text)
        with pytest.raises(RefusedError, match=f"line 2.*{cause}"):
            Project.read(tmp_path, ())
    for text, cause in [
        ('commands = ["ls",\n"git\xa0log"]', "no-break space"),
        ('\nfolders = ["~nobody-here"]', "full"),
    ]:
        file.write_text(text)
        with pytest.raises(policy.PolicyError, match=f"line 2.*{cause}"):
            policy.load(file, [], [])


def thinker(world, content):
    store(world, {"thinkers/a/step": b"true", "thinkers/a/subscriptions.jsonl": content})
    return world.write(folder.load)["a"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n{“types”: []}".encode(), "curly quotes"),
        ('\n{"types": ["café"]}'.encode("cp1252"), "not UTF-8"),
        (b'\n{"types": ["message, observation"]}', "one word"),
        (b'\n{\n  "types": []\n}', "one whole JSON object"),
    ],
)
def test_a_thinkers_subscription_gets_its_line_and_cause(world, content, cause):
    assert re.match(f"subscriptions.jsonl, line 2: .*{cause}", thinker(world, content).problem)


def test_a_thinker_hears_messages_in_any_case(world):
    assert "message" in thinker(world, b'{"types": ["Message"]}').subscriptions[0].types


def test_nested_repeats_on_a_sentence_get_their_answer(world):
    rules = [{"name": "words", "text": r"^(\w+\s?)+$"}]
    assert hear(world, SENTENCE, rules=rules).state == "pending"
    assert hear(world, "just some words", rules=rules).reason == "words"


def test_a_slow_rule_loses_nothing_is_named_and_gets_little_time(world, monkeypatch, caplog):
    limits, found, hard = [], patterns.found, "a" * 80 + "?"
    monkeypatch.setattr(slow_rules, "_slow", {})
    monkeypatch.setattr(patterns, "found", lambda *given: limits.append(given[2]) or found(*given))
    put(world, a=RULE + 'text = "(a|aa)+$"')
    assert [hear(world, text).state for text in (hard, hard, "aaa")] == ["pending", "pending", "dropped"]
    assert limits[1:] == [0.005, 0.005]
    (problem,) = world.write(rule_files.problems)
    assert "a.toml:x is too slow" in problem
    assert caplog.text.count(problem) == 1
    put(world, a=DROP_ALL)
    assert not world.write(rule_files.problems)
    assert hear(world, hard, rules=[{"name": "mine", "action": "keep", "text": "(a|aa)+$"}]).state == "pending"
    assert "mine is too slow" in world.write(rule_files.problems)[0]


PIECES = [
    *"ab{}{},12[]^$()|*+?-. e",
    r"\b",
    r"\w",
    r"\{",
    "\\\\",
    "(?i)",
    "(?x)",
    "(?=",
    "(?<!a)",
    r"\1",
    "{id}",
    "{,2}",
]


@given(st.lists(st.sampled_from(PIECES), max_size=7).map("".join), st.lists(st.text("abA{}1,e id"), max_size=5))
def test_a_pattern_means_what_it_does_in_python(text, samples):
    with warnings.catch_warnings(action="ignore"):
        try:
            exact = re.compile(text)
        except re.error:
            assume(False)
        for sample in (text, *samples):
            assert patterns.found(patterns.parse(text), sample, 5) == bool(exact.search(sample))
