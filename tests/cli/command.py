"""Runs the real command where `Service.run` won't do: with no service, other variables, or a terminal."""

import os
import pty
import select
import subprocess
import termios
from contextlib import contextmanager, suppress

import pyte

from tests.support import launch
from tests.support.service import NIGHTDESK, environment, eventually

ROWS, COLUMNS = 100, 80


def nightdesk(*arguments, env=None, **options):
    return launch.run([NIGHTDESK, *arguments], env=environment() | (env or {}), **options)


def no_docker(folder):
    """Variables that keep a command from the machine's own engine."""
    return {"DOCKER_HOST": f"unix://{folder}/no-engine.sock"}


def complaint(result):
    """The one line of a command that refused to go on."""
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert result.stderr.startswith("nightdesk: ")
    return result.stderr


def git(folder, *arguments):
    command = ["git", "-c", "user.name=member-1", "-c", "user.email=member-1@example.com", *arguments]
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True, text=True).stdout


def commit_all(folder):
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Start")


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self._descriptor, self._shown = process, descriptor, b""

    @property
    def screen(self):
        with suppress(OSError):  # how Linux says that the other end has closed
            while select.select([self._descriptor], [], [], 0)[0] and (more := os.read(self._descriptor, 65536)):
                self._shown += more
        return self._shown.decode(errors="replace")

    def shows(self, text):
        eventually(lambda: self.process.poll() is not None or text in self.screen, 90)
        assert text in self.screen

    @property
    def lines(self):
        """What a person would see now, where `screen` is all that was ever sent."""
        emulator = pyte.Screen(COLUMNS, ROWS)
        pyte.Stream(emulator).feed(self.screen)
        return "\n".join(line.rstrip() for line in emulator.display).rstrip().splitlines()

    def ends(self):
        eventually(lambda: (self.screen, self.process.poll())[1] is not None, 90)
        return self.process.returncode

    def type(self, text):
        os.write(self._descriptor, text.encode())


@contextmanager
def on_terminal(*arguments, env=None):
    ours, theirs = pty.openpty()
    command = [NIGHTDESK, *map(str, arguments)]
    termios.tcsetwinsize(theirs, (ROWS, COLUMNS))
    own = {"TERM": "xterm", "COLUMNS": str(COLUMNS), "PROMPT_TOOLKIT_NO_CPR": "1"}  # nothing here reports its cursor
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    process = launch.start(command, env=environment() | own | (env or {}), start_new_session=True, **streams)
    os.close(theirs)
    try:
        yield Terminal(process, ours)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        process.kill()
        os.close(ours)
