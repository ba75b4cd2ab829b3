"""The data folder: its lock, and the files by which local clients find the service."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from nightdesk.shared.base.errors import UserError

if TYPE_CHECKING:
    from pydantic import SecretStr

ADDRESS = "address"
TOKEN = "api_token"
SECRET_KEY = "secret_key"


def create(data: Path) -> None:
    try:
        data.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot use {data} as the data folder: {error.strerror}") from None


@contextmanager
def startup_lock(data: Path) -> Iterator[None]:
    """Lock the folder briefly, so that processes that start together make its files one after the other."""
    descriptor = os.open(data, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def locked(data: Path) -> Iterator[None]:
    """Hold the lock that allows one `up` per folder. The kernel drops it with the process, even after a crash."""
    create(data)
    try:
        lock = (data / "service.lock").open("a")
    except OSError as error:
        raise UserError(f"Cannot use {data} as the data folder: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            where = f" at {address}" if (address := read(data, ADDRESS)) else ""
            raise UserError(f"Nightdesk is already running on {data}{where}. Stop it, or pass another --data") from None
        (data / ADDRESS).unlink(missing_ok=True)  # left by a crash
        try:
            yield
        finally:
            (data / ADDRESS).unlink(missing_ok=True)


def option(data: Path) -> list[str]:
    """Return the flags that a command needs in order to find this folder, from any terminal."""
    return [] if data == (Path.home() / ".nightdesk").resolve() else ["--data", str(data)]


def secret(data: Path, name: str, configured: "SecretStr | None", *, keep: bool) -> str:
    """Return the configured secret, or else one made for this folder. `keep` saves a configured one there too."""
    with startup_lock(data):
        value = configured.get_secret_value() if configured else read(data, name) or secrets.token_urlsafe(32)
        if keep or not configured:
            write(data, name, value)
    return value


def read(data: Path, name: str) -> str | None:
    try:
        return (data / name).read_text("utf-8-sig", "replace").strip()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UserError(f"Cannot read {data / name}: {error.strerror}") from None


def write(data: Path, name: str, text: str) -> None:
    draft = data / f"{name}.{secrets.token_hex(4)}"
    with open(draft, "w", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(text + "\n")
    draft.replace(data / name)
