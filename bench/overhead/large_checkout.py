"""How much more memory each process takes while a session checks out a large repository for the first time."""

import json
import os
import random
import shutil
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import psutil

from nightdesk.bench import service
from nightdesk.bench.exchange import call
from nightdesk.bench.overhead import stage as staging
from nightdesk.bench.results import Figure, Row, Run, Table, compared, verdict
from nightdesk.shared.base.errors import UserError

_NAME = "acme/large"
_FILES, _FILE_BYTES, _FILES_A_COMMIT, _LARGEST_BYTES = 20_000, 40_000, 100, 200 * 10**6
_TARGET_MB = 100
_PATIENCE_SECONDS = 1800
_GIT = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1"}
_SERVICE, _DAEMON, _MIRRORS_GIT, _SANDBOXES_GIT = "The service", "The daemon", "The service's git", "The sandbox's git"


def measure(run: Run) -> list[Table]:
    run.progress("Making the repository")
    head = _make(repository := run.folder / "large.git", run)
    megabytes = sum(path.stat().st_size for path in repository.glob("objects/pack/*.pack")) / 10**6

    def play(seed: int) -> dict[str, float]:
        run.progress(f"Checking out, in repeat {seed}")
        with _forge(repository) as url, staging.opened() as stage:
            github = {"api_url": url, "token": "scripted", "poll_seconds": 3600, "repositories": {_NAME: {}}}
            settings = {**stage.settings, "sandbox__kind": "bubblewrap", "github": json.dumps(github)}
            with service.running(run.folder / "data", settings) as running:
                _do(service.ready(running), stage.task([call("bash", command="true")]))  # or imports would count
                whole = call("bash", command="git rev-parse HEAD; git status --short; echo changed >0/0")
                with _growth(psutil.Process(running.pids[0])) as grown:
                    _do(running, task := stage.task([call("checkout", repository=_NAME), whole]))
                grown |= {"checkout": task.asked[-2] - task.asked[0], "diff": _diff_seconds(running)}
        shutil.rmtree(run.folder / "data")
        if not task.results[-1].strip().endswith(head):
            raise UserError(f"The checkout is not whole: {task.results}")
        return grown

    found, rows = run.repeated(play), list[Row]()
    for name in (_SERVICE, _DAEMON, _MIRRORS_GIT, _SANDBOXES_GIT):
        figure = Figure([grown[name] for grown in found], "MB")
        rows.append([name, figure, verdict(figure, _TARGET_MB)])
    note = "Resident memory, sampled 20 times a second. For git, it is all that its largest process took."
    checkout, diff = (Figure([each[key] for each in found], "s") for key in ("checkout", "diff"))
    times = compared("One file changed", checkout, diff, None)
    return [
        Table(f"Checking out a repository of {megabytes:,.0f} MB", ["Process", "Most added", "Target"], rows, note),
        Table("The session's diff afterwards", ["", "Checkout", "Diff", "Ratio", "Target"], [times]),
    ]


def _diff_seconds(running: service.Service) -> float:
    session, began = running.http.get("/v1/sessions").json()["items"][-1]["id"], time.monotonic()
    running.http.post(f"/v1/sessions/{session}/diff").raise_for_status()
    return time.monotonic() - began


def _do(running: service.Service, task: staging.Task) -> None:
    running.http.post("/v1/triggers", json={"thread": task.name, "text": task.name}).raise_for_status()
    task.heard(_PATIENCE_SECONDS)


def _make(repository: Path, run: Run) -> str:
    """Make a repository of many small files and a large one, none of which compress. Return its last commit."""
    git, content = ["git", f"--git-dir={repository}"], random.Random(1).randbytes
    subprocess.run([*git, "init", "-q", "--bare"], env=_GIT, check=True)
    sizes = [*[_FILE_BYTES] * run.scaled(_FILES), run.scaled(_LARGEST_BYTES)]
    importing = [*git, "-c", "core.compression=0", "fast-import", "--quiet", "--depth=0"]
    with subprocess.Popen(importing, env=_GIT, stdin=subprocess.PIPE) as importer:
        assert importer.stdin
        for number, size in enumerate(sizes):
            if number % _FILES_A_COMMIT == 0:
                importer.stdin.write(b"commit refs/heads/main\ncommitter A <a@example.com> %d +0000\ndata 0\n" % number)
            importer.stdin.write(b"M 644 inline %d/%d\ndata %d\n" % (number // _FILES_A_COMMIT, number, size))
            importer.stdin.write(content(size))
    return (
        subprocess.run([*git, "rev-parse", "main"], env=_GIT, check=True, capture_output=True).stdout.decode().strip()
    )


@contextmanager
def _forge(repository: Path) -> Iterator[str]:
    """Serve the repository with real git, and as much of GitHub's API as a checkout needs. Yield the address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if "/info/refs" in self.path:
                self._git("advertisement", b"", "--advertise-refs")
                return
            about = {"id": 1, "full_name": _NAME, "private": True, "default_branch": "main"}
            about["clone_url"] = f"{url}/{_NAME}.git"
            self._begin("application/json")
            self.wfile.write(
                json.dumps({"/user": {"login": "bench"}, f"/repos/{_NAME}": about}.get(self.path, [])).encode()
            )

        def do_POST(self) -> None:
            self._git("result", self.rfile.read(int(self.headers["Content-Length"])))

        def _git(self, answer: str, request: bytes, *flags: str) -> None:
            self._begin(f"application/x-git-upload-pack-{answer}")
            command = ["git", "-c", "pack.window=0", "upload-pack", "--stateless-rpc", *flags, str(repository)]
            subprocess.run(
                command, env=_GIT | {"GIT_PROTOCOL": "version=2"}, input=request, stdout=self.connection.fileno()
            )

        def _begin(self, media_type: str) -> None:
            self.send_response(200)
            self.send_header("Content-Type", media_type)
            self.end_headers()

        def log_message(self, format: str, *args: Any) -> None:
            """Requests are not printed."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield url
        finally:
            server.shutdown()


@contextmanager
def _growth(top: psutil.Process) -> Iterator[dict[str, float]]:
    """Yield the most megabytes that each kind of process adds during the block, to be read after it."""
    (daemon,) = (child for child in top.children() if "nightdesk.daemon" in child.cmdline())
    own = {top: (_SERVICE, top.memory_info().rss), daemon: (_DAEMON, daemon.memory_info().rss)}
    grown, ended = defaultdict[str, float](float), threading.Event()

    def sample() -> None:
        for process in (top, *top.children(recursive=True)):
            with suppress(psutil.Error):
                if process in own or process.name().startswith("git"):
                    git = _SANDBOXES_GIT if daemon in process.parents() else _MIRRORS_GIT
                    name, before = own.get(process, (git, 0))
                    grown[name] = max(grown[name], (process.memory_info().rss - before) / 10**6)

    def watch() -> None:
        while not ended.is_set():
            sample()
            time.sleep(0.05)

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield grown
    finally:
        ended.set()
        watcher.join()
