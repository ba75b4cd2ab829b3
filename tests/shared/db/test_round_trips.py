"""The round trips that a running service makes to PostgreSQL on its busiest paths, counted on the wire."""

import base64
import statistics
from contextlib import closing
from itertools import pairwise

import pytest

from nightdesk.bench.exchange import pass_over
from nightdesk.bench.model import call
from tests.shared.db.wire import Counter
from tests.support.scripts import done, route, team
from tests.support.service import eventually


@pytest.fixture
def wire(postgres):
    with closing(Counter(postgres.new_database())) as counter:
        yield counter


@pytest.fixture
def service(new_service, wire, tmp_path):
    """A service that has what a team's has: a secret, a memory, a skill, a rule and a persona."""
    files = {
        "skills/review/SKILL.md": "---\nname: review\ndescription: Reviews a change.\n---\nRead it twice.",
        "rules/noise.toml": '[[rules]]\nname = "standup"\nthread = "standup-*"',
        "prompts/persona.md": "Be brief.",
    }
    for path, text in files.items():
        (file := tmp_path / "data" / path).parent.mkdir(parents=True)
        file.write_text(text)
    with new_service(database_url=wire.url, watchdog__lease_seconds=600, sandbox__kind="host") as service:
        service.http.put("/v1/secrets/KEY", json={"value": "a-made-up-secret", "spaces": ["team"]}).raise_for_status()
        service.http.post("/v1/memories", json={"text": "Releases are on Tuesdays."}).raise_for_status()
        eventually(lambda: "Reviews a change." in service.http.get("/v1/skills").text)
        yield service


def test_a_workers_step_takes_at_most_12(service, wire, own_model):
    """This counts all that the service does from one request to the next, so the median leaves out its timers."""
    totals = []

    def worker(request):
        totals.append(wire.total)
        return call("bash", command="echo $KEY", wait_seconds=60) if request.step < 15 else done(request.results[0])

    own_model.script = team(worker)
    service.say("Count.")
    eventually(lambda: len(totals) == 16)
    assert "[secret KEY]" in service.hears()[0]
    assert 0 < statistics.median(later - earlier for earlier, later in pairwise(totals)) <= 12
    metrics = service.http.get("/metrics").text
    assert 'nightdesk_step_writes_total{how="parallel"}' in metrics
    assert 'nightdesk_step_writes_total{how="alone"}' not in metrics or 'how="alone"} 1.0' in metrics


def test_intake_takes_at_most_4(service, wire, own_model):
    own_model.script = team(lambda request: call("report", text="Go on?", wait=True))
    member = service.person("member-2")
    member.space = "team"
    file = {"name": "a.txt", "content": base64.b64encode(b"a").decode()}
    for number in range(5):
        thread = f"task-{number}"
        sorts = {
            "request": {"thread": thread, "key": thread, "room": "general", "files": [file]},
            "repeat": {"thread": thread, "key": thread},
            "follow-up": {"thread": thread, "key": f"more-{number}"},
            "talk": {"thread": f"talk-{number}", "room": "general", "addressed": False},
            "noise": {"thread": f"standup-{number}", "addressed": False},
        }
        for sort, fields in sorts.items():
            member.say(f"A {sort}.", **fields)
            service.hears(thread)
    for sort in sorts.keys() - {"repeat"}:
        counts = wire.taken_by("FROM halts", "INSERT INTO triggers", f"A {sort}.")
        assert len(counts) >= 5
        assert statistics.median(counts) <= 4, sort


def test_sifting_50_messages_takes_at_most_30(service, wire, own_model):
    own_model.sift = lambda request: pass_over(request, lambda text: text.startswith("Talk"))
    service.http.post("/v1/halt").raise_for_status()
    for number in range(50):
        service.say(f"Talk {number}", f"talk-{number}", room=f"room-{number}", addressed=False)
    service.http.post("/v1/resume").raise_for_status()
    service.quiet()
    (taking,), (committing,) = wire.taken_by("INSERT INTO usage", "sift"), wire.taken_by("sifted out as")
    assert taking + committing <= 30


def test_a_routers_commit_of_50_dispatches_takes_at_most_20(service, wire, own_model):
    """Each request has earlier talk, in its thread or its room, and each is acknowledged."""

    def router(request):
        asked = [trigger for trigger in request.triggers if trigger.get("addressed")]
        thanks = [call("reply", thread=trigger["thread"], text="On it.") for trigger in asked]
        return [*route(request), *thanks] if asked else "Nothing to do."

    own_model.script = team(lambda request: "Waiting.", router)
    for number in range(50):
        service.say(
            f"Talk {number}", f"{'task' if number % 2 else 'talk'}-{number}", room=f"room-{number}", addressed=False
        )
    service.quiet()
    service.http.post("/v1/halt").raise_for_status()
    for number in range(50):
        service.say(f"Request {number}", f"task-{number}", room=f"room-{number}")
    service.http.post("/v1/resume").raise_for_status()
    eventually(lambda: len(service.items("/v1/sessions")) == 50)
    (count,) = wire.taken_by(
        "INSERT INTO sessions", "Talk 2", "Talk 49", "Releases are on Tuesdays.", "Reviews a change."
    )
    assert count <= 20
