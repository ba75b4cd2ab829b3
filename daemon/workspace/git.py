"""Runs git outside the sandbox: on the original, and on a copy that no job has been able to reach yet."""

import os
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nightdesk.daemon.isolation import GIT_IDENTITY

TIME_LIMIT_SECONDS = 1800
# These bring the owner's own settings, such as ignore patterns and safe.directory entries.
OWNERS_VARIABLES = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")
_ALONE = {"HOME": "/nonexistent", "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1", **GIT_IDENTITY}


@dataclass(frozen=True)
class Git:
    folder: Path
    as_owner: bool = False  # or else as a job will see it, with no settings but the repository's

    def __call__(self, *arguments: str, paths: Iterable[str] = (), check: bool = True) -> str:
        """Run git and return its output. `paths` are its input, each ended by NUL."""
        return self.run(["git", "-c", "core.fsmonitor=false", *arguments], paths, check=check)

    def entries(self, *arguments: str, paths: Iterable[str] = ()) -> list[str]:
        """Run a git command with -z, and return the entries that it prints."""
        return self(arguments[0], "-z", *arguments[1:], paths=paths).split("\0")[:-1]

    def setting(self, name: str, kind: str = "bool-or-str") -> str:
        return self("config", f"--type={kind}", "--get", name, check=False).removesuffix("\n")

    def own_file(self, name: str) -> Path:
        """Return the path of a file in the git folder, wherever a linked worktree or a submodule keeps it."""
        return self.folder / self("rev-parse", "--git-path", name).removesuffix("\n")

    def run(self, command: list[str], paths: Iterable[str] = (), *, check: bool = True) -> str:
        names = ("PATH", *(OWNERS_VARIABLES if self.as_owner else ()))
        variables = {name: os.environ[name] for name in names if name in os.environ} | ({} if self.as_owner else _ALONE)
        given = b"".join(os.fsencode(path) + b"\0" for path in paths)
        done = subprocess.run(
            command, cwd=self.folder, env=variables, input=given, capture_output=True, timeout=TIME_LIMIT_SECONDS
        )
        if check and done.returncode:
            raise OSError((done.stderr or done.stdout).decode(errors="replace").strip()[-2000:])
        return os.fsdecode(done.stdout)


def append(file: Path, lines: Iterable[str]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("ab") as opened:
        opened.writelines(os.fsencode(line) + b"\n" for line in lines)


def pattern(path: str) -> str:
    """Return an ignore pattern that matches only this path. For an attributes file, use `quoted`."""
    return "/" + "".join("?" if char < " " else f"\\{char}" if char in "*?[\\ " else char for char in path)


def quoted(path: str) -> str:
    return '"' + pattern(path).replace("\\", "\\\\").replace('"', '\\"') + '"'
