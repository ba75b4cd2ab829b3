"""A project's setup. It runs once, in a sandbox that holds no task, and sessions get a copy of the result."""

import asyncio
import hashlib
import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from nightdesk.daemon.isolation import Folders, RefusedError, Sandbox
from nightdesk.daemon.jobs import variables
from nightdesk.daemon.jobs.environments import services
from nightdesk.daemon.jobs.environments.steps import Steps, call, outcome
from nightdesk.daemon.jobs.environments.store import Kept, Store
from nightdesk.daemon.jobs.files import library_call
from nightdesk.daemon.jobs.session import Session
from nightdesk.daemon.protocol import project_files
from nightdesk.daemon.protocol.frames import Prepare, Result, Run
from nightdesk.daemon.system import in_thread
from nightdesk.daemon.workspace import working_copy
from nightdesk.daemon.workspace.git import Git
from nightdesk.daemon.workspace.project import Project

MADE = "made-by-setup"  # in the spool: patterns of the files that a diff leaves out
_SHOWN_OF_SUCCESS, _SHOWN_OF_FAILURE, _SHOWN_OF_COMMAND = 300, 3000, 500  # characters


def folder_of(inside: Folders, checkout: Prepare | None) -> Path:
    """Return where jobs find the project."""
    return inside.home / checkout.folder if checkout and checkout.folder else inside.workspace


