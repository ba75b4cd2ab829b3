"""The history of the agent files, in a bare repository beside them.

Git has no work tree here. It is handed the files of the four folders as data, so it can't reach anything else in the
data folder, and runs no hook or filter. The files are the truth, and `main` follows them.
"""

import fcntl
import hashlib
import os
import stat
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from nightdesk.router.agent_files import agent_folder
from nightdesk.shared.base.errors import ServiceJobError
from nightdesk.shared.base.text import headline

NAME = "mind.git"
MAIN = "refs/heads/main"
_SECONDS = 120


class Content(NamedTuple):
    data: bytes
    executable: bool

    @property
    def entry(self) -> str:
        """The file's mode and hash, as `git ls-tree` lists them."""
        blob = hashlib.sha1(b"blob %d\0" % len(self.data) + self.data, usedforsecurity=False).hexdigest()
        return f"{self.mode} blob {blob}"

    @property
    def mode(self) -> str:
        return "100755" if self.executable else "100644"


Changes = Mapping[str, Content | None]  # None deletes


@contextmanager
def opened(data: Path) -> Iterator["Repository"]:
    """Open the repository, creating it if need be, and lock it so that one service job uses it at a time."""
    try:
        (data / NAME).mkdir(mode=0o700, exist_ok=True)
        with (data / NAME / "nightdesk.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield Repository(data.resolve())
    except OSError as error:
        raise ServiceJobError(
            f"The router could not use {Path(error.filename or NAME).name}: {error.strerror}."
        ) from None


class Repository:
    def __init__(self, data: Path) -> None:
        self._data = data
        self._git("init", "-q", "--bare", "--template=", "--object-format=sha1", "--initial-branch=main")

    def record(self) -> tuple[str, dict[str, Content]]:
        """Commit the folders as they stand. Return the head of `main`, and its files."""
        files = {
            path: Content(*content)
            for path, content in agent_folder.contents(self._data).items()
            if path.isprintable() and set(path.split("/")).isdisjoint(agent_folder.LITTER) and not self._is_linked(path)
        }
        head = self._head()
        changes = self.changes(head, files)
        if changes or not head:
            head = self._commit(MAIN, [head] if head else [], "Record the operator's edits", changes)
        return head, files

    def changes(self, base: str, files: Mapping[str, Content]) -> dict[str, Content | None]:
        """Return the changes that turn the commit `base` into these files."""
        tree = self._tree(base)
        changed = {path: content for path, content in files.items() if tree.get(path) != content.entry}
        return {**dict.fromkeys(sorted(tree.keys() - files.keys())), **changed}

    def contains(self, commit: str) -> bool:
        return commit in self._git("rev-list", MAIN).decode().split() if self._head() else False

    def branch(self, name: str, base: str, changes: Changes, message: str) -> tuple[str, str]:
        """Commit changes that were made to `base` on top of today's files. Return that commit, and its diff."""
        head, _ = self.record()
        if not (changes := self._outstanding(self._tree(base), changes)):
            raise ServiceJobError("Nothing differs from the present files.")
        commit = self._commit(f"refs/heads/{name}", [head], message, changes)
        return commit, self._git("diff-tree", "-p", "--text", head, commit).decode(errors="replace")

    def merge(self, commit: str, message: str) -> None:
        """Apply the commit to the files on disk, wholly or not at all. A repeat finishes what a crash left undone."""
        head, _ = self.record()
        if self.contains(commit):
            return
        before, after = self._tree(f"{commit}^"), self._tree(commit)
        changes: dict[str, Content | None] = dict.fromkeys(before.keys() - after.keys())
        for path, entry in after.items():
            if before.get(path) != entry:
                changes[path] = Content(self._git("cat-file", "blob", entry.split()[2]), entry.startswith("100755"))
        self._write(self._outstanding(before, changes))
        self._commit(MAIN, [head, commit], message, changes)

    def _outstanding(self, before: Mapping[str, str], changes: Changes) -> Changes:
        """Return the changes that are not yet on disk. Raise if someone has edited one of their files."""
        found = {path: self._on_disk(path) for path in changes}
        left = {path: content for path, content in changes.items() if found[path] != (content and content.entry)}
        if conflicts := [path for path in left if found[path] != before.get(path)]:
            named = headline(", ".join(sorted(conflicts)), 500)
            raise ServiceJobError(
                f"Conflict in {named}: changed since the copy was taken, or a link or folder is in the way. "
                "Nothing was changed. Propose it again from a fresh copy."
            )
        return left

    def _on_disk(self, path: str) -> str | None:
        file = self._data / path
        if self._is_linked(path) or any(parent.exists() and not parent.is_dir() for parent in file.parents):
            return "blocked"
        if not file.exists():
            return None
        if not file.is_file() or (status := file.stat()).st_size > agent_folder.MAX_FILE_BYTES:
            return "blocked"
        return Content(file.read_bytes(), bool(status.st_mode & stat.S_IXUSR)).entry

    def _is_linked(self, path: str) -> bool:
        return any((self._data / part).is_symlink() for part in (Path(path), *Path(path).parents))

    def _write(self, changes: Changes) -> None:
        """Write the changes, staging all files first so that a full disk or a read-only folder changes none."""
        staged: dict[Path, Path] = {}
        try:
            for path, content in changes.items():
                (file := self._data / path).parent.mkdir(parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile(dir=file.parent, prefix=agent_folder.STAGED, delete=False) as copy:
                    staged[file] = Path(copy.name)
                    if content:
                        copy.write(content.data)
                        copy.flush()
                        os.fchmod(copy.fileno(), 0o755 if content.executable else 0o644)
                        os.fsync(copy.fileno())
            for path, content in changes.items():
                if content:
                    staged[self._data / path].replace(self._data / path)
                else:
                    (self._data / path).unlink()
        finally:
            for leftover in staged.values():
                leftover.unlink(missing_ok=True)
        for path in changes:
            for folder in Path(path).parents[:-2]:  # those that are now empty, short of the four themselves
                with suppress(OSError):
                    (self._data / folder).rmdir()

    def _head(self) -> str:
        return self._git("for-each-ref", "--format=%(objectname)", MAIN).decode().strip()

    def _tree(self, commit: str) -> dict[str, str]:
        listed = self._git("ls-tree", "-r", "-z", commit).decode().split("\0")[:-1] if commit else []
        return {path: entry for entry, _, path in (line.partition("\t") for line in listed)}

    def _commit(self, ref: str, parents: list[str], message: str, changes: Changes) -> str:
        def data(content: bytes) -> bytes:
            return b"data %d\n%s\n" % (len(content), content)

        stream = [f"commit {ref}\ncommitter Nightdesk <nightdesk@localhost> {int(time.time())} +0000\n".encode()]
        stream.append(data(f"{message}\n".encode()))
        stream += [f"{word} {parent}\n".encode() for word, parent in zip(("from", "merge"), parents, strict=False)]
        stream += [f"D {path}\n".encode() for path, content in changes.items() if content is None]
        for path, content in changes.items():
            if content:
                stream += [f"M {content.mode} inline {path}\n".encode(), data(content.data)]
        self._git("fast-import", "--quiet", "--force", "--done", given=b"".join([*stream, b"done\n"]))
        return self._git("rev-parse", ref).decode().strip()

    def _git(self, *arguments: str, given: bytes = b"") -> bytes:
        environment = {"PATH": os.environ.get("PATH", os.defpath), "GIT_DIR": str(self._data / NAME), "LC_ALL": "C"}
        command = ["git", "-c", f"core.hooksPath={os.devnull}", *arguments]
        environment["GIT_CONFIG_NOSYSTEM"] = "1"
        try:
            ran = subprocess.run(
                command, input=given, env=environment, capture_output=True, timeout=_SECONDS, check=False
            )
        except FileNotFoundError:
            raise ServiceJobError("git is not installed where Nightdesk's router runs.") from None
        except subprocess.TimeoutExpired:
            raise ServiceJobError(f"git {arguments[0]} took more than {_SECONDS} s.") from None
        if ran.returncode:
            raise ServiceJobError(f"git {arguments[0]} failed: {headline(ran.stderr.decode(errors='replace'), 300)}")
        return ran.stdout
