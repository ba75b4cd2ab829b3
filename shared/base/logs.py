"""Logs. They carry ids and states, never what people or models wrote, and known secrets are masked."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path
from urllib.parse import unquote, urlsplit

from pydantic import BaseModel, SecretStr

from nightdesk.shared.base.errors import UserError

FILE = "nightdesk.log"
_FILE_BYTES = 2**20
_SHORTEST_SECRET = 6  # masking anything shorter would garble ordinary words

# The ids that every line of the present turn carries.
turn_ids: ContextVar[dict[str, str] | None] = ContextVar("turn_ids", default=None)


def configure(
    settings: BaseModel, level_name: str | None, form: str | None, *, alone: bool, data: Path | None = None
) -> None:
    """Set up logging: for a person at a terminal if the service runs `alone`, or else for a log collector.

    With `data`, a small rotating file there gets at least `info`, and the traceback of a crash.
    """
    hidden = [*secrets_of(settings), *(value for name, value in os.environ.items() if name.endswith("_API_KEY"))]
    level = logging.getLevelNamesMapping()[(level_name or ("warning" if alone else "info")).upper()]
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    as_json = (form or ("text" if alone else "json")) == "json"
    handlers[0].setFormatter(Formatter(hidden, as_json=as_json))
    if data:
        handlers[0].setLevel(level)
        handlers.append(_file(data / FILE))
        handlers[1].setFormatter(Formatter(hidden, as_json=True))
        level = min(level, logging.INFO)
        sys.excepthook = lambda *error: logging.critical("Nightdesk crashed", exc_info=error)
    logging.basicConfig(handlers=handlers)
    logging.captureWarnings(True)
    logging.getLogger("nightdesk").setLevel(level)


def _file(path: Path) -> logging.Handler:
    try:
        return RotatingFileHandler(path, maxBytes=_FILE_BYTES, backupCount=1, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write the log {path}: {error.strerror}") from None


class Formatter(logging.Formatter):
    def __init__(self, secrets: list[str], *, as_json: bool) -> None:
        super().__init__()
        self._secrets = sorted((secret for secret in secrets if len(secret) >= _SHORTEST_SECRET), key=len, reverse=True)
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)
        for secret in self._secrets:
            message = message.replace(secret, "[secret]")
        ids: dict[str, str] = (turn_ids.get() or {}) | getattr(record, "ids", {})
        when = datetime.fromtimestamp(record.created, UTC)
        if not self._as_json:
            return f"{when.astimezone():%H:%M:%S} {record.levelname} {message}"
        head = {"ts": when.isoformat(timespec="milliseconds"), "level": record.levelname.lower(), "logger": record.name}
        return json.dumps(head | ids | {"message": message})  # an outgoing message's id has that key too


def secrets_of(value: object) -> Iterator[str]:
    if isinstance(value, SecretStr):
        yield (secret := value.get_secret_value())
        if "://" in secret and (password := urlsplit(secret.replace("[", "").replace("]", "")).password):
            yield from (password, unquote(password))
    elif isinstance(value, BaseModel | dict | list):
        for part in value if isinstance(value, list) else dict(value).values():
            yield from secrets_of(part)
