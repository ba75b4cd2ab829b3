"""What began after a backup is ended when the restored store and the machine meet."""

import secrets
import shutil

import pytest

from nightdesk.bench.model import call
from tests.cli.command import nightdesk
from tests.daemon.machine import running
from tests.support.scripts import team
from tests.support.service import Service, eventually


@pytest.mark.long
def test_later_jobs_their_children_and_their_sandboxes_end_and_known_jobs_go_on(new_service, own_model, tmp_path):
    known, later, child, stranger = (f"120.{secrets.randbelow(10**12):012}" for _ in range(4))

    def worker(request):
        asked = [event["text"] for event in request.fresh if "trigger" in event]
        return call("start", command=asked[-1]) if asked else "Waiting."

    def sleeps(seconds):
        return [process for process in running(seconds) if process.info["cmdline"][0].endswith("sleep")]

    own_model.script = team(worker)
    with new_service() as first:
        first.session_of(first.say(f"sleep {known}"))
        eventually(lambda: sleeps(known))
        assert first.run("backup", tmp_path / "backup.zip").returncode == 0
        for command, seconds in ((f"sleep {later}", later), (f"sleep {child} >/dev/null 2>&1 &", child)):
            first.say(command)
            eventually(lambda: sleeps(seconds))  # noqa: B023
        unknown = first.session_of(first.say(f"sleep {stranger}", "other"))
        eventually(lambda: sleeps(stranger))
        first.stop()

        data = tmp_path / "second"
        assert nightdesk("restore", tmp_path / "backup.zip", "--data", data).returncode == 0
        shutil.move(first.data / "machine", data)
        (sandbox,) = data.glob(f"machine/sessions/{unknown}-*/sandbox.json")
        with Service(data, **first.settings):
            eventually(lambda: not (sleeps(later) or sleeps(child) or sleeps(stranger) or sandbox.exists()))
            assert sleeps(known)
