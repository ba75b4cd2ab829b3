"""The service's own data folder is a small tmpfs, in a mount namespace of its own."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.programs import missing
from tests.support.service import NIGHTDESK, client, environment, eventually, on_model

pytestmark = pytest.mark.long


def test_a_full_disk_under_the_store_is_named_and_passes(own_model, tmp_path):
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        missing("This test needs a mount namespace: run it on Linux, as root or with user namespaces")
    (data := tmp_path / "data").mkdir()
    mounted = [*unshare, "sh", "-ec", 'mount -t tmpfs -o size=8m tmpfs "$0"; exec "$@"', data]
    with (log := tmp_path / "log").open("w") as output:
        command = [*mounted, NIGHTDESK, "up", "--data", data, "--port", "0"]
        process = subprocess.Popen(command, env=environment(**on_model(own_model)), stdout=output, stderr=output)
    try:
        disk = Path(f"/proc/{process.pid}/root{data}")
        address = eventually(lambda: (disk / "address").exists() and (disk / "address").read_text(), 120)
        with client(address.strip(), (disk / "api_token").read_text().strip()) as http:
            trigger = {"text": "x" * 90_000, "thread": "main", "sender": "member-1", "addressed": False}
            with (disk / "filler").open("wb", buffering=0) as filler:
                filler.write(bytes(8 * 2**20))
            refused = http.post("/v1/triggers", json=trigger)
            assert refused.status_code == 503
            assert f"the disk that holds {data}" in refused.json()["detail"]
            (disk / "filler").unlink()
            eventually(lambda: http.post("/v1/triggers", json=trigger).status_code == 202)
        assert f"the disk that holds {data}" in log.read_text()
    finally:
        process.terminate()
        process.wait(30)
