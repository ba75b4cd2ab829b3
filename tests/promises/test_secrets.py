"""A granted secret works in a job, and is seen nowhere else."""

import base64
import contextlib
import hashlib
import json
import secrets
from urllib.parse import quote

import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nightdesk.bench.model import call
from nightdesk.router.access.masking import found_in, mask
from tests.support.scripts import done, job_events, play, requests_of, route, run_and_report, team

VALUE = "k9/Xw+Q 'z$(7)\"Lm2&Tr5?Vb8=Yc1"
MASK = "[secret TOKEN]"

PRINTS = """
echo "$TOKEN"; printf %s "$TOKEN" | base64; printf 'user:%s' "$TOKEN" | base64 | fold -w 20; env | grep TOKEN
printf %s "$TOKEN" | head -c 9; sleep 0.2; printf %s "$TOKEN" | tail -c +10; echo; printf %s "$TOKEN" > file
"""


def pieces(text, size=8):
    return {text[start : start + size] for start in range(len(text) - size + 1)}


def stored(desk):
    if "database_url" not in desk.settings:
        return b"".join(path.read_bytes() for path in desk.data.glob("nightdesk.db*")).decode("latin-1")
    with psycopg.connect(desk.settings["database_url"]) as database:
        tables = [name for (name,) in database.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")]
        return str([database.execute(f"SELECT * FROM {table}").fetchall() for table in tables])


@pytest.mark.both_ways
def test_a_secret_works_in_a_job_and_is_in_nothing_that_is_kept_or_said(desk, model, way):
    value = f"{secrets.token_urlsafe(24)} '$(x)\"&"
    assert desk.run("secret", "set", "TOKEN", "--space", desk.space, input=value + "\n").returncode == 0
    assert f"TOKEN: {desk.space}" in desk.run("secret", "list").stdout
    first_job = lambda r: next(m["content"].split()[0] for m in r.messages if m["role"] == "tool")  # noqa: E731
    moves = [
        call("bash", command=PRINTS),
        lambda request: [call("output", job=first_job(request), offset=offset) for offset in (3, 15, 27, 31)],
        [call("read", path="file"), call("report", text="here", files=["file"])],
        call("bash", command='printf %s "$TOKEN" | sha256sum 2>/dev/null || printf %s "$TOKEN" | shasum -a 256'),
        lambda request: done(job_events(request)[0]["output"][:64]),
    ]
    model.script = team(play(*moves))
    with desk.redis.client.monitor() if way == "distributed" else contextlib.nullcontext() as monitor:
        session = desk.session_of(desk.say("task"))
        assert desk.hears() == [hashlib.sha256(value.encode()).hexdigest()]
        through_redis = ""
        if monitor:
            desk.redis.client.echo("the end")
            while "the end" not in (command := monitor.next_command()["command"]):
                through_redis += command
            assert "rq:job" in through_redis
    last = requests_of(model, "worker")[-1]
    assert (last.events[0]["secrets_in_environment"], last.text.count(MASK) > 6) == (["TOKEN"], True)
    assert "A file holds the secret TOKEN" in last.text
    assert "holds the secret TOKEN" in desk.run("apply", session, "--dry-run").stderr
    everywhere = "".join([*(request.text for request in model.requests), desk.log, stored(desk), through_redis])
    for spelling in (value, base64.b64encode(value.encode()).decode()):
        assert not any(piece in everywhere for piece in pieces(spelling))
    assert not list(desk.data.glob(f"machine/sessions/{session}-*/control/*.env"))


def test_a_secret_goes_only_to_asked_for_work_in_its_own_space(desk, model):
    granted, show = desk.space, 'echo "has ${#ONLY_HERE}"'
    desk.http.put("/v1/secrets/ONLY_HERE", json={"value": VALUE, "spaces": [granted]}).raise_for_status()

    def router(request):
        trigger = request.triggers[0]
        return (
            route(request)
            if trigger["kind"] == "report"
            else call("dispatch", triggers=[trigger["trigger"]], brief=show)
        )

    model.script = team(run_and_report, router)
    for thread, space, addressed, length in [
        ("asked", granted, True, len(VALUE)),
        ("guessed", granted, False, 0),
        ("elsewhere", f"{granted}-other", True, 0),
    ]:
        desk.space = space
        desk.say("task", thread, addressed=addressed)
        assert desk.hears(thread) == [f"has {length}"]
    assert desk.run("secret", "remove", "ONLY_HERE").returncode == 0
    desk.space = granted
    desk.say("task", "removed")
    assert desk.hears("removed") == ["has 0"]


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("A", {"spaces": ["public:site"]}, "spaces"),
        ("A", {"value": "short"}, "at least 8"),
        ("A", {"value": VALUE + "\x00"}, "at least 8"),
        ("PATH", {}, "PATH"),
        ("a;b", {}, "name"),
        ("A", {"hosts": ["*.com"]}, "too wide"),
        ("A", {"hosts": ["https://api.example.com/v1"]}, "no scheme"),
        ("A", {"hosts": ["api.example.com"], "value": f"{VALUE}\nX-More: 1"}, "one line"),
    ],
)
def test_a_bad_secret_is_refused_without_being_echoed(desk, name, fields, cause):
    response = desk.http.put(f"/v1/secrets/{name}", json={"value": VALUE, "spaces": ["team"]} | fields)
    assert (response.status_code, cause in response.text, "Lm2" in response.text) == (422, True, False)


