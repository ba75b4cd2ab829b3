"""Thinkers written in bash from their contract, in real sandboxes."""

import json
import secrets
import shutil

import pytest

from tests.support.scripts import run_and_report, team
from tests.support.service import eventually

HEAD = '#!/usr/bin/env bash\nset -euo pipefail\nsource "$(dirname "$0")/../_lib/common.sh"\n_require_env\n'


def write(service, name, step, subscription=None, **others):
    folder = service.data / "thinkers" / name
    folder.mkdir(parents=True, exist_ok=True)
    for file, script in (others | {"step": step}).items():
        (folder / file).write_text(HEAD + script)
        (folder / file).chmod(0o755)
    (folder / "subscriptions.jsonl").write_text(json.dumps(subscription or {"types": ["message"]}) + "\n")
    return folder


def reaches(service, name, state):
    return eventually(lambda: service.http.get(f"/v1/thinkers/{name}").json().get("state") == state)


def log(service, name):
    return service.items(f"/v1/thinkers/{name}/log")


def outputs(service, name, count, seconds=60):
    def ended():
        runs = [entry for entry in log(service, name) if entry["text"].startswith("step") and entry["state"] != "open"]
        return len(runs) >= count and [entry["output"] for entry in runs]

    return eventually(ended, seconds)


def overhear(service, text, **fields):
    return service.say(text, **{"space": "team", "addressed": False} | fields)


@pytest.fixture
def name(desk):
    name = f"thinker-{secrets.token_hex(3)}"
    yield name
    shutil.rmtree(desk.data / "thinkers" / name)
    eventually(lambda: desk.http.get(f"/v1/thinkers/{name}").status_code == 404)
    eventually(lambda: all(t["state"] != "pending" for t in desk.get("/v1/triggers", thread=name)["items"]))


@pytest.mark.long
def test_a_hundred_messages_for_a_busy_thinker_arrive_in_order_over_restarts(new_service):
    step = """
        text=$(sed 's/.*"content":"\\([^"]*\\)".*/\\1/')
        echo "$text" >>seen
        case $text in 0 | 50) until [ -e "go-$text" ]; do sleep 0.1; done; traj append --field type=thought ;; esac
        if [ "$text" = 100 ]; then traj count --type thought; fi
    """
    with new_service(router__sender_per_minute=1000) as service:
        write(service, "counter", step)
        reaches(service, "counter", "watching")
        overhear(service, "0")
        (seen,) = eventually(lambda: list(service.data.glob("machine*/sessions/*/*/workspace/seen")))
        for number in range(1, 51):
            overhear(service, str(number))
        service.kill()
        seen.with_name("go-0").touch()  # its `traj append` finds no service, and waits
        service.start()
        for number in range(51, 101):
            overhear(service, str(number))
        seen.with_name("go-50").touch()

        assert outputs(service, "counter", 101, seconds=240)[-1] == "2\n"
        assert seen.read_text().split() == [str(number) for number in range(101)]
        assert service.get("/v1/thinkers/counter")["failures"] == 0
        assert service.get("/v1/sessions")["items"] == []
        assert service.get("/v1/status")["working_sessions"] == 0


