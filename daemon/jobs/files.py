"""File operations. A shell library moves bytes in and out of the sandbox, and the rest happens here."""

import asyncio
import base64
import codecs
import re
import secrets
import shlex
import time
from dataclasses import dataclass
from pathlib import Path

from nightdesk.daemon.isolation import Folders, OperationError
from nightdesk.daemon.jobs import matches
from nightdesk.daemon.jobs.logs.output import PAGE_BYTES, text
from nightdesk.daemon.jobs.session import Session
from nightdesk.daemon.jobs.text_files import OLDER_ENCODING, TextFile, refuse_binary
from nightdesk.daemon.protocol import frames
from nightdesk.daemon.system import discard, in_thread
from nightdesk.daemon.workspace.project import Project

TIME_LIMIT_SECONDS = 60
DIFF_TIME_LIMIT_SECONDS = 300
MAX_PATH_BYTES = 4096
MAX_FETCHED_FILES = 200
LIMIT = f"{frames.MAX_FILES_BYTES // 2**20} MiB"


def utf8(value: str, what: str) -> bytes:
    if "\0" in value:
        raise OperationError(f"The {what} contains a NUL character.")
    try:
        return value.encode()
    except UnicodeEncodeError:
        raise OperationError(f"The {what} contains a lone surrogate, which is not valid Unicode.") from None


def library_call(inside: Folders, function: str, *arguments: object) -> bytes:
    """Return a script that calls one function of the shell library."""
    library = shlex.quote(str(inside.control / "operations.sh"))
    return f". {library}\n{function} {shlex.join(map(str, arguments))}\n".encode(errors="surrogateescape")


async def output(session: Session, job: frames.Id, operation: frames.Output) -> frames.Result:
    control = session.folders.control
    if not frames.Id.PATTERN.fullmatch(operation.job) or not (control / f"{operation.job}.sh").exists():
        raise OperationError(f"This session has run no command {operation.job[:80]!a}.")
    if (operation.offset or 0) < 0:
        raise OperationError("The offset can't be negative.")
    log = await (await session.log(operation.job)).shown()
    if operation.bare:
        page, span = log.bare_page(operation.offset, backwards=operation.backwards)
        return frames.Result(job, "exited", 0, output=page, spliced=log.spliced, span=span)
    page, more = log.page(operation.offset, running=(control / f"{operation.job}.alive").exists())
    return frames.Result(job, "exited", 0, output=page, truncated=more, spliced=log.spliced)


