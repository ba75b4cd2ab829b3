"""A personal machine's policy: what the service may do here without asking the owner.

It is read from a file on this machine, and nothing that the service sends can change it.
"""

import json
import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from nightdesk.daemon.protocol.frames import Command, Edit, Fetch, Read, Search, Write
from nightdesk.daemon.toml_file import TomlFile, unseen

Request = Command | Read | Search | Write | Edit | Fetch

_LONGEST_COMMAND = 2000  # that can be allowed without asking
# Plain words and quotes that expand nothing. No operator, redirection, glob, variable or line break fits.
_WORD = r"""(?:[\w@%+=:,./-]|'[^'\x00-\x1f]*'|"[^"$`\\\x00-\x1f]*")++"""
_SIMPLE = re.compile(rf" *(?:cd +(?P<folder>{_WORD}) *&& *)?(?P<words>{_WORD}(?: +{_WORD})*+) *")
# Otherwise a few written files would make a folder a repository whose config names a program to run.
_NO_PLANTED_REPOSITORY = "export GIT_CONFIG_PARAMETERS=\"'safe.bareRepository=explicit'\""

_TEMPLATE = """\
# What Nightdesk may do on this machine without asking you. The daemon reads this file when it starts.

# Files in these folders may be read and written. Commands start in the first.
folders = {folders}

# These commands may be run, word for word. A final * stands for any further arguments.
# Without a sandbox, allowing a build or test tool allows any code.
commands = {commands}

# For everything else: "ask" or "refuse".
otherwise = "ask"

# If true, you may also answer in chat. Whoever controls the service can then run anything here.
trust_server = false
"""


class PolicyError(Exception):
    """The policy file can't be used. The message names the cause."""


@dataclass(frozen=True)
class Policy:
    folders: tuple[Path, ...]  # resolved
    commands: tuple[str, ...]
    asks: bool
    trusts_server: bool

    def without_asking(self, request: Request) -> Request | None:
        """Return the request as it will be carried out, or None if the policy does not allow it."""
        if isinstance(request, Command):
            script = self._allowed_script(request.command)
            return replace(request, command=script) if script else None
        located = self.as_approved(request)
        assert not isinstance(located, Command)
        paths = located.paths if isinstance(located, Fetch) else [located.path]
        writes = isinstance(request, Write | Edit)
        return located if all(self._covers(Path(path), writes=writes) for path in paths) else None

    def as_approved(self, request: Request) -> Request:
        """Return the request with its working folder and real paths spelled out, as the owner is shown it."""
        if isinstance(request, Command):
            start = f"cd {shlex.quote(str(self.folders[0]))} || exit\n" if self.folders else ""
            return replace(request, command=start + request.command)
        if isinstance(request, Fetch):
            return replace(request, paths=[str(self._locate(path)) for path in request.paths])
        return replace(request, path=str(self._locate(request.path)))

    def _allowed_script(self, command: str) -> str | None:
        """Return a script for an allowed command, or None. The shell gets only the checked words, quoted afresh."""
        simple = len(command) <= _LONGEST_COMMAND and _SIMPLE.fullmatch(command)
        if not simple or not self.folders or "/proc/" in command:  # /proc differs for the daemon and the job
            return None
        words, folder = shlex.split(simple["words"]), self._locate(shlex.split(simple["folder"] or ".")[0])
        for pattern in map(shlex.split, self.commands):
            fixed = pattern[:-1] if pattern[-1] == "*" else pattern
            if words[: len(fixed)] != fixed or (fixed == pattern and words != pattern):
                continue
            paths = [folder, *(_real(folder / path) for word in words[len(fixed) :] for path in _paths_in(word))]
            if all(self._covers(path, writes=True) for path in paths):
                return f"cd {shlex.quote(str(folder))} || exit\n{_NO_PLANTED_REPOSITORY}\nexec {shlex.join(words)}\n"
        return None

    def _locate(self, path: str) -> Path:
        return _real((self.folders[0] if self.folders else Path.home()) / os.path.expanduser(path))

    def _covers(self, path: Path, *, writes: bool) -> bool:
        """Return whether the path is in an allowed folder. Writes to a git folder never are: its hooks run programs."""
        inside = [path.relative_to(folder) for folder in self.folders if path.is_relative_to(folder)]
        if writes and any(
            (parent / "HEAD").is_file() and (parent / "objects").is_dir() for parent in (path, *path.parents)
        ):
            return False
        return any(not writes or ".git" not in (part.lower() for part in rest.parts) for rest in inside)


