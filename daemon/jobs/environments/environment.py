"""A session's environment: what its projects' settings have made of it, and what its Worker has yet to be told."""

import asyncio
import base64
import contextlib
import json
import shlex
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field, replace

from nightdesk.daemon.isolation import RefusedError, Sandbox
from nightdesk.daemon.jobs import variables
from nightdesk.daemon.jobs.environments import services
from nightdesk.daemon.jobs.environments.setup import Setup, folder_of
from nightdesk.daemon.jobs.environments.steps import Steps
from nightdesk.daemon.jobs.environments.store import Store
from nightdesk.daemon.jobs.session import Session
from nightdesk.daemon.protocol.frames import Prepare, Run
from nightdesk.daemon.protocol.project_files import settings_paths
from nightdesk.daemon.system import in_thread, write_durably
from nightdesk.daemon.workspace.project import Project, Service

WORKSPACE = ""  # its name among a session's projects


@dataclass
class Record:
    projects: list[str] = field(default_factory=list)  # those whose settings have been applied
    exports: str = ""
    services: list[tuple[str, int, str]] = field(default_factory=list)
    started: list[str] = field(default_factory=list)  # the services that were started, in the sandbox named next
    sandbox: str = ""
    notes: list[str] = field(default_factory=list)
    told: str | None = None  # the command that was to print the notes


class Environment:
    """One job's view of it. Use it while holding the session's turn. Stopping the job stops what it waits for."""

    def __init__(self, session: Session, sandbox: Sandbox, store: Store, frame: Run, stop: asyncio.Event) -> None:
        self._session, self._sandbox, self._store, self._frame, self._stop = session, sandbox, store, frame, stop
        self._file = session.root / "environment.json"
        self._record = Record(**json.loads(self._file.read_text())) if self._file.exists() else Record()
        told, control = self._record.told, session.folders.control
        if told not in (None, frame.job) and (control / f"{told}.sh").exists():
            self._record.told = None
            if not (control / f"{told}.alive").exists():  # nobody has read what a running command printed
                self._record.notes = []

    @property
    def prelude(self) -> bytes:
        """Shell text that sets a command's variables. The operator's come last, and so outweigh a project's."""
        proxied = self._session.machine.exposure.network.enabled
        ours = variables.prelude(self._session, self._sandbox, self._frame, proxied=proxied)
        return self._record.exports.encode() + ours

    async def open(self) -> None:
        """Open the session's sandbox, with the default image if the one that its project names has never worked."""
        try:
            await self._session.open(self._sandbox, public=self._frame.public)
        except RefusedError as error:
            if self._record.projects or self._sandbox.kind != "docker" or not Project.of(self._session.root).image:
                raise
            await self._do_without_image(str(error))

    async def make_ready(self) -> None:
        """Apply the workspace's settings unless that is done, and start the services that this sandbox has not."""
        if WORKSPACE not in self._record.projects:
            root = self._session.root
            if (project := Project.of(root, str(self._sandbox.inside(root).workspace))).file:
                has_run = (root / "setup.json").exists()  # under the last release
                await self._apply(replace(project, setup=None) if has_run else project, None)
        if self._session.is_over_a_limit:
            await self.open()
        await self._start_services()

    async def prepare(self, checkout: Prepare, end_sandbox: Callable[[], Awaitable[None]]) -> None:
        """Apply a repository's settings. The next command tells of it, as nobody may read this job's result."""
        await self.make_ready()
        folder = str(folder_of(self._sandbox.inside(self._session.root), checkout))
        file = "".join(settings_paths(checkout.files))
        if file and checkout.project not in self._record.projects and await self._is_empty(folder):
            try:
                project = Project.parse(file, base64.b64decode(checkout.files[file]), folder)
            except ValueError as error:
                project = Project.unusable(f"{file} on the default branch", error)
            if project.image and self._sandbox.kind == "docker" and not self._record.projects:
                await self._change_image(project.image, end_sandbox)
            await self._apply(project, checkout)
            await self.make_ready()
            await self._save()

    async def notes(self) -> str:
        """Return what this command must print first: the notes that are in no result yet."""
        if self._record.notes:
            self._record.told = self._frame.job
            with contextlib.suppress(OSError):  # on a full disk the next command is told again
                await self._save()
        return "\n".join(self._record.notes)

    async def _apply(self, project: Project, checkout: Prepare | None) -> None:
        record, notes = self._record, [f"[{project.note}]"] if project.note else []
        if project.image and self._sandbox.kind != "docker":
            notes.append(f"[The image {project.image} is not used: commands have this machine's programs.]")
        elif project.image and record.projects and project.image != Project.of(self._session.root).image:
            notes.append(f"[The image {project.image} is not used: a session keeps that of its first project.]")
        if project.setup:
            setup = Setup(self._session, self._sandbox, self._frame, self._stop, project, checkout)
            if (report := await setup.give(self._store)) is None:
                return
            notes.append(report)
        added = []
        for service in project.services:
            if not self._sandbox.isolated:
                notes.append(f"[The service {service.name} was not started, as this machine has no sandbox.]")
            elif any(service.name == name or service.port == port for name, port, _ in record.services):
                notes.append(f"[The service {service.name} was not started: an earlier one has its name or port.]")
            else:
                added.append(service)
        record.services += [(each.name, each.port, each.command) for each in added]
        record.exports += services.exports(added) + project.exports
        record.projects.append(checkout.project if checkout else WORKSPACE)
        record.notes += notes
        with contextlib.suppress(OSError):  # on a full disk, commands must still run, and the next applies it again
            await self._save()

    async def _start_services(self) -> None:
        record = self._record
        if not record.services or self._stop.is_set():
            return
        if (sandbox := json.loads((self._session.root / "sandbox.json").read_text())["prefix"]) != record.sandbox:
            record.sandbox, record.started = sandbox, []
        if due := [Service(*each) for each in record.services if each[0] not in record.started]:
            # A stop would end those that are ready by then, and the wait is short.
            record.notes += await services.start(Steps(self._session, asyncio.Event(), self.prelude), due)
            record.started += [service.name for service in due]
            with contextlib.suppress(OSError):
                await self._save()

    async def _is_empty(self, folder: str) -> bool:
        test = f'[ -z "$(ls -A {shlex.quote(folder)} 2>/dev/null | grep -vx .nightdesk-staged)" ]'
        # A repeat of the job gets the same answer, although the folder may be partly filled by then.
        return (await Steps(self._session, self._stop).run(test, once_as=f"{self._frame.job}.empty")).exit_code == 0

    async def _change_image(self, image: str, end_sandbox: Callable[[], Awaitable[None]]) -> None:
        root = self._session.root
        if Project.of(root).image == image:
            return
        await end_sandbox()
        replace(Project.of(root), image=image).save(root)
        await self.open()
        if Project.of(root).image and (await Steps(self._session, self._stop).run("command -v git")).exit_code:
            await self._session.release()
            await self._do_without_image("it has no git.")
        used = f" with the image {image}" if Project.of(root).image else ""
        self._record.notes.append(f"[The sandbox was started again{used}, which ended any process and emptied /tmp.]")

    async def _do_without_image(self, cause: str) -> None:
        root = self._session.root
        project = Project.of(root)
        replace(project, image=None).save(root)
        try:
            await self._session.open(self._sandbox, public=self._frame.public)
        except RefusedError:  # so the image was not the cause
            project.save(root)
            raise
        self._record.notes.append(f"[The default image is used in place of {project.image}: {cause[-600:]}]")
        await self._save()

    async def _save(self) -> None:
        await in_thread(lambda: write_durably(self._file, json.dumps(asdict(self._record))))
