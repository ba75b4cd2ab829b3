"""Named secrets, encrypted at rest. Only routers hold the key: they add secrets to jobs, and mask the results."""

import base64
import hashlib
from functools import cached_property
from typing import TYPE_CHECKING

from sqlalchemy import select

from nightdesk.shared.errors import UserError
from nightdesk.shared.store import grants
from nightdesk.shared.store.database import Tx
from nightdesk.shared.store.schema import Secret, Session

if TYPE_CHECKING:
    from cryptography.fernet import Fernet


class Vault:
    def __init__(self, key: str) -> None:
        """The key is long and random, so hashing is enough to give it Fernet's shape."""
        self._key = base64.urlsafe_b64encode(hashlib.sha256(key.encode()).digest())

    @cached_property
    def _fernet(self) -> "Fernet":
        """A service with no secrets is spared the library's memory."""
        from cryptography.fernet import Fernet

        return Fernet(self._key)

    def check(self, tx: Tx) -> None:
        if secret := tx.scalars(select(Secret).limit(1)).first():
            self._open(secret)

    def put(self, tx: Tx, name: str, value: str, spaces: list[str]) -> None:
        self.check(tx)
        retire(tx, name)
        tx.add(Secret(name=name, sealed=self._fernet.encrypt(value.encode()).decode(), spaces=spaces))

    def environment(self, tx: Tx, session: Session) -> dict[str, str]:
        return {secret.name: self._open(secret) for secret in grants.usable_by(tx, session)}

    def to_mask(self, tx: Tx, space: str) -> list[tuple[str, str]]:
        """Retired values too: they may still lie in a workspace or a job's log."""
        return [(secret.name, self._open(secret)) for secret in tx.rows(Secret) if space in secret.spaces]

    def values(self, tx: Tx) -> list[str]:
        return [self._open(secret) for secret in tx.scalars(select(Secret))]

    def _open(self, secret: Secret) -> str:
        from cryptography.fernet import InvalidToken

        try:
            return self._fernet.decrypt(secret.sealed).decode()
        except InvalidToken:
            raise UserError(
                "The stored secrets were encrypted with another key. Give every router the same secret_key"
            ) from None


def retire(tx: Tx, name: str) -> bool:
    current = tx.scalars(select(Secret).where(Secret.name == name, ~Secret.retired)).all()
    for secret in current:
        secret.retired = True
    return bool(current)
