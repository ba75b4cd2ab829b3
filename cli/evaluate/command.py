"""The command line of `nightdesk eval`."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nightdesk.cli.evaluate import kinds
from nightdesk.cli.options import check_writable, config_option, data_option
from nightdesk.cli.terminal import aside, show
from nightdesk.shared.base.errors import UserError

if TYPE_CHECKING:
    from nightdesk.cli.evaluate.scene import Scene

AT_ONCE = 4
_INTERRUPTED = 130


@click.command("eval")
@click.option("--role", type=click.Choice(list(kinds.OF_ROLE)), default="router", show_default=True, help="Whose job.")
@click.option("--model", metavar="NAME", help="One of models.choices, or any name.  [default: the role's own]")
@click.option("--part", type=click.Choice(["tuning", "held-out"]), help="Only these two thirds, or that third.")
@click.option("--kind", "of_kinds", multiple=True, metavar="KIND", help="Only this kind, such as steer. Repeatable.")
@click.option("--scene", "names", multiple=True, metavar="NAME", help="Only this scene, such as steer-4. Repeatable.")
@click.option("--sample", type=click.IntRange(1), metavar="N", help="Only so many, drawn at random.")
@click.option("--seed", default=1, show_default=True, metavar="N", help="Which sample.")
@click.option(
    "--parallel", type=click.IntRange(1), default=AT_ONCE, show_default=True, metavar="N", help="Scenes at once."
)
@click.option(
    "--timeout", type=click.IntRange(1, 86400), metavar="SECONDS", help="For each call.  [default: the model's own]"
)
@click.option("--json", "file", type=click.Path(dir_okay=False, path_type=Path), help="Also write the results here.")
@data_option
@config_option
def evaluate(
    role: str,
    model: str | None,
    part: str | None,
    of_kinds: tuple[str, ...],
    names: tuple[str, ...],
    sample: int | None,
    seed: int,
    parallel: int,
    timeout: int | None,
    file: Path | None,
    data: Path,
    config: Path | None,
) -> None:
    """Score a model as the Router or the judge, at your own cost.

    It needs no running service, and reads only the settings. Ctrl-C prints what has been scored.
    """
    from nightdesk.cli.evaluate import scene
    from nightdesk.shared.settings import main as settings_file
    from nightdesk.shared.settings import roles

    check_writable(file)
    scenes = _chosen(role, part, of_kinds, names)
    scenes = scene.sample(scenes, sample, seed) if sample else scenes
    tried = roles.on_trial(settings_file.load(data, config, warn=aside).models, os.environ, role, model)
    tried = tried.model_copy(update={"timeout_seconds": timeout or tried.timeout_seconds})
    aside(f"Scenes to play to {tried.name}: {len(scenes)}")

    from nightdesk.cli.evaluate import report, run

    outcome = run.run(scenes, role, tried, parallel, aside, picked=bool(of_kinds or names))
    if found := outcome.summary:
        if file:
            file.write_text(json.dumps(found, indent=1, ensure_ascii=False), "utf-8")
        show("\n".join(report.in_words(found)))
        if not found["complete"]:
            show(f"The run was cut short, after {found['scenes']} of its {len(scenes)} scenes.")
    if isinstance(outcome.ended_by, UserError):
        raise outcome.ended_by
    if not found:
        aside("Interrupted before any scene was scored.")
    sys.exit(_INTERRUPTED if outcome.ended_by else 0)


def _chosen(role: str, part: str | None, of_kinds: tuple[str, ...], names: tuple[str, ...]) -> list["Scene"]:
    from nightdesk.cli.evaluate import scene

    every, known = scene.load(role), kinds.OF_ROLE[role]
    if unknown := sorted(set(of_kinds) - set(known)):
        raise click.UsageError(f"--role {role} has no kind {unknown[0]}. Its kinds are {', '.join(known)}")
    if unknown := sorted(set(names) - {each.name for each in every}):
        raise click.UsageError(f"--role {role} has no scene {unknown[0]}. Its scenes have names like {every[0].name}")
    if not (scenes := scene.chosen(every, part, of_kinds, names)):
        raise click.UsageError(f"None of those scenes is in the {part} part")
    return scenes
