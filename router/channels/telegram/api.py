"""Calls to the Bot API. Each has a deadline, is tried once, and fails with a `ChannelError` that holds no token."""

import asyncio
import logging
from collections.abc import Awaitable
from datetime import timedelta
from typing import Any, TypeVar

from telegram import Bot, error
from telegram.request import HTTPXRequest

from nightdesk.router.channels.base import ChannelError, CredentialsError
from nightdesk.router.channels.telegram.updates import User
from nightdesk.shared.base.text import headline

T = TypeVar("T")

# What we ask for. Telegram remembers the last list that it was given, by whatever program.
UPDATES = ["message", "edited_message", "callback_query", "my_chat_member"]


class MovedError(ChannelError):
    """The group has become a supergroup, which has another id."""

    def __init__(self, chat: int) -> None:
        super().__init__(f"The Telegram group's id is now {chat}")
        self.chat = chat


class Api:
    def __init__(self, url: str, token: str) -> None:
        logging.getLogger("telegram").setLevel(logging.CRITICAL)  # it logs the token, and whole pages from proxies
        self._token = token
        self._http = HTTPXRequest(
            connection_pool_size=64,
            connect_timeout=10,
            read_timeout=None,
            write_timeout=None,
            media_write_timeout=None,
            pool_timeout=None,
        )
        url = url.rstrip("/")
        self.bot = Bot(token, f"{url}/bot", f"{url}/file/bot", request=self._http, get_updates_request=self._http)
        self._me: User | None = None

    async def call(self, request: Awaitable[T], seconds: float = 30) -> T:
        try:
            async with asyncio.timeout(seconds):
                return await request
        except TimeoutError:
            raise ChannelError(f"Telegram did not answer within {seconds:.0f} s") from None
        except error.ChatMigrated as moved:
            raise MovedError(moved.new_chat_id) from None
        except error.RetryAfter as limit:
            wait = limit.retry_after
            seconds = wait.total_seconds() if isinstance(wait, timedelta) else wait
            raise ChannelError(f"Telegram's rate limit: waiting {seconds:.0f} s", retry_after=seconds) from None
        except error.InvalidToken:
            raise CredentialsError("Telegram does not know this bot. Check telegram.token") from None
        except error.TelegramError as failure:
            cause = headline(failure.message.replace(self._token, "[token]"), 200)
            if isinstance(failure, error.Conflict):
                raise ChannelError(f"Another program is using this Telegram bot: {cause}") from None
            if isinstance(failure, error.BadRequest | error.Forbidden):
                raise ChannelError(f"Telegram refused: {cause}", permanent=True) from None
            raise ChannelError(f"Telegram can't be reached: {cause}") from None

    async def me(self) -> User:
        if self._me is None:
            self._me = User.model_validate((await self.call(self.bot.get_me())).to_dict())
        return self._me

    async def updates(self, offset: int | None, wait: int, seconds: float) -> list[dict[str, Any]]:
        """Return updates as plain JSON. The method's name is in lower case, as the library warns at `getUpdates`."""
        arguments = {"offset": offset, "timeout": wait, "allowed_updates": UPDATES}
        return list(await self.call(self.bot.do_api_request("getupdates", arguments), seconds))

    async def download(self, file_id: str, seconds: float) -> bytes:
        async def fetch() -> bytes:
            if not (file := await self.bot.get_file(file_id)).file_path:
                raise ChannelError("Telegram has no copy of it")
            try:
                return await self._http.retrieve(file.file_path)
            except error.InvalidToken:  # the library's word for any 404
                raise ChannelError("Telegram has no copy of it") from None

        return await self.call(fetch(), seconds)

    async def close(self) -> None:
        await self._http.shutdown()