@pytest.mark.both_ways
def test_a_thinker_has_the_contracts_commands_and_no_key(desk, model, name):
    step = """
        step=$(cat)
        id=$(traj last --type message --field step_id)
        [ "$(traj show "$id")" = "$step" ]
        echo "$step" >&2
        echo '{"type": "thought", "content": "it'"'"'s \\"$HOME\\"\\n二", "mood": 3}' | traj append >/dev/null
        traj tail -n 1 --type thought,action
        traj search 二 | tail -n 1 | grep -c mood
        traj exists && ! traj exists elsewhere 2>/dev/null
        memory=$(mem add --type goal "Keep $THINKER_NAME green")
        mem search "$THINKER_NAME" | cut -f2-
        mem forget "$memory"
        mem show "$memory" 2>/dev/null || echo forgotten
        llm -m "$THINK_MODEL" -s Brief -M '[{"role":"user","content":"a"},{"role":"assistant","content":"b"}]' c
        shellm 'echo $((6 * 7))'
        echo piped | llm -m strong | chat reply --reply-to "$id" member-1
        env | grep -c -e model-key -e API_TOKEN -e POOL_TOKEN || true
        traj cat --raw | grep -c "private $THINKER_NAME" || true
    """
    workers = team(run_and_report, router=lambda request: "Nothing.")

    def script(request):
        if request.role != "summary":
            return workers(request)
        return f"{request.model}: {' '.join(message['content'] for message in request.messages)}"

    model.script = script
    write(desk, name, step)
    reaches(desk, name, "watching")
    desk.say(f"private {name}", addressed=False)
    overhear(desk, "It's $(here)\n`now`", thread=name)

    given, thought, *rest = outputs(desk, name, 1, seconds=120)[0].splitlines()
    expected = {"type": "message", "content": "It's $(here)\n`now`", "from": "member-1", "to": "team"}
    assert json.loads(given).items() >= expected.items()
    assert json.loads(thought).items() >= {"source": name, "content": 'it\'s "$HOME"\n二', "mood": 3}.items()
    assert rest == ["1", f"goal\tKeep {name} green", "forgotten", "light: Brief a b c", "42", "0", "0"]
    eventually(lambda: [m["state"] for m in desk.get("/v1/messages", thread=name)["items"]] == ["sent"])
    assert [m["text"] for m in desk.get("/v1/messages", thread=name)["items"]] == ["strong: piped"]
    assert "thinker" in [row["key"] for row in desk.get("/v1/usage", by="role")["items"]]
    reaches(desk, name, "watching")
    assert desk.get(f"/v1/thinkers/{name}")["runs"] == 1  # its own reply did not wake it


def test_a_new_thinker_is_edited_stopped_started_and_halted(desk, model, name):
    model.script = lambda request: "Nothing."
    assert desk.run("thinkers", "new", name).returncode == 0
    overhear(desk, "first", thread=name)
    assert '"content":"first"' in outputs(desk, name, 1)[0]

    folder = write(desk, name, "", start="echo hello", stop="traj append --field type=merge >/dev/null; echo bye")
    (folder / "step").write_bytes(
        b"\xef\xbb\xbf#!/bin/sh\r\ngrep -q hang && exec sleep 999\r\necho edited\r\nexit 3\r\n"
    )
    eventually(lambda: "hello\n" in [entry["output"] for entry in log(desk, name)])
    reaches(desk, name, "watching")
    assert desk.run("thinkers", "stop", name).returncode == 0
    reaches(desk, name, "stopped")
    overhear(desk, "while it is stopped", thread=name)
    eventually(lambda: desk.get(f"/v1/thinkers/{name}")["queued"] == 1)
    assert desk.run("thinkers", "start", name).returncode == 0
    assert outputs(desk, name, 2)[1] == "edited\n"
    audited = desk.get("/v1/audit", subject=name)["items"]
    assert [each["action"] for each in audited] == ["thinker-stopped", "thinker-started"]
    shown = desk.run("thinkers", "status", name).stdout
    assert "runs 2, failed 1, queued 0" in shown
    assert all(text in shown for text in ("    bye", "operator stopped it", "(message): exit 3"))

    overhear(desk, "hang", thread=name)
    reaches(desk, name, "running")
    desk.http.post("/v1/halt").raise_for_status()
    reaches(desk, name, "halted")
    assert [entry["state"] for entry in log(desk, name) if entry["state"]][-1] == "stopped"
    desk.http.post("/v1/resume").raise_for_status()
    reaches(desk, name, "watching")

    (folder / "subscriptions.jsonl").write_text('{"type": "message"}\n')
    reaches(desk, name, "blocked")
    assert "subscriptions.jsonl, line 1: type: no such key" in desk.run("thinkers", "list").stdout
