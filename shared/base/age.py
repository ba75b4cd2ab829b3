"""Encryption in the format of `age`, as a stream, so that no plain copy is needed on the way."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import PydanticCustomError

from nightdesk.shared.base.errors import UserError

SUFFIX = ".age"
_STARTS = (b"age-encryption.org/", b"-----BEGIN AGE ENCRYPTED FILE-----")
_IDENTITY_BYTES = 2**20


def checked(text: str) -> str:
    """Validate a public key for the settings. The error does not repeat it, as it may be the private key by mistake."""
    import pyrage

    try:
        _recipient(text)
    except pyrage.RecipientError:
        words = "must be a public key: age1... as `age-keygen -y` prints it, or an ssh-ed25519 or ssh-rsa one"
        raise PydanticCustomError("shape", "{words}", {"words": words}) from None
    return text


def _recipient(text: str) -> Any:
    import pyrage

    return (pyrage.ssh if text.startswith("ssh-") else pyrage.x25519).Recipient.from_str(text.strip())


def is_encrypted(file: BinaryIO) -> bool:
    start = file.read(max(map(len, _STARTS)))
    file.seek(0)
    return start.startswith(_STARTS)


class _Output:
    """Wraps a file to raise a failed write's own error. The library rewords such errors, and loses its last write's."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._error: OSError | None = None

    def write(self, data: bytes) -> int:
        try:
            return self._file.write(data)
        except OSError as error:
            self._error = error
            raise

    def flush(self) -> None:
        """Do nothing: the file's owner flushes it."""

    def __enter__(self) -> "_Output":
        return self

    def __exit__(self, *_: object) -> None:
        if self._error:
            raise self._error


@contextmanager
def encrypting(target: BinaryIO, recipients: list[str]) -> Iterator[BinaryIO]:
    """Yield a file whose content reaches `target`, encrypted, by the end of the block."""
    import pyrage

    keys, (reading, writing) = list(map(_recipient, recipients)), os.pipe()

    def encrypt() -> None:
        with open(reading, "rb") as plain, _Output(target) as output:
            pyrage.encrypt_io(plain, output, keys)

    with ThreadPoolExecutor(1) as thread:
        work = thread.submit(encrypt)
        try:
            with open(writing, "wb") as pipe:
                yield pipe
        finally:
            work.result()


def decrypt(source: BinaryIO, target: BinaryIO, identity: Path) -> None:
    import pyrage

    keys = _identities(identity)
    try:
        with _Output(target) as output:
            pyrage.decrypt_io(source, output, keys)
    except (pyrage.DecryptError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        if "No matching keys" in str(error):
            raise UserError(f"{source.name} was not encrypted for the key in {identity}. Pass another") from None
        raise UserError(f"{source.name} is damaged or cut short, and nothing was restored: {error}") from None


def _identities(path: Path) -> list[Any]:
    import pyrage

    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_IDENTITY_BYTES)
    except OSError as error:
        raise UserError(f"Cannot read the identity {path}: {error.strerror}") from None
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
    try:
        if "PRIVATE KEY-----" in text:
            return [pyrage.ssh.Identity.from_buffer("".join(f"{line}\n" for line in lines).encode())]
        return [pyrage.x25519.Identity.from_str(line) for line in lines or [""]]
    except pyrage.IdentityError:
        raise UserError(
            f"{path} is no private key that can be used. It must come from age-keygen or ssh-keygen, with no passphrase"
        ) from None
