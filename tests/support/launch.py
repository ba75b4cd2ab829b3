"""Starts Nightdesk's commands, most often as forks of a template process that has already done the imports.

Imports are nine tenths of what a start costs. A fork has its own process id, arguments, variables, folder and streams,
and runs the installed script from its first line. What it can't show is the imports themselves, so a command that is
wrapped in another, or is given a variable that an import might read, starts cold. COLD_STARTS=1 makes them all do so.
"""

import functools
import importlib
import json
import os
import pkgutil
import re
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryFile

NIGHTDESK = str(Path(sys.executable).with_name("nightdesk"))
DAEMON = [sys.executable, "-m", "nightdesk.daemon"]
ALL_COLD = bool(os.environ.get("COLD_STARTS")) or sys.platform != "linux"  # macOS's libraries don't survive a fork
# Some of our imports set variables in a test's process. Without bytecode, each process would compile Nightdesk.
NOT_INHERITED = re.compile(
    "NIGHTDESK_.*|.*_API_KEY|PYTHONDONTWRITEBYTECODE|"
    "LITELLM_.*|TIKTOKEN_CACHE_DIR|AIOHTTP_CONNECTOR_.*|OTEL_.*|ORT_DISABLE_TELEMETRY"
)
READ_LATE = re.compile("NIGHTDESK_.*|PYTEST_.*|DOCKER_HOST|HOME|PATH|.*(SSL|_CA_).*|TERM|COLUMNS|PROMPT_TOOLKIT_NO_CPR")
# What a service imports only once it serves a request or calls a model.
LATE_IMPORTS = """anyio._backends._asyncio cryptography.fernet cryptography.x509 openai.resources.chat
litellm.proxy.openai_files_endpoints.common_utils"""


def environment(**settings):
    """No key or setting of the person who runs the tests. `models__router` is NIGHTDESK_MODELS__ROUTER."""
    inherited = {name: value for name, value in os.environ.items() if not NOT_INHERITED.fullmatch(name)}
    own = {f"NIGHTDESK_{key.upper()}": str(value) for key, value in settings.items() if value is not None}
    return inherited | own | {"no_proxy": "127.0.0.1"}


_TEMPLATES_VARIABLES = environment()


def start(command, *, env, cold=False, **options):
    """Start a command as `subprocess.Popen` does. The result has its `pid`, `stdin`, and ways to wait and signal."""
    command, env = list(map(str, command)), {name: str(value) for name, value in env.items()}
    changed = {name for name, _ in env.items() ^ _TEMPLATES_VARIABLES.items()}
    can_fork = (command[0] == NIGHTDESK or command[:3] == DAEMON) and all(map(READ_LATE.fullmatch, changed))
    if cold or ALL_COLD or not can_fork or options.keys() - {"stdin", "stdout", "stderr", "cwd", "start_new_session"}:
        return subprocess.Popen(command, env=env, **options)
    return Fork(command, {name: env.get(name) for name in changed}, **options)


def run(command, *, input="", timeout=90, check=False, **options):
    """Run a command to its end, as `subprocess.run` does when it captures the output as text."""
    with TemporaryFile("w+") as stdin, TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        stdin.write(input)
        stdin.seek(0)
        process = start(command, stdin=stdin, stdout=stdout, stderr=stderr, **options)
        try:
            process.wait(timeout)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        result = subprocess.CompletedProcess(command, process.returncode, stdout.read(), stderr.read())
    assert not (check and result.returncode), result.stderr
    return result


class Fork:
    def __init__(self, command, changes, *, stdin=0, stdout=1, stderr=2, cwd=".", start_new_session=False):
        self.args, self.stdin, self.returncode = command, None, None
        self._news, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, open(os.devnull, "r+") as nothing, ExitStack() as sent:
            if stdin == subprocess.PIPE:
                stdin, writing = os.pipe()
                sent.callback(os.close, stdin)
                self.stdin = os.fdopen(writing, "wb")
            files = [nothing if each == subprocess.DEVNULL else each for each in (stdin, stdout, stderr, theirs)]
            request = json.dumps([command, changes, os.path.abspath(cwd), start_new_session]).encode()
            descriptors = [each if isinstance(each, int) else each.fileno() for each in files]
            socket.send_fds(_template("cli" if command[0] == NIGHTDESK else "daemon"), [request], descriptors)
        self.pid = int(self._news.recv(32))

    def __del__(self):
        self._news.close()

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        ended = select.poll()
        ended.register(self._news, select.POLLIN)
        if not ended.poll(None if timeout is None else timeout * 1000):
            raise subprocess.TimeoutExpired(self.args, timeout)
        self.returncode = int(self._news.recv(32, socket.MSG_PEEK))  # it stays there for the next caller
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _template(package):
    """Start a template, which ends when this process does, and return the socket that it takes requests on."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", __file__, f"nightdesk.{package}"]
        subprocess.Popen(command, env=_TEMPLATES_VARIABLES, stdin=theirs, stdout=subprocess.DEVNULL)
    return ours


# The rest runs in the template and its forks.


def _preload(package):
    from nightdesk.shared.base.imports import load_litellm, uncollected

    with uncollected():
        for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)
    if package == "nightdesk.cli":
        load_litellm()
        with uncollected():
            for name in LATE_IMPORTS.split():
                importlib.import_module(name)
            importlib.import_module("sqlalchemy.orm").configure_mappers()


def _fork_for_each_request():
    """Return only in a fork, with its request and streams."""
    signal.signal(signal.SIGCHLD, _reap)
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, descriptors, _, _ = socket.recv_fds(requests, 2**18, 4)
            if not request:
                os._exit(0)
            if not os.fork():
                break
            for descriptor in descriptors:
                os.close(descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    *streams, news = descriptors
    if pid := os.fork():  # only a parent can learn of an exit, so one stays to report it
        for stream in streams:
            os.close(stream)
        with suppress(OSError):
            os.write(news, b"%d" % pid)
            os.write(news, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.close(news)
    return json.loads(request), streams


def _reap(*_):
    """Wait for the forks that have ended. With SIGCHLD ignored, their processor time would be counted nowhere."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _become(request, streams):
    command, changes, folder, new_session = request
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    for name, value in changes.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    os.chdir(folder)
    if new_session:
        os.setsid()
    try:
        if command[0] == NIGHTDESK:
            sys.argv = command
            runpy.run_path(NIGHTDESK, run_name="__main__")
        else:
            sys.argv = command[2:]
            runpy.run_module(command[2], run_name="__main__")
    except SystemExit as end:
        if any(not thread.daemon for thread in threading.enumerate()[1:]):
            raise
        # Python would free every preloaded module first, which costs more than most commands.
        if isinstance(end.code, str):
            print(end.code, file=sys.stderr)
        sys.stdout.flush()
        os._exit(1 if isinstance(end.code, str) else end.code or 0)


if __name__ == "__main__":
    _preload(sys.argv[1])
    _become(*_fork_for_each_request())
