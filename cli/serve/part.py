"""`nightdesk router`, `worker` and `watchdog`: one process of a distributed service."""

import asyncio
import logging
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from nightdesk.cli import folder
from nightdesk.cli.serve.up import listen
from nightdesk.cli.terminal import aside
from nightdesk.shared.base import logs
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.imports import uncollected
from nightdesk.shared.settings import main as settings_file
from nightdesk.shared.settings import roles

if TYPE_CHECKING:
    from nightdesk.cli.serve.service import Part

log = logging.getLogger(__name__)


def run(part: "Part", data: Path, config: Path | None, host: str, port: int, slots: int | None = None) -> None:
    settings = settings_file.load(data, config, warn=aside)
    if not settings.redis_url:
        raise UserError(f"`nightdesk {part}` needs redis_url to reach the other processes. `nightdesk up` does not")
    if slots:
        settings = settings.model_copy(update={"worker": settings.worker.model_copy(update={"slots": slots})})
    os.umask(0o077)
    if part == "router" or not settings.database_url:
        folder.create(data)
    logs.configure(settings, settings.log.level, settings.log.format, alone=False)
    if not roles.choose(settings.models, os.environ):
        log.warning("%s Until a restart with a model, work waits.", roles.NO_MODEL)
    if part == "router" and not settings.daemon.pool_token:
        log.warning("daemon.pool_token is not set, so no pool machine can join this router.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the server takes both signals over
    with suppress(KeyboardInterrupt), listen(host, port) as listener:
        with uncollected():  # slow to import, so it comes after all that can fail quickly
            from nightdesk.cli.serve.service import Process

        def greet(url: str) -> None:
            log.info("The %s is listening on %s", part, url, extra={"ids": {"url": url}})

        asyncio.run(Process(settings, data, [part], None).run(listener, greet))
