"""The daemon's lifetime. However it ends, its jobs carry on."""

import argparse
import asyncio
import contextlib
import fcntl
import logging
import os
import platform
import resource
import signal
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

from nightdesk.daemon import link
from nightdesk.daemon import options as command_line
from nightdesk.daemon.isolation import Exposure, RefusedError, Sandbox
from nightdesk.daemon.jobs.journal import Journal
from nightdesk.daemon.jobs.runner import Jobs
from nightdesk.daemon.link import Dial, FatalError, RevokedError
from nightdesk.daemon.network.access import Service
from nightdesk.daemon.options import TOKEN_VARIABLE
from nightdesk.daemon.personal import pairing
from nightdesk.daemon.personal.asking import Questions
from nightdesk.daemon.personal.gate import Gate
from nightdesk.daemon.personal.policy import Policy, PolicyError
from nightdesk.daemon.protocol import frames
from nightdesk.daemon.sandboxes import sandbox_kinds
from nightdesk.daemon.system import in_thread
from nightdesk.daemon.workspace import instructions

LOCK_WAIT_SECONDS = 4
LAST_STARTS_SECONDS = 3  # less than the next daemon waits for the lock
OPEN_FILES = 10240  # a session needs three, and a running job one more. macOS may refuse more


def main(argv: list[str]) -> int:
    options = command_line.parse(argv)
    logging.basicConfig(level=logging.WARNING, format="nightdesk daemon: %(message)s")
    try:
        if options.questions or options.approve or options.deny:
            _answer(options)
        else:
            _run(options)
    except (FatalError, PolicyError, OSError) as error:
        print(f"nightdesk daemon: {error}", file=sys.stderr)
        return 1
    return 0


def _answer(options: argparse.Namespace) -> None:
    if not pairing.is_paired(options.data):
        raise FatalError(f"No personal machine keeps its data in {options.data}. Pass its --data.")
    questions = Questions(options.data)
    if options.questions:
        print("\n\n".join(questions.open()) or "No question is open.")
    elif not questions.answer(options.approve or options.deny, allow=bool(options.approve)):
        raise FatalError("No open question has that id. --questions lists them.")


def _run(options: argparse.Namespace) -> None:
    """Run the daemon. Only this machine's own files and flags decide whether a personal policy applies."""
    is_personal = options.code is not None or pairing.is_paired(options.data)
    if not (addresses := command_line.addresses(options)):
        raise FatalError("Give the service's address with --url.")
    exposure = command_line.exposure(options)
    if is_personal and options.workspace:
        raise FatalError("A personal machine works in its allowed folders, so it takes no --workspace.")
    if not is_personal and (options.folder or options.allow):
        raise FatalError("--folder and --allow are for a personal machine. Pair this one with --code.")
    if not all(char.isascii() and char.isprintable() for char in options.code or ""):
        raise FatalError("That is not a pairing code. Copy it again from `nightdesk machine add`.")
    dial, policy = None if is_personal else Dial(addresses, _pool_token()), None
    _allow_open_files()
    lock = _lock(options.data)
    try:
        if dial is None:
            policy = pairing.load_policy(options.data, options.folder, options.allow)
            dial = Dial(addresses, pairing.token(options.data, ",".join(addresses)), options.code)
            os.chdir("/")  # so that /proc/self/cwd can't make an outside path look like an allowed one
            exposure = replace(exposure, folders=policy.folders)
        asyncio.run(_serve(options, dial, exposure, policy, lock))
    finally:
        os.close(lock)


def _pool_token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise FatalError(f"Pair this machine with --code, or set {TOKEN_VARIABLE} to the service's pool token.")
    return token


def _allow_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < OPEN_FILES else OPEN_FILES, hard))


def _lock(data: Path) -> int:
    data.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = os.open(data / "daemon.lock", os.O_RDWR | os.O_CREAT, 0o600)
    give_up = time.monotonic() + LOCK_WAIT_SECONDS
    while time.monotonic() < give_up:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        time.sleep(0.02)
    os.close(lock)
    raise FatalError(f"Another daemon is using {data}. Stop it, or give this one its own --data.")


async def _serve(options: argparse.Namespace, dial: Dial, exposure: Exposure, policy: Policy | None, lock: int) -> None:
    journal, sessions = Journal(options.data / "journal"), options.data / "sessions"
    sessions.mkdir(mode=0o700, exist_ok=True)
    chosen = _sandbox(options.sandbox, exposure, policy)
    jobs = Jobs(journal, sessions, chosen, exposure, _gate(options, policy) if policy else None)
    if not policy:
        jobs.network_access.service = Service(dial.addresses[0], dial.token, link.is_loopback(dial.addresses[0]))
    hello = frames.Hello(
        version=frames.VERSION,
        name=options.name or f"{command_line.host_name()}-{journal.id[:4]}",
        instance=f"{time.time_ns():016x}",  # a later daemon's sorts after an earlier one's
        journal=journal.id,
        system=f"{platform.system()} {platform.machine()}",
        sandbox=None if isinstance(chosen, str) else chosen.kind,
        problem=chosen if isinstance(chosen, str) else None,
        workspace=str(exposure.workspace) if exposure.workspace else None,
        folders=[str(folder) for folder in exposure.folders],
        commands=list(policy.commands) if policy else [],
        trusts_server=bool(policy and policy.trusts_server),
    )
    if policy:
        if hello.sandbox != "host" and options.sandbox == "auto":
            options.sandbox = hello.sandbox or "auto"  # a machine that has had a sandbox never falls back to none
        command_line.remember(options)
        if pairing.folders_changed(options.data, policy):
            await jobs.end_all()
        pairing.remember_folders(options.data, policy)
        print(hello.problem or pairing.summary(options.data, policy, sandboxed=hello.sandbox != "host"), flush=True)

    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    connected = link.Link(dial, hello, jobs, lambda: instructions.read(exposure)).keep()
    endings = [connected, signalled.wait(), _until_deleted(lock)]
    if options.exit_with_stdin:
        endings.append(in_thread(_drain_stdin))
    done, _ = await asyncio.wait(map(asyncio.create_task, endings), return_when=asyncio.FIRST_COMPLETED)
    try:
        for ending in done:
            ending.result()
    except RevokedError:
        await jobs.end_all()  # nobody is left to stop them
        raise
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(jobs.stop_starting(), LAST_STARTS_SECONDS)


def _sandbox(kind: str, exposure: Exposure, policy: Policy | None) -> Sandbox | str:
    """Return the sandbox, or why there is none. A personal machine may go without, since its policy guards it."""
    try:
        return sandbox_kinds.choose(kind, exposure)
    except RefusedError as error:
        unrestricted = exposure.network.enabled and not exposure.network.allow_hosts
        return sandbox_kinds.choose("host", exposure) if policy and kind == "auto" and unrestricted else str(error)


def _gate(options: argparse.Namespace, policy: Policy) -> Gate:
    questions = Questions(options.data)
    questions.forget()
    if os.isatty(0) and not options.exit_with_stdin:
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # or reading would suspend a daemon in the background
        threading.Thread(target=questions.read_terminal, daemon=True).start()
    return Gate(policy, questions, options.data / "audit.jsonl")


async def _until_deleted(lock: int) -> None:
    while os.fstat(lock).st_nlink:  # noqa: ASYNC110 (there is no portable event for this)
        await asyncio.sleep(2)
    raise FatalError("The data folder was deleted.")


def _drain_stdin() -> None:
    while os.read(0, 4096):
        pass
