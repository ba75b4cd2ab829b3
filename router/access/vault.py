"""Named secrets, encrypted at rest. Only routers hold the key: they add secrets to jobs, and mask the results."""

import base64
import hashlib
import hmac
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from nightdesk.daemon.protocol.frames import HostDecision
from nightdesk.router.access.masking import Whole
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.host_patterns import matches
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Secret, Session
from nightdesk.shared.domain.history import audit
from nightdesk.shared.domain.team import grants
from nightdesk.shared.domain.work import hosts

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

    from nightdesk.router.access.authority import Authority


class Vault:
    def __init__(self, key: str) -> None:
        """The key is long and random, so hashing is enough to give it Fernet's shape."""
        self._key = base64.urlsafe_b64encode(hashlib.sha256(key.encode()).digest())

    @cached_property
    def _fernet(self) -> "Fernet":
        """The cipher. It is imported late, so that a service with no secrets is spared the library's memory."""
        from cryptography.fernet import Fernet

        return Fernet(self._key)

    @cached_property
    def authority(self) -> "Authority":
        from nightdesk.router.access.authority import Authority

        return Authority(self._derived("authority"))

    def check(self, tx: Tx) -> None:
        if secret := tx.first(Secret):
            self._open(secret)

    def put(
        self, tx: Tx, name: str, value: str, spaces: list[str], patterns: Sequence[str] = (), investigate: bool = False
    ) -> None:
        self.check(tx)
        _retire(tx, name)
        audit.record(tx, "secret-set", name, spaces=spaces, hosts=list(patterns), investigate=investigate or None)
        sealed = self.seal(value)
        tx.add(
            Secret(
                name=name, sealed=sealed, spaces=spaces, hosts=list(dict.fromkeys(patterns)), investigate=investigate
            )
        )

    def environment(self, tx: Tx, session: Session) -> dict[str, str]:
        """Return the secrets that have no hosts, which a job gets as they are."""
        return {secret.name: self._open(secret) for secret in grants.usable_by(tx, session) if not secret.hosts}

    def placeholders(self, tx: Tx, session: Session) -> dict[str, str]:
        """Return the placeholders that a job gets for the secrets that have hosts."""
        return {secret.name: self._placeholder(secret) for secret in grants.usable_by(tx, session) if secret.hosts}

    def add_credentials(self, tx: Tx, session: Session, decision: HostDecision) -> HostDecision:
        """Add the host's secrets to the decision, and a certificate if the proxy has to read the requests."""
        if decision.access not in ("open", "downloads"):
            return decision
        secrets = {
            self._placeholder(secret): self._open(secret)
            for secret in grants.usable_by(tx, session)
            if any(matches(pattern, decision.host) for pattern in secret.hosts)
        }
        if not secrets and decision.access == "open":
            return decision
        return replace(decision, secrets=secrets, certificate=self.authority.issue(decision.host, tx.now))

    def to_mask(self, tx: Tx, space: str) -> list[tuple[str, str]]:
        """Return the space's secrets as (name, value). Retired ones count: a workspace or log may still hold them."""
        opened = [(secret, self._open(secret)) for secret in tx.rows(Secret) if space in secret.spaces]
        outside = {value for secret, value in opened if secret.hosts}
        outside -= {value for secret, value in opened if not secret.hosts and not secret.retired}
        return [(secret.name, Whole(value) if value in outside else value) for secret, value in opened]

    def values(self, tx: Tx) -> list[str]:
        return [self._open(secret) for secret in tx.rows(Secret)]

    def seal(self, text: str) -> str:
        return self._fernet.encrypt(text.encode()).decode()

    def unseal(self, sealed: str) -> str | None:
        """Return what was sealed, or None if this key did not seal it."""
        from cryptography.fernet import InvalidToken

        try:
            return self._fernet.decrypt(sealed.encode()).decode()
        except InvalidToken:
            return None

    def _placeholder(self, secret: Secret) -> str:
        """Return the secret's placeholder. It depends only on the name, so running jobs get a new value at once."""
        return f"nightdesk_placeholder_{self._derived(f'placeholder {secret.name}').hex()[:24]}"

    def _derived(self, purpose: str) -> bytes:
        return hmac.digest(self._key, purpose.encode(), "sha256")

    def _open(self, secret: Secret) -> str:
        if (value := self.unseal(secret.sealed)) is None:
            raise UserError("The stored secrets were encrypted with another key. Give every router the same secret_key")
        return value


def retire(tx: Tx, name: str) -> bool:
    if existed := _retire(tx, name):
        audit.record(tx, "secret-removed", name)
    return existed


def _retire(tx: Tx, name: str) -> bool:
    current = tx.rows(Secret, name=name, retired=False)
    for secret in current:
        secret.retired = True
    tx.topics.add(hosts.TOPIC)
    return bool(current)
