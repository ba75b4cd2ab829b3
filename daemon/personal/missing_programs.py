"""Explains a program that a command did not find. Commands don't get the owner's `PATH`, so the owner may have it."""

import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

from nightdesk.daemon.protocol.frames import MAX_OUTPUT_CHARS, Result

_NOT_FOUND = re.compile(  # as bash, dash, env and make say it
    r"(?m): ([\w.+-]+): (?:command )?not found$|^(?:\S*env|make\S*): \W?([\w.+-]+)\W?: No such file or directory$"
)


def explained(result: Result, *, in_container: bool) -> Result:
    if not (result.exit_code and (found := _NOT_FOUND.search(result.output))):
        return result
    name = found[1] or found[2]
    remedy = "If they have it, they can restart the daemon with `--mount FOLDER`, which adds FOLDER/bin"
    folder = Path(shutil.which(name) or "").parent
    if in_container:  # where the owner's programs would not run
        remedy = "They can restart the daemon with `--image NAME` for a container that has it, or another `--sandbox`"
    elif folder.name == "bin" and folder.parent != Path.home():  # jobs could read all that is mounted
        remedy = (
            f"They have it in {folder}, and can restart the daemon with `--mount {shlex.quote(str(folder.parent))}`"
        )
    hint = f"[{name} is not on the PATH of commands here, which is not the owner's own. {remedy}.]"
    return replace(result, output=f"{result.output.rstrip()[len(hint) + 1 - MAX_OUTPUT_CHARS :]}\n{hint}")
