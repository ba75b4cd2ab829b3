"""One run of `nightdesk eval`, which keeps what it has scored however it ends."""

import asyncio
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nightdesk.cli.evaluate import report
from nightdesk.cli.evaluate.play import Result, play_all
from nightdesk.cli.evaluate.scene import Scene
from nightdesk.shared.base import outbound
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.imports import load_litellm
from nightdesk.shared.model.provider import Provider
from nightdesk.shared.settings.main import Model


@dataclass(frozen=True)
class Outcome:
    summary: report.Json | None  # None if nothing was scored
    ended_by: UserError | KeyboardInterrupt | None


def run(
    scenes: Sequence[Scene], role: str, model: Model, at_once: int, progress: Callable[[str], None], *, picked: bool
) -> Outcome:
    outbound.prepare()
    provider, results = Provider(load_litellm(), model), dict[str, Result]()

    def keep(result: Result) -> None:
        results[result.scene.name] = result
        progress(f"{len(results)}/{len(scenes)} {result.scene.name}: {'right' if result.passed else 'missed'}")

    async def play() -> None:
        playing = asyncio.create_task(play_all(scenes, role, provider, at_once, keep))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, playing.cancel)  # as asyncio does for Ctrl-C
        await playing

    ended_by: UserError | KeyboardInterrupt | None = None
    try:
        asyncio.run(play())
    except UserError as error:
        ended_by = error
    except (KeyboardInterrupt, asyncio.CancelledError):
        ended_by = KeyboardInterrupt()
    scored = [results[scene.name] for scene in scenes if scene.name in results]
    if not any(result.calls for result in scored):
        return Outcome(None, ended_by or UserError(f"{model.name} answered no scene: {scored[0].faults[0]}"))
    return Outcome(report.summary(role, provider, scored, complete=len(scored) == len(scenes), picked=picked), ended_by)
