"""`nightdesk skills`: lists the service's skills, or checks skills' folders."""

import sys
from pathlib import Path

import click

from nightdesk.cli.client.http import Client, Json, path
from nightdesk.cli.options import data_option, json_option
from nightdesk.cli.terminal import listing
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import headline


@click.command()
@click.argument("folders", nargs=-1, type=click.Path(exists=True, resolve_path=True, path_type=Path))
@json_option
@data_option
def skills(folders: tuple[Path, ...], as_json: bool, data: Path) -> None:
    """List the skills and their faults. Exits with 1 if one is broken.

    With FOLDERS, check those skills instead, which needs no service.
    """
    listed = [*map(_checked, folders)] or Client(data).get(path("skills"))["items"]
    width = max((len(skill["name"]) for skill in listed), default=0) + 2

    def lines(skill: Json) -> str:
        about = f"{skill['source']:<9}{skill['state']:<12}{headline(skill['description'], 70)}"
        return "\n".join([f"{skill['name']:<{width}}{about}".rstrip(), *(f"  - {fault}" for fault in skill["faults"])])

    hint = "There are no skills. Put each in the service's data folder, as skills/NAME/SKILL.md."
    listing(listed, lines, as_json=as_json, hint=hint)
    sys.exit(any(skill["state"] == "broken" for skill in listed))


def _checked(folder: Path) -> Json:
    from nightdesk.shared.domain.team.skill_format import MAIN, in_folder

    if not folder.is_dir() and folder.name != MAIN:
        raise UserError(f"{folder} is neither a skill's folder nor its {MAIN}")
    try:
        skill = in_folder(folder if folder.is_dir() else folder.parent, "team")
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}") from None
    return {key: getattr(skill, key) for key in ("name", "source", "state", "description", "faults")}