@dataclass(frozen=True)
class Files:
    """One job's access to the files of an open session."""

    session: Session
    inside: Folders
    job: frames.Id

    async def read(self, operation: frames.Read) -> frames.Result:
        path, line = operation.path, operation.line
        if not 1 <= line < 2**53:
            raise OperationError("Lines are numbered from 1.")
        self._check(path)
        limit = frames.MAX_FILES_BYTES + 1
        said, data = await self._call("read_out", (path, line, PAGE_BYTES + 1, limit), limit, TIME_LIMIT_SECONDS)
        if said.endswith("wide\n"):
            if len(data) > frames.MAX_FILES_BYTES:
                raise OperationError(f"{path} is UTF-16 or UTF-32, and over the limit of {LIMIT} for that.")
            data = b"".join(TextFile.of(path, data).text.encode().split(b"\n", line - 1)[line - 1 :])
        refuse_binary(path, data)
        if not data and line > 1:
            raise OperationError(f"{path} has fewer than {line} lines.")
        more, data = len(data) > PAGE_BYTES, data[:PAGE_BYTES]
        if operation.lines and len(lines := data.split(b"\n", operation.lines)) > operation.lines and lines[-1]:
            more, data = True, data.removesuffix(lines[-1])
        notes = []
        if more and b"\n" in data:
            data = data[: data.rfind(b"\n") + 1]
        elif more:
            notes.append(f"[Line {line} is cut short. A command can print all of it.]")
        if TextFile.of(path, codecs.BOM_UTF8 + data, whole=not more).encoding == "ascii":
            notes.append(f"[This file {OLDER_ENCODING}. Each \ufffd stands for bytes that UTF-8 does not have.]")
        if more:
            following = line + (data.count(b"\n") or 1)
            notes.append(f"[To go on, read from line {following}.]")
        page = text(data.removeprefix(codecs.BOM_UTF8) if line == 1 else data)
        page += "\n" if notes and not page.endswith("\n") else ""
        return frames.Result(self.job, "exited", 0, output=page + "\n".join(notes), truncated=more)

    async def search(self, operation: frames.Search) -> frames.Result:
        self._check(operation.path)
        names, pattern = (operation.names or "*").removeprefix("**/"), operation.pattern or ""
        utf8(names + pattern, "pattern")
        if re.search(r"/|\{.*,", names):  # `find` and `grep` would take these in silence, and find nothing
            raise OperationError("`names` is one pattern such as *.py, with no braces. Put any folder in `path`.")
        if re.search(r"\\[dD]|\(\?", re.sub(r"\\[\\(]", "", pattern)):
            raise OperationError("The pattern is for `grep -E`, which has no \\d or (?...). Use [0-9], or [Aa].")
        arguments = operation.path, names, pattern, PAGE_BYTES + 1, *self._hidden
        _, data = await self._call("search", arguments, PAGE_BYTES + 1, TIME_LIMIT_SECONDS)
        if more := len(data) > PAGE_BYTES:
            data = data[: data.rfind(b"\n") + 1] + b"[More is left out. Narrow the path, the names or the pattern.]"
        return frames.Result(self.job, "exited", 0, output=text(data).rstrip("\n") or "Nothing found.", truncated=more)

    async def fetch(self, operation: frames.Fetch) -> frames.Result:
        if len(operation.paths) > MAX_FETCHED_FILES:
            raise OperationError(f"At most {MAX_FETCHED_FILES} files can be fetched at once. Make an archive.")
        files, room = {}, frames.MAX_FILES_BYTES
        for path in dict.fromkeys(operation.paths):
            data = await self._copy_out(path, room + 1)
            if (room := room - len(data)) < 0:
                raise OperationError(f"With {path}, the files are over the limit of {LIMIT}.")
            files[path] = base64.b64encode(data).decode()
        return frames.Result(self.job, "exited", 0, files=files)

    async def diff(self, operation: frames.Diff) -> frames.Result:
        if operation.since is not None and not re.fullmatch(r"[0-9a-f]{40,64}", operation.since):
            raise OperationError(f"{operation.since[:80]!a} is not a known state of this workspace.")
        made = await self.session.read_spool("made-by-setup", 2**20) or b""
        patterns = f"{self.session.excludes()}\n{text(made)}"
        limit = frames.MAX_FILES_BYTES + 1
        arguments = self.inside.spool / "objects", self.inside.base, patterns, limit, operation.since or ""
        said, patch = await self._call("changes", arguments, limit, DIFF_TIME_LIMIT_SECONDS)
        if len(patch) > frames.MAX_FILES_BYTES:
            raise OperationError(f"The changes are over the limit of {LIMIT}. Add large files to .gitignore.")
        *lines, state = said.strip().split("\n")
        files = {frames.PATCH: base64.b64encode(patch).decode()}
        if notes := [line for line in lines if line.startswith("Left out ")]:
            files[frames.LEFT_OUT] = base64.b64encode("\n".join(notes).encode()).decode()
        return frames.Result(self.job, "exited", 0, output=state, files=files)

    async def writing_script(self, operation: frames.Write | frames.Edit | frames.Restore) -> bytes:
        """Return the script that makes the change. It runs as the job, and so at most once; nothing changes yet."""
        staged = self.inside.control / f"{self.job}.new"
        if isinstance(operation, frames.Restore):
            self.session.put(staged.name, base64.b64decode(operation.patch))
            base = self.inside.base if Project.of(self.session.root).setup else ""
            return library_call(self.inside, "restore", staged, base, operation.first)
        self._check(operation.path)
        expected = note = ""
        if isinstance(operation, frames.Edit):
            original = await self._copy_out(operation.path, frames.MAX_FILES_BYTES + 1)
            content, lines = await in_thread(lambda: _edited(original, operation))
            note = f" Replaced at {matches.listed(lines)}."
            self.session.put(f"{self.job}.old", original)
            expected = str(self.inside.control / f"{self.job}.old")
        elif operation.base64:
            content = base64.b64decode(operation.content)
        else:
            content, note = await self._in_existing_form(operation)
        self.session.put(staged.name, content)
        return library_call(self.inside, "copy_in", staged, operation.path, expected, note)

    async def _in_existing_form(self, write: frames.Write) -> tuple[bytes, str]:
        """Return the content in the existing file's encoding and line endings, and a note if that changed it."""
        given, limit = utf8(write.content, "content"), frames.MAX_FILES_BYTES
        _, old = await self._call("copy_out_if_any", (write.path, limit), limit, TIME_LIMIT_SECONDS)
        file = await in_thread(lambda: TextFile.of(write.path, old, whole=len(old) < limit))
        content = await in_thread(lambda: file.rewritten(write.content))
        return content, "" if content == given else f" It is still {file.form()}. To change that, delete it first."

    async def _copy_out(self, path: str, limit: int) -> bytes:
        self._check(path)
        return (await self._call("copy_out", (path, 1, limit), limit, TIME_LIMIT_SECONDS))[1]

    async def _call(self, function: str, arguments: tuple[object, ...], limit: int, seconds: int) -> tuple[str, bytes]:
        """Runs a step that is safe to repeat. Returns what it printed, and the file that it made."""
        name, folders = f"{self.job}.{secrets.token_hex(4)}", self.session.folders
        try:
            script = library_call(self.inside, function, self.inside.spool / f"{name}.data", *arguments)
            self.session.stage(name, script)
            process = await self.session.spawn(name, time.time() + seconds)
            result = await self.session.wait(process, asyncio.Event(), parsed=True)
            data = await self.session.read_spool(f"{name}.data", limit)
        finally:
            discard(folders.control / f"{name}.sh")
            parts = ("data", "0", "mark", "exit", "halted")
            await self.session.site.run(discard, *(folders.spool / f"{name}.{part}" for part in parts))
        if result.state == "timed_out":
            raise OperationError(f"The operation took more than {seconds} seconds.")
        if result.exit_code != 0 or data is None:
            raise OperationError(result.output.strip() or "The sandbox was lost meanwhile. Try again.")
        return result.output, data

    @property
    def _hidden(self) -> tuple[Path, ...]:
        """What a personal machine hides, since it may have no sandbox to do so. Its gate passes on only real paths."""
        exposure = self.session.machine.exposure
        return exposure.hidden if exposure.folders else ()

    def _check(self, path: str) -> None:
        if not 0 < len(utf8(path, "path")) <= MAX_PATH_BYTES:
            raise OperationError(f"The path must have 1 to {MAX_PATH_BYTES} bytes.")
        if any(Path(path.casefold()).is_relative_to(str(each).casefold()) for each in self._hidden):  # as macOS does
            raise OperationError(f"The machine's owner has hidden {path}.")


def _edited(original: bytes, edit: frames.Edit) -> tuple[bytes, list[int]]:
    utf8(edit.old, "old text")
    utf8(edit.new, "new text")
    if len(original) > frames.MAX_FILES_BYTES:
        raise OperationError(f"{edit.path} is over the limit of {LIMIT} for an edit.")
    return TextFile.of(edit.path, original).edited(edit.old, edit.new, every=edit.all)
