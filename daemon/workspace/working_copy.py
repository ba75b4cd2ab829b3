"""Makes a session's own copy of the workspace, and records it as the base for diffs."""

import contextlib
import itertools
import os
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

from nightdesk.daemon.isolation import Exposure, Folders, RefusedError
from nightdesk.daemon.system import script
from nightdesk.daemon.workspace import repository
from nightdesk.daemon.workspace.git import Git, append
from nightdesk.daemon.workspace.project import Project

# New files that are left out of a diff even if no .gitignore names them.
LITTER = """\
__pycache__/
*.py[co]
*.egg-info/
.pytest_cache/
.mypy_cache/
.ruff_cache/
.hypothesis/
.tox/
.venv/
.coverage
node_modules/
.DS_Store
"""


def create(root: Path, source: Path | None, exposure: Exposure) -> None:
    """Make the session's copy of `source`. The copy appears whole or not at all."""
    root.mkdir(parents=True, exist_ok=True)
    for abandoned in root.glob("draft-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    draft = Path(tempfile.mkdtemp(prefix="draft-", dir=root))
    folders = Folders.under(draft)
    try:
        folders.workspace.mkdir(parents=True)
        folders.base.mkdir()
        if source:
            Project.read(source, exposure.folders).save(draft)
            _fill(folders, source, exposure.hidden)
        folders.base.parent.rename(Folders.under(root).base.parent)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RefusedError(f"The workspace could not be made: {error}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def give(root: Path, uid: int, gid: int) -> None:
    """Under a root daemon, makes a session's folders those of its jobs' user. Its sandbox must not be running."""
    if os.geteuid():
        return
    folders = Folders.under(root)
    for top in (folders.workspace, folders.home, folders.spool, folders.base, folders.control):
        # Each top changes last, so it shows that the rest is done. Only `control` gets new files from the daemon.
        if top.exists() and (top.stat().st_uid != uid or top == folders.control):
            for _, subfolders, files, descriptor in os.fwalk(top):
                for name in (*subfolders, *files):
                    with contextlib.suppress(FileNotFoundError):  # an ended job's FIFO may be deleted meanwhile
                        os.chown(name, uid, gid, dir_fd=descriptor, follow_symlinks=False)
            os.chown(top, uid, gid)


def _fill(folders: Folders, source: Path, hidden: tuple[Path, ...]) -> None:
    copier = _Copier(folders, {path for path in hidden if source in path.parents})
    top = next(filter(_is_repository, (source, *source.parents)), None)
    if top and top != source and not Git(source, as_owner=True)("check-ignore", ".", check=False):
        # The rest of the repository was not offered, and its history would give it away.
        copier.listed_files(source, folders.workspace)
    else:
        copier.folder(source, folders.workspace)
    listed = [str(path.relative_to(folders.workspace)) for path in copier.listed]
    excludes = LITTER + (_outside_excludes(source, top) if top and copier.listed else "")
    program = script("operations.sh") + '\nrecord_base "$@"'
    Git(folders.workspace).run(["/bin/sh", "-c", program, "sh", str(folders.base), excludes], listed)


class _Copier:
    def __init__(self, folders: Folders, hidden: set[Path]) -> None:
        self._folders, self._hidden = folders, hidden
        self._numbers = itertools.count()
        self.listed: list[Path] = []  # copies of files that git knows of, even if a pattern ignores them

    def folder(self, source: Path, target: Path) -> None:
        if _is_repository(source):
            repository.clone(source, target)
            self.listed_files(source, target)
            notes = self._folders.base / "repositories" / str(next(self._numbers))
            append(
                notes / "folder", ["".join(f"{part}/" for part in target.relative_to(self._folders.workspace).parts)]
            )
            repository.settle(source, target, notes)
            return
        for name in os.listdir(source):
            if name != ".git":
                self._entry(source / name, target / name)

    def listed_files(self, source: Path, target: Path) -> None:
        """Copies files as they stand, which brings uncommitted changes along and runs no filter."""
        names = Git(source, as_owner=True).entries("ls-files", "--cached", "--others", "--exclude-standard")
        paths = {Path(name) for name in names}
        # A tracked file's folder may since have been replaced by a symlink or a file.
        folders = {
            folder
            for folder in {path.parent for path in paths}
            if (real := source / folder).resolve() == real
            and real.is_dir()
            and not any(map(real.is_relative_to, self._hidden))
        }
        for path in sorted(path for path in paths if path.parent in folders):
            (target / path.parent).mkdir(parents=True, exist_ok=True)
            entry = source / path
            if entry.is_dir() and not entry.is_symlink() and not _is_repository(entry):
                (target / path).mkdir(exist_ok=True)  # any files in it are listed by themselves
            elif self._entry(entry, target / path):
                self.listed.append(target / path)

    def _entry(self, source: Path, target: Path) -> bool:
        """Returns whether a file or symlink was copied. Sockets, FIFOs and devices are left out."""
        if source in self._hidden:
            return False
        try:
            mode = source.lstat().st_mode
        except FileNotFoundError:
            return False
        if stat.S_ISDIR(mode):
            target.mkdir(exist_ok=True)
            self.folder(source, target)
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            shutil.copy2(source, target, follow_symlinks=False)
            return True
        return False


def _is_repository(folder: Path) -> bool:
    return os.path.isfile(folder / ".git") or os.path.isfile(folder / ".git" / "HEAD")


def _outside_excludes(source: Path, top: Path) -> str:
    """Return the patterns from ignore files that are not copied, as far as they apply at any depth."""
    files = [Git(source, as_owner=True).own_file("info/exclude")]
    files += [folder / ".gitignore" for folder in reversed(source.parents) if folder.is_relative_to(top)]
    lines = []
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            lines += file.read_text(errors="replace").splitlines()
    return "\n".join(line for line in lines if source == top or "/" not in line.removeprefix("**/").rstrip("/"))
