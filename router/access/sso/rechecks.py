"""Asks the provider again about everyone who has signed on, so that losing a group ends their access.

That goes on after they sign out, since they may use only a channel. Nothing here has to run for a cookie or a token to
end: those lapse at `good_until` unless it is confirmed.
"""

import asyncio
import logging
from dataclasses import dataclass
from functools import partial

from sqlalchemy import select

from nightdesk.router.access import people
from nightdesk.router.access.sso import accounts, claims, provider
from nightdesk.router.access.sso.claims import Someone
from nightdesk.router.access.sso.provider import Provider, ProviderError, RefusedError
from nightdesk.router.access.vault import Vault
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Account
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns.background import Work, periodic

log = logging.getLogger(__name__)

_AT_ONCE = 20
_CLAIM_SECONDS = 60  # longer than a check can take. A refresh token may work only once, so one router asks at a time
_LOOK_SECONDS = 30


@dataclass
class _Check:
    account: int
    subject: str
    sealed: str
    asked_at: float


def keep_asking(store: Store, vault: Vault, settings: Settings) -> Work:
    often = min(_LOOK_SECONDS, settings.sso.trust_seconds / 12)
    return periodic("Checking sign-ons", partial(_Asker(store, vault, settings).ask, often), often)


class _Asker:
    def __init__(self, store: Store, vault: Vault, settings: Settings) -> None:
        self._store, self._vault, self._settings = store, vault, settings
        self._problem: str | None = None

    async def ask(self, retry_seconds: float) -> float | None:
        """Check the accounts that are due. Return 0 if there may be more."""
        if not await self._store.read(lambda tx: bool(_due(tx))):
            return None
        try:
            found = await provider.discover(self._settings)
        except ProviderError as error:
            self._tell(str(error))
            return None
        checks = await self._store.write(_claim, self._settings)
        problems = await asyncio.gather(*(self._check(found, check, retry_seconds) for check in checks))
        self._tell(next(filter(None, problems), None))
        return None if any(problems) and all(problems) else 0

    async def _check(self, found: Provider, check: _Check, retry_seconds: float) -> str | None:
        """Ask about one account, and return any problem with the provider."""
        if not (refresh_token := self._vault.unseal(check.sealed)):
            await self._store.write(_end, check, "secret_key has changed")
            return None
        try:
            tokens = await found.refresh(refresh_token)
            if tokens.refresh_token not in (None, refresh_token):  # kept at once, as the old one may be spent
                await self._store.write(_rotate, check, sealed := self._vault.seal(str(tokens.refresh_token)))
                check.sealed = sealed
            said = await found.claims(tokens, subject=check.subject)
        except RefusedError:
            await self._store.write(_turn_away, check, "the provider no longer vouches for them")
        except ProviderError as error:
            await self._store.write(_put_off, check, retry_seconds)
            return str(error)
        else:
            await self._store.write(_settle, check, claims.read(said, self._settings), self._settings)
        return None

    def _tell(self, problem: str | None) -> None:
        if problem and problem != self._problem:
            log.warning("Sign-ons can't be confirmed, and each lapses within sso.trust_seconds. %s", problem)
        self._problem = problem


def _due(tx: Tx) -> list[Account]:
    return list(
        tx.scalars(select(Account).where(Account.check_at <= tx.now).order_by(Account.check_at).limit(_AT_ONCE))
    )


def _claim(tx: Tx, settings: Settings) -> list[_Check]:
    checks = []
    for account in _due(tx):
        if account.issuer != settings.sso.issuer:
            accounts.end(tx, account, "the provider has been replaced")
        elif not account.sealed:
            people.end_sign_on(tx, account)
        else:
            account.check_at = tx.now + _CLAIM_SECONDS
            checks.append(_Check(account.id, account.subject, account.sealed, tx.now))
    return checks


def _unchanged(tx: Tx, check: _Check) -> Account | None:
    """Return the account, unless it has signed on again or been revoked since the check began."""
    return tx.first(Account, id=check.account, sealed=check.sealed)


def _rotate(tx: Tx, check: _Check, sealed: str) -> None:
    if account := _unchanged(tx, check):
        account.sealed = sealed


def _put_off(tx: Tx, check: _Check, seconds: float) -> None:
    if account := _unchanged(tx, check):
        account.check_at = tx.now + seconds


def _end(tx: Tx, check: _Check, cause: str) -> None:
    if account := _unchanged(tx, check):
        accounts.end(tx, account, cause)


def _turn_away(tx: Tx, check: _Check, cause: str) -> None:
    if account := _unchanged(tx, check):
        accounts.turn_away(tx, account, cause)


def _settle(tx: Tx, check: _Check, someone: Someone, settings: Settings) -> None:
    if not (account := _unchanged(tx, check)):
        return
    if someone.role is None:
        accounts.turn_away(tx, account, accounts.NO_ROLE)
    elif accounts.name_of(someone, account, settings) != account.person:
        accounts.end(tx, account, "[people] now gives them another name")
    else:
        accounts.confirm(tx, account, someone, check.asked_at, settings)
