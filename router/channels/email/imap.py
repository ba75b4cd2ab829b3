"""Polls one IMAP folder. It is opened read-only, so mail stays unread and in place."""

import asyncio
import logging
import re
import socket
import ssl
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime

from imapclient import IMAPClient
from imapclient.exceptions import IMAPClientError, LoginError

from nightdesk.router.channels.base import ChannelError, CredentialsError
from nightdesk.router.channels.email import login, mime, parsing
from nightdesk.router.channels.hub import Hub
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base.text import headline
from nightdesk.shared.settings.channels import Imap

TIMEOUT_SECONDS = 60
_TRIES = 3  # of one mail, each on a new connection

logging.getLogger("imapclient").setLevel(logging.WARNING)  # below that it logs the conversation


@dataclass(frozen=True)
class Cursor:
    folder: str  # with its account and server
    validity: int
    uid: int  # all mail up to this UID is stored
    arrived: int  # when the last stored mail arrived; used if the server renumbers the folder


class Reader:
    def __init__(self, hub: Hub, settings: Imap, user: str, mailbox: parsing.Mailbox) -> None:
        self._hub, self._settings, self._user, self._mailbox = hub, settings, user, mailbox
        self._folder = f"{user}@{settings.host}/{settings.folder}"
        self._failures: Counter[str] = Counter()
        self._started, self._secret = int(time.time()), ""

    async def listen(self) -> None:
        while True:
            failures = self._failures.total()
            try:
                await self._connected(self._poll)
            except CredentialsError as error:  # there is no token. Looking for one troubles no server
                await self._hub.report(str(error))
                await asyncio.sleep(self._settings.poll_seconds)
            except ChannelError as error:
                if self._failures.total() == failures:
                    raise
                await self._hub.report(str(error))  # one mail's fault, so the others should not wait out a back-off
                await asyncio.sleep(self._settings.poll_seconds)

    async def check(self) -> None:
        await self._connected(self._open_folder)

    async def _connected(self, work: Callable[[IMAPClient], Awaitable[object]]) -> None:
        client, self._secret = None, await login.secret_for(self._settings, self._hub.logins)
        try:
            client = await asyncio.to_thread(self._connect)
            await asyncio.to_thread(self._log_in, client)
            await work(client)
        except LoginError as error:
            said = re.sub(r"""^b(['"])(.*)\1$""", r"\2", str(error))  # the repr of bytes
            cause = await login.refusal(said, self._settings, self._secret, self._hub.logins)
            raise ChannelError(
                f"the IMAP server {self._settings.host} refused the login of {self._user}: {cause}"
            ) from None
        except (IMAPClientError, OSError, UnicodeError) as error:
            cause = headline(str(error), 200) or type(error).__name__
            raise ChannelError(f"the IMAP server {self._settings.host} failed: {cause}") from None
        finally:
            if client:
                with suppress(OSError):  # this also ends a read that a cancelled task left on its thread
                    client.socket().shutdown(socket.SHUT_RDWR)
                await asyncio.to_thread(_close, client)

    def _connect(self) -> IMAPClient:
        tls = self._settings.security == "tls"
        context = ssl.create_default_context() if tls else None
        client = IMAPClient(
            self._settings.host, self._settings.port, ssl=tls, ssl_context=context, timeout=TIMEOUT_SECONDS
        )
        client.normalise_times = False
        return client

    def _log_in(self, client: IMAPClient) -> None:
        if self._settings.security == "starttls":
            client.starttls(ssl.create_default_context())
        # LOGIN carries only ASCII, and not every server has PLAIN.
        by_password = client.login if (self._user + self._secret).isascii() else client.plain_login
        try:
            (client.oauth2_login if self._settings.oauth else by_password)(self._user, self._secret)
        except IMAPClientError as error:
            raise LoginError(str(error)) from None
        except UnicodeError:  # whose message would show a piece of the password
            raise LoginError("the user or the password is not valid text") from None

    async def _open_folder(self, client: IMAPClient) -> int:
        """Open the folder read-only, and return its UIDVALIDITY."""
        return int((await asyncio.to_thread(client.select_folder, self._settings.folder, True))[b"UIDVALIDITY"])

    async def _poll(self, client: IMAPClient) -> None:
        stored = (await self._hub.cursors()).get("imap")
        cursor = Cursor(**stored) if stored and stored["folder"] == self._folder else None
        # A server ends a connection whose token has run out, so a new token gets a new connection.
        while self._secret == await login.secret_for(self._settings, self._hub.logins):
            validity = await self._open_folder(client)
            if cursor is None or cursor.validity != validity:
                cursor = await self._start(client, validity, cursor.arrived if cursor else self._started)
            found = await asyncio.to_thread(client.search, ["UID", f"{cursor.uid + 1}:*"])
            for uid in sorted(uid for uid in found if uid > cursor.uid):  # `n:*` always holds the newest
                triggers, arrived = await asyncio.to_thread(self._read, client, validity, uid)
                cursor = replace(cursor, uid=uid, arrived=max(cursor.arrived, min(arrived, int(time.time()))))
                await self._hub.accept(*triggers, cursors={"imap": asdict(cursor)})
            await self._hub.report(None)
            await asyncio.sleep(self._settings.poll_seconds)

    async def _start(self, client: IMAPClient, validity: int, since: int) -> Cursor:
        """Store what arrived `since` in a new or renumbered folder, and return a cursor at the folder's end."""
        now = int(time.time())
        newest = max(await asyncio.to_thread(client.search, ["UID", "*"]), default=0)
        day_before = datetime.fromtimestamp(since - 86400, UTC).date()  # SINCE knows no time or zone
        for uid in sorted(await asyncio.to_thread(client.search, ["SINCE", day_before])):
            triggers, _ = await asyncio.to_thread(self._read, client, validity, uid, since)
            if triggers:
                await self._hub.accept(*triggers)
        cursor = Cursor(self._folder, validity, newest, now)
        await self._hub.accept(cursors={"imap": asdict(cursor)})
        return cursor

    def _read(self, client: IMAPClient, validity: int, uid: int, since: int = 0) -> tuple[list[Incoming], int]:
        """Return a mail's trigger and arrival time. There is no trigger if it is older than `since` or is gone."""
        key = f"{self._folder}/{validity}/{uid}"
        if self._failures[key] >= _TRIES:
            return [parsing.unreadable(key, f"the server failed {_TRIES} times to hand over UID {uid}")], 0
        try:
            facts = client.fetch([uid], ["RFC822.SIZE", "INTERNALDATE"]).get(uid)
            if not facts or (arrived := int(facts[b"INTERNALDATE"].timestamp())) < since:
                return [], 0
            if facts[b"RFC822.SIZE"] > mime.MAX_MAIL_BYTES:
                cause = f"{mime.too_large(facts[b'RFC822.SIZE'])} (UID {uid})"
                return [parsing.unreadable(key, cause)], arrived
            raw = client.fetch([uid], ["BODY.PEEK[]"]).get(uid, {}).get(b"BODY[]")
        except IMAPClientError:
            self._failures[key] += 1
            raise
        return [] if raw is None else [parsing.trigger(raw, self._mailbox)], arrived


def _close(client: IMAPClient) -> None:
    with suppress(OSError):
        client.shutdown()
