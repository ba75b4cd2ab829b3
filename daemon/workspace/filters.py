"""Stands in for a repository's clean and smudge filters, whose programs and keys stay with its owner.

It records each filtered file as it was found beside its stored form, and `filter.sh` turns one into the other.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from nightdesk.daemon.system import script
from nightdesk.daemon.workspace.git import Git, append

AS_FOUND = "nightdesk"  # our own driver, for files that git by itself would not write back as they were
_COMMAND = 'sh "$(git rev-parse --git-common-dir)/nightdesk/filter.sh"'


def install_script(copy: Git) -> None:
    """Install the filter script, and the checks that keep private content from being pushed. Safe to repeat."""
    (copy.folder / ".git/nightdesk/filter.sh").write_text(script("filter.sh"))
    (hook := copy.folder / ".git/hooks/pre-push").parent.mkdir(exist_ok=True)
    hook.write_text(f"#!/bin/sh\nexec {_COMMAND} pre-push\n")
    hook.chmod(0o755)
    copy("config", "alias.remote-checked", f"!{_COMMAND} remote")
    for scheme in ("http://", "https://"):
        copy("config", f"url.checked::{scheme}.pushInsteadOf", scheme)


class Filters:
    def __init__(self, original: Git, copy: Git) -> None:
        self._original, self._copy = original, copy
        self._folder = copy.folder / ".git" / "nightdesk"
        self._tracked: dict[str, list[str]] = {}  # by driver

    def add(self, driver: str, path: str, *, tracked: bool, diff: str | None = None) -> str | None:
        """Returns any attribute that the file needs, so that `git diff` compares its text and not its stored form."""
        self._tracked.setdefault(driver, []).extend([path] if tracked else [])
        if driver in (AS_FOUND, "lfs") or diff == "unset":
            return None
        with (self._copy.folder / path).open("rb") as file:
            if b"\0" in file.read(8000):
                return None
        return f"diff={AS_FOUND}"

    def install(self, drivers: Iterable[str]) -> None:
        """Set up the stand-in filters. Pass every driver that an attribute names, as new files may come under it."""
        found: dict[str, list[str]] = {driver: [] for driver in drivers} | self._tracked
        if not found:
            return
        (self._folder / "files").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._folder) as stored:
            # No filter is set yet, so git writes the stored forms.
            paths = (path for each in found.values() for path in each)
            self._copy("checkout-index", f"--prefix={stored}/", "-z", "--stdin", paths=paths, check=False)
            for number, (driver, each) in enumerate(found.items()):
                self._set_up(driver, number, Path(stored), each)
            self._copy("config", f"diff.{AS_FOUND}.textconv", "cat")
            # Or the first status in a sandbox, where files have another owner, would filter every file again.
            self._copy("config", "core.checkStat", "minimal")
            install_script(self._copy)
            quick = f"cat .git/nightdesk/{Path(stored).name}/%f"  # the script's answer, several times as fast
            options = [word for name in found if name != AS_FOUND for word in ("-c", f"filter.{name}.clean={quick}")]
            self._copy(*options, "update-index", "-q", "--refresh", check=False)

    def _set_up(self, driver: str, number: int, stored: Path, paths: list[str]) -> None:
        (folder := self._folder / "drivers" / str(number)).mkdir(parents=True)
        scrambled = self._record(folder, stored, paths, lfs=driver == "lfs")
        commands = {self._original.setting(f"filter.{driver}.{name}") for name in ("smudge", "process")}
        if driver != AS_FOUND and (scrambled or commands - {"", "cat"}):
            (folder / "needs-owner").touch()
        kind = driver if driver in (AS_FOUND, "lfs") else "other"
        for way in ("clean", "smudge"):
            self._copy("config", f"filter.{driver}.{way}", f"{_COMMAND} {way} {kind} {number} %f")
        self._copy("config", f"filter.{driver}.required", "true")

    def _record(self, driver: Path, checked_out: Path, paths: list[str], *, lfs: bool) -> bool:
        """Record each file beside its stored form, and return whether any of them differ."""
        differs = False
        for path in paths:
            if (file := checked_out / path).is_symlink() or not file.is_file():
                continue
            stored, found = self._keep(file), self._keep(self._copy.folder / path)
            append(driver / f"clean-{found}", [f"{stored} {path}"])
            append(driver / f"smudge-{stored}", [f"{found} {path}"])
            if stored != found and file.stat().st_size:
                differs = True
                append(self._folder / "unreadable", [f"{stored} {path}"])
                if lfs:
                    self._offer_to_lfs(file, found)
        return differs

    def _keep(self, file: Path) -> str:
        """Keep a copy of the file's content, and return its name, which is its id as a blob."""
        with file.open("rb") as opened:
            header = b"blob %d\0" % os.fstat(opened.fileno()).st_size
            name = hashlib.file_digest(opened, lambda: hashlib.sha1(header, usedforsecurity=False)).hexdigest()
        shutil.copyfile(file, self._folder / "files" / name)
        return name

    def _offer_to_lfs(self, pointer: Path, found: str) -> None:
        """Link the content into Git LFS's own store, where LFS looks for it if a job sets LFS up."""
        with pointer.open("rb") as start, (self._folder / "files" / found).open("rb") as content:
            oid = hashlib.file_digest(content, "sha256").hexdigest()
            if oid.encode() not in start.read(1024):
                return
        (folder := self._folder.parent / "lfs" / "objects" / oid[:2] / oid[2:4]).mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            os.link(self._folder / "files" / found, folder / oid)