def _real(path: Path) -> Path:
    """Resolve links until nothing changes, since `realpath` gives up at a loop and leaves the rest unresolved."""
    for _ in range(8):
        path, before = Path(os.path.realpath(path)), path
        if path == before:
            return path
    raise ValueError("the path has too many levels of symbolic links")


def _paths_in(argument: str) -> set[str]:
    """Return every way in which a program might read an argument as a path: `--out=x`, `a,b`, `-ox`."""
    short_option = argument.startswith("-") and not argument.startswith("--")
    tails = [argument[start:] for start in range(2, len(argument))] if short_option else []
    return {argument, *re.split("[=,:@]", argument), argument.partition("=")[2], *tails}


def load(path: Path, folders: list[Path], commands: list[str]) -> Policy:
    """Reads the policy. The given folders and commands start a new file; an existing one must have them."""
    if not path.exists():
        if cause := next(filter(None, [*map(_folder_fault, map(str, folders)), *map(_command_fault, commands)]), None):
            raise PolicyError(cause)
        lists = {"folders": [str(folder) for folder in folders], "commands": commands}
        path.write_text(_TEMPLATE.format(**{k: json.dumps(v, ensure_ascii=False) for k, v in lists.items()}), "utf-8")
    try:
        policy = _parse(TomlFile(path.read_bytes()))
    except ValueError as error:
        raise PolicyError(f"{path}, {error}") from None
    if not (set(folders) <= set(policy.folders) and set(commands) <= set(policy.commands)):
        raise PolicyError(f"--folder and --allow only start a new policy. To change this one, edit {path}.")
    return policy


def _parse(file: TomlFile) -> Policy:
    values = file.values
    if unknown := values.keys() - {"folders", "commands", "otherwise", "trust_server"}:
        raise file.fault(min(unknown), f"there is no setting {min(unknown)}.")
    if (otherwise := values.get("otherwise", "ask")) not in ("ask", "refuse"):
        raise file.fault("otherwise", 'otherwise must be "ask" or "refuse".')
    if not isinstance(trusts := values.get("trust_server", False), bool):
        raise file.fault("trust_server", "trust_server must be true or false.")
    folders = [Path(os.path.expanduser(name)).resolve() for name in _texts(file, "folders", _folder_fault)]
    return Policy(tuple(folders), tuple(_texts(file, "commands", _command_fault)), otherwise == "ask", trusts)


def _texts(file: TomlFile, key: str, fault: Callable[[str], str | None]) -> list[str]:
    texts = file.values.get(key, [])
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise file.fault(key, f"{key} must be a list of strings.")
    for text in texts:
        if cause := fault(text):
            raise file.fault(key, cause, text)
    return texts


def _folder_fault(name: str) -> str | None:
    if os.path.isabs(folder := os.path.expanduser(name)) and os.path.isdir(folder):
        return None
    return f"{name!r}: {cause}." if (cause := unseen(name)) else f"{name} is not the full path of a folder."


def _command_fault(command: str) -> str | None:
    simple = _SIMPLE.fullmatch(command.removesuffix(" *"))
    if simple and not simple["folder"]:
        return None
    if cause := unseen(command) or (set(command) & set("\u2018\u2019\u201c\u201d") and "it has curly quotes"):
        return f"{command!r}: {cause}."
    return f"{command!r} must be plain words, with no shell operator, and * only as the last word."