def test_another_key_is_refused_at_start(new_service):
    with new_service(models__router=None, models__worker=None) as desk:
        desk.http.put("/v1/secrets/TOKEN", json={"value": VALUE, "spaces": ["team"]}).raise_for_status()
        desk.stop()
        (desk.data / "secret_key").write_text("another key")
        failed = desk.run("up", "--port", "0")
        assert (failed.returncode, "encrypted with another key" in failed.stderr) == (1, True)


@given(st.text("abc \n", max_size=7), st.text("abc \n", max_size=7), st.sampled_from(range(5)))
def test_every_spelling_is_masked_wherever_it_stands(before, after, way):
    raw = (before + VALUE + after).encode()
    spell = [bytes.decode, base64.encodebytes, base64.urlsafe_b64encode, quote, bytes.hex][way]
    text = spelled if isinstance(spelled := spell(raw), str) else spelled.decode()
    masked = mask(text, [("TOKEN", VALUE)])
    assert masked.count(MASK) == 1
    assert len(masked) - len(MASK) <= 3 * len(before + after) + 6


@pytest.mark.parametrize("cut", range(len(VALUE) + 1))
def test_a_secret_that_is_cut_in_two_leaves_at_most_three_characters_a_side(cut):
    gap = "\n[70 bytes left out. To read on, call `output` with offset 9.]\n"
    for halves in (
        [mask(part, [("TOKEN", VALUE)]) for part in ("<" + VALUE[:cut], VALUE[cut:] + ">")],
        mask(f"<{VALUE[:cut]}{gap}{VALUE[cut:]}>", [("TOKEN", VALUE)]).split(gap),
    ):
        assert all(len(half.replace(MASK, "")) <= 4 for half in halves)


def test_ordinary_output_is_left_alone():
    text = "k9 tests passed\r\nLm2 [3 left out]\n漢字"
    assert mask(text, [("TOKEN", VALUE)]) == text


LOCK = """"resolved": "https://packages.example.com/repository/npm-group/left-pad/-/left-pad-1.3.0.tgz"
source = { registry = "https://packages.example.com/repository/pypi-group/simple" }
Looking in indexes: https://deploy:****@packages.example.com/repository/pypi-group/simple
"""
KEY = "Zq81LmXw0TrVb5Yc7Nd2"


@pytest.mark.parametrize(
    "value",
    [
        f"https://deploy:{KEY}@packages.example.com/repository/pypi-group/simple",
        f"https://{KEY}@packages.example.com/repository/npm-group/",
        f"https://packages.example.com/repository/pypi-group/simple?token={KEY}",
        f"https://packages.example.com/hooks/{KEY}",
        f"https://deploy:pw@packages.example.com/repository/{KEY}/simple",
        f"postgresql://app:a/b#{KEY}@packages.example.com:5432/app",
        f"jdbc:sqlserver://packages.example.com:1433;password={KEY}",
        f"registry=https://packages.example.com/repository/npm-group/\n//packages.example.com/:_authToken={KEY}",
        json.dumps({"url": "https://packages.example.com/", "key": KEY}),
        f"deploy:{KEY}@packages.example.com",
        f"packages.example.com/:_authToken={KEY}",
        f"machine packages.example.com login deploy password {KEY}",
        f"host=packages.example.com user=app password={KEY}",
        f"app:{KEY}@tcp(packages.example.com:3306)/app",
        json.dumps({"auths": {"packages.example.com": {"auth": KEY}}}),
        "https://packages.example.com",
        "https://packages.example.com/",
        "postgresql://app:registry@packages.example.com/app",
    ],
)
def test_an_address_in_a_secret_stays_in_a_lock_file_and_the_rest_is_masked(value):
    hidden = [("TOKEN", value)]
    assert (mask(LOCK, hidden), found_in(LOCK.encode(), hidden)) == (LOCK, None)
    assert (mask(f"<{value}>", hidden), found_in(f"<{value}>".encode(), hidden)) == (f"<{MASK}>", "TOKEN")
    if KEY in value:
        assert mask(f"<{KEY[3:17]}>", hidden) == f"<{MASK}>"
        assert MASK in mask(base64.b64encode(f"user:{KEY}".encode()).decode(), hidden)
