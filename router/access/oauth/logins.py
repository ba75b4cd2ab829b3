"""Keeps each login's tokens, encrypted, and hands out an access token that is fresh.

A refresh token may work only once, and a provider may end the login if it sees one twice. So one router at a time
refreshes, under a lease in the row, and stores the result even if its caller has gone.
"""

import asyncio
import json
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from sqlalchemy.exc import DBAPIError

from nightdesk.router.access.vault import Vault
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Login
from nightdesk.shared.domain.history import audit
from nightdesk.shared.domain.work import listeners
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.settings.oauth import Client

MAIL = "email"
_EARLY_SECONDS = 120  # before its end, a token is replaced. One that lives less than twice this, at half time
_LEASE_SECONDS = 90  # longer than a refresh, which may try three ways to name the client
_REST_SECONDS = {False: 300, True: 5}  # after a refusal, and after an outage
_LOOK_SECONDS = 0.2
_LAST_SECONDS = 25  # that a process which is stopping waits for a refresh


class NoTokenError(Exception):
    """The message is shown to people and models."""


@dataclass(frozen=True)
class Wanted:
    client: Client
    target: str  # what the tokens are for. If a name comes to mean something else, its tokens don't go there


def wanted(settings: Settings) -> dict[str, Wanted]:
    """Return the logins that the settings call for, by name."""
    mail = {MAIL: Wanted(client, f"mailto:{settings.email.address}")} if (client := settings.email.oauth) else {}
    return mail | {
        f"mcp:{name}": Wanted(each.oauth, str(each.url)) for name, each in settings.mcp.items() if each.oauth
    }


class Logins:
    def __init__(self, store: Store, vault: Vault, settings: Settings) -> None:
        self._store, self._vault, self.wanted = store, vault, wanted(settings)
        self._refreshing: set[asyncio.Task[None]] = set()

    async def token(self, name: str) -> str:
        while not (token := await self._store.read(self._usable, name)):
            if stored := await self._store.write(self._claim, name):
                self._refreshing.add(task := asyncio.create_task(self._refresh(name, stored)))
                task.add_done_callback(self._refreshing.discard)
                await asyncio.shield(task)
            else:
                await asyncio.sleep(_LOOK_SECONDS)
        return token

    async def finish(self) -> None:
        """Let the refreshes under way end. Their old tokens are spent, and only this process will get the new ones."""
        if self._refreshing:
            await asyncio.wait(self._refreshing, timeout=_LAST_SECONDS)

    async def refused(self, name: str, token: str) -> None:
        """Note that a server did not take this token, so that the next use refreshes it.

        One that can't be refreshed is kept, since the fault may be the server's.
        """

        def expire(tx: Tx) -> None:
            tokens = self._opened(login) if (login := tx.get(Login, name)) else {}
            if login and tokens.get("access_token") == token and tokens.get("refresh_token"):
                login.refresh_at = login.expires_at = tx.now

        await self._store.write(expire)

    def put(self, tx: Tx, name: str, target: str, tokens: dict[str, Any]) -> None:
        if name not in self.wanted or self.wanted[name].target != target:
            raise UserError(f"The running service has no such OAuth settings for {name}. Restart it, and log in again")
        self._vault.check(tx)
        login = tx.get(Login, name) or Login(name=name)
        login.target, login.suspended = target, False
        self._keep(tx, login, tokens)
        tx.add(login)
        audit.record(tx, "login-stored", name)
        listeners.try_again(tx, [name])

    def problem(self, tx: Tx, name: str) -> str | None:
        login = tx.get(Login, name)
        return self._missing(login, name) or (login.problem if login else None)

    def problems(self, tx: Tx) -> list[str]:
        return [problem for name in self.wanted if (problem := self.problem(tx, name))]

    def _missing(self, login: Login | None, name: str) -> str | None:
        if login and login.suspended:
            return f"the login {name} is off since a restore. The operator can run `nightdesk reinstate`"
        if login and login.target == self.wanted[name].target and self._opened(login):
            return None
        return f"nobody has logged in for {name}. The operator can run `nightdesk oauth login {name}`"

    def _usable(self, tx: Tx, name: str) -> str | None:
        """Return the token, or None if it has to be refreshed first.

        While a refresh is failing, or is held by a router that may have died, the token serves until its end.
        """
        if missing := self._missing(login := tx.get(Login, name), name):
            raise NoTokenError(missing)
        assert login
        is_busy = login.busy_until > tx.now
        until = login.expires_at if is_busy else login.refresh_at
        if until is None or until > tx.now:
            return str(self._opened(login)["access_token"])
        if is_busy and login.problem:
            raise NoTokenError(login.problem)
        return None

    def _claim(self, tx: Tx, name: str) -> str | None:
        """Take the lease, and return the sealed tokens, unless another has it or has been quicker."""
        if self._usable(tx, name) or (login := tx.get_one(Login, name)).busy_until > tx.now:
            return None
        login.busy_until, login.problem = tx.now + _LEASE_SECONDS, None
        return login.sealed

    async def _refresh(self, name: str, sealed: str) -> None:
        providers = await asyncio.to_thread(import_module, f"{__package__}.providers")
        tokens, problem, passes, own = None, None, False, self.wanted[name]
        stored = self._vault.unseal(sealed) or "{}"
        try:
            new = await providers.refresh(own.client, own.target, stored)
            tokens = new.model_dump(mode="json")
        except providers.OAuthError as error:
            passes = isinstance(error, providers.oauth.OAuthUnavailableError)
            remedy = "It is tried again" if passes else f"The operator can run `nightdesk oauth login {name}`"
            cause = providers.cause(error, own.client, *_secrets_in(json.loads(stored)))
            problem = f"the login {name} could not be refreshed: {cause}. {remedy}"

        def settle(tx: Tx) -> None:
            if (login := tx.get(Login, name)) and login.sealed == sealed:  # or someone has logged in or out since
                if tokens:
                    self._keep(tx, login, tokens)
                else:
                    login.problem, login.busy_until = problem, tx.now + _REST_SECONDS[passes]

        while True:  # through an outage of the database, since the new tokens are nowhere else
            try:
                return await self._store.write(settle)
            except DBAPIError:
                await asyncio.sleep(1)

    def _keep(self, tx: Tx, login: Login, tokens: dict[str, Any]) -> None:
        """The token's life is counted from now by the store's clock, since it may come from another machine."""
        login.sealed, login.problem, login.busy_until = self._vault.seal(json.dumps(tokens)), None, 0
        login.expires_at = login.refresh_at = None
        if tokens["expires_at"]:
            life = max(tokens["expires_at"] - tokens["issued_at"], 2)
            login.expires_at, login.refresh_at = tx.now + life, tx.now + life - min(_EARLY_SECONDS, life / 2)

    def _opened(self, login: Login) -> dict[str, Any]:
        """Return nothing for what another key has sealed."""
        return dict(json.loads(self._vault.unseal(login.sealed) or "{}"))


def _secrets_in(tokens: dict[str, Any]) -> list[str | None]:
    return [tokens["access_token"], tokens.get("refresh_token"), (tokens.get("client") or {}).get("client_secret")]


def remove(tx: Tx, name: str) -> bool:
    if login := tx.get(Login, name):
        tx.delete(login)
        audit.record(tx, "login-removed", name)
    return login is not None