@dataclass(frozen=True)
class Setup:
    """The setup of the session's workspace, or of a `checkout`."""

    session: Session
    sandbox: Sandbox
    frame: Run
    stop: asyncio.Event
    project: Project
    checkout: Prepare | None

    async def give(self, store: Store) -> str | None:
        """Give the session the setup's result, and return how it went. None if it was stopped while it only waited."""
        if not self.sandbox.isolated:
            if self.project.file != project_files.SETTINGS:
                return f"[The create commands in {self.project.file} were not run, as this machine has no sandbox.]"
            # Each session has other paths there, and what a setup installs has them built in.
            return (await self._run_in(self.session)).report
        key = await self._key(self.session, self.project)
        try:
            async with store.lend(key, self.session, self.stop, self._make) as kept:
                if kept is None:
                    return None
                return kept.report + (await self._copy(store.folder / kept.name) if kept.has_files else "")
        except (OSError, RefusedError) as error:
            return f"[The result of the setup in {self.project.file} is missing here: {str(error).strip()[-1000:]}]"

    async def _key(self, session: Session, project: Project) -> str:
        """Return a digest of all that the result depends on. Of a secret, the variables hold only a placeholder."""
        exposure, frame = session.machine.exposure, self.frame
        if self.checkout:
            origin: object = self.checkout.project, self.checkout.folder, self.checkout.version
        else:
            origin = (
                exposure.workspace,
                project_files.version(await in_thread(lambda: _blobs(session.root)), project.text),
            )
        image = Project.of(self.session.root).image or exposure.container.image
        indexes = sorted((await session.machine.indexes.addresses()).items()) if exposure.network.enabled else None
        machine = self.sandbox.kind, image, exposure.mounts, indexes
        given = frame.space, frame.public, sorted(frame.variables.items()), sorted(frame.repositories)
        parts = origin, project.text, given, machine
        return hashlib.sha256(ascii(parts).encode()).hexdigest()

    async def _make(self, clean: Session) -> Kept:
        exposure = clean.machine.exposure
        await in_thread(
            lambda: working_copy.create(clean.root, None if self.checkout else exposure.workspace, exposure)
        )
        key = await self._key(clean, self.project)  # the original may have changed since the session's copy was made
        Project(image=Project.of(self.session.root).image).save(clean.root)
        await clean.open(self.sandbox, public=self.frame.public)
        return replace(await self._run_in(clean), key=key)

    async def _run_in(self, session: Session) -> Kept:
        inside, project, is_own = self.sandbox.inside(session.root), self.project, session is self.session
        name = self.checkout.project if self.checkout else ""
        once = hashlib.sha256(ascii(name).encode()).hexdigest()[:12]
        folder = shlex.quote(str(folder_of(inside, self.checkout)))
        prelude = variables.prelude(session, self.sandbox, self.frame, proxied=session.machine.exposure.network.enabled)
        plain = Steps(session, self.stop, f"mkdir -p {folder} && cd {folder} || exit; ".encode() + prelude)
        exports = (services.exports(project.services) if self.sandbox.isolated else "") + project.exports
        steps = replace(plain, prelude=exports.encode() + plain.prelude)

        with session.access.setting_up(name):  # for the clone too, whose submodules the setup may need
            if self.checkout:
                cloned = await plain.run(self.checkout.clone, once_as=f"{once}.clone")
                if cloned.exit_code != 0:
                    failure = self._without_files(session, "did not run, as fetching the default branch", cloned)
                    return replace(failure, made=0)  # stale at once: the cause may be this session's, or a moment's
            # A service that fails here may be one that the setup installs.
            notes = await services.start(steps, project.services if self.sandbox.isolated else ())
            command = library_call(inside, "set_up", inside.spool / MADE, session.excludes(), project.setup)
            result = await steps.run(os.fsdecode(command), once_as=f"{once}.setup")
        if result.exit_code != 0 and not is_own:  # most programs show only a status code
            refusals = "".join(f"\n[Nightdesk sandbox: {each}.]" for each in session.access.refusals_since(0)[-3:])
            result = replace(result, output=result.output.rstrip() + refusals)
        if result.state != "exited":
            return self._without_files(session, "", result)

        packing = [call("pack_checkout")] if self.checkout else []
        if not (is_own or self.checkout):
            session.put("files", b"\0".join(map(os.fsencode, await in_thread(lambda: _blobs(session.root)))))
            packing.append(call("pack_workspace", inside.base, inside.control / "files"))
        packing += [] if is_own else [call("pack_home", inside.spool / MADE)]
        packed = await plain.run("\n".join(packing))
        if packed.exit_code != 0:
            return self._without_files(session, "ran, but keeping its result", packed)
        report = self._report("", result)
        if result.exit_code:
            report = "\n".join([*(note for note in notes if "did not start" in note), report])
        if undone := packed.output.strip().replace("\n", ", "):
            report += f"\n[Its changes to these committed files were undone: {undone[:500]}]"
        return Kept("", session.id, report, succeeded=not result.exit_code, has_files=True)

    def _without_files(self, session: Session, step: str, result: Result) -> Kept:
        return Kept("", session.id, self._report(step, result), succeeded=False, has_files=False)

    def _report(self, step: str, result: Result) -> str:
        succeeded = result.exit_code == 0
        opening = " ".join(filter(None, (f"[The setup in {self.project.file}", step, f"{outcome(result)}.")))
        if not succeeded:
            command = self.project.setup or ""
            opening += " It will not run again in this session, so finish it yourself if you need it."
            opening += " There is no root here." if "sudo " in command or "apt" in command else ""
            opening += f" It is: {command.strip()}\n" if len(command) <= _SHOWN_OF_COMMAND else ""
        elif self.checkout:
            opening += " It ran on the default branch."
        output, most = result.output.rstrip(), _SHOWN_OF_SUCCESS if succeeded else _SHOWN_OF_FAILURE
        if len(output) > most:
            output = output[-most:].split("\n", 1)[-1]
        return f"{opening} Its output ended:]\n{output}\n[End of setup.]" if output else f"{opening.rstrip()}]"

    async def _copy(self, source: Path) -> str:
        """Put a copy of the kept folders in the session's, and return any more that its Worker must know."""
        await in_thread(lambda: self.sandbox.copy(source, self.session.root, call("stage") + ' "$@"'))
        inside = self.sandbox.inside(self.session.root)
        self.session.put(
            "changed", b"" if self.checkout else await in_thread(lambda: _changed(source, self.session.root))
        )
        script = call("place", inside.spool / MADE, inside.control / "changed")
        placed = await Steps(self.session, asyncio.Event()).run(script)  # a stop would leave half
        if placed.exit_code != 0:
            raise OSError(f"putting it in place {outcome(placed)}. {placed.output}")
        return placed.output and f"\n[{placed.output.strip()}]"


def _changed(old: Path, new: Path) -> bytes:
    """Return the paths that differ between two sessions' copies of the workspace, with NULs between them."""
    return b"\0".join(os.fsencode(path) for path, _ in _blobs(new).items() - _blobs(old).items())


def _blobs(root: Path) -> dict[str, str]:
    """Return git's id for each file of the workspace, as it was first copied."""
    base = Folders.under(root).base
    tree = (base / "tree").read_text().strip()
    entries = Git(base)(f"--git-dir={base}", "ls-tree", "-rz", tree).split("\0")[:-1]
    return {path: about for about, _, path in (entry.partition("\t") for entry in entries)}
